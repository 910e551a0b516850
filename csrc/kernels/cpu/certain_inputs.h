// Selection from bits or codes: one table lookup for each run, in place of a matrix product.
// Tables are built as they are needed, a block at a time, and stay in the first-level cache.
#pragma once

#include "kernels/cpu/inputs.h"
#include "kernels/cpu/runs.h"

namespace treeattn::cpu {
namespace {

class CertainInputs final : public Inputs {
 public:
  CertainInputs(const Problem<Real>& p, const Plan& plan, const Threads& threads)
      : p_(p),
        plan_(plan),
        runs_(p.input == Input::bits ? runs_of_bits(p.inputs, plan.tile_rows)
                                     : runs_of_ranges(p.ranges, p.inputs)),
        stride_(plan.tile_rows + 32),
        places_(new uint16_t[plan.tiles * runs_.size() * stride_]) {
    make_blocks();
    for_each_tile(plan, threads, [&](const Tile& tile) {
      for (size_t i = 0; i < runs_.size(); ++i) {
        uint16_t* to = places(tile, i);
        p.input == Input::bits ? place_bits(runs_[i], tile, to) : place_codes(runs_[i], tile, to);
        std::fill(to + tile.rows, to + tile.padded_rows(), place(runs_[i], 0));
      }
    });
  }

  void select(int half, const Group& group, const Tile& tile, const Plane& selection,
              const Plane& y) const override {
    alignas(64) Pair tables[kRoom];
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
    alignas(64) Pair histograms[kRoom];
    for (int64_t v = 0; v < group.slot_vectors; v += 2) {
      for (const Range& block : blocks_) {
        const Run& last = runs_[block.end - 1];
        std::fill_n(histograms, last.offset + last.entries(), Pair{});
        count(histograms, block, tile, {grad_y[v], grad_y[v + 1]});
        for (int64_t i = block.begin; i < block.end; ++i)
          fold_histogram(runs_[i], half, histograms + runs_[i].offset,
                         {grad_selection[v], grad_selection[v + 1]});
      }
    }
  }

  void input_backward(const Group& group, const Tile& tile, const Plane& selection,
                      const Plane& grad_y, const Gradients<Real>& grads,
                      Scratch& scratch) const override {
    if (scratch.sums.empty()) scratch.sums = Plane(kMostEntries, plan_.group(0).slot_vectors);
    const Plane& slopes = scratch.sums;  // [entry][slot vector]
    for (size_t i = 0; i < runs_.size(); ++i) {
      const Run& run = runs_[i];
      if (run.kind != Run::ladder || run.column >= grads.x_columns) continue;
      for (int64_t v = 0; v < group.slot_vectors; ++v) {
        const Vec* s = selection[v] + run.first;
        for (int e = 0; e <= run.size; ++e)
          slopes[e][v] = (e > 0 ? s[e - 1] : Vec{}) + (e < run.size ? s[e] : Vec{});
      }
      Real* to = grads.x + tile.first_row * grads.x_columns + run.column;
      for (int64_t r = 0; r < tile.rows; r += kLanes) {
        const Vec sums =
            sum_slopes(run, places(tile, i) + r, slopes, grad_y, r, group.slot_vectors);
        for (int j = 0; j < std::min<int64_t>(kLanes, tile.rows - r); ++j)
          to[(r + j) * grads.x_columns] += sums[j] / 2;
      }
    }
  }

 private:
  static constexpr int kMostEntries = 257, kBlockEntries = 20480 / sizeof(Pair);
  static constexpr int kRoom = std::max(kMostEntries, kBlockEntries);
  static constexpr int kRows = 4;  // looked up together, to hide the latency of the sums

  // A place is the byte offset of an entry within its block's tables.
  static uint16_t place(const Run& run, int entry) { return (run.offset + entry) * sizeof(Pair); }
  static Pair& at(Pair* tables, uint16_t place) {
    return *reinterpret_cast<Pair*>(reinterpret_cast<char*>(tables) + place);
  }
  uint16_t* places(const Tile& tile, int64_t run) const {
    return places_.get() + (tile.index * runs_.size() + run) * stride_;
  }

