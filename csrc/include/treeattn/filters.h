// Fixed filters along a signal. Their weights follow from a scale and a kind, and are not stored.
#ifndef TREEATTN_FILTERS_H_
#define TREEATTN_FILTERS_H_

#include "treeattn/linear.h"

namespace treeattn {

// Weighs `half` samples on either side of the window's middle.
struct Filter {
  static constexpr int32_t kMaxScale = 8, kSum = 0, kRise = 1, kFirstBand = 2;

  int32_t scale, kind;

  TREEATTN_PORTABLE constexpr int32_t half() const { return 1 << scale; }

  // Of sample t after the middle. Sample t before it has the same in a sum, and else its negative.
  // A band is a tapered wave, both made of parabolas so that every machine gets the same numbers.
  TREEATTN_PORTABLE constexpr int32_t weight(int32_t t) const {
    if (kind < kFirstBand) return 1;
    const int32_t u = 2 * t + 1, arch = 4 << scale, phase = (2 * (kind - kFirstBand) + 1) * u;
    const int32_t r = phase & (arch - 1);
    const int32_t wave = r * (arch - r) * 64 >> 2 * scale, taper = 256 - (u * u * 64 >> 2 * scale);
    const int32_t size = (wave * taper + 512) >> 10;
    return phase & arch ? -size : size;
  }

  // `Lanes` is an integer, or a vector of them.
  template <class Lanes>
  TREEATTN_PORTABLE constexpr Lanes value(Lanes sum) const {
    return kind < kFirstBand ? sum : (sum < 0 ? -sum : sum) >> (scale + 2);
  }

  constexpr uint32_t bound() const { return kind < kFirstBand ? 1u << (16 + scale) : 1u << 20; }
};

TREEATTN_PORTABLE constexpr int32_t as_sample(int32_t steps) {
  return steps < -32768 ? -32768 : steps > 32767 ? 32767 : steps;
}

// Every filter on every channel.
struct PackedFilters {
  uint32_t count = 0;
  Packed exponent, offset;  // of each channel
  Packed scale, kind;

  constexpr void parse(BitReader& in, uint32_t channels) {
    exponent = in.array(channels);
    offset = in.array(channels);
    scale = in.array(count);
    kind = in.array(count);
  }

  TREEATTN_PORTABLE constexpr Filter at(const uint8_t* data, uint32_t f) const {
    return {scale.signed_at(data, f), kind.signed_at(data, f)};
  }

  // `place(tap)[channel]` gives the bits of a float.
  template <class Places>
  TREEATTN_PORTABLE void apply(const uint8_t* data, const Places& place, uint32_t taps,
                               uint32_t channels, int32_t* out) const {
    for (uint32_t c = 0; c < channels; ++c) {
      const int32_t up = exponent.signed_at(data, c), less = offset.signed_at(data, c);
      const auto sample = [&](uint32_t tap) {
        const uint32_t bits = place(tap)[c];
        return is_nan(bits) ? 0 : as_sample(steps(bits, up) - less);
      };
      for (uint32_t f = 0; f < count; ++f) {
        const Filter filter = at(data, f);
        int32_t sum = 0;
        for (int32_t t = 0; t < filter.half(); ++t) {
          const uint32_t far = static_cast<uint32_t>(t);
          const int32_t later = sample(taps / 2 + far), earlier = sample(taps / 2 - 1 - far);
          sum +=
              filter.weight(t) * (filter.kind == Filter::kSum ? later + earlier : later - earlier);
        }
        *out++ = filter.value(sum);
      }
    }
  }

  bool is_sound(const uint8_t* data, uint32_t taps, uint32_t channels) const {
    if (!scale.within(data, count, 0, Filter::kMaxScale)) return false;
    for (uint32_t f = 0; f < count; ++f) {
      const Filter filter = at(data, f);
      if (filter.kind < 0 || filter.kind >= Filter::kFirstBand + filter.half()) return false;
      if (static_cast<uint32_t>(filter.half()) > taps / 2) return false;
    }
    return exponent.within(data, channels, -128, 127) &&
           offset.within(data, channels, -kMaxMantissa, kMaxMantissa);
  }

  // No output is larger in size.
  uint32_t bound(const uint8_t* data) const {
    uint32_t largest = 0;
    for (uint32_t f = 0; f < count; ++f) {
      largest = at(data, f).bound() > largest ? at(data, f).bound() : largest;
    }
    return largest;
  }
};

}  // namespace treeattn

#endif  // TREEATTN_FILTERS_H_
