// The arguments and results of a training operator, on their way to and from the kernels.
#pragma once

#include <optional>
#include <tuple>

#include "bindings/backend.h"
#include "bindings/checks.h"
#include "kernels/loss.h"

namespace treeattn::bindings {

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
             const Optional& ranges, const Optional& shortlist = {}) {
    require(select.dim() == 4 && select.numel() > 0,
            "select must have the shape [T, N, K, X], none of them 0, but has ", Shape::of(select));
    set_trees("select", select.size(0), select.size(1));
    slots_ = select.size(2), inputs_ = columns_ = select.size(3);
    require(slots_ <= kMaxSlots, "select may have up to ", kMaxSlots, " slots, but has ", slots_);
    select_ = check("select", select, "[T, N, K, X]", Shape::of(select));
    negate_ = check("negate", negate, "[T, N, K]", {{trees_, nodes_, slots_}});
    boundary_ = check("boundary", boundary, "[T, N, K]", {{trees_, nodes_, slots_}});
    if (shortlist) {
      shortlist_ = checked("the shortlist", *shortlist, "of its logits", Shape::of(select),
                           ScalarType::Int, like_);
      const int axis = ranges ? 0 : 1;
      const Tensor& each = ranges ? *ranges : x;
      inputs_ = columns_ = each.dim() > axis ? each.size(axis) : 0;
      require(inputs_ > 0, "x must have an input for a shortlist to name");
    }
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

  // The output is then the loss. A target of labels means classes.
  Call& loss(const Tensor& leaves, const Tensor& target, const Optional& weight,
             const Optional& progress, bool values, double balance, const Optional& state = {}) {
    const bool classes = target.scalar_type() == ScalarType::Long;
    this->leaves(leaves, classes ? target : Optional());
    kind_ = classes ? Leaf::classes : values ? Leaf::values : Leaf::bits, balance_ = balance;
    if (!classes) target_ = check("target", target, "[B, V]", {{rows_, outputs_}});
    if (weight) weight_ = check("weight", *weight, "[B]", {{rows_}});
    if (progress) progress_ = check("progress", *progress, "of a number", {});
    const Shape shape{{LossSteps<float>::state_size(problem<float>())}};
    state_ = state ? check("state", *state, "that forward gave", shape) : empty(shape);
    return *this;
  }

  // The output, and then a loss's state, or the shares where there are both a gate and leaves.
  std::tuple<Tensor, Optional> forward(const Memo& memo = {}) const {
    const Tensor out = empty(out_shape());
    const Optional share = select_ && leaves_ && !state_ ? empty(share_shape()) : Optional();
    with_problem([&](auto problem, auto real) {
      using Real = decltype(real);
      run(like_, problem, Outputs<Real>{pointer<Real>(out), pointer<Real>(share)}, memo);
    });
    return {out, state_ ? state_ : share};
  }

  struct Results {
    Tensor x;
    Optional select, negate, boundary, leaves;

    template <class Real>
    Gradients<Real> pointers(const Tensor& grad_out, const Optional& grad_share) const {
      return {pointer<Real>(grad_out), pointer<Real>(grad_share), x.size(1),
              pointer<Real>(x),        pointer<Real>(select),     pointer<Real>(negate),
              pointer<Real>(boundary), pointer<Real>(leaves)};
    }
  };

  Results backward(const Tensor& grad_out, const Optional& grad_share, int64_t x_columns,
                   const Memo& memo = {}) const {
    const Tensor out = check("the output's gradient", grad_out, "of the output", out_shape());
    Optional share;
    if (grad_share) share = check("the shares' gradient", *grad_share, "[T, L]", share_shape());
    const Results r = empty_gradients(x_columns);
    with_problem([&](auto problem, auto real) {
      run(like_, problem, r.pointers<decltype(real)>(out, share), memo);
    });
    return r;
  }

 private:
  Results empty_gradients(int64_t x_columns) const {
    Shape x_shape = Shape::of(*x_);
    const int64_t most = input_ == Input::bits ? 0 : x_shape.sizes[1];
    require(x_columns == 0 || x_columns == most ||
                (input_ == Input::codes && 0 < x_columns && x_columns < most),
            "x cannot have a gradient for ", x_columns, " columns");
    x_shape.sizes[1] = x_columns;
    const auto like = [&](const Optional& t) {
      return t ? Optional(empty(Shape::of(*t))) : std::nullopt;
    };
    return {empty(x_shape), like(select_), like(negate_), like(boundary_), like(leaves_)};
  }

  Tensor check(const char* name, const Tensor& tensor, const char* pattern,
               const Shape& shape) const {
    return checked(name, tensor, pattern, shape, dtype_, like_);
  }

  Tensor empty(const Shape& shape) const { return allocate(like_, shape, like_.scalar_type()); }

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
            variance_,
            pointer<int32_t>(shortlist_),
            shortlist_ ? shortlist_->size(3) : 0,
            {kind_, static_cast<Real>(balance_), pointer<Real>(progress_), pointer<Real>(target_),
             pointer<Real>(weight_), pointer<Real>(state_)}};
  }

  Shape out_shape() const {
    if (state_) return {};
    return join_ ? Shape{{rows_, outputs_}} : Shape{{rows_, trees_, outputs_}};
  }
  Shape share_shape() const { return {{trees_, nodes_ + 1}}; }

  void set_trees(const char* name, int64_t trees, int64_t nodes) {
    require(nodes > 0 && (nodes & (nodes + 1)) == 0 && nodes < 1 << kMaxDepth, name,
            " must have N = 2^depth - 1 nodes, for a depth from 1 to ", kMaxDepth, ", but has ",
            nodes);
    trees_ = trees, nodes_ = nodes;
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
  Optional x_, ranges_, select_, negate_, boundary_, leaves_, label_, shortlist_;
  Leaf kind_ = Leaf::none;
  double balance_ = 0;
  Optional target_, weight_, progress_, state_;
};

inline Read read_of(bool mean) { return mean ? Read::mean : Read::logsum; }

}  // namespace treeattn::bindings
