#include "bindings/library.h"

#include <dlfcn.h>

#include "bindings/cuda_call.h"

const char* treeattn_library_path() {
  static const char anchor = 0;
  Dl_info info;
  dladdr(&anchor, &info);
  return info.dli_fname;
}

bool treeattn_cuda_built() { return treeattn::bindings::kCudaBuilt; }

const char* treeattn_cuda_problem() {
#ifdef TREEATTN_WITH_CUDA
  return treeattn::cuda::runtime_problem();
#else
  return nullptr;
#endif
}