  void make_blocks() {
    int64_t total = 0;
    for (const Run& run : runs_) total += run.entries();
    const int64_t even = ceil_div(total, ceil_div(total, kBlockEntries));
    int used = 0;
    for (int64_t i = 0; i < static_cast<int64_t>(runs_.size()); ++i) {
      if (i == 0 || used >= even || used + runs_[i].entries() > kBlockEntries) {
        blocks_.push_back({i, i});
        used = 0;
      }
      runs_[i].offset = used;
      used += runs_[i].entries();
      ++blocks_.back().end;
    }
  }

  void place_bits(const Run& run, const Tile& tile, uint16_t* to) const {
    const uint8_t* x = static_cast<const uint8_t*>(p_.x) + tile.first_row * p_.inputs + run.first;
    const uint8_t* end = static_cast<const uint8_t*>(p_.x) + p_.rows * p_.inputs;
    for (int64_t r = 0; r < tile.rows; ++r, x += p_.inputs) {
      uint64_t bytes = 0;
      end - x >= 8 ? std::memcpy(&bytes, x, 8) : std::memcpy(&bytes, x, end - x);
      // The product gathers the low bit of each byte into the top byte.
      const int entry = (bytes & 0x0101010101010101) * 0x0102040810204080 >> 56;
      to[r] = place(run, entry & (run.entries() - 1));
    }
  }

  void place_codes(const Run& run, const Tile& tile, uint16_t* to) const {
    uint16_t of_code[256];
    std::fill_n(of_code, 256, place(run, 0));
    for (int j = 0; j < run.size; ++j) {
      const int32_t* range = p_.ranges + 3 * (run.first + j);
      const int end = run.kind == Run::ladder && j + 1 < run.size ? range[4] : range[2] + 1;
      std::fill(of_code + range[1], of_code + end, place(run, j + 1));
    }
    const uint8_t* x = static_cast<const uint8_t*>(p_.x) + tile.first_row * p_.columns + run.column;
    for (int64_t r = 0; r < tile.rows; ++r) to[r] = of_code[x[r * p_.columns]];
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
      for (const uint16_t* from = first + r; from < end; from += stride)
#pragma GCC unroll 4
        for (int j = 0; j < kRows; ++j) sums[j] += at(tables, from[j]);
#pragma GCC unroll 4
      for (int j = 0; j < kRows; ++j) y.set(r + j, sums[j]);
    }
  }

  __attribute__((noinline)) void count(Pair* histograms, Range block, const Tile& tile,
                                       PairOfLines grad_y) const {
    const int64_t rows = tile.rows, stride = stride_;
    const uint16_t *first = places(tile, block.begin), *end = places(tile, block.end);
    for (int64_t r = 0; r < rows; ++r) {
      const Pair grad = grad_y[r];
#pragma GCC unroll 4
      for (const uint16_t* from = first + r; from < end; from += stride)
        at(histograms, *from) += grad;
    }
  }

  // For kLanes rows: the sum over slots of the gradient times the slope at the row's entry.
  static Vec sum_slopes(const Run& run, const uint16_t* from, const Plane& slopes,
                        const Plane& grad_y, int64_t row, int64_t vectors) {
    const Vec* slope[kLanes];
    Vec sums[kLanes] = {};
#pragma GCC unroll 16
    for (int j = 0; j < kLanes; ++j) slope[j] = slopes[from[j] / sizeof(Pair) - run.offset];
    for (int64_t v = 0; v < vectors; ++v)
#pragma GCC unroll 16
      for (int j = 0; j < kLanes; ++j) sums[j] += grad_y[v][row + j] * slope[j][v];
    return sum_each(sums);
  }

  const Problem<Real>& p_;
  const Plan& plan_;
  std::vector<Run> runs_;
  std::vector<Range> blocks_;  // of runs
  const int64_t stride_;
  const std::unique_ptr<uint16_t[]> places_;  // [tile][run][row]
};

}  // namespace
}  // namespace treeattn::cpu
