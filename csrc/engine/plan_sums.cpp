// Turns pieces into byte tables, in the runs and sections that take the fewest instructions.
//
// A value is split into digits, and small digits make long runs. Dividing out a tree's scale
// leaves fewer digits, but only equal scales can share a run. All sums are modulo 2^32.
#include <algorithm>
#include <tuple>

#include "engine/plan.h"

namespace treeattn {
namespace {

struct Digit {
  uint32_t shift, factor, piece, largest;

  bool operator<(const Digit& other) const {
    return std::tie(shift, factor, piece) < std::tie(other.shift, other.factor, other.piece);
  }
};

struct Schedule {
  uint32_t digit_bits;
  std::vector<Digit> digits;
  std::vector<ByteSum> runs;
  std::vector<Section> sections;

  Schedule(const std::vector<Piece>& pieces, const std::vector<uint64_t>& ranges, uint32_t bits,
           bool divide)
      : digit_bits(bits) {
    for (uint32_t p = 0; p < pieces.size(); ++p) {
      const uint32_t factor = divide ? pieces[p].factor : 1;
      const uint64_t range = ranges[p] / factor;
      for (uint32_t shift = 0; shift < 32 && range >> shift != 0; shift += bits) {
        const uint64_t largest = std::min<uint64_t>(range >> shift, (1u << bits) - 1);
        digits.push_back({shift, factor, p, static_cast<uint32_t>(largest)});
      }
    }
    std::sort(digits.begin(), digits.end());
    group();
  }

  void group() {
    uint32_t run_sum = 0, section_sum = 0;
    for (const Digit& digit : digits) {
      const uint32_t factor = digit.factor * 0x10001;
      section_sum += digit.largest * digit.factor;
      run_sum += digit.largest;
      if (sections.empty() || sections.back().shift != digit.shift || section_sum > 0xffff) {
        sections.push_back({0, digit.shift});
        section_sum = digit.largest * digit.factor;
      }
      if (sections.back().n_runs == 0 || runs.back().factor != factor || run_sum > 0xff) {
        runs.push_back({0, factor});
        ++sections.back().n_runs;
        run_sum = digit.largest;
      }
      ++runs.back().n_lookups;
    }
  }

  size_t instructions() const { return 3 * digits.size() + 6 * runs.size() + 20 * sections.size(); }
};

// Moves each output's lowest value into the bias, and returns the highest value that remains.
uint64_t subtract_lowest(Piece& piece, int32_t* bias) {
  for (size_t v = 0; v < piece.values.size() / 16; ++v) {
    const auto values = piece.values.begin() + 16 * v;
    const int64_t lowest = *std::min_element(values, values + 16);
    std::for_each(values, values + 16, [&](int64_t& value) { value -= lowest; });
    bias[v] = static_cast<int32_t>(bias[v] + lowest);
  }
  return *std::max_element(piece.values.begin(), piece.values.end());
}

}  // namespace

void plan_sums(std::vector<Piece> pieces, uint32_t first_output, Plan& plan) {
  const auto outputs = static_cast<uint32_t>(pieces[0].values.size() / 16);
  std::vector<uint64_t> ranges;
  for (Piece& piece : pieces) ranges.push_back(subtract_lowest(piece, &plan.bias[first_output]));
  Schedule best(pieces, ranges, 8, true);
  for (const bool divide : {true, false}) {
    for (const uint32_t bits : {4, 5, 6, 8}) {
      Schedule other(pieces, ranges, bits, divide);
      if (other.instructions() < best.instructions()) best = std::move(other);
    }
  }
  for (size_t v = 0; v < outputs; ++v) {
    for (const Digit& digit : best.digits) {
      for (size_t index = 0; index < 16; ++index) {
        const int64_t value = pieces[digit.piece].values[16 * v + index] / digit.factor;
        plan.tables.push_back(value >> digit.shift & ((1 << best.digit_bits) - 1));
      }
    }
  }
  for (const Digit& digit : best.digits) plan.lookups.push_back(digit.piece * kBlockRows);
  plan.runs.insert(plan.runs.end(), best.runs.begin(), best.runs.end());
  plan.sections.insert(plan.sections.end(), best.sections.begin(), best.sections.end());
  const auto size = [](const auto& array) { return static_cast<uint32_t>(array.size()); };
  plan.n_indices = std::max(plan.n_indices, size(pieces));
  plan.add_phase({Phase::kNone, 0, 0, 0, size(best.sections), size(best.runs), size(best.digits),
                  first_output, outputs});
}

}  // namespace treeattn
