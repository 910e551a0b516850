// The leaves become a table, the trees read it, and the outputs become costs. These steps are small
// beside the passes, so they are compiled only for the baseline instruction set.
#include "kernels/cpu/loss.h"

#include <cmath>
#include <numeric>
#include <vector>

#define TREEATTN_REAL float
#include "simd/math.h"

namespace treeattn::cpu {
namespace {

using Floats = std::vector<float>;

template <class Function>
Floats map(Floats values, Function function) {
  const int64_t size = values.size();
  for (int64_t i = 0; i < size; i += kLanes)
    store(&values[i], function(load(&values[i], size - i)), size - i);
  return values;
}

Vec softplus(Vec x) { return max(Vec{}, x) + log(1 + exp(min(-x, x))); }
Vec truth(Vec logit) { return sigmoid(logit).yes; }

// Of each row of `width` logits: the probabilities, and the log-sum-exp.
struct Softmax {
  Softmax(Floats logits, int64_t width) : log_sums(logits.size() / width) {
    for (size_t i = 0; i < log_sums.size(); ++i) {
      float* row = &logits[i * width];
      const float top = log_sums[i] = *std::max_element(row, row + width);
      for (int64_t j = 0; j < width; ++j) row[j] -= top;
    }
    probabilities = map(std::move(logits), [](Vec x) { return exp(x); });
    for (size_t i = 0; i < log_sums.size(); ++i) {
      float* row = &probabilities[i * width];
      const float sum = std::accumulate(row, row + width, 0.0f), scale = 1 / sum;
      for (int64_t j = 0; j < width; ++j) row[j] *= scale;
      log_sums[i] += std::log(sum);
    }
  }

  Floats probabilities, log_sums;
};

class Steps {
 public:
  Steps(const Problem<float>& p, const Loss& loss)
      : p_(p),
        loss_(loss),
        c_(loss.sharpness),
        v_(p.outputs),
        width_(loss.kind == Loss::classes ? v_ : 2 * v_),
        leaves_(p.trees * p.n_leaves()),
        form_(loss.kind == Loss::values ? kValues
              : loss.kind == Loss::bits ? (p.trees == 1 ? kOneTreeOfBits : kBits)
              : p.trees == 1            ? kOneTreeOfClasses
              : v_ == 2                 ? kTwoClasses
                                        : kClasses) {}

  // The state is the table, then the gradients of the outputs and of the shares.
  int64_t table_size() const { return leaves_ * width_; }
  int64_t out_size() const { return p_.rows * width_; }
  int64_t state_size() const { return table_size() + out_size() + leaves_; }

  Problem<float> reading(const float* table) const {
    Problem<float> p = p_;
    p.read = form_ == kValues ? Read::mean : Read::logsum;
    p.join = p.coarse = true, p.variance = form_ == kValues;
    p.outputs = width_, p.leaves = table, p.label = form_ == kClasses ? p_.label : nullptr;
    return p;
  }

  void make_table(float* table) {
    const Floats leaves(p_.leaves, p_.leaves + leaves_ * v_);
    if (form_ == kValues) return make_moments(table);
    Floats of_zero, of_one, centres(leaves_);
    if (form_ == kOneTreeOfBits) {
      of_zero = map(leaves, [](Vec x) { return -softplus(x); });
      of_one = map(leaves, [](Vec x) { return -softplus(-x); });
    }
    if (form_ == kOneTreeOfClasses) centres = Softmax(leaves, v_).log_sums;
    for (int64_t l = 0, i = 0; l < leaves_; ++l, i += v_, table += width_) {
      const float* leaf = &leaves[i];
      if (form_ == kClasses) centres[l] = std::accumulate(leaf, leaf + v_, 0.0f) / v_;
      for (int64_t j = 0; j < v_; ++j) {
        if (form_ == kOneTreeOfBits) {
          table[j] = c_ * of_zero[i + j], table[v_ + j] = c_ * of_one[i + j];
        } else if (form_ == kBits) {
          table[j] = c_ * leaf[j], table[v_ + j] = -table[j];
        } else {
          table[j] = c_ * (form_ == kTwoClasses ? leaf[1 - j] - leaf[j] : leaf[j] - centres[l]);
        }
      }
    }
  }

