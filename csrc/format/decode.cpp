#include <algorithm>
#include <cmath>

#include "format/forest.h"

namespace treeattn {
namespace {

std::vector<int32_t> unpack(const uint8_t* data, Packed array, uint32_t count) {
  std::vector<int32_t> values(count);
  for (uint32_t i = 0; i < count; ++i) values[i] = array.signed_at(data, i);
  return values;
}

Linear decode_linear(const uint8_t* data, const PackedLinear& packed) {
  const uint32_t inputs = packed.n_inputs, outputs = packed.n_outputs;
  const uint32_t terms = packed.taps * inputs, width = outputs / packed.groups;
  std::vector<int32_t> weights(size_t{outputs} * terms), gain = unpack(data, packed.loss, inputs);
  for (uint32_t term = 0; term < terms; ++term) {
    const uint32_t first = term % inputs / (inputs / packed.groups) * width;
    for (uint32_t p = 0; p < width; ++p) {
      weights[size_t{first + p} * terms + term] = packed.weights.signed_at(data, term * width + p);
    }
  }
  for (int32_t& loss : gain) loss = kFullGain - loss;
  return {unpack(data, packed.column, inputs),
          unpack(data, packed.exponent, inputs),
          unpack(data, packed.offset, inputs),
          unpack(data, packed.fill, inputs),
          std::move(gain),
          std::move(weights),
          unpack(data, packed.bias, outputs),
          unpack(data, packed.shift, outputs),
          packed.activation};
}

Filters decode_filters(const uint8_t* data, const PackedFilters& packed, uint32_t channels) {
  Filters filters{
      unpack(data, packed.exponent, channels), unpack(data, packed.offset, channels), {}};
  for (uint32_t f = 0; f < packed.count; ++f) filters.bank.push_back(packed.at(data, f));
  return filters;
}

// The stored indices of the conditions that slots read, ascending.
std::vector<uint32_t> conditions_in_use(const uint8_t* data, const PackedForest& packed) {
  std::vector<uint32_t> used(packed.n_slots);
  for (uint32_t index = 0; index < packed.n_slots; ++index)
    used[index] = packed.slot(data, index).condition;
  std::sort(used.begin(), used.end());
  used.erase(std::unique(used.begin(), used.end()), used.end());
  return used;
}

std::vector<Slot> decode_chain(const uint8_t* data, const PackedForest& packed, uint32_t node,
                               const std::vector<uint32_t>& used) {
  std::vector<Slot> chain;
  for (uint32_t index = node;; index = packed.n_nodes + packed.chained.rank(data, index)) {
    Slot slot = packed.slot(data, index);
    slot.condition = std::lower_bound(used.begin(), used.end(), slot.condition) - used.begin();
    chain.push_back(slot);
    if (!packed.chained.test(data, index)) break;
  }
  drop_padding(chain);
  return chain;
}

Forest::Tree decode_tree(const uint8_t* data, const PackedForest& packed, uint32_t root,
                         const std::vector<uint32_t>& used) {
  Forest::Tree tree{{}, {}, packed.scale.signed_at(data, root)};
  std::vector<uint32_t> queue = {root};
  int32_t n_leaves = 0;
  for (size_t at = 0; at < queue.size(); ++at) {
    const uint32_t place = queue[at], node = packed.inner.rank(data, place);
    const bool inner = packed.inner.test(data, place);
    const int32_t self = inner ? static_cast<int32_t>(tree.nodes.size()) : ~n_leaves;
    if (at > 0) tree.nodes[(at - 1) / 2].children[(at - 1) % 2] = self;
    if (inner) {
      tree.nodes.push_back({{0, 0}, decode_chain(data, packed, node, used)});
      queue.insert(queue.end(), {packed.n_trees + 2 * node, packed.n_trees + 2 * node + 1});
    } else {
      tree.leaves.resize(tree.leaves.size() + packed.n_outputs);
      packed.leaves.add_row(
          data, place - node, packed.leaf_width(), 1,
          &tree.leaves[n_leaves * packed.n_outputs + packed.first_output(data, root)]);
      ++n_leaves;
    }
  }
  return tree;
}

Forest decode_forest(const uint8_t* data, const PackedForest& packed) {
  Forest forest{};
  forest.task = Task::values;
  forest.n_columns = packed.n_columns;
  forest.bias = unpack(data, packed.bias, packed.n_outputs);
  forest.unit.assign(packed.n_outputs, 1);
  forest.origin.assign(packed.n_outputs, 0);
  forest.projection = decode_linear(data, packed.projection);
  forest.ramp_weights = unpack(data, packed.ramps.weights, packed.ramps.count * packed.n_outputs);
  if (packed.ramps.count) forest.ramp_scale = static_cast<int32_t>(packed.ramps.scale);
  const std::vector<uint32_t> used = conditions_in_use(data, packed);
  for (const uint32_t index : used) {
    const Condition c = packed.condition(data, index);
    const float value = std::ldexp(static_cast<float>(c.mantissa), c.exponent);
    forest.conditions.push_back({c.kind, c.feature, value, c.kind == kAbove && c.if_missing});
  }
  for (uint32_t root = 0; root < packed.n_trees; ++root) {
    forest.trees.push_back(decode_tree(data, packed, root, used));
  }
  return forest;
}

}  // namespace

Network decode(const Model& model) {
  Network network{model.task, model.input, {}, {}, {}, model.votes};
  for (uint32_t v = 0; v < model.n_outputs; ++v) {
    network.unit.push_back(model.unit_of(v));
    network.origin.push_back(model.origin_of(v));
  }
  model.for_each_stage([&](const PackedStage& packed) {
    Stage stage{packed.operation, packed.reads_input, packed.adds, {}, {}, {}, {},
                packed.source,    packed.target()};
    const Window whole = Window::whole(packed.source);
    if (memcmp(&packed.window, &whole, sizeof whole) != 0) stage.window = packed.window;
    if (stage.operation == Operation::linear)
      stage.linear = decode_linear(model.data, packed.forest.projection);
    if (stage.operation == Operation::trees)
      stage.forest = decode_forest(model.data, packed.forest);
    if (stage.operation == Operation::filters)
      stage.filters = decode_filters(model.data, packed.filters, packed.source.channels);
    network.stages.push_back(std::move(stage));
  });
  return network;
}

}  // namespace treeattn
