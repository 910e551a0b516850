// treeattn._C. Importing it loads the operator library, which registers torch.ops.treeattn.
#include <pybind11/pybind11.h>

#include "bindings/library.h"

PYBIND11_MODULE(_C, m) {
  m.def("library_path", &treeattn_library_path);
  m.def("cuda_built", &treeattn_cuda_built);
  m.def("cuda_problem", &treeattn_cuda_problem);
}
