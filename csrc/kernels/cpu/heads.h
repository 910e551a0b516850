// Both halves of a nearly certain selection from beliefs, for the price of one matrix product.
//
// A slot's head is its few heaviest inputs, and its tail is the rest. The head is summed in both
// halves, with rows in the lanes. The tail is summed in the true half alone, and its false half is
// its weight less that. This errs as one half does, times the tail's weight, so the heads are made
// long enough for every tail to weigh no more than the reader's slack.
#pragma once

#include <functional>
#include <vector>

#include "kernels/cpu/softmax.h"
#include "kernels/cpu/tiling.h"

namespace treeattn::cpu {
namespace {

// A belief as one number that is precise in both halves: its true half, or minus its false half,
// whichever is smaller.
TREEATTN_INLINE Vec packed(Vec no, Vec yes) { return no < yes ? -no : yes; }

TREEATTN_INLINE Belief<Vec> unpacked(Vec x) {
  const Vec likelier = Mask(x) < 0 ? splat(1) : Vec{};  // the sign counts for zero too
  return {(1 - likelier) - x, likelier + x};
}

class Heads {
 public:
  // A tile's packed beliefs, as [input][rows], in whole strips.
  using Columns = std::function<const Plane&(const Tile&)>;

  Heads(const Problem<Real>& p, const Tiling& tiling, Columns columns)
      : p_(p), tiling_(tiling), columns_(std::move(columns)) {}

  // Returns whether the heads are needed, and short enough to pay. If not, nothing else applies.
  // `lanes(v)` tells how many lanes of a slot vector hold a slot.
  template <class Lanes>
  bool choose(const Group& group, const Plane& selection, Real slack, Lanes lanes) {
    const int64_t most = group.nodes * p_.slots * (p_.inputs / kInputsPerHead - 1);
    if (!(slack < 1) || most <= 0 || p_.rows < kMinRows) return false;
    if (tails_.empty()) {
      tails_ = Plane(tiling_.largest.slot_vectors, p_.inputs);
      no_ = Plane(kLanes, tiling_.tile_rows / kLanes),
      yes_ = Plane(kLanes, tiling_.tile_rows / kLanes);
    }
    vectors_.assign(group.slot_vectors, SlotVector{});
    int64_t count = 0;
    for (int64_t v = 0; v < group.slot_vectors && count <= most; ++v) {
      cut(v, selection[v], first_lanes(lanes(v)) ? splat(slack) : splat(kInfinity));
      count += vectors_[v].heads.size();
    }
    return count <= most;
  }

  // The selections with their heads set to zero.
  const Plane& tails() const { return tails_; }

  // From the true half of a slot vector's tails, which may be in `y.yes`, to both halves of y.
  void complete(int64_t v, const Tile& tile, const Vec* of_tails, Belief<Vec*> y) const {
    const Plane& columns = columns_(tile);
    const Head *first = vectors_[v].heads.data(), *end = first + vectors_[v].heads.size();
    const Vec tail = vectors_[v].tail;
    for (int64_t s = 0; s < tile.strips; ++s) {
      Vec no[kBand][kLanes], yes[kBand][kLanes];
      const Head* head = first;
      for (int lane = 0; lane < kLanes; ++lane) {
        Belief<Vec> sums[kBand] = {};
        for (; head < end && head->lane == lane; ++head) {
          const Vec* column = columns[head->input] + s * kBand;
#pragma GCC unroll 4
          for (int q = 0; q < kBand; ++q) {
            __builtin_prefetch(column + 2 * kBand + q);
            const Belief<Vec> x = unpacked(column[q]);
            sums[q].no += head->weight * x.no, sums[q].yes += head->weight * x.yes;
          }
        }
#pragma GCC unroll 4
        for (int q = 0; q < kBand; ++q) no[q][lane] = sums[q].no, yes[q][lane] = sums[q].yes;
      }
      for (int64_t q = 0, r = s * kStrip; q < kBand && r < tile.rows; ++q, r += kLanes) {
        const Vec* truth = of_tails + r;
        join(no[q], y.no + r, [=](int j) { return max(Vec{}, tail - truth[j]); });
        join(yes[q], y.yes + r, [=](int j) { return truth[j]; });
      }
    }
  }

