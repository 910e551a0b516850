// Results that several tasks add to, summed in a fixed order.
#pragma once

#include "kernels/cpu/tiling.h"

namespace treeattn::cpu {
namespace {

// An array that several tasks sum into: the first has the array itself, and the others copies.
class Partials {
 public:
  Partials(Real* result, int64_t size, int64_t parts)
      : result_(result),
        size_(result ? size : 0),
        parts_(parts),
        copies_(new Real[size_ * (parts - 1)]) {}

  Real* operator[](int64_t part) const {
    return part == 0 || !result_ ? result_ : copies_.get() + (part - 1) * size_;
  }

  void sum(const Threads& threads) const {
    if (parts_ == 1) return;
    const int64_t tasks = std::min(threads.count, ceil_div(size_, 1 << 15));
    threads.run(tasks, [&](int64_t task) {
      const Range range = part_of(size_, task, tasks);
      for (int64_t part = 1; part < parts_; ++part) {
        const Real* copy = (*this)[part];
        for (int64_t i = range.begin; i < range.end; ++i) result_[i] += copy[i];
      }
    });
  }

 private:
  Real* result_;
  int64_t size_, parts_;
  std::unique_ptr<Real[]> copies_;
};

}  // namespace
}  // namespace treeattn::cpu