  void table_backward(const float* table, const float* grad, float* to) const {
    const Floats leaves(p_.leaves, p_.leaves + leaves_ * v_);
    Floats of_zero, of_one;
    if (form_ == kOneTreeOfClasses) of_one = Softmax(leaves, v_).probabilities;
    if (form_ == kOneTreeOfBits) {
      of_zero = map(leaves, [](Vec x) { return truth(-x); });
      of_one = map(leaves, [](Vec x) { return truth(x); });
    }
    for (int64_t i = 0; i < leaves_ * v_; table += width_, grad += width_) {
      const float sum = form_ == kOneTreeOfClasses ? std::accumulate(grad, grad + v_, 0.0f) : 0;
      for (int64_t j = 0; j < v_; ++j, ++i) {
        to[i] = form_ == kValues          ? grad[j] + 2 * table[j] * grad[v_ + j]
                : form_ == kOneTreeOfBits ? c_ * (grad[v_ + j] * of_zero[i] - grad[j] * of_one[i])
                : form_ == kBits          ? c_ * (grad[j] - grad[v_ + j])
                : form_ == kOneTreeOfClasses ? c_ * (grad[j] - of_one[i] * sum)
                : form_ == kTwoClasses       ? c_ * (grad[1 - j] - grad[j])
                                             : c_ * grad[j];
      }
    }
  }

  // Returns the mean of the weighted costs, and sets its gradient.
  double cost(Floats out, float* grad) const {
    const Floats costs = form_ == kValues    ? squared_errors(out, grad)
                         : form_ == kClasses ? cross_entropies(std::move(out), grad)
                                             : targeted_costs(std::move(out), grad);
    double sum = 0;
    for (int64_t r = 0; r < p_.rows; ++r, grad += width_) {
      const float weight = loss_.weight ? loss_.weight[r] : 1, scale = weight / p_.rows;
      sum += weight * costs[r];
      for (int64_t j = 0; j < width_; ++j) grad[j] *= scale;
    }
    return sum / p_.rows;
  }

  // The same for the penalty on uneven shares.
  double imbalance(const Floats& share, float* grad) const {
    const float count = p_.n_leaves(), scale = loss_.balance / p_.trees;
    const Floats slopes = map(share, [=](Vec s) { return scale * log(s * count + 1e-6f); });
    std::copy(slopes.begin(), slopes.end(), grad);
    return std::inner_product(share.begin(), share.end(), grad, 0.0);
  }

 private:
  enum Form { kOneTreeOfClasses, kTwoClasses, kClasses, kOneTreeOfBits, kBits, kValues };

  void make_moments(float* table) {
    const int64_t count = p_.n_leaves();
    origin_.assign(v_, 0);
    for (int64_t first = 0; first < leaves_; first += count) {
      for (int64_t j = 0; j < v_; ++j) {
        double sum = 0;
        for (int64_t l = first; l < first + count; ++l) sum += p_.leaves[l * v_ + j];
        const float centre = sum / count;
        origin_[j] += centre;
        for (int64_t l = first; l < first + count; ++l) {
          const float value = table[l * width_ + j] = p_.leaves[l * v_ + j] - centre;
          table[l * width_ + v_ + j] = value * value;
        }
      }
    }
  }

  // These three return each row's cost, and set its gradient.
  Floats squared_errors(const Floats& out, float* grad) const {
    Floats costs(p_.rows);
    const float share = 1.0f / v_;
    for (int64_t r = 0; r < p_.rows; ++r) {
      for (int64_t j = 0, i = r * width_; j < v_; ++j, ++i) {
        const float error = out[i] + origin_[j] - loss_.target[r * v_ + j], variance = out[i + v_];
        grad[i] = 2 * error * share, grad[i + v_] = variance > 0 ? c_ * share : 0;
        costs[r] += error * error * share + variance * grad[i + v_];
      }
    }
    return costs;
  }

