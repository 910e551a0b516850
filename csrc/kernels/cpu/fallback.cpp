#include "kernels/cpu/fallback.h"

#include <algorithm>

#include "kernels/wide.h"

namespace treeattn::cpu {
namespace {

const Wide kOne = Wide::of(1);

// Probabilities in both forms. Most slots can do their long sums over the inputs in plain float64.
struct Probabilities {
  explicit Probabilities(int64_t size) : wide(size), plain(size) {}
  void set(int64_t i, const Wide& value) { wide[i] = value, plain[i] = static_cast<double>(value); }

  std::vector<Wide> wide;
  std::vector<double> plain;
};

// A slot's choices, and the input of each.
struct Choices {
  int64_t count;
  const int32_t* shortlist;

  int64_t operator[](int64_t j) const { return shortlist ? shortlist[j] : j; }
};

template <class N>
Belief<N> select(const N* s, const N* no, const N* yes, Choices of) {
  Belief<N> y{};
  for (int64_t j = 0; j < of.count; ++j) y = {y.no + s[j] * no[of[j]], y.yes + s[j] * yes[of[j]]};
  return y;
}

template <class N>
void select_backward(const N* s, const N* no, const N* yes, Choices of, const Belief<N>& y,
                     const N& grad, double* grad_logits, double* grad_x) {
  for (int64_t j = 0; j < of.count; ++j) {
    const int64_t i = of[j];
    const N weight = grad * s[j];
    grad_logits[j] += static_cast<double>(weight * (yes[i] * y.no - no[i] * y.yes));
    grad_x[i] += static_cast<double>(weight * no[i] * yes[i]);
  }
}

template <class Real>
class WideGate {
 public:
  WideGate(const Problem<Real>& p, int64_t tree)
      : p_(p),
        count_(p.n_nodes() * p.slots),
        first_(tree * count_),
        width_(p.n_choices()),
        selection_(count_ * width_),
        no_(p.inputs),
        yes_(p.inputs),
        y_(count_),
        rest_(count_),
        moments_(count_) {
    for (int64_t s = 0; s < count_; ++s) {
      slots_.push_back(
          make_slot(wide_belief(p.negate[first_ + s]), wide_belief(p.boundary[first_ + s])));
      const Real* logits = p.select + (first_ + s) * width_;
      const double top = *std::max_element(logits, logits + width_);
      Wide* weights = &selection_.wide[s * width_];
      Wide total;
      for (int64_t i = 0; i < width_; ++i)
        total = total + (weights[i] = Wide::from_log(logits[i] - top));
      for (int64_t i = 0; i < width_; ++i) selection_.set(s * width_ + i, weights[i] / total);
    }
  }

  void forward(int64_t row, std::vector<Belief<Wide>>& branches) {
    for (int64_t i = 0; i < p_.inputs; ++i) {
      const Belief<Wide> x = input(row, i);
      no_.set(i, x.no), yes_.set(i, x.yes);
    }
    for (int64_t s = count_ - 1; s >= 0; --s) {
      const int64_t at = s * width_;
      const Belief<double> y =
          select(&selection_.plain[at], no_.plain.data(), yes_.plain.data(), choices(s));
      y_[s] = is_plain(y)
                  ? Belief<Wide>{Wide::of(y.no), Wide::of(y.yes)}
                  : select(&selection_.wide[at], no_.wide.data(), yes_.wide.data(), choices(s));
      Belief<Wide>& verdict = branches[s / p_.slots];
      rest_[s] = (s + 1) % p_.slots ? verdict : Belief<Wide>{{}, kOne};
      verdict = compare(slots_[s], y_[s], rest_[s]);
    }
  }

