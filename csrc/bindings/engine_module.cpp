// treeattn._engine: the byte format and the batch engine for Python, without torch.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include <algorithm>
#include <string>
#include <string_view>

#include "engine/forest.h"
#include "treeattn/engine.h"
#include "treeattn/isa.h"

namespace py = pybind11;
using namespace py::literals;

namespace treeattn {
namespace {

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

std::vector<Forest::Test> read_conditions(py::handle source, uint32_t n_columns) {
  const auto feature = field<int32_t>(source, "feature");
  const auto kind = field<uint8_t>(source, "kind");
  const auto value = field<float>(source, "value");
  const auto if_missing = field<bool>(source, "if_missing");
  const size_t n = feature.size();
  if (kind.size() != n || value.size() != n || if_missing.size() != n) {
    throw py::value_error("invalid forest: the conditions' arrays differ in length");
  }
  std::vector<Forest::Test> tests;
  for (size_t c = 0; c < n; ++c) {
    const auto index = static_cast<uint32_t>(feature[c]);
    const bool projected = index >= n_columns;
    if (kind[c] > (projected ? kAbove : kMissing)) {
      throw py::value_error("invalid forest: a condition's kind does not suit its feature");
    }
    tests.push_back({projected ? kProjected : static_cast<Kind>(kind[c]),
                     projected ? index - n_columns : index, value[c], if_missing[c]});
  }
  return tests;
}

Forest::Tree read_tree(py::handle source) {
  const Array<int32_t> children(source.attr("children")), condition(source.attr("condition"));
  const Array<bool> negate(source.attr("negate")), boundary(source.attr("boundary"));
  const py::ssize_t n = children.size() / 2, slots = n == 0 ? 0 : condition.size() / n;
  if (children.size() != 2 * n || condition.size() != n * slots ||
      negate.size() != condition.size() || boundary.size() != condition.size()) {
    throw py::value_error("invalid forest: a tree's arrays disagree in shape");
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

Forest read_forest(py::handle source) {
  Forest forest{};
  forest.task = static_cast<Task>(source.attr("task").cast<uint32_t>());
  forest.n_columns = source.attr("n_columns").cast<uint32_t>();
  forest.conditions = read_conditions(source.attr("conditions"), forest.n_columns);
  for (py::handle tree : source.attr("trees")) forest.trees.push_back(read_tree(tree));
  forest.bias = field<int32_t>(source, "bias");
  forest.unit = field<float>(source, "unit");
  forest.origin = field<double>(source, "origin");
  if (const py::object p = source.attr("projection"); !p.is_none()) {
    forest.projection = {field<int32_t>(p, "columns"), field<int32_t>(p, "exponent"),
                         field<int32_t>(p, "offset"),  field<int32_t>(p, "fill"),
                         field<int32_t>(p, "weights"), field<int32_t>(p, "bias"),
                         field<int32_t>(p, "shift")};
  }
  return forest;
}

py::dict conditions_fields(const Forest& forest) {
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

py::dict tree_fields(const Forest::Tree& tree, size_t slots, size_t outputs) {
  const size_t n = tree.nodes.size();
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

py::object projection_fields(const Forest::Projection& p) {
  if (p.bias.empty()) return py::none();
  return py::dict("columns"_a = to_array<int32_t>(p.columns),
                  "exponent"_a = to_array<int8_t>(p.exponent),
                  "offset"_a = to_array<int32_t>(p.offset), "fill"_a = to_array<int8_t>(p.fill),
                  "weights"_a = to_array<int8_t>(p.weights, {p.bias.size(), p.columns.size()}),
                  "bias"_a = to_array<int32_t>(p.bias), "shift"_a = to_array<uint8_t>(p.shift));
}

// The fields of the Python Forest, with a dict for each of its parts.
py::dict forest_fields(const Engine& engine) {
  const Forest forest = decode(engine.model());
  size_t slots = 1;
  for (const Forest::Tree& tree : forest.trees) {
    for (const Forest::Node& node : tree.nodes) slots = std::max(slots, node.chain.size());
  }
  py::list trees;
  for (const Forest::Tree& tree : forest.trees) {
    trees.append(tree_fields(tree, slots, forest.bias.size()));
  }
  return py::dict("task"_a = static_cast<int>(forest.task), "n_columns"_a = forest.n_columns,
                  "conditions"_a = conditions_fields(forest), "trees"_a = trees,
                  "bias"_a = to_array<int32_t>(forest.bias),
                  "unit"_a = to_array<float>(forest.unit),
                  "origin"_a = to_array<double>(forest.origin),
                  "projection"_a = projection_fields(forest.projection));
}

template <typename T>
bool holds_aligned(const py::array& array) {
  const auto fits = [](auto bytes) { return bytes % py::ssize_t{sizeof(T)} == 0; };
  return array.dtype().is(py::dtype::of<T>()) && fits(array.strides(0)) && fits(array.strides(1)) &&
         fits(reinterpret_cast<intptr_t>(array.data()));
}

// A view of the array if it holds one of the types. Otherwise the array is converted first.
template <typename T, typename... Others>
Rows view_of(py::array& array) {
  if (holds_aligned<T>(array)) {
    const py::ssize_t size = sizeof(T);
    return {static_cast<const T*>(array.data()), static_cast<size_t>(array.shape(0)),
            array.strides(0) / size, array.strides(1) / size};
  }
  if constexpr (sizeof...(Others) > 0) {
    return view_of<Others...>(array);
  } else {
    const Array<float> floats(array);
    array = floats;
    return {floats.data(), static_cast<size_t>(floats.shape(0)), floats.shape(1)};
  }
}

// Runs a method without the GIL. The result is [rows, width], or [rows] where width is negative.
template <typename Out>
Array<Out> run(const Engine& engine, void (Engine::*method)(const Rows&, Out*, int) const,
               py::array array, py::ssize_t width, int threads) {
  const uint32_t n_columns = engine.model().n_columns;
  if (array.ndim() != 2 || array.shape(1) != n_columns) {
    const py::str message("X must have shape [rows, {}], but its shape is {}");
    throw py::value_error(message.format(n_columns, py::list(array.attr("shape"))));
  }
  const Rows rows = view_of<float, double, uint8_t, int32_t, int64_t>(array);
  const py::ssize_t n_rows = array.shape(0);
  Array<Out> out = width < 0 ? Array<Out>(n_rows) : Array<Out>({n_rows, width});
  Out* result = out.mutable_data();
  {
    const py::gil_scoped_release unlocked;
    (engine.*method)(rows, result, threads);
  }
  return out;
}

template <typename Class, typename Value>
void bind_field(Class& type, const char* name, Value Model::* member) {
  type.def_property_readonly(name, [member](const Engine& engine) {
    return static_cast<uint32_t>(engine.model().*member);
  });
}

}  // namespace

PYBIND11_MODULE(_engine, module) {
  module.def("instruction_set", [] { return isa_name(active_isa()); });
  module.def("encode", [](py::handle forest) {
    const std::vector<uint8_t> bytes = encode(read_forest(forest));
    return py::bytes(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  });

  py::class_<Engine> engine(module, "Engine");
  engine.def(py::init([](std::string_view bytes) { return Engine(bytes.data(), bytes.size()); }));
  engine.def("forest_fields", &forest_fields);
  engine.def("scores", [](const Engine& self, const py::array& rows, int threads) {
    return run(self, &Engine::scores, rows, self.model().n_outputs, threads);
  });
  engine.def("classes", [](const Engine& self, const py::array& rows, int threads) {
    return run(self, &Engine::classes, rows, -1, threads);
  });
  engine.def("leaves", [](const Engine& self, const py::array& rows, int threads) {
    return run(self, &Engine::leaves, rows, self.model().n_trees, threads);
  });
  engine.def("values", [](const Engine& self, const py::array& rows, int threads) {
    return run(self, &Engine::values, rows, self.model().n_outputs, threads);
  });
  bind_field(engine, "nbytes", &Model::nbytes);
  bind_field(engine, "task", &Model::task);
  bind_field(engine, "n_columns", &Model::n_columns);
  bind_field(engine, "n_outputs", &Model::n_outputs);
  bind_field(engine, "n_trees", &Model::n_trees);
  bind_field(engine, "n_nodes", &Model::n_nodes);
}

}  // namespace treeattn
