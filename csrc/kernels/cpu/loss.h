// The steps of kernels/loss.h, with leaves or rows in the lanes.
#pragma once

#include <vector>

#include "kernels/cpu/plane.h"
#include "kernels/loss.h"
#include "simd/math.h"

namespace treeattn::cpu {
namespace {

struct Alone {
  static constexpr int first = 0, step = 1;

  TREEATTN_INLINE static Vec sum(Vec x) { return x; }
  TREEATTN_INLINE static Vec max(Vec x) { return x; }
  TREEATTN_INLINE static Vec exp(Vec x) { return cpu::exp(x); }
  TREEATTN_INLINE static Vec log(Vec x) { return cpu::log(x); }
  TREEATTN_INLINE static Vec truth(Vec logit) { return sigmoid(logit).yes; }
};

class LossStage {
 public:
  explicit LossStage(const Problem<Real>& p) : steps(p), p_(p), lines_(4, steps.width) {}

  void tabulate() const {
    [[maybe_unused]] const FlushSubnormals flush;
    for (int64_t l = 0; l < steps.all_leaves; l += kLanes) {
      load_leaves(l);
      steps.tabulate(Alone{}, lines_[0], lines_[1], lines_[2]);
      put(lines_[2], p_.loss.state, l, steps.all_leaves, steps.width);
    }
  }

  void tabulate_backward(const Real* grad_table, Real* to) const {
    [[maybe_unused]] const FlushSubnormals flush;
    for (int64_t l = 0; l < steps.all_leaves; l += kLanes) {
      load_leaves(l);
      get(lines_[2], grad_table, l, steps.all_leaves, steps.width);
      steps.tabulate_backward(Alone{}, lines_[0], lines_[1], lines_[2], lines_[3]);
      put(lines_[3], to, l, steps.all_leaves, p_.outputs);
    }
  }

  // Takes the outputs and the shares in the places of their gradients.
  double cost() const {
    [[maybe_unused]] const FlushSubnormals flush;
    Vec *out = lines_[0], *target = lines_[1];
    std::vector<double> origin(p_.loss.kind == Leaf::values ? p_.outputs : 0);
    for (int64_t l = 0; l < steps.all_leaves; l += p_.n_leaves())
      for (size_t j = 0; j < origin.size(); ++j) origin[j] += steps.centre_of(l)[j];
    steps.keep_sharpness();
    double total = p_.rows ? 0 : NAN;
    for (int64_t r = 0; r < p_.rows; r += kLanes) {
      const int64_t count = std::min<int64_t>(p_.rows - r, kLanes);
      get(out, steps.grad_out, r, p_.rows, steps.width);
      for (size_t j = 0; j < origin.size(); ++j) out[j] += Real(origin[j]);
      Vec label{}, weight = p_.loss.weight ? load(p_.loss.weight + r, count) : splat(1);
      for (int64_t i = 0; p_.label && i < count; ++i) label[i] = p_.label[r + i];
      if (!p_.label) get(target, p_.loss.target, r, p_.rows, p_.outputs);
      total += sum(steps.cost(Alone{}, out, target, label, weight / Real(p_.rows)), count);
      put(out, steps.grad_out, r, p_.rows, steps.width);
    }
    for (int64_t l = 0, left = steps.all_leaves; left > 0; l += kLanes, left -= kLanes) {
      const Vec share = load(steps.grad_share + l, left), slope = steps.imbalance(Alone{}, share);
      store(steps.grad_share + l, slope, left);
      total += sum(share * slope, left);
    }
    return total;
  }

  const LossSteps<Real> steps;

 private:
  static double sum(Vec values, int64_t count) {
    double total = 0;
    for (int64_t i = 0; i < std::min<int64_t>(count, kLanes); ++i) total += values[i];
    return total;
  }

  static void get(Vec* line, const Real* rows, int64_t first, int64_t end, int64_t width) {
    rows_to_lanes(strided(rows + first * width, width), end - first, width, line, 1);
  }

  static void put(const Vec* line, Real* rows, int64_t first, int64_t end, int64_t width) {
    lanes_to_rows<false>(spaced(line, 1), width, strided(rows + first * width, width), end - first);
  }

  void load_leaves(int64_t l) const {
    get(lines_[0], p_.leaves, l, steps.all_leaves, p_.outputs);
    if (p_.loss.kind != Leaf::values) return;
    rows_to_lanes([&](int64_t i) { return steps.centre_of(l + i); }, steps.all_leaves - l,
                  p_.outputs, lines_[1], 1);
  }

  const Problem<Real>& p_;
  const Plane lines_;
};

}  // namespace
}  // namespace treeattn::cpu
