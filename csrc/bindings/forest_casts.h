// A model's parts between their C++ and Python forms. Python gets dicts of its dataclasses' fields.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include <algorithm>

#include "format/forest.h"

namespace treeattn {

namespace py = pybind11;
using namespace py::literals;

constexpr int kAligned = py::detail::npy_api::NPY_ARRAY_ALIGNED_;

template <typename T>
using Array = py::array_t<T, py::array::c_style | py::array::forcecast | kAligned>;

template <typename T>
std::vector<T> field(py::handle owner, const char* name) {
  const Array<T> array(owner.attr(name));
  return std::vector<T>(array.data(), array.data() + array.size());
}

template <typename T, typename Source>
Array<T> to_array(const std::vector<Source>& values, std::vector<size_t> shape = {}) {
  Array<T> array(shape.empty() ? std::vector<size_t>{values.size()} : shape);
  std::copy(values.begin(), values.end(), array.mutable_data());
  return array;
}

inline std::vector<Forest::Test> read_conditions(py::handle source, uint32_t n_columns) {
  const auto feature = field<int32_t>(source, "feature");
  const auto kind = field<uint8_t>(source, "kind");
  const auto value = field<float>(source, "value");
  const auto if_missing = field<bool>(source, "if_missing");
  const size_t n = feature.size();
  if (kind.size() != n || value.size() != n || if_missing.size() != n) {
    throw py::value_error("invalid model: the conditions' arrays differ in length");
  }
  std::vector<Forest::Test> tests;
  for (size_t c = 0; c < n; ++c) {
    const auto index = static_cast<uint32_t>(feature[c]);
    const bool projected = index >= n_columns;
    if (kind[c] > (projected ? kAbove : kMissing)) {
      throw py::value_error("invalid model: a condition's kind does not suit its feature");
    }
    tests.push_back({projected ? kProjected : static_cast<Kind>(kind[c]),
                     projected ? index - n_columns : index, value[c], if_missing[c]});
  }
  return tests;
}

inline Forest::Tree read_tree(py::handle source) {
  const Array<int32_t> children(source.attr("children")), condition(source.attr("condition"));
  const Array<bool> negate(source.attr("negate")), boundary(source.attr("boundary"));
  const py::ssize_t n = children.size() / 2, slots = n == 0 ? 0 : condition.size() / n;
  if (children.size() != 2 * n || condition.size() != n * slots ||
      negate.size() != condition.size() || boundary.size() != condition.size()) {
    throw py::value_error("invalid model: a tree's arrays disagree in shape");
  }
  Forest::Tree tree{{}, field<int32_t>(source, "leaves"), source.attr("scale").cast<int32_t>()};
  for (py::ssize_t node = 0; node < n; ++node) {
    std::vector<Slot> chain;
    chain.reserve(slots);
    for (py::ssize_t s = node * slots; s < (node + 1) * slots && condition.data()[s] != -1; ++s) {
      chain.push_back(
          {static_cast<uint32_t>(condition.data()[s]), negate.data()[s], boundary.data()[s]});
    }
    tree.nodes.push_back(
        {{children.data()[2 * node], children.data()[2 * node + 1]}, std::move(chain)});
  }
  return tree;
}

inline Linear read_linear(py::handle p) {
  Linear linear{field<int32_t>(p, "columns"),
                field<int32_t>(p, "exponent"),
                field<int32_t>(p, "offset"),
                field<int32_t>(p, "fill"),
                {},
                field<int32_t>(p, "weights"),
                field<int32_t>(p, "bias"),
                field<int32_t>(p, "shift"),
                Activation(p.attr("activation").cast<uint32_t>())};
  linear.gain = p.attr("gain").is_none() ? std::vector(linear.columns.size(), kFullGain)
                                         : field<int32_t>(p, "gain");
  return linear;
}

inline Filters read_filters(py::handle source) {
  Filters filters{field<int32_t>(source, "exponent"), field<int32_t>(source, "offset"), {}};
  const auto pairs = field<int32_t>(source, "bank");
  for (size_t at = 0; at + 1 < pairs.size(); at += 2)
    filters.bank.push_back({pairs[at], pairs[at + 1]});
  return filters;
}

inline Forest read_forest(py::handle source) {
  Forest forest{};
  forest.task = static_cast<Task>(source.attr("task").cast<uint32_t>());
  forest.n_columns = source.attr("n_columns").cast<uint32_t>();
  forest.conditions = read_conditions(source.attr("conditions"), forest.n_columns);
  for (py::handle tree : source.attr("trees")) forest.trees.push_back(read_tree(tree));
  forest.bias = field<int32_t>(source, "bias");
  forest.unit = field<float>(source, "unit");
  forest.origin = field<double>(source, "origin");
  if (const py::object p = source.attr("projection"); !p.is_none())
    forest.projection = read_linear(p);
  if (const py::object ramps = source.attr("ramps"); !ramps.is_none()) {
    forest.ramp_weights = field<int32_t>(ramps, "weights");
    forest.ramp_scale = ramps.attr("scale").cast<int32_t>();
  }
  return forest;
}

inline Network read_network(py::handle source) {
  const auto shape = field<uint32_t>(source, "shape");
  const Map input{shape.at(0), shape.at(1), shape.at(2), source.attr("planar").cast<bool>()};
  Network network{Task(source.attr("task").cast<uint32_t>()),
                  input,
                  {},
                  field<float>(source, "unit"),
                  field<double>(source, "origin"),
                  source.attr("votes").cast<bool>()};
  for (py::handle given : source.attr("stages")) {
    Stage& stage = network.stages.emplace_back();
    const py::object operation = given.attr("operation");
    stage.reads_input = given.attr("reads_input").cast<bool>();
    stage.adds = given.attr("adds").cast<bool>();
    if (py::hasattr(operation, "trees")) {
      stage.operation = Operation::trees, stage.forest = read_forest(operation);
    } else if (py::hasattr(operation, "weights")) {
      stage.operation = Operation::linear, stage.linear = read_linear(operation);
    } else if (py::hasattr(operation, "bank")) {
      stage.operation = Operation::filters, stage.filters = read_filters(operation);
    } else {
      stage.operation = Operation(operation.cast<uint32_t>());
    }
    if (given.attr("window").is_none()) continue;
    const auto w = field<uint32_t>(given, "window");
    if (w.size() != 10) throw py::value_error("invalid model: a window is two of Axis");
    stage.window = Window{{w[0], w[1], w[2], w[3], w[4]}, {w[5], w[6], w[7], w[8], w[9]}};
  }
  return network;
}

inline py::dict conditions_fields(const Forest& forest) {
  std::vector<uint32_t> feature, kind, if_missing;
  std::vector<float> value;
  for (const Forest::Test& test : forest.conditions) {
    const bool projected = test.kind == kProjected;
    feature.push_back(test.feature + (projected ? forest.n_columns : 0));
    kind.push_back(projected ? kAbove : test.kind);
    value.push_back(test.value);
    if_missing.push_back(test.if_missing);
  }
  return py::dict("feature"_a = to_array<int32_t>(feature), "kind"_a = to_array<uint8_t>(kind),
                  "value"_a = to_array<float>(value), "if_missing"_a = to_array<bool>(if_missing));
}

inline py::dict tree_fields(const Forest::Tree& tree) {
  const size_t n = tree.nodes.size(), outputs = tree.leaves.size() / (n + 1);
  size_t slots = 1;
  for (const Forest::Node& node : tree.nodes) slots = std::max(slots, node.chain.size());
  std::vector<int32_t> children, condition(n * slots, -1), negate(n * slots), boundary(n * slots);
  for (size_t node = 0; node < n; ++node) {
    children.insert(children.end(), tree.nodes[node].children, tree.nodes[node].children + 2);
    size_t at = node * slots;
    for (const Slot& slot : tree.nodes[node].chain) {
      condition[at] = static_cast<int32_t>(slot.condition);
      negate[at] = slot.negate;
      boundary[at++] = slot.boundary;
    }
  }
  return py::dict("children"_a = to_array<int32_t>(children, {n, 2}),
                  "condition"_a = to_array<int32_t>(condition, {n, slots}),
                  "negate"_a = to_array<bool>(negate, {n, slots}),
                  "boundary"_a = to_array<bool>(boundary, {n, slots}),
                  "leaves"_a = to_array<int32_t>(tree.leaves, {n + 1, outputs}),
                  "scale"_a = tree.scale);
}

inline py::list trees_fields(const Forest& forest) {
  py::list trees;
  for (const Forest::Tree& tree : forest.trees) trees.append(tree_fields(tree));
  return trees;
}

inline py::object linear_fields(const Linear& p) {
  if (p.bias.empty()) return py::none();
  const bool full =
      std::all_of(p.gain.begin(), p.gain.end(), [](int32_t gain) { return gain == kFullGain; });
  return py::dict(
      "columns"_a = to_array<int32_t>(p.columns), "exponent"_a = to_array<int8_t>(p.exponent),
      "offset"_a = to_array<int32_t>(p.offset), "fill"_a = to_array<int8_t>(p.fill),
      "weights"_a = to_array<int8_t>(p.weights, {p.bias.size(), p.weights.size() / p.bias.size()}),
      "bias"_a = to_array<int32_t>(p.bias), "shift"_a = to_array<uint8_t>(p.shift),
      "activation"_a = int(p.activation),
      "gain"_a = full ? py::object(py::none()) : to_array<int16_t>(p.gain));
}

inline py::object ramps_fields(const Forest& forest) {
  if (!forest.n_ramps()) return py::none();
  const auto weights =
      to_array<int8_t>(forest.ramp_weights, {forest.n_ramps(), forest.bias.size()});
  return py::dict("weights"_a = weights, "scale"_a = forest.ramp_scale);
}

inline py::dict stage_fields(const Stage& stage) {
  const Forest& forest = stage.forest;
  py::object operation = py::int_(int(stage.operation)), window = py::none();
  if (stage.operation == Operation::linear) operation = linear_fields(stage.linear);
  if (stage.operation == Operation::filters) {
    py::list bank;
    for (const Filter filter : stage.filters.bank)
      bank.append(py::make_tuple(filter.scale, filter.kind));
    operation = py::dict("exponent"_a = to_array<int8_t>(stage.filters.exponent),
                         "offset"_a = to_array<int32_t>(stage.filters.offset), "bank"_a = bank);
  }
  if (stage.operation == Operation::trees) {
    operation = py::dict(
        "n_columns"_a = forest.n_columns, "conditions"_a = conditions_fields(forest),
        "trees"_a = trees_fields(forest), "bias"_a = to_array<int32_t>(forest.bias),
        "projection"_a = linear_fields(forest.projection), "ramps"_a = ramps_fields(forest));
  }
  const auto axis = [](Axis a) {
    return py::make_tuple(a.count, a.size, a.stride, a.dilation, a.padding);
  };
  if (stage.window) window = py::make_tuple(axis(stage.window->down), axis(stage.window->across));
  return py::dict("operation"_a = operation, "window"_a = window,
                  "reads_input"_a = stage.reads_input, "adds"_a = stage.adds);
}

inline py::dict network_fields(const Network& network) {
  py::list stages;
  for (const Stage& stage : network.stages) stages.append(stage_fields(stage));
  const Map input = network.input;
  return py::dict("task"_a = int(network.task),
                  "shape"_a = py::make_tuple(input.height, input.width, input.channels),
                  "planar"_a = input.planar, "votes"_a = network.votes, "stages"_a = stages,
                  "unit"_a = to_array<float>(network.unit),
                  "origin"_a = to_array<double>(network.origin));
}

}  // namespace treeattn
