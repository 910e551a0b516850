// Each row's scores from all trees but one, and what it would lose in each leaf of that one.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "polish/polish.h"

namespace treeattn::polish {

class Scores {
 public:
  Scores(const Rows& rows, const Trees& trees)
      : rows_(rows), trees_(trees), V_(trees.outputs), sums_(rows.count * V_) {
    for (int64_t r = 0; r < rows.count; ++r) std::copy_n(trees.bias, V_, &sums_[r * V_]);
    leaves_.resize((trees.nodes + 1) * V_);
    leaf_odds_.resize(leaves_.size());
    if (rows.loss == Loss::classes) odds_.resize(sums_.size());
  }

  void read_leaves(int64_t tree) {
    for (int64_t leaf = 0; leaf <= trees_.nodes; ++leaf) read_leaf(tree, leaf);
  }

  void read_leaf(int64_t tree, int64_t leaf) {
    const int32_t* levels = trees_.levels + (tree * (trees_.nodes + 1) + leaf) * V_;
    for (int64_t j = 0; j < V_; ++j)
      leaves_[leaf * V_ + j] = levels[j] * trees_.step[tree * V_ + j];
    if (rows_.loss == Loss::classes) to_odds(&leaves_[leaf * V_], &leaf_odds_[leaf * V_]);
  }

  void put_in(int64_t row, int64_t leaf) {
    for (int64_t j = 0; j < V_; ++j) sums_[row * V_ + j] += leaves_[leaf * V_ + j];
  }

  void take_out(int64_t row, int64_t leaf) {
    for (int64_t j = 0; j < V_; ++j) sums_[row * V_ + j] -= leaves_[leaf * V_ + j];
    if (rows_.loss == Loss::classes) to_odds(&sums_[row * V_], &odds_[row * V_]);
  }

  // With all trees put in.
  double mean_squared_error() const {
    double sum = 0;
    for (int64_t i = 0; i < rows_.count * V_; ++i)
      sum += rows_.weight[i / V_] * std::pow(sums_[i] - rows_.target[i], 2);
    return sum / std::max<int64_t>(rows_.count * V_, 1);
  }

  float cost(int64_t row, int64_t leaf) const {
    if (rows_.loss == Loss::classes) {
      return -rows_.weight[row] * std::log(odds(row, leaf, label(row)) / all_odds(row, leaf));
    }
    float sum = 0;
    for (int64_t j = 0; j < V_; ++j) {
      const float score = sums_[row * V_ + j] + leaves_[leaf * V_ + j];
      const float target = rows_.target[row * V_ + j];
      if (rows_.loss == Loss::values) {
        sum += (score - target) * (score - target) / 2;
      } else if (!std::isnan(target)) {
        sum += std::max(score, 0.f) + std::log(1 + std::exp(-std::abs(score))) - target * score;
      }
    }
    return rows_.weight[row] * sum;
  }

  // Adds the first and second derivative of the row's cost by each of the leaf's values.
  void add_slopes(int64_t row, int64_t leaf, double* first, double* second) const {
    const float weight = rows_.weight[row];
    if (rows_.loss == Loss::classes) {
      const float inverse = 1 / all_odds(row, leaf);
      for (int64_t j = 0; j < V_; ++j) {
        const float p = odds(row, leaf, j) * inverse;
        first[j] += weight * p, second[j] += weight * p * (1 - p);
      }
      first[label(row)] -= weight;
      return;
    }
    for (int64_t j = 0; j < V_; ++j) {
      const float score = sums_[row * V_ + j] + leaves_[leaf * V_ + j];
      const float target = rows_.target[row * V_ + j];
      if (rows_.loss == Loss::values) {
        first[j] += weight * (score - target), second[j] += weight;
      } else if (!std::isnan(target)) {
        const float p = 1 / (1 + std::exp(-score));
        first[j] += weight * (p - target), second[j] += weight * p * (1 - p);
      }
    }
  }

 private:
  // A product of two odds is then a normal float, and never zero.
  static constexpr float kLowestLogOdds = -40;

  void to_odds(const float* scores, float* odds) const {
    const float top = *std::max_element(scores, scores + V_);
    for (int64_t j = 0; j < V_; ++j) odds[j] = std::exp(std::max(scores[j] - top, kLowestLogOdds));
  }
  int64_t label(int64_t row) const { return static_cast<int64_t>(rows_.target[row]); }
  float odds(int64_t row, int64_t leaf, int64_t j) const {
    return odds_[row * V_ + j] * leaf_odds_[leaf * V_ + j];
  }
  float all_odds(int64_t row, int64_t leaf) const {
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int64_t j = 0; j < V_; ++j) sum += odds(row, leaf, j);
    return sum;
  }

  const Rows& rows_;
  const Trees& trees_;
  const int64_t V_;
  std::vector<float> sums_, odds_;         // [B, V]
  std::vector<float> leaves_, leaf_odds_;  // [L, V], of the tree at hand
};

}  // namespace treeattn::polish
