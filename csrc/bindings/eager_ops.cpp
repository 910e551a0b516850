// Private operators for calls on the CPU that are not traced. With `keep`, a forward operator
// leaves a memo for its backward operator, whose size depends on the machine.
#include <torch/csrc/stable/library.h>

#include "bindings/call.h"
#include "kernels/cpu/loss.h"

namespace treeattn::bindings {
namespace {

using FiveGradients = std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor>;

class NewMemo {
 public:
  NewMemo(const Tensor& like, bool keep) : like_(like), keep_(keep) {}

  cpu::Memo request() {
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

cpu::Memo old_memo(const Tensor& memo) {
  require(memo.scalar_type() == ScalarType::Byte && memo.is_contiguous(),
          "memo must be the one that the forward operator gave");
  return {{}, pointer<void>(memo), memo.numel()};
}

std::tuple<Tensor, Tensor, Tensor> tree(Tensor x, Tensor select, Tensor negate, Tensor boundary,
                                        Tensor leaves, Optional ranges, Optional label, bool mean,
                                        bool join, bool coarse, bool variance, bool keep) {
  NewMemo memo(select, keep);
  const auto [out, share] = Call(read_of(mean), "select", select)
                                .gate(x, select, negate, boundary, ranges)
                                .leaves(leaves, label, join, coarse)
                                .variance(variance)
                                .forward(memo.request());
  return {out, *share, memo.tensor()};
}

FiveGradients tree_backward(Tensor grad_out, Optional grad_share, int64_t x_columns, Tensor x,
                            Tensor select, Tensor negate, Tensor boundary, Tensor leaves,
                            Optional ranges, Optional label, Tensor memo, bool mean, bool join,
                            bool coarse, bool variance) {
  const auto r = Call(read_of(mean), "select", select)
                     .gate(x, select, negate, boundary, ranges)
                     .leaves(leaves, label, join, coarse)
                     .variance(variance)
                     .backward(grad_out, grad_share, x_columns, old_memo(memo));
  return {r.x, *r.select, *r.negate, *r.boundary, *r.leaves};
}

// The checked arguments of the loss. A target of labels means classes.
struct LossCall {
  LossCall(const Tensor& x, const Tensor& select, const Tensor& negate, const Tensor& boundary,
           const Tensor& leaves, const Optional& ranges, const Tensor& target, bool values,
           double sharpness)
      : call(Read::logsum, "select", select) {
    require(select.scalar_type() == ScalarType::Float, "select must have the dtype Float");
    const bool classes = target.scalar_type() == ScalarType::Long;
    call.gate(x, select, negate, boundary, ranges).leaves(leaves, classes ? target : Optional());
    problem = call.problem<float>();
    check_indices(problem);
    if (!classes)
      targets = call.check("target", target, "[B, V]", {{problem.rows, problem.outputs}});
    loss.kind = classes ? cpu::Loss::classes : values ? cpu::Loss::values : cpu::Loss::bits;
    loss.sharpness = sharpness, loss.target = pointer<float>(targets);
  }

  Shape state_shape() const { return {{cpu::loss_state_size(problem, loss)}}; }

  Call call;
  Problem<float> problem;
  Optional targets;
  cpu::Loss loss{};
};

std::tuple<Tensor, Tensor, Tensor> loss(Tensor x, Tensor select, Tensor negate, Tensor boundary,
                                        Tensor leaves, Optional ranges, Tensor target,
                                        Optional weight, bool values, double sharpness,
                                        double balance, bool keep) {
  LossCall c(x, select, negate, boundary, leaves, ranges, target, values, sharpness);
  if (weight) weight = c.call.check("weight", *weight, "[B]", {{c.problem.rows}});
  c.loss.weight = pointer<float>(weight), c.loss.balance = balance;
  const Tensor value = c.call.empty({}), state = c.call.empty(c.state_shape());
  NewMemo memo(select, keep);
  *pointer<float>(value) =
      cpu::loss_forward(c.problem, c.loss, pointer<float>(state), torch_threads(), memo.request());
  return {value, state, memo.tensor()};
}

FiveGradients loss_backward(Tensor grad, int64_t x_columns, Tensor x, Tensor select, Tensor negate,
                            Tensor boundary, Tensor leaves, Optional ranges, Tensor target,
                            Tensor state, Tensor memo, bool values, double sharpness) {
  const LossCall c(x, select, negate, boundary, leaves, ranges, target, values, sharpness);
  grad = c.call.check("the loss's gradient", grad, "of a number", {});
  state = c.call.check("state", state, "that forward gave", c.state_shape());
  const Call::Results r = c.call.empty_gradients(x_columns);
  cpu::loss_backward(c.problem, c.loss, pointer<float>(state), r.pointers<float>(grad, {}),
                     torch_threads(), old_memo(memo));
  return {r.x, *r.select, *r.negate, *r.boundary, *r.leaves};
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(treeattn, m) {
  m.def(
      "_eager_tree(Tensor x, Tensor select, Tensor negate, Tensor boundary, Tensor leaves, "
      "Tensor? ranges, Tensor? label, bool mean, bool join, bool coarse, bool variance, bool keep) "
      "-> (Tensor, Tensor, Tensor)");
  m.def(
      "_eager_tree_backward(Tensor grad_out, Tensor? grad_share, int x_columns, Tensor x, "
      "Tensor select, Tensor negate, Tensor boundary, Tensor leaves, Tensor? ranges, "
      "Tensor? label, Tensor memo, bool mean, bool join, bool coarse, bool variance) "
      "-> (Tensor, Tensor, Tensor, Tensor, Tensor)");
  m.def(
      "_eager_loss(Tensor x, Tensor select, Tensor negate, Tensor boundary, Tensor leaves, "
      "Tensor? ranges, Tensor target, Tensor? weight, bool values, float sharpness, "
      "float balance, bool keep) -> (Tensor, Tensor, Tensor)");
  m.def(
      "_eager_loss_backward(Tensor grad, int x_columns, Tensor x, Tensor select, Tensor negate, "
      "Tensor boundary, Tensor leaves, Tensor? ranges, Tensor target, Tensor state, Tensor memo, "
      "bool values, float sharpness) -> (Tensor, Tensor, Tensor, Tensor, Tensor)");
}

STABLE_TORCH_LIBRARY_IMPL(treeattn, CPU, m) {
  m.impl("_eager_tree", TORCH_BOX(&tree));
  m.impl("_eager_tree_backward", TORCH_BOX(&tree_backward));
  m.impl("_eager_loss", TORCH_BOX(&loss));
  m.impl("_eager_loss_backward", TORCH_BOX(&loss_backward));
}

}  // namespace treeattn::bindings
