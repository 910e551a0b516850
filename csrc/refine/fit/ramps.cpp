// AdamW on ramps whose weights are rounded in the forward pass. Compiled for each instruction set.
//
// Ramps lie in the lanes, except in the scores and their gradient, where rows do.
#include <cmath>
#include <numeric>
#include <random>

#include "kernels/cpu/gemm.h"
#include "refine/fit/slopes.h"

namespace treeattn::fit {
namespace {

constexpr int64_t kBatch = 128, kGroups = kBatch / kLanes;
constexpr float kWarmUntil = 0.1f, kRoundFrom = 0.3f, kFixedFrom = 0.7f;  // in progress
constexpr float kMomentum = 0.9f, kMemory = 0.99f;
constexpr float kSlack = 1.25f;  // how far a weight may pass its levels, to pull the step along
constexpr int64_t kNormals = 1 << 14;  // a row's noise is a random run of so many draws

// A matrix whose first `weighed` rows decay and are rounded. A further row is a bias.
struct Layer {
  int64_t rows, weighed, columns, width = ceil_div(columns, kLanes);
  float* given;
  float step = 0;
  std::vector<Vec> exact, used, gradient, mean, square;

  Layer(float* values, int64_t n_rows, int64_t n_weighed, int64_t n_columns)
      : rows(n_rows), weighed(n_weighed), columns(n_columns), given(values), exact(rows * width) {
    gradient = mean = square = exact;
    for (int64_t r = 0; r < rows; ++r)
      std::copy_n(given + r * columns, columns, reals(&exact[r * width]));
    used = exact;
  }

  // Moves the step to where rounding does the least harm, as the gradients' sizes tell it.
  void choose_step(int bits) {
    const float half = 1 << (bits - 1);
    const auto harm = [&](float tried) {
      Vec sums{};
      for (int64_t at = 0; at < weighed * width; ++at) {
        const Vec beyond =
            max(max(exact[at] - (half - 1) * tried, -half * tried - exact[at]), Vec{});
        const Vec size = min(exact[at] * exact[at], splat(tried * tried / 12));
        sums += (beyond * beyond + size) * square[at];
      }
      return sum_lanes(sums);
    };
    const auto walk = [&](float factor) {
      while (harm(step * factor) < harm(step)) step *= factor;
    };
    if (step == 0) step = 1 / half;
    walk(1.03f), walk(1 / 1.03f);
  }

  void update(float rate, float decay, int bits) {
    const float half = 1 << (bits - 1), inverse = 1 / step;
    const Vec lowest = splat(-half * step), highest = splat((half - 1) * step);
    for (int64_t at = 0; at < rows * width; ++at) {
      mean[at] += (1 - kMomentum) * (gradient[at] - mean[at]);
      square[at] += (1 - kMemory) * (gradient[at] * gradient[at] - square[at]);
      Vec root;
      for (int i = 0; i < kLanes; ++i) root[i] = __builtin_sqrtf(square[at][i]);
      const bool is_weight = at < weighed * width;
      used[at] = exact[at] = exact[at] * (1 - decay * is_weight) - rate * mean[at] / (root + 1e-6f);
      if (!is_weight || step == 0) continue;
      exact[at] = min(max(exact[at], kSlack * lowest), kSlack * highest);
      used[at] = (min(max(exact[at], lowest), highest) * inverse + kRounder - kRounder) * step;
    }
  }

  void write() const {
    for (int64_t r = 0; r < rows; ++r)
      std::copy_n(reals(&used[r * width]), columns, given + r * columns);
  }
};

class Trainer {
 public:
  Trainer(const Rows& rows, Ramps& ramps, Descent descent)
      : rows_(rows), ramps_(ramps), descent_(descent), random_(descent.seed) {
    std::iota(order_.begin(), order_.end(), 0);
    std::normal_distribution<float> normal;
    for (float& each : noise_) each = descent.noise * normal(random_);
  }

  void step(int64_t index) {
    const float progress = (index + 1.0f) / descent_.steps;
    draw_batch();
    forward();
    backward();
    ramps_.losses[index] = slopes_.take_error();
    const float rate =
        descent_.rate * std::min(progress / kWarmUntil, (1 - progress) / (1 - kWarmUntil));
    for (Layer* layer : {&first_, &second_, &bias_}) {
      const bool follows = (progress < kFixedFrom && index % 32 == 0) || layer->step == 0;
      if (layer->weighed && progress >= kRoundFrom && follows) layer->choose_step(descent_.bits);
      layer->update(layer == &second_ ? rate * descent_.second : rate, rate * descent_.decay,
                    descent_.bits);
    }
  }

