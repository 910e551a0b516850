// Selection from bits or codes: one table lookup for each run, in place of a matrix product.
// Tables are built as they are needed, a block at a time, and stay in the first-level cache.
#pragma once

#include "kernels/cpu/histograms.h"
#include "kernels/cpu/inputs.h"
#include "kernels/cpu/slopes.h"

namespace treeattn::cpu {
namespace {

class CertainInputs final : public Inputs {
 public:
  CertainInputs(const Problem<Real>& p, const Tiling& tiling, bool backward, const Threads& threads)
      : p_(p),
        tiling_(tiling),
        factors_(factors_of(p)),
        runs_(runs_of(factors_, std::min(p.rows, tiling.tile_rows))),
        stride_(tiling.tile_rows + 32),
        places_(new uint16_t[tiling.tiles * runs_.size() * stride_]) {
    make_blocks();
    if (backward) make_room_to_sort();
    for_each_piece(tiling, runs_.size(), threads, [&](const Tile& tile, int64_t i) {
      const Run& run = runs_[i];
      uint16_t* to = places(tile, i);
      std::fill_n(to, round_up(tile.padded_rows(), kRows), run.offset * sizeof(Pair));
      p.input == Input::bits ? place_bits(run, tile, to) : place_codes(run, tile, to);
      if (!backward) return;
      sorted_[tile.index * runs_.size() + i].sort(
          run, tile.rows, tiling.tile_rows,
          [to, offset = run.offset](int64_t r) { return to[r] / sizeof(Pair) - offset; });
    });
  }

  void select(int half, const Group& group, const Tile& tile, const Plane& selection,
              const Plane& y) const override {
    alignas(64) Pair tables[std::max(kMaxEntries, kBlockEntries)];
    for (int64_t v = 0; v < group.slot_vectors; v += 2) {
      for (const Range& block : blocks_) {
        for (int64_t i = block.begin; i < block.end; ++i)
          fill_table(runs_[i], half, {selection[v], selection[v + 1]}, tables + runs_[i].offset);
        block.begin ? look_up<true>(tables, block, tile, {y[v], y[v + 1]})
                    : look_up<false>(tables, block, tile, {y[v], y[v + 1]});
      }
    }
  }

  void select_backward(int half, const Group& group, const Tile& tile, const Plane& grad_y,
                       const Plane& grad_selection) const override {
    alignas(64) Pair histogram[kMaxEntries];
    const SortedRows* sorted = &sorted_[tile.index * runs_.size()];
    for (int64_t v = 0; v < group.slot_vectors; v += 2) {
      const PairOfLines grad{grad_y[v], grad_y[v + 1]};
      grad.set(tiling_.tile_rows, Pair{});
      for (size_t i = 0; i < runs_.size(); ++i) {
        sorted[i].count(half, grad, histogram);
        fold_histogram(runs_[i], half, histogram, {grad_selection[v], grad_selection[v + 1]});
      }
    }
  }

  std::unique_ptr<InputGradient> gradient(Range tiles,
                                          const Gradients<Real>& grads) const override {
    return std::make_unique<Slopes>(p_, tiling_, tiles, factors_, grads);
  }

 private:
  static constexpr int kBlockEntries = 20480 / sizeof(Pair);
  static constexpr int kRows = 4;  // looked up together, to hide the latency of the sums

  // A place is the byte offset of a row's entry within its block's tables.
  uint16_t* places(const Tile& tile, int64_t run) const {
    return places_.get() + (tile.index * runs_.size() + run) * stride_;
  }

  void make_blocks() {
    int64_t total = 0;
    for (const Run& run : runs_) total += run.entries;
    const int64_t even = ceil_div(total, ceil_div(total, kBlockEntries));
    int used = 0;
    for (int64_t i = 0; i < static_cast<int64_t>(runs_.size()); ++i) {
      if (i == 0 || used >= even || used + runs_[i].entries > kBlockEntries) {
        blocks_.push_back({i, i});
        used = 0;
      }
      runs_[i].offset = used;
      used += runs_[i].entries;
      ++blocks_.back().end;
    }
  }

  void make_room_to_sort() {
    int64_t per_tile = 0;
    for (const Run& run : runs_) per_tile += SortedRows::most_chunks(run, tiling_.tile_rows);
    chunks_.reset(new Chunk[tiling_.tiles * per_tile]);
    Chunk* next = chunks_.get();
    for (int64_t tile = 0; tile < tiling_.tiles; ++tile) {
      for (const Run& run : runs_) {
        sorted_.push_back({next, {}});
        next += SortedRows::most_chunks(run, tiling_.tile_rows);
      }
    }
  }

  void place_bits(const Run& run, const Tile& tile, uint16_t* to) const {
    const int64_t inputs = p_.inputs, rows = tile.rows, mask = run.entries - 1;
    const uint8_t* all = static_cast<const uint8_t*>(p_.x);
    const uint8_t *x = all + tile.first_row * inputs + run.begin->first,
                  *end = all + p_.rows * inputs;
    for (int64_t r = 0; r < rows; ++r) {
      const uint8_t* from = x + r * inputs;
      uint64_t bytes = 0;
      end - from >= 8 ? std::memcpy(&bytes, from, 8) : std::memcpy(&bytes, from, end - from);
      // The product gathers the low bit of each byte into the top byte.
      const int entry = (bytes & 0x0101010101010101) * 0x0102040810204080 >> 56;
      to[r] += (entry & mask) * sizeof(Pair);
    }
  }

  void place_codes(const Run& run, const Tile& tile, uint16_t* to) const {
    int weight = sizeof(Pair);
    for (const Factor* factor = run.begin; factor < run.end; weight *= factor++->digits())
      add_digits(p_, *factor, weight, {tile.first_row, tile.first_row + tile.rows}, to);
  }

  template <bool Add>
  __attribute__((noinline)) void look_up(Pair* tables, Range block, const Tile& tile,
                                         PairOfLines y) const {
    const int64_t rows = tile.padded_rows(), stride = stride_;
    const uint16_t *first = places(tile, block.begin), *end = places(tile, block.end);
    for (int64_t r = 0; r < rows; r += kRows) {
      Pair sums[kRows];
#pragma GCC unroll 4
      for (int j = 0; j < kRows; ++j) sums[j] = Add ? y[r + j] : Pair{};
      for (const uint16_t* from = first + r; from < end; from += stride) {
        const FourOffsets offsets(from);
#pragma GCC unroll 4
        for (int j = 0; j < kRows; ++j) sums[j] += at_offset(tables, offsets[j]);
      }
#pragma GCC unroll 4
      for (int j = 0; j < kRows; ++j) y.set(r + j, sums[j]);
    }
  }

  const Problem<Real>& p_;
  const Tiling& tiling_;
  const std::vector<Factor> factors_;
  std::vector<Run> runs_;
  std::vector<Range> blocks_;  // of runs
  const int64_t stride_;
  const std::unique_ptr<uint16_t[]> places_;  // [tile][run][row]
  std::vector<SortedRows> sorted_;            // [tile][run]
  std::unique_ptr<Chunk[]> chunks_;
};

}  // namespace
}  // namespace treeattn::cpu