  Floats cross_entropies(Floats out, float* grad) const {
    const float scale = 1 / c_;
    const Floats scores = map(std::move(out), [=](Vec x) { return x * scale; });
    Softmax softmax(scores, v_);
    for (int64_t r = 0; r < p_.rows; ++r) {
      softmax.log_sums[r] -= scores[r * v_ + p_.label[r]];
      softmax.probabilities[r * v_ + p_.label[r]] -= 1;
    }
    for (int64_t i = 0; i < out_size(); ++i) grad[i] = softmax.probabilities[i] * scale;
    return softmax.log_sums;
  }

  // Each output has a cost of its own, which counts as far as the target asks for that output.
  Floats targeted_costs(Floats out, float* grad) const {
    const float scale = 1 / c_;
    const bool one = p_.trees == 1;
    const Floats slopes =
        map(out, [=](Vec x) { return scale * (one ? splat(-1) : truth(x * scale)); });
    out = map(std::move(out), [=](Vec x) { return one ? -x * scale : softplus(x * scale); });
    Floats costs(p_.rows);
    const float share = 1.0f / v_;
    for (int64_t r = 0; r < p_.rows; ++r) {
      float cost = 0;
      const auto count = [&](int64_t i, float asked) {
        cost += asked * out[i];
        grad[i] = asked * slopes[i];
      };
      for (int64_t j = 0, i = r * width_; j < v_; ++j, ++i) {
        if (loss_.kind == Loss::classes) {
          count(i, j == p_.label[r]);
        } else {
          const float bit = loss_.target[r * v_ + j];
          count(i, std::isnan(bit) ? 0 : (1 - bit) * share);
          count(i + v_, std::isnan(bit) ? 0 : bit * share);
        }
      }
      costs[r] = cost;
    }
    return costs;
  }

  const Problem<float>& p_;
  const Loss& loss_;
  const float c_;
  const int64_t v_, width_, leaves_;  // a leaf's values, its line of the table, all trees' leaves
  const Form form_;
  std::vector<double> origin_;  // the sum of the trees' centres, for values
};

}  // namespace

int64_t loss_state_size(const Problem<float>& problem, const Loss& loss) {
  return Steps(problem, loss).state_size();
}

float loss_forward(const Problem<float>& problem, const Loss& loss, float* state,
                   const Threads& threads, const Memo& memo) {
  [[maybe_unused]] const FlushSubnormals flush;
  Steps steps(problem, loss);
  steps.make_table(state);
  Floats out(steps.out_size()), share(problem.trees * problem.n_leaves());
  forward(steps.reading(state), Outputs<float>{out.data(), share.data()}, threads, memo);
  float* grad_out = state + steps.table_size();
  return steps.cost(std::move(out), grad_out) + steps.imbalance(share, grad_out + steps.out_size());
}

void loss_backward(const Problem<float>& problem, const Loss& loss, const float* state,
                   const Gradients<float>& grads, const Threads& threads, const Memo& memo) {
  [[maybe_unused]] const FlushSubnormals flush;
  const Steps steps(problem, loss);
  const Floats scaled = map({state + steps.table_size(), state + steps.state_size()},
                            [scale = *grads.out](Vec x) { return x * scale; });
  Floats grad_table(steps.table_size());
  Gradients<float> inner = grads;
  inner.out = scaled.data(), inner.share = inner.out + steps.out_size();
  inner.leaves = grad_table.data();
  backward(steps.reading(state), inner, threads, memo);
  steps.table_backward(state, grad_table.data(), grads.leaves);
}

}  // namespace treeattn::cpu
