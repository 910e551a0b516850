// Private operators for calls that are not traced. With `keep`, a forward operator
// leaves a memo for its backward operator, whose size depends on the machine.
#include <torch/csrc/stable/library.h>

#include "bindings/call.h"

namespace treeattn::bindings {
namespace {

using FiveGradients = std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor>;

class NewMemo {
 public:
  NewMemo(const Tensor& like, bool keep) : like_(like), keep_(keep) {}

  Memo request() {
    if (!keep_) return {};
    return {[this](int64_t bytes) { return pointer<void>(kept_ = allocate(bytes)); }};
  }
  Tensor tensor() const { return kept_ ? *kept_ : allocate(0); }

 private:
  Tensor allocate(int64_t bytes) const {
    return bindings::allocate(like_, {{bytes}}, ScalarType::Byte);
  }

  const Tensor& like_;
  const bool keep_;
  Optional kept_;
};

Memo old_memo(const Tensor& memo) {
  require(memo.scalar_type() == ScalarType::Byte && memo.is_contiguous(),
          "memo must be the one that the forward operator gave");
  return {{}, pointer<void>(memo), memo.numel()};
}

std::tuple<Tensor, Tensor, Tensor> tree(Tensor x, Tensor select, Tensor negate, Tensor boundary,
                                        Tensor leaves, Optional ranges, Optional shortlist,
                                        Optional label, bool mean, bool join, bool coarse,
                                        bool variance, bool keep) {
  NewMemo memo(select, keep);
  const auto [out, share] = Call(read_of(mean), "select", select)
                                .gate(x, select, negate, boundary, ranges, shortlist)
                                .leaves(leaves, label, join, coarse)
                                .variance(variance)
                                .forward(memo.request());
  return {out, *share, memo.tensor()};
}

FiveGradients tree_backward(Tensor grad_out, Optional grad_share, int64_t x_columns, Tensor x,
                            Tensor select, Tensor negate, Tensor boundary, Tensor leaves,
                            Optional ranges, Optional shortlist, Optional label, Tensor memo,
                            bool mean, bool join, bool coarse, bool variance) {
  const auto r = Call(read_of(mean), "select", select)
                     .gate(x, select, negate, boundary, ranges, shortlist)
                     .leaves(leaves, label, join, coarse)
                     .variance(variance)
                     .backward(grad_out, grad_share, x_columns, old_memo(memo));
  return {r.x, *r.select, *r.negate, *r.boundary, *r.leaves};
}

std::tuple<Tensor, Tensor, Tensor> loss(Tensor x, Tensor select, Tensor negate, Tensor boundary,
                                        Tensor leaves, Optional ranges, Optional shortlist,
                                        Tensor target, Optional weight, Tensor progress,
                                        bool values, double balance, bool keep) {
  NewMemo memo(select, keep);
  const auto [value, state] = Call(Read::logsum, "select", select)
                                  .gate(x, select, negate, boundary, ranges, shortlist)
                                  .loss(leaves, target, weight, progress, values, balance)
                                  .forward(memo.request());
  return {value, *state, memo.tensor()};
}

FiveGradients loss_backward(Tensor grad, int64_t x_columns, Tensor x, Tensor select, Tensor negate,
                            Tensor boundary, Tensor leaves, Optional ranges, Optional shortlist,
                            Tensor target, Tensor state, Tensor memo, bool values) {
  const auto r = Call(Read::logsum, "select", select)
                     .gate(x, select, negate, boundary, ranges, shortlist)
                     .loss(leaves, target, {}, {}, values, 0, state)
                     .backward(grad, {}, x_columns, old_memo(memo));
  return {r.x, *r.select, *r.negate, *r.boundary, *r.leaves};
}

void register_kernels(torch::stable::detail::StableLibrary& m) {
  m.impl("_eager_tree", TREEATTN_BOX(&tree));
  m.impl("_eager_tree_backward", TREEATTN_BOX(&tree_backward));
  m.impl("_eager_loss", TREEATTN_BOX(&loss));
  m.impl("_eager_loss_backward", TREEATTN_BOX(&loss_backward));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(treeattn, m) {
  m.def(
      "_eager_tree(Tensor x, Tensor select, Tensor negate, Tensor boundary, Tensor leaves, "
      "Tensor? ranges, Tensor? shortlist, Tensor? label, bool mean, bool join, bool coarse, bool "
      "variance, bool keep) "
      "-> (Tensor, Tensor, Tensor)");
  m.def(
      "_eager_tree_backward(Tensor grad_out, Tensor? grad_share, int x_columns, Tensor x, "
      "Tensor select, Tensor negate, Tensor boundary, Tensor leaves, Tensor? ranges, "
      "Tensor? shortlist, Tensor? label, Tensor memo, bool mean, bool join, bool coarse, bool "
      "variance) "
      "-> (Tensor, Tensor, Tensor, Tensor, Tensor)");
  m.def(
      "_eager_loss(Tensor x, Tensor select, Tensor negate, Tensor boundary, Tensor leaves, "
      "Tensor? ranges, Tensor? shortlist, Tensor target, Tensor? weight, Tensor progress, "
      "bool values, float balance, bool keep) -> (Tensor, Tensor, Tensor)");
  m.def(
      "_eager_loss_backward(Tensor grad, int x_columns, Tensor x, Tensor select, Tensor negate, "
      "Tensor boundary, Tensor leaves, Tensor? ranges, Tensor? shortlist, Tensor target, "
      "Tensor state, Tensor memo, bool values) -> (Tensor, Tensor, Tensor, Tensor, Tensor)");
}

STABLE_TORCH_LIBRARY_IMPL(treeattn, CPU, m) { register_kernels(m); }
STABLE_TORCH_LIBRARY_IMPL(treeattn, CUDA, m) { register_kernels(m); }

}  // namespace treeattn::bindings
