// Each row's scores from all trees but one, and what it would lose in each leaf of that one.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "refine/polish/polish.h"
#include "simd/math.h"

namespace treeattn::polish {
namespace {

using namespace cpu;

struct alignas(16) Visit {
  int32_t row, leaf;
  float cost;  // the row's weighted loss there, but for a constant of the row
};

class Scores {
 public:
  Scores(const Rows& rows, const Forest& forest)
      : rows_(rows),
        forest_(forest),
        classes_(rows.task == Task::classes),
        V_(forest.bias.size()),
        stride_(classes_ ? round_up(V_, kLanes) : V_),
        chunk_(classes_ ? kChunk : std::max<int64_t>(kChunk / V_, 1)),
        sums_(rows.count * stride_, -kInfinity),
        odds_(classes_ * sums_.size()),
        leaves_((forest.trees[0].nodes.size() + 1) * stride_),
        earlier_(leaves_.size()),
        leaf_odds_(classes_ * leaves_.size()),
        first_(round_up(std::max(kChunk, V_), kBand * kLanes)),
        second_(first_.size()) {
    for (int64_t r = 0; r < rows.count; ++r) {
      for (int64_t j = 0; j < V_; ++j)
        sums_[r * stride_ + j] = forest.origin[j] + forest.bias[j] * forest.unit[j];
    }
  }

  // Makes this the tree at hand, and the one that was at hand the earlier one.
  void turn_to(int64_t tree) {
    tree_ = tree;
    leaves_.swap(earlier_);
    for (size_t leaf = 0; leaf <= forest_.trees[tree].nodes.size(); ++leaf) read_leaf(leaf);
  }

  // What a level of the tree at hand adds to an output.
  float step(int64_t output) const { return forest_.trees[tree_].scale * forest_.unit[output]; }

  // Classes count from the leaf's best, which changes no loss.
  void read_leaf(int64_t leaf) {
    const int32_t* levels = &forest_.trees[tree_].leaves[leaf * V_];
    float* values = &leaves_[leaf * stride_];
    for (int64_t j = 0; j < V_; ++j) values[j] = levels[j] * step(j);
    if (!classes_) return;
    const float top = *std::max_element(values, values + V_);
    for (int64_t j = 0; j < V_; ++j) {
      values[j] -= top;
      leaf_odds_[leaf * stride_ + j] = std::exp(std::max(values[j], kLowestLogOdds));
    }
  }

  // Adds the tree at hand; `reached` has each row's leaf.
  void put_in(const int32_t* reached) {
    with_stride([&](auto stride) {
      for (int64_t r = 0; r < rows_.count; ++r) {
        float* __restrict sums = &sums_[r * stride];
        for (int64_t j = 0; j < stride; ++j) sums[j] += leaves_[reached[r] * stride + j];
      }
    });
  }

  // Takes the tree at hand out, and puts the earlier one in unless `reached` is null.
  void exchange(const Visit* all, const int32_t* reached) {
    if (!reached) std::fill(earlier_.begin(), earlier_.end(), 0);
    with_stride([&](auto stride) {
      for (int64_t r = 0; r < rows_.count; ++r) {
        float* __restrict sums = &sums_[r * stride];
        const float* in = &earlier_[(reached ? reached[r] : 0) * stride];
        for (int64_t j = 0; j < stride; ++j) sums[j] += in[j] - leaves_[all[r].leaf * stride + j];
      }
    });
    if (classes_) to_odds();
  }

  // With all trees put in.
  double mean_squared_error() const {
    double sum = 0;
    for (int64_t i = 0; i < rows_.count * V_; ++i)
      sum += rows_.weight[i / V_] * std::pow(sums_[i] - rows_.target[i], 2);
    return sum / std::max<int64_t>(rows_.count * V_, 1);
  }

  void set_costs(Visit* visits, int64_t count) {
    for (int64_t first = 0; first < count; first += chunk_) {
      const int64_t size = std::min(chunk_, count - first);
      classes_ ? class_costs(visits + first, size) : output_costs(visits + first, size);
    }
  }