  void backward(int64_t row, std::vector<Wide>& grad_right, const Gradients<Real>& grads) {
    std::vector<double> grad_x(p_.inputs);
    grad_logits_.resize(count_ * width_);
    for (int64_t s = 0; s < count_; ++s) {
      const int64_t at = s * width_;
      const Wide grad =
          compare_backward(slots_[s], y_[s], rest_[s], grad_right[s / p_.slots], moments_[s]);
      const Belief<double> y{static_cast<double>(y_[s].no), static_cast<double>(y_[s].yes)};
      if (is_plain(y) && grad.exponent <= 1) {
        select_backward(&selection_.plain[at], no_.plain.data(), yes_.plain.data(), choices(s), y,
                        static_cast<double>(grad), &grad_logits_[at], grad_x.data());
      } else {
        select_backward(&selection_.wide[at], no_.wide.data(), yes_.wide.data(), choices(s), y_[s],
                        grad, &grad_logits_[at], grad_x.data());
      }
    }
    if (!grads.x || p_.input != Input::beliefs) return;
    Real* to = grads.x + 2 * row * p_.inputs;
    for (int64_t i = 0; i < p_.inputs; ++i) to[2 * i] -= grad_x[i], to[2 * i + 1] += grad_x[i];
  }

  void add_parameter_gradients(const Gradients<Real>& grads) const {
    for (int64_t s = 0; s < count_; ++s) {
      grads.negate[first_ + s] +=
          static_cast<double>(negate_logit_gradient(slots_[s], moments_[s]));
      grads.boundary[first_ + s] +=
          static_cast<double>(boundary_logit_gradient(slots_[s], moments_[s]));
    }
    for (size_t i = 0; i < grad_logits_.size(); ++i)
      grads.select[first_ * width_ + i] += grad_logits_[i];
  }

 private:
  Choices choices(int64_t s) const {
    return {width_, p_.shortlist ? p_.shortlist + (first_ + s) * width_ : nullptr};
  }

  static bool is_plain(const Belief<double>& y) { return std::min(y.no, y.yes) > 1e-200; }

  Belief<Wide> input(int64_t row, int64_t i) const {
    if (p_.input == Input::beliefs) {
      const Real* x = static_cast<const Real*>(p_.x) + 2 * (row * p_.inputs + i);
      return wide_belief(static_cast<double>(x[1]) - x[0]);
    }
    const uint8_t* x = static_cast<const uint8_t*>(p_.x) + row * p_.columns;
    const auto within = [&](const int32_t* r) { return r[1] <= x[r[0]] && x[r[0]] <= r[2]; };
    const bool holds = p_.input == Input::bits ? x[i] : within(p_.ranges + 3 * i);
    return holds ? Belief<Wide>{{}, kOne} : Belief<Wide>{kOne, {}};
  }

  const Problem<Real>& p_;
  const int64_t count_, first_;  // of the tree's slots
  const int64_t width_;
  Probabilities selection_, no_, yes_;
  std::vector<SoftSlot<Wide>> slots_;
  std::vector<Belief<Wide>> y_, rest_;
  std::vector<Moments<Wide>> moments_;
  std::vector<double> grad_logits_;
};

template <class Real>
class WideTree {
 public:
  WideTree(const Problem<Real>& p, int64_t tree)
      : p_(p),
        tree_(tree),
        nodes_(p.n_nodes()),
        gate_(p, tree),
        branches_(nodes_),
        mass_(2 * nodes_ + 1),
        grad_mass_(mass_.size()),
        grad_right_(nodes_),
        sums_(p.outputs) {
    const int64_t size = p.read == Read::attention ? 0 : p.n_leaves() * p.outputs;
    for (int64_t i = 0; i < size; ++i) leaves_.push_back(Wide::from_log(p.leaves[tree * size + i]));
  }

  const std::vector<Wide>& forward(int64_t row) {
    gate_.forward(row, branches_);
    for (int64_t n = 0; p_.input == Input::branches && n < nodes_; ++n) {
      const Real* x = static_cast<const Real*>(p_.x) + branch_index(row, n);
      branches_[n] = {Wide::from_log(x[0]), Wide::from_log(x[1])};
    }
    mass_[0] = kOne;
    for (int64_t n = 0; n < nodes_; ++n) {
      const Belief<Wide> children = split(mass_[n], branches_[n]);
      mass_[2 * n + 1] = children.no, mass_[2 * n + 2] = children.yes;
    }
    if (p_.read == Read::attention) {
      sums_.assign(mass_.begin() + nodes_, mass_.end());
      return sums_;
    }
    sums_.assign(p_.outputs, {});
    for (int64_t l = 0; l <= nodes_; ++l) {
      const Wide weighted = mass_[nodes_ + l] * weight(row, l);
      for (int64_t j = 0; j < p_.outputs; ++j)
        sums_[j] = sums_[j] + weighted * leaves_[l * p_.outputs + j];
    }
    return sums_;
  }

