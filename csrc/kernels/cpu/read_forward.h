// The outputs and the leaves' shares.
#pragma once

#include "kernels/cpu/read.h"

namespace treeattn::cpu {
namespace {

class ForwardReader final : public Reader {
 public:
  ForwardReader(const Problem<Real>& p, const Tiling& tiling, Range tiles,
                const Outputs<Real>& outputs)
      : Reader(p, tiling, tiles),
        outputs_(outputs),
        shares_(1, padded_),
        joined_(p.outputs, p.join ? strips_ : 0),
        pending_(p.join && p.read == Read::logsum ? strips_ : 0),
        products_(p.outputs, pending_.size()),
        tops_(pending_.size(), leaves_.output_vectors),
        bottoms_(pending_.size(), leaves_.output_vectors) {
    joined_.fill(0), products_.fill(1), tops_.fill(0), bottoms_.fill(0);
  }

  void begin(const Group& group) override {
    Reader::begin(group);
    if (outputs_.share)
      std::fill_n(outputs_.share + group.first_tree * count_, group.trees * count_, 0);
  }

  void take(const Tile& tile, GateStage& gate, Underflows& fallback) override {
    for (int64_t t = 0; t < group_.trees; ++t) {
      gate.open(tile, t);
      shares_.fill(0);
      for (int64_t s = 0; s < tile.strips; ++s) {
        const Strip strip(tile, s);
        p_.read == Read::mean ? read_mean(strip, t, gate)
                              : read_logsum(tile, strip, t, gate, fallback[t]);
        Vec* shares = shares_[0];
        const Band* mass = leaf_mass();
        for (int64_t l = 0; l < count_; ++l) shares[l] += sum_band(mass[l]);
      }
      if (outputs_.share) add_shares(group_.first_tree + t);
    }
  }

  void finish() override {
    for (int64_t s = 0; p_.join && s < strips_; ++s) {
      if (!pending_.empty() && pending_[s]) settle(numbered(s));
      numbered(s).store<true>(p_, joined_.line(s), 0, outputs_.out);
    }
  }

 private:
  void read_mean(const Strip& strip, int64_t t, const GateStage& gate) const {
    split_tree(strip, t, gate);
    sum_leaves(t, p_.outputs);
    Band* sums = sums_.line();
    for (int64_t j = 0, half = p_.variance ? p_.outputs / 2 : 0; j < half; ++j)
      sums[half + j] = sums[half + j] - sums[j] * sums[j];
    emit(strip, t, sums);
  }

  void read_logsum(const Tile& tile, const Strip& strip, int64_t t, GateStage& gate,
                   std::vector<int64_t>& fallback) {
    split_tree(strip, t, gate);
    sum_leaves(t, p_.outputs);
    Band *sums = sums_.line(), lowest = all(1);
    for (int64_t j = 0; j < p_.outputs; ++j) lowest = min(sums[j], lowest);
    const Lanes small = strip.below(lowest, smallest_sum(gate.both));
    if (small.any()) {
      if (!gate.both) return gate.use_both(tile), read_logsum(tile, strip, t, gate, fallback);
      strip.note(small, fallback);
    }
    if (p_.join && !gate.both) return multiply(strip, t);
    take_logs(strip, sums, leaves_.top[t], leaves_.bottom[t]);
    if (gate.both)
      for (int64_t j = 0; j < p_.outputs; ++j) sums[j] = small.cleared(sums[j]);
    emit(strip, t, sums);
  }

  // Sums that one half may give are large enough for several to be multiplied, and share one log.
  void multiply(const Strip& strip, int64_t t) {
    constexpr int kFactors = 8;
    static_assert(kSmallestCoarseSum >= 0x1p-15, "eight such factors must make a normal number");
    const int64_t s = number(strip);
    Band *products = products_.line(s), *sums = sums_.line();
    for (int64_t j = 0; j < p_.outputs; ++j) products[j] = products[j] * sums[j];
    for (int64_t v = 0; v < leaves_.output_vectors; ++v)
      tops_[s][v] += leaves_.top[t][v], bottoms_[s][v] += leaves_.bottom[t][v];
    if (++pending_[s] == kFactors) settle(strip);
  }

  void settle(const Strip& strip) {
    const int64_t s = number(strip);
    take_logs(strip, products_.line(s), tops_[s], bottoms_[s]);
    emit(strip, 0, products_.line(s));
    std::fill_n(products_.line(s)->at, p_.outputs * kBand, splat(1));
    std::fill_n(tops_[s], leaves_.output_vectors, Vec{});
    std::fill_n(bottoms_[s], leaves_.output_vectors, Vec{});
    pending_[s] = 0;
  }

  void take_logs(const Strip& strip, Band* sums, const Vec* top, const Vec* bottom) const {
    Band of_label{};
    for (int r = 0; p_.label && r < kStrip; ++r)
      reals(of_label.at)[r] = reals(bottom)[labels(strip)[r]];
    for (int64_t j = 0; j < p_.outputs; ++j)
      sums[j] = log(sums[j]) + (all(reals(top)[j]) - of_label);
  }

  TREEATTN_INLINE void emit(const Strip& strip, int64_t t, const Band* values) const {
    if (!p_.join) return strip.store<false>(p_, values, group_.first_tree + t, outputs_.out);
    Band* joined = joined_.line(number(strip));
    for (int64_t j = 0; j < p_.outputs; ++j) joined[j] = joined[j] + values[j];
  }

  void add_shares(int64_t tree) const {
    for (int64_t l = 0; l < count_; l += kLanes) {
      Vec square[kLanes];
#pragma GCC unroll 16
      for (int j = 0; j < kLanes; ++j) square[j] = shares_[0][l + j];
      add_to(outputs_.share + tree * count_ + l, max(Vec{}, sum_each(square)) / Real(p_.rows),
             count_ - l);
    }
  }

  const Outputs<Real>& outputs_;
  const Plane shares_;  // of one tree, over the tile
  // For each of the task's strips: the sum over the trees so far, and what is yet to be added to
  // it.
  const Bands joined_;
  std::vector<int> pending_;
  const Bands products_;
  const Plane tops_, bottoms_;
};

}  // namespace
}  // namespace treeattn::cpu
