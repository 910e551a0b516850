// The select stage: y = sum_i s_i P(x_i = half), with slots in the lanes. The planes of selections
// are [slot vector][input], and those of y are [slot vector][row of the tile].
#pragma once

#include "kernels/cpu/plan.h"

namespace treeattn::cpu {
namespace {

// The rows, made ready once and then read by all tasks.
class Inputs {
 public:
  virtual ~Inputs() = default;

  virtual void select(int half, const Group& group, const Tile& tile, const Plane& selection,
                      const Plane& y) const = 0;

  // grad_selection_i += sum over rows of grad_y * P(x_i = half)
  virtual void select_backward(int half, const Group& group, const Tile& tile, const Plane& grad_y,
                               const Plane& grad_selection) const = 0;

  // Adds to the gradient of x. `scratch` belongs to the task; `new_group` says when what it holds
  // of the selections is out of date.
  struct Scratch {
    Plane selection, sums;
    bool new_group = true;
  };
  virtual void input_backward(const Group& group, const Tile& tile, const Plane& selection,
                              const Plane& grad_y, const Gradients<Real>& grads,
                              Scratch& scratch) const = 0;
};

template <class Function>
void for_each_tile(const Plan& plan, const Threads& threads, Function function) {
  const int64_t tasks = std::min(plan.tiles, plan.tree_parts * plan.row_parts);
  threads.run(tasks, [&](int64_t task) {
    const Range range = part_of(plan.tiles, task, tasks);
    for (int64_t index = range.begin; index < range.end; ++index) function(plan.tile(index));
  });
}

}  // namespace
}  // namespace treeattn::cpu
