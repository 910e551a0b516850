// Vectors of TREEATTN_WIDTH bytes for the block kernel, and its only three intrinsic operations.
// Everything here has internal linkage, so that each instruction set keeps its own copy.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define TREEATTN_VECTOR_INLINE __attribute__((always_inline)) inline

namespace treeattn {
namespace {

constexpr size_t kWidth = TREEATTN_WIDTH;
constexpr size_t kWords = kWidth / 4;

typedef uint8_t Bytes __attribute__((vector_size(kWidth)));
typedef uint16_t Halves __attribute__((vector_size(kWidth)));
typedef uint32_t Words __attribute__((vector_size(kWidth)));
typedef int32_t Ints __attribute__((vector_size(kWidth)));
typedef float Floats __attribute__((vector_size(kWidth)));
typedef int16_t NarrowedInts __attribute__((vector_size(kWidth / 2)));

template <typename Vector>
TREEATTN_VECTOR_INLINE Vector load(const void* from) {
  Vector result;
  __builtin_memcpy(&result, from, sizeof result);
  return result;
}

template <typename Vector>
TREEATTN_VECTOR_INLINE void store(void* to, Vector value) {
  __builtin_memcpy(to, &value, sizeof value);
}

template <typename Vector>
TREEATTN_VECTOR_INLINE Vector min(Vector a, Vector b) {
  return a < b ? a : b;
}

TREEATTN_VECTOR_INLINE Ints clamp(Ints value, Ints low, Ints high) {
  return min(value > low ? value : low, high);
}

// Alternates the bytes of a and b, from the lower or upper half of each 16-byte lane.
template <size_t kHalf, size_t... I>
TREEATTN_VECTOR_INLINE Bytes zip(Bytes a, Bytes b, std::index_sequence<I...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (I % 2 * kWidth + I / 16 * 16 + 8 * kHalf + I % 16 / 2)...);
#else
  return __builtin_shuffle(a, b, Bytes{(I % 2 * kWidth + I / 16 * 16 + 8 * kHalf + I % 16 / 2)...});
#endif
}

template <size_t kHalf>
TREEATTN_VECTOR_INLINE Bytes zip(Bytes a, Bytes b) {
  return zip<kHalf>(a, b, std::make_index_sequence<kWidth>());
}

// load_lanes fills 16-byte lane i from address(i).
// lookup gives table[index] for each byte, which is below 16.
// multiply_pairs gives a[2i] * b[2i] + a[2i + 1] * b[2i + 1] of signed 16-bit numbers.
#if TREEATTN_WIDTH == 64

template <typename Address>
TREEATTN_VECTOR_INLINE Words load_lanes(Address address) {
  __m512i lanes = _mm512_castsi128_si512(load<__m128i>(address(0)));
  lanes = _mm512_inserti32x4(lanes, load<__m128i>(address(1)), 1);
  lanes = _mm512_inserti32x4(lanes, load<__m128i>(address(2)), 2);
  return Words(_mm512_inserti32x4(lanes, load<__m128i>(address(3)), 3));
}

TREEATTN_VECTOR_INLINE Bytes lookup(const uint8_t* table, Bytes index) {
  const __m512i lanes = _mm512_maskz_broadcast_i32x4(0xffff, load<__m128i>(table));
  return Bytes(_mm512_shuffle_epi8(lanes, __m512i(index)));
}

TREEATTN_VECTOR_INLINE Ints multiply_pairs(Ints a, Ints b) {
  return Ints(_mm512_madd_epi16(__m512i(a), __m512i(b)));
}

#elif TREEATTN_WIDTH == 32

template <typename Address>
TREEATTN_VECTOR_INLINE Words load_lanes(Address address) {
  return Words(_mm256_set_m128i(load<__m128i>(address(1)), load<__m128i>(address(0))));
}

TREEATTN_VECTOR_INLINE Bytes lookup(const uint8_t* table, Bytes index) {
  const __m256i lanes = _mm256_broadcastsi128_si256(load<__m128i>(table));
  return Bytes(_mm256_shuffle_epi8(lanes, __m256i(index)));
}

TREEATTN_VECTOR_INLINE Ints multiply_pairs(Ints a, Ints b) {
  return Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
}

#else

template <typename Address>
TREEATTN_VECTOR_INLINE Words load_lanes(Address address) {
  return load<Words>(address(0));
}

TREEATTN_VECTOR_INLINE Bytes lookup(const uint8_t* table, Bytes index) {
#if defined(__aarch64__)
  return Bytes(vqtbl1q_u8(vld1q_u8(table), uint8x16_t(index)));
#else
  Halves pairs = Halves(index);  // SSE2 has no byte shuffle, but can insert 16 bits
  for (size_t i = 0; i < kWidth / 2; ++i)
    pairs[i] = table[pairs[i] & 15] | table[pairs[i] >> 8] << 8;
  return Bytes(pairs);
#endif
}

TREEATTN_VECTOR_INLINE Ints multiply_pairs(Ints a, Ints b) {
#if defined(__x86_64__)
  return Ints(_mm_madd_epi16(__m128i(a), __m128i(b)));
#else
  return (Ints(Words(a) << 16) >> 16) * (Ints(Words(b) << 16) >> 16) + (a >> 16) * (b >> 16);
#endif
}

#endif

}  // namespace
}  // namespace treeattn
