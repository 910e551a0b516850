// exp, log and the sigmoid on vectors. Each passes NaN on, and is within 2 ulp over its range.
#pragma once

#include "kernels/cpu/vec.h"
#include "kernels/node.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace treeattn::cpu {
namespace {

constexpr bool kSingle = sizeof(Real) == 4;
constexpr int kFractionBits = std::numeric_limits<Real>::digits - 1;
constexpr int kExponentBias = std::numeric_limits<Real>::max_exponent - 1;
constexpr double kLn2 = 0.693147180559945309417;
// Adding this rounds to a whole number, which is left in the low bits.
constexpr Real kRounder = Real(3) * (Lane{1} << (kFractionBits - 1));

template <int N>
constexpr double kInverseFactorial = kInverseFactorial<N - 1> / N;
template <>
constexpr double kInverseFactorial<0> = 1;

template <int Term, int Last>
TREEATTN_INLINE Vec exp_series(Vec r) {
  if constexpr (Term == Last) {
    return splat(Real(kInverseFactorial<Term>));
  } else {
    return Real(kInverseFactorial<Term>) + r * exp_series<Term + 1, Last>(r);
  }
}

// For x up to 88 (709 in float64). A result below the smallest normal number is zero.
TREEATTN_INLINE Vec exp(Vec x) {
  constexpr Real kLn2Head = 0.693359375,
                 kLn2Tail = kSingle ? kLn2 - 0.693359375 : -2.121944400546905827679e-4;
  const Vec shifted = x * Real(1 / kLn2) + kRounder, n = shifted - kRounder;
  const Vec r = x - n * kLn2Head - n * kLn2Tail;
  const Vec power = Vec((Mask(shifted) + kExponentBias) << kFractionBits);
  return x < Real((1 - kExponentBias) * kLn2) ? Vec{} : exp_series<0, kSingle ? 7 : 13>(r) * power;
}

// For positive, normal x: e ln 2 + 2 atanh((m - 1) / (m + 1)), with m within a factor √2 of 1.
TREEATTN_INLINE Vec log(Vec x) {
  const Mask e = (Mask(x) - Mask(splat(Real(0.70710678118654752)))) >> kFractionBits;
  const Vec m = Vec(Mask(x) - (e << kFractionBits)), s = (m - 1) / (m + 1), square = s * s;
  Vec series{};
#pragma GCC unroll 12
  for (int n = kSingle ? 9 : 21; n > 0; n -= 2) series = series * square + Real(2.0 / n);
  const Vec exponent = Vec(Mask(splat(kRounder)) + e) - kRounder;
  return series * s + (exponent * Real(kLn2) + (x - x));
}

TREEATTN_INLINE Belief<Vec> sigmoid(Vec logit) {
  const Vec odds = exp(logit < 0 ? logit : -logit), likely = 1 / (1 + odds), other = odds * likely;
  return {logit < 0 ? likely : other, logit < 0 ? other : likely};
}

// Subnormal numbers are far below kSmallestTrusted, and on x86 they take a hundred times as long.
class FlushSubnormals {
#if defined(__x86_64__)
 public:
  FlushSubnormals() { _mm_setcsr(saved_ | 0x8040); }
  ~FlushSubnormals() { _mm_setcsr(saved_); }

 private:
  const unsigned saved_ = _mm_getcsr();
#endif
};

}  // namespace
}  // namespace treeattn::cpu
