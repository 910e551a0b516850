// Selection from beliefs: a matrix product.
#pragma once

#include <mutex>

#include "kernels/cpu/gemm.h"
#include "kernels/cpu/inputs.h"
#include "simd/math.h"

namespace treeattn::cpu {
namespace {

// The products take this many inputs and rows at a time, which stay in the second-level cache.
constexpr int64_t kInputs = 288, kBlockRows = 96;

// A row's probabilities for the band of inputs that starts at vector `v`. The lanes past the row's
// inputs mean nothing.
TREEATTN_INLINE Belief<Band> beliefs_at(const Problem<Real>& p, int64_t row, int64_t v) {
  const int64_t first = 2 * (row * p.inputs + v * kLanes), left = 2 * p.rows * p.inputs - first;
  const Real* x = static_cast<const Real*>(p.x) + first;
  return sigmoid(band_of([=](int q) TREEATTN_LAMBDA {
    const int i = 2 * kLanes * q;
    const Vec a = load(x + i, left - i), b = load(x + i + kLanes, left - i - kLanes);
    return shuffle<Unzip<1>>(a, b) - shuffle<Unzip<0>>(a, b);
  }));
}

// From the gradient of the truth of a row's inputs, adds to that of their two logits.
TREEATTN_INLINE void add_belief_gradients(const Problem<Real>& p, int64_t row, const Vec* of_truth,
                                          Real* to) {
  const int64_t length = 2 * p.inputs, vectors = ceil_div(p.inputs, kLanes);
  for (int64_t v = 0; v < vectors; v += kBand) {
    const Belief<Band> x = beliefs_at(p, row, v);
#pragma GCC unroll 4
    for (int q = 0; q < kBand; ++q) {
      if (v + q >= vectors) break;
      const int64_t i = 2 * kLanes * (v + q);
      const Vec logit = of_truth[v + q] * x.no.at[q] * x.yes.at[q];
      add_to(to + i, shuffle<Zip<0>>(-logit, logit), length - i);
      add_to(to + i + kLanes, shuffle<Zip<1>>(-logit, logit), length - i - kLanes);
    }
  }
}

class BeliefGradient final : public InputGradient {
 public:
  BeliefGradient(const Problem<Real>& p, const Tiling& tiling, Range tiles, Real* grad_x)
      : p_(p),
        grad_x_(grad_x),
        vectors_(ceil_div(p.inputs, kLanes)),
        rows_(tiling.rows_of(tiles)),
        selection_(vectors_, tiling.largest.slot_vectors * kLanes),
        block_(kBlockRows, kSlots),
        sums_(rows_.end - rows_.begin, vectors_) {
    sums_.fill(0);
  }

  void begin(const Group& group, const Plane& selection) override {
    slot_vectors_ = group.slot_vectors;
    for (int64_t v = 0; v < slot_vectors_; ++v)
      for (int64_t i = 0; i < p_.inputs; i += kLanes)
        rows_to_lanes(strided(reals(selection[v] + i), kLanes), p_.inputs - i, kLanes,
                      selection_[i / kLanes] + v * kLanes, 1);
  }

  void add(const Tile& tile, const Plane& grad_y) override {
    for (int64_t i = 0; i < vectors_; i += kInputs / kLanes) {
      for (int64_t v = 0; v < slot_vectors_; v += kSlots) {
        const int64_t slots = std::min(kSlots, slot_vectors_ - v);
        for (int64_t r = 0; r < tile.rows; r += kBlockRows) {
          const int64_t rows = std::min(kBlockRows, tile.rows - r);
          for (int64_t k = 0; k < slots; ++k)
            for (int64_t j = 0; j < rows; ++j) block_[j][k] = grad_y[v + k][r + j];
          gemm<true>(rows, std::min(kInputs / kLanes, vectors_ - i),
                     {reals(block_[0]), block_.stride() * kLanes, 1},
                     {selection_[i] + v * kLanes, 1, selection_.stride()},
                     {sums_[tile.first_row + r - rows_.begin] + i, sums_.stride(), 1},
                     slots * kLanes);
        }
      }
    }
  }

  void finish() override {
    for (int64_t row = rows_.begin; row < rows_.end; ++row)
      add_belief_gradients(p_, row, sums_[row - rows_.begin], grad_x_ + row * 2 * p_.inputs);
  }

 private:
  static constexpr int64_t kSlots = 32;  // vectors that share the first-level cache

