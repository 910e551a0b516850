// Exact coordinate descent on complete hard trees whose scores add. It sees pointers and sizes.
// B rows, X inputs, T trees, N nodes, K slots, L leaves, V outputs; every array is contiguous.
#pragma once

#include <cstdint>

namespace treeattn::polish {

constexpr int kMostSlots = 16;

enum class Loss {
  classes,  // cross-entropy; the target [B] is a class index
  bits,     // cross-entropy of each logit; the target [B, V] is a probability, or NaN for any
  values,   // half the squared error; the target is [B, V]
};

struct Rows {
  int64_t count, columns, inputs;
  const uint8_t* codes;   // [B, columns]
  const int32_t* ranges;  // [X, 3]: input i holds where low_i <= codes[column_i] <= high_i
  Loss loss;
  const float* target;
  const float* weight;  // [B]
};

// Nodes are in heap order. A node whose boundary bits are all clear always goes right.
struct Trees {
  int64_t count, nodes, slots, outputs;
  int32_t* input;     // [T, N, K]
  bool* negate;       // [T, N, K]
  bool* boundary;     // [T, N, K]
  int32_t* levels;    // [T, L, V], from `lowest` to `highest`
  const float* step;  // [T, V]: a leaf adds its level times this
  const float* bias;  // [V]
  int32_t lowest, highest;
};

// In nats, summed over the rows. Squared errors are divided by their mean at the start.
struct Prices {
  double change;  // what a change of a slot or of a leaf value must gain; infinite to only prune
  double keep;    // what a slot must be worth to stay switched on
};

// Called now and then between two trees. If it throws, the trees so far stay polished.
using Pause = void (*)();

// Visits each slot and leaf value once, and gives it its best setting with all others fixed.
namespace baseline {
void sweep(const Rows& rows, const Trees& trees, Prices prices, uint32_t seed, Pause pause);
}
namespace avx2 {
void sweep(const Rows& rows, const Trees& trees, Prices prices, uint32_t seed, Pause pause);
}

}  // namespace treeattn::polish
