// The vector type of one build of the kernels, on GCC and Clang vector extensions.
// The build defines TREEATTN_REAL; the width follows the instruction set.
#pragma once

#include <algorithm>
#include <cstring>
#include <limits>
#include <memory>
#include <type_traits>
#include <utility>

#include "kernels/args.h"

#ifndef TREEATTN_VECTOR_BYTES
#if defined(__AVX512F__)
#define TREEATTN_VECTOR_BYTES 64
#elif defined(__AVX2__)
#define TREEATTN_VECTOR_BYTES 32
#else
#define TREEATTN_VECTOR_BYTES 16
#endif
#endif

namespace treeattn::cpu {
namespace {

using Real = TREEATTN_REAL;
using Lane = std::conditional_t<sizeof(Real) == 4, int32_t, int64_t>;
using Vec = Real __attribute__((vector_size(TREEATTN_VECTOR_BYTES)));
using Mask = Lane __attribute__((vector_size(TREEATTN_VECTOR_BYTES)));

constexpr int kLanes = sizeof(Vec) / sizeof(Real);
constexpr Real kInfinity = std::numeric_limits<Real>::infinity();

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

TREEATTN_INLINE Vec splat(Real value) { return value - Vec{}; }
TREEATTN_INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }
TREEATTN_INLINE Vec min(Vec a, Vec b) { return a < b ? a : b; }
TREEATTN_INLINE Real* reals(Vec* v) { return reinterpret_cast<Real*>(v); }
TREEATTN_INLINE const Real* reals(const Vec* v) { return reinterpret_cast<const Real*>(v); }

// The first `count` lanes from memory; the others are zero.
TREEATTN_INLINE Vec load(const Real* from, int64_t count = kLanes) {
  Vec v{};
  if (count >= kLanes) {
    std::memcpy(&v, from, sizeof v);
  } else {
    Real part[kLanes] = {};
    for (int i = 0; i < kLanes; ++i) part[i] = i < count ? from[i] : 0;
    std::memcpy(&v, part, sizeof v);
  }
  return v;
}

TREEATTN_INLINE void store(Real* to, Vec v, int64_t count = kLanes) {
  if (count >= kLanes) {
    std::memcpy(to, &v, sizeof v);
  } else {
    for (int i = 0; i < kLanes; ++i)
      if (i < count) to[i] = v[i];
  }
}

TREEATTN_INLINE void add_to(Real* to, Vec v, int64_t count = kLanes) {
  store(to, load(to, count) + v, count);
}

// Lane i of the result is lane Pattern::at(i) of `a` followed by `b`.
template <class Pattern, size_t... I>
TREEATTN_INLINE Vec shuffle(Vec a, Vec b, std::index_sequence<I...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pattern::at(I)...);
#else
  return __builtin_shuffle(a, b, Mask{Pattern::at(I)...});
#endif
}

template <class Pattern>
TREEATTN_INLINE Vec shuffle(Vec a, Vec b) {
  return shuffle<Pattern>(a, b, std::make_index_sequence<kLanes>());
}

template <int Half>
struct Unzip {
  static constexpr int at(int i) { return 2 * i + Half; }
};

template <int Half>
struct Zip {
  static constexpr int at(int i) { return (i % 2) * kLanes + (Half * kLanes + i) / 2; }
};

// The even (or odd) blocks of `Size` lanes of both vectors, in turns.
template <int Size, int Odd>
struct Blocks {
  static constexpr int at(int i) { return (i & Size ? kLanes + i - Size : i) + Odd * Size; }
};

template <int Size = kLanes / 2>
TREEATTN_INLINE void transpose(Vec (&square)[kLanes]) {
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) {
    if (i & Size) continue;
    const Vec a = square[i], b = square[i | Size];
    square[i] = shuffle<Blocks<Size, 0>>(a, b);
    square[i | Size] = shuffle<Blocks<Size, 1>>(a, b);
  }
  if constexpr (Size > 1) transpose<Size / 2>(square);
}

template <int Size = kLanes / 2>
TREEATTN_INLINE Real sum_lanes(Vec v) {
  v = shuffle<Blocks<Size, 0>>(v, v) + shuffle<Blocks<Size, 1>>(v, v);
  if constexpr (Size > 1) return sum_lanes<Size / 2>(v);
  return v[0];
}

