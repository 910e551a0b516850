// What becomes of the branches: the split and read stages, with rows in the lanes. An array over
// nodes, leaves or outputs has two vectors for each, so that it covers a strip.
#pragma once

#include "kernels/cpu/plan.h"
#include "kernels/cpu/vec_math.h"

namespace treeattn::cpu {
namespace {

// `take` returns false, having added to no result, if the tile needs both halves. With both, it
// leaves out the rows that need the wide range, and lists them in `redo`.
// In a backward pass it replaces each right branch with the gradient of going right; given branches
// get the gradients of both their logarithms.
class Sink {
 public:
  virtual ~Sink() = default;
  virtual void begin(const Group& group) = 0;
  virtual bool take(const Tile& tile, bool both, const Branches& branches, Redo& redo) = 0;
};

struct Strip {
  int64_t first_row, rows;

  Strip(const Tile& tile, int64_t index)
      : first_row(tile.first_row + index * kStrip), rows(tile.rows - index * kStrip) {}

  int64_t first(int q) const { return first_row + q * kLanes; }
  int64_t count(int q) const { return rows - q * kLanes; }
  Mask valid(int q) const { return first_lanes(count(q)); }

  // Between an array over outputs and a tree's part of the output, or of its gradient.
  void load(const Problem<Real>& p, const Real* out, int64_t tree, Vec* to) const {
    for (int q = 0; q < 2; ++q)
      rows_to_lanes(strided(out + p.out_index(first(q), tree), p.out_index(1, 0)), count(q),
                    p.outputs, to + q, 2);
  }

  template <bool Add>
  void store(const Problem<Real>& p, const Vec* from, int64_t tree, Real* out) const {
    for (int q = 0; q < 2; ++q)
      lanes_to_rows<Add>(from + q, 2, p.outputs,
                         strided(out + p.out_index(first(q), tree), p.out_index(1, 0)), count(q));
  }
};

// Vector i of an array over nodes, at the node's children or in its branches.
TREEATTN_INLINE uint64_t left_child(uint64_t i) { return 2 * i + 2 - i % 2; }
TREEATTN_INLINE uint64_t left_branch(uint64_t i) { return 2 * i - i % 2; }

// Calls visit(i) for each vector of an array over the inner nodes, parents first or last.
template <class Visit>
TREEATTN_INLINE void down_the_tree(int64_t nodes, Visit visit) {
  for (uint64_t n = 0; n < static_cast<uint64_t>(nodes); ++n) visit(2 * n), visit(2 * n + 1);
}

template <class Visit>
TREEATTN_INLINE void up_the_tree(int64_t nodes, Visit visit) {
  for (uint64_t n = nodes; n-- > 0;) visit(2 * n), visit(2 * n + 1);
}

}  // namespace
}  // namespace treeattn::cpu
