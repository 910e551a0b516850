// Sizes a pass for a device, and lays out its workspace.
#pragma once

#include <algorithm>

#include "kernels/cuda/arena.cuh"
#include "kernels/cuda/fallback.cuh"
#include "kernels/cuda/gate_backward.cuh"
#include "kernels/cuda/read_backward.cuh"

namespace treeattn::cuda {

constexpr int kMaxTiles = 1 << 15;  // in a chunk; so many fill any device, and its rows are ints

inline int subtree_threads(int depth) { return std::clamp(8 << depth, kWarp, kMaxSubtreeThreads); }

template <class Real>
size_t subtree_bytes(int depth, int lines) {
  return (size_t(lines) << depth) * Lines<Real>::kStride * sizeof(Real);
}

// Into how many parts, up to `most`, to split the work of `warps` warps, so that each
// multiprocessor gets `load` warps. More parts fill the device better, but each has its own copy of
// the sums.
inline int parts_for(const Device& device, int64_t warps, int64_t most, int load = 64) {
  const int64_t parts = load * device.multiprocessors / warps;
  return int(std::max<int64_t>(std::min(parts, most), 1));
}

template <class Real>
void lay_out_parameters(Pass<Real>& p, Arena& arena) {
  const int64_t columns = p.leaves ? p.trees * p.width : 0;
  arena.add(p.weights, p.slot_lines() * p.input_lines());
  arena.add(p.normalisers, p.all_nodes() * p.slots);
  arena.add(p.choices, p.slot_lines());
  arena.add(p.values, columns * p.n_leaves());
  arena.add(p.inverses, p.label ? columns * p.n_leaves() : 0);
  arena.add(p.highest, columns);
  arena.add(p.lowest, columns);
  arena.add(p.wide_scratch, p.wide_blocks * FallbackScratch::bytes(p));
}

template <class Real>
void lay_out_rows(Pass<Real>& p, Arena& arena) {
  const int64_t rows = p.tiles * kTile, pairs = rows * p.trees;
  arena.add(p.bits, p.certain() ? p.tiles * p.input_lines() : 0);
  arena.add(p.beliefs, p.certain() ? 0 : rows * p.input_lines());
  arena.add(p.selected, p.backward ? rows * p.slot_lines() : 0);
  arena.add(p.selected_grad, p.backward ? rows * p.slot_lines() : 0);
  arena.add(p.branches, rows * p.groups * kGroup);
  arena.add(p.sums, p.leaves ? pairs * p.subtrees() * p.width : 0);
  arena.add(p.root_grads[0], p.backward && p.tiled() ? pairs * p.subtrees() : 0);
  arena.add(p.root_grads[1], p.backward ? pairs * (p.subtrees() >> p.subtree_depth) : 0);
  arena.add(p.truth_grad, p.truth_parts * rows * p.input_lines());
  arena.add(p.exact, p.leaves && !p.backward ? pairs * p.outputs : 0);
}

// What starts at zero. The flags are those of all chunks.
template <class Real>
void lay_out_sums(Pass<Real>& p, Arena& arena) {
  arena.add(p.any_flag, 1);
  arena.add(p.flags, ceil_div(p.rows, kTile) * p.trees);
  const auto add = [&](Parts<Real>& parts) { arena.add(parts.data, parts.size * parts.count); };
  add(p.select_grads), add(p.negate_grads), add(p.boundary_grads), add(p.leaf_sums);
}

// Chunks are as large as the budget allows, and about equal.
template <class Real>
void choose_tiles(Pass<Real>& p, const Device& device) {
  p.groups = p.has_gate() ? ceil_div(p.all_nodes(), kGroup) : 0;
  p.steps = ceil_div(p.inputs, kStep);
  p.width = int(ceil_div(p.outputs, kStep) * kStep);
  p.subtree_depth = std::min(p.depth, kMaxSubtreeDepth);
  while (p.subtree_depth > 1 &&
         subtree_bytes<Real>(p.subtree_depth, kBackwardLines) > device.shared_bytes) {
    --p.subtree_depth;
  }
  p.truth_parts = p.has_gate() && p.grad.x;
  p.leaf_sums.size = p.trees * p.n_leaves() * (p.grad.leaves ? p.outputs : p.result.share ? 1 : 0);

  p.tiles = 1;
  Arena tile;
  lay_out_rows(p, tile);
  const size_t bytes = tile.bytes() + p.leaf_sums.size * sizeof(Real);
  const int64_t all_tiles = std::max<int64_t>(ceil_div(p.rows, kTile), 1);
  const int64_t most = std::clamp<int64_t>(device.chunk_bytes / bytes, 1, kMaxTiles);
  p.tiles = ceil_div(all_tiles, ceil_div(all_tiles, most));
}

template <class Real>
void choose_parts(Pass<Real>& p, const Device& device) {
  const int64_t slots = p.all_nodes() * p.slots, matrices = p.groups * p.slots;
  p.leaf_sums.count = int(p.tiles);
  if (p.grad.select) {
    // A warp ends by storing its sums, so it should have a few tiles to sum first.
    const int64_t most = ceil_div(p.tiles, 2);
    const int parts = parts_for(device, matrices * ceil_div(p.steps, kSelectSteps), most, 24);
    p.select_grads = {nullptr, slots * p.inputs, parts};
    p.negate_grads = {nullptr, slots, parts_for(device, p.groups * kGroup, most)};
    p.boundary_grads = p.negate_grads;
  }
  if (p.truth_parts) {
    const int64_t warps = p.tiles * ceil_div(p.steps, kTruthSteps);
    p.truth_parts = parts_for(device, warps, std::min<int64_t>(matrices / 4, 32), 32);
  }
  const int64_t most = std::min<int64_t>(device.chunk_bytes / 16 / FallbackScratch::bytes(p),
                                         p.tiles * kTile * p.trees);
  p.wide_blocks = parts_for(device, kFallbackThreads / kWarp, most, 16);
}

// The lanes that share the trees of a joined output: more, while the device has room for them.
template <class Real>
int lanes_per_output(const Pass<Real>& p, const Device& device) {
  const int most = parts_for(device, ceil_div(p.rows * p.outputs, kWarp), p.join ? p.trees / 2 : 1);
  int lanes = 1;
  while (lanes < kWarp && 2 * lanes <= most) lanes *= 2;
  return lanes;
}

// The pass for all rows, whose `tiles` are those of one chunk.
template <class Real>
Pass<Real> plan(const Problem<Real>& problem, const Outputs<Real>& result,
                const Gradients<Real>& grad, bool backward, const Device& device) {
  if (problem.outputs > kMaxOutputs) {
    throw std::invalid_argument("leaves on CUDA may have up to " + std::to_string(kMaxOutputs) +
                                " outputs, but have " + std::to_string(problem.outputs));
  }
  Pass<Real> p{};
  static_cast<Problem<Real>&>(p) = problem;
  p.result = result, p.grad = grad, p.backward = backward;
  p.row_weight = Real(1) / Real(std::max<int64_t>(p.rows, 1));
  choose_tiles(p, device);
  choose_parts(p, device);

  Arena sums, others;
  lay_out_sums(p, sums);
  lay_out_parameters(p, others);
  lay_out_rows(p, others);
  sums.allocate(device, true);
  others.allocate(device, false);
  return p;
}

// The chunk that starts at `first`, a multiple of the chunks' size.
template <class Real>
Pass<Real> chunk_of(const Pass<Real>& all, int64_t first) {
  Pass<Real> p = all;
  p.rows = std::min(all.rows - first, all.tiles * kTile);
  p.tiles = ceil_div(p.rows, kTile);
  p.flags += first / kTile * p.trees;

  const int64_t reals = p.has_gate() ? 2 * p.inputs : 2 * p.all_nodes();
  const bool bytes = p.input == Input::bits || p.input == Input::codes;
  p.x = static_cast<const uint8_t*>(p.x) + first * (bytes ? p.columns : reals * sizeof(Real));
  if (p.grad.x) p.grad.x += first * (bytes ? p.grad.x_columns : reals);
  if (p.label) p.label += first;
  if (p.backward) {
    p.grad.out += p.out_index(first, 0);
  } else {
    p.result.out += p.out_index(first, 0);
  }
  return p;
}

}  // namespace treeattn::cuda
