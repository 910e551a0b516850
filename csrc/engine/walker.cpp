#include "engine/walker.h"

#include <algorithm>
#include <cmath>
#include <type_traits>

#include "engine/keys.h"

namespace treeattn {
namespace {

constexpr size_t kWalksAtOnce = 32;
constexpr uint32_t kMostSlots = 6;  // of a node; a longer chain takes several

typedef int16_t __attribute__((may_alias)) Level;

template <uint32_t kCount>
using Slots = std::integral_constant<uint32_t, kCount>;

}  // namespace

Walker::Walker(const Forest& forest)
    : projection_(forest.projection),
      weights_(projection_.weights.begin(), projection_.weights.end()),
      n_ramps_(forest.n_ramps()),
      ramp_scale_(forest.ramp_scale),
      bias_(forest.bias),
      rows_at_once_(kWalksAtOnce / (forest.trees.size() + 1) + 1) {
  const std::vector<Range> conditions = ranges(forest);
  choose_slots(forest);
  for (size_t v = 0; v < bias_.size(); ++v) {
    for (size_t r = 0; r < n_ramps_; ++r)
      ramp_weights_.push_back(forest.ramp_weights[r * bias_.size() + v]);
  }
  cycles_ = 30.0 + 2.0 * columns_.size() + 0.2 * (weights_.size() + ramp_weights_.size()) +
            10.0 * (projection_.columns.size() + projection_.bias.size());
  for (const Forest::Tree& tree : forest.trees) add_tree(tree, conditions);
}

// The number that takes the fewest cycles, if each chain is read to its end.
void Walker::choose_slots(const Forest& forest) {
  size_t cycles[kMostSlots] = {};
  for (const Forest::Tree& tree : forest.trees) {
    for (const Forest::Node& node : tree.nodes) {
      for (size_t k = 1; k <= kMostSlots; ++k)
        cycles[k - 1] += (node.chain.size() + k - 1) / k * (5 + 2 * k);
    }
  }
  n_slots_ = 1 + (std::min_element(cycles, cycles + kMostSlots) - cycles);
}

std::vector<Walker::Range> Walker::ranges(const Forest& forest) {
  for (const Forest::Test& test : forest.conditions) {
    if (test.kind != kProjected) columns_.push_back(test.feature);
  }
  std::sort(columns_.begin(), columns_.end());
  columns_.erase(std::unique(columns_.begin(), columns_.end()), columns_.end());
  std::vector<Range> result;
  for (const Forest::Test& test : forest.conditions) {
    if (test.kind == kProjected) {
      const auto low = static_cast<uint32_t>(static_cast<int32_t>(test.value) + 1);
      result.push_back({test.feature, low, INT32_MAX - low});
      continue;
    }
    const auto place = std::lower_bound(columns_.begin(), columns_.end(), test.feature);
    const auto at = static_cast<uint32_t>(projection_.bias.size() + (place - columns_.begin()));
    const KeyRange range = range_of(test);
    result.push_back({at, range.low, range.span});
  }
  return result;
}

void Walker::add_tree(const Forest::Tree& tree, const std::vector<Range>& conditions) {
  const auto first_node = static_cast<int32_t>(nodes_.size());
  const auto first_leaf = static_cast<int32_t>(values_.size() / bias_.size());
  if (!tree.nodes.empty()) {
    starts_.push_back({uint32_t(first_node), 0, static_cast<uint32_t>(first_leaves_.size())});
  }
  first_leaves_.push_back(first_leaf);
  nodes_.resize(nodes_.size() + tree.nodes.size());  // the chains' later parts follow
  for (size_t n = 0; n < tree.nodes.size(); ++n) {
    const auto& [children, chain] = tree.nodes[n];
    const auto place = [&](int32_t child) {
      return child < 0 ? child - first_leaf : child + first_node;
    };
    for (size_t at = first_node + n, first = 0;; first += n_slots_) {
      Node node = {0, {place(children[0]), place(children[1]), place(children[1])}};
      slots_.resize(nodes_.size() * n_slots_);
      for (size_t k = 0; k < n_slots_; ++k) {
        const Slot slot = first + k < chain.size() ? chain[first + k] : Slot{0, false, false};
        const auto [key, low, span] = conditions[slot.condition];
        slots_[at * n_slots_ + k] =
            slot.negate ? Range{key, low + span + 1, ~span - 1} : Range{key, low, span};
        node.boundary = node.boundary << 1 | slot.boundary;
      }
      nodes_[at] = node;
      if (first + n_slots_ >= chain.size()) break;
      at = nodes_[at].children[1] = static_cast<int32_t>(nodes_.size());
      nodes_.emplace_back();
    }
  }
  for (const int32_t value : tree.leaves) values_.push_back(tree.scale * value);
  cycles_ += std::log2(tree.nodes.size() + 1.0) * (5 + 2 * n_slots_) + 2 + 0.3 * bias_.size();
}

size_t Walker::scratch_size() const {
  return rows_at_once_ * (n_keys() + 4 * width()) + projection_.columns.size();
}

void Walker::write_keys(const float* row, uint32_t* keys, uint32_t* scratch) const {
  Level* levels = reinterpret_cast<Level*>(scratch);
  const Linear& p = projection_;
  const size_t inputs = p.columns.size(), projections = p.bias.size();
  for (size_t i = 0; i < inputs; ++i) {
    levels[i] = quantize(float_bits(row[p.columns[i]]), p.exponent[i], p.offset[i], p.fill[i]);
  }
  for (size_t j = 0; j < projections; ++j) {
    int32_t sum = p.bias[j];
    for (size_t i = 0; i < inputs; ++i) sum += weights_[j * inputs + i] * levels[i];
    *keys++ = sum >> p.shift[j];
  }
  for (const uint32_t column : columns_) *keys++ = key_of(row[column]);
}

// All walks take a step in turn, and those that reach a leaf drop out.
template <typename Count>
void Walker::descend(Count n_slots, const uint32_t* keys, Walk* walks, Walk* end,
                     uint32_t* reached) const {
  const Node* nodes = nodes_.data();
  const Range* slots = slots_.data();
  for (Walk* kept = walks; end != walks; end = kept, kept = walks) {
    for (const Walk* next = walks; next != end; ++next) {
      const Walk walk = *next;
      const uint32_t* own = keys + walk.keys;
      const Range* slot = slots + size_t{walk.node} * n_slots;
      uint32_t z = 0;
      for (size_t k = 0; k < n_slots; ++k) {
        z += z + (own[slot[k].key] - slot[k].low <= slot[k].span);
      }
      const Node& node = nodes[walk.node];
      const auto child = uint32_t(node.children[(z >= node.boundary) + (z > node.boundary)]);
      reached[walk.result] = ~child;
      *kept = {child, walk.keys, walk.result};
      kept += ~child >> 31;
    }
  }
}

const uint32_t* Walker::reach(const float* const* rows, size_t count, uint32_t* scratch) const {
  const size_t stride = width();
  uint32_t* keys = scratch;
  uint32_t* reached = keys + count * n_keys();
  Walk* walks = reinterpret_cast<Walk*>(reached + count * stride);
  Walk* end = walks;
  for (size_t r = 0; r < count; ++r) {
    const auto own = static_cast<uint32_t>(r * n_keys()), first = static_cast<uint32_t>(r * stride);
    write_keys(rows[r], keys + own, reached + 4 * count * stride);
    Level* heights = reinterpret_cast<Level*>(
        std::copy(first_leaves_.begin(), first_leaves_.end(), reached + first));
    for (size_t j = 0; j < n_ramps_; ++j) heights[j] = ramp_height(keys[own + j]);
    for (const Walk start : starts_) *end++ = {start.node, own, first + start.result};
  }
  const auto unrolled = [&](auto... counts) {
    return ((n_slots_ == counts && (descend(counts, keys, walks, end, reached), true)) || ...);
  };
  unrolled(Slots<1>(), Slots<2>(), Slots<3>(), Slots<4>(), Slots<5>(), Slots<kMostSlots>());
  return reached;
}

void Walker::score(const uint32_t* reached, int32_t* __restrict scores) const {
  const size_t outputs = bias_.size(), trees = first_leaves_.size();
  const int32_t* values = values_.data();
  std::copy(bias_.begin(), bias_.end(), scores);
  const Level* heights = reinterpret_cast<const Level*>(reached + trees);
  for (size_t v = 0; n_ramps_ && v < outputs; ++v) {
    int32_t sum = 0;
    for (size_t j = 0; j < n_ramps_; ++j) sum += ramp_weights_[v * n_ramps_ + j] * heights[j];
    scores[v] += ramp_scale_ * sum;
  }
  if (outputs == 1) {
    for (size_t t = 0; t < trees; ++t) scores[0] += values[reached[t]];
    return;
  }
  for (size_t t = 0; t < trees; ++t) {
    for (size_t v = 0; v < outputs; ++v) scores[v] += values[reached[t] * outputs + v];
  }
}

void Walker::leaves(const uint32_t* reached, int32_t* leaves) const {
  for (size_t t = 0; t < first_leaves_.size(); ++t) leaves[t] = reached[t] - first_leaves_[t];
}

}  // namespace treeattn