  // A selection's gradient is that of y times (x_i - y). For a head, the second is taken as
  // x_yes * y_no - x_no * y_yes. For a tail, the caller sums the first term, and this the other.
  void backward(int64_t v, const Tile& tile, Vec* grad_y, Belief<Vec*> y) {
    SlotVector& own = vectors_[v];
    if (!own.shared) return;
    const Plane& columns = columns_(tile);
    const int64_t rows = tile.padded_rows();
    own.centre += dot(grad_y, y.yes, tile.rows);
    lanes_to_rows<false>([=](int64_t r) { return grad_y[r] * y.no[r]; }, rows, no_.rows(0), kLanes);
    lanes_to_rows<false>([=](int64_t r) { return grad_y[r] * y.yes[r]; }, rows, yes_.rows(0),
                         kLanes);
    for (Head& head : own.heads) {
      const Vec *column = columns[head.input], *no = no_[head.lane], *yes = yes_[head.lane];
      Vec sum{};
      for (int64_t n = 0; n < rows / kLanes; ++n) {
        const Belief<Vec> x = unpacked(column[n]);
        sum += x.yes * no[n] - x.no * yes[n];
      }
      for (int j = 0; j < kLanes; ++j) head.grad += sum[j];
    }
  }

  // Turns the caller's sums into the gradient of the selections.
  void end(int64_t v, Vec* grad) const {
    const SlotVector& own = vectors_[v];
    if (!own.shared) return;
    for (int64_t i = 0; i < p_.inputs; ++i) grad[i] -= own.centre;
    for (const Head& head : own.heads) grad[head.input][head.lane] = head.grad;
  }

 private:
  // An input of a head costs about as much as this many of the products that it saves.
  static constexpr int64_t kInputsPerHead = 16, kMinRows = 32;

  struct Head {
    int64_t input, lane;
    Real weight;
    double grad;
  };

  struct SlotVector {
    std::vector<Head> heads;  // lane by lane
    Vec tail, centre;         // the tail's weight, and the sum over the rows of grad_y * y
    // Whether a head has several inputs. If none has, the caller's sums will do as they are: the
    // softmax multiplies the error of each by no more than the tail's weight.
    bool shared;
  };

  void cut(int64_t v, const Vec* s, Vec slack) {
    SlotVector& own = vectors_[v];
    Vec *tail = tails_[v], limit = slack;
    for (;; limit = own.tail > slack ? limit / 4 : limit) {
      for (int64_t i = 0; i < p_.inputs; ++i) tail[i] = s[i] > limit ? Vec{} : s[i];
      own.tail = careful_sum(tail, tail, p_.inputs, [](auto& a, auto&) { return a; });
      if (!any(own.tail > slack)) break;
    }
    std::vector<Head>& heads = own.heads;
    for (int64_t i = 0; i < p_.inputs; ++i) {
      if (!any(s[i] > limit)) continue;
      for (int lane = 0; lane < kLanes; ++lane)
        if (s[i][lane] > limit[lane]) heads.push_back({i, lane, s[i][lane], 0});
    }
    std::stable_sort(heads.begin(), heads.end(), [](auto& a, auto& b) { return a.lane < b.lane; });
    for (size_t i = 1; i < heads.size(); ++i) own.shared |= heads[i].lane == heads[i - 1].lane;
  }

  // From a square of the heads' sums, with rows in the lanes, to y.
  template <class Tail>
  TREEATTN_INLINE static void join(const Vec* heads, Vec* y, Tail tail) {
    Vec square[kLanes];
#pragma GCC unroll 16
    for (int j = 0; j < kLanes; ++j) square[j] = heads[j];
    transpose(square);
#pragma GCC unroll 16
    for (int j = 0; j < kLanes; ++j) y[j] = square[j] + tail(j);
  }

  const Problem<Real>& p_;
  const Tiling& tiling_;
  const Columns columns_;
  Plane tails_;     // [slot vector][input]
  Plane no_, yes_;  // [lane][rows], for one slot vector
  std::vector<SlotVector> vectors_;
};

}  // namespace
}  // namespace treeattn::cpu
