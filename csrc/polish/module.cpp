// treeattn._polish. Its one caller, treeattn.training.polish, vouches for shapes and indices.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include "polish/polish.h"
#include "treeattn/isa.h"

namespace py = pybind11;
using namespace py::literals;
using namespace treeattn::polish;

template <class T>
using Array = py::array_t<T, py::array::c_style>;

static auto active_sweep() {
#if defined(__x86_64__)
  if (treeattn::active_isa() != treeattn::Isa::baseline) return avx2::sweep;
#endif
  return baseline::sweep;
}

static void check_signals() {
  py::gil_scoped_acquire acquired;
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
}

PYBIND11_MODULE(_polish, module) {
  module.def(
      "sweep",
      [](const Array<uint8_t>& codes, const Array<int32_t>& ranges, int loss,
         const Array<float>& target, const Array<float>& weight, Array<int32_t> input,
         Array<bool> negate, Array<bool> boundary, Array<int32_t> levels, const Array<float>& step,
         const Array<float>& bias, int32_t lowest, int32_t highest, double change, double keep,
         uint32_t seed) {
        const Rows rows{codes.shape(0), codes.shape(1),          ranges.shape(0), codes.data(),
                        ranges.data(),  static_cast<Loss>(loss), target.data(),   weight.data()};
        const Trees trees{input.shape(0),
                          input.shape(1),
                          input.shape(2),
                          levels.shape(2),
                          input.mutable_data(),
                          negate.mutable_data(),
                          boundary.mutable_data(),
                          levels.mutable_data(),
                          step.data(),
                          bias.data(),
                          lowest,
                          highest};
        const auto sweep = active_sweep();
        py::gil_scoped_release released;
        sweep(rows, trees, {change, keep}, seed, check_signals);
      },
      // What is changed in place must not be a converted copy.
      "codes"_a, "ranges"_a, "loss"_a, "target"_a, "weight"_a, "input"_a.noconvert(),
      "negate"_a.noconvert(), "boundary"_a.noconvert(), "levels"_a.noconvert(), "step"_a, "bias"_a,
      "lowest"_a, "highest"_a, "change"_a, "keep"_a, "seed"_a);
}
