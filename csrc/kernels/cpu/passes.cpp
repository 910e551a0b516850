// The forward and backward passes, compiled once for each instruction set and each Real.
//
// Rows take the cheapest arithmetic that is precise enough for them: the true half of each belief
// alone, then both halves, then the wide range of redo.h. Backward recomputes the forward pass tile
// by tile, apart from what kept.h finds small enough to keep.
#include "kernels/cpu/attention.h"
#include "kernels/cpu/belief_inputs.h"
#include "kernels/cpu/certain_inputs.h"
#include "kernels/cpu/gate.h"
#include "kernels/cpu/partials.h"
#include "kernels/cpu/read_backward.h"
#include "kernels/cpu/read_forward.h"
#include "kernels/cpu/redo.h"

namespace treeattn::cpu {
namespace {

// What the tasks of a pass share.
struct Pass {
  Pass(const Problem<Real>& p, bool backward, const Threads& threads, const Memo& memo)
      : p(p), plan(p, threads.count), kept(p, plan, memo) {
    if (p.input == Input::beliefs) {
      inputs = std::make_unique<BeliefInputs>(p, plan, threads);
    } else if (p.input != Input::branches) {
      inputs = std::make_unique<CertainInputs>(p, plan, backward, threads);
    }
  }

  const Problem<Real>& p;
  const Plan plan;
  const Kept kept;
  std::unique_ptr<Inputs> inputs;
};

// One thread's share of a pass. It has either outputs or gradients, which no other task writes.
struct Task {
  const Pass& pass;
  int64_t tree_part, row_part;
  const Outputs<Real>* outputs;
  const Gradients<Real>* grads;
  const Problem<Real>& p = pass.p;
  const Plan& plan = pass.plan;
  const Range tiles = part_of(plan.tiles, row_part, plan.row_parts);

  void zero_rows(Real* array, int64_t width) const {
    const Range rows = plan.rows_of(tiles);
    std::fill(array + rows.begin * width, array + rows.end * width, 0);
  }

  std::unique_ptr<Source> make_source() const {
    if (!pass.inputs) return std::make_unique<GivenBranches>(p, plan, grads);
    return std::make_unique<Gate>(p, plan, tiles, *pass.inputs, pass.kept, grads);
  }

  std::unique_ptr<Sink> make_sink() const {
    if (p.read == Read::attention) return std::make_unique<Attention>(p, outputs, grads);
    if (grads) return std::make_unique<BackwardReader>(p, plan, tiles, *grads);
    return std::make_unique<ForwardReader>(p, plan, tiles, *outputs);
  }

  void run() const {
    [[maybe_unused]] const FlushSubnormals flush;
    const auto source = make_source();
    const auto sink = make_sink();
    for (int64_t g = 0; g < plan.groups_per_part; ++g) {
      const Group group = plan.group(tree_part, g);
      if (group.trees == 0) break;
      Redo redo(group.trees);
      sink->begin(group);
      source->begin(group, sink->slack());
      for (int64_t index = tiles.begin; index < tiles.end; ++index) {
        const Tile tile = plan.tile(index);
        source->forward(tile);
        sink->take(tile, *source, redo);
        if (grads) source->backward(tile);
      }
      source->end();
      sink->end();
      for (int64_t t = 0; t < group.trees; ++t) {
        if (redo[t].empty()) continue;
        grads ? redo_backward(p, group.first_tree + t, redo[t], *grads)
              : redo_forward(p, group.first_tree + t, redo[t], outputs->out);
      }
    }
    source->finish();
    sink->finish();
  }
};

}  // namespace

namespace TREEATTN_ISA {

void run(const Problem<Real>& p, const Outputs<Real>& outputs, const Threads& threads,
         const Memo& memo) {
  const Pass pass(p, false, threads, memo);
  const Plan& plan = pass.plan;
  const Partials out(outputs.out, p.rows * p.outputs, p.join ? plan.tree_parts : 1);
  const Partials share(outputs.share, p.trees * p.n_leaves(), plan.row_parts);
  threads.run(plan.tree_parts * plan.row_parts, [&](int64_t index) {
    const int64_t trees = index / plan.row_parts, rows = index % plan.row_parts;
    const Outputs<Real> own{out[p.join ? trees : 0], share[rows]};
    const Task task{pass, trees, rows, &own, nullptr};
    if (p.join) task.zero_rows(own.out, p.outputs);
    task.run();
  });
  out.sum(threads);
  share.sum(threads);
}

void run(const Problem<Real>& p, const Gradients<Real>& grads, const Threads& threads,
         const Memo& memo) {
  const Pass pass(p, true, threads, memo);
  const Plan& plan = pass.plan;
  const int64_t slots = p.trees * p.n_nodes() * p.slots;
  const int64_t x_width = grads.x_columns * (p.input == Input::beliefs ? 2 : 1);
  const Partials x(grads.x, p.rows * x_width, pass.inputs ? plan.tree_parts : 1);
  const Partials select(grads.select, slots * p.inputs, plan.row_parts);
  const Partials negate(grads.negate, slots, plan.row_parts);
  const Partials boundary(grads.boundary, slots, plan.row_parts);
  const Partials leaves(grads.leaves, p.trees * p.n_leaves() * p.outputs, plan.row_parts);
  threads.run(plan.tree_parts * plan.row_parts, [&](int64_t index) {
    const int64_t trees = index / plan.row_parts, rows = index % plan.row_parts;
    const Gradients<Real> own{
        grads.out,    grads.share,  grads.x_columns, x[pass.inputs ? trees : 0],
        select[rows], negate[rows], boundary[rows],  leaves[rows]};
    const Task task{pass, trees, rows, nullptr, &own};
    if (pass.inputs && own.x) task.zero_rows(own.x, x_width);
    task.run();
  });
  for (const Partials* partials : {&x, &select, &negate, &boundary, &leaves})
    partials->sum(threads);
}

}  // namespace TREEATTN_ISA
}  // namespace treeattn::cpu
