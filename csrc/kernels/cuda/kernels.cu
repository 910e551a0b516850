// The order of the launches. docs/cuda.md describes each kernel.
//
// This is compiled once for each TREEATTN_REAL. A small batch takes about as long as its launches
// do, so short jobs that do not depend on each other share one.
#include "kernels/cuda/kernels.h"

#include "kernels/cuda/outputs.cuh"
#include "kernels/cuda/plan.cuh"
#include "kernels/cuda/prepare.cuh"
#include "kernels/cuda/sum_parts.cuh"

namespace treeattn::cuda {
namespace {

using Real = TREEATTN_REAL;

Grid grid_of(const Pass<Real>& p, Band band, int lines) {
  return {p.tiles * p.trees << band.top, subtree_threads(band.depth),
          subtree_bytes<Real>(band.depth, lines)};
}

void run_gates(const Pass<Real>& p, const Device& device) {
  const int64_t slots = p.fresh ? p.slot_lines() : 0, trees = p.fresh && p.leaves ? p.trees : 0;
  const int64_t warps = trees * kPrepareWarps + slots + p.tiles * ceil_div(p.inputs, kWarp);
  launch(device, "preparing the probabilities", prepare<Real>,
         warps_for(std::max<int64_t>(warps, 1), kPrepareThreads), p, trees, slots);
  if (p.shortlist) {
    launch(device, "running the gates",
           p.certain() ? listed_gate<true, Real> : listed_gate<false, Real>,
           {p.groups * p.tiles, kListedThreads}, p);
  } else {
    launch(device, "running the gates", p.certain() ? gate<true, Real> : gate<false, Real>,
           warps_for(p.groups * p.tiles, kGateThreads), p);
  }
}

// The sums over the leaves, and the flags.
void descend(const Pass<Real>& p, const Device& device) {
  if (p.needs_sums()) {
    const Band band{p.depth - p.subtree_depth, p.subtree_depth};
    launch(device, "splitting the attention", split_and_read<Real>, grid_of(p, band, kForwardLines),
           p, band);
  }
  if (!p.leaves || !p.tiled()) return;
  launch(device, "totalling the subtrees", add_subtrees<Real>,
         threads_for(p.tiles * kTile * p.trees * lanes_for(p.width / 4)), p);
}

void ascend(const Pass<Real>& p, const Device& device) {
  const Real* below = nullptr;
  for (int bottom = p.depth, turn = 0; bottom > 0; bottom -= p.subtree_depth, ++turn) {
    const int depth = std::min(bottom, p.subtree_depth);
    const Band band{bottom - depth, depth};
    Real* above = p.root_grads[turn % 2];
    launch(device, "joining the attention's gradients", split_and_read_backward<Real>,
           grid_of(p, band, kBackwardLines), p, band, below, above);
    below = above;
  }
}

// Float64 is for checking, so it has only the most general kernel.
template <class R>
auto chain_kernel(int slots) {
  if constexpr (sizeof(R) == sizeof(float)) {
    if (slots <= 4) return chain_backward<4, R>;
    if (slots <= 8) return chain_backward<8, R>;
  }
  return chain_backward<kMaxSlots, R>;
}

template <bool kCertain, class R>
auto listed_kernel(int slots) {
  if constexpr (sizeof(R) == sizeof(float)) {
    if (slots <= 4) return listed_gate_backward<kCertain, 4, R>;
  }
  return listed_gate_backward<kCertain, kMaxSlots, R>;
}

void listed_backward(const Pass<Real>& p, const Device& device) {
  const unsigned listing = unsigned(warps_for(p.reader_parts * p.inputs, kListedThreads).blocks);
  launch(device, "differentiating the gates",
         p.certain() ? listed_kernel<true, Real>(p.slots) : listed_kernel<false, Real>(p.slots),
         {listing + p.groups * p.select_grads.count, kListedThreads}, p, listing);
}

void dense_backward(const Pass<Real>& p, const Device& device) {
  launch(device, "differentiating the chains", chain_kernel<Real>(p.slots),
         warps_for(p.groups * kGroup * p.negate_grads.count, kGateThreads), p);
  const int64_t spans = ceil_div(p.steps, kSelectSteps);
  launch(device, "differentiating the selections",
         p.certain() ? select_backward<true, Real> : select_backward<false, Real>,
         warps_for(spans * p.groups * p.slots * p.select_grads.count, kGateThreads), p);
  if (!p.grad.x) return;
  launch(device, "differentiating the inputs", truth_backward<Real>,
         warps_for(ceil_div(p.steps, kTruthSteps) * p.tiles * p.truth_parts, kGateThreads), p);
}

void gate_backward(const Pass<Real>& p, const Device& device) {
  p.shortlist ? listed_backward(p, device) : dense_backward(p, device);
  if (!p.grad.x) return;
  launch(device, "writing the inputs' gradients", inputs_backward<Real>,
         {p.tiles * ceil_div(p.inputs * kQuads, kInputThreads), kInputThreads}, p);
  if (!p.certain()) return;
  launch(device, "writing the slopes", slopes<Real>, warps_for(p.tiles * p.grad.x_columns), p);
}

void fallback_flagged(const Pass<Real>& p, const Device& device) {
  if (p.read == Read::mean && p.has_gate()) return;
  launch(device, "fallbacking rows in the wide range", fallback<Real>,
         {p.wide_blocks, kFallbackThreads}, p);
}

void forward(const Pass<Real>& p, const Device& device) {
  descend(p, device);
  fallback_flagged(p, device);
  if (!p.leaves) return;
  if (p.has_loss()) {
    const int size = lanes_for(p.objective.outputs);
    const int teams = lanes_per_output(p, device, kWarp / size);
    return launch(device, "writing the costs", write_costs<Real>,
                  threads_for(p.tiles * kTile * size * teams), p, teams);
  }
  const int64_t outputs = p.out_index(p.rows, 0);
  const int lanes = lanes_per_output(p, device);
  launch(device, "writing the outputs", write_outputs<Real>, threads_for(outputs * lanes), p,
         lanes);
}

void backward(const Pass<Real>& p, const Device& device) {
  if (p.tiled()) descend(p, device);
  ascend(p, device);
  if (p.has_gate()) gate_backward(p, device);
  fallback_flagged(p, device);
}

void run_chunks(const Pass<Real>& all, const Device& device) {
  for (int64_t first = 0; first == 0 || first < all.rows; first += all.tiles * kTile) {
    const Pass<Real> p = chunk_of(all, first);
    if (!p.kept || !p.backward) run_gates(p, device);
    p.backward ? backward(p, device) : forward(p, device);
  }
  const Sum<Real> select =
      all.backward ? Sum<Real>(all.select_grads, all.grad.select) : Sum<Real>(all.costs, all.terms);
  const Sum<Real> negate(all.negate_grads, all.grad.negate);
  const Sum<Real> boundary(all.boundary_grads, all.grad.boundary);
  Real* of_leaves = all.backward ? all.grad.leaves : all.result.share;
  const Sum<Real> leaves(all.leaf_sums, all.has_loss() ? all.terms + kTile : of_leaves,
                         all.has_loss() && all.backward ? all.outputs : 1);
  const int64_t blocks = select.blocks + negate.blocks + boundary.blocks + leaves.blocks;
  launch(device, "summing over the rows", sum_parts<Real>,
         {blocks, kSumThreads, kSumThreads * sizeof(double)}, all, select, negate, boundary,
         leaves);
}

}  // namespace

template <class R>
void run(const Problem<R>& problem, const Outputs<R>& outputs, const Device& device,
         const Memo& memo) {
  run_chunks(plan(problem, outputs, Gradients<R>{}, false, device, memo), device);
}

template <class R>
void run(const Problem<R>& problem, const Gradients<R>& grads, const Device& device,
         const Memo& memo) {
  run_chunks(plan(problem, Outputs<R>{}, grads, true, device, memo), device);
}

template void run(const Problem<Real>&, const Outputs<Real>&, const Device&, const Memo&);
template void run(const Problem<Real>&, const Gradients<Real>&, const Device&, const Memo&);

}  // namespace treeattn::cuda
