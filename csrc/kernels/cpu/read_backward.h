// The gradients of the leaves and of the branches.
#pragma once

#include "kernels/cpu/read.h"

namespace treeattn::cpu {
namespace {

class BackwardReader final : public Reader {
 public:
  BackwardReader(const Problem<Real>& p, const Tiling& tiling, Range tiles,
                 const Gradients<Real>& grads)
      : Reader(p, tiling, tiles),
        grads_(grads),
        grad_out_(p.outputs, p.join ? strips_ : 1),
        grad_sums_(p.outputs),
        grad_mass_(nodes_ + padded_),
        grad_scaled_(p.outputs, leaves_.vectors),
        grad_inverse_(p.label ? p.outputs : 0, leaves_.vectors),
        grad_leaves_(tiling.largest.trees * p.outputs, leaves_.vectors),
        grad_shares_(tiling.largest.trees * count_) {
    std::fill_n(grad_mass_.line() + nodes_ + count_, padded_ - count_, Band{});
    for (int64_t s = 0; p.join && s < strips_; ++s)
      numbered(s).load(p, grads.out, 0, grad_out_.line(s));
  }

  void begin(const Group& group) override {
    Reader::begin(group);
    grad_leaves_.fill(0);
    for (int64_t i = 0; grads_.share && i < group.trees * count_; ++i)
      grad_shares_[i] = grads_.share[group.first_tree * count_ + i] / p_.rows;
  }

  void take(const Tile& tile, GateStage& gate, Underflows& fallback) override {
    for (int64_t t = 0; t < group_.trees; ++t) {
      gate.open(tile, t);
      grad_scaled_.fill(0), grad_inverse_.fill(0);
      for (int64_t s = 0; s < tile.strips; ++s) {
        const Strip strip(tile, s);
        Band* grad_out = grad_out_.line(p_.join ? number(strip) : 0);
        if (!p_.join) strip.load(p_, grads_.out, group_.first_tree + t, grad_out);
        split_tree(strip, t, gate);
        sum_backward(strip, t,
                     p_.read == Read::mean ? of_means(t, grad_out)
                                           : of_logs(tile, strip, t, grad_out, gate, fallback[t]));
        gate.both ? split_backward<true>(strip, t, gate) : split_backward<false>(strip, t, gate);
      }
      add_leaf_gradients(t);
      gate.close(tile);
    }
  }

  void end() override {
    const int64_t outputs = p_.outputs;
    for (int64_t t = 0; t < group_.trees; ++t) {
      Real* to = grads_.leaves + (group_.first_tree + t) * count_ * outputs;
      for (int64_t l = 0; l < count_; l += kLanes)
        lanes_to_rows<false>(spaced(grad_leaves_[t * outputs] + l / kLanes, grad_leaves_.stride()),
                             outputs, strided(to + l * outputs, outputs), count_ - l);
    }
  }

 private:
  // These two return the gradients of the sums.
  const Band* of_means(int64_t t, const Band* grad_out) const {
    if (!p_.variance) return grad_out;
    const int64_t half = p_.outputs / 2;
    sum_leaves(t, half);
    Band *grad = grad_sums_.line(), *means = sums_.line();
    for (int64_t j = 0; j < half; ++j) {
      const Band of_square = grad[half + j] = grad_out[half + j];
      grad[j] = grad_out[j] - (means[j] + means[j]) * of_square;
    }
    return grad;
  }

  const Band* of_logs(const Tile& tile, const Strip& strip, int64_t t, const Band* grad_out,
                      GateStage& gate, std::vector<int64_t>& fallback) const {
    sum_leaves(t, p_.outputs);
    const Real smallest = smallest_sum(gate.both);
    Band *grad = grad_sums_.line(), *sums = sums_.line(), lowest = all(1);
    for (int64_t j = 0; j < p_.outputs; ++j) {
      lowest = min(sums[j], lowest);
      grad[j] = grad_out[j] / max(all(smallest), sums[j]);
    }
    if (!strip.below(lowest, smallest).any()) return grad;
    lowest = all(1);  // a sum whose output has no gradient may be small
    for (int64_t j = 0; j < p_.outputs; ++j)
      lowest =
          min(band_of([&](int q) { return grad_out[j].at[q] == 0 ? splat(1) : sums[j].at[q]; }),
              lowest);
    const Lanes small = strip.below(lowest, smallest);
    if (!small.any()) return grad;
    if (!gate.both) {
      gate.use_both(tile);
      split_tree(strip, t, gate);
      return of_logs(tile, strip, t, grad_out, gate, fallback);
    }
    strip.note(small, fallback);
    for (int64_t j = 0; j < p_.outputs; ++j) grad[j] = small.cleared(grad[j]);
    return grad;
  }

