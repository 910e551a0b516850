// The wall between the bindings and the training kernels: pointers and sizes, never a tensor.
// Every array is contiguous. B rows, X inputs, T trees, N nodes, K slots, L leaves, V outputs.
#pragma once

#include <cstdint>
#include <functional>

#include "simd/inline.h"

namespace treeattn {

constexpr int kMaxDepth = 20;
constexpr int kMaxSlots = 16;

enum class Input {
  beliefs,   // Real [B, X, 2], renormalised
  bits,      // bool [B, X]
  codes,     // uint8 [B, columns]; input i holds where low_i <= code[column_i] <= high_i
  branches,  // Real [B, T, N, 2], taken as they are; there is no gate
};

enum class Read {
  logsum,     // out_j = logsum_l(attention_l + leaf_lj), less leaf_l,label inside if there is one
  mean,       // out_j = sum_l exp(attention_l) leaf_lj
  attention,  // out_l = attention_l; there are no leaves, and V = L
};

enum class Leaf { none, classes, bits, values };

// With a `kind`, a problem has a layer's own leaves, and its output is the layer's loss.
template <class Real>
struct Loss {
  Leaf kind;
  Real balance;          // the weight of the penalty on uneven shares, before it fades
  const Real* progress;  // only in a forward pass
  const Real* target;    // [B, V]; classes have the problem's labels instead
  const Real* weight;    // [B], or null
  Real* state;           // that the forward pass leaves for the backward pass
};

template <class Real>
struct Problem {
  Input input;
  Read read;
  bool join;    // sum the output over the trees
  bool coarse;  // the caller averages over rows, so a single row may be less precise
  int depth, slots;
  int64_t rows, columns, inputs, trees, outputs;

  const void* x;
  const int32_t* ranges;  // [X, 3]: column, low, high; only for codes
  const Real* select;     // [T, N, K, X], renormalised
  const Real* negate;     // [T, N, K]
  const Real* boundary;   // [T, N, K]
  const Real* leaves;     // [T, L, V]
  const int64_t* label;   // [B], or null

  // For a joined mean: each tree's out_{V/2 + j} is less the square of its out_j.
  bool variance = false;

  // [T, N, K, S]: the only inputs that each slot weighs. `select` then has this shape too.
  const int32_t* shortlist = nullptr;
  int64_t listed = 0;

  Loss<Real> loss{};

  TREEATTN_INLINE int64_t n_choices() const { return shortlist ? listed : inputs; }
  // Whether input i + 1 is the threshold above input i on the same column.
  TREEATTN_INLINE bool ascends(int64_t i) const {
    if (i < 0 || i + 1 >= inputs) return false;
    const int32_t *below = ranges + 3 * i, *above = below + 3;
    return below[0] == above[0] && below[1] < above[1] && below[2] == 255 && above[2] == 255;
  }
  TREEATTN_INLINE int64_t n_leaves() const { return int64_t{1} << depth; }
  TREEATTN_INLINE int64_t n_nodes() const { return n_leaves() - 1; }
  // Where a row's V outputs for a tree start, in the output and in its gradient.
  TREEATTN_INLINE int64_t out_index(int64_t row, int64_t tree) const {
    return (join ? row : row * trees + tree) * outputs;
  }
};

// Kernels overwrite every element of their results; nothing needs to be zeroed for them.
template <class Real>
struct Outputs {
  Real* out;    // [B, T, V], or [B, V] when joined
  Real* share;  // [T, L]: the mean of exp(attention) over the rows; null if there is none
};

template <class Real>
struct Gradients {
  const Real* out;
  const Real* share;  // may be null

  // How many leading columns of x want a gradient: all or none, except for codes.
  //   beliefs: [B, x_columns, 2].  branches: [B, T, N, 2].
  //   codes: [B, x_columns], a slope. An input with high = 255 is a threshold; the slope is half
  //   the gradient with respect to the truth of the column's two thresholds next to the code.
  //   A row that needs the wide range adds nothing to it.
  int64_t x_columns;
  Real* x;
  Real* select;
  Real* negate;
  Real* boundary;
  Real* leaves;
};

// What a forward pass may leave for the backward pass of the same problem, to save it work.
// Forward keeps nothing without `allocate`, and backward recomputes whatever is not there.
struct Memo {
  std::function<void*(int64_t bytes)> allocate;  // aligned to 64 bytes
  void* data = nullptr;
  int64_t bytes = 0;
};

// Below this, a sum of products of probabilities may have lost terms to underflow.
template <class Real>
constexpr Real kSmallestTrusted = sizeof(Real) == 4 ? Real(1e-24) : Real(1e-250);

}  // namespace treeattn
