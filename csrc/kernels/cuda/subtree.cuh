// A block's subtree, for a tile of rows, split level by level in shared memory.
//
// Within a subtree the root is 1 and the children of n are 2n and 2n + 1. Each has a line of
// `mass`, the probability of reaching it, and of `branch`, that of reaching it from its parent.
#pragma once

#include "kernels/cuda/pass.cuh"

namespace treeattn::cuda {

constexpr int kMaxSubtreeDepth = 6;  // more would leave a multiprocessor too few blocks
constexpr int kMaxSubtreeThreads = 256;

// Lines in shared memory. The padding spreads a matrix instruction's loads over the banks.
template <class Real>
struct Lines {
  static constexpr int kStride = kTile + 4;
  Real* data;

  __device__ Real* operator[](int line) const { return data + line * kStride; }
};

// The levels from `top` to `top + depth` of a tree, as 2^top subtrees.
struct Band {
  int top, depth;
};

// The warps of a block share out the nodes, and a lane has a row. The grid has a block for each
// subtree of a band, tree and tile.
template <class Real>
class Subtree {
 public:
  const Pass<Real>& p;
  const int top, size;  // the level of the root, and the number of leaves
  const int index, tree, tile;
  const int warp = int(threadIdx.x / kWarp), warps = int(blockDim.x / kWarp), lane = lane_index();

  __device__ Subtree(const Pass<Real>& pass, Band band)
      : p(pass),
        top(band.top),
        size(1 << band.depth),
        index(int(blockIdx.x & ((1u << top) - 1))),
        tree(int((blockIdx.x >> top) % unsigned(p.trees))),
        tile(int((blockIdx.x >> top) / unsigned(p.trees))) {}

  __device__ int row() const { return tile * kTile + lane; }

  // Among the leaves of all trees, for a subtree at the bottom.
  __device__ int64_t first_leaf() const { return tree * p.n_leaves() + index * size; }

  // Fills `mass` from the root down, or with `logs` its logarithm. The two may be the same lines.
  __device__ __forceinline__ void split_down(Lines<Real> branch, Lines<Real> mass,
                                             bool logs) const {
    p.has_gate() ? load<true>(branch, mass, logs) : load<false>(branch, mass, logs);
    __syncthreads();
    for (int first = 1; first < size; first *= 2) {
      for (int n = first + warp; n < 2 * first; n += warps) {
        const Real own = mass[n][lane];
        const Belief<Real> b{branch[2 * n][lane], branch[2 * n + 1][lane]};
        const Belief<Real> children =
            logs ? Belief<Real>{own + log(b.no), own + log(b.yes)} : split(own, b);
        mass[2 * n][lane] = children.no, mass[2 * n + 1][lane] = children.yes;
      }
      __syncthreads();  // the next level reads this one
    }
  }

  // Takes the gradients of the leaves in their lines of `mass`, and leaves the root's in its line.
  // They are gradients of the masses, except for the attention, where they are of their logarithms.
  __device__ __forceinline__ void split_up(Lines<Real> branch, Lines<Real> mass) const {
    const auto ratio = [](Real grad, Real half) { return grad == 0 ? 0 : grad / half; };
    Real* gates = p.has_gate() ? p.branch_grad_line(tile, tree * p.n_nodes()) + lane : nullptr;
    Real* given = !p.has_gate() && p.grad.x && row() < p.rows ? p.grad.x + first_given() : nullptr;
    for (int first = size / 2; first > 0; first /= 2) {
      __syncthreads();
      for (int n = first + warp; n < 2 * first; n += warps) {
        const Belief<Real> b{branch[2 * n][lane], branch[2 * n + 1][lane]};
        const Belief<Real> children{mass[2 * n][lane], mass[2 * n + 1][lane]};
        const Real own = mass[n][lane];
        const int node = in_tree(n);
        if (p.read == Read::attention) {
          gates[node * kTile] = ratio(children.yes, b.yes) - ratio(children.no, b.no);
          mass[n][lane] = children.no + children.yes;
          continue;
        }
        if (gates) gates[node * kTile] = own * (children.yes - children.no);
        if (given) given[2 * node] = own * b.no * children.no;
        if (given) given[2 * node + 1] = own * b.yes * children.yes;
        mass[n][lane] = split_backward(b, children);
      }
    }
  }

 private:
  // The place of the subtree's n in the heap order of the whole tree.
  __device__ int in_tree(int n) const {
    return (((1 << top) + index - 1) << (31 - __clz(n))) + n - 1;
  }

  __device__ Real* gate_lines() const { return p.branch_line(tile, tree * p.n_nodes()) + lane; }
  __device__ int64_t first_given() const { return (row() * p.trees + tree) * p.n_nodes() * 2; }

  // The subtree's branches, and the root's mass from the branches above it.
  template <bool kGate>
  __device__ __forceinline__ void load(Lines<Real> branch, Lines<Real> mass, bool logs) const {
    const bool exists = row() < p.rows;
    const Real* from = kGate ? gate_lines() : exists ? p.real_x() + first_given() : nullptr;
    bool wide = false;
    const auto branch_at = [&](int node) {
      if constexpr (kGate) {
        const Real packed = from[node * kTile];
        wide |= p.read == Read::attention && fabs(packed) < kSmallestTrusted<Real>;
        return unpack(packed);
      } else {
        // Far above one, a branch could bring back a mass that had underflowed.
        const Real no = exists ? from[2 * node] : 0, yes = exists ? from[2 * node + 1] : 0;
        wide |= no > 1 || yes > 1;
        return no > 1 || yes > 1 ? Belief<Real>{0, 0} : Belief<Real>{exp(no), exp(yes)};
      }
    };
#pragma unroll 4
    for (int n = 1 + warp; n < size; n += warps) {
      const Belief<Real> b = branch_at(in_tree(n));
      branch[2 * n][lane] = b.no, branch[2 * n + 1][lane] = b.yes;
    }
    if (warp == warps - 1) {
      Real root = logs ? 0 : 1;
#pragma unroll 2
      for (int child = (1 << top) + index; child > 1; child /= 2) {
        const Belief<Real> b = branch_at(child / 2 - 1);
        const Real taken = child % 2 ? b.yes : b.no;
        root = logs ? root + log(taken) : root * taken;
      }
      mass[1][lane] = exists ? root : 0;
    }
    if (wide && exists) p.flag(row(), tree);
  }
};

}  // namespace treeattn::cuda
