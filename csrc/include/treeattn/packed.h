// The bit-packed arrays that a model's bytes are made of, read in place.
//
// Positions count bits from the start of the buffer, least significant bit first. A model ends
// with a four-byte checksum, so a read of up to five bytes from inside its contents is in bounds.
#ifndef TREEATTN_PACKED_H_
#define TREEATTN_PACKED_H_

#include <stddef.h>
#include <stdint.h>

#if defined(__CUDACC__)
#define TREEATTN_PORTABLE __host__ __device__ inline
#else
#define TREEATTN_PORTABLE inline
#endif

namespace treeattn {

TREEATTN_PORTABLE constexpr uint32_t load32(const uint8_t* at) {
  return uint32_t{at[0]} | uint32_t{at[1]} << 8 | uint32_t{at[2]} << 16 | uint32_t{at[3]} << 24;
}

// `width` is at most 32.
TREEATTN_PORTABLE constexpr uint32_t load_bits(const uint8_t* data, uint32_t position,
                                               uint32_t width) {
  if (width == 0) return 0;
  const uint8_t* at = data + position / 8;
  uint32_t bits = load32(at) >> position % 8;
  if (width > 25) bits |= uint32_t{at[4]} << 24 << (8 - position % 8);
  return bits & 0xffffffffu >> (32 - width);
}

TREEATTN_PORTABLE constexpr uint32_t count_ones(uint32_t bits) {
  bits -= bits >> 1 & 0x55555555u;
  bits = (bits & 0x33333333u) + (bits >> 2 & 0x33333333u);
  return ((bits + (bits >> 4)) & 0x0f0f0f0fu) * 0x01010101u >> 24;
}

// The CRC-32 of zlib and PNG, without a table.
inline uint32_t crc32(const uint8_t* data, size_t size) {
  uint32_t crc = 0xffffffffu;
  for (size_t i = 0; i < size; ++i) {
    crc ^= data[i];
    for (int bit = 0; bit < 8; ++bit) crc = crc >> 1 ^ (0xedb88320u & (0u - (crc & 1)));
  }
  return ~crc;
}

// Element i is base + slope * i + its `width` stored bits, modulo 2^32.
struct Packed {
  uint32_t position = 0, base = 0;
  uint8_t width = 0, slope = 0;

  TREEATTN_PORTABLE constexpr uint32_t at(const uint8_t* data, uint32_t i) const {
    return base + slope * i + load_bits(data, position + i * width, width);
  }

  TREEATTN_PORTABLE constexpr int32_t signed_at(const uint8_t* data, uint32_t i) const {
    return static_cast<int32_t>(at(data, i));
  }

  uint32_t size_at(const uint8_t* data, uint32_t i) const {
    const uint32_t value = at(data, i);
    return value >> 31 ? 0u - value : value;
  }

  // Reads elements in order, with what they share in registers.
  class Cursor {
   public:
    TREEATTN_PORTABLE Cursor(const Packed& array, const uint8_t* data, uint32_t first)
        : data_(data),
          position_(array.position + first * array.width),
          base_(array.base + array.slope * first),
          width_(array.width),
          slope_(array.slope) {}
    TREEATTN_PORTABLE uint32_t operator*() const {
      return base_ + load_bits(data_, position_, width_);
    }
    TREEATTN_PORTABLE void operator++() { position_ += width_, base_ += slope_; }

   private:
    const uint8_t* data_;
    uint32_t position_, base_, width_, slope_;
  };

  // Adds `factor` times a row of the array, read as a matrix of `length` columns, to `sums`.
  TREEATTN_PORTABLE void add_row(const uint8_t* data, uint32_t row, uint32_t length, int32_t factor,
                                 int32_t* sums) const {
    Cursor element(*this, data, row * length);
    for (uint32_t i = 0; i < length; ++i, ++element) {
      sums[i] += factor * static_cast<int32_t>(*element);
    }
  }

  bool within(const uint8_t* data, uint32_t count, int32_t low, int32_t high) const {
    for (uint32_t i = 0; i < count; ++i) {
      const int32_t value = signed_at(data, i);
      if (value < low || value > high) return false;
    }
    return true;
  }