// Lane i of the result is the sum of the lanes of square[i].
template <int Size = kLanes / 2>
TREEATTN_INLINE Vec sum_each(Vec (&square)[kLanes]) {
#pragma GCC unroll 8
  for (int i = 0; i < Size; ++i) {
    const Vec a = square[i], b = square[i + Size];
    square[i] = shuffle<Blocks<Size, 0>>(a, b) + shuffle<Blocks<Size, 1>>(a, b);
  }
  if constexpr (Size > 1) return sum_each<Size / 2>(square);
  return square[0];
}

TREEATTN_INLINE bool any(Mask mask) { return sum_lanes(mask ? splat(1) : Vec{}) != 0; }

TREEATTN_INLINE Mask first_lanes(int64_t count) {
  Mask index{};
  for (int i = 0; i < kLanes; ++i) index[i] = i;
  return index < static_cast<Lane>(std::min<int64_t>(count, kLanes));
}

// From `count` <= kLanes rows of `length` numbers, to[i * step] takes element i of each row.
// `row(r)` gives the start of a row. The lanes past `count` are zero.
template <class Rows>
TREEATTN_INLINE void rows_to_lanes(Rows row, int64_t count, int64_t length, Vec* to, int64_t step) {
  int64_t i = 0;
  for (; count >= kLanes && i + kLanes <= length; i += kLanes) {
    Vec square[kLanes];
#pragma GCC unroll 16
    for (int r = 0; r < kLanes; ++r) square[r] = load(row(r) + i);
    transpose(square);
#pragma GCC unroll 16
    for (int j = 0; j < kLanes; ++j) to[(i + j) * step] = square[j];
  }
  if (count < kLanes)
    for (int64_t j = 0; j < length; ++j) to[j * step] = Vec{};
  for (int r = 0; r < std::min<int64_t>(count, kLanes) && i < length; ++r) {
    const Real* from = row(r);
    for (int64_t j = i; j < length; ++j) reals(to + j * step)[r] = from[j];
  }
}

// The reverse of `rows_to_lanes`, which overwrites the rows or adds to them.
template <bool Add, class Rows>
TREEATTN_INLINE void lanes_to_rows(const Vec* from, int64_t step, int64_t length, Rows row,
                                   int64_t count) {
  int64_t i = 0;
  for (; count >= kLanes && i + kLanes <= length; i += kLanes) {
    Vec square[kLanes];
#pragma GCC unroll 16
    for (int j = 0; j < kLanes; ++j) square[j] = from[(i + j) * step];
    transpose(square);
#pragma GCC unroll 16
    for (int r = 0; r < kLanes; ++r)
      Add ? add_to(row(r) + i, square[r]) : store(row(r) + i, square[r]);
  }
  for (int r = 0; r < std::min<int64_t>(count, kLanes) && i < length; ++r) {
    Real* to = row(r);
    for (int64_t j = i; j < length; ++j) to[j] = reals(from + j * step)[r] + (Add ? to[j] : 0);
  }
}

// Rows at a fixed distance, for the two functions above.
template <class T>
TREEATTN_INLINE auto strided(T* first, int64_t stride) {
  return [=](int64_t r) { return first + r * stride; };
}

// Uninitialised lines of vectors. The stride is an odd number of cache lines, so that a walk across
// the lines does not keep to a few cache sets.
class Plane {
 public:
  Plane() = default;
  Plane(int64_t lines, int64_t length)
      : lines_(lines),
        stride_((ceil_div(length, kPerLine) | 1) * kPerLine),
        data_(new CacheLine[lines * stride_ / kPerLine]) {}

  Vec* operator[](int64_t line) const {
    return reinterpret_cast<Vec*>(data_.get()) + line * stride_;
  }
  int64_t stride() const { return stride_; }
  bool empty() const { return !data_; }
  void clear() { std::fill_n((*this)[0], lines_ * stride_, Vec{}); }

 private:
  static constexpr int kPerLine = 64 / sizeof(Vec);
  struct alignas(64) CacheLine {
    Vec v[kPerLine];
  };
  int64_t lines_ = 0, stride_ = 0;
  std::unique_ptr<CacheLine[]> data_;
};

}  // namespace
}  // namespace treeattn::cpu
