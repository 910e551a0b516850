// A group's leaves as the read stage multiplies them, with outputs in the lanes.
#pragma once

#include "kernels/cpu/plan.h"
#include "kernels/cpu/vec_math.h"

namespace treeattn::cpu {
namespace {

// Log-values become exp(leaf - top), with the top of each output's column, so they are at most 1.
// With labels, `inverse` is exp(bottom - leaf), with leaves in the lanes.
struct Leaves {
  Leaves(const Problem<Real>& p, int64_t trees)
      : vectors(ceil_div(p.outputs, kLanes)),
        scaled(trees * p.n_leaves(), vectors),
        top(trees, vectors),
        bottom(trees, vectors),
        inverse(p.label ? trees * vectors * kLanes : 0, ceil_div(p.n_leaves(), kLanes)),
        p_(p),
        column_(1, p.n_leaves()) {}

  void load_group(const Group& group) {
    for (int64_t t = 0; t < group.trees; ++t)
      for (int64_t v = 0; v < vectors; ++v) load_columns(group.first_tree + t, t, v);
  }

  const int64_t vectors;
  Plane scaled;       // [tree and leaf][output]
  Plane top, bottom;  // [tree][output]
  Plane inverse;      // [tree and output][leaf]

 private:
  void load_columns(int64_t tree, int64_t t, int64_t v) {
    const int64_t count = p_.n_leaves();
    const Real* from = p_.leaves + tree * count * p_.outputs + v * kLanes;
    Vec *column = column_[0], high = splat(-kInfinity), low = splat(kInfinity);
    for (int64_t l = 0; l < count; ++l) {
      column[l] = load(from + l * p_.outputs, p_.outputs - v * kLanes);
      high = max(high, column[l]), low = min(low, column[l]);
    }
    top[t][v] = high = high == -kInfinity ? Vec{} : high;
    bottom[t][v] = low;
    for (int64_t l = 0; l < count; ++l)
      scaled[t * count + l][v] = p_.read == Read::mean ? column[l] : exp(column[l] - high);
    if (!p_.label) return;
    for (int64_t l = 0; l < count; ++l) column[l] = exp(low - column[l]);
    lanes_to_rows<false>(
        column, 1, count,
        strided(reals(inverse[(t * vectors + v) * kLanes]), inverse.stride() * kLanes), kLanes);
  }

  const Problem<Real>& p_;
  Plane column_;
};

}  // namespace
}  // namespace treeattn::cpu
