// Writes the fields that BitReader, Packed and Links read.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "treeattn/packed.h"

namespace treeattn {

inline uint32_t bit_length(uint64_t value) { return value == 0 ? 0 : 64 - __builtin_clzll(value); }

class BitWriter {
 public:
  // A writer that only counts, to compare encodings.
  static BitWriter counter() { return BitWriter(true); }
  BitWriter() = default;

  uint64_t size() const { return size_; }
  const std::vector<uint8_t>& bytes() const { return bytes_; }

  void bits(uint32_t value, uint32_t width) {
    if (!counting_) {
      bytes_.resize((size_ + width + 7) / 8);
      uint64_t rest = (value & ((uint64_t{1} << width) - 1)) << size_ % 8;
      for (uint64_t at = size_ / 8; rest != 0; rest >>= 8) bytes_[at++] |= rest & 0xff;
    }
    size_ += width;
  }

  void number(uint64_t value) {
    bits(value != 0, 1);
    if (value == 0) return;
    bits(bit_length(value) - 1, 5);
    bits(static_cast<uint32_t>(value), bit_length(value) - 1);
  }

  void array(const std::vector<int32_t>& values) {
    if (values.empty()) return;
    const Packed flat = fit(values, 0), rising = fit(values, 1);
    write(values, rising.width < flat.width ? rising : flat);
  }

  void dense_array(const std::vector<int32_t>& values) {
    if (values.empty()) return;
    Packed layout = fit(values, 0);
    layout.width = std::max<uint8_t>(layout.width, 1);
    write(values, layout);
  }

  void links(const std::vector<bool>& flags) {
    const auto first = std::find(flags.begin(), flags.end(), false);
    const auto last = std::max(first, std::find(flags.rbegin(), flags.rend(), true).base());
    number(std::count(first, last, true));
    number(last - first);
    std::vector<int32_t> ranks;
    int32_t rank = 0;
    for (auto flag = first; flag != last; rank += *flag++) {
      if ((flag - first) % Links::kBlock == 0) ranks.push_back(rank);
      bits(*flag, 1);
    }
    array(ranks);
  }

 private:
  explicit BitWriter(bool counting) : counting_(counting) {}

  static Packed fit(const std::vector<int32_t>& values, uint8_t slope) {
    int64_t low = values[0], high = low, line = 0;
    for (const int32_t value : values) {
      low = std::min(low, value - line);
      high = std::max(high, value - line);
      line += slope;
    }
    return {0, static_cast<uint32_t>(low), static_cast<uint8_t>(bit_length(high - low)), slope};
  }

  void write(const std::vector<int32_t>& values, Packed layout) {
    number(layout.base << 1 ^ (0u - (layout.base >> 31)));
    number(layout.width);
    bits(layout.slope, 1);
    if (counting_) {
      size_ += values.size() * layout.width;
      return;
    }
    for (uint32_t i = 0; i < values.size(); ++i) {
      bits(static_cast<uint32_t>(values[i]) - layout.base - layout.slope * i, layout.width);
    }
  }

  bool counting_ = false;
  uint64_t size_ = 0;
  std::vector<uint8_t> bytes_;
};

}  // namespace treeattn
