// Histograms of the gradient over a run's entries. The rows are sorted by entry once, for all
// slots, so that each bin is summed in registers: a load is half the price of adding to memory.
#pragma once

#include "kernels/cpu/runs.h"

namespace treeattn::cpu {
namespace {

// Four rows with the same entry. A bin that runs short is padded with the spare row, which is zero.
struct Chunk {
  uint16_t rows[4];  // byte offsets into a line
  uint32_t bin;      // byte offset into the histogram
  Real carry;        // 1 if the chunk before is of the same bin, else 0
};

// The bin of entry 0 comes last, since the true half has no use for it. Sparse rows cost little.
struct SortedRows {
  Chunk* begin;
  const Chunk* end[2];  // for each half

  static int64_t most_chunks(const Run& run, int64_t rows) { return rows / 4 + run.entries; }

  template <class Entry>
  void sort(const Run& run, int64_t rows, int64_t spare_row, Entry entry) {
    int next[kMaxEntries];  // first each bin's count, then its next free place
    std::fill_n(next, run.entries, 0);
    for (int64_t r = 0; r < rows; ++r) ++next[entry(r)];
    const uint16_t spare = spare_row * sizeof(Vec);
    Chunk* const chunks = begin;
    std::fill_n(chunks, most_chunks(run, rows), Chunk{{spare, spare, spare, spare}, 0, 1});
    int used = 0;
    for (int e = run.entries - 1; e >= 0; --e) {
      end[1] = chunks + used;
      chunks[used].bin = e * sizeof(Pair), chunks[used].carry = 0;
      used += std::max((std::exchange(next[e], 4 * used) + 3) / 4, 1);
    }
    end[0] = chunks + used;
    for (int64_t r = 0; r < rows; ++r) {
      const unsigned e = entry(r), place = next[e]++;
      chunks[place / 4].rows[place % 4] = r * sizeof(Vec);
      chunks[place / 4].bin = e * sizeof(Pair);
    }
  }

  TREEATTN_INLINE void count(int half, PairOfLines grad, Pair* histogram) const {
    const auto row = [grad](uint16_t offset) {
      return Pair{at_offset(grad.a, offset), at_offset(grad.b, offset)};
    };
    Pair sum = histogram[0] = Pair{};
    const Chunk* last = end[half];
#pragma GCC unroll 2
    for (const Chunk* c = begin; c < last; ++c) {
      const FourOffsets rows(c->rows);
      const Pair four = (row(rows[0]) + row(rows[1])) + (row(rows[2]) + row(rows[3]));
      sum = {sum.a * c->carry + four.a, sum.b * c->carry + four.b};
      at_offset(histogram, c->bin) = sum;
    }
  }
};

}  // namespace
}  // namespace treeattn::cpu
