// Whether each input holds in each row, as bits: once along the rows, and once along the inputs.
#pragma once

#include <algorithm>
#include <vector>

#include "kernels/cpu/vec.h"
#include "polish/polish.h"

namespace treeattn::polish {
namespace {

using namespace cpu;

class Truths {
 public:
  explicit Truths(const Rows& rows)
      : words_(ceil_div(rows.count, 64)),
        width_(round_up(rows.inputs, 64)),
        of_inputs_(width_ * words_),
        of_rows_(words_ * width_) {
    for (int byte = 0; byte < 256; ++byte)
      for (int bit = 0; bit < 8; ++bit) reals(spread_[byte])[bit] = byte >> bit & 1;
    std::vector<uint8_t> columns(rows.columns * 64);
    for (int64_t word = 0; word < words_; ++word) {
      const uint8_t* codes = rows.codes + word * 64 * rows.columns;
      const int64_t count = std::min<int64_t>(64, rows.count - word * 64);
      for (int64_t c = 0; c < rows.columns; ++c)
        for (int64_t r = 0; r < count; ++r) columns[c * 64 + r] = codes[r * rows.columns + c];
      for (int64_t first = 0; first < width_; first += 64) {
        uint64_t square[64] = {};
        for (int64_t i = first; i < std::min(first + 64, rows.inputs); ++i) {
          const int32_t* range = rows.ranges + 3 * i;
          square[i - first] = within(&columns[range[0] * 64], range[1], range[2]);
          of_inputs_[i * words_ + word] = square[i - first];
        }
        transpose_bits(square);
        for (int r = 0; r < 64; ++r) of_rows_[((word * 64 + r) * width_ + first) / 64] = square[r];
      }
    }
  }

  int64_t words() const { return words_; }  // of 64 rows
  int64_t width() const { return width_; }  // the inputs, with padding
  const uint64_t* of_input(int64_t input) const { return of_inputs_.data() + input * words_; }

  // Adds each row's amount to the sums of the inputs that hold in it.
  void add(const int32_t* rows, const float* amounts, int64_t count, float* sums) const {
    const auto* bytes = reinterpret_cast<const uint8_t*>(of_rows_.data());
    const int64_t stride = width_ / 8;
    for (int64_t first = 0; first < stride; first += kLanes) {
      Vec parts[8] = {};
      for (int64_t i = 0; i < count; ++i) {
        const uint8_t* row = bytes + rows[i] * stride + first;
#pragma GCC unroll 8
        for (int q = 0; q < 8; ++q)
          parts[q] += amounts[i] * spread_[row[q / kPerByte]][q % kPerByte];
      }
#pragma GCC unroll 8
      for (int q = 0; q < 8; ++q) add_to(sums + 8 * first + q * kLanes, parts[q]);
    }
  }

 private:
  static_assert(kLanes <= 8);
  static constexpr int kPerByte = 8 / kLanes;

  // Of 64 codes.
  static uint64_t within(const uint8_t* codes, int low, int high) {
    low = std::max(low, 0), high = std::min(high, 255);
    if (low > high) return 0;
    uint8_t holds[64];
    for (int r = 0; r < 64; ++r) holds[r] = uint8_t(codes[r] - low) <= uint8_t(high - low);
    uint64_t eights[8], bits = 0;
    std::memcpy(eights, holds, 64);
    for (int q = 0; q < 8; ++q) bits |= (eights[q] * 0x0102040810204080 >> 56) << 8 * q;
    return bits;
  }

  static void transpose_bits(uint64_t (&square)[64]) {
    uint64_t low = 0xffffffff;
    for (int size = 32; size > 0; size /= 2, low ^= low << size) {
      for (int first = 0; first < 64; first += 2 * size) {
        for (int i = first; i < first + size; ++i) {
          const uint64_t differ = (square[i] >> size ^ square[i + size]) & low;
          square[i] ^= differ << size, square[i + size] ^= differ;
        }
      }
    }
  }

  const int64_t words_, width_;
  std::vector<uint64_t> of_inputs_, of_rows_;
  Vec spread_[256][kPerByte];  // a byte's bits as numbers
};

}  // namespace
}  // namespace treeattn::polish
