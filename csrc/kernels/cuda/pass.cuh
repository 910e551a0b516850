// What every training kernel is given: a chunk of the problem's rows, and the workspace.
//
// Rows go in tiles of 32, and the nodes of all trees in groups of 16. A *line* holds one number for
// each row of a tile. Tiles, groups and inputs are padded with finite numbers that count for
// nothing.
#pragma once

#include "kernels/cuda/launch.cuh"
#include "kernels/node.h"

namespace treeattn::cuda {

constexpr int kTile = kWarp;
constexpr int kGroup = 16;
constexpr int kStep = 8;              // inputs that one matrix instruction takes
constexpr int kMaxOutputs = 1 << 24;  // so that offsets within a subtree and a tile are ints

// Four numbers that move in one access.
template <class Real>
struct alignas(16) Quad {
  Real at[4];
};

template <class Real>
__device__ __forceinline__ Quad<Real> load_quad(const Real* from) {
  return *reinterpret_cast<const Quad<Real>*>(from);
}

template <class Real>
__device__ __forceinline__ void store_quad(Real* to, const Quad<Real>& quad) {
  *reinterpret_cast<Quad<Real>*>(to) = quad;
}

// A belief in one number: its smaller half, with the sign bit set if that is `no`. The larger half
// is at least 1/2, so both keep their relative precision.
template <class Real>
__device__ __forceinline__ Real pack(const Belief<Real>& belief) {
  return belief.no < belief.yes ? -fabs(belief.no) : fabs(belief.yes);
}

template <class Real>
__device__ __forceinline__ Belief<Real> unpack(Real packed) {
  const Real small = fabs(packed), large = 1 - small;
  return signbit(packed) ? Belief<Real>{small, large} : Belief<Real>{large, small};
}

// Copies of a sum over rows, which start at zero. Only one thread of a kernel adds to an element of
// a copy, and the copies are summed in order, so every run gives the same bits.
template <class Real>
struct Parts {
  Real* data;
  int64_t size;
  int count;

  __device__ Real* operator[](int64_t part) const { return data + part * size; }
};

template <class Real>
struct Pass : Problem<Real> {
  Outputs<Real> result;  // of a forward pass
  Gradients<Real> grad;  // of a backward pass
  bool backward;
  Real row_weight;  // in a share: one over the rows of all chunks

  int64_t tiles, groups, steps;
  int width;          // V, rounded up to a whole step
  int subtree_depth;  // the levels that a block holds in shared memory

  // Made once, from the parameters.
  Real* weights;        // softmax(select); see weight_index
  double* normalisers;  // [T, N, K]: the logsum of select
  Quad<Real>* choices;  // [slot line]: the beliefs in negate and boundary
  Real* values;         // [T, L, width]: exp(leaf - highest), or the leaf itself for the mean
  Real* inverses;       // [T, L, width]: exp(lowest - leaf), only with labels
  Real* highest;        // [T, width]
  Real* lowest;         // [T, width]

  // Made for each chunk.
  uint32_t* bits;       // [tile, input]: a bit for each row, if the inputs are certain
  Real* beliefs;        // [tile, input] lines, packed, if they are not
  Real* selected;       // [tile, slot line] lines, packed
  Real* selected_grad;  // [tile, slot line] lines
  Real* branches;       // [tile, node] lines, packed; then their gradients
  Real* sums;  // [subtree, tile, T, row, width]; then the first holds the total, or its gradient
  Real* root_grads[2];  // [tile, T, subtree] lines, which the levels above the subtrees read
  Real* truth_grad;     // [part, tile, input] lines
  int truth_parts;

  // The pairs of a row and a tree that need the wide range.
  uint32_t* flags;     // [tile, T]: a bit for each row
  uint32_t* any_flag;  // so far, in any chunk
  double* exact;       // [row, T, V]: their outputs
  unsigned char* wide_scratch;
  int wide_blocks;

