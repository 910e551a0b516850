// Selection from beliefs: a matrix product.
#pragma once

#include "kernels/cpu/gemm.h"
#include "kernels/cpu/inputs.h"
#include "kernels/cpu/vec_math.h"

namespace treeattn::cpu {
namespace {

class BeliefInputs final : public Inputs {
 public:
  BeliefInputs(const Problem<Real>& p, const Plan& plan, const Threads& threads)
      : p_(p), plan_(plan), vectors_(ceil_div(p.inputs, kLanes)) {
    for (Plane& half : halves_) half = Plane(round_up(p.rows, kStrip), vectors_);
    for_each_tile(plan, threads, [&](const Tile& tile) {
      [[maybe_unused]] const FlushSubnormals flush;
      for (int64_t r = 0; r < tile.padded_rows(); ++r) normalise(tile.first_row + r);
    });
  }

  void select(int half, const Group& group, const Tile& tile, const Plane& selection,
              const Plane& y) const override {
    gemm_long(tile.padded_rows(), group.slot_vectors, {rows(half, tile), row_stride(), 1},
              {selection[0], 1, selection.stride()}, {y[0], 1, y.stride()}, p_.inputs);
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

  void input_backward(const Group& group, const Tile& tile, const Plane& selection,
                      const Plane& grad_y, const Gradients<Real>& grads,
                      Scratch& scratch) const override {
    constexpr int64_t kRows = 48, kPiece = 32;  // rows and slot vectors that share the cache
    if (scratch.new_group) put_inputs_in_lanes(group, selection, scratch);
    const Plane &natural = scratch.selection, &sums = scratch.sums;
    if (sums.empty()) scratch.sums = Plane(kRows, vectors_);
    for (int64_t first = 0; first < tile.rows; first += kRows) {
      const int64_t count = std::min(kRows, tile.rows - first);
      for (int64_t v = 0; v < group.slot_vectors; v += kPiece) {
        (v ? gemm<true> : gemm<false>)(count, vectors_, {reals(grad_y[v] + first), kLanes, 1},
                                       {natural[v * kLanes], natural.stride(), 1},
                                       {sums[0], sums.stride(), 1},
                                       {kLanes, std::min(kPiece, group.slot_vectors - v),
                                        grad_y.stride() * kLanes});
      }
      for (int64_t r = 0; r < count; ++r)
        add_gradient(tile.first_row + first + r, sums[r], grads.x);
    }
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
    for (int64_t v = 0, i = 0; v < vectors_; ++v, i += 2 * kLanes) {
      const Vec a = load(x + i, length - i), b = load(x + i + kLanes, length - i - kLanes);
      const Belief<Vec> belief = sigmoid(shuffle<Unzip<1>>(a, b) - shuffle<Unzip<0>>(a, b));
      no[v] = belief.no, yes[v] = belief.yes;
    }
  }

  void put_inputs_in_lanes(const Group& group, const Plane& selection, Scratch& scratch) const {
    Plane& natural = scratch.selection;
    if (natural.empty()) natural = Plane(plan_.group(0).slot_vectors * kLanes, vectors_);
    for (int64_t v = 0; v < group.slot_vectors; ++v) {
      for (int lane = 0; lane < kLanes; ++lane) natural[v * kLanes + lane][vectors_ - 1] = Vec{};
      lanes_to_rows<false>(selection[v], 1, p_.inputs,
                           strided(reals(natural[v * kLanes]), natural.stride() * kLanes), kLanes);
    }
  }

  void add_gradient(int64_t row, const Vec* sums, Real* grad_x) const {
    const int64_t length = 2 * p_.inputs;
    const Vec *no = halves_[0][row], *yes = halves_[1][row];
    Real* to = grad_x + row * length;
    for (int64_t v = 0, i = 0; v < vectors_; ++v, i += 2 * kLanes) {
      const Vec logit = sums[v] * no[v] * yes[v];
      add_to(to + i, shuffle<Zip<0>>(-logit, logit), length - i);
      add_to(to + i + kLanes, shuffle<Zip<1>>(-logit, logit), length - i - kLanes);
    }
  }

  const Problem<Real>& p_;
  const Plan& plan_;
  const int64_t vectors_;
  Plane halves_[2];  // [row][input]
};

}  // namespace
}  // namespace treeattn::cpu
