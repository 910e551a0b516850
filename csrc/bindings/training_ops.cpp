// The training operators: schemas, checks and the allocation of results, for every device.
// python/treeattn/ops.py adds their fake kernels, gradients, autocast and vmap.
#include <torch/csrc/stable/library.h>

#include <optional>
#include <tuple>

#include "bindings/backend.h"
#include "bindings/checks.h"

namespace treeattn::bindings {
namespace {

using Optional = std::optional<Tensor>;

template <class T>
T* pointer(const Optional& tensor) {
  return tensor && tensor->numel() ? static_cast<T*>(tensor->data_ptr()) : nullptr;
}

// The arguments of any operator, checked and contiguous.
class Call {
 public:
  Call(Read read, const char* name, const Tensor& first_parameter)
      : like_(first_parameter), dtype_(like_.scalar_type()), read_(read) {
    require(dtype_ == ScalarType::Float || dtype_ == ScalarType::Double, name,
            " must have the dtype Float or Double, but has ", dtype_);
  }

  Call& gate(const Tensor& x, const Tensor& select, const Tensor& negate, const Tensor& boundary,
             const Optional& ranges) {
    require(select.dim() == 4 && select.numel() > 0,
            "select must have the shape [T, N, K, X], none of them 0, but has ", Shape::of(select));
    set_trees("select", select.size(0), select.size(1));
    slots_ = select.size(2), inputs_ = columns_ = select.size(3);
    require(slots_ <= kMaxSlots, "select may have up to ", kMaxSlots, " slots, but has ", slots_);
    select_ = check("select", select, "[T, N, K, X]", Shape::of(select));
    negate_ = check("negate", negate, "[T, N, K]", {{trees_, nodes_, slots_}});
    boundary_ = check("boundary", boundary, "[T, N, K]", {{trees_, nodes_, slots_}});
    rows_ = x.dim() ? x.size(0) : 0;
    if (ranges) {
      input_ = Input::codes;
      columns_ = x.dim() ? x.size(x.dim() - 1) : 0;
      require(columns_ > 0, "x, as codes, must have a column");
      x_ = checked("x, as codes,", x, "[B, C]", {{rows_, columns_}}, ScalarType::Byte, like_);
      ranges_ = checked("ranges", *ranges, "[X, 3]", {{inputs_, 3}}, ScalarType::Int, like_);
    } else if (x.scalar_type() == ScalarType::Bool) {
      input_ = Input::bits;
      x_ = checked("x, as bits,", x, "[B, X]", {{rows_, inputs_}}, ScalarType::Bool, like_);
    } else {
      input_ = Input::beliefs;
      x_ = check("x, as beliefs,", x, "[B, X, 2]", {{rows_, inputs_, 2}});
    }
    outputs_ = nodes_ + 1;
    return *this;
  }

  Call& branches(const Tensor& branches) {
    require(branches.dim() == 4 && branches.size(1) > 0,
            "branches must have the shape [B, T, N, 2] with T above 0, but has ",
            Shape::of(branches));
    set_trees("branches", branches.size(1), branches.size(2));
    rows_ = branches.size(0);
    x_ = check("branches", branches, "[B, T, N, 2]", {{rows_, trees_, nodes_, 2}});
    return *this;
  }

  Call& leaves(const Tensor& leaves, const Optional& label = {}, bool join = false,
               bool coarse = false) {
    require(leaves.dim() == 3 && leaves.size(2) > 0,
            "leaves must have the shape [T, L, V] with V above 0, but has ", Shape::of(leaves));
    require(!label || read_ == Read::logsum, "a label cannot be given with the mean");
    outputs_ = leaves.size(2), join_ = join, coarse_ = coarse;
    leaves_ = check("leaves", leaves, "[T, L, V]", {{trees_, nodes_ + 1, outputs_}});
    if (label) label_ = checked("label", *label, "[B]", {{rows_}}, ScalarType::Long, like_);
    return *this;
  }

  Call& variance(bool variance) {
    require(!variance || (read_ == Read::mean && join_ && outputs_ % 2 == 0),
            "the variance needs a joined mean of values and their squares");
    variance_ = variance;
    return *this;
  }

