// The training kernels on CUDA. Both calls only queue work on the device's stream.
#pragma once

#include "kernels/args.h"
#include "kernels/cuda/device.h"

namespace treeattn::cuda {

template <class Real>
void run(const Problem<Real>& problem, const Outputs<Real>& outputs, const Device& device,
         const Memo& memo);

template <class Real>
void run(const Problem<Real>& problem, const Gradients<Real>& grads, const Device& device,
         const Memo& memo);

}  // namespace treeattn::cuda
