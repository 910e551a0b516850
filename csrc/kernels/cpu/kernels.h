// The CPU training kernels, on the instruction set that `active_isa` picks.
#pragma once

#include <functional>

#include "kernels/args.h"

namespace treeattn::cpu {

// The caller's thread pool. `run(n, task)` calls task(0) to task(n - 1) and waits for them.
struct Threads {
  int64_t count;
  void (*run)(int64_t n, const std::function<void(int64_t)>& task);
};

// What a forward pass may leave for the backward pass of the same problem, to save it work.
// Forward keeps nothing without `allocate`, and backward recomputes whatever is not there.
struct Memo {
  std::function<void*(int64_t bytes)> allocate;  // aligned to 64 bytes
  void* data = nullptr;
  int64_t bytes = 0;
};

// Sums are taken in an order that depends only on the problem and on `threads.count`.
template <class Real>
void forward(const Problem<Real>& problem, const Outputs<Real>& outputs, const Threads& threads,
             const Memo& memo);

template <class Real>
void backward(const Problem<Real>& problem, const Gradients<Real>& grads, const Threads& threads,
              const Memo& memo);

}  // namespace treeattn::cpu