  // The output, and the shares where there are both a gate and leaves.
  std::tuple<Tensor, Optional> forward(const cpu::Memo& memo = {}) const {
    const Tensor out = empty(out_shape());
    const Optional share = select_ && leaves_ ? Optional(empty(share_shape())) : std::nullopt;
    with_problem([&](auto problem, auto real) {
      using Real = decltype(real);
      run(like_, problem, Outputs<Real>{pointer<Real>(out), pointer<Real>(share)}, memo);
    });
    return {out, share};
  }

  struct Results {
    Tensor x;
    Optional select, negate, boundary, leaves;
  };

  Results backward(const Tensor& grad_out, const Optional& grad_share, int64_t x_columns,
                   const cpu::Memo& memo = {}) const {
    const Tensor out = check("the output's gradient", grad_out, "of the output", out_shape());
    Optional share;
    if (grad_share) share = check("the shares' gradient", *grad_share, "[T, L]", share_shape());
    Shape x_shape = Shape::of(*x_);
    const int64_t most = input_ == Input::bits ? 0 : x_shape.sizes[1];
    require(x_columns == 0 || x_columns == most ||
                (input_ == Input::codes && 0 < x_columns && x_columns < most),
            "x cannot have a gradient for ", x_columns, " columns");
    x_shape.sizes[1] = x_columns;
    const auto like = [&](const Optional& t) {
      return t ? Optional(empty(Shape::of(*t))) : std::nullopt;
    };
    const Results r{empty(x_shape), like(select_), like(negate_), like(boundary_), like(leaves_)};
    with_problem([&](auto problem, auto real) {
      using Real = decltype(real);
      run(like_, problem,
          Gradients<Real>{pointer<Real>(out), pointer<Real>(share), x_columns, pointer<Real>(r.x),
                          pointer<Real>(r.select), pointer<Real>(r.negate),
                          pointer<Real>(r.boundary), pointer<Real>(r.leaves)},
          memo);
    });
    return r;
  }

 private:
  Tensor check(const char* name, const Tensor& tensor, const char* pattern,
               const Shape& shape) const {
    return checked(name, tensor, pattern, shape, dtype_, like_);
  }

  Tensor empty(const Shape& shape) const { return torch::stable::new_empty(like_, shape.sizes); }
  Shape out_shape() const {
    return join_ ? Shape{{rows_, outputs_}} : Shape{{rows_, trees_, outputs_}};
  }
  Shape share_shape() const { return {{trees_, nodes_ + 1}}; }

  void set_trees(const char* name, int64_t trees, int64_t nodes) {
    require(nodes > 0 && (nodes & (nodes + 1)) == 0 && nodes < 1 << kMaxDepth, name,
            " must have N = 2^depth - 1 nodes, for a depth from 1 to ", kMaxDepth, ", but has ",
            nodes);
    trees_ = trees, nodes_ = nodes;
  }

  template <class Real>
  Problem<Real> problem() const {
    return {input_,
            read_,
            join_,
            coarse_,
            __builtin_popcountll(nodes_),
            static_cast<int>(slots_),
            rows_,
            columns_,
            inputs_,
            trees_,
            outputs_,
            pointer<void>(x_),
            pointer<int32_t>(ranges_),
            pointer<Real>(select_),
            pointer<Real>(negate_),
            pointer<Real>(boundary_),
            pointer<Real>(leaves_),
            pointer<int64_t>(label_),
            variance_};
  }

  template <class Function>
  void with_problem(Function function) const {
    dtype_ == ScalarType::Float ? function(problem<float>(), 0.0f)
                                : function(problem<double>(), 0.0);
  }

