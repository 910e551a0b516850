// The order of the launches. docs/cuda.md describes each kernel.
#include "kernels/cuda/kernels.h"

#include <type_traits>

#include "kernels/cuda/plan.cuh"
#include "kernels/cuda/prepare.cuh"

namespace treeattn::cuda {

constexpr int kSumThreads = 512;

// A block takes `span` adjacent elements, and its other threads share out their parts.
template <class Real>
__global__ void sum_parts(const Parts<Real> parts, int span, Real* totals) {
  double* sums = reinterpret_cast<double*>(block_memory);
  const int thread = int(threadIdx.x);
  const int64_t i = int64_t{blockIdx.x} * span + thread % span;
  double sum = 0;
  for (int part = thread / span; i < parts.size && part < parts.count; part += kSumThreads / span) {
    sum += parts[part][i];
  }
  sums[thread] = sum;
  __syncthreads();
  if (thread >= span || i >= parts.size) return;
  for (int other = thread + span; other < kSumThreads; other += span) sum += sums[other];
  totals[i] = Real(sum);
}

namespace {

template <class Real>
void finish(const Parts<Real>& parts, Real* totals, const Device& device) {
  int span = kSumThreads;
  while (span > 8 && parts.count > 4 * kSumThreads / span) span /= 2;
  launch(device, "summing over the rows", sum_parts<Real>,
         {ceil_div(parts.size, span), kSumThreads, kSumThreads * sizeof(double)}, parts, span,
         totals);
}

template <class Real>
void prepare(const Pass<Real>& p, const Device& device) {
  launch(device, "preparing the slots", prepare_slots<Real>, warps_for(p.slot_lines()), p);
  if (!p.leaves) return;
  launch(device, "preparing the leaves", prepare_leaves<Real>, warps_for(p.trees * p.width), p);
}

template <class Real>
Grid grid_of(const Pass<Real>& p, Band band, int lines) {
  return {p.tiles * p.trees << band.top, subtree_threads(band.depth),
          subtree_bytes<Real>(band.depth, lines)};
}

// What both passes start with: the branches, the sums over the leaves, and the flags.
template <class Real>
void descend(const Pass<Real>& p, const Device& device) {
  launch(device, "preparing the inputs", prepare_inputs<Real>, warps_for(p.tiles * p.steps), p);
  launch(device, "running the gates", p.certain() ? gate<true, Real> : gate<false, Real>,
         warps_for(p.groups * p.tiles, kGateThreads), p);
  const bool reads = !(p.backward && p.read == Read::mean && p.has_gate());
  if (reads) {
    const Band band{p.depth - p.subtree_depth, p.subtree_depth};
    launch(device, "splitting the attention", split_and_read<Real>, grid_of(p, band, kForwardLines),
           p, band);
  }
  if (!p.leaves) return;
  launch(device, "totalling the leaves", settle<Real>,
         threads_for(p.tiles * kTile * p.trees * lanes_per_pair(p.width)), p, reads);
}

template <class Real>
void redo_flagged(const Pass<Real>& p, int parts, const Device& device) {
  if (p.read == Read::mean && p.has_gate()) return;
  launch(device, "redoing rows in the wide range", redo<Real>, {p.wide_blocks, kRedoThreads}, p,
         parts);
}

template <class Real>
void forward(const Pass<Real>& p, const Device& device) {
  descend(p, device);
  redo_flagged(p, 0, device);
  if (!p.leaves) return;
  launch(device, "writing the outputs", write_outputs<Real>, threads_for(p.out_index(p.rows, 0)),
         p);
}

template <class Real>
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
template <class Real>
auto chain_kernel(int slots) {
  if constexpr (std::is_same_v<Real, float>) {
    if (slots <= 4) return chain_backward<4, Real>;
    if (slots <= 8) return chain_backward<8, Real>;
  }
  return chain_backward<kMaxSlots, Real>;
}

template <class Real>
void gate_backward(const Pass<Real>& p, const Device& device) {
  launch(device, "differentiating the chains", chain_kernel<Real>(p.slots),
         warps_for(p.groups * kGroup * p.negate_grads.count, kGateThreads), p);
  const int64_t spans = ceil_div(p.steps, kSelectSteps);
  launch(device, "differentiating the selections",
         p.certain() ? select_backward<true, Real> : select_backward<false, Real>,
         warps_for(spans * p.groups * p.slots * p.select_grads.count, kGateThreads), p);
  if (!p.grad.x) return;
  launch(device, "differentiating the inputs", truth_backward<Real>,
         warps_for(ceil_div(p.steps, kTruthSteps) * p.tiles * p.truth_parts, kGateThreads), p);
  launch(device, "writing the inputs' gradients", inputs_backward<Real>,
         warps_for(p.tiles * p.grad.x_columns), p);
}

template <class Real>
void backward(const Pass<Real>& p, const Device& device) {
  descend(p, device);
  ascend(p, device);
  if (p.has_gate()) gate_backward(p, device);
  const int parts =
      p.has_gate() ? std::min(p.select_grads.count, p.negate_grads.count) : p.leaf_grads.count;
  redo_flagged(p, parts, device);
  if (p.grad.x && p.input != Input::codes) redo_flagged(p, 0, device);
}

template <class Real>
void run_chunks(const Pass<Real>& p, const Device& device) {
  prepare(p, device);
  for (int64_t first = 0; first < p.rows; first += p.tiles * kTile) {
    (p.backward ? backward<Real> : forward<Real>)(chunk_of(p, first), device);
  }
  finish(p.shares, p.result.share, device);
  finish(p.select_grads, p.grad.select, device);
  finish(p.negate_grads, p.grad.negate, device);
  finish(p.boundary_grads, p.grad.boundary, device);
  finish(p.leaf_grads, p.grad.leaves, device);
}

}  // namespace

template <class Real>
void run(const Problem<Real>& problem, const Outputs<Real>& outputs, const Device& device) {
  run_chunks(plan(problem, outputs, {}, false, device), device);
}

template <class Real>
void run(const Problem<Real>& problem, const Gradients<Real>& grads, const Device& device) {
  run_chunks(plan(problem, {}, grads, true, device), device);
}

template void run(const Problem<float>&, const Outputs<float>&, const Device&);
template void run(const Problem<float>&, const Gradients<float>&, const Device&);
template void run(const Problem<double>&, const Outputs<double>&, const Device&);
template void run(const Problem<double>&, const Gradients<double>&, const Device&);

}  // namespace treeattn::cuda
