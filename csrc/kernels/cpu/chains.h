// The negate and compare steps for one vector of nodes, with nodes in the lanes. Branches have rows
// in the lanes, so each square of rows and nodes is transposed on its way. `backward` also serves
// one node with rows in the lanes, for which a vector counts as a row.
#pragma once

#include "kernels/cpu/gate_stage.h"

namespace treeattn::cpu {
namespace {

// Lines over the rows of a tile, one for each slot.
struct SlotLines {
  Vec* first;
  int64_t stride;

  SlotLines(const Plane& plane, int64_t line) : first(plane[line]), stride(plane.stride()) {}
  Vec* operator[](int slot) const { return first + slot * stride; }
};

class Chains {
 public:
  Chains(const SoftSlot<Vec>* slots, int count, int64_t rows, int64_t first_node = 0)
      : slots_(slots), last_(count - 1), first_node_(first_node), rows_(rows) {}

  void forward(SlotLines yes, const Branches& branches) const {
    const SoftSlot<Vec> last = in_registers(slots_[last_]);
    for (int64_t r = 0; r < rows_; r += kLanes) {
      Vec right[kLanes];
#pragma GCC unroll 16
      for (int j = 0; j < kLanes; ++j) right[j] = last_verdict(last, yes[last_][r + j]);
      for (int k = last_ - 1; k >= 0; --k)
#pragma GCC unroll 16
        for (int j = 0; j < kLanes; ++j) right[j] = compare_yes(slots_[k], yes[k][r + j], right[j]);
      put(right, branches.right(first_node_) + r / kLanes, branches.node_stride());
    }
  }

  void forward(SlotLines no, SlotLines yes, const Branches& branches) const {
    for (int64_t r = 0; r < rows_; r += kLanes) {
      Vec left[kLanes], right[kLanes];
#pragma GCC unroll 16
      for (int j = 0; j < kLanes; ++j) left[j] = Vec{}, right[j] = splat(1);
      for (int k = last_; k >= 0; --k) {
#pragma GCC unroll 16
        for (int j = 0; j < kLanes; ++j) {
          const Belief<Vec> verdict =
              compare(slots_[k], {no[k][r + j], yes[k][r + j]}, {left[j], right[j]});
          left[j] = verdict.no, right[j] = verdict.yes;
        }
      }
      put(left, branches.left(first_node_) + r / kLanes, branches.node_stride());
      put(right, branches.right(first_node_) + r / kLanes, branches.node_stride());
    }
  }

  // `compare_backward` with each false half written as one minus the true. `grad_y` may be `yes`.
  // `get(row, count, to)` gives the gradients of the verdicts.
  template <class Get>
  void backward(SlotLines yes, Get get, SlotLines grad_y, Moments<Vec>* moments) const {
    // The sums of the gradient alone, and times y, rest, or both.
    struct Sums {
      Vec alone, y, rest, both;
    } sums[kMaxSlots];
    std::fill_n(sums, last_ + 1, Sums{});
    Vec rest[kMaxSlots][kStrip], grad[kStrip];
    for (int64_t r = 0; r < rows_; r += kStrip) {
      const int count = std::min<int64_t>(kStrip, rows_ - r);
      get(r, count, grad);
      for (int k = last_; k > 0; --k) {
        const SoftSlot<Vec> slot = in_registers(slots_[k]);
        const Vec* y = yes[k] + r;
        if (k == last_) {
          each_row(count, [&](int j) { rest[k - 1][j] = last_verdict(slot, y[j]); });
        } else {
          each_row(count, [&](int j) { rest[k - 1][j] = compare_yes(slot, y[j], rest[k][j]); });
        }
      }
      for (int k = 0; k <= last_; ++k) {
        const SoftSlot<Vec>& slot = slots_[k];
        const Vec win = slope(slot.win), tie = slope(slot.tie), tie_at_no = slot.tie[0];
        const Vec* ys = yes[k] + r;
        Vec* to = grad_y[k] + r;
        Sums s = sums[k];
        if (k < last_) {
          each_row(count, [&](int j) {
            const Vec y = ys[j], g = grad[j], with_rest = g * rest[k][j];
            s = {s.alone + g, s.y + g * y, s.rest + with_rest, s.both + with_rest * y};
            to[j] = g * win + with_rest * tie;
            grad[j] = g * (tie_at_no + tie * y);
          });
        } else {
          each_row(count, [&](int j) {
            const Vec g = grad[j];
            s.alone += g, s.y += g * ys[j];
            to[j] = g * (win + tie);
          });
          s.rest = s.alone, s.both = s.y;
        }
        sums[k] = s;
      }
    }
    for (int k = 0; k <= last_; ++k) {
      const Sums& s = sums[k];
      add({{{(s.alone - s.rest) - (s.y - s.both), s.rest - s.both}, {s.y - s.both, s.both}}},
          moments[k]);
    }
  }

