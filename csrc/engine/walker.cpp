#include "engine/walker.h"

#include <algorithm>
#include <cmath>
#include <type_traits>

#include "engine/keys.h"

namespace treeattn {

template <uint32_t kCount>
using Slots = std::integral_constant<uint32_t, kCount>;

Walker::Walker(const Forest& forest)
    : projection_(forest.projection),
      weights_(projection_.weights.begin(), projection_.weights.end()),
      bias_(forest.bias) {
  add_conditions(forest);
  for (const Forest::Tree& tree : forest.trees) {
    for (const Forest::Node& node : tree.nodes) {
      n_slots_ = std::max(n_slots_, static_cast<uint32_t>(node.chain.size()));
    }
  }
  cycles_ = 50.0 + 2.0 * columns_.size() + 2.0 * conditions_.size() + 0.2 * weights_.size() +
            10.0 * (projection_.columns.size() + projection_.bias.size());
  for (const Forest::Tree& tree : forest.trees) add_tree(tree);
}

void Walker::add_conditions(const Forest& forest) {
  for (const Forest::Test& test : forest.conditions) {
    if (test.kind != kProjected) columns_.push_back(test.feature);
  }
  std::sort(columns_.begin(), columns_.end());
  columns_.erase(std::unique(columns_.begin(), columns_.end()), columns_.end());
  for (const Forest::Test& test : forest.conditions) {
    if (test.kind == kProjected) {
      const auto low = static_cast<uint32_t>(static_cast<int32_t>(test.value) + 1);
      conditions_.push_back({test.feature, low, INT32_MAX - low});
      continue;
    }
    const auto place = std::lower_bound(columns_.begin(), columns_.end(), test.feature);
    const auto at = static_cast<uint32_t>(projection_.bias.size() + (place - columns_.begin()));
    const KeyRange range = range_of(test);
    conditions_.push_back({at, range.low, range.span});
  }
}

void Walker::add_tree(const Forest::Tree& tree) {
  const auto first_node = static_cast<int32_t>(nodes_.size());
  const auto first_leaf = static_cast<int32_t>(leaves_.size());
  tree.nodes.empty() ? lone_leaves_.push_back(first_leaf) : roots_.push_back(first_node);
  std::vector<uint32_t> depths(tree.nodes.size(), 1);
  for (size_t n = 0; n < tree.nodes.size(); ++n) {
    const std::vector<Slot>& chain = tree.nodes[n].chain;
    Node node{};
    for (size_t k = 0; k < n_slots_; ++k) {
      const Slot slot = k < chain.size() ? chain[k] : Slot{0, false, false};
      slots_.push_back(slot.condition);
      node.negate = node.negate << 1 | slot.negate;
      node.boundary = node.boundary << 1 | slot.boundary;
    }
    for (const int turn : {0, 1}) {
      const int32_t child = tree.nodes[n].children[turn];
      node.children[turn] = child < 0 ? child - first_leaf : child + first_node;
      if (child >= 0) depths[child] = depths[n] + 1;
    }
    nodes_.push_back(node);
  }
  for (size_t leaf = 0; leaf <= tree.nodes.size(); ++leaf) {
    leaves_.push_back({n_trees_, static_cast<int32_t>(leaf)});
  }
  for (const int32_t value : tree.leaves) values_.push_back(tree.scale * value);
  ++n_trees_;
  longest_walk_ += depths.empty() ? 0 : *std::max_element(depths.begin(), depths.end());
  cycles_ += std::log2(tree.nodes.size() + 1.0) * (5 + n_slots_) + 2 + 0.3 * bias_.size();
}

size_t Walker::scratch_size() const {
  return projection_.bias.size() + columns_.size() + projection_.columns.size() +
         conditions_.size() + longest_walk_ + n_trees_ + 2;
}

void Walker::project(const float* row, uint32_t* keys, uint32_t* scratch) const {
  typedef int16_t __attribute__((may_alias)) Level;
  Level* levels = reinterpret_cast<Level*>(scratch);
  const Forest::Projection& p = projection_;
  const size_t inputs = p.columns.size(), projections = p.bias.size();
  for (size_t i = 0; i < inputs; ++i) {
    levels[i] = quantize(float_bits(row[p.columns[i]]), p.exponent[i], p.offset[i], p.fill[i]);
  }
  for (size_t j = 0; j < projections; ++j) {
    int32_t sum = p.bias[j];
    for (size_t i = 0; i < inputs; ++i) sum += weights_[j * inputs + i] * levels[i];
    keys[j] = sum >> p.shift[j];
  }
}

// All trees advance together through one queue, so their loads overlap.
template <typename Count>
void Walker::descend(Count n_slots, const uint32_t* holds, uint32_t* queue,
                     uint32_t* reached) const {
  const Node* nodes = nodes_.data();
  const uint32_t* slots = slots_.data();
  for (uint32_t* tail = std::copy(roots_.begin(), roots_.end(), queue); queue != tail; ++queue) {
    const size_t at = *queue;
    uint64_t z = 0;
    for (size_t k = 0; k < n_slots; ++k) z = 2 * z + holds[slots[at * n_slots + k]];
    const int32_t child = nodes[at].children[(z ^ nodes[at].negate) >= nodes[at].boundary];
    const uint32_t is_leaf = static_cast<uint32_t>(child) >> 31;
    *tail = child;
    tail += 1 - is_leaf;
    *reached = ~child;
    reached += is_leaf;
  }
}

// Returns one leaf of each tree, in no particular order.
const uint32_t* Walker::reach(const float* row, uint32_t* scratch) const {
  uint32_t* keys = scratch;
  uint32_t* holds = keys + projection_.bias.size() + columns_.size();
  uint32_t* queue = holds + conditions_.size();
  uint32_t* reached = queue + longest_walk_ + 1;
  project(row, keys, reached + n_trees_ + 1);
  uint32_t* key = keys + projection_.bias.size();
  for (const uint32_t column : columns_) *key++ = key_of(row[column]);
  uint32_t* hold = holds;
  for (const Range range : conditions_) *hold++ = keys[range.key] - range.low <= range.span;

  uint32_t* rest = std::copy(lone_leaves_.begin(), lone_leaves_.end(), reached);
  const auto unrolled = [&](auto... counts) {
    return ((n_slots_ == counts && (descend(counts, holds, queue, rest), true)) || ...);
  };
  unrolled(Slots<1>(), Slots<2>(), Slots<3>(), Slots<4>(), Slots<5>(), Slots<6>(), n_slots_);
  return reached;
}

void Walker::score(const float* row, int32_t* __restrict scores, uint32_t* scratch) const {
  const uint32_t* reached = reach(row, scratch);
  const size_t outputs = bias_.size(), trees = n_trees_;
  const int32_t* values = values_.data();
  std::copy(bias_.begin(), bias_.end(), scores);
  if (outputs == 1) {
    for (size_t t = 0; t < trees; ++t) scores[0] += values[reached[t]];
    return;
  }
  for (size_t t = 0; t < trees; ++t) {
    for (size_t v = 0; v < outputs; ++v) scores[v] += values[reached[t] * outputs + v];
  }
}

void Walker::leaves(const float* row, int32_t* leaves, uint32_t* scratch) const {
  const uint32_t* reached = reach(row, scratch);
  for (size_t t = 0; t < n_trees_; ++t)
    leaves[leaves_[reached[t]].tree] = leaves_[reached[t]].index;
}

}  // namespace treeattn
