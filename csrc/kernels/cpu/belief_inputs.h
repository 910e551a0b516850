// Selection from beliefs: a matrix product.
#pragma once

#include "kernels/cpu/gemm.h"
#include "kernels/cpu/inputs.h"
#include "kernels/cpu/vec_math.h"

namespace treeattn::cpu {
namespace {

using Halves = Plane[2];  // [row][input]

class BeliefGradient final : public InputGradient {
 public:
  BeliefGradient(const Problem<Real>& p, const Plan& plan, Range tiles, const Halves& halves,
                 Real* grad_x)
      : p_(p),
        halves_(halves),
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
    constexpr int64_t kRows = 48, kPiece = 32;  // rows and slot vectors that share the cache
    for (int64_t r = 0; r < tile.rows; r += kRows) {
      for (int64_t v = 0; v < slot_vectors_; v += kPiece) {
        gemm<true>(std::min(kRows, tile.rows - r), vectors_, {reals(grad_y[v] + r), kLanes, 1},
                   {natural_[v * kLanes], natural_.stride(), 1},
                   {sums_[tile.first_row + r - rows_.begin], sums_.stride(), 1},
                   {kLanes, std::min(kPiece, slot_vectors_ - v), grad_y.stride() * kLanes});
      }
    }
  }

  void finish() override {
    const int64_t length = 2 * p_.inputs;
    for (int64_t row = rows_.begin; row < rows_.end; ++row) {
      const Vec *no = halves_[0][row], *yes = halves_[1][row], *sums = sums_[row - rows_.begin];
      Real* to = grad_x_ + row * length;
      for (int64_t v = 0, i = 0; v < vectors_; ++v, i += 2 * kLanes) {
        const Vec logit = sums[v] * no[v] * yes[v];
        add_to(to + i, shuffle<Zip<0>>(-logit, logit), length - i);
        add_to(to + i + kLanes, shuffle<Zip<1>>(-logit, logit), length - i - kLanes);
      }
    }
  }

 private:
  const Problem<Real>& p_;
  const Halves& halves_;
  Real* const grad_x_;
  const int64_t vectors_;
  const Range rows_;
  const Plane natural_, sums_;  // [slot][input] and [row][input]
  int64_t slot_vectors_ = 0;
};

class BeliefInputs final : public Inputs {
 public:
  BeliefInputs(const Problem<Real>& p, const Plan& plan, const Threads& threads)
      : p_(p), plan_(plan), vectors_(ceil_div(p.inputs, kLanes)) {
    for (Plane& half : halves_) half = Plane(round_up(p.rows, kLanes), vectors_);
    for_each_piece(plan, kLanes, threads, [&](const Tile& tile, int64_t piece) {
      [[maybe_unused]] const FlushSubnormals flush;
      const Range rows = part_of(tile.padded_rows(), piece, kLanes);
      for (int64_t r = rows.begin; r < rows.end; ++r) normalise(tile.first_row + r);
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
    constexpr int64_t kPiece = 128;  // rows, of which the cache holds a line each
    for (int64_t r = 0; r < tile.rows; r += kPiece) {
      gemm<true>(
          p_.inputs, group.slot_vectors, {rows(half, tile) + r * row_stride(), 1, row_stride()},
          {grad_y[0] + r, 1, grad_y.stride()}, {grad_selection[0], 1, grad_selection.stride()},
          {std::min(kPiece, tile.rows - r)});
    }
  }

  std::unique_ptr<InputGradient> gradient(Range tiles,
                                          const Gradients<Real>& grads) const override {
    return std::make_unique<BeliefGradient>(p_, plan_, tiles, halves_, grads.x);
  }

 private:
  const Real* rows(int half, const Tile& tile) const {
    return reals(halves_[half][tile.first_row]);
  }
  int64_t row_stride() const { return halves_[0].stride() * kLanes; }

  void normalise(int64_t row) {
    const int64_t length = row < p_.rows ? 2 * p_.inputs : 0;
    const Real* x = static_cast<const Real*>(p_.x) + row * length;
    Vec *no = halves_[0][row], *yes = halves_[1][row];
    const Real* end = static_cast<const Real*>(p_.x) + (length ? p_.rows * length : 0);
    for (int64_t v = 0; v < vectors_; ++v, x += 2 * kLanes) {  // lanes past the inputs are unused
      const Vec a = load(x, end - x), b = load(x + kLanes, end - x - kLanes);
      yes[v] = shuffle<Unzip<1>>(a, b) - shuffle<Unzip<0>>(a, b);
    }
    int64_t v = 0;
    for (; v + kBand <= vectors_; v += kBand) {
      const Belief<Band> belief = sigmoid(*bands(yes + v));
      *bands(no + v) = belief.no, *bands(yes + v) = belief.yes;
    }
    for (; v < vectors_; ++v) {
      const Belief<Vec> belief = sigmoid(yes[v]);
      no[v] = belief.no, yes[v] = belief.yes;
    }
  }

  const Problem<Real>& p_;
  const Plan& plan_;
  const int64_t vectors_;
  Halves halves_;
};

}  // namespace
}  // namespace treeattn::cpu
