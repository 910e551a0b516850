// The forward and backward passes, compiled once for each instruction set and each Real.
//
// Rows take the cheapest arithmetic that is precise enough for them: the true half of each belief
// alone, then both halves, then the wide range of fallback.h. Backward recomputes the forward pass
// tile by tile, apart from what saved.h finds small enough to keep.
#include "kernels/cpu/attention.h"
#include "kernels/cpu/belief_inputs.h"
#include "kernels/cpu/certain_inputs.h"
#include "kernels/cpu/fallback.h"
#include "kernels/cpu/gate.h"
#include "kernels/cpu/listed_gate.h"
#include "kernels/cpu/loss.h"
#include "kernels/cpu/partials.h"
#include "kernels/cpu/read_backward.h"
#include "kernels/cpu/read_forward.h"

namespace treeattn::cpu {
namespace {

// What the tasks of a pass share.
struct Pass {
  Pass(const Problem<Real>& p, bool backward, const Threads& threads, const Memo& memo)
      : p(p), tiling(p, threads.count), saved(p, tiling, memo) {
    if (p.shortlist) return;
    if (p.input == Input::beliefs) {
      inputs = std::make_unique<BeliefInputs>(p, tiling, threads);
    } else if (p.input != Input::branches) {
      inputs = std::make_unique<CertainInputs>(p, tiling, backward, threads);
    }
  }

  const Problem<Real>& p;
  const Tiling tiling;
  const SavedForBackward saved;
  std::unique_ptr<Inputs> inputs;
};

// One thread's share of a pass. It has either outputs or gradients, which no other task writes.
struct Task {
  const Pass& pass;
  int64_t tree_part, row_part;
  const Outputs<Real>* outputs;
  const Gradients<Real>* grads;
  const Problem<Real>& p = pass.p;
  const Tiling& tiling = pass.tiling;
  const Range tiles = part_of(tiling.tiles, row_part, tiling.row_parts);

  void zero_rows(Real* array, int64_t width) const {
    const Range rows = tiling.rows_of(tiles);
    std::fill(array + rows.begin * width, array + rows.end * width, 0);
  }

  std::unique_ptr<GateStage> make_source() const {
    if (p.shortlist) return std::make_unique<ListedGate>(p, tiling, grads);
    if (!pass.inputs) return std::make_unique<GivenBranches>(p, tiling, grads);
    return std::make_unique<Gate>(p, tiling, tiles, *pass.inputs, pass.saved, grads);
  }

  std::unique_ptr<ReadStage> make_sink() const {
    if (p.read == Read::attention) return std::make_unique<Attention>(p, outputs, grads);
    if (grads) return std::make_unique<BackwardReader>(p, tiling, tiles, *grads);
    return std::make_unique<ForwardReader>(p, tiling, tiles, *outputs);
  }

  void run() const {
    [[maybe_unused]] const FlushSubnormals flush;
    const auto gate = make_source();
    const auto reader = make_sink();
    for (int64_t g = 0; g < tiling.groups_per_part; ++g) {
      const Group group = tiling.group(tree_part, g);
      if (group.trees == 0) break;
      Underflows fallback(group.trees);
      reader->begin(group);
      gate->begin(group, reader->slack());
      for (int64_t index = tiles.begin; index < tiles.end; ++index) {
        const Tile tile = tiling.tile(index);
        gate->forward(tile);
        reader->take(tile, *gate, fallback);
        if (grads) gate->backward(tile);
      }
      gate->end();
      reader->end();
      for (int64_t t = 0; t < group.trees; ++t) {
        if (fallback[t].empty()) continue;
        grads ? fallback_backward(p, group.first_tree + t, fallback[t], *grads)
              : fallback_forward(p, group.first_tree + t, fallback[t], outputs->out);
      }
    }
    gate->finish();
    reader->finish();
  }
};

void run_tasks(const Problem<Real>& p, const Outputs<Real>& outputs, const Threads& threads,
               const Memo& memo) {
  const Pass pass(p, false, threads, memo);
  const Tiling& tiling = pass.tiling;
  const Partials out(outputs.out, p.rows * p.outputs, p.join ? tiling.tree_parts : 1);
  const Partials share(outputs.share, p.trees * p.n_leaves(), tiling.row_parts);
  threads.run(tiling.tree_parts * tiling.row_parts, [&](int64_t index) {
    const int64_t trees = index / tiling.row_parts, rows = index % tiling.row_parts;
    const Outputs<Real> own{out[p.join ? trees : 0], share[rows]};
    const Task task{pass, trees, rows, &own, nullptr};
    if (p.join) task.zero_rows(own.out, p.outputs);
    task.run();
  });
  out.sum(threads);
  share.sum(threads);
}

void run_tasks(const Problem<Real>& p, const Gradients<Real>& grads, const Threads& threads,
               const Memo& memo) {
  const Pass pass(p, true, threads, memo);
  const Tiling& tiling = pass.tiling;
  const int64_t slots = p.trees * p.n_nodes() * p.slots;
  const int64_t x_width = grads.x_columns * (p.input == Input::beliefs ? 2 : 1);
  const Partials x(grads.x, p.rows * x_width, p.select ? tiling.tree_parts : 1);
  const Partials select(grads.select, slots * p.n_choices(), tiling.row_parts);
  const Partials negate(grads.negate, slots, tiling.row_parts);
  const Partials boundary(grads.boundary, slots, tiling.row_parts);
  const Partials leaves(grads.leaves, p.trees * p.n_leaves() * p.outputs, tiling.row_parts);
  threads.run(tiling.tree_parts * tiling.row_parts, [&](int64_t index) {
    const int64_t trees = index / tiling.row_parts, rows = index % tiling.row_parts;
    const Gradients<Real> own{grads.out,    grads.share,  grads.x_columns, x[p.select ? trees : 0],
                              select[rows], negate[rows], boundary[rows],  leaves[rows]};
    const Task task{pass, trees, rows, nullptr, &own};
    if (p.select && own.x) task.zero_rows(own.x, x_width);
    task.run();
  });
  for (const Partials* partials : {&x, &select, &negate, &boundary, &leaves})
    partials->sum(threads);
}

}  // namespace

namespace TREEATTN_ISA {

void run(const Problem<Real>& p, const Outputs<Real>& outputs, const Threads& threads,
         const Memo& memo) {
  if (p.loss.kind == Leaf::none) return run_tasks(p, outputs, threads, memo);
  const LossStage loss(p);
  loss.tabulate();
  const Outputs<Real> inner{loss.steps.grad_out, loss.steps.grad_share};
  run_tasks(loss.steps.reading(p), inner, threads, memo);
  *outputs.out = loss.cost();
}

void run(const Problem<Real>& p, const Gradients<Real>& grads, const Threads& threads,
         const Memo& memo) {
  if (p.loss.kind == Leaf::none) return run_tasks(p, grads, threads, memo);
  const LossStage loss(p);
  const LossSteps<Real>& steps = loss.steps;
  std::vector<Real> scaled(steps.grad_out, steps.grad_share + steps.all_leaves);
  for (Real& grad : scaled) grad *= *grads.out;
  std::vector<Real> grad_table(steps.all_leaves * steps.width);
  Gradients<Real> inner = grads;
  inner.out = scaled.data(), inner.share = inner.out + p.rows * steps.width;
  inner.leaves = grad_table.data();
  run_tasks(steps.reading(p), inner, threads, memo);
  loss.tabulate_backward(grad_table.data(), grads.leaves);
}

}  // namespace TREEATTN_ISA
}  // namespace treeattn::cpu
