// From the gradient of the output to those of the leaves and the branches. With u_j the gradient of
// the total sum_l mass_l value_lj, and f_l the factor that a label puts on mass_l:
//   mass_l gets  f_l sum_j u_j value_lj
//   leaf_lj gets value_lj sum_rows f_l mass_l u_j, less mass_l times its gradient if j is the label
#pragma once

#include "kernels/cuda/product.cuh"
#include "kernels/cuda/read.cuh"

namespace treeattn::cuda {

constexpr int kBackwardLines = 5;
constexpr int kBackwardBlocks = 3;  // which allows 80 registers

// grad[l][row] = sum_j value_lj u_j. A warp takes 16 leaves and 16 rows at a time. A subtree with
// fewer leaves repeats them.
template <class Real>
__device__ __forceinline__ void weigh_leaves(const Subtree<Real>& s, Lines<Real> grad) {
  const Pass<Real>& p = s.p;
  const Lane lane;
  const Real *values = p.values + s.first_leaf() * p.width, *u = p.tile_sums(0, s.tile, s.tree);
  for (int item = s.warp; item / 2 * 16 < s.size; item += s.warps) {
    const int first = item / 2 * 16, first_row = item % 2 * 16;
    Real sums[2][4] = {};
    multiply(
        sums, p.width,
        [&](int l, int j) { return (values + ((first + l) & (s.size - 1)) * p.width)[j]; },
        [&](int j, int r) { return (u + (first_row + r) * p.width)[j]; });
#pragma unroll
    for (int n = 0; n < 8; ++n) {
      const int l = first + lane.g + n % 4 / 2 * 8;
      if (l < s.size) grad[l][first_row + n / 4 * 8 + 2 * lane.t + n % 2] = sums[n / 4][n % 4];
    }
  }
}

// Sums over the tile's rows. `mass` has its label's factor. A warp takes 16 leaves and 8 outputs.
template <class Real>
__device__ __forceinline__ void add_leaf_gradients(const Subtree<Real>& s, Lines<Real> mass,
                                                   Lines<Real> grad) {
  const Pass<Real>& p = s.p;
  const Lane lane;
  const int label = p.label && s.row() < p.rows ? int(p.label_of(s.row())) : -1;
  const int spans = (s.size + 15) / 16, outputs = int(p.outputs);
  const Real *values = p.values + s.first_leaf() * p.width, *u = p.tile_sums(0, s.tile, s.tree);
  Real* to = p.leaf_sums[s.tile] + s.first_leaf() * p.outputs;
  for (int item = s.warp; item < spans * (p.width / 8); item += s.warps) {
    const int first = (item & (spans - 1)) * 16, first_output = (item >> (31 - __clz(spans))) * 8;
    const auto leaf = [&](int l) { return (first + l) & (s.size - 1); };
    Real sums[1][4] = {}, of_labels[1][4] = {};
    multiply(
        sums, kTile, [&](int l, int r) { return mass[leaf(l)][r]; },
        [&](int r, int j) { return u[r * p.width + first_output + j]; });
    if (p.label) {
      multiply<true>(
          of_labels, kTile, [&](int l, int r) { return mass[leaf(l)][r] * grad[leaf(l)][r]; },
          [&](int r, int j) { return Real(__shfl_sync(kAllLanes, label, r) == first_output + j); });
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int l = first + lane.g + i / 2 * 8, j = first_output + 2 * lane.t + i % 2;
      if (l >= s.size || j >= outputs) continue;
      const Real factor = p.read == Read::mean ? 1 : values[l * p.width + j];
      p.add(to[l * outputs + j], factor * sums[0][i] - of_labels[0][i]);
    }
  }
}

// What add_subtrees does for a tiled tree: finds u, which is zero for the flagged rows.
template <class Real>
__device__ __forceinline__ void find_total_gradients(const Subtree<Real>& s, Lines<Real> leaves) {
  const Pass<Real>& p = s.p;
  __syncthreads();
  sum_leaves<true>(s, leaves);
  __syncthreads();
  if (p.flags_of(s.tile, s.tree) == 0) return;
  for (int j = 4 * s.warp; p.flagged(s.row(), s.tree) && j < p.width; j += 4 * s.warps) {
    store_quad(p.sums_of(0, s.row(), s.tree) + j, Quad<Real>{});
  }
  __syncthreads();
}

// Replaces the leaves' masses by their gradients.
template <class Real>
__device__ __forceinline__ void read_backward(const Subtree<Real>& s, Lines<Real> leaves,
                                              Lines<Real> grad) {
  const Pass<Real>& p = s.p;
  if (p.label) apply_labels(s, leaves);
  if (!p.tiled()) find_total_gradients(s, leaves);
  weigh_leaves(s, grad);
  __syncthreads();
  add_leaf_gradients(s, leaves, grad);
  __syncthreads();
  const Real* shares = p.grad.share ? p.grad.share + s.first_leaf() : nullptr;
  const Real row_weight = p.row_weight * p.grad_scale();
  for_each_leaf(s, [&](int l, Real factor) {
    leaves[l][s.lane] = grad[l][s.lane] * factor + (shares ? shares[l] * row_weight : 0);
  });
}

template <class Real>
__device__ __forceinline__ void load_attention_gradient(const Subtree<Real>& s,
                                                        Lines<Real> leaves) {
  const Pass<Real>& p = s.p;
  for (int i = int(threadIdx.x); i < s.size * kTile; i += int(blockDim.x)) {
    const int l = i & (s.size - 1), r = i / s.size;
    const int64_t row = s.tile * kTile + r;
    const bool counts = row < p.rows && !p.flagged(row, s.tree);
    leaves[l][r] = counts ? p.grad.out[p.out_index(row, s.tree) + s.index * s.size + l] : 0;
  }
}

// The bands run from the bottom up. Each reads the gradients of the roots `below` it, unless it has
// the leaves, and writes those of its own `above`.
template <class Real>
__global__ void __launch_bounds__(kMaxSubtreeThreads, kBackwardBlocks)
    split_and_read_backward(const Pass<Real> p, Band band, const Real* below, Real* above) {
  const Subtree<Real> s(p, band);
  const Lines<Real> mass{reinterpret_cast<Real*>(block_memory)}, leaves{mass[s.size]};
  const Lines<Real> branch{mass[2 * s.size]}, spare{mass[4 * s.size]};
  const int64_t root = blockIdx.x;
  s.split_down(branch, mass, false);
  if (below) {
    for (int l = s.warp; l < s.size; l += s.warps) {
      leaves[l][s.lane] = below[(root * s.size + l) * kTile + s.lane];
    }
  } else if (p.read == Read::attention) {
    load_attention_gradient(s, leaves);
  } else {
    read_backward(s, leaves, spare);
  }
  s.split_up(branch, mass);
  if (band.top > 0 && s.warp == 0) above[root * kTile + s.lane] = mass[1][s.lane];
}

}  // namespace treeattn::cuda
