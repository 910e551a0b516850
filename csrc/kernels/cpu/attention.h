// The attention as an output. It adds logarithms, which cannot underflow however deep the tree is.
#pragma once

#include "kernels/cpu/read_stage.h"

namespace treeattn::cpu {
namespace {

class Attention final : public ReadStage {
 public:
  Attention(const Problem<Real>& p, const Outputs<Real>* outputs, const Gradients<Real>* grads)
      : p_(p), nodes_(p.n_nodes()), outputs_(outputs), grads_(grads), heap_(2 * nodes_ + 1) {}

  void begin(const Group& group) override { group_ = group; }

  void take(const Tile& tile, GateStage& gate, Underflows& fallback) override {
    for (int64_t t = 0; t < group_.trees; ++t) {
      for (int64_t s = 0; s < tile.strips; ++s) {
        const Strip strip(tile, s);
        const Forks forks(gate.branches, t * nodes_, strip);
        Band lowest = all(1);
        for (int64_t n = 0; n < nodes_; ++n)
          lowest = min(forks.left(n), min(forks.right(n), lowest));
        const Lanes small = strip.below(lowest, kSmallestTrusted<Real>);
        if (small.any()) strip.note(small, fallback[t]);
        grads_ ? backward(strip, t, forks, small, {gate.grad, t * nodes_, strip})
               : forward(strip, t, forks);
      }
    }
  }

 private:
  void forward(const Strip& strip, int64_t t, Forks forks) const {
    Band* heap = heap_.line();
    heap[0] = {};
    for (int64_t n = 0; n < nodes_; ++n) {
      heap[2 * n + 1] = heap[n] + log(forks.left(n));
      heap[2 * n + 2] = heap[n] + log(forks.right(n));
    }
    strip.store<false>(p_, heap + nodes_, group_.first_tree + t, outputs_->out);
  }

  void backward(const Strip& strip, int64_t t, Forks forks, const Lanes& small, Forks grad) const {
    Band* heap = heap_.line();
    const Band least = all(kSmallestTrusted<Real>);
    strip.load(p_, grads_->out, group_.first_tree + t, heap + nodes_);
    for (int64_t n = nodes_ - 1; n >= 0; --n) {
      const Band left = heap[2 * n + 1], right = heap[2 * n + 2];
      heap[n] = left + right;
      grad.right(n) =
          small.cleared(right / max(least, forks.right(n)) - left / max(least, forks.left(n)));
    }
  }

  const Problem<Real>& p_;
  const int64_t nodes_;
  const Outputs<Real>* outputs_;
  const Gradients<Real>* grads_;
  Group group_{};
  Bands heap_;
};

}  // namespace
}  // namespace treeattn::cpu
