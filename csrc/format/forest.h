// A model's parts as plain vectors. python/treeattn/model/forest.py and stages.py give their
// meaning.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "treeattn/model.h"

namespace treeattn {

struct Linear {
  std::vector<int32_t> columns, exponent, offset, fill, gain;  // [inputs]
  std::vector<int32_t> weights;                                // [outputs, taps, inputs]
  std::vector<int32_t> bias, shift;                            // [outputs]
  Activation activation = Activation::none;
};

struct Filters {
  std::vector<int32_t> exponent, offset;  // [channels]
  std::vector<Filter> bank;
};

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

    // The one output that it adds to, or -1 if there are several.
    int32_t lone_output() const {
      const size_t outputs = leaves.size() / (nodes.size() + 1);
      int32_t found = -1;
      for (size_t at = 0; at < leaves.size(); ++at) {
        const auto output = static_cast<int32_t>(at % outputs);
        if (leaves[at] != 0 && found >= 0 && found != output) return -1;
        if (leaves[at] != 0) found = output;
      }
      return found < 0 ? 0 : found;
    }
  };

  Task task;
  uint32_t n_columns;
  std::vector<Test> conditions;
  std::vector<Tree> trees;
  std::vector<int32_t> bias;
  std::vector<float> unit;
  std::vector<double> origin;
  Linear projection;
  std::vector<int32_t> ramp_weights;  // [ramps, outputs]
  int32_t ramp_scale = 1;

  size_t n_ramps() const { return ramp_weights.empty() ? 0 : ramp_weights.size() / bias.size(); }
};

struct Stage {
  Operation operation;
  bool reads_input, adds;
  std::optional<Window> window;  // or else all of the source
  Linear linear;
  Filters filters;
  Forest forest;       // of whose task, units and origins only the network's count
  Map source, target;  // which `decode` works out
};

struct Network {
  Task task;
  Map input;
  std::vector<Stage> stages;
  std::vector<float> unit;
  std::vector<double> origin;
  bool votes = false;

  bool is_one_forest() const {
    return stages.size() == 1 && stages[0].operation == Operation::trees && input.places() == 1 &&
           !stages[0].window;
  }
};

// Drops the repeats of a chain's last slot, with which short chains may be padded.
inline void drop_padding(std::vector<Slot>& chain) {
  const auto same = [](Slot a, Slot b) {
    return a.condition == b.condition && a.negate == b.negate && a.boundary == b.boundary;
  };
  while (chain.size() > 1 && same(chain.back(), chain[chain.size() - 2])) chain.pop_back();
}

// The smallest bytes found for a network. What cannot change a score is left out: unused
// conditions and projections, switched-off slots, and nodes that always go right.
// Throws std::invalid_argument for one whose parts do not fit together.
std::vector<uint8_t> encode(const Network& network);

// Each tree's nodes and leaves come in level order.
Network decode(const Model& model);

}  // namespace treeattn
