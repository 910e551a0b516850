// Floats as whole numbers without floating-point arithmetic, and weighted sums of those.
#ifndef TREEATTN_LINEAR_H_
#define TREEATTN_LINEAR_H_

#include <string.h>

#include "treeattn/packed.h"

namespace treeattn {

inline constexpr uint32_t kMaxCount = 1 << 28;  // of trees, slots, conditions or leaf values
inline constexpr uint32_t kMaxColumns = 1 << 20;
inline constexpr uint32_t kMaxWidth = 1 << 16;  // of outputs, projections or projected columns
inline constexpr uint32_t kMaxChain = 1024;
inline constexpr int32_t kRampTop = 127;
inline constexpr int32_t kMaxMantissa = 1 << 24;  // a float32 holds whole numbers up to here
inline constexpr int32_t kFullGain = 256;

enum class Activation : uint32_t { none, relu, absolute };

TREEATTN_PORTABLE uint32_t float_bits(float value) {
  uint32_t bits = 0;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

// The float32 of a whole number of at most kMaxMantissa in size.
TREEATTN_PORTABLE constexpr uint32_t whole_bits(int32_t value) {
  uint32_t size = static_cast<uint32_t>(value < 0 ? -value : value), biased = 127 + 24;
  if (size == 0) return 0;
  for (uint32_t step = 16; step > 0; step /= 2) {
    if (size >> (25 - step) == 0) size <<= step, biased -= step;
  }
  return uint32_t{value < 0} << 31 | biased << 23 | (size >> 1 & 0x7fffff);
}

TREEATTN_PORTABLE constexpr bool is_nan(uint32_t bits) { return bits << 1 > 0xff000000u; }

// 2 * floor(x / 2^exponent), plus 1 if that dropped a fraction, for the float x with these bits.
// Exact up to 2^27 in size and saturated beyond; an infinity counts as 2^128. exponent >= -149.
TREEATTN_PORTABLE constexpr int32_t halves(uint32_t bits, int32_t exponent) {
  const int32_t biased = static_cast<int32_t>(bits >> 23 & 0xff);
  const int32_t mantissa = static_cast<int32_t>((bits & 0x7fffff) | (biased ? 0x800000 : 0));
  const int32_t drop = exponent + 150 - (biased ? biased : 1);
  int32_t size = 0;
  if (drop <= 0) {
    size = mantissa << (drop < -3 ? 4 : 1 - drop);
  } else {
    const int32_t shift = drop > 24 ? 24 : drop, whole = mantissa >> shift;
    size = 2 * whole + (whole << shift != mantissa);
  }
  return bits >> 31 ? -size : size;
}

TREEATTN_PORTABLE constexpr int32_t within(int32_t value, int32_t size) {
  return value < -size ? -size : value > size ? size : value;
}

// floor(x * 2^exponent). It is exact up to 2^26 in size, and an infinity is beyond that.
TREEATTN_PORTABLE constexpr int32_t steps(uint32_t bits, int32_t exponent) {
  return halves(bits, bits << 1 < 0xff000000u ? -exponent : 0) >> 1;
}

// The level of a float, as a Linear reads it.
TREEATTN_PORTABLE constexpr int32_t quantize(uint32_t bits, int32_t exponent, int32_t offset,
                                             int32_t fill, int32_t gain = kFullGain) {
  int32_t level = steps(bits, exponent) - offset;
  if (gain != kFullGain) level = within(level, 32767) * gain >> 8;
  return is_nan(bits) ? fill : within(level, 127);
}

// Sums over `taps` places of `n_inputs` columns each. With several groups, the inputs and the
// outputs are cut into that many equal parts, and an output weighs only its own part's inputs.
struct PackedLinear {
  uint32_t n_outputs = 0, n_inputs = 0, taps = 1, groups = 1;
  Activation activation = Activation::none;
  Packed column, exponent, offset, fill, loss;  // the gain is kFullGain less the loss
  Packed bias, shift, weights;

  constexpr uint32_t n_weights() const { return taps * n_inputs * (n_outputs / groups); }

  // The counts come first, from the caller.
  constexpr void parse(BitReader& in) {
    column = in.array(n_inputs);
    exponent = in.array(n_inputs);
    offset = in.array(n_inputs);
    fill = in.array(n_inputs);
    bias = in.array(n_outputs);
    shift = in.array(n_outputs);
    // A small file must not stand for a large matrix of zeros.
    const uint32_t terms = in.product(taps, n_inputs, kMaxWidth);
    const uint32_t all = in.product(terms, n_outputs, groups > 1 ? kMaxMantissa : kMaxCount);
    in.malformed |= n_inputs % groups != 0 || n_outputs % groups != 0;
    weights = in.dense_array(all / groups);
  }

  // `place(tap)[column]` gives the bits of a float.
  template <class Places>
  TREEATTN_PORTABLE void apply(const uint8_t* data, const Places& place, int32_t* sums) const {
    const uint32_t width = n_outputs / groups;
    for (uint32_t p = 0; p < n_outputs; ++p) sums[p] = bias.signed_at(data, p);
    for (uint32_t tap = 0; tap < taps; ++tap) {
      const auto values = place(tap);
      for (uint32_t i = 0; i < n_inputs; ++i) {
        const int32_t level = quantize(values[column.at(data, i)], exponent.signed_at(data, i),
                                       offset.signed_at(data, i), fill.signed_at(data, i),
                                       kFullGain - loss.signed_at(data, i));
        const uint32_t first = groups == 1 ? 0 : i / (n_inputs / groups) * width;
        if (level != 0) weights.add_row(data, tap * n_inputs + i, width, level, sums + first);
      }
    }
    for (uint32_t p = 0; p < n_outputs; ++p) {
      const int32_t sum = sums[p] >> shift.at(data, p);
      sums[p] = sum >= 0 || activation == Activation::none ? sum
                : activation == Activation::relu           ? 0
                                                           : -sum;
    }
  }

  bool is_sound(const uint8_t* data, uint32_t n_columns) const {
    return column.within(data, n_inputs, 0, static_cast<int32_t>(n_columns) - 1) &&
           exponent.within(data, n_inputs, -128, 127) &&
           offset.within(data, n_inputs, -kMaxMantissa, kMaxMantissa) &&
           fill.within(data, n_inputs, -128, 127) &&
           loss.within(data, n_inputs, 0, kFullGain - 1) &&
           bias.within(data, n_outputs, -(1 << 30), (1 << 30) - 1) &&
           shift.within(data, n_outputs, 0, 31) && weights.within(data, n_weights(), -128, 127);
  }

  // No output is larger in size.
  uint64_t bound(const uint8_t* data) const {
    const uint32_t width = n_outputs / groups, inputs = n_inputs / groups;
    uint64_t largest = 0;
    for (uint32_t p = 0; p < n_outputs; ++p) {
      uint64_t sum = bias.size_at(data, p);
      for (uint32_t term = 0; term < taps * inputs; ++term) {
        const uint32_t row = term / inputs * n_inputs + p / width * inputs + term % inputs;
        sum += 128 * weights.size_at(data, row * width + p % width);
      }
      sum = (sum >> shift.at(data, p)) + 1;
      largest = sum > largest ? sum : largest;
    }
    return largest;
  }
};

}  // namespace treeattn

#endif  // TREEATTN_LINEAR_H_
