// One tree on the rows whose probabilities underflow, a row at a time, in the wide range.
#pragma once

#include <vector>

#include "kernels/args.h"

namespace treeattn::cpu {

// Adds to a joined output, and overwrites any other.
template <class Real>
void fallback_forward(const Problem<Real>& p, int64_t tree, const std::vector<int64_t>& rows,
                      Real* out);

// Adds the part of the gradients that comes from the output; the shares need no wide range.
template <class Real>
void fallback_backward(const Problem<Real>& p, int64_t tree, const std::vector<int64_t>& rows,
                       const Gradients<Real>& grads);

}  // namespace treeattn::cpu
