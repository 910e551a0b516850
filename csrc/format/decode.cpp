#include <algorithm>
#include <cmath>

#include "format/forest.h"

namespace treeattn {
namespace {

std::vector<int32_t> unpack(const Model& model, Packed array, uint32_t count) {
  std::vector<int32_t> values(count);
  for (uint32_t i = 0; i < count; ++i) values[i] = array.signed_at(model.data, i);
  return values;
}

Forest::Projection decode_projection(const Model& model) {
  const uint32_t inputs = model.n_inputs, projections = model.n_projections;
  std::vector<int32_t> weights;
  for (uint32_t p = 0; p < projections; ++p) {
    for (uint32_t i = 0; i < inputs; ++i) {
      weights.push_back(model.weights.signed_at(model.data, i * projections + p));
    }
  }
  return {unpack(model, model.input_column, inputs),
          unpack(model, model.input_exponent, inputs),
          unpack(model, model.input_offset, inputs),
          unpack(model, model.input_fill, inputs),
          std::move(weights),
          unpack(model, model.projection_bias, projections),
          unpack(model, model.projection_shift, projections)};
}

// The stored indices of the conditions that slots read, ascending.
std::vector<uint32_t> conditions_in_use(const Model& model) {
  std::vector<uint32_t> used(model.n_slots);
  for (uint32_t index = 0; index < model.n_slots; ++index)
    used[index] = model.slot(index).condition;
  std::sort(used.begin(), used.end());
  used.erase(std::unique(used.begin(), used.end()), used.end());
  return used;
}

std::vector<Slot> decode_chain(const Model& model, uint32_t node,
                               const std::vector<uint32_t>& used) {
  std::vector<Slot> chain;
  for (uint32_t index = node;; index = model.n_nodes + model.chained.rank(model.data, index)) {
    Slot slot = model.slot(index);
    slot.condition = std::lower_bound(used.begin(), used.end(), slot.condition) - used.begin();
    chain.push_back(slot);
    if (!model.chained.test(model.data, index)) break;
  }
  drop_padding(chain);
  return chain;
}

Forest::Tree decode_tree(const Model& model, uint32_t root, const std::vector<uint32_t>& used) {
  Forest::Tree tree{{}, {}, model.scale.signed_at(model.data, root)};
  std::vector<uint32_t> queue = {root};
  int32_t n_leaves = 0;
  for (size_t at = 0; at < queue.size(); ++at) {
    const uint32_t place = queue[at], node = model.inner.rank(model.data, place);
    const bool inner = model.inner.test(model.data, place);
    const int32_t self = inner ? static_cast<int32_t>(tree.nodes.size()) : ~n_leaves;
    if (at > 0) tree.nodes[(at - 1) / 2].children[(at - 1) % 2] = self;
    if (inner) {
      tree.nodes.push_back({{0, 0}, decode_chain(model, node, used)});
      queue.insert(queue.end(), {model.n_trees + 2 * node, model.n_trees + 2 * node + 1});
    } else {
      tree.leaves.resize(tree.leaves.size() + model.n_outputs);
      model.leaves.add_row(model.data, place - node, model.n_outputs, 1,
                           &tree.leaves[tree.leaves.size() - model.n_outputs]);
      ++n_leaves;
    }
  }
  return tree;
}

}  // namespace

Forest decode(const Model& model) {
  Forest forest{};
  forest.task = model.task;
  forest.n_columns = model.n_columns;
  forest.bias = unpack(model, model.bias, model.n_outputs);
  for (uint32_t v = 0; v < model.n_outputs; ++v) {
    forest.unit.push_back(model.unit_of(v));
    forest.origin.push_back(model.origin_of(v));
  }
  forest.projection = decode_projection(model);
  const std::vector<uint32_t> used = conditions_in_use(model);
  for (const uint32_t index : used) {
    const Condition c = model.condition(index);
    const float value = std::ldexp(static_cast<float>(c.mantissa), c.exponent);
    forest.conditions.push_back({c.kind, c.feature, value, c.kind == kAbove && c.if_missing});
  }
  for (uint32_t root = 0; root < model.n_trees; ++root) {
    forest.trees.push_back(decode_tree(model, root, used));
  }
  return forest;
}

}  // namespace treeattn