  uint32_t largest_size(const uint8_t* data, uint32_t count) const {
    uint32_t largest = 0;
    for (uint32_t i = 0; i < count; ++i) {
      const uint32_t size = size_at(data, i);
      largest = size > largest ? size : largest;
    }
    return largest;
  }
};

// Reads a model's fields in order. A field that is cut off or too large reads as 0 and sets a flag.
struct BitReader {
  static constexpr uint32_t kMaxBytes = 1 << 28;

  const uint8_t* data;
  uint32_t position = 32, end;
  bool truncated = false, malformed = false;

  constexpr BitReader(const uint8_t* bytes, size_t size)
      : data(bytes), end(8 * (static_cast<uint32_t>(size < kMaxBytes ? size : kMaxBytes) - 4)) {}

  constexpr bool skip(uint32_t count, uint32_t width) {
    truncated |= width != 0 && count > (end - position) / width;
    if (!truncated) position += count * width;
    return !truncated;
  }

  constexpr uint32_t bits(uint32_t width) {
    return skip(1, width) ? load_bits(data, position - width, width) : 0;
  }

  // 0 is a clear bit. Any other number is a set bit, 5 bits of exponent and the bits below its top.
  constexpr uint32_t number(uint32_t limit = 0xffffffffu) {
    if (bits(1) == 0) return 0;
    const uint32_t exponent = bits(5), value = uint32_t{1} << exponent | bits(exponent);
    malformed |= value > limit;
    return value > limit ? 0 : value;
  }

  constexpr uint32_t product(uint32_t a, uint32_t b, uint32_t limit) {
    const bool fits = b == 0 || a <= limit / b;
    malformed |= !fits;
    return fits ? a * b : 0;
  }

  constexpr Packed array(uint32_t count) {
    Packed result;
    if (count == 0) return result;
    const uint32_t zigzag = number();
    result.base = zigzag >> 1 ^ (0u - (zigzag & 1));
    result.width = static_cast<uint8_t>(number(32));
    result.slope = static_cast<uint8_t>(bits(1));
    result.position = position;
    skip(count, result.width);
    return result;
  }

  // An array whose elements take at least a bit each, so that a small file cannot claim many.
  constexpr Packed dense_array(uint32_t count) {
    const Packed result = array(count);
    malformed |= count != 0 && result.width == 0;
    return result;
  }
};

// One flag for each place of a forest in level order, set where the place has children. The
// children of the r-th such place are at roots + fanout * r, so no pointer is stored. Nor are the
// leading set flags and the trailing clear ones, which leaves nothing for a complete forest.
struct Links {
  static constexpr uint32_t kBlock = 64;

  uint32_t leading = 0, stored = 0, total = 0, position = 0;
  Packed ranks;  // the stored flags that are set before each block

  constexpr void parse(BitReader& in, uint32_t places, uint32_t parents) {
    total = parents;
    leading = parents - in.number(parents);
    stored = in.number(places - leading);
    position = in.position;
    in.skip(stored, 1);
    ranks = in.array((stored + kBlock - 1) / kBlock);
  }

  TREEATTN_PORTABLE constexpr bool test(const uint8_t* data, uint32_t place) const {
    if (place < leading) return true;
    const uint32_t i = place - leading;
    return i < stored && (data[(position + i) / 8] >> (position + i) % 8 & 1);
  }

  // The number of set flags before a place.
  TREEATTN_PORTABLE constexpr uint32_t rank(const uint8_t* data, uint32_t place) const {
    if (place < leading) return place;
    const uint32_t i = place - leading;
    if (i >= stored) return total;
    uint32_t count = leading + ranks.at(data, i / kBlock);
    for (uint32_t from = i - i % kBlock; from < i; from += 32) {
      count += count_ones(load_bits(data, position + from, i - from < 32 ? i - from : 32));
    }
    return count;
  }

  // Whether the counts are right and every child comes after its parent.
  bool is_forest(const uint8_t* data, uint32_t roots, uint32_t fanout) const {
    uint32_t count = 0;
    for (uint32_t place = 0; place < leading + stored; ++place) {
      if (rank(data, place) != count || place >= roots + fanout * count) return false;
      count += test(data, place);
    }
    return count == total;
  }
};

}  // namespace treeattn

#endif  // TREEATTN_PACKED_H_
