// The forward and backward passes, compiled once for each instruction set and each Real.
//
// Rows take the cheapest arithmetic that is precise enough for them: the true half of each belief
// alone, then both halves, then the wide range of redo.h. Backward recomputes the forward pass tile
// by tile, so nothing of size rows x nodes is kept.
#include "kernels/cpu/attention.h"
#include "kernels/cpu/belief_inputs.h"
#include "kernels/cpu/certain_inputs.h"
#include "kernels/cpu/gate.h"
#include "kernels/cpu/read.h"
#include "kernels/cpu/redo.h"

namespace treeattn::cpu {
namespace {

std::unique_ptr<Inputs> make_inputs(const Problem<Real>& p, const Plan& plan,
                                    const Threads& threads) {
  if (p.input == Input::branches) return nullptr;
  if (p.input == Input::beliefs) return std::make_unique<BeliefInputs>(p, plan, threads);
  return std::make_unique<CertainInputs>(p, plan, threads);
}

// One thread's share of a pass. It has either outputs or gradients, which no other task writes.
struct Task {
  const Problem<Real>& p;
  const Plan& plan;
  const Inputs* inputs;
  int64_t tree_part, row_part;
  const Outputs<Real>* outputs;
  const Gradients<Real>* grads;

  Range tiles() const { return part_of(plan.tiles, row_part, plan.row_parts); }

  void zero_rows(Real* array, int64_t width) const {
    const auto start = [&](int64_t tile) {
      return array + std::min(tile * plan.tile_rows, p.rows) * width;
    };
    std::fill(start(tiles().begin), start(tiles().end), 0);
  }

  std::unique_ptr<Source> make_source() const {
    if (!inputs) return std::make_unique<GivenBranches>(p, grads);
    return std::make_unique<Gate>(p, plan, *inputs, grads);
  }

  std::unique_ptr<Sink> make_sink() const {
    if (p.read == Read::attention) return std::make_unique<Attention>(p, outputs, grads);
    if (grads) return std::make_unique<BackwardReader>(p, plan, *grads);
    return std::make_unique<ForwardReader>(p, plan, *outputs);
  }

  void run() const {
    [[maybe_unused]] const FlushSubnormals flush;
    const auto source = make_source();
    const auto sink = make_sink();
    const Branches branches(plan);
    // Once a tile needs both halves the next ones probably will, so the task keeps to them.
    bool both = !inputs || p.read == Read::attention;
    const Range groups = part_of(plan.groups, tree_part, plan.tree_parts);
    for (int64_t g = groups.begin; g < groups.end; ++g) {
      const Group group = plan.group(g);
      Redo redo(group.trees);
      source->begin(group);
      sink->begin(group);
      for (int64_t index = tiles().begin; index < tiles().end; ++index) {
        const Tile tile = plan.tile(index);
        for (;; both = true) {
          source->forward(tile, both, branches);
          if (sink->take(tile, both, branches, redo)) break;
        }
        if (grads) source->backward(tile, both, branches);
      }
      source->end();
      for (int64_t t = 0; t < group.trees; ++t) {
        if (redo[t].empty()) continue;
        grads ? redo_backward(p, group.first_tree + t, redo[t], *grads)
              : redo_forward(p, group.first_tree + t, redo[t], outputs->out);
      }
    }
  }
};

}  // namespace

namespace TREEATTN_ISA {

void run(const Problem<Real>& p, const Outputs<Real>& outputs, const Threads& threads) {
  const Plan plan(p, threads.count);
  const auto inputs = make_inputs(p, plan, threads);
  const Partials out(outputs.out, p.rows * p.outputs, p.join ? plan.tree_parts : 1);
  const Partials share(outputs.share, p.trees * p.n_leaves(), plan.row_parts);
  threads.run(plan.tree_parts * plan.row_parts, [&](int64_t index) {
    const int64_t trees = index / plan.row_parts, rows = index % plan.row_parts;
    const Outputs<Real> own{out[p.join ? trees : 0], share[rows]};
    const Task task{p, plan, inputs.get(), trees, rows, &own, nullptr};
    if (p.join) task.zero_rows(own.out, p.outputs);
    task.run();
  });
  out.sum(threads);
  share.sum(threads);
}

void run(const Problem<Real>& p, const Gradients<Real>& grads, const Threads& threads) {
  const Plan plan(p, threads.count);
  const auto inputs = make_inputs(p, plan, threads);
  const int64_t slots = p.trees * p.n_nodes() * p.slots;
  const int64_t x_width = grads.x_columns * (p.input == Input::beliefs ? 2 : 1);
  const Partials x(grads.x, p.rows * x_width, inputs ? plan.tree_parts : 1);
  const Partials select(grads.select, slots * p.inputs, plan.row_parts);
  const Partials negate(grads.negate, slots, plan.row_parts);
  const Partials boundary(grads.boundary, slots, plan.row_parts);
  const Partials leaves(grads.leaves, p.trees * p.n_leaves() * p.outputs, plan.row_parts);
  threads.run(plan.tree_parts * plan.row_parts, [&](int64_t index) {
    const int64_t trees = index / plan.row_parts, rows = index % plan.row_parts;
    const Gradients<Real> own{grads.out,    grads.share,  grads.x_columns, x[inputs ? trees : 0],
                              select[rows], negate[rows], boundary[rows],  leaves[rows]};
    const Task task{p, plan, inputs.get(), trees, rows, nullptr, &own};
    if (inputs && own.x) task.zero_rows(own.x, x_width);
    task.run();
  });
  for (const Partials* partials : {&x, &select, &negate, &boundary, &leaves})
    partials->sum(threads);
}

}  // namespace TREEATTN_ISA
}  // namespace treeattn::cpu
