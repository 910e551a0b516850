// treeattn._boolean: the discrete search, for treeattn.boolean.draft. It needs no torch.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include <algorithm>
#include <climits>

#include "search.h"

namespace py = pybind11;

namespace treeattn::boolean {
namespace {

template <class T>
using Array = py::array_t<T, py::array::c_style | py::array::forcecast>;

Rows make_rows(Array<bool> inputs, Array<bool> outputs, Array<bool> care) {
  const auto x = inputs.unchecked<2>(), y = outputs.unchecked<2>(), c = care.unchecked<2>();
  if (y.shape(0) != x.shape(0) || c.shape(0) != x.shape(0) || c.shape(1) != y.shape(1)) {
    throw py::value_error("inputs, outputs and care do not match in shape");
  }
  if (x.shape(0) > INT_MAX / 2) throw py::value_error("there are more than 2**30 rows");
  Rows rows(int(x.shape(0)), int(x.shape(1)), int(y.shape(1)));
  for (int r = 0; r < rows.size(); ++r) {
    for (int i = 0; i < x.shape(1); ++i) {
      if (x(r, i)) add(rows.input(i), r);
    }
    for (int j = 0; j < y.shape(1); ++j) {
      if (c(r, j)) add(rows.plane(2 * j + y(r, j)), r);
    }
  }
  return rows;
}

// A tree in the arrays of treeattn.model.forest.Tree, where condition i is input i.
struct Arrays {
  Array<int> children, condition;
  Array<bool> negate, boundary;

  Node read(int index, int n_inputs) const {
    Node node;
    if (index < 0 || children.size() == 0) return node;
    for (int side : {0, 1}) {
      const int child = children.at(index, side);
      if (child >= 0 && child <= index) throw py::value_error("a child precedes its parent");
      node.children.push_back(read(child, n_inputs));
    }
    for (int k = 0; k < condition.shape(1) && condition.at(index, k) >= 0; ++k) {
      if (condition.at(index, k) >= n_inputs) throw py::value_error("a slot reads no input");
      const bool right = !boundary.at(index, k);
      node.chain.push_back({condition.at(index, k), right != negate.at(index, k), right});
    }
    while (!node.chain.empty() && node.chain.back().right) node.chain.pop_back();
    return node.is_leaf() ? std::move(node.children[1]) : std::move(node);
  }

  int write(const Node& node, int& n_nodes, int& n_leaves) {
    if (node.is_leaf()) return ~n_leaves++;
    const int index = n_nodes++, length = int(node.chain.size());
    for (int k = 0; k < condition.shape(1); ++k) {
      Slot slot = k < length ? node.chain[k] : Slot{-1, true, true};
      if (k + 1 == length && slot.right) slot = {slot.input, !slot.value, false};  // before TRUE
      condition.mutable_at(index, k) = slot.input;
      negate.mutable_at(index, k) = slot.value != slot.right;
      boundary.mutable_at(index, k) = !slot.right;
    }
    for (int side : {0, 1}) {
      children.mutable_at(index, side) = write(node.children[side], n_nodes, n_leaves);
    }
    return index;
  }
};

void measure(const Node& node, int& n_nodes, int& slots) {
  n_nodes += !node.is_leaf();
  slots = std::max(slots, int(node.chain.size()));
  for (const Node& child : node.children) measure(child, n_nodes, slots);
}

// The four arrays of the nodes, and what the leaves say: [n + 1, V].
py::tuple to_python(const Node& tree, const Rows& rows) {
  int n = 0, slots = 1, n_nodes = 0, n_leaves = 0;
  measure(tree, n, slots);
  Arrays arrays{Array<int>({n, 2}), Array<int>({n, slots}), Array<bool>({n, slots}),
                Array<bool>({n, slots})};
  arrays.write(tree, n_nodes, n_leaves);
  Array<bool> leaves({n + 1, rows.n_planes() / 2});
  bool* says = leaves.mutable_data();
  visit_leaves(tree, rows, [&](const int* first, const int* last) {
    const auto wanting = [&](int p) {
      return std::count_if(first, last, [&](int row) { return has(rows.plane(p), row); });
    };
    for (int p = 0; p < rows.n_planes(); p += 2) *says++ = wanting(p + 1) > wanting(p);
  });
  return py::make_tuple(arrays.children, arrays.condition, arrays.negate, arrays.boundary, leaves);
}

void raise_if_interrupted() {
  py::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
}

// Runs `step(tree, meter)` on a copy of a Tree, without the GIL.
template <class Step>
py::tuple run(const Rows& rows, const py::object& start, Step step) {
  const auto field = [&](const char* name) -> py::object { return start.attr(name); };
  const Arrays arrays{field("children"), field("condition"), field("negate"), field("boundary")};
  Node tree = arrays.read(0, rows.n_inputs());
  {
    py::gil_scoped_release no_gil;
    Meter meter(raise_if_interrupted);
    step(tree, meter);
  }
  return to_python(tree, rows);
}

template <class... Extra>
auto bind(void (Search::*step)(Node&, const Rows&, Extra...)) {
  return [step](const Rows& rows, const py::object& start, int slots, double price,
                std::uint64_t seed, Extra... extra) {
    return run(rows, start, [&](Node& tree, Meter& meter) {
      (Search(slots, price, seed, meter).*step)(tree, rows, extra...);
    });
  };
}

}  // namespace

PYBIND11_MODULE(_boolean, module) {
  py::class_<Rows>(module, "Rows")
      .def(py::init(&make_rows))
      .def("prune", bind(&Search::prune))
      .def("polish", bind(&Search::polish))
      .def("grow", bind(&Search::grow))
      .def("rebuild", bind(&Search::rebuild))
      .def("trim", [](const Rows& rows, const py::object& start, unsigned n_nodes) {
        return run(rows, start, [&](Node& tree, Meter&) { trim(tree, rows, int(n_nodes)); });
      });
}

}  // namespace treeattn::boolean
