// Splits each tree's probability down to its leaves, and reads them:
//   sum_j = sum_l mass_l * weight_l * scaled_lj,  where the weight is 1 or the label's inverse.
// The output is the sum itself for the mean, and otherwise its logarithm with the scaling undone.
// These are the forward steps, which the backward pass repeats.
#pragma once

#include "kernels/cpu/gemm.h"
#include "kernels/cpu/leaves.h"
#include "kernels/cpu/read_stage.h"

namespace treeattn::cpu {
namespace {

class Reader : public ReadStage {
 protected:
  Reader(const Problem<Real>& p, const Tiling& tiling, Range tiles)
      : p_(p),
        nodes_(p.n_nodes()),
        count_(p.n_leaves()),
        padded_(round_up(count_, kLanes)),
        rows_(tiling.rows_of(tiles)),
        strips_(ceil_div(rows_.end - rows_.begin, kStrip)),
        leaves_(p, tiling.largest.trees),
        mass_(nodes_ + padded_),
        weights_(padded_, p.label ? 2 : 0),
        sums_(p.outputs) {
    std::fill(leaf_mass() + count_, leaf_mass() + padded_, Band{});
    if (p.label) labels_.assign(p.label + rows_.begin, p.label + rows_.end);
    if (p.label) labels_.resize(strips_ * kStrip);
  }

  void begin(const Group& group) override {
    group_ = group;
    leaves_.load_group(group);
  }

  Real slack() const override {
    return p_.read == Read::mean ? 1 : leaves_.least_sum(group_) / smallest_sum(false);
  }

  // One half gives a sum with an absolute error of a few 1e-7, so the sum must not be small.
  Real smallest_sum(bool both) const {
    return both ? kSmallestTrusted<Real> : p_.coarse ? kSmallestCoarseSum : Real(0x1p-6);
  }
  static constexpr Real kSmallestCoarseSum = 0x1p-15;

  // The task's strips are numbered from its first row.
  int64_t number(const Strip& strip) const { return (strip.first_row - rows_.begin) / kStrip; }
  Strip numbered(int64_t number) const {
    return {{0, rows_.begin, rows_.end - rows_.begin, strips_}, number};
  }
  const int64_t* labels(const Strip& strip) const {
    return &labels_[strip.first_row - rows_.begin];
  }

  // Of a table's lines from `first` on, the one that belongs to the label of a lane's row.
  auto by_label(const Strip& strip, int q, const Plane& table, int64_t first) const {
    return [line = table.rows(first), label = labels(strip) + q * kLanes](int64_t r) {
      return line(label[r]);
    };
  }

  Band* leaf_mass() const { return mass_.line() + nodes_; }
  Band* weighted() const { return p_.label ? weights_.line(1) : leaf_mass(); }

  // Sets the mass of each node, and the weighted mass of each leaf.
  void split_tree(const Strip& strip, int64_t t, const GateStage& gate) const {
    const Forks forks(gate.branches, t * gate.tree_stride, strip);
    mass_.line()[0] = strip.ones();
    gate.both ? split_mass<true>(forks) : split_mass<false>(forks);
    if (!p_.label) return;
    Band *mass = leaf_mass(), *weight = weights_.line(0), *product = weights_.line(1);
    for (int q = 0; q < kBand; ++q)
      rows_to_lanes(by_label(strip, q, leaves_.inverse, t * p_.outputs), kLanes, padded_,
                    weight->at + q, kBand);
    for (int64_t l = 0; l < padded_; ++l) product[l] = mass[l] * weight[l];
  }

  // Sets the first `outputs` sums.
  void sum_leaves(int64_t t, int64_t outputs) const {
    const Real* scaled = reals(leaves_.scaled[t * p_.outputs]);
    in_pieces(count_, [&](auto add, int64_t l, int64_t length) {
      gemm<add>(outputs, {scaled + l, leaves_.scaled.stride() * kLanes, 1}, weighted() + l,
                sums_.line(), length);
    });
  }

  const Problem<Real>& p_;
  const int64_t nodes_, count_, padded_;  // inner nodes, leaves, and leaves in whole vectors
  const Range rows_;
  const int64_t strips_;
  Group group_{};
  Leaves leaves_;
  const Bands mass_, weights_, sums_;

 private:
  template <bool Both>
  TREEATTN_INLINE void split_mass(Forks forks) const {
    Band* mass = mass_.line();
    for (int64_t n = 0, nodes = nodes_; n < nodes; ++n) {
      const Belief<Band> children = split(mass[n], forks.at<Both>(n));
      mass[2 * n + 1] = children.no, mass[2 * n + 2] = children.yes;
    }
  }

  std::vector<int64_t> labels_;  // of the task's rows, padded
};

}  // namespace
}  // namespace treeattn::cpu
