// Where the operators hand a checked problem to the kernels of the device that `like` is on.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include "kernels/cpu/kernels.h"

namespace treeattn::bindings {

using torch::stable::Tensor;

cpu::Threads torch_threads();

// Only memory on the host can be looked at without waiting for a device.
template <class Real>
void check_indices(const Problem<Real>& problem);

template <class Real>
void run(const Tensor& like, const Problem<Real>& problem, const Outputs<Real>& outputs,
         const cpu::Memo& memo);

template <class Real>
void run(const Tensor& like, const Problem<Real>& problem, const Gradients<Real>& grads,
         const cpu::Memo& memo);

}  // namespace treeattn::bindings
