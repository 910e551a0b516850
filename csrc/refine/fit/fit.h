// Two learners that add to the scores that some rows already have: ramps, and greedy trees.
// B rows, V outputs, I inputs, R ramps; every array is contiguous.
#pragma once

#include <cstdint>
#include <vector>

#include "simd/dispatch.h"
#include "treeattn/model.h"

namespace treeattn::fit {

// The loss of classes is the cross-entropy of the softmax, and that of bits is each logit's. For
// values it is half the squared error.
struct Rows {
  int64_t count, outputs;
  Task task;
  const float* target;  // [B, V]: probabilities, or values
  const float* weight;  // [B]
  const float* scores;  // [B, V]
};

// scores += second . max(first . (x, 1), 0) + bias, where x = (levels - centre) / spread.
struct Ramps {
  int64_t count, inputs;
  const int8_t* levels;  // [B, I]
  const float* centre;   // [I]
  float spread;
  float *first, *second, *bias;  // [I + 1, R], [V, R] and [V]
  float* losses;                 // the mean squared error of each batch
  float steps[2];                // of which each layer's weights end as whole multiples
};

struct Descent {
  int64_t steps;
  float rate, decay;  // of AdamW
  float second;       // multiplies the second layer's rate
  float noise;        // the deviation that is added to x
  int bits;           // of a weight
  uint32_t seed;
};

// Each column has codes from 0 up to its count of bins. Those of a category are split into sets,
// of which 0 is never a member, and the others at a threshold.
struct Bins {
  int64_t columns;
  const uint8_t* codes;  // [B, columns]
  const int32_t* counts;
  const bool* categorical;
};

struct Growth {
  int32_t leaves, min_rows;
  float ridge;         // added to each leaf's curvature
  float price;         // what a split must gain for each code that it names
  float row_share;     // that choose the splits
  float column_share;  // that a tree may read
  uint32_t seed;
};

// Goes right where the column's code is one of `codes`; or if it is ordered, at least that one.
struct Split {
  int32_t column, children[2];  // a later split, or ~leaf
  std::vector<uint8_t> codes;
};

struct GreedyTree {
  std::vector<Split> splits;
  std::vector<double> leaves;  // [splits + 1, V]: a Newton step on all of the leaf's rows
  float loss;                  // the mean squared error before the tree
};

using Pause = void (*)();  // called now and then, and may throw

TREEATTN_FOR_EACH_ISA(
    // Trains the weights in place.
    void descend(const Rows& rows, Ramps& ramps, Descent descent, Pause pause);
    // Splits the leaf that gains most, until there are enough. Writes the leaf of each row.
    GreedyTree grow(const Rows& rows, const Bins& bins, Growth growth, int32_t* reached);)

}  // namespace treeattn::fit
