// What an operator holds while it queues CUDA kernels.
#pragma once

#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/tensor.h>

#include <vector>

#include "kernels/cuda/device.h"

namespace treeattn::bindings {

// Calls of the kernels go under `if constexpr (kCudaBuilt)`, so that they need not be linked.
#ifdef TREEATTN_WITH_CUDA
constexpr bool kCudaBuilt = true;
#else
constexpr bool kCudaBuilt = false;
#endif

// Makes the device of `like` current, takes torch's current stream on it, and lends workspace from
// torch's allocator. Throws if the build has no CUDA kernels.
//
// The workspace goes back to the allocator while the kernels may still be running. That is safe, as
// for any temporary tensor: the allocator reuses it only for later work on the same stream.
class CudaCall {
 public:
  explicit CudaCall(const torch::stable::Tensor& like);
  CudaCall(const CudaCall&) = delete;

  const cuda::Device& device() const { return device_; }

 private:
  torch::stable::accelerator::DeviceGuard guard_;
  std::vector<torch::stable::Tensor> workspace_;
  cuda::Device device_{};
};

}  // namespace treeattn::bindings