  // Adds the first and second derivative of the costs by each value of the one leaf they are in.
  void add_slopes(const Visit* visits, int64_t count, double* first, double* second) {
    for (int64_t at = 0; at < count; at += chunk_) {
      const int64_t size = std::min(chunk_, count - at);
      classes_ ? class_slopes(visits + at, size, first, second)
               : output_slopes(visits + at, size, first, second);
    }
  }

 private:
  static constexpr int64_t kChunk = 256;
  // A product of two odds is then a normal float, and never zero.
  static constexpr float kLowestLogOdds = -43;

  // One output is common enough for loops of its own.
  template <class Body>
  void with_stride(Body body) const {
    stride_ == 1 ? body(std::integral_constant<int64_t, 1>()) : body(stride_);
  }

  template <class Function>
  static void transform(float* numbers, int64_t count, Function function) {
    for (int64_t i = 0; i < count; i += kBand * kLanes) {
      const Band result = function(band_at(numbers + i), i);
#pragma GCC unroll 4
      for (int q = 0; q < kBand; ++q) store(numbers + i + q * kLanes, result.at[q]);
    }
  }

  TREEATTN_INLINE static Band band_at(const float* numbers) {
    return band_of([&](int q) TREEATTN_LAMBDA { return load(numbers + q * kLanes); });
  }

  // `band` where the targets are not NaN, and zero elsewhere.
  TREEATTN_INLINE static Band cared_for(const Band& band, const Band& target) {
    return band_of(
        [&](int q) TREEATTN_LAMBDA { return target.at[q] == target.at[q] ? band.at[q] : Vec{}; });
  }

  int64_t label(int64_t row) const { return static_cast<int64_t>(rows_.target[row]); }

  // Four rows at a time; the last may be repeated.
  void to_odds() {
    for (int64_t r = 0; r < rows_.count; r += kBand) {
      int64_t at[kBand];
      for (int q = 0; q < kBand; ++q) at[q] = std::min(r + q, rows_.count - 1) * stride_;
      const auto sums = [&](int64_t j) TREEATTN_LAMBDA {
        return band_of([&](int q) TREEATTN_LAMBDA { return load(&sums_[at[q] + j]); });
      };
      Band top = sums(0);
      for (int64_t j = kLanes; j < stride_; j += kLanes) top = max(top, sums(j));
      top = band_of([&](int q) TREEATTN_LAMBDA { return greatest(top.at[q]); });
      for (int64_t j = 0; j < stride_; j += kLanes) {
        const Band odds = exp(max(sums(j) - top, all(kLowestLogOdds)));
#pragma GCC unroll 4
        for (int q = 0; q < kBand; ++q) store(&odds_[at[q] + j], odds.at[q]);
      }
    }
  }

  // In every lane.
  template <int Size = kLanes / 2>
  TREEATTN_INLINE static Vec greatest(Vec v) {
    v = max(v, shuffle<Alternate<Size, true>>(v, v));
    if constexpr (Size > 1) return greatest<Size / 2>(v);
    return v;
  }

  // The sum of each visit's odds of all classes, into `first_`.
  void total_odds(const Visit* visits, int64_t count) {
    for (int64_t i = 0; i < count; i += kLanes) {
      Vec totals[kLanes];
#pragma GCC unroll 8
      for (int q = 0; q < kLanes; ++q) {
        const Visit& v = visits[std::min(i + q, count - 1)];
        const float *row = &odds_[v.row * stride_], *leaf = &leaf_odds_[v.leaf * stride_];
        totals[q] = load(row) * load(leaf);
        for (int64_t j = kLanes; j < stride_; j += kLanes)
          totals[q] += load(row + j) * load(leaf + j);
      }
      store(&first_[i], sum_each(totals));
    }
  }

  void class_costs(Visit* visits, int64_t count) {
    total_odds(visits, count);
    for (int64_t i = 0; i < count; i += kLanes) store(&first_[i], log(load(&first_[i])));
    for (int64_t i = 0; i < count; ++i) {
      Visit& v = visits[i];
      v.cost = rows_.weight[v.row] * (first_[i] - leaves_[v.leaf * stride_ + label(v.row)]);
    }
  }

