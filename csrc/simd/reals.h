// Vectors of the type TREEATTN_REAL, which the build defines.
#pragma once

#include <algorithm>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#include "simd/vector.h"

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

template <class T>
TREEATTN_INLINE T& at_offset(T* array, size_t bytes) {
  return *reinterpret_cast<T*>(reinterpret_cast<char*>(array) + bytes);
}

// Four offsets in one load: a step that looks things up has no loads to spare.
class FourOffsets {
 public:
  TREEATTN_INLINE explicit FourOffsets(const uint16_t* from) { std::memcpy(&word_, from, 8); }
  TREEATTN_INLINE uint16_t operator[](int i) const { return word_ >> 16 * i; }

 private:
  static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);
  uint64_t word_;
};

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

constexpr int kNarrow = 16 / sizeof(Real);

// The even blocks of `a` and the odd blocks of `b` in their places, or else the others swapped.
template <int Size, bool Swap>
struct Alternate {
  static constexpr int at(int i) { return (i & Size ? kLanes : 0) + (Swap ? i ^ Size : i); }
};

template <int Size = kLanes / 2>
TREEATTN_INLINE void transpose(Vec (&square)[kLanes]) {
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) {
    if (i & Size) continue;
    const Vec a = square[i], b = square[i | Size];
    square[i] = Size < kNarrow ? narrow_zip<0>(a, b) : shuffle<Blocks<Size, 0>>(a, b);
    square[i | Size] = Size < kNarrow ? narrow_zip<1>(a, b) : shuffle<Blocks<Size, 1>>(a, b);
  }
  if constexpr (Size > 1) transpose<Size / 2>(square);
}

// Lane i of the result is the sum of the lanes of square[i].
template <int Size = kLanes / 2>
TREEATTN_INLINE Vec sum_each(Vec (&square)[kLanes]) {
#pragma GCC unroll 8
  for (int i = 0; i < Size; ++i) {
    const Vec a = square[i], b = square[i + Size];
    square[i] = shuffle<Alternate<Size, false>>(a, b) + shuffle<Alternate<Size, true>>(a, b);
  }
  if constexpr (Size > 1) return sum_each<Size / 2>(square);
  return square[0];
}

TREEATTN_INLINE bool any(Mask mask) {
  uint64_t words[sizeof mask / 8], set = 0;
  std::memcpy(words, &mask, sizeof mask);
#pragma GCC unroll 8
  for (uint64_t word : words) set |= word;
  return set != 0;
}

TREEATTN_INLINE Mask first_lanes(int64_t count) {
  Mask index{};
  for (int i = 0; i < kLanes; ++i) index[i] = i;
  return index < static_cast<Lane>(std::min<int64_t>(count, kLanes));
}

// From `count` <= kLanes rows of `length` numbers, to[i * step] takes element i of each row.
// `row(r)` gives the start of a row. The lanes past `count` are zero.
template <class Rows>
TREEATTN_INLINE void rows_to_lanes(Rows row, int64_t count, int64_t length, Vec* to, int64_t step) {
  for (int64_t next = 0; length >= kLanes && next < length; next += kLanes) {
    const int64_t i = std::min(next, length - kLanes);  // the last square may overlap
    Vec square[kLanes];
#pragma GCC unroll 16
    for (int r = 0; r < kLanes; ++r) square[r] = r < count ? load(row(r) + i) : Vec{};
    transpose(square);
#pragma GCC unroll 16
    for (int j = 0; j < kLanes; ++j) to[(i + j) * step] = square[j];
  }
  for (int64_t j = 0; length < kLanes && j < length; ++j) {
    to[j * step] = Vec{};
    for (int r = 0; r < std::min<int64_t>(count, kLanes); ++r) reals(to + j * step)[r] = row(r)[j];
  }
}

// The reverse of `rows_to_lanes`, where `from(i)` gives a vector. It overwrites the rows or adds to
// them.
template <bool Add, class Lanes, class Rows>
TREEATTN_INLINE void lanes_to_rows(Lanes from, int64_t length, Rows row, int64_t count) {
  for (int64_t next = 0; length >= kLanes && next < length; next += kLanes) {
    const int64_t i = std::min(next, length - kLanes);
    Vec square[kLanes];
#pragma GCC unroll 16
    for (int j = 0; j < kLanes; ++j) square[j] = Add && i + j < next ? Vec{} : from(i + j);
    transpose(square);
#pragma GCC unroll 16
    for (int r = 0; r < kLanes; ++r)
      if (r < count) Add ? add_to(row(r) + i, square[r]) : store(row(r) + i, square[r]);
  }
  for (int64_t j = 0; length < kLanes && j < length; ++j) {
    const Vec lanes = from(j);
    for (int r = 0; r < std::min<int64_t>(count, kLanes); ++r)
      row(r)[j] = lanes[r] + (Add ? row(r)[j] : 0);
  }
}

// Vectors at a fixed distance, for `lanes_to_rows`.
TREEATTN_INLINE auto spaced(const Vec* first, int64_t step) {
  return [=](int64_t i) { return first[i * step]; };
}

// Rows at a fixed distance, for the two functions above.
template <class T>
TREEATTN_INLINE auto strided(T* first, int64_t stride) {
  return [=](int64_t r) { return first + r * stride; };
}

// Four vectors that go through the same steps together, which hides each step's latency.
constexpr int kBand = 4;
struct Band {
  Vec at[kBand];

  // GCC would copy a plain struct through memory, in pieces smaller than a vector.
  Band() = default;
  TREEATTN_INLINE Band(Vec a, Vec b, Vec c, Vec d) : at{a, b, c, d} {}
  TREEATTN_INLINE Band(const Band& b) : Band(b.at[0], b.at[1], b.at[2], b.at[3]) {}
  TREEATTN_INLINE Band& operator=(const Band& b) {
    at[0] = b.at[0], at[1] = b.at[1], at[2] = b.at[2], at[3] = b.at[3];
    return *this;
  }
};

template <class Function>
TREEATTN_INLINE Band band_of(Function of) {
  return {of(0), of(1), of(2), of(3)};
}

TREEATTN_INLINE Band all(Vec v) { return {v, v, v, v}; }
TREEATTN_INLINE Band all(Real value) { return all(splat(value)); }
TREEATTN_INLINE Band* bands(Vec* v) { return reinterpret_cast<Band*>(v); }
TREEATTN_INLINE Vec sum_band(const Band& a) { return (a.at[0] + a.at[1]) + (a.at[2] + a.at[3]); }

#define TREEATTN_FOR_BANDS(name, expression)                         \
  TREEATTN_INLINE Band name(const Band& first, const Band& second) { \
    return band_of([&](int q) {                                      \
      const Vec a = first.at[q], b = second.at[q];                   \
      return expression;                                             \
    });                                                              \
  }
TREEATTN_FOR_BANDS(operator+, (a + b))
TREEATTN_FOR_BANDS(operator-, (a - b))
TREEATTN_FOR_BANDS(operator*, (a * b))
TREEATTN_FOR_BANDS(operator/, (a / b))
TREEATTN_FOR_BANDS(min, min(a, b))
TREEATTN_FOR_BANDS(max, max(a, b))

}  // namespace
}  // namespace treeattn::cpu
