// Sizes a pass for a device, and lays out its workspace.
#pragma once

#include <algorithm>

#include "kernels/cuda/arena.cuh"
#include "kernels/cuda/fallback.cuh"
#include "kernels/cuda/gate_backward.cuh"
#include "kernels/cuda/inputs_backward.cuh"
#include "kernels/cuda/read_backward.cuh"

namespace treeattn::cuda {

constexpr int kMaxTiles = 1 << 15;    // in a chunk; so many fill any device, and its rows are ints
constexpr int kReadersInPart = 4096;  // which one warp goes through in a few microseconds

inline int subtree_threads(int depth) { return std::clamp(8 << depth, kWarp, kMaxSubtreeThreads); }

template <class Real>
size_t subtree_bytes(int depth, int lines) {
  return (size_t(lines) << depth) * Lines<Real>::kStride * sizeof(Real);
}

// Into how many parts, up to `most`, to split the work of `warps` warps, so that each
// multiprocessor gets `load` warps. More parts fill the device better, but each has its own copy of
// the sums.
inline int parts_for(const Device& device, int64_t warps, int64_t most, int load = 64) {
  const int64_t parts = load * device.multiprocessors / std::max<int64_t>(warps, 1);
  return int(std::max<int64_t>(std::min(parts, most), 1));
}

// What `prepare` makes of the parameters.
template <class Real>
void lay_out_parameters(Pass<Real>& p, Arena& arena) {
  const int64_t columns = p.leaves ? p.trees * p.width : 0;
  arena.add(p.weights, p.slot_lines() * p.slot_width());
  arena.add(p.places, p.shortlist ? p.slot_lines() * p.slot_width() : 0);
  arena.add(p.normalisers, p.all_nodes() * p.slots);
  arena.add(p.choices, p.slot_lines());
  arena.add(p.values, columns * p.n_leaves());
  arena.add(p.inverses, p.label ? columns * p.n_leaves() : 0);
  arena.add(p.highest, columns);
  arena.add(p.lowest, columns);
  arena.add(p.steep, p.trees * kPrepareWarps);
  arena.add(p.any_flag, 1);
  arena.add(p.arrivals, 1);
}

// What `prepare` and the gates make of the rows.
template <class Real>
void lay_out_gates(Pass<Real>& p, Arena& arena) {
  const int64_t rows = p.tiles * kTile;
  arena.add(p.flags, p.tiles * p.trees);
  arena.add(p.bits, p.certain() ? p.tiles * p.input_lines() : 0);
  arena.add(p.beliefs, p.certain() ? 0 : rows * p.input_lines());
  arena.add(p.selected, (p.backward || p.kept) && !p.shortlist ? rows * p.slot_lines() : 0);
  arena.add(p.branches, rows * p.groups * kGroup);
}

template <class Real>
void lay_out_rows(Pass<Real>& p, Arena& arena) {
  const int64_t rows = p.tiles * kTile, pairs = rows * p.trees;
  const bool of_slots = p.backward && (!p.shortlist || p.grad.x_columns);
  arena.add(p.selected_grad, of_slots ? rows * p.slot_lines() : 0);
  arena.add(p.branch_grads, p.backward ? rows * p.groups * kGroup : 0);
  arena.add(p.sums, p.leaves ? pairs * p.subtrees() * p.width : 0);
  arena.add(p.root_grads[0], p.backward && p.tiled() ? pairs * p.subtrees() : 0);
  arena.add(p.root_grads[1], p.backward ? pairs * (p.subtrees() >> p.subtree_depth) : 0);
  arena.add(p.truth_grad, p.truth_parts * rows * p.input_lines());
  arena.add(p.exact, p.read == Read::attention || p.backward ? 0 : pairs * p.outputs);
  const int64_t each = !p.leaves ? 0 : p.backward ? p.outputs : p.has_gate();
  p.leaf_sums = {nullptr, p.trees * p.n_leaves() * each, p.rows ? int(p.tiles) : 0};
  p.costs = {nullptr, p.has_loss() && !p.backward ? kTile : 0, p.leaf_sums.count};
  for (Parts<Real>* parts : {&p.leaf_sums, &p.costs}) arena.add(parts->data, parts->size * p.tiles);
}

template <class Real>
void lay_out_others(Pass<Real>& p, Arena& arena) {
  for (Parts<Real>* parts : {&p.select_grads, &p.negate_grads, &p.boundary_grads})
    arena.add(parts->data, parts->size * parts->count);
  arena.add(p.wide_scratch, p.wide_blocks * FallbackScratch::bytes(p));
  arena.add(p.readers, p.reader_parts ? p.slot_lines() * p.slot_width() : 0);
  arena.add(p.reader_starts, p.reader_parts ? p.reader_parts * p.inputs + 1 : 0);
  arena.add(p.terms, p.has_loss() ? kTile + p.leaf_sums.size : 0);
}

template <class Real>
void choose_shapes(Pass<Real>& p, const Device& device) {
  p.groups = p.has_gate() ? ceil_div(p.all_nodes(), kGroup) : 0;
  p.steps = ceil_div(p.inputs, kStep);
  p.width = int(ceil_div(p.outputs, kStep) * kStep);
  p.subtree_depth = std::min(p.depth, kMaxSubtreeDepth);
  while (p.subtree_depth > 1 &&
         subtree_bytes<Real>(p.subtree_depth, kBackwardLines) > device.shared_bytes) {
    --p.subtree_depth;
  }
}

template <class Real>
int64_t tiles_that_fit(Pass<Real> p, const Device& device) {
  p.tiles = 1;
  p.truth_parts = p.has_gate() && p.grad.x_columns && (p.certain() || !p.shortlist);
  Arena tile;
  lay_out_gates(p, tile);
  lay_out_rows(p, tile);
  return std::clamp<int64_t>(device.chunk_bytes / tile.bytes(), 1, kMaxTiles);
}

// Chunks are as large as the budget allows, and about equal. The gates' results are kept only if a
// backward pass is one chunk, which both passes must judge alike.
template <class Real>
void choose_tiles(Pass<Real>& p, const Device& device, const Memo& memo) {
  Pass<Real> later = p;
  later.backward = true, later.grad.x_columns = p.input == Input::beliefs;
  p.tiles = std::max<int64_t>(ceil_div(p.rows, kTile), 1);
  p.kept = (memo.allocate || memo.bytes) && p.tiles <= tiles_that_fit(later, device);
  if (!p.kept) p.tiles = ceil_div(p.tiles, ceil_div(p.tiles, tiles_that_fit(p, device)));
}

template <class Real>
void choose_parts(Pass<Real>& p, const Device& device) {
  const int64_t slots = p.all_nodes() * p.slots, matrices = p.groups * p.slots;
  if (p.grad.select) {
    // A warp ends by storing its sums, so it should have a few tiles to sum first.
    const int64_t most = ceil_div(p.tiles, 2);
    int chains = parts_for(device, p.groups * kGroup, most);
    int parts = parts_for(device, matrices * ceil_div(p.steps, kSelectSteps), most, 24);
    if (p.shortlist) chains = parts = parts_for(device, p.groups * kListedThreads / kWarp, p.tiles);
    p.select_grads = {nullptr, slots * p.n_choices(), p.rows ? parts : 0};
    p.boundary_grads = p.negate_grads = {nullptr, slots, p.rows ? chains : 0};
  }
  if (p.grad.x && p.shortlist) {
    p.reader_parts = int(std::min<int64_t>(ceil_div(slots * p.slot_width(), kReadersInPart), 8));
    p.truth_parts = p.certain();
  } else if (p.grad.x && p.has_gate()) {
    const int64_t warps = p.tiles * ceil_div(p.steps, kTruthSteps);
    p.truth_parts = parts_for(device, warps, std::min<int64_t>(matrices / 4, 32), 32);
  }
  const int64_t most = std::min<int64_t>(device.chunk_bytes / 16 / FallbackScratch::bytes(p),
                                         p.tiles * kTile * p.trees);
  p.wide_blocks = parts_for(device, kFallbackThreads / kWarp, most, 16);
}

// The lanes that share the trees of a joined output: more, while the device has room for them.
template <class Real>
int lanes_per_output(const Pass<Real>& p, const Device& device, int room = kWarp) {
  const int most = parts_for(device, ceil_div(p.rows * p.outputs, kWarp), p.join ? p.trees / 2 : 1);
  int lanes = 1;
  while (lanes < room && 2 * lanes <= most) lanes *= 2;
  return lanes;
}

// The pass for all rows, whose `tiles` are those of one chunk.
template <class Real>
Pass<Real> plan(const Problem<Real>& problem, const Outputs<Real>& result,
                const Gradients<Real>& grad, bool backward, const Device& device,
                const Memo& memo) {
  if (problem.outputs > kMaxOutputs) {
    throw std::invalid_argument("leaves on CUDA may have up to " + std::to_string(kMaxOutputs) +
                                " outputs, but have " + std::to_string(problem.outputs));
  }
  Pass<Real> p{};
  static_cast<Problem<Real>&>(p) = problem;
  p.result = result, p.grad = grad, p.backward = backward;
  p.row_weight = Real(1) / Real(std::max<int64_t>(p.rows, 1));
  if (p.has_loss()) {
    p.objective = LossSteps<Real>(problem);
    static_cast<Problem<Real>&>(p) = p.objective.reading(problem);
    p.grad_loss = grad.out;
    p.grad.out = p.objective.grad_out, p.grad.share = p.objective.grad_share;
  }
  choose_shapes(p, device);
  choose_tiles(p, device, memo);
  choose_parts(p, device);

  Arena gates, others;
  lay_out_parameters(p, p.kept ? gates : others);
  lay_out_gates(p, p.kept ? gates : others);
  lay_out_rows(p, others);
  lay_out_others(p, others);
  others.allocate(device);
  if (p.kept && backward && size_t(memo.bytes) != gates.bytes())
    throw std::invalid_argument("memo must be the one that the forward operator gave");
  if (p.kept) gates.place(backward ? memo.data : memo.allocate(gates.bytes()));
  return p;
}

// The chunk that starts at `first`, a multiple of the chunks' size.
template <class Real>
Pass<Real> chunk_of(const Pass<Real>& all, int64_t first) {
  Pass<Real> p = all;
  p.rows = std::min(all.rows - first, all.tiles * kTile);
  p.tiles = ceil_div(p.rows, kTile);
  p.first_row = first, p.fresh = first == 0;

  const int64_t reals = p.has_gate() ? 2 * p.inputs : 2 * p.all_nodes();
  const bool bytes = p.input == Input::bits || p.input == Input::codes;
  p.x = static_cast<const uint8_t*>(p.x) + first * (bytes ? p.columns : reals * sizeof(Real));
  if (p.grad.x) p.grad.x += first * (bytes ? p.grad.x_columns : reals);
  if (p.label) p.label += first;
  if (p.backward) {
    p.grad.out += p.out_index(first, 0);
  } else if (!p.has_loss()) {
    p.result.out += p.out_index(first, 0);
  }
  return p;
}

}  // namespace treeattn::cuda
