// A layer's whole loss around its passes: the leaves become a table, the trees read it, and the
// outputs become costs. python/treeattn/nn/losses.py defines it.
//
// A team works on one leaf or row. On the CPU it is one thread, whose numbers are vectors of
// leaves or rows. On CUDA it is some lanes, and each takes every `step`-th output from its `first`.
#pragma once

#include <cmath>

#include "kernels/args.h"

namespace treeattn {

template <class Real>
class LossSteps {
 public:
  LossSteps() = default;
  explicit LossSteps(const Problem<Real>& p)
      : loss(p.loss),
        leaves(p.leaves),
        label(p.label),
        outputs(p.outputs),
        width(loss.kind == Leaf::classes ? outputs : 2 * outputs),
        all_leaves(p.trees * p.n_leaves()),
        grad_out(loss.state + all_leaves * width),
        grad_share(grad_out + p.rows * width),
        form_(loss.kind == Leaf::values ? kValues
              : loss.kind == Leaf::bits ? (p.trees == 1 ? kOneTreeOfBits : kBits)
              : p.trees == 1            ? kOneTreeOfClasses
              : outputs == 2            ? kTwoClasses
                                        : kClasses),
        trees_(Real(p.trees)),
        count_(p.n_leaves()) {}

  // The state is the table, then the gradients of the outputs and of the shares, and at last the
  // sharpness, since the progress may have moved by the time of the backward pass.
  static int64_t state_size(const Problem<Real>& p) {
    const int64_t leaves = p.trees * p.n_leaves();
    return (leaves + p.rows) * p.outputs * (p.loss.kind == Leaf::classes ? 1 : 2) + leaves + 1;
  }

  Problem<Real> reading(Problem<Real> p) const {
    p.read = form_ == kValues ? Read::mean : Read::logsum;
    p.join = p.coarse = true, p.variance = form_ == kValues;
    p.outputs = width, p.leaves = loss.state, p.label = form_ == kClasses ? label : nullptr;
    return p;
  }

  // Values count from their tree's first leaf, so that a variance keeps its digits.
  TREEATTN_INLINE const Real* centre_of(int64_t leaf) const {
    return leaves + (leaf & -count_) * outputs;
  }

  TREEATTN_INLINE void keep_sharpness() const { grad_share[all_leaves] = sharpness(); }

  template <class Team, class N>
  TREEATTN_INLINE void tabulate(const Team& team, const N* leaf, const N* centre, N* line) const {
    const Real c = sharpness();
    const int64_t v = outputs;
    N shift{};
    if (form_ == kOneTreeOfClasses) shift = log_sum(team, leaf, 1);
    if (form_ == kClasses) shift = sum(team, leaf) / Real(v);
    for (int64_t j = team.first; j < v; j += team.step) {
      const N x = leaf[j];
      if (form_ == kValues) {
        const N value = line[j] = x - centre[j];
        line[v + j] = value * value;
      } else if (form_ == kOneTreeOfBits) {
        line[j] = -c * softplus(team, x), line[v + j] = -c * softplus(team, -x);
      } else if (form_ == kBits) {
        line[j] = c * x, line[v + j] = -c * x;
      } else {
        line[j] = c * (form_ == kTwoClasses ? leaf[1 - j] - x : x - shift);
      }
    }
  }

  template <class Team, class N>
  TREEATTN_INLINE void tabulate_backward(const Team& team, const N* leaf, const N* centre,
                                         const N* grad, N* to) const {
    const Real c = grad_share[all_leaves];
    const int64_t v = outputs;
    N shift{}, total{};
    if (form_ == kOneTreeOfClasses) shift = log_sum(team, leaf, 1), total = sum(team, grad);
    for (int64_t j = team.first; j < v; j += team.step) {
      const N x = leaf[j], g = grad[j];
      to[j] = form_ == kValues             ? g + 2 * (x - centre[j]) * grad[v + j]
              : form_ == kOneTreeOfBits    ? c * (grad[v + j] * team.truth(-x) - g * team.truth(x))
              : form_ == kBits             ? c * (g - grad[v + j])
              : form_ == kOneTreeOfClasses ? c * (g - team.exp(x - shift) * total)
              : form_ == kTwoClasses       ? c * (grad[1 - j] - g)
                                           : c * g;
    }
  }

