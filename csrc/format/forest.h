// A model's parts as plain vectors. python/treeattn/model/forest.py gives their meaning.
#pragma once

#include <cstdint>
#include <vector>

#include "treeattn/model.h"

namespace treeattn {

struct Forest {
  struct Test {
    Kind kind;
    uint32_t feature;  // a column, or a projection
    float value;
    bool if_missing;
  };

  struct Node {
    int32_t children[2];  // a later node, or ~leaf
    std::vector<Slot> chain;
  };

  struct Tree {
    std::vector<Node> nodes;
    std::vector<int32_t> leaves;  // [nodes + 1, outputs]
    int32_t scale;
  };

  struct Projection {
    std::vector<int32_t> columns, exponent, offset, fill;  // [inputs]
    std::vector<int32_t> weights;                          // [projections, inputs]
    std::vector<int32_t> bias, shift;                      // [projections]
  };

  Task task;
  uint32_t n_columns;
  std::vector<Test> conditions;
  std::vector<Tree> trees;
  std::vector<int32_t> bias;
  std::vector<float> unit;
  std::vector<double> origin;
  Projection projection;
};

// Drops the repeats of a chain's last slot, with which short chains may be padded.
inline void drop_padding(std::vector<Slot>& chain) {
  const auto same = [](Slot a, Slot b) {
    return a.condition == b.condition && a.negate == b.negate && a.boundary == b.boundary;
  };
  while (chain.size() > 1 && same(chain.back(), chain[chain.size() - 2])) chain.pop_back();
}

// The smallest bytes found for a forest. What cannot change a score is left out: unused
// conditions and projections, switched-off slots, and nodes that always go right.
// Throws std::invalid_argument for a forest whose parts do not fit together.
std::vector<uint8_t> encode(const Forest& forest);

// Each tree's nodes and leaves come in level order.
Forest decode(const Model& model);

}  // namespace treeattn