  void class_slopes(const Visit* visits, int64_t count, double* first, double* second) {
    total_odds(visits, count);
    for (int64_t i = 0; i < count; i += kLanes) store(&first_[i], 1 / load(&first_[i]));
    for (int64_t i = 0; i < count; ++i)
      first[label(visits[i].row)] -= second_[i] = rows_.weight[visits[i].row];
    for (int64_t j = 0; j < V_; j += kLanes) {
      const Vec leaf = load(&leaf_odds_[visits->leaf * stride_ + j]);
      Vec slope{}, curve{};
      for (int64_t i = 0; i < count; ++i) {
        const Vec p = load(&odds_[visits[i].row * stride_ + j]) * leaf * first_[i];
        slope += second_[i] * p, curve += second_[i] * p * (1 - p);
      }
      for (int q = 0; q < std::min<int64_t>(kLanes, V_ - j); ++q)
        first[j + q] += slope[q], second[j + q] += curve[q];
    }
  }

  // The visits' scores into `first_`, and their targets into `second_`.
  void gather(const Visit* visits, int64_t count) {
    with_stride([&](auto V) {
      float* __restrict scores = first_.data(), * __restrict targets = second_.data();
      for (int64_t i = 0; i < count; ++i) {
        for (int64_t j = 0; j < V; ++j) {
          scores[i * V + j] = sums_[visits[i].row * V + j] + leaves_[visits[i].leaf * V + j];
          targets[i * V + j] = rows_.target[visits[i].row * V + j];
        }
      }
    });
  }

  void output_costs(Visit* visits, int64_t count) {
    gather(visits, count);
    transform(first_.data(), count * V_, [&](const Band& score, int64_t i) TREEATTN_LAMBDA {
      const Band target = band_at(&second_[i]);
      if (rows_.task == Task::values) return (score - target) * (score - target) * all(0.5f);
      const Band softplus = max(score, all(0)) + log(all(1) + exp(min(score, all(0) - score)));
      return cared_for(softplus - target * score, target);
    });
    with_stride([&](auto V) {
      for (int64_t i = 0; i < count; ++i) {
        float sum = first_[i * V];
        for (int64_t j = 1; j < V; ++j) sum += first_[i * V + j];
        visits[i].cost = rows_.weight[visits[i].row] * sum;
      }
    });
  }

  void output_slopes(const Visit* visits, int64_t count, double* first, double* second) {
    gather(visits, count);
    transform(first_.data(), count * V_, [&](const Band& score, int64_t i) TREEATTN_LAMBDA {
      const Band target = band_at(&second_[i]);
      Band slope = score - target, curve = all(1);
      if (rows_.task == Task::bits) {
        const Belief<Band> p = sigmoid(score);
        slope = cared_for(p.yes - target, target), curve = cared_for(p.yes * p.no, target);
      }
#pragma GCC unroll 4
      for (int q = 0; q < kBand; ++q) store(&second_[i + q * kLanes], curve.at[q]);
      return slope;
    });
    for (int64_t j = 0; j < V_; ++j) {
      float slope = 0, curve = 0;
      for (int64_t i = 0; i < count; ++i) {
        const float weight = rows_.weight[visits[i].row];
        slope += weight * first_[i * V_ + j], curve += weight * second_[i * V_ + j];
      }
      first[j] += slope, second[j] += curve;
    }
  }

  const Rows& rows_;
  const Forest& forest_;
  const bool classes_;
  const int64_t V_, stride_;  // classes are padded to whole vectors, with no odds in any leaf
  const int64_t chunk_;       // the visits that `first_` and `second_` have room for
  int64_t tree_ = 0;
  std::vector<float> sums_, odds_;                   // [B, stride]
  std::vector<float> leaves_, earlier_, leaf_odds_;  // [L, stride]
  std::vector<float> first_, second_;
};

}  // namespace
}  // namespace treeattn::polish