  void backward(int64_t row, const Gradients<Real>& grads) {
    forward(row);
    const Real* grad_out = grads.out + p_.out_index(row, tree_);
    for (int64_t j = 0; j < p_.outputs; ++j) sums_[j] = Wide::of(grad_out[j]) / sums_[j];
    for (int64_t l = 0; l <= nodes_; ++l)
      grad_mass_[nodes_ + l] = p_.read == Read::attention ? sums_[l] : leaf_backward(row, l, grads);
    for (int64_t n = nodes_ - 1; n >= 0; --n) {
      const Belief<Wide> children{grad_mass_[2 * n + 1], grad_mass_[2 * n + 2]};
      grad_mass_[n] = split_backward(branches_[n], children);
      grad_right_[n] = mass_[n] * (children.yes - children.no);
      if (p_.input != Input::branches || !grads.x) continue;
      grads.x[branch_index(row, n)] += static_cast<double>(mass_[2 * n + 1] * children.no);
      grads.x[branch_index(row, n) + 1] += static_cast<double>(mass_[2 * n + 2] * children.yes);
    }
    gate_.backward(row, grad_right_, grads);
  }

  const WideGate<Real>& gate() const { return gate_; }

 private:
  int64_t branch_index(int64_t row, int64_t n) const {
    return 2 * ((row * p_.trees + tree_) * nodes_ + n);
  }

  Wide weight(int64_t row, int64_t l) const {
    return p_.label ? kOne / leaves_[l * p_.outputs + p_.label[row]] : kOne;
  }

  // Adds to a leaf's gradient, and returns that of its mass.
  Wide leaf_backward(int64_t row, int64_t l, const Gradients<Real>& grads) const {
    Real* to = grads.leaves + (tree_ * p_.n_leaves() + l) * p_.outputs;
    const Wide mass = mass_[nodes_ + l], scale = weight(row, l);
    Wide total;
    for (int64_t j = 0; j < p_.outputs; ++j) {
      const Wide term = sums_[j] * leaves_[l * p_.outputs + j] * scale;
      to[j] += static_cast<double>(mass * term);
      total = total + term;
    }
    if (p_.label) to[p_.label[row]] -= static_cast<double>(mass * total);
    return total;
  }

  const Problem<Real>& p_;
  const int64_t tree_, nodes_;
  WideGate<Real> gate_;  // has no slots where the branches are given
  std::vector<Belief<Wide>> branches_;
  std::vector<Wide> leaves_, mass_, grad_mass_, grad_right_, sums_;
};

}  // namespace

template <class Real>
void fallback_forward(const Problem<Real>& p, int64_t tree, const std::vector<int64_t>& rows,
                      Real* out) {
  WideTree<Real> wide(p, tree);
  for (int64_t row : rows) {
    const std::vector<Wide>& sums = wide.forward(row);
    Real* to = out + p.out_index(row, tree);
    for (int64_t j = 0; j < p.outputs; ++j) to[j] = (p.join ? to[j] : 0) + sums[j].log();
  }
}

template <class Real>
void fallback_backward(const Problem<Real>& p, int64_t tree, const std::vector<int64_t>& rows,
                       const Gradients<Real>& grads) {
  WideTree<Real> wide(p, tree);
  for (int64_t row : rows) wide.backward(row, grads);
  wide.gate().add_parameter_gradients(grads);
}

template void fallback_forward(const Problem<float>&, int64_t, const std::vector<int64_t>&, float*);
template void fallback_forward(const Problem<double>&, int64_t, const std::vector<int64_t>&,
                               double*);
template void fallback_backward(const Problem<float>&, int64_t, const std::vector<int64_t>&,
                                const Gradients<float>&);
template void fallback_backward(const Problem<double>&, int64_t, const std::vector<int64_t>&,
                                const Gradients<double>&);

}  // namespace treeattn::cpu
