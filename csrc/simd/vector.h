// What all vector code shares, on the vector extensions of GCC and Clang. The width follows the
// instruction set. Everything has internal linkage, so that each set keeps its own copy.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

#include "simd/inline.h"

#define TREEATTN_UNROLL _Pragma("GCC unroll 16")
#define TREEATTN_LAMBDA __attribute__((always_inline))

#ifndef TREEATTN_VECTOR_BYTES
#if defined(__AVX512F__) && !defined(TREEATTN_NARROW_VECTORS)
#define TREEATTN_VECTOR_BYTES 64
#elif defined(__AVX2__)
#define TREEATTN_VECTOR_BYTES 32
#else
#define TREEATTN_VECTOR_BYTES 16
#endif
#endif

namespace treeattn {
namespace {

// Element i of the result is element Pattern::at(i) of `a` followed by `b`.
template <class Pattern, class Vector, size_t... I>
TREEATTN_INLINE Vector shuffle(Vector a, Vector b, std::index_sequence<I...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pattern::at(I)...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){Pattern::at(I)...});
#endif
}

template <class Pattern, class Vector>
TREEATTN_INLINE Vector shuffle(Vector a, Vector b) {
  return shuffle<Pattern>(a, b, std::make_index_sequence<sizeof a / sizeof a[0]>());
}

// Alternates the elements of both vectors, from the lower or upper half of each 16 bytes. Every
// instruction set does that in one step.
template <int Half, int ElementBytes>
struct NarrowZip {
  static constexpr int at(int i) {
    constexpr int kAll = TREEATTN_VECTOR_BYTES / ElementBytes, kNarrow = 16 / ElementBytes;
    return i % 2 * kAll + i / kNarrow * kNarrow + (Half * kNarrow + i % kNarrow) / 2;
  }
};

template <int Half, class Vector>
TREEATTN_INLINE Vector narrow_zip(Vector a, Vector b) {
  return shuffle<NarrowZip<Half, sizeof a[0]>>(a, b);
}

}  // namespace
}  // namespace treeattn
