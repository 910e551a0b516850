// Vectors of integers for the batch engine, and its only three intrinsic operations.
#pragma once

#include "simd/vector.h"

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace treeattn {
namespace {

constexpr size_t kWidth = TREEATTN_VECTOR_BYTES;
constexpr size_t kWords = kWidth / 4;

typedef uint8_t Bytes __attribute__((vector_size(kWidth)));
typedef uint16_t Halves __attribute__((vector_size(kWidth)));
typedef uint32_t Words __attribute__((vector_size(kWidth)));
typedef int32_t Ints __attribute__((vector_size(kWidth)));
typedef float Floats __attribute__((vector_size(kWidth)));
typedef int16_t Shorts __attribute__((vector_size(kWidth)));

template <typename Vector>
TREEATTN_INLINE Vector load(const void* from) {
  Vector result;
  __builtin_memcpy(&result, from, sizeof result);
  return result;
}

template <typename Vector>
TREEATTN_INLINE void store(void* to, Vector value) {
  __builtin_memcpy(to, &value, sizeof value);
}

template <typename Vector>
TREEATTN_INLINE Vector min(Vector a, Vector b) {
  return a < b ? a : b;
}

template <typename Vector>
TREEATTN_INLINE Vector clamp(Vector value, Vector low, Vector high) {
  return min(value > low ? value : low, high);
}

// Transposes the square matrices that the vectors' 16-byte lanes form.
template <typename Vector, size_t kCount>
TREEATTN_INLINE void transpose_lanes(Vector (&v)[kCount]) {
  TREEATTN_UNROLL
  for (size_t round = 1; round < kCount; round *= 2) {
    Vector next[kCount];
    TREEATTN_UNROLL
    for (size_t j = 0; j < kCount / 2; ++j) {
      next[2 * j] = narrow_zip<0>(v[j], v[j + kCount / 2]);
      next[2 * j + 1] = narrow_zip<1>(v[j], v[j + kCount / 2]);
    }
    TREEATTN_UNROLL
    for (size_t j = 0; j < kCount; ++j) v[j] = next[j];
  }
}

// Fetches a range of memory into the cache, a little at a time.
struct Lookahead {
  const char *next, *end;

  TREEATTN_INLINE void fetch(ptrdiff_t bytes) {
    if (end - next < bytes) return;
    TREEATTN_UNROLL
    for (ptrdiff_t at = 0; at < bytes; at += 64) __builtin_prefetch(next + at, 0, 2);
    next += bytes;
  }
};

// load_lanes fills 16-byte lane i from address(i).
// lookup gives table[index] for each byte, which is below 16.
// multiply_pairs adds the two products of unsigned and signed bytes in each half, if that fits.
#if TREEATTN_VECTOR_BYTES == 64

template <typename Address>
TREEATTN_INLINE Words load_lanes(Address address) {
  __m512i lanes = _mm512_castsi128_si512(load<__m128i>(address(0)));
  lanes = _mm512_inserti32x4(lanes, load<__m128i>(address(1)), 1);
  lanes = _mm512_inserti32x4(lanes, load<__m128i>(address(2)), 2);
  return Words(_mm512_inserti32x4(lanes, load<__m128i>(address(3)), 3));
}

TREEATTN_INLINE Bytes lookup(const uint8_t* table, Bytes index) {
  const __m512i lanes = _mm512_maskz_broadcast_i32x4(0xffff, load<__m128i>(table));
  return Bytes(_mm512_shuffle_epi8(lanes, __m512i(index)));
}

TREEATTN_INLINE Halves multiply_pairs(Halves a, Halves b) {
  return Halves(_mm512_maddubs_epi16(__m512i(a), __m512i(b)));
}

#elif TREEATTN_VECTOR_BYTES == 32

template <typename Address>
TREEATTN_INLINE Words load_lanes(Address address) {
  return Words(_mm256_set_m128i(load<__m128i>(address(1)), load<__m128i>(address(0))));
}

TREEATTN_INLINE Bytes lookup(const uint8_t* table, Bytes index) {
  const __m256i lanes = _mm256_broadcastsi128_si256(load<__m128i>(table));
  return Bytes(_mm256_shuffle_epi8(lanes, __m256i(index)));
}

TREEATTN_INLINE Halves multiply_pairs(Halves a, Halves b) {
  return Halves(_mm256_maddubs_epi16(__m256i(a), __m256i(b)));
}

#else

template <typename Address>
TREEATTN_INLINE Words load_lanes(Address address) {
  return load<Words>(address(0));
}

TREEATTN_INLINE Bytes lookup(const uint8_t* table, Bytes index) {
#if defined(__aarch64__)
  return Bytes(vqtbl1q_u8(vld1q_u8(table), uint8x16_t(index)));
#else
  Halves pairs = Halves(index);  // SSE2 has no byte shuffle, but can insert 16 bits
  for (size_t i = 0; i < kWidth / 2; ++i)
    pairs[i] = table[pairs[i] & 15] | table[pairs[i] >> 8] << 8;
  return Bytes(pairs);
#endif
}

TREEATTN_INLINE Halves multiply_pairs(Halves a, Halves b) {
  return (a & 0xff) * Halves(Shorts(b << 8) >> 8) + (a >> 8) * Halves(Shorts(b) >> 8);
}

#endif

// Four columns of kWords rows, with the rows in the lanes.
TREEATTN_INLINE void load_columns(const float* const* rows, size_t first, Words (&columns)[4]) {
  TREEATTN_UNROLL
  for (size_t i = 0; i < 4; ++i) {
    columns[i] = load_lanes([&](size_t lane) { return rows[4 * lane + i] + first; });
  }
  transpose_lanes(columns);
}

}  // namespace
}  // namespace treeattn
