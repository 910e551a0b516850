// A tile's inputs with rows in the lanes, so that a shortlist can read any of them.
#pragma once

#include "kernels/cpu/belief_inputs.h"

namespace treeattn::cpu {
namespace {

class Columns {
 public:
  // `grads` is null in a forward pass.
  Columns(const Problem<Real>& p, const Tiling& tiling, const Gradients<Real>* grads)
      : p_(p),
        grads_(grads),
        length_(tiling.tile_rows / kLanes),
        yes_(p.inputs, length_),
        grad_(grads && grads->x ? Plane(p.inputs, length_) : Plane()),
        codes_(p.ranges ? p.columns : 0, length_),
        rows_(kLanes, round_up(ceil_div(p.columns, kLanes), kBand)) {}

  void load(const Tile& tile) {
    tile_ = tile, has_no_ = false;
    fill(1, yes_);
    if (!grad_.empty()) grad_.fill(0);
  }

  // [input][rows]. The rows past the last hold finite numbers.
  const Plane& yes() const { return yes_; }
  const Plane& no() {
    if (no_.empty()) no_ = Plane(p_.inputs, length_);
    if (!std::exchange(has_no_, true)) fill(0, no_);
    return no_;
  }

  // The gradient of their truth, which is empty if x wants none.
  const Plane& grad() const { return grad_; }

  void add_gradient() const {
    if (!grad_.empty()) p_.ranges ? add_slopes() : add_beliefs();
  }

 private:
  void fill(int half, const Plane& to) const {
    const Plane& first = p_.ranges ? codes_ : to;
    const int64_t vectors = tile_.strips * kBand;
    for (int64_t v = 0; v < vectors; ++v) {
      const int64_t count = std::min<int64_t>(tile_.rows - v * kLanes, kLanes);
      for (int64_t r = 0; r < count; ++r)
        read_row(half, tile_.first_row + v * kLanes + r, rows_[r]);
      rows_to_lanes(rows_.rows(0), count, p_.columns, first[0] + v, first.stride());
    }
    for (int64_t i = 0; p_.ranges && i < p_.inputs; ++i) {
      const int32_t* range = p_.ranges + 3 * i;
      const Vec *code = codes_[range[0]], low = splat(range[1]), high = splat(range[2]);
      Vec *line = to[i], within = splat(half), without = splat(1 - half);
      for (int64_t v = 0; v < vectors; ++v)
        line[v] = min(max(code[v], low), high) == code[v] ? within : without;
    }
  }

  void read_row(int half, int64_t row, Vec* to) const {
    if (p_.input == Input::beliefs) {
      for (int64_t v = 0; v * kLanes < p_.inputs; v += kBand) {
        const Belief<Band> x = beliefs_at(p_, row, v);
        *bands(to + v) = half ? x.yes : x.no;
      }
      return;
    }
    const uint8_t* __restrict bytes = static_cast<const uint8_t*>(p_.x) + row * p_.columns;
    Real* __restrict values = reals(to);
    const uint8_t flip = !half && !p_.ranges;
    for (int64_t c = 0, count = p_.columns; c < count; ++c) values[c] = bytes[c] ^ flip;
  }

  void add_beliefs() const {
    const int64_t length = 2 * p_.inputs;
    for (int64_t first = 0; first < tile_.rows; first += kLanes) {
      const int64_t count = std::min<int64_t>(tile_.rows - first, kLanes);
      lanes_to_rows<false>(spaced(grad_[0] + first / kLanes, grad_.stride()), p_.inputs,
                           rows_.rows(0), count);
      for (int64_t r = 0, row = tile_.first_row + first; r < count; ++r, ++row)
        add_belief_gradients(p_, row, rows_[r], grads_->x + row * length);
    }
  }

  // A threshold is next to the code where the one below it holds, and the one above does not.
  void add_slopes() const {
    const int64_t vectors = ceil_div(tile_.rows, kLanes), width = grads_->x_columns;
    codes_.fill(0);
    for (int64_t i = 0; i < p_.inputs; ++i) {
      const int32_t* range = p_.ranges + 3 * i;
      if (range[0] >= width || range[2] != 255) continue;
      const Vec *below = p_.ascends(i - 1) ? yes_[i - 1] : nullptr, *grad = grad_[i];
      const Vec* above = p_.ascends(i) ? yes_[i + 1] : nullptr;
      Vec* slope = codes_[range[0]];
      for (int64_t v = 0; v < vectors; ++v)
        slope[v] += grad[v] / 2 * ((below ? below[v] : splat(1)) - (above ? above[v] : Vec{}));
    }
    for (int64_t v = 0; v < vectors; ++v)
      lanes_to_rows<true>(spaced(codes_[0] + v, codes_.stride()), width,
                          strided(grads_->x + (tile_.first_row + v * kLanes) * width, width),
                          tile_.rows - v * kLanes);
  }

  const Problem<Real>& p_;
  const Gradients<Real>* grads_;
  const int64_t length_;
  const Plane yes_, grad_;
  const Plane codes_;  // [column][rows]; at last their slopes
  const Plane rows_;   // a vector's rows, on their way
  Plane no_;
  Tile tile_{};
  bool has_no_ = false;
};

}  // namespace
}  // namespace treeattn::cpu
