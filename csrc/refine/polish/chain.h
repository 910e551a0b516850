// A node's chain of slots on the rows that reach it, and the search for its best slots.
#pragma once

#include <vector>

#include "refine/polish/truths.h"

namespace treeattn::polish {
namespace {

// An OR slot that holds decides for the right, and an AND slot that fails for the left. A row's
// `deciders` have a bit for each slot that would decide, and one for the end, which goes right.
class Chain {
 public:
  Chain(const std::vector<Slot>& slots, const Truths& truths)
      : slots_(static_cast<int>(slots.size())) {
    for (int k = 0; k < slots_; ++k) {
      truths_[k] = truths.of_input(slots[k].condition);
      flips_ |= uint32_t(slots[k].negate != slots[k].boundary) << k;
      rights_ ^= uint32_t(slots[k].boundary) << k;
    }
  }

  int slots() const { return slots_; }
  // The slots up to the last AND. Those after it send every row right.
  int length() const { return ~rights_ ? 32 - __builtin_clz(~rights_) : 0; }
  bool right_at(int k) const { return rights_ >> k & 1; }
  bool right(uint32_t deciders) const { return right_at(__builtin_ctz(deciders)); }

  uint32_t deciders(uint32_t row) const {
    uint32_t holds = 1;
    for (int k = slots_ - 1; k >= 0; --k)
      holds = 2 * holds + (truths_[k][row / 64] >> row % 64 & 1);
    return holds ^ flips_;
  }

  // For 64 rows at once.
  uint64_t rights(int64_t word) const {
    uint64_t right = ~uint64_t{0};
    for (int k = slots_ - 1; k >= 0; --k) {
      const uint64_t decides = truths_[k][word] ^ -uint64_t(flips_ >> k & 1);
      right = right_at(k) ? right | decides : right & ~decides;
    }
    return right;
  }

 private:
  int slots_;
  const uint64_t* truths_[kMaxSlots];
  uint32_t flips_ = 0, rights_ = ~0u;
};

// AND sends a row right if the slot and the rest of the chain hold, and OR if either does. So rows
// are grouped by the slot that decides them and by the verdict of the slots after that one. Each
// group's sums by input then weigh every input, negation and boundary bit in every slot.
class Tally {
 public:
  Tally(const Truths& truths, int64_t inputs, int64_t slots)
      : truths_(truths),
        inputs_(inputs),
        bins_(truths.bins()),
        groups_(2 * slots + 2),
        sums_(groups_.size() * bins_),
        merged_(2 * bins_),
        inside_(inputs) {}

  void clear() {
    std::fill(sums_.begin(), sums_.end(), 0);
    for (Group& group : groups_) group.count = 0, group.total = 0;
  }

  // `extra` is what the row loses by going right.
  void add(const Chain& chain, int32_t row, uint32_t deciders, float extra) {
    const uint32_t later = (deciders & (deciders - 1)) | 1u << chain.slots();
    const int index = 2 * __builtin_ctz(deciders) + chain.right(later);
    Group& group = groups_[index];
    group.rows[group.count] = row, group.extras[group.count] = extra;
    if (++group.count == kHeld) flush(index);
  }

  // The best setting of slot k, and about what it gains.
  std::pair<Slot, double> best(const Chain& chain, int k) {
    std::fill(merged_.begin(), merged_.end(), 0);
    double total[2] = {}, now = 0;
    for (int index = 2 * k; index < 2 * chain.slots() + 2; ++index) {
      flush(index);
      const bool right = chain.right_at(index / 2), rest = index / 2 == k ? index % 2 : right;
      total[rest] += groups_[index].total, now += right * groups_[index].total;
      for (int64_t i = 0; i < bins_; i += kLanes)
        add_to(&merged_[rest * bins_ + i], load(&sums_[index * bins_ + i]));
    }
    Slot best{};
    double least = kInfinity;
    for (const bool boundary : {true, false}) {
      float* inside = inside_.data();
      truths_.to_inputs(&merged_[boundary * bins_], inside);
      const auto [low, high] = std::minmax_element(inside, inside + inputs_);
      for (const bool negate : {false, true}) {
        const double sum = (negate ? total[boundary] - *high : *low) + !boundary * total[true];
        if (sum < least)
          least = sum, best = {uint32_t((negate ? high : low) - inside), negate, boundary};
      }
    }
    return {best, now - least};
  }

 private:
  static constexpr int kHeld = 64;
  struct Group {
    int32_t rows[kHeld];
    float extras[kHeld];
    int64_t count;
    double total;
  };

  void flush(int index) {
    Group& group = groups_[index];
    if (group.count == 0) return;
    truths_.add(group.rows, group.extras, group.count, &sums_[index * bins_]);
    for (int i = 0; i < group.count; ++i) group.total += group.extras[i];
    group.count = 0;
  }

  const Truths& truths_;
  const int64_t inputs_, bins_;
  std::vector<Group> groups_;
  std::vector<float> sums_, merged_;  // [groups, bins], [2, bins]
  std::vector<float> inside_;         // [X]
};

}  // namespace
}  // namespace treeattn::polish
