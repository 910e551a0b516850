// treeattn._refine: the learners that work on hard trees and on ramps. It needs no torch.
#include <climits>

#include "bindings/forest_casts.h"
#include "refine/boolean/search.h"
#include "refine/fit/fit.h"
#include "refine/polish/polish.h"

namespace treeattn {
namespace {

using namespace boolean;

TruthTable make_rows(Array<bool> inputs, Array<bool> outputs, Array<bool> care) {
  const auto x = inputs.unchecked<2>(), y = outputs.unchecked<2>(), c = care.unchecked<2>();
  if (y.shape(0) != x.shape(0) || c.shape(0) != x.shape(0) || c.shape(1) != y.shape(1)) {
    throw py::value_error("inputs, outputs and care do not match in shape");
  }
  if (x.shape(0) > INT_MAX / 2) throw py::value_error("there are more than 2**30 rows");
  TruthTable rows(int(x.shape(0)), int(x.shape(1)), int(y.shape(1)));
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

void raise_if_interrupted() {
  py::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
}

// Runs `step(tree, meter)` on a copy of a Tree, without the GIL.
template <class Step>
py::dict run(const TruthTable& rows, py::handle start, Step step) {
  Node tree = to_nodes(read_tree(start), rows.n_inputs());
  {
    py::gil_scoped_release no_gil;
    Meter meter(raise_if_interrupted);
    step(tree, meter);
  }
  return tree_fields(to_tree(tree, rows));
}

template <class... Extra>
auto bind(void (Search::*step)(Node&, const TruthTable&, Extra...)) {
  return [step](const TruthTable& rows, py::handle start, int slots, double slot_penalty,
                std::uint64_t seed, Extra... extra) {
    return run(rows, start, [&](Node& tree, Meter& meter) {
      (Search(slots, slot_penalty, seed, meter).*step)(tree, rows, extra...);
    });
  };
}

// Its one caller, treeattn.refine.polish, vouches for shapes and indices.
py::list sweep(py::handle source, const Array<uint8_t>& codes, const Array<int32_t>& ranges,
               const Array<float>& target, const Array<float>& weight, int32_t lowest,
               int32_t highest, double change, double keep, uint32_t seed) {
  Forest forest = read_forest(source);
  const bool binary = forest.task == Task::classes && forest.bias.size() == 1;
  const polish::Rows rows{codes.shape(0), codes.shape(1), ranges.shape(0),
                          codes.data(),   ranges.data(),  binary ? Task::bits : forest.task,
                          target.data(),  weight.data()};
  {
    using namespace polish;
    const Isa isa = active_isa();
    py::gil_scoped_release released;
    TREEATTN_ON(isa,
                sweep(rows, forest, {lowest, highest}, {change, keep}, seed, raise_if_interrupted));
  }
  return trees_fields(forest);
}

// As treeattn.refine.scored does for these.
fit::Rows scored_rows(py::handle source) {
  const auto array = [&](const char* name) {
    return source.attr(name).cast<py::array>().unchecked<float>().data();
  };
  const auto scores = source.attr("scores").cast<py::array>();
  return {scores.shape(0), scores.shape(1), Task(source.attr("task").cast<uint32_t>()),
          array("target"), array("weight"), array("scores")};
}

py::tuple train_ramps(py::handle source, const Array<int8_t>& levels, const Array<float>& centre,
                      float spread, Array<float> first, Array<float> second, Array<float> bias,
                      int64_t steps, float rate, float decay, float slower, float noise, int bits,
                      uint32_t seed) {
  const fit::Rows rows = scored_rows(source);
  Array<float> losses(steps);
  fit::Ramps ramps{first.shape(1),
                   levels.shape(1),
                   levels.data(),
                   centre.data(),
                   spread,
                   first.mutable_data(),
                   second.mutable_data(),
                   bias.mutable_data(),
                   losses.mutable_data(),
                   {}};
  {
    using namespace fit;
    const Isa isa = active_isa();
    py::gil_scoped_release released;
    TREEATTN_ON(isa, descend(rows, ramps, {steps, rate, decay, slower, noise, bits, seed},
                             raise_if_interrupted));
  }
  return py::make_tuple(first, second, bias, ramps.steps[0], ramps.steps[1], losses);
}

py::tuple grow_tree(py::handle source, const Array<uint8_t>& codes, const Array<int32_t>& counts,
                    const Array<bool>& categorical, int32_t leaves, int32_t min_rows, float ridge,
                    float price, float row_share, float column_share, uint32_t seed) {
  const fit::Rows rows = scored_rows(source);
  const fit::Bins bins{codes.shape(1), codes.data(), counts.data(), categorical.data()};
  const fit::Growth growth{leaves, min_rows, ridge, price, row_share, column_share, seed};
  Array<int32_t> reached(rows.count);
  int32_t* out = reached.mutable_data();
  fit::GreedyTree tree;
  {
    using namespace fit;
    const Isa isa = active_isa();
    py::gil_scoped_release released;
    tree = TREEATTN_ON(isa, grow(rows, bins, growth, out));
  }
  py::list splits;
  for (const fit::Split& split : tree.splits) {
    const py::bytes members(reinterpret_cast<const char*>(split.codes.data()), split.codes.size());
    splits.append(py::make_tuple(split.column, members, split.children[0], split.children[1]));
  }
  const std::vector<size_t> shape = {tree.splits.size() + 1, size_t(rows.outputs)};
  return py::make_tuple(splits, to_array<double>(tree.leaves, shape), reached, tree.loss);
}

}  // namespace

PYBIND11_MODULE(_refine, module) {
  module.def("polish", &sweep);
  module.def("train_ramps", &train_ramps);
  module.def("grow_tree", &grow_tree);
  py::class_<TruthTable>(module, "TruthTable")
      .def(py::init(&make_rows))
      .def("prune", bind(&Search::prune))
      .def("polish", bind(&Search::polish))
      .def("grow", bind(&Search::grow))
      .def("rebuild", bind(&Search::rebuild))
      .def("trim", [](const TruthTable& rows, py::handle start, unsigned n_nodes) {
        return run(rows, start, [&](Node& tree, Meter&) { trim(tree, rows, int(n_nodes)); });
      });
}

}  // namespace treeattn
