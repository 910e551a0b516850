// The select stage: y = sum_i s_i P(x_i = half), with slots in the lanes. The planes of selections
// are [slot vector][input], and those of y are [slot vector][row of the tile].
#pragma once

#include "kernels/cpu/heads.h"

namespace treeattn::cpu {
namespace {

// One task's part of the gradient of x. It sums over the groups, and `finish` adds it to the
// result.
class InputGradient {
 public:
  virtual ~InputGradient() = default;
  virtual void begin(const Group& group, const Plane& selection) = 0;
  virtual void add(const Tile& tile, const Plane& grad_y) = 0;
  virtual void finish() = 0;
};

// The rows, made ready once and then read by all tasks.
class Inputs {
 public:
  virtual ~Inputs() = default;

  virtual void select(int half, const Group& group, const Tile& tile, const Plane& selection,
                      const Plane& y) const = 0;

  // grad_selection_i += sum over rows of grad_y * P(x_i = half)
  // Each line of `grad_y` has a spare vector after the rows of a full tile.
  virtual void select_backward(int half, const Group& group, const Tile& tile, const Plane& grad_y,
                               const Plane& grad_selection) const = 0;

  virtual std::unique_ptr<InputGradient> gradient(Range tiles,
                                                  const Gradients<Real>& grads) const = 0;

  // One task's heads, or null where a second half costs too little for them to pay.
  virtual std::unique_ptr<Heads> heads() const { return nullptr; }
};

// Shares the preparation of the tiles, each in `pieces`, among the threads that the tiling uses.
template <class Function>
void for_each_piece(const Tiling& tiling, int64_t pieces, const Threads& threads,
                    Function function) {
  const int64_t tasks = std::min(tiling.tiles * pieces, tiling.tree_parts * tiling.row_parts);
  threads.run(tasks, [&](int64_t task) {
    const Range range = part_of(tiling.tiles * pieces, task, tasks);
    for (int64_t i = range.begin; i < range.end; ++i) function(tiling.tile(i / pieces), i % pieces);
  });
}

}  // namespace
}  // namespace treeattn::cpu
