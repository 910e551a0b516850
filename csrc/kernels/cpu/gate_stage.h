// Where branches come from: a gate, or the caller.
#pragma once

#include "kernels/cpu/tiling.h"
#include "simd/math.h"

namespace treeattn::cpu {
namespace {

// A number for each side of each node of a group and each row of a tile, with rows in the lanes.
class Branches {
 public:
  explicit Branches(const Tiling& tiling)
      : plane_(2 * tiling.held_nodes, tiling.tile_rows / kLanes) {}

  Vec* left(int64_t node) const { return plane_[2 * node]; }
  Vec* right(int64_t node) const { return plane_[2 * node + 1]; }
  int64_t side_stride() const { return plane_.stride(); }
  int64_t node_stride() const { return 2 * plane_.stride(); }

  // A gate fills whole vectors of rows, and a reader reads whole strips.
  void clear_tail(const Group& group, const Tile& tile) const {
    for (int64_t v = tile.padded_rows() / kLanes; v < tile.strips * kBand; ++v)
      for (int64_t line = 0; line < 2 * group.nodes; ++line) plane_[line][v] = Vec{};
  }

 private:
  Plane plane_;
};

// A task calls `begin` for each group, then `forward` and perhaps `backward` for each tile, then
// `end`, and at last `finish`. Without `both`, only the right branches are computed, and the left
// are one minus them. `backward` starts from the gradient of going right, in `grad.right`.
//
// A reader calls `open` before each tree of a tile, and in a backward pass `close` after it.
class GateStage {
 public:
  explicit GateStage(const Tiling& tiling)
      : branches(tiling), grad(tiling), tree_stride(tiling.tree_stride) {}
  virtual ~GateStage() = default;
  virtual void begin(const Group& group, Real slack) = 0;  // the slack is the reader's
  virtual void forward(const Tile& tile) = 0;
  virtual void open(const Tile&, int64_t /* tree */) {}
  virtual void use_both(const Tile&) {}  // at least for this tile of this tree
  virtual void close(const Tile&) {}
  virtual void backward(const Tile& tile) = 0;
  virtual void end() {}
  virtual void finish() {}

  const Branches branches, grad;
  const int64_t tree_stride;
  bool both = true;
};

// Its `grad` holds the gradients of the logarithms of both branches.
class GivenBranches final : public GateStage {
 public:
  GivenBranches(const Problem<Real>& p, const Tiling& tiling, const Gradients<Real>* grads)
      : GateStage(tiling), p_(p), grads_(grads) {}

  void begin(const Group& group, Real) override { group_ = group; }

  void forward(const Tile& tile) override {
    const int64_t stride = branches.side_stride();
    for (int64_t r = 0; r < tile.strips * kStrip; r += kLanes) {
      rows_to_lanes(rows(static_cast<const Real*>(p_.x), tile.first_row + r), tile.rows - r,
                    2 * group_.nodes, branches.left(0) + r / kLanes, stride);
    }
    for (int64_t i = 0; i < 2 * group_.nodes; ++i) {
      Band* line = bands(branches.left(0) + i * stride);
      for (int64_t s = 0; s < tile.strips; ++s) line[s] = exp(line[s]);
    }
  }

  void backward(const Tile& tile) override {
    for (int64_t r = 0; grads_->x && r < tile.rows; r += kLanes) {
      lanes_to_rows<false>(spaced(grad.left(0) + r / kLanes, grad.side_stride()), 2 * group_.nodes,
                           rows(grads_->x, tile.first_row + r), tile.rows - r);
    }
  }

 private:
  template <class T>
  auto rows(T* array, int64_t first_row) const -> decltype(strided(array, 0)) {
    const int64_t per_tree = 2 * p_.n_nodes();
    return strided(array + (first_row * p_.trees + group_.first_tree) * per_tree,
                   p_.trees * per_tree);
  }

  const Problem<Real>& p_;
  const Gradients<Real>* grads_;
  Group group_{};
};

}  // namespace
}  // namespace treeattn::cpu
