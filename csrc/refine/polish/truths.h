// Whether each input holds in each row, and sums over rows for all inputs at once.
#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

#include "refine/polish/polish.h"
#include "simd/reals.h"

namespace treeattn::polish {
namespace {

using namespace cpu;

class Truths {
 public:
  explicit Truths(const Rows& rows)
      : rows_(rows),
        words_(ceil_div(rows.count, 64)),
        width_(round_up(rows.inputs, 64)),
        of_inputs_(width_ * words_),
        by_code_(rows.columns * kInputsPerLookup < rows.inputs),
        of_rows_(by_code_ ? 0 : words_ * width_) {
    if (by_code_ && rows.count > 0)
      codes_ = 1 + *std::max_element(rows.codes, rows.codes + rows.count * rows.columns);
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
        if (by_code_) continue;
        transpose_bits(square);
        for (int r = 0; r < 64; ++r) of_rows_[((word * 64 + r) * width_ + first) / 64] = square[r];
      }
    }
  }

  int64_t words() const { return words_; }  // of 64 rows
  const uint64_t* of_input(int64_t input) const { return of_inputs_.data() + input * words_; }

  // Sums are kept in bins: one for each input, or where columns are few, for each code of each.
  int64_t bins() const { return by_code_ ? round_up(rows_.columns * codes_, kLanes) : width_; }

  void add(const int32_t* rows, const float* amounts, int64_t count, float* bins) const {
    by_code_ ? add_by_code(rows, amounts, count, bins) : add_by_input(rows, amounts, count, bins);
  }

  // For each input, the sum of the amounts of the rows in which it holds. It uses up the bins.
  void to_inputs(float* bins, float* sums) const {
    if (!by_code_) return void(std::copy_n(bins, rows_.inputs, sums));
    for (float* column = bins; column != bins + rows_.columns * codes_; column += codes_)
      std::partial_sum(column, column + codes_, column);
    for (int64_t i = 0; i < rows_.inputs; ++i) {
      const int32_t* range = rows_.ranges + 3 * i;
      const auto up_to = [&](int64_t code) {
        return code < 0 ? 0 : bins[range[0] * codes_ + std::min(code, codes_ - 1)];
      };
      sums[i] = range[1] > range[2] ? 0 : up_to(range[2]) - up_to(range[1] - int64_t{1});
    }
  }

 private:
  static_assert(kLanes <= 8);
  static constexpr int kPerByte = 8 / kLanes;
  static constexpr int kInputsPerLookup = 12;  // that take as long to add as one column's code

  void add_by_code(const int32_t* rows, const float* amounts, int64_t count,
                   float* __restrict bins) const {
    for (int64_t i = 0; i < count; ++i) {
      const uint8_t* codes = rows_.codes + rows[i] * rows_.columns;
#pragma GCC unroll 4
      for (int64_t c = 0; c < rows_.columns; ++c) bins[c * codes_ + codes[c]] += amounts[i];
    }
  }

  void add_by_input(const int32_t* rows, const float* amounts, int64_t count, float* sums) const {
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

  const Rows& rows_;
  const int64_t words_, width_;  // the inputs, with padding
  std::vector<uint64_t> of_inputs_;
  const bool by_code_;
  std::vector<uint64_t> of_rows_;
  int64_t codes_ = 1;          // past the highest
  Vec spread_[256][kPerByte];  // a byte's bits as numbers
};

}  // namespace
}  // namespace treeattn::polish
