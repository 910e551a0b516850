// A layer's whole loss around the float32 passes. python/treeattn/losses.py defines it, in some
// fifty torch operations that take as long as a small batch's trees do.
#pragma once

#include "kernels/cpu/kernels.h"

namespace treeattn::cpu {

// It goes with a problem that has the layer's own leaves, and for classes the labels.
struct Loss {
  enum Kind { classes, bits, values } kind;
  float sharpness, balance;
  const float* target;  // [B, V], for bits and values
  const float* weight;  // [B], or null
};

// How many numbers `loss_forward` leaves in `state` for `loss_backward`.
int64_t loss_state_size(const Problem<float>& problem, const Loss& loss);

float loss_forward(const Problem<float>& problem, const Loss& loss, float* state,
                   const Threads& threads, const Memo& memo);

// `grads.out` is the gradient of the loss, and `grads.share` is not used.
void loss_backward(const Problem<float>& problem, const Loss& loss, const float* state,
                   const Gradients<float>& grads, const Threads& threads, const Memo& memo);

}  // namespace treeattn::cpu
