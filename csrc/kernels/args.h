// The wall between the bindings and the training kernels: pointers and sizes, never a tensor.
// Every array is contiguous. B rows, X inputs, T trees, N nodes, K slots, L leaves, V outputs.
#pragma once

#include <cstdint>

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

  // Only on the CPU, for a joined mean: each tree's out_{V/2 + j} is less the square of its out_j.
  bool variance = false;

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

// Below this, a sum of products of probabilities may have lost terms to underflow.
template <class Real>
constexpr Real kSmallestTrusted = sizeof(Real) == 4 ? Real(1e-24) : Real(1e-250);

}  // namespace treeattn