  const Tensor like_;
  const ScalarType dtype_;
  const Read read_;
  Input input_ = Input::branches;
  bool join_ = false, coarse_ = false, variance_ = false;
  int64_t rows_ = 0, columns_ = 0, inputs_ = 0, trees_ = 0, nodes_ = 0, slots_ = 0, outputs_ = 0;
  Optional x_, ranges_, select_, negate_, boundary_, leaves_, label_;
};

Read read_of(bool mean) { return mean ? Read::mean : Read::logsum; }

std::tuple<Tensor, Tensor> tree(Tensor x, Tensor select, Tensor negate, Tensor boundary,
                                Tensor leaves, Optional ranges, Optional label, bool mean,
                                bool join, bool coarse) {
  const auto [out, share] = Call(read_of(mean), "select", select)
                                .gate(x, select, negate, boundary, ranges)
                                .leaves(leaves, label, join, coarse)
                                .forward();
  return {out, *share};
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> tree_backward(
    Tensor grad_out, Optional grad_share, int64_t x_columns, Tensor x, Tensor select, Tensor negate,
    Tensor boundary, Tensor leaves, Optional ranges, Optional label, bool mean, bool join,
    bool coarse) {
  const auto r = Call(read_of(mean), "select", select)
                     .gate(x, select, negate, boundary, ranges)
                     .leaves(leaves, label, join, coarse)
                     .backward(grad_out, grad_share, x_columns);
  return {r.x, *r.select, *r.negate, *r.boundary, *r.leaves};
}

// `tree` for eager calls on the CPU. With `keep` it leaves a memo for its backward pass.
std::tuple<Tensor, Tensor, Tensor> eager_tree(Tensor x, Tensor select, Tensor negate,
                                              Tensor boundary, Tensor leaves, Optional ranges,
                                              Optional label, bool mean, bool join, bool coarse,
                                              bool variance, bool keep) {
  Optional kept;
  const auto allocate = [&](int64_t bytes) {
    kept = torch::stable::new_empty(select, {bytes}, ScalarType::Byte);
    return pointer<void>(kept);
  };
  cpu::Memo memo;
  if (keep) memo.allocate = allocate;
  const auto [out, share] = Call(read_of(mean), "select", select)
                                .gate(x, select, negate, boundary, ranges)
                                .leaves(leaves, label, join, coarse)
                                .variance(variance)
                                .forward(memo);
  if (!kept) allocate(0);
  return {out, *share, *kept};
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> eager_tree_backward(
    Tensor grad_out, Optional grad_share, int64_t x_columns, Tensor x, Tensor select, Tensor negate,
    Tensor boundary, Tensor leaves, Optional ranges, Optional label, Tensor memo, bool mean,
    bool join, bool coarse, bool variance) {
  const Tensor kept = checked("memo", memo, "[bytes]", {{memo.numel()}}, ScalarType::Byte, select);
  const auto r =
      Call(read_of(mean), "select", select)
          .gate(x, select, negate, boundary, ranges)
          .leaves(leaves, label, join, coarse)
          .variance(variance)
          .backward(grad_out, grad_share, x_columns, {{}, pointer<void>(kept), kept.numel()});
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
  m.impl("tree", TORCH_BOX(&tree));
  m.impl("tree_backward", TORCH_BOX(&tree_backward));
  m.impl("attention", TORCH_BOX(&attention));
  m.impl("attention_backward", TORCH_BOX(&attention_backward));
  m.impl("traverse", TORCH_BOX(&traverse));
  m.impl("traverse_backward", TORCH_BOX(&traverse_backward));
}

}  // namespace

STABLE_TORCH_LIBRARY(treeattn, m) {
  m.def(
      "tree(Tensor x, Tensor select, Tensor negate, Tensor boundary, Tensor leaves, "
      "Tensor? ranges=None, Tensor? label=None, bool mean=False, bool join=False, "
      "bool coarse=False) -> (Tensor, Tensor)");
  m.def(
      "tree_backward(Tensor grad_out, Tensor? grad_share, int x_columns, Tensor x, "
      "Tensor select, Tensor negate, Tensor boundary, Tensor leaves, Tensor? ranges, "
      "Tensor? label, bool mean, bool join, bool coarse) "
      "-> (Tensor, Tensor, Tensor, Tensor, Tensor)");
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

STABLE_TORCH_LIBRARY_IMPL(treeattn, CPU, m) {
  register_kernels(m);
  m.impl("_eager_tree", TORCH_BOX(&eager_tree));
  m.impl("_eager_tree_backward", TORCH_BOX(&eager_tree_backward));
}
STABLE_TORCH_LIBRARY_IMPL(treeattn, CUDA, m) { register_kernels(m); }

}  // namespace treeattn::bindings
