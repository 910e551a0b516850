// A small matrix product, C[i][j] = sum_k A[i][k] B[k][j], in which B and C hold vectors.
// It works in place on the tiles of a fused kernel, which a library product could not.
#pragma once

#include "simd/reals.h"

namespace treeattn::cpu {
namespace {

template <class T>
struct Matrix {
  T* data;
  int64_t down, across;  // the strides of the first and the second index
};

template <int Rows, int Columns, bool Add>
TREEATTN_INLINE void gemm_block(Matrix<const Real> a, Matrix<const Vec> b, Matrix<Vec> c,
                                int64_t depth) {
  Vec sum[Rows][Columns] = {};
#pragma GCC unroll 12
  for (int n = 0; n < (Add ? Rows * Columns : 0); ++n)
    __builtin_prefetch(&c.data[n / Columns * c.down + n % Columns * c.across], 1);
  // Tall blocks are those of the large products. They fetch the part of A that comes next.
  constexpr bool kTall = Rows > Columns;
  const Real* ahead = a.data + (a.across == 1 ? Rows * a.down : 4 * Rows);
  const int64_t step = a.across == 1 ? Rows : a.across;
#pragma GCC unroll 2
  for (int64_t k = 0; k < depth; ++k, a.data += a.across, b.data += b.down, ahead += step) {
    if (kTall) __builtin_prefetch(ahead);
    // The shorter side stays in registers while the longer passes through.
#pragma GCC unroll 12
    for (int n = 0; n < Rows * Columns; ++n) {
      const int i = kTall ? n / Columns : n % Rows, j = kTall ? n % Columns : n / Rows;
      sum[i][j] += a.data[i * a.down] * b.data[j * b.across];
    }
  }
#pragma GCC unroll 6
  for (int i = 0; i < Rows; ++i)
#pragma GCC unroll 4
    for (int j = 0; j < Columns; ++j) {
      Vec& to = c.data[i * c.down + j * c.across];
      to = Add ? to + sum[i][j] : sum[i][j];
    }
}

template <int Rows, int Columns, bool Add>
TREEATTN_INLINE void gemm_panel(int64_t rows, Matrix<const Real> a, Matrix<const Vec> b,
                                Matrix<Vec> c, int64_t depth) {
  // Four thirds of a block go as two equal parts: a third alone would not fill the multipliers.
  constexpr bool kThirds = Rows % 3 == 0;
  for (; rows >= Rows && !(kThirds && rows == Rows / 3 * 4); rows -= Rows) {
    gemm_block<Rows, Columns, Add>(a, b, c, depth);
    a.data += Rows * a.down;
    c.data += Rows * c.down;
  }
  if constexpr (Rows > 1)
    gemm_panel<kThirds ? Rows / 3 * 2 : Rows / 2, Columns, Add>(rows, a, b, c, depth);
}

template <bool Add>
__attribute__((noinline)) void gemm(int64_t rows, int64_t columns, Matrix<const Real> a,
                                    Matrix<const Vec> b, Matrix<Vec> c, int64_t depth) {
  for (; columns >= 2; columns -= 2, b.data += 2 * b.across, c.data += 2 * c.across)
    gemm_panel<6, 2, Add>(rows, a, b, c, depth);
  if (columns) gemm_panel<6, 1, Add>(rows, a, b, c, depth);
}

// The same where B and C are arrays of bands.
template <bool Add>
__attribute__((noinline)) void gemm(int64_t rows, Matrix<const Real> a, const Band* b, Band* c,
                                    int64_t length) {
  gemm_panel<3, kBand, Add>(rows, a, {b->at, kBand, 1}, {c->at, kBand, 1}, length);
}

// A long sum goes in pieces, which keeps B in the cache and the rounding error small.
// Calls piece(add, first, length), where `add` is a constant that is false for the first piece.
template <class Piece>
TREEATTN_INLINE void in_pieces(int64_t length, Piece piece) {
  const int64_t most = length <= 256 ? length : ceil_div(length, ceil_div(length, 256));
  piece(std::false_type(), 0, most);
  for (int64_t k = most; k < length; k += most)
    piece(std::true_type(), k, std::min(most, length - k));
}

}  // namespace
}  // namespace treeattn::cpu