  // Sets the gradient of each leaf's mass, and adds to those of its scaled and inverse values.
  void sum_backward(const Strip& strip, int64_t t, const Band* grad_sums) const {
    const Plane& scaled = leaves_.scaled;
    Band *grad = grad_mass_.line() + nodes_, *product = weighted();
    gemm<false>(count_, {reals(scaled[t * p_.outputs]), 1, scaled.stride() * kLanes}, grad_sums,
                grad, p_.outputs);
    add_dot_products(product, grad_sums);
    if (!p_.label) return;
    for (int q = 0; q < kBand; ++q)
      lanes_to_rows<true>([=](int64_t l) { return product[l].at[q] * grad[l].at[q]; }, padded_,
                          by_label(strip, q, grad_inverse_, 0), kLanes);
    const Band* weight = weights_.line(0);
    for (int64_t l = 0; l < count_; ++l) grad[l] = grad[l] * weight[l];
  }

  // grad_scaled_lj += the sum over the rows of product_l * grad_sums_j. `Count` lanes hold leaves.
  template <int Count = kLanes>
  void add_dot_products(const Band* product, const Band* grad_sums) const {
    if constexpr (Count > 2)
      if (count_ < Count) return add_dot_products<Count / 2>(product, grad_sums);
    const int64_t outputs = p_.outputs, stride = grad_scaled_.stride();
    for (int64_t v = 0; v < leaves_.vectors; ++v, product += kLanes) {
      Vec* to = grad_scaled_[0] + v;
      for (int64_t j = 0; j < outputs; ++j, to += stride) {
        Vec sums[kLanes] = {};
#pragma GCC unroll 4
        for (int q = 0; q < kBand; ++q)
#pragma GCC unroll 16
          for (int l = 0; l < Count; ++l) {
            const Vec term = product[l].at[q] * grad_sums[j].at[q];
            sums[l] = q ? sums[l] + term : term;
          }
        *to += sum_each(sums);
      }
    }
  }

  template <bool Both>
  void split_backward(const Strip& strip, int64_t t, const GateStage& gate) const {
    const int64_t first = t * gate.tree_stride;
    const Forks forks(gate.branches, first, strip), to(gate.grad, first, strip);
    Band *mass = mass_.line(), *grad = grad_mass_.line();
    const bool given = Both && p_.input == Input::branches;
    const auto step = [&](int64_t n, const Belief<Band>& children) TREEATTN_LAMBDA {
      grad[n] = treeattn::split_backward(forks.at<Both>(n), children);
      if (given) {
        to.left(n) = mass[2 * n + 1] * children.no, to.right(n) = mass[2 * n + 2] * children.yes;
      } else {
        to.right(n) = mass[n] * (children.yes - children.no);
      }
    };
    const int64_t nodes = nodes_;
    const Real* share = &grad_shares_[t * count_];
    for (int64_t n = nodes / 2; n < nodes; ++n, share += 2)
      step(n, {grad[2 * n + 1] + all(share[0]), grad[2 * n + 2] + all(share[1])});
    for (int64_t n = nodes / 2 - 1; n >= 0; --n) step(n, {grad[2 * n + 1], grad[2 * n + 2]});
  }

  void add_leaf_gradients(int64_t t) const {
    for (int64_t j = 0, line = t * p_.outputs; j < p_.outputs; ++j, ++line) {
      for (int64_t v = 0; v < leaves_.vectors; ++v) {
        const Vec grad =
            grad_scaled_[j][v] * (p_.read == Read::mean ? splat(1) : leaves_.scaled[line][v]);
        grad_leaves_[line][v] += p_.label ? grad - grad_inverse_[j][v] : grad;
      }
    }
  }

  const Gradients<Real>& grads_;
  const Bands grad_out_;  // for each of the task's strips, if it is the same for all trees
  const Bands grad_sums_, grad_mass_;
  // [output][leaf], for one tree over the tile. The second is of the logarithm.
  const Plane grad_scaled_, grad_inverse_;
  const Plane grad_leaves_;        // [tree and output][leaf]
  std::vector<Real> grad_shares_;  // for one row
};

}  // namespace
}  // namespace treeattn::cpu