  Parts<Real> select_grads, negate_grads, boundary_grads;
  Parts<Real> leaf_sums;  // a part for each tile: the shares, or the leaves' gradients

  TREEATTN_INLINE bool has_gate() const { return this->input != Input::branches; }
  TREEATTN_INLINE bool certain() const { return this->input != Input::beliefs; }
  TREEATTN_INLINE int64_t all_nodes() const { return this->trees * this->n_nodes(); }
  TREEATTN_INLINE int64_t slot_lines() const { return groups * this->slots * kGroup; }
  TREEATTN_INLINE int64_t input_lines() const { return steps * kStep; }
  TREEATTN_INLINE int64_t subtrees() const { return this->n_leaves() >> subtree_depth; }
  TREEATTN_INLINE bool tiled() const { return subtree_depth < this->depth; }
  // The gradient of a mean does not depend on it, and only given branches can have it flagged.
  TREEATTN_INLINE bool needs_sums() const {
    return !backward || this->read != Read::mean || !has_gate();
  }

  // The nodes of a group are adjacent for each slot, so that they make the rows of a matrix.
  __device__ int64_t slot_line(int64_t node, int slot) const {
    return (node / kGroup * this->slots + slot) * kGroup + node % kGroup;
  }

  // Each 16 x 8 matrix of weights is stored as the lanes hold it: a quad for each.
  __device__ int64_t weight_index(int64_t line, int64_t i) const {
    const int m = int(line % kGroup), k = int(i % kStep);
    return ((line / kGroup * steps + i / kStep) * kWarp + m % 8 * 4 + k % 4) * 4 + k / 4 * 2 +
           m / 8;
  }

  __device__ SoftSlot<Real> slot_at(int64_t line) const {
    const Quad<Real> q = choices[line];
    return make_slot<Real>({q.at[0], q.at[1]}, {q.at[2], q.at[3]});
  }

  __device__ Real* branch_line(int64_t tile, int64_t node) const {
    return branches + (tile * groups * kGroup + node) * kTile;
  }

  __device__ Real* tile_sums(int64_t subtree, int64_t tile, int64_t tree) const {
    return sums + ((subtree * tiles + tile) * this->trees + tree) * kTile * width;
  }

  __device__ Real* sums_of(int64_t subtree, int64_t row, int64_t tree) const {
    return tile_sums(subtree, row / kTile, tree) + int(row % kTile) * width;
  }

  __device__ uint32_t& flags_of(int64_t tile, int64_t tree) const {
    return flags[tile * this->trees + tree];
  }

  __device__ bool flagged(int64_t row, int64_t tree) const {
    return flags_of(row / kTile, tree) >> (row % kTile) & 1;
  }

  __device__ void flag(int64_t row, int64_t tree) const {
    if (flagged(row, tree)) return;
    atomicOr(&flags_of(row / kTile, tree), 1u << (row % kTile));
    atomicOr(any_flag, 1u);
  }

  // Indices in device memory cannot be checked without waiting. Those out of range are never
  // followed, and make the outputs that depend on them NaN.
  __device__ bool good_label(int64_t row) const {
    return uint64_t(this->label[row]) < uint64_t(this->outputs);
  }
  __device__ int64_t label_of(int64_t row) const { return good_label(row) ? this->label[row] : 0; }
  __device__ bool good_range(int64_t i) const {
    const int32_t* r = this->ranges + 3 * i;
    return 0 <= r[0] && r[0] < this->columns && 0 <= r[1] && r[1] <= r[2] && r[2] <= 255;
  }

  __device__ bool holds(int64_t row, int64_t i) const {
    const uint8_t* bytes = static_cast<const uint8_t*>(this->x) + row * this->columns;
    if (this->input == Input::bits) return bytes[i] != 0;
    const int32_t* r = this->ranges + 3 * i;
    return good_range(i) && r[1] <= bytes[r[0]] && bytes[r[0]] <= r[2];
  }

  __device__ const Real* real_x() const { return static_cast<const Real*>(this->x); }
};

}  // namespace treeattn::cuda