  const Problem<Real>& p_;
  Real* const grad_x_;
  const int64_t vectors_;
  const Range rows_;
  const Plane selection_;  // [input vector][slot]
  const Plane block_;      // of grad_y, as [row][slot vector]
  const Plane sums_;       // [row][input]
  int64_t slot_vectors_ = 0;
};

class BeliefInputs final : public Inputs {
 public:
  BeliefInputs(const Problem<Real>& p, const Tiling& tiling, const Threads& threads)
      : p_(p),
        tiling_(tiling),
        vectors_(round_up(ceil_div(p.inputs, kLanes), kBand)),
        yes_(round_up(p.rows, kLanes), vectors_),
        no_(tiling.tiles),
        columns_(tiling.tiles) {
    for_each_piece(tiling, kLanes, threads, [&](const Tile& tile, int64_t piece) {
      [[maybe_unused]] const FlushSubnormals flush;
      const Range rows = part_of(tile.padded_rows(), piece, kLanes);
      for (int64_t r = tile.first_row + rows.begin; r < tile.first_row + rows.end; ++r)
        normalise(r, yes_[r], [](Vec, Vec yes) { return yes; });
    });
  }

  void select(int half, const Group& group, const Tile& tile, const Plane& selection,
              const Plane& y) const override {
    in_pieces(p_.inputs, [&](auto add, int64_t i, int64_t length) {
      for (int64_t r = 0; r < tile.padded_rows(); r += kBlockRows) {
        gemm<add>(std::min(kBlockRows, tile.padded_rows() - r), group.slot_vectors,
                  {rows(half, tile) + r * row_stride() + i, row_stride(), 1},
                  {selection[0] + i, 1, selection.stride()}, {y[0] + r, 1, y.stride()}, length);
      }
    });
  }

  void select_backward(int half, const Group& group, const Tile& tile, const Plane& grad_y,
                       const Plane& grad_selection) const override {
    for (int64_t i = 0; i < p_.inputs; i += kInputs) {
      for (int64_t r = 0; r < tile.rows; r += kBlockRows) {
        gemm<true>(std::min(kInputs, p_.inputs - i), group.slot_vectors,
                   {rows(half, tile) + r * row_stride() + i, 1, row_stride()},
                   {grad_y[0] + r, 1, grad_y.stride()},
                   {grad_selection[0] + i, 1, grad_selection.stride()},
                   std::min(kBlockRows, tile.rows - r));
      }
    }
  }

  std::unique_ptr<InputGradient> gradient(Range tiles,
                                          const Gradients<Real>& grads) const override {
    return std::make_unique<BeliefGradient>(p_, tiling_, tiles, grads.x);
  }

  std::unique_ptr<Heads> heads() const override {
    return std::make_unique<Heads>(p_, tiling_,
                                   [this](const Tile& t) -> const Plane& { return columns(t); });
  }

 private:
  // A form of a tile that is made when a task first needs it.
  struct Lazy {
    std::once_flag made;
    Plane plane;
  };

  const Real* rows(int half, const Tile& tile) const {
    if (half) return reals(yes_[tile.first_row]);
    Lazy& no = no_[tile.index];
    std::call_once(no.made, [&] {
      no.plane = Plane(tile.padded_rows(), vectors_);
      for (int64_t r = 0; r < tile.padded_rows(); ++r)
        normalise(tile.first_row + r, no.plane[r], [](Vec half, Vec) { return half; });
    });
    return reals(no.plane[0]);
  }
  int64_t row_stride() const { return yes_.stride() * kLanes; }

  const Plane& columns(const Tile& tile) const {
    Lazy& columns = columns_[tile.index];
    std::call_once(columns.made, [&] {
      const Plane& to = columns.plane = Plane(p_.inputs, tile.strips * kBand);
      const Plane rows(kLanes, vectors_);
      for (int64_t r = 0; r < tile.strips * kStrip; r += kLanes) {
        for (int j = 0; j < kLanes; ++j)
          normalise(tile.first_row + r + j, rows[j],
                    [](Vec no, Vec yes) { return packed(no, yes); });
        rows_to_lanes(rows.rows(0), kLanes, p_.inputs, to[0] + r / kLanes, to.stride());
      }
    });
    return columns.plane;
  }

  // Writes `form(no, yes)` of a row's beliefs, or zeros past the last row.
  template <class Form>
  void normalise(int64_t row, Vec* to, Form form) const {
    if (row >= p_.rows) return void(std::fill_n(to, vectors_, Vec{}));
    for (int64_t v = 0; v < vectors_; v += kBand) {
      const Belief<Band> x = beliefs_at(p_, row, v);
      *bands(to + v) = band_of([&](int q) { return form(x.no.at[q], x.yes.at[q]); });
    }
  }

  const Problem<Real>& p_;
  const Tiling& tiling_;
  const int64_t vectors_;
  const Plane yes_;  // [row][input]
  mutable std::vector<Lazy> no_, columns_;
};

}  // namespace
}  // namespace treeattn::cpu
