// What the CUDA kernels know of the device that they run on. Plain C++, for the bindings.
#pragma once

#include <cstddef>
#include <functional>

namespace treeattn::cuda {

struct Device {
  void* stream;  // a cudaStream_t; all work is queued on it, and nothing waits for it
  int multiprocessors;
  size_t shared_bytes;  // that a block may use
  size_t chunk_bytes;   // of workspace for the rows; a batch that needs more runs in chunks

  // Uninitialised device memory, aligned to 32 bytes or more, for this call's work on `stream`.
  std::function<void*(size_t)> allocate;
  bool sanitized = false;  // allocate each array by itself, so that a sanitizer sees its edges
};

// Why this library's own CUDA runtime cannot reach a device, or null if it can.
const char* runtime_problem();

// Makes device `index` current, and describes it.
Device open_device(int index, void* stream, std::function<void*(size_t)> allocate);

}  // namespace treeattn::cuda
