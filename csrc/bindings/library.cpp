#include "bindings/library.h"

#include <dlfcn.h>

const char* treeattn_library_path() {
  static const char anchor = 0;
  Dl_info info;
  dladdr(&anchor, &info);
  return info.dli_fname;
}

bool treeattn_cuda_built() {
#ifdef TREEATTN_WITH_CUDA
  return true;
#else
  return false;
#endif
}
