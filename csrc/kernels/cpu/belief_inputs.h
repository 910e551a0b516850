// Selection from beliefs: a matrix product.
#pragma once

#include <mutex>

#include "kernels/cpu/gemm.h"
#include "kernels/cpu/inputs.h"
#include "kernels/cpu/vec_math.h"

namespace treeattn::cpu {
namespace {

// Wide inputs go in pieces of this many, which stay in the second-level cache.
constexpr int64_t kInputs = 288;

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

class BeliefGradient final : public InputGradient {
 public:
  BeliefGradient(const Problem<Real>& p, const Plan& plan, Range tiles, Real* grad_x)
      : p_(p),
        grad_x_(grad_x),
        vectors_(ceil_div(p.inputs, kLanes)),
        rows_(plan.rows_of(tiles)),
        natural_(plan.largest.slot_vectors * kLanes, vectors_),
        sums_(rows_.end - rows_.begin, vectors_) {
    natural_.fill(0);
    sums_.fill(0);
  }

  void begin(const Group& group, const Plane& selection) override {
    slot_vectors_ = group.slot_vectors;
    for (int64_t v = 0; v < slot_vectors_; ++v)
      lanes_to_rows<false>(spaced(selection[v], 1), p_.inputs, natural_.rows(v * kLanes), kLanes);
  }

  void add(const Tile& tile, const Plane& grad_y) override {
    constexpr int64_t kRows = 48, kSlots = 32;  // rows and slot vectors that share the cache
    for (int64_t i = 0; i < vectors_; i += kInputs / kLanes) {
      for (int64_t v = 0; v < slot_vectors_; v += kSlots) {
        for (int64_t r = 0; r < tile.rows; r += kRows) {
          gemm<true>(std::min(kRows, tile.rows - r), std::min(kInputs / kLanes, vectors_ - i),
                     {reals(grad_y[v] + r), kLanes, 1},
                     {natural_[v * kLanes] + i, natural_.stride(), 1},
                     {sums_[tile.first_row + r - rows_.begin] + i, sums_.stride(), 1},
                     {kLanes, std::min(kSlots, slot_vectors_ - v), grad_y.stride() * kLanes});
        }
      }
    }
  }

  void finish() override {
    const int64_t length = 2 * p_.inputs;
    for (int64_t row = rows_.begin; row < rows_.end; ++row) {
      const Vec* sums = sums_[row - rows_.begin];
      Real* to = grad_x_ + row * length;
      for (int64_t v = 0; v < vectors_; v += kBand) {
        const Belief<Band> x = beliefs_at(p_, row, v);
#pragma GCC unroll 4
        for (int q = 0; q < kBand; ++q) {
          if (v + q >= vectors_) break;
          const int64_t i = 2 * kLanes * (v + q);
          const Vec logit = sums[v + q] * x.no.at[q] * x.yes.at[q];
          add_to(to + i, shuffle<Zip<0>>(-logit, logit), length - i);
          add_to(to + i + kLanes, shuffle<Zip<1>>(-logit, logit), length - i - kLanes);
        }
      }
    }
  }

 private:
  const Problem<Real>& p_;
  Real* const grad_x_;
  const int64_t vectors_;
  const Range rows_;
  const Plane natural_, sums_;  // [slot][input] and [row][input]
  int64_t slot_vectors_ = 0;
};

class BeliefInputs final : public Inputs {
 public:
  BeliefInputs(const Problem<Real>& p, const Plan& plan, const Threads& threads)
      : p_(p),
        plan_(plan),
        vectors_(round_up(ceil_div(p.inputs, kLanes), kBand)),
        yes_(round_up(p.rows, kLanes), vectors_),
        no_(plan.tiles) {
    for_each_piece(plan, kLanes, threads, [&](const Tile& tile, int64_t piece) {
      [[maybe_unused]] const FlushSubnormals flush;
      const Range rows = part_of(tile.padded_rows(), piece, kLanes);
      for (int64_t r = tile.first_row + rows.begin; r < tile.first_row + rows.end; ++r)
        normalise<&Belief<Band>::yes>(r, yes_[r]);
    });
  }

  void select(int half, const Group& group, const Tile& tile, const Plane& selection,
              const Plane& y) const override {
    in_pieces(p_.inputs, [&](auto add, int64_t i, int64_t length) {
      gemm<add>(tile.padded_rows(), group.slot_vectors, {rows(half, tile) + i, row_stride(), 1},
                {selection[0] + i, 1, selection.stride()}, {y[0], 1, y.stride()}, {length});
    });
  }

  void select_backward(int half, const Group& group, const Tile& tile, const Plane& grad_y,
                       const Plane& grad_selection) const override {
    constexpr int64_t kRows = 128;  // of which the first-level cache holds a line each
    for (int64_t i = 0; i < p_.inputs; i += kInputs) {
      for (int64_t r = 0; r < tile.rows; r += kRows) {
        gemm<true>(std::min(kInputs, p_.inputs - i), group.slot_vectors,
                   {rows(half, tile) + r * row_stride() + i, 1, row_stride()},
                   {grad_y[0] + r, 1, grad_y.stride()},
                   {grad_selection[0] + i, 1, grad_selection.stride()},
                   {std::min(kRows, tile.rows - r)});
      }
    }
  }

  std::unique_ptr<InputGradient> gradient(Range tiles,
                                          const Gradients<Real>& grads) const override {
    return std::make_unique<BeliefGradient>(p_, plan_, tiles, grads.x);
  }

 private:
  // The false half of a tile is made when a task first needs it.
  struct FalseHalf {
    std::once_flag made;
    Plane rows;
  };

  const Real* rows(int half, const Tile& tile) const {
    if (half) return reals(yes_[tile.first_row]);
    FalseHalf& no = no_[tile.index];
    std::call_once(no.made, [&] {
      no.rows = Plane(tile.padded_rows(), vectors_);
      for (int64_t r = 0; r < tile.padded_rows(); ++r)
        normalise<&Belief<Band>::no>(tile.first_row + r, no.rows[r]);
    });
    return reals(no.rows[0]);
  }
  int64_t row_stride() const { return yes_.stride() * kLanes; }

  template <Band Belief<Band>::* Half>
  void normalise(int64_t row, Vec* to) const {
    for (int64_t v = 0; v < vectors_; v += kBand)
      *bands(to + v) = row < p_.rows ? beliefs_at(p_, row, v).*Half : Band{};
  }

  const Problem<Real>& p_;
  const Plan& plan_;
  const int64_t vectors_;
  const Plane yes_;  // [row][input]
  mutable std::vector<FalseHalf> no_;
};

}  // namespace
}  // namespace treeattn::cpu