  void finish() {
    for (const Layer* layer : {&first_, &second_, &bias_}) layer->write();
    ramps_.steps[0] = first_.step, ramps_.steps[1] = second_.step;
  }

 private:
  // One step of a shuffle for each row, so that a pass has each row once.
  void draw_batch() {
    const float scale = 1 / ramps_.spread, *__restrict centre = ramps_.centre;
    for (int64_t b = 0; b < kBatch; ++b, next_ = next_ + 1 == rows_.count ? 0 : next_ + 1) {
      std::swap(order_[next_], order_[next_ + (uint64_t(rows_.count - next_) * random_() >> 32)]);
      batch_[b] = order_[next_];
      const int8_t* __restrict levels = ramps_.levels + batch_[b] * inputs_;
      const float* __restrict noise = &noise_[descent_.noise ? random_() % kNormals : 0];
      float* __restrict x = &x_[b * (inputs_ + 1)];
      for (int64_t i = 0; i < inputs_; ++i) x[i] = (levels[i] - centre[i]) * scale + noise[i];
    }
  }

  void forward() {
    gemm<false>(kBatch, width_, {x_.data(), inputs_ + 1, 1}, {first_.used.data(), width_, 1},
                {hidden_.data(), width_, 1}, inputs_ + 1);
    for (Vec& each : hidden_) each = max(each, Vec{});
    for (int64_t group = 0; group < kGroups; ++group) {
      slopes_.compute(batch_ + group * kLanes, kLanes, [&](int64_t v) TREEATTN_LAMBDA {
        Vec sums[kLanes] = {};
        const Vec* hidden = &hidden_[group * kLanes * width_];
        for (int64_t k = 0; k < width_; ++k) {
          TREEATTN_UNROLL
          for (int r = 0; r < kLanes; ++r)
            sums[r] += hidden[r * width_ + k] * second_.used[v * width_ + k];
        }
        return sum_each(sums) + reals(bias_.used.data())[v];
      });
      for (int64_t v = 0; v < outputs_; ++v) errors_[v * kGroups + group] = slopes_.first[v];
    }
  }

  void backward() {
    const float* errors = reals(errors_.data());
    for (int64_t v = 0; v < outputs_; ++v) {
      Vec sums = std::accumulate(&errors_[v * kGroups], &errors_[v * kGroups] + kGroups, Vec{});
      reals(bias_.gradient.data())[v] = sum_lanes(sums);
    }
    gemm<false>(outputs_, width_, {errors, kBatch, 1}, {hidden_.data(), width_, 1},
                {second_.gradient.data(), width_, 1}, kBatch);
    gemm<false>(kBatch, width_, {errors, 1, kBatch}, {second_.used.data(), width_, 1},
                {blame_.data(), width_, 1}, outputs_);
    for (size_t at = 0; at < blame_.size(); ++at) blame_[at] = hidden_[at] > 0 ? blame_[at] : 0;
    gemm<false>(inputs_ + 1, width_, {x_.data(), 1, inputs_ + 1}, {blame_.data(), width_, 1},
                {first_.gradient.data(), width_, 1}, kBatch);
  }

  const Rows& rows_;
  Ramps& ramps_;
  Descent descent_;
  std::mt19937 random_;
  const int64_t inputs_ = ramps_.inputs, outputs_ = rows_.outputs;
  const int64_t width_ = ceil_div(ramps_.count, kLanes);
  Layer first_{ramps_.first, inputs_ + 1, inputs_, ramps_.count};
  Layer second_{ramps_.second, outputs_, outputs_, ramps_.count};
  Layer bias_{ramps_.bias, 1, 0, outputs_};
  Slopes slopes_{rows_};
  std::vector<int32_t> order_ = std::vector<int32_t>(rows_.count);
  int64_t next_ = 0;
  int32_t batch_[kBatch];
  std::vector<float> noise_ = std::vector<float>(kNormals + inputs_);
  std::vector<float> x_ = std::vector<float>(kBatch * (inputs_ + 1), 1);
  std::vector<Vec> hidden_ = std::vector<Vec>(kBatch * width_), blame_ = hidden_;
  std::vector<Vec> errors_ = std::vector<Vec>(outputs_ * kGroups);
};

}  // namespace

void TREEATTN_ISA::descend(const Rows& rows, Ramps& ramps, Descent descent, Pause pause) {
  [[maybe_unused]] const FlushSubnormals flush;
  Trainer trainer(rows, ramps, descent);
  for (int64_t index = 0; index < descent.steps; ++index) {
    trainer.step(index);
    if (index % 256 == 255) pause();
  }
  trainer.finish();
}

}  // namespace treeattn::fit
