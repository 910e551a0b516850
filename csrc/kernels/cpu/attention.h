// The attention as an output. It adds logarithms, which cannot underflow however deep the tree is.
#pragma once

#include "kernels/cpu/sink.h"

namespace treeattn::cpu {
namespace {

class Attention final : public Sink {
 public:
  Attention(const Problem<Real>& p, const Outputs<Real>* outputs, const Gradients<Real>* grads)
      : p_(p),
        nodes_(p.n_nodes()),
        outputs_(outputs),
        grads_(grads),
        heap_(1, 2 * (2 * nodes_ + 1)) {}

  void begin(const Group& group) override { group_ = group; }

  bool take(const Tile& tile, bool, const Branches& branches, Redo& redo) override {
    grads_ ? backward(tile, branches, redo) : forward(tile, branches, redo);
    return true;
  }

 private:
  void forward(const Tile& tile, const Branches& branches, Redo& redo) {
    Vec* heap = heap_[0];
    each_tree(tile, branches, redo,
              [&](const Strip& strip, int64_t tree, Vec* branch, const Mask*) {
                heap[0] = heap[1] = Vec{};
                down_the_tree(nodes_, [&](uint64_t i) {
                  for (int side : {0, 2})
                    heap[left_child(i) + side] = heap[i] + log(branch[left_branch(i) + side]);
                });
                strip.store<false>(p_, heap + 2 * nodes_, tree, outputs_->out);
              });
  }

  void backward(const Tile& tile, const Branches& branches, Redo& redo) {
    Vec* heap = heap_[0];
    each_tree(tile, branches, redo,
              [&](const Strip& strip, int64_t tree, Vec* branch, const Mask* skip) {
                strip.load(p_, grads_->out, tree, heap + 2 * nodes_);
                up_the_tree(nodes_, [&](uint64_t i) {
                  const Vec left = heap[left_child(i)], right = heap[left_child(i) + 2];
                  Vec* b = branch + left_branch(i);
                  heap[i] = left + right;
                  b[2] = skip[i % 2] ? Vec{} : right / b[2] - left / b[0];
                });
              });
  }

  template <class Visit>
  void each_tree(const Tile& tile, const Branches& branches, Redo& redo, Visit visit) const {
    for (int64_t s = 0; s < tile.strips; ++s) {
      const Strip strip(tile, s);
      for (int64_t t = 0; t < group_.trees; ++t) {
        Vec* branch = branches.at(s, t * nodes_);
        Mask skip[2] = {};
        for (int64_t i = 0; i < 2 * nodes_; ++i)
          for (int q = 0; q < 2; ++q) skip[q] |= branch[2 * i + q] < kSmallestTrusted<Real>;
        for (int q = 0; q < 2; ++q) note_redo(redo[t], strip.first(q), skip[q] & strip.valid(q));
        visit(strip, group_.first_tree + t, branch, skip);
      }
    }
  }

  const Problem<Real>& p_;
  const int64_t nodes_;
  const Outputs<Real>* outputs_;
  const Gradients<Real>* grads_;
  Group group_{};
  Plane heap_;
};

}  // namespace
}  // namespace treeattn::cpu
