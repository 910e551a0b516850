#include "bindings/cuda_call.h"

#include <dlfcn.h>
#include <torch/csrc/stable/ops.h>

#include <cstdlib>
#include <stdexcept>

#include "bindings/checks.h"

namespace treeattn::bindings {
namespace {

// Only libtorch_cuda has this function, and linking to it would stop a CPU-only torch from loading
// this library. It is loaded by the time that a CUDA tensor exists.
[[maybe_unused]] void* current_stream(int32_t index) {
  using Function = AOTITorchError (*)(int32_t, void**);
  static const Function get_stream = [] {
    void* library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
    void* symbol = library ? dlsym(library, "aoti_torch_get_current_cuda_stream") : nullptr;
    if (!symbol) throw std::runtime_error("treeattn needs a torch that is built for NVIDIA's CUDA");
    return reinterpret_cast<Function>(symbol);
  }();
  void* stream = nullptr;
  TORCH_ERROR_CODE_CHECK(get_stream(index, &stream));
  return stream;
}

}  // namespace

CudaCall::CudaCall(const torch::stable::Tensor& like) : guard_(like.get_device_index()) {
  if constexpr (kCudaBuilt) {
    const auto allocate = [this, like](size_t bytes) {
      workspace_.push_back(bindings::allocate(like, {{int64_t(bytes)}}, ScalarType::Byte));
      return workspace_.back().data_ptr();
    };
    const int32_t index = like.get_device_index();
    device_ = cuda::open_device(index, current_stream(index), allocate);
    // Turning torch's cache off is how one lets compute-sanitizer see the edges of allocations.
    static const bool uncached = std::getenv("PYTORCH_NO_CUDA_MEMORY_CACHING");
    device_.sanitized = uncached;
  } else {
    throw std::runtime_error(
        "this build of treeattn has no CUDA kernels; install it again with nvcc 12 or newer on the "
        "PATH");
  }
}

}  // namespace treeattn::bindings