  // Returns a row's cost times `weight`, and replaces its outputs by the gradient of that. Values
  // must have their centres back.
  template <class Team, class N>
  TREEATTN_INLINE N cost(const Team& team, N* out, const N* target, N label, N weight) const {
    const Real c = sharpness(), scale = 1 / c;
    const int64_t v = outputs;
    const N share = weight / Real(v);
    N total{}, shift{};
    if (form_ == kClasses) shift = log_sum(team, out, scale);
    const auto ask = [&](N& x, N asked) {
      const bool one = form_ == kOneTreeOfBits || form_ == kOneTreeOfClasses;
      total += asked * (one ? -x * scale : softplus(team, x * scale));
      x = (one ? -asked : asked * team.truth(x * scale)) * scale;
    };
    for (int64_t j = team.first; j < v; j += team.step) {
      const N asked = label == Real(j) ? weight : N{};
      if (form_ == kValues) {
        const N error = out[j] - target[j], variance = out[v + j];
        out[j] = 2 * error * share, out[v + j] = variance > 0 ? c * share : N{};
        total += error * error * share + variance * out[v + j];
      } else if (form_ == kClasses) {
        const N log_chance = out[j] * scale - shift;
        total -= asked * log_chance;
        out[j] = (weight * team.exp(log_chance) - asked) * scale;
      } else if (loss.kind == Leaf::classes) {
        ask(out[j], asked);
      } else {  // a bit that is NaN does not matter
        const N bit = target[j];
        ask(out[j], bit == bit ? (1 - bit) * share : N{});
        ask(out[v + j], bit == bit ? bit * share : N{});
      }
    }
    return team.sum(total);
  }

  // The gradient of the penalty on uneven shares. The penalty sums it times the share.
  template <class Team, class N>
  TREEATTN_INLINE N imbalance(const Team& team, N share) const {
    const Real scale = loss.balance * (1 - *loss.progress) / trees_;
    return scale * team.log(share * Real(count_) + Real(1e-6));
  }

  Loss<Real> loss;
  const Real* leaves;
  const int64_t* label;
  int64_t outputs, width, all_leaves;  // of a leaf, of its line in the table, and of all trees
  Real *grad_out, *grad_share;

 private:
  enum Form { kOneTreeOfClasses, kTwoClasses, kClasses, kOneTreeOfBits, kBits, kValues };

  TREEATTN_INLINE Real sharpness() const {
    const Real progress = *loss.progress;
    if (form_ == kValues) return progress * progress;
    constexpr Real kLogLast = -2.99573227355399099;  // of 0.05
    return trees_ == 1 ? std::exp(kLogLast * progress) : Real(0.02) + progress * progress;
  }

  template <class Team, class N>
  TREEATTN_INLINE static N softplus(const Team& team, N x) {
    return (x < 0 ? N{} : x) + team.log(1 + team.exp(x < 0 ? x : -x));
  }

  template <class Team, class N>
  TREEATTN_INLINE N sum(const Team& team, const N* x) const {
    N total{};
    for (int64_t j = team.first; j < outputs; j += team.step) total += x[j];
    return team.sum(total);
  }

  template <class Team, class N>
  TREEATTN_INLINE N log_sum(const Team& team, const N* x, Real scale) const {
    N top = N{} - Real(HUGE_VAL), total{};
    for (int64_t j = team.first; j < outputs; j += team.step) top = x[j] > top ? x[j] : top;
    top = team.max(top);
    for (int64_t j = team.first; j < outputs; j += team.step)
      total += team.exp((x[j] - top) * scale);
    return top * scale + team.log(team.sum(total));
  }

  Form form_;
  Real trees_;
  int64_t count_;  // of a tree's leaves
};

}  // namespace treeattn
