// A group's leaves as the read stage multiplies them, with leaves in the lanes.
#pragma once

#include <cmath>

#include "kernels/cpu/tiling.h"
#include "simd/math.h"

namespace treeattn::cpu {
namespace {

// Log-values become exp(leaf - top), with the top of each output's column, so they are at most 1.
// With labels, `inverse` is exp(bottom - leaf).
struct Leaves {
  Leaves(const Problem<Real>& p, int64_t trees)
      : vectors(ceil_div(p.n_leaves(), kLanes)),
        output_vectors(ceil_div(p.outputs, kLanes)),
        scaled(trees * p.outputs, vectors),
        inverse(p.label ? trees * p.outputs : 0, vectors),
        top(trees, output_vectors),
        bottom(trees, output_vectors),
        p_(p),
        columns_(1, p.n_leaves()) {
    if (p.n_leaves() < kLanes) scaled.fill(0), inverse.fill(0);
  }

  void load_group(const Group& group) {
    for (int64_t t = 0; t < group.trees; ++t)
      for (int64_t v = 0; v < output_vectors; ++v) load_columns(group.first_tree + t, t, v);
  }

  // No mixture of a tree's scaled leaves is less than this, whatever the label.
  Real least_sum(const Group& group) const {
    Real lowest = 0;
    for (int64_t t = 0; t < group.trees; ++t)
      for (int64_t j = 0; j < p_.outputs; ++j)
        lowest = std::min(lowest, reals(bottom[t])[j] - reals(top[t])[j]);
    return std::exp(p_.label ? 2 * lowest : lowest);
  }

  const int64_t vectors, output_vectors;
  const Plane scaled, inverse;  // [tree and output][leaf]
  const Plane top, bottom;      // [tree][output]

 private:
  void load_columns(int64_t tree, int64_t t, int64_t v) {
    const int64_t count = p_.n_leaves(), outputs = p_.outputs - v * kLanes;
    const Real* from = p_.leaves + tree * count * p_.outputs + v * kLanes;
    const Real* end = p_.leaves + p_.trees * count * p_.outputs;
    Vec *column = columns_[0], high = splat(-kInfinity), low = splat(kInfinity);
    for (int64_t l = 0; l < count; ++l, from += p_.outputs) {
      column[l] = load(from, end - from);  // the lanes past the outputs are never used
      high = max(high, column[l]), low = min(low, column[l]);
    }
    top[t][v] = high = high == -kInfinity ? Vec{} : high;
    bottom[t][v] = low;
    const int64_t line = t * p_.outputs + v * kLanes;
    if (p_.read == Read::mean) {
      lanes_to_rows<false>(spaced(column, 1), count, scaled.rows(line), outputs);
      return;
    }
    lanes_to_rows<false>([=](int64_t l) TREEATTN_LAMBDA { return exp(column[l] - high); }, count,
                         scaled.rows(line), outputs);
    if (!p_.label) return;
    lanes_to_rows<false>([=](int64_t l) TREEATTN_LAMBDA { return exp(low - column[l]); }, count,
                         inverse.rows(line), outputs);
  }

  const Problem<Real>& p_;
  const Plane columns_;
};

}  // namespace
}  // namespace treeattn::cpu
