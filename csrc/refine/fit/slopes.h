// The first two derivatives of the loss by the scores, with rows in the lanes.
#pragma once

#include <numeric>
#include <utility>

#include "refine/fit/fit.h"
#include "simd/math.h"

namespace treeattn::fit {
namespace {

using namespace cpu;

TREEATTN_INLINE float sum_lanes(Vec v) {
  return std::accumulate(reals(&v), reals(&v) + kLanes, 0.0f);
}

struct Slopes {
  const Rows& rows;
  std::vector<Vec> scores, first, second;  // [V]
  Vec squares{}, weights{};                // of the errors and the rows so far

  explicit Slopes(const Rows& given)
      : rows(given), scores(given.outputs), first(given.outputs), second(given.outputs) {}

  // Of `count` <= kLanes rows, whose scores are their own plus added(output).
  template <class Added>
  TREEATTN_INLINE void compute(const int32_t* indices, int64_t count, Added added) {
    const int64_t outputs = rows.outputs;
    const auto of = [&](const float* matrix) {
      return [=](int64_t r) { return matrix + indices[r] * outputs; };
    };
    rows_to_lanes(of(rows.scores), count, outputs, scores.data(), 1);
    rows_to_lanes(of(rows.target), count, outputs, first.data(), 1);
    Vec weight{}, highest = splat(-kInfinity), total{};
    for (int64_t r = 0; r < count; ++r) reals(&weight)[r] = rows.weight[indices[r]];
    for (int64_t v = 0; v < outputs; ++v) highest = max(highest, scores[v] += added(v));
    const bool softmax = rows.task == Task::classes && outputs > 1;
    for (int64_t v = 0; softmax && v < outputs; ++v) total += scores[v] = exp(scores[v] - highest);
    weights += weight;
    const Vec share = 1 / total;
    for (int64_t v = 0; v < outputs; ++v) {
      const bool plain = rows.task == Task::values;
      const Vec mean = plain ? scores[v] : softmax ? scores[v] * share : sigmoid(scores[v]).yes;
      squares += weight * (mean - first[v]) * (mean - first[v]);
      first[v] = weight * (mean - first[v]);
      second[v] = plain ? weight : weight * mean * (1 - mean);
    }
  }

  // The mean squared error of the values or probabilities since the last call.
  float take_error() {
    return sum_lanes(std::exchange(squares, Vec{})) / sum_lanes(std::exchange(weights, Vec{}));
  }
};

}  // namespace
}  // namespace treeattn::fit
