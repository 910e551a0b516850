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

// Sums are taken in an order that depends only on the problem and on `threads.count`.
template <class Real>
void forward(const Problem<Real>& problem, const Outputs<Real>& outputs, const Threads& threads,
             const Memo& memo);

template <class Real>
void backward(const Problem<Real>& problem, const Gradients<Real>& grads, const Threads& threads,
              const Memo& memo);

}  // namespace treeattn::cpu
