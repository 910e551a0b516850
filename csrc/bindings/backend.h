// Where the operators hand a checked problem to the kernels of the device that `like` is on.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include "kernels/cpu/kernels.h"

namespace treeattn::bindings {

using torch::stable::Tensor;

template <class Real>
void run(const Tensor& like, const Problem<Real>& problem, const Outputs<Real>& outputs,
         const Memo& memo);

template <class Real>
void run(const Tensor& like, const Problem<Real>& problem, const Gradients<Real>& grads,
         const Memo& memo);

}  // namespace treeattn::bindings
