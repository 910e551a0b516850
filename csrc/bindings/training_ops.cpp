// The training operators: their schemas, and their kernels for every device.
// python/treeattn/ops.py adds their fake kernels, gradients, autocast and vmap.
#include <torch/csrc/stable/library.h>

#include "bindings/call.h"

namespace treeattn::bindings {
namespace {

std::tuple<Tensor, Tensor> tree(Tensor x, Tensor select, Tensor negate, Tensor boundary,
                                Tensor leaves, Optional ranges, Optional label, bool mean,
                                bool join, bool coarse, Optional shortlist) {
  const auto [out, share] = Call(read_of(mean), "select", select)
                                .gate(x, select, negate, boundary, ranges, shortlist)
                                .leaves(leaves, label, join, coarse)
                                .forward();
  return {out, *share};
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> tree_backward(
    Tensor grad_out, Optional grad_share, int64_t x_columns, Tensor x, Tensor select, Tensor negate,
    Tensor boundary, Tensor leaves, Optional ranges, Optional label, bool mean, bool join,
    bool coarse, Optional shortlist) {
  const auto r = Call(read_of(mean), "select", select)
                     .gate(x, select, negate, boundary, ranges, shortlist)
                     .leaves(leaves, label, join, coarse)
                     .backward(grad_out, grad_share, x_columns);
  return {r.x, *r.select, *r.negate, *r.boundary, *r.leaves};
}

Tensor attention(Tensor x, Tensor select, Tensor negate, Tensor boundary, Optional ranges) {
  return std::get<0>(
      Call(Read::attention, "select", select).gate(x, select, negate, boundary, ranges).forward());
}

std::tuple<Tensor, Tensor, Tensor, Tensor> attention_backward(Tensor grad_out, int64_t x_columns,
                                                              Tensor x, Tensor select,
                                                              Tensor negate, Tensor boundary,
                                                              Optional ranges) {
  const auto r = Call(Read::attention, "select", select)
                     .gate(x, select, negate, boundary, ranges)
                     .backward(grad_out, {}, x_columns);
  return {r.x, *r.select, *r.negate, *r.boundary};
}

Tensor traverse(Tensor branches, Tensor leaves, bool mean) {
  return std::get<0>(
      Call(read_of(mean), "leaves", leaves).branches(branches).leaves(leaves).forward());
}

std::tuple<Tensor, Tensor> traverse_backward(Tensor grad_out, int64_t x_columns, Tensor branches,
                                             Tensor leaves, bool mean) {
  const auto r = Call(read_of(mean), "leaves", leaves)
                     .branches(branches)
                     .leaves(leaves)
                     .backward(grad_out, {}, x_columns);
  return {r.x, *r.leaves};
}

void register_kernels(torch::stable::detail::StableLibrary& m) {
  m.impl("tree", TREEATTN_BOX(&tree));
  m.impl("tree_backward", TREEATTN_BOX(&tree_backward));
  m.impl("attention", TREEATTN_BOX(&attention));
  m.impl("attention_backward", TREEATTN_BOX(&attention_backward));
  m.impl("traverse", TREEATTN_BOX(&traverse));
  m.impl("traverse_backward", TREEATTN_BOX(&traverse_backward));
}

}  // namespace

STABLE_TORCH_LIBRARY(treeattn, m) {
  m.def(
      "tree(Tensor x, Tensor select, Tensor negate, Tensor boundary, Tensor leaves, "
      "Tensor? ranges=None, Tensor? label=None, bool mean=False, bool join=False, "
      "bool coarse=False, Tensor? shortlist=None) -> (Tensor, Tensor)");
  m.def(
      "tree_backward(Tensor grad_out, Tensor? grad_share, int x_columns, Tensor x, "
      "Tensor select, Tensor negate, Tensor boundary, Tensor leaves, Tensor? ranges, "
      "Tensor? label, bool mean, bool join, bool coarse, Tensor? shortlist=None) "
      "-> (Tensor, Tensor, Tensor, Tensor, Tensor)");
  m.def(
      "attention(Tensor x, Tensor select, Tensor negate, Tensor boundary, Tensor? ranges=None) "
      "-> Tensor");
  m.def(
      "attention_backward(Tensor grad_out, int x_columns, Tensor x, Tensor select, "
      "Tensor negate, Tensor boundary, Tensor? ranges) -> (Tensor, Tensor, Tensor, Tensor)");
  m.def("traverse(Tensor branches, Tensor leaves, bool mean=False) -> Tensor");
  m.def(
      "traverse_backward(Tensor grad_out, int x_columns, Tensor branches, Tensor leaves, "
      "bool mean) -> (Tensor, Tensor)");
}

STABLE_TORCH_LIBRARY_IMPL(treeattn, CPU, m) { register_kernels(m); }
STABLE_TORCH_LIBRARY_IMPL(treeattn, CUDA, m) { register_kernels(m); }

}  // namespace treeattn::bindings
