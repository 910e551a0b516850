#include "kernels/cuda/device.h"

#include <utility>

#include "kernels/cuda/launch.cuh"

namespace treeattn::cuda {

const char* runtime_problem() {
  int devices = 0;
  const cudaError_t status = cudaGetDeviceCount(&devices);
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}

Device open_device(int index, void* stream, std::function<void*(size_t)> allocate) {
  constexpr size_t kChunkBytes = 16 << 20;  // for each multiprocessor: 2 to 8% of the memory
  // This library has its own copy of the CUDA runtime, and a new thread has no context yet.
  check(cudaSetDevice(index), "choosing the device");
  int multiprocessors = 0, shared_bytes = 0;
  check(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, index),
        "counting the multiprocessors");
  check(cudaDeviceGetAttribute(&shared_bytes, cudaDevAttrMaxSharedMemoryPerBlock, index),
        "measuring the shared memory");
  return {stream, multiprocessors, size_t(shared_bytes), kChunkBytes * multiprocessors,
          std::move(allocate)};
}

}  // namespace treeattn::cuda
