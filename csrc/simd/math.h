// exp, log and the sigmoid on vectors. Each passes NaN on, and is within 3 ulp over its range.
#pragma once

#include "kernels/node.h"
#include "simd/reals.h"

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
TREEATTN_INLINE Band exp_series(const Band& r) {
  if constexpr (Term == Last) {
    return all(kInverseFactorial<Term>);
  } else {
    return all(kInverseFactorial<Term>) + r * exp_series<Term + 1, Last>(r);
  }
}

// For x up to 88 (709 in float64). A result below the smallest normal number may be zero.
TREEATTN_INLINE Band exp(const Band& exponent) {
  constexpr Real kLn2Head = 0.693359375,
                 kLn2Tail = kSingle ? kLn2 - 0.693359375 : -2.121944400546905827679e-4;
  const Band x = max(all(-kExponentBias * kLn2), exponent), rounder = all(kRounder + kExponentBias);
  const Band shifted = x * all(1 / kLn2) + rounder, n = shifted - rounder;
  const Band r = x - n * all(kLn2Head) - n * all(kLn2Tail);
  const Band power = band_of([&](int q) { return Vec(Mask(shifted.at[q]) << kFractionBits); });
  return exp_series<0, kSingle ? 6 : 13>(r) * power;
}

// Alone, a vector takes the same steps: the compiler drops the other three.
TREEATTN_INLINE Vec exp(Vec x) { return exp(all(x)).at[0]; }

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

TREEATTN_INLINE Band log(const Band& x) {
  return {log(x.at[0]), log(x.at[1]), log(x.at[2]), log(x.at[3])};
}

TREEATTN_INLINE Belief<Band> sigmoid(const Band& logit) {
  const auto by_sign = [&](const Band& negative, const Band& other) TREEATTN_LAMBDA {
    return band_of([&](int q) { return logit.at[q] < 0 ? negative.at[q] : other.at[q]; });
  };
  const Band odds = exp(min(all(0) - logit, logit)), likely = all(1) / (all(1) + odds);
  const Band other = odds * likely;
  return {by_sign(likely, other), by_sign(other, likely)};
}

TREEATTN_INLINE Belief<Vec> sigmoid(Vec logit) {
  const Belief<Band> belief = sigmoid(all(logit));
  return {belief.no.at[0], belief.yes.at[0]};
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
