// What `encode` refuses before it writes. Each throws std::invalid_argument with the cause.
#pragma once

#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <string>

#include "format/forest.h"

namespace treeattn {

inline void require(bool holds, const char* rule) {
  if (!holds) throw std::invalid_argument(std::string("invalid model: ") + rule);
}

inline void check_tree(const Forest::Tree& tree, const Forest& forest) {
  const auto n = static_cast<int32_t>(tree.nodes.size());
  require(tree.leaves.size() == (n + 1) * forest.bias.size(),
          "a tree of n nodes needs leaves of shape [n + 1, outputs]");
  require(tree.scale >= 1 && tree.scale <= 255, "a tree's scale must be from 1 to 255");
  std::vector<bool> taken(2 * n + 1);
  for (int32_t node = 0; node < n; ++node) {
    for (const int32_t child : tree.nodes[node].children) {
      require(child < 0 ? ~child <= n : child > node && child < n,
              "a child must be a later node or one of the tree's leaves");
      require(!taken[n + 1 + child], "a node or leaf has two parents");
      taken[n + 1 + child] = true;
    }
    require(tree.nodes[node].chain.size() <= kMaxChain, "a node has more than 1,024 slots");
    for (const Slot& slot : tree.nodes[node].chain) {
      require(slot.condition < forest.conditions.size(), "a slot's condition does not exist");
    }
  }
}

inline void check_condition(const Forest::Test& test, const Forest& forest) {
  const bool projected = test.kind == kProjected;
  require(test.feature < (projected ? forest.projection.bias.size() : forest.n_columns),
          "a condition's feature does not exist");
  require(test.kind == kMissing || !std::isnan(test.value), "a condition's value is NaN");
  require(!projected || (test.value == std::floor(test.value) && std::abs(test.value) <= 0x1p24f),
          "a projection's threshold must be a whole number of at most 2**24 in size");
}

inline void check(const Linear& p, size_t taps) {
  const size_t inputs = p.columns.size();
  require(p.exponent.size() == inputs && p.offset.size() == inputs && p.fill.size() == inputs &&
              p.gain.size() == inputs && p.shift.size() == p.bias.size() &&
              p.weights.size() == taps * inputs * p.bias.size(),
          "a Linear's arrays disagree in shape, or with its window");
  require(taps * inputs <= kMaxWidth && p.bias.size() <= kMaxWidth,
          "a Linear has more than 65,536 outputs, or terms in a sum");
}

inline void check(const Forest& forest) {
  const Linear& p = forest.projection;
  check(p, 1);
  require(p.activation == Activation::none &&
              std::count(p.gain.begin(), p.gain.end(), kFullGain) == ptrdiff_t(p.gain.size()),
          "a forest's projection has neither gains nor an activation");
  require(forest.n_ramps() <= p.bias.size() &&
              forest.n_ramps() * forest.bias.size() == forest.ramp_weights.size(),
          "each ramp needs a projection, and a weight for each output");
  require(forest.ramp_scale >= 1 && forest.ramp_scale <= 255,
          "the ramps' scale must be from 1 to 255");
  for (const Forest::Tree& tree : forest.trees) check_tree(tree, forest);
}

inline void check(const Network& network) {
  const size_t outputs = network.unit.size();
  const Map input = network.input;
  require(double(input.height) * input.width * input.channels <= kMaxColumns,
          "it has more than 1,048,576 columns");
  require(outputs >= 1 && outputs <= kMaxWidth, "it must have from 1 to 65,536 outputs");
  require(!network.stages.empty() && network.stages.size() <= kMaxStages,
          "it must have from 1 to 256 stages");
  require(!network.votes || (network.task == Task::classes && outputs > 1),
          "votes need a score for each class");
  require(network.origin.size() == outputs, "unit and origin must have the same length");
  for (size_t v = 0; v < outputs; ++v) {
    require(
        network.unit[v] > 0 && std::isfinite(network.unit[v]) && std::isfinite(network.origin[v]),
        "units must be positive and finite, and origins finite");
    require(
        network.task == Task::values || (network.unit[v] == network.unit[0] && !network.origin[v]),
        "classes and bits need equal units and zero origins");
  }
}

}  // namespace treeattn
