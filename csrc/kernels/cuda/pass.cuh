// What every training kernel is given: a chunk of the problem's rows, and the workspace.
//
// Rows go in tiles of 32, and the nodes of all trees in groups of 16. A *line* holds one number for
// each row of a tile. Tiles, groups and inputs are padded with finite numbers that count for
// nothing.
#pragma once

#include "kernels/cuda/launch.cuh"
#include "kernels/loss.h"
#include "kernels/node.h"

namespace treeattn::cuda {

constexpr int kTile = kWarp;
constexpr int kGroup = 16;
constexpr int kStep = 8;              // inputs that one matrix instruction takes
constexpr int kMaxOutputs = 1 << 24;  // so that offsets within a subtree and a tile are ints
constexpr int kPrepareWarps = 8, kPrepareThreads = kPrepareWarps * kWarp;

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

// Copies of a sum over rows. Only one thread of a kernel adds to an element of
// a copy, and the copies are summed in order, so every run gives the same bits.
template <class Real>
struct Parts {
  Real* data;
  int64_t size;
  int count;

  __device__ Real* operator[](int64_t part) const { return data + part * size; }
};

// A slot that has an input on its shortlist.
template <class Real>
struct alignas(2 * sizeof(Real)) Reader {
  int32_t slot;
  Real weight;
};

// The codes of a column for which an input holds.
struct Span {
  int64_t column;
  int low, high;
};

// With a loss, the problem is the reading of its table.
template <class Real>
struct Pass : Problem<Real> {
  Outputs<Real> result;  // of a forward pass
  Gradients<Real> grad;  // of a backward pass
  LossSteps<Real> objective;
  const Real* grad_loss;  // multiplies the gradients of the outputs and the shares
  bool backward;
  bool kept;   // whether the forward pass leaves its gates' results for the backward pass
  bool fresh;  // whether this is the first chunk
  int64_t first_row;
  Real row_weight;  // in a share: one over the rows of all chunks

  int64_t tiles, groups, steps;
  int width;          // V, rounded up to a whole step
  int subtree_depth;  // the levels that a block holds in shared memory

  // Made once, from the parameters.
  Real* weights;        // softmax(select); see weight_index, or [slot, entry] with shortlists
  int32_t* places;      // [slot, entry]: the inputs of the shortlists
  double* normalisers;  // [T, N, K]: the logsum of select
  Quad<Real>* choices;  // [slot line]: the beliefs in negate and boundary
  Real* values;         // [T, L, width]: exp(leaf - highest), or the leaf itself for the mean
  Real* inverses;       // [T, L, width]: exp(lowest - leaf), only with labels
  Real* highest;        // [T, width]; for the mean, what a loss has taken from the leaves
  Real* lowest;         // [T, width]
  uint32_t* steep;      // [T, warp]: whether the leaves are too far apart for one half of a belief

  // Made for each chunk.
  uint32_t* bits;       // [tile, input]: a bit for each row, if the inputs are certain
  Real* beliefs;        // [tile, input] lines, packed, if they are not
  Real* selected;       // [tile, slot line] lines, packed
  Real* selected_grad;  // [tile, slot line] lines
  Real* branches;       // [tile, node] lines, packed
  Real* branch_grads;
  Real* sums;  // [subtree, tile, T, row, width]; then the first holds the total, or its gradient
  Real* root_grads[2];  // [tile, T, subtree] lines, which the levels above the subtrees read
  Real* truth_grad;     // [part, tile, input] lines
  int truth_parts;
  Reader<Real>* readers;   // by part of the slots, then by input
  int64_t* reader_starts;  // [part, input], and the end
  int reader_parts;

  // The pairs of a row and a tree that need the wide range.
  uint32_t* flags;  // [tile, T]: a bit for each row
  uint32_t* any_flag;
  double* exact;  // [row, T, V]: their outputs
  unsigned char* wide_scratch;
  int wide_blocks;

  Parts<Real> select_grads, negate_grads, boundary_grads;
  Parts<Real> leaf_sums;  // a part for each tile: the shares, or the leaves' gradients

  // Only with a loss.
  Parts<Real> costs;  // a part for each tile
  Real* terms;  // of the loss: for each row of a tile, then each leaf; or the table's gradient
  uint32_t* arrivals;  // of the blocks that make them

  TREEATTN_INLINE bool has_gate() const { return this->input != Input::branches; }
  TREEATTN_INLINE bool has_loss() const { return this->loss.kind != Leaf::none; }
  TREEATTN_INLINE bool certain() const { return this->input != Input::beliefs; }
  TREEATTN_INLINE int64_t all_nodes() const { return this->trees * this->n_nodes(); }
  TREEATTN_INLINE int64_t slot_lines() const { return groups * this->slots * kGroup; }
  TREEATTN_INLINE int64_t input_lines() const { return steps * kStep; }
  TREEATTN_INLINE int64_t slot_width() const {
    return this->shortlist ? (this->listed + 3) & -4 : input_lines();
  }
  TREEATTN_INLINE int64_t subtrees() const { return this->n_leaves() >> subtree_depth; }
  TREEATTN_INLINE bool tiled() const { return subtree_depth < this->depth; }
  // The gradient of a mean does not depend on it, and only given branches can have it flagged.
  TREEATTN_INLINE bool needs_sums() const {
    return !backward || this->read != Read::mean || this->variance || !has_gate();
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

  __device__ Real* branch_grad_line(int64_t tile, int64_t node) const {
    return branch_grads + (tile * groups * kGroup + node) * kTile;
  }

  // To an element of a part, which the first chunk sets.
  __device__ void add(Real& sum, Real term) const { sum = fresh ? term : sum + term; }

  __device__ Real grad_scale() const { return grad_loss ? *grad_loss : 1; }

  // Whether a group's trees need the false half of a belief as precisely as the true one. The whole
  // warp must ask.
  __device__ bool needs_both(int64_t group) const {
    if (this->read == Read::mean) return false;
    if (this->read == Read::attention || !this->coarse) return true;
    const int64_t first = group * kGroup, last = first + kGroup - 1, nodes = this->n_nodes();
    const int64_t end = (last < all_nodes() ? last / nodes + 1 : this->trees) * kPrepareWarps;
    bool any = false;
    for (int64_t i = first / nodes * kPrepareWarps + lane_index(); i < end; i += kWarp)
      any |= steep[i] != 0;
    return __ballot_sync(kAllLanes, any);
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

  __device__ Span span_of(int64_t i) const {
    if (this->input == Input::bits) return {i, 1, 255};
    const int32_t* r = this->ranges + 3 * i;
    return good_range(i) ? Span{r[0], r[1], r[2]} : Span{0, 1, 0};
  }

  __device__ bool holds(int64_t row, const Span& span) const {
    const int code = static_cast<const uint8_t*>(this->x)[row * this->columns + span.column];
    return span.low <= code && code <= span.high;
  }

  __device__ const Real* real_x() const { return static_cast<const Real*>(this->x); }
};

}  // namespace treeattn::cuda