  template <class Get>
  void backward(SlotLines no, SlotLines yes, Get get, SlotLines grad_y,
                Moments<Vec>* moments) const {
    Vec rest_no[kMaxSlots][kStrip], rest_yes[kMaxSlots][kStrip], grad[kStrip];
    Moments<Vec> sums[kMaxSlots];
    std::fill_n(sums, last_ + 1, Moments<Vec>{});
    std::fill_n(rest_no[last_], kStrip, Vec{});
    std::fill_n(rest_yes[last_], kStrip, splat(1));
    for (int64_t r = 0; r < rows_; r += kStrip) {
      const int count = std::min<int64_t>(kStrip, rows_ - r);
      get(r, count, grad);
      for (int k = last_; k > 0; --k) {
        const SoftSlot<Vec> slot = in_registers(slots_[k]);
        const Vec *y_no = no[k] + r, *y_yes = yes[k] + r;
        for (int j = 0; j < count; ++j) {
          const Belief<Vec> verdict =
              compare(slot, {y_no[j], y_yes[j]}, {rest_no[k][j], rest_yes[k][j]});
          rest_no[k - 1][j] = verdict.no, rest_yes[k - 1][j] = verdict.yes;
        }
      }
      for (int k = 0; k <= last_; ++k) {
        const SoftSlot<Vec> slot = in_registers(slots_[k]);
        const Vec *y_no = no[k] + r, *y_yes = yes[k] + r;
        Vec* to = grad_y[k] + r;
        Moments<Vec> s{};
        for (int j = 0; j < count; ++j)
          to[j] = compare_backward(slot, {y_no[j], y_yes[j]}, {rest_no[k][j], rest_yes[k][j]},
                                   grad[j], s);
        add(s, sums[k]);
      }
    }
    for (int k = 0; k <= last_; ++k) add(sums[k], moments[k]);
  }

 private:
  // GCC would copy the struct through memory, in pieces smaller than a vector.
  TREEATTN_INLINE static SoftSlot<Vec> in_registers(const SoftSlot<Vec>& s) {
    return {{s.negate.no, s.negate.yes},
            {s.boundary.no, s.boundary.yes},
            {s.win[0], s.win[1]},
            {s.tie[0], s.tie[1]},
            {s.lose[0], s.lose[1]}};
  }

  TREEATTN_INLINE static Vec slope(const Vec (&given)[2]) { return given[1] - given[0]; }

  // `compare_yes` where the rest is certainly true.
  TREEATTN_INLINE static Vec last_verdict(const SoftSlot<Vec>& slot, Vec y) {
    return (slot.win[0] + slot.tie[0]) + (slope(slot.win) + slope(slot.tie)) * y;
  }

  template <class Visit>
  TREEATTN_INLINE static void each_row(int count, Visit visit) {
    for (int j = 0; j < count; j += 2) visit(j), visit(j + 1);
  }

  TREEATTN_INLINE static void add(const Moments<Vec>& sums, Moments<Vec>& to) {
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) to.at[i / 2][i % 2] += sums.at[i / 2][i % 2];
  }

  TREEATTN_INLINE static void put(Vec (&rows)[kLanes], Vec* to, int64_t stride) {
    transpose(rows);
#pragma GCC unroll 16
    for (int j = 0; j < kLanes; ++j) to[j * stride] = rows[j];
  }

  const SoftSlot<Vec>* slots_;
  const int last_;
  const int64_t first_node_, rows_;
};

}  // namespace
}  // namespace treeattn::cpu
