// The gradient of the positions behind codes: for each row and ladder, the sum over the slots of
// their gradient times the selections of the two thresholds next to the row's digit.
#pragma once

#include "kernels/cpu/inputs.h"
#include "kernels/cpu/runs.h"

namespace treeattn::cpu {
namespace {

// The lanes of a vector of sums are a few rows by a few ladders.
class Slopes final : public InputGradient {
 public:
  Slopes(const Problem<Real>& p, const Tiling& tiling, Range tiles,
         const std::vector<Factor>& factors, const Gradients<Real>& grads)
      : grads_(grads),
        rows_(tiling.rows_of(tiles)),
        padded_(round_up(rows_.end - rows_.begin, kLanes)) {
    for (const Factor& factor : factors) {
      if (factor.kind != Factor::ladder || factor.column >= grads.x_columns) continue;
      ladders_.push_back(factor);
      digits_ = std::max(digits_, factor.digits());
    }
    blocks_ = ceil_div(ladders_.size(), kLadders);
    places_.resize(blocks_ * kLadders * padded_);
    for (size_t i = 0; i < ladders_.size(); ++i)
      add_digits(p, ladders_[i], kVectors, rows_, places_.data() + i * padded_);
    tables_ = Plane(kLadders, digits_ * kVectors);
    tables_.fill(0);
    sums_ = Plane(blocks_, padded_ / kRows);
    sums_.fill(0);
  }

  void begin(const Group& group, const Plane& selection) override {
    slot_vectors_ = group.slot_vectors, selection_ = &selection;
  }

  void add(const Tile& tile, const Plane& grad_y) override {
    const int64_t pieces = ceil_div(slot_vectors_, kVectors);
    for (int64_t piece = 0; piece < pieces; ++piece) {
      const Range vectors = part_of(slot_vectors_, piece, pieces);
      for (int64_t block = 0; block < blocks_; ++block) {
        fill_tables(block, vectors);
        add_products(block, vectors, tile, grad_y);
      }
    }
  }

  void finish() override {
    for (size_t i = 0; i < ladders_.size(); ++i) {
      const Real* sums = reals(sums_[i / kLadders]) + i % kLadders;
      for (int64_t r = rows_.begin; r < rows_.end; ++r, sums += kLadders)
        grads_.x[r * grads_.x_columns + ladders_[i].column] += *sums / 2;
    }
  }

 private:
  static constexpr int kLadders = std::min(4, kLanes), kRows = kLanes / kLadders;
  static constexpr int kVectors = 8;  // of slots, whose tables share the first-level cache

  void fill_tables(int64_t block, Range vectors) const {
    const int64_t end = std::min<int64_t>((block + 1) * kLadders, ladders_.size());
    for (int64_t i = block * kLadders; i < end; ++i) {
      const int size = ladders_[i].size;
      for (int64_t v = vectors.begin; v < vectors.end; ++v) {
        const Vec* s = (*selection_)[v] + ladders_[i].first;
        Vec *to = tables_[i % kLadders] + (v - vectors.begin), below{};
        for (int digit = 0; digit < size; ++digit) {
          const Vec above = s[digit];
          to[digit * kVectors] = below + above;
          below = above;
        }
        to[size * kVectors] = below;
      }
    }
  }

  __attribute__((noinline)) void add_products(int64_t block, Range vectors, const Tile& tile,
                                              const Plane& grad_y) const {
    constexpr int kTogether = std::min(8, kLanes);  // pointers that fit in registers
    const int64_t first = tile.first_row - rows_.begin, count = vectors.end - vectors.begin;
    const uint16_t* places = places_.data() + block * kLadders * padded_ + first;
    Vec* to = sums_[block] + first / kRows;
    for (int64_t r = 0; r < tile.rows; r += kRows) {
      Vec sums[kLanes] = {};
#pragma GCC unroll 2
      for (int lane = 0; lane < kLanes; lane += kTogether) {
        const int64_t row = r + lane / kLadders;
        const Vec *slopes[kTogether], *grad = grad_y[vectors.begin] + row;
#pragma GCC unroll 8
        for (int j = 0; j < kTogether; ++j)
          slopes[j] = tables_[j % kLadders] + places[j % kLadders * padded_ + row + j / kLadders];
        for (int64_t v = 0; v < count; ++v, grad += grad_y.stride())
#pragma GCC unroll 8
          for (int j = 0; j < kTogether; ++j) sums[lane + j] += grad[j / kLadders] * slopes[j][v];
      }
      *to++ += sum_each(sums);
    }
  }

  const Gradients<Real>& grads_;
  const Range rows_;
  const int64_t padded_;
  std::vector<Factor> ladders_;
  int digits_ = 1;
  int64_t blocks_, slot_vectors_ = 0;
  std::vector<uint16_t> places_;  // [ladder][row]: where its digit starts in a line of `tables_`
  Plane tables_;                  // [ladder of the block][digit and slot vector]
  Plane sums_;                    // [block][rows]
  const Plane* selection_ = nullptr;
};

}  // namespace
}  // namespace treeattn::cpu
