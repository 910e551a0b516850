// A float64 with an exponent of its own, for the rows whose probabilities underflow. It has the
// range of the log domain, and unlike a logarithm it adds cheaply and carries a gradient's sign.
#pragma once

#include <cmath>

#include "kernels/node.h"

namespace treeattn {

// mantissa * 2^(512 * exponent), with 2^-256 <= |mantissa| <= 2^256, or zero.
struct Wide {
  double mantissa = 0, exponent = -HUGE_VAL;

  static constexpr double kUp = 0x1p512, kDown = 0x1p-512;
  static constexpr double kLogUp = 512 * 0.693147180559945309417;

  TREEATTN_INLINE static Wide of(double mantissa, double exponent = 0) {
    if (mantissa == 0) return {};
    if (fabs(mantissa) < 0x1p-256) return {mantissa * kUp, exponent - 1};
    if (fabs(mantissa) > 0x1p256) return {mantissa * kDown, exponent + 1};
    return {mantissa, exponent};
  }

  TREEATTN_INLINE static Wide from_log(double value) {
    if (value == -HUGE_VAL) return {};
    const double exponent = rint(value / kLogUp);
    // Past 2^52, a logarithm has no fraction left to give the mantissa.
    return {fabs(value) > 0x1p52 ? 1 : ::exp(value - exponent * kLogUp), exponent};
  }

  TREEATTN_INLINE double log() const { return ::log(mantissa) + exponent * kLogUp; }

  TREEATTN_INLINE explicit operator double() const {
    if (exponent == 0) return mantissa;
    return ldexp(mantissa, 512 * static_cast<int>(fmin(fmax(exponent, -4.0), 4.0)));
  }
};

TREEATTN_INLINE Wide operator-(const Wide& a) { return {-a.mantissa, a.exponent}; }

TREEATTN_INLINE Wide operator*(const Wide& a, const Wide& b) {
  return Wide::of(a.mantissa * b.mantissa, a.exponent + b.exponent);
}

// Division by zero gives zero: what is impossible has no gradient.
TREEATTN_INLINE Wide operator/(const Wide& a, const Wide& b) {
  return b.mantissa == 0 ? Wide{} : Wide::of(a.mantissa / b.mantissa, a.exponent - b.exponent);
}

TREEATTN_INLINE Wide operator+(const Wide& a, const Wide& b) {
  const Wide large = a.exponent < b.exponent ? b : a, small = a.exponent < b.exponent ? a : b;
  const double gap = large.exponent - small.exponent;
  const double scale = gap == 0 ? 1 : gap == 1 ? Wide::kDown : 0;
  return Wide::of(large.mantissa + small.mantissa * scale, large.exponent);
}

TREEATTN_INLINE Wide operator-(const Wide& a, const Wide& b) { return a + -b; }

TREEATTN_INLINE Belief<Wide> wide_belief(double logit) {
  const Wide odds = Wide::from_log(-fabs(logit)), likely = Wide::of(1) / (Wide::of(1) + odds);
  return logit < 0 ? Belief<Wide>{likely, odds * likely} : Belief<Wide>{odds * likely, likely};
}

}  // namespace treeattn
