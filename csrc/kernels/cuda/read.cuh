// The leaves' attention, or the leaves read with it. With the shift of prepare_leaves,
//   out_j = log(sum_l mass_l value_lj) + highest_j.
// A label multiplies mass_l by inverse_l,label and subtracts lowest_label.
#pragma once

#include "kernels/cuda/subtree.cuh"

namespace treeattn::cuda {

constexpr int kForwardLines = 2;   // of shared memory, for each leaf of a subtree
constexpr int kForwardBlocks = 4;  // that must fit a multiprocessor, which allows 64 registers

template <class Real>
__device__ __forceinline__ void store_attention(const Subtree<Real>& s, Lines<Real> leaves) {
  const Pass<Real>& p = s.p;
  for (int i = int(threadIdx.x); i < s.size * kTile; i += int(blockDim.x)) {
    const int l = i & (s.size - 1), r = i / s.size;
    const int64_t row = s.tile * kTile + r;
    if (row < p.rows) p.result.out[p.out_index(row, s.tree) + s.index * s.size + l] = leaves[l][r];
  }
}

template <class Real>
__device__ __forceinline__ void add_shares(const Subtree<Real>& s, Lines<Real> leaves) {
  for (int l = int(threadIdx.x); l < s.size; l += int(blockDim.x)) {
    Real sum = 0;
#pragma unroll
    for (int r = 0; r < kTile; r += 4) {
      const Quad<Real> q = load_quad(leaves[l] + r);
      sum += (q.at[0] + q.at[1]) + (q.at[2] + q.at[3]);
    }
    s.p.add(s.p.leaf_sums[s.tile][s.first_leaf() + l], sum * s.p.row_weight);
  }
}

// Calls step(l, factor) for the leaves of the warp, with what the label of the lane's row
// multiplies their mass by.
template <class Real, class Step>
__device__ __forceinline__ void for_each_leaf(const Subtree<Real>& s, Step step) {
  const Pass<Real>& p = s.p;
  const bool labelled = p.label && s.row() < p.rows, good = labelled && p.good_label(s.row());
  const Real* inverses = good ? p.inverses + s.first_leaf() * p.width + p.label[s.row()] : nullptr;
#pragma unroll 4
  for (int l = s.warp; l < s.size; l += s.warps) {
    step(l, good ? inverses[l * p.width] : labelled ? Real(NAN) : 1);
  }
}

template <class Real>
__device__ __forceinline__ void apply_labels(const Subtree<Real>& s, Lines<Real> leaves) {
  for_each_leaf(s, [&](int l, Real factor) { leaves[l][s.lane] *= factor; });
}

// Whether any of the totals for four outputs, from j on, is too small to trust.
template <class Real>
__device__ __forceinline__ bool too_small(const Pass<Real>& p, int j, const Quad<Real>& total) {
  bool small = false;
#pragma unroll
  for (int i = 0; i < 4; ++i) small |= j + i < p.outputs && total.at[i] < kSmallestTrusted<Real>;
  return small && p.read == Read::logsum;
}

// The gradients of those totals. The padding has none.
template <class Real>
__device__ __forceinline__ Quad<Real> total_gradient(const Pass<Real>& p, int64_t row, int64_t tree,
                                                     int j, const Quad<Real>& total) {
  Quad<Real> grad{};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (row >= p.rows || j + i >= p.outputs) continue;
    const Real* out = p.grad.out + p.out_index(row, tree) + j + i;
    const bool squared = p.variance && j + i < p.outputs / 2;
    grad.at[i] = p.grad_scale() * (squared ? *out - 2 * total.at[i] * out[p.outputs / 2] : *out);
    if (p.read == Read::logsum) grad.at[i] /= total.at[i];
  }
  return grad;
}

