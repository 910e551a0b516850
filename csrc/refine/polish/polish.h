// Exact coordinate descent on complete hard trees whose scores add.
// B rows, X inputs, T trees, N nodes, K slots, L leaves, V outputs; every array is contiguous.
#pragma once

#include <cstdint>

#include "format/forest.h"
#include "simd/dispatch.h"

namespace treeattn::polish {

constexpr int kMaxSlots = 16;

// The loss of classes is the cross-entropy of an index [B]; of bits, that of each logit for a
// probability [B, V], or NaN for any; and of values, half the squared error [B, V].
struct Rows {
  int64_t count, columns, inputs;
  const uint8_t* codes;   // [B, columns]
  const int32_t* ranges;  // [X, 3]: input i holds where low_i <= codes[column_i] <= high_i
  Task task;
  const float* target;
  const float* weight;  // [B]
};

// The range of a leaf's values.
struct Levels {
  int32_t lowest, highest;
};

// In nats, summed over the rows. Squared errors are divided by their mean at the start.
struct MinGains {
  double change;  // what a change of a slot or of a leaf value must gain; infinite to only prune
  double keep;    // what a slot must be worth to stay switched on
};

// Called now and then between two trees. If it throws, the trees so far stay polished.
using Pause = void (*)();

// Visits each slot and leaf value once, and gives it its best setting with all others fixed.
// The trees are complete and alike in shape, with nodes in heap order, and their conditions are the
// inputs. A node whose boundary bits are all clear always goes right.
TREEATTN_FOR_EACH_ISA(void sweep(const Rows& rows, Forest& forest, Levels levels, MinGains gains,
                                 uint32_t seed, Pause pause);)

}  // namespace treeattn::polish
