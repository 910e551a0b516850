// A hardened node's chain `z_0 op (z_1 op (... op TRUE))`, and the two searches for a good one.
//
// A chain is a decision list. A slot followed by OR sends a row right where it holds, a slot
// followed by AND sends it left where it fails, and the rows that pass every slot go right.
#pragma once

#include <functional>
#include <random>
#include <vector>

#include "refine/boolean/rows.h"

namespace treeattn::boolean {

// The rows whose `input` has `value` leave the chain here.
struct Exit {
  int input;
  bool value;
  bool right;
};

// The rows that pass every slot go to the side that the last slot does not name.
using Chain = std::vector<Exit>;

bool goes_right(const Chain& chain, const TruthTable& rows, int row);
Mask goes_right(const Chain& chain, const TruthTable& rows);

// Meters a search in steps rather than seconds, so that a seed gives one result on any machine.
class Meter {
 public:
  // `poll` is called now and then, and may throw to end the search.
  explicit Meter(std::function<void()> poll) : poll_(std::move(poll)) {}

  void spend(double steps) {
    spent_ += steps;
    if (spent_ < next_poll_) return;
    next_poll_ = spent_ + 2e7;
    poll_();
  }
  double spent() const { return spent_; }

 private:
  std::function<void()> poll_;
  double spent_ = 0, next_poll_ = 0;
};

using Random = std::mt19937_64;

// In [0, 1). The standard's distributions differ between libraries; its generators do not.
inline double uniform(Random& random) { return double(random() >> 11) * 0x1p-53; }

// How a beam search looks for a split.
struct Beam {
  int slots;
  int width;
  double penalty;  // the bits of entropy that a slot must remove
  double noise;    // each gain is scaled at random by up to this share
};

// The bits mended by sending a set of rows right instead of left, from its Counts.
std::int64_t pull(const int* counts, int n_planes);

// The chain that best purifies `rows`; empty only if no input tells any two of them apart.
Chain find_split(const TruthTable& rows, const Beam& beam, Random& random, Meter& meter);

// Coordinate descent on the slots. Each output of `sides` is off for the rows that are better
// left and on for those that are better right. It minimises `rows on their worse side +
// slot_penalty * slots`, and is empty where all the rows are best sent one way.
Chain descend(Chain chain, const TruthTable& sides, int slots, double slot_penalty, Random& random,
              Meter& meter);

}  // namespace treeattn::boolean