// A warp takes four outputs at a time. Each quarter of it sums a quarter of the leaves, with four
// rows to a lane, and shuffles add the quarters. A block with a whole tree has the totals, so it
// flags their rows, and with `kGradients` stores their gradients in their place.
template <bool kGradients, class Real>
__device__ __forceinline__ void sum_leaves(const Subtree<Real>& s, Lines<Real> leaves) {
  const Pass<Real>& p = s.p;
  const int quarter = s.lane / 8, first_row = s.lane % 8 * 4;
  const Real* values = p.values + s.first_leaf() * p.width;
  Real* totals = p.tile_sums(s.index, s.tile, s.tree) + (first_row + quarter) * p.width;
  const int row = s.tile * kTile + first_row + quarter;
  for (int j = 4 * s.warp; j < (kGradients ? p.width : p.outputs); j += 4 * s.warps) {
    Real sums[4][4] = {};
    const int count = j < p.outputs && p.needs_sums() ? s.size : 0;
#pragma unroll 2
    for (int l = quarter; l < count; l += 4) {
      const Quad<Real> mass = load_quad(leaves[l] + first_row);
      const Quad<Real> value = load_quad(values + (l * p.width + j));
#pragma unroll
      for (int n = 0; n < 16; ++n) sums[n / 4][n % 4] += mass.at[n / 4] * value.at[n % 4];
    }
    // Each exchange hands over half of the rows that a lane still has, which leaves row `quarter`.
    Quad<Real> total;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Real even = warp_fold(sums[0][i], sums[2][i], 16),
                 odd = warp_fold(sums[1][i], sums[3][i], 16);
      total.at[i] = warp_fold(even, odd, 8);
    }
    if (!p.tiled() && row < p.rows && too_small(p, j, total)) p.flag(row, s.tree);
    store_quad(totals + j, kGradients ? total_gradient(p, row, s.tree, j, total) : total);
  }
}

// For the subtrees at the bottom. A tiled backward pass runs it too, for the sums and the flags.
template <class Real>
__global__ void __launch_bounds__(kMaxSubtreeThreads, kForwardBlocks)
    split_and_read(const Pass<Real> p, Band band) {
  const Subtree<Real> s(p, band);
  const Lines<Real> mass{reinterpret_cast<Real*>(block_memory)}, leaves{mass[s.size]};
  s.split_down(mass, mass, p.read == Read::attention);
  if (p.read == Read::attention) {
    if (!p.backward) store_attention(s, leaves);
    return;
  }
  if (!p.backward && p.has_gate()) add_shares(s, leaves);
  if (p.label) {
    __syncthreads();
    apply_labels(s, leaves);
    __syncthreads();
  }
  sum_leaves<false>(s, leaves);
}

template <class Real>
__device__ __forceinline__ Quad<Real> total_of_subtrees(const Pass<Real>& p, int64_t row,
                                                        int64_t tree, int j) {
  double sums[4] = {};
#pragma unroll 4
  for (int64_t subtree = 0; subtree < p.subtrees(); ++subtree) {
    const Quad<Real> q = load_quad(p.sums_of(subtree, row, tree) + j);
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] += q.at[i];
  }
  return {{Real(sums[0]), Real(sums[1]), Real(sums[2]), Real(sums[3])}};
}

// Totals a tiled tree's sums, and flags the pairs that need the wide range. A backward pass then
// replaces each total by its gradient, which is zero for those pairs.
template <class Real>
__global__ void add_subtrees(const Pass<Real> p) {
  const int lanes = lanes_for(p.width / 4), first = 4 * (lane_index() % lanes);
  const int64_t pair = thread_index() / lanes, tree = pair / kTile % p.trees;
  const int64_t row = pair / kTile / p.trees * kTile + pair % kTile;
  int wide = row >= p.rows || p.flagged(row, tree);
  for (int j = first; p.needs_sums() && row < p.rows && j < p.outputs; j += 4 * lanes) {
    const Quad<Real> total = total_of_subtrees(p, row, tree, j);
    store_quad(p.sums_of(0, row, tree) + j, total);
    wide |= too_small(p, j, total);
  }
  wide = warp_sum(wide, 1, lanes);
  if (wide && row < p.rows && first == 0) p.flag(row, tree);

  for (int j = first; p.backward && row < p.tiles * kTile && j < p.width; j += 4 * lanes) {
    Real* total = p.sums_of(0, row, tree) + j;
    Quad<Real> q{};
    if (!wide && j < p.outputs) {
      q = total_gradient(p, row, tree, j, p.needs_sums() ? load_quad(total) : q);
    }
    store_quad(total, q);
  }
}

}  // namespace treeattn::cuda
