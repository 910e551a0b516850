// treeattn._engine: the byte format and the batch engine for Python, without torch.
#include <string>
#include <string_view>

#include "bindings/forest_casts.h"
#include "simd/dispatch.h"
#include "treeattn/engine.h"

namespace treeattn {
namespace {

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
  const Rows rows = view_of<float, double, uint8_t, int16_t, int32_t, int64_t>(array);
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
  module.def("encode", [](py::handle network) {
    const std::vector<uint8_t> bytes = encode(read_network(network));
    return py::bytes(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  });

  py::class_<Engine> engine(module, "Engine");
  engine.def(py::init([](std::string_view bytes) { return Engine(bytes.data(), bytes.size()); }));
  engine.def("network_fields",
             [](const Engine& self) { return network_fields(decode(self.model())); });
  engine.def("scores", [](const Engine& self, const py::array& rows, int threads) {
    return run(self, &Engine::scores, rows, self.model().n_outputs, threads);
  });
  engine.def("classes", [](const Engine& self, const py::array& rows, int threads) {
    return run(self, &Engine::classes, rows, -1, threads);
  });
  engine.def("leaves", [](const Engine& self, const py::array& rows, int threads) {
    return run(self, &Engine::leaves, rows, self.model().only.forest.n_trees, threads);
  });
  engine.def("values", [](const Engine& self, const py::array& rows, int threads) {
    return run(self, &Engine::values, rows, self.model().n_outputs, threads);
  });
  bind_field(engine, "nbytes", &Model::nbytes);
  bind_field(engine, "task", &Model::task);
  bind_field(engine, "votes", &Model::votes);
  bind_field(engine, "n_columns", &Model::n_columns);
  bind_field(engine, "n_outputs", &Model::n_outputs);
  bind_field(engine, "n_stages", &Model::n_stages);
}

}  // namespace treeattn
