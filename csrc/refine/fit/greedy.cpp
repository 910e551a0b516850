// One tree of gradient boosting, from histograms, whose leaves serve all outputs at once. Compiled
// for each instruction set.
//
// The sums of some rows are V gradients, V curvatures and a count, padded to whole vectors.
#include <random>

#include "refine/fit/slopes.h"

namespace treeattn::fit {
namespace {

constexpr size_t kMaxMembers = 64;  // of a set; each is a slot
constexpr float kSmoothing = 5;     // curvature that keeps a rare category off the order's ends

struct Choice {
  float gain = 0;
  int32_t column = -1;
  std::vector<uint8_t> codes;
};

struct Leaf {
  int32_t begin, end;  // in the order of the rows
  int32_t parent, side;
  std::vector<Vec> histogram;
  Choice best;
};

class Grower {
 public:
  Grower(const Rows& rows, const Bins& bins, Growth growth)
      : rows_(rows), bins_(bins), growth_(growth), sums_((rows.count + 1) * width_) {
    std::mt19937 random(growth.seed);
    const auto drawn = [&](float share) { return random() < share * 0x1p32; };
    const int64_t certain = random() % bins.columns;
    for (int32_t c = 0; c < bins.columns; ++c) {
      if (!drawn(growth.column_share) && c != certain) continue;
      columns_.push_back(c), starts_.push_back(size_);
      size_ += bins.counts[c] * width_;
    }
    for (int32_t r = 0; r < rows.count; ++r) {
      order_[r] = r, chosen_[r] = drawn(growth.row_share) && rows.weight[r] > 0;
    }
  }

  GreedyTree grow(int32_t* reached) {
    GreedyTree tree{{}, {}, differentiate()};
    std::vector<Leaf> leaves = {{0, int32_t(rows_.count), -1, 0, {}, {}}};
    count(leaves[0]), choose(leaves[0]);
    while (int32_t(leaves.size()) < growth_.leaves) {
      const auto less = [](const Leaf& a, const Leaf& b) { return a.best.gain < b.best.gain; };
      Leaf& left = *std::max_element(leaves.begin(), leaves.end(), less);
      if (left.best.column < 0) break;
      const auto node = int32_t(tree.splits.size());
      if (left.parent >= 0) tree.splits[left.parent].children[left.side] = node;
      tree.splits.push_back({left.best.column, {}, left.best.codes});
      Leaf right = divide(left, node);
      leaves.push_back(std::move(right));
    }
    for (size_t at = 0; at < leaves.size(); ++at) {
      const Leaf& leaf = leaves[at];
      if (leaf.parent >= 0) tree.splits[leaf.parent].children[leaf.side] = ~int32_t(at);
      std::vector<double> total(2 * outputs_);
      for (int32_t i = leaf.begin; i < leaf.end; ++i) {
        reached[order_[i]] = int32_t(at);
        const float* own = reals(&sums_[order_[i] * width_]);
        for (int64_t k = 0; k < 2 * outputs_; ++k) total[k] += own[k];
      }
      for (int64_t v = 0; v < outputs_; ++v)
        tree.leaves.push_back(-total[v] / (total[outputs_ + v] + growth_.ridge));
    }
    return tree;
  }

 private:
  float differentiate() {
    Slopes slopes(rows_);
    for (int64_t first = 0; first < rows_.count; first += kLanes) {
      const int64_t count = std::min<int64_t>(kLanes, rows_.count - first);
      slopes.compute(&order_[first], count, [](int64_t) { return Vec{}; });
      const auto field = [&](int64_t k) {
        return k < outputs_       ? slopes.first[k]
               : k < 2 * outputs_ ? slopes.second[k - outputs_]
                                  : splat(k == 2 * outputs_);
      };
      const int64_t length = width_ * kLanes;
      lanes_to_rows<false>(field, length, strided(reals(&sums_[first * width_]), length), count);
    }
    return slopes.take_error();
  }

  void count(Leaf& leaf) const {
    leaf.histogram.assign(size_, Vec{});
    const auto add = [&, histogram = leaf.histogram.data()](int64_t width) TREEATTN_LAMBDA {
      for (int32_t i = leaf.begin; i < leaf.end; ++i) {
        if (!chosen_[order_[i]]) continue;
        const uint8_t* codes = bins_.codes + order_[i] * bins_.columns;
        const Vec* __restrict own = &sums_[order_[i] * width];
        for (size_t c = 0; c < columns_.size(); ++c) {
          Vec* bin = histogram + starts_[c] + codes[columns_[c]] * width;
          for (int64_t k = 0; k < width; ++k) bin[k] += own[k];
        }
      }
    };
    width_ == 1 ? add(1) : add(width_);
  }

  // Makes the leaf its own left child, and returns the right one.
  Leaf divide(Leaf& left, int32_t node) {
    const Choice best = std::exchange(left.best, {});
    bool goes_right[256] = {};
    for (const uint8_t code : best.codes) goes_right[code] = true;
    if (!bins_.categorical[best.column]) std::fill(goes_right + best.codes[0], goes_right + 256, 1);
    int32_t kept = left.begin, moved = 0;
    for (int32_t i = left.begin; i < left.end; ++i) {
      const int32_t row = order_[kept] = spare_[moved] = order_[i];
      const bool right = goes_right[bins_.codes[row * bins_.columns + best.column]];
      moved += right, kept += !right;
    }
    std::copy_n(spare_.begin(), moved, order_.begin() + kept);
    Leaf right = {kept, left.end, node, 1, {}, {}};
    left.end = kept, left.parent = node, left.side = 0;
    const bool left_is_smaller = kept - left.begin < moved;
    Leaf &small = left_is_smaller ? left : right, &large = left_is_smaller ? right : left;
    if (left_is_smaller) std::swap(left.histogram, right.histogram);
    count(small);
    for (int64_t at = 0; at < size_; ++at) large.histogram[at] -= small.histogram[at];
    choose(left), choose(right);
    return right;
  }

  float rows_in(const Vec* sums) const { return reals(sums)[2 * outputs_]; }

  // How far a Newton step lowers the loss. It reads a vector past the sums.
  TREEATTN_INLINE float gain(const Vec* sums) const {
    const float *first = reals(sums), *second = first + outputs_;
    if (outputs_ == 1) return *first * *first / (2 * (std::max(*second, 0.0f) + growth_.ridge));
    Vec total{};
    for (int64_t v = 0; v < outputs_; v += kLanes) {
      const Vec slope =
          v + kLanes > outputs_ ? Vec(Mask(load(first + v)) & last_) : load(first + v);
      total += slope * slope / (max(load(second + v), Vec{}) + growth_.ridge);
    }
    return sum_lanes(total) / 2;
  }

  void choose(Leaf& leaf) {
    std::fill(total_.begin(), total_.end(), Vec{});
    for (int64_t at = 0; at < bins_.counts[columns_[0]] * width_; at += width_) {
      for (int64_t k = 0; k < width_; ++k) total_[k] += leaf.histogram[at + k];
    }
    const bool enough = rows_in(total_.data()) >= 2 * growth_.min_rows;
    for (size_t c = 0; enough && c < columns_.size(); ++c) {
      const int32_t column = columns_[c];
      const Vec* bins = &leaf.histogram[starts_[c]];
      codes_.clear();
      for (int32_t code = bins_.counts[column] - 1; code > 0; --code) {
        if (rows_in(bins + code * width_) > 0) codes_.push_back(uint8_t(code));
      }
      if (bins_.categorical[column]) {
        sort_categories(bins);
        scan(column, bins, leaf.best);
        std::reverse(codes_.begin(), codes_.end());
      }
      scan(column, bins, leaf.best);
    }
    if (leaf.best.column < 0) leaf.histogram = std::vector<Vec>();
  }

  // By the step that they ask of the output on which they disagree most.
  void sort_categories(const Vec* bins) {
    const auto step = [&](const Vec* sums, int64_t v) {
      return reals(sums)[v] / (std::max(reals(sums)[outputs_ + v], 0.0f) + kSmoothing);
    };
    std::vector<float> gains(outputs_);
    for (int64_t v = 0; v < outputs_; ++v) {
      gains[v] = -step(total_.data(), v) * reals(total_.data())[v];
      for (const uint8_t code : codes_)
        gains[v] += step(bins + code * width_, v) * reals(bins + code * width_)[v];
    }
    const int64_t v = std::max_element(gains.begin(), gains.end()) - gains.begin();
    std::stable_sort(codes_.begin(), codes_.end(), [&](uint8_t a, uint8_t b) {
      return step(bins + a * width_, v) < step(bins + b * width_, v);
    });
  }

  // Moves the codes to the right side one by one.
  void scan(int32_t column, const Vec* bins, Choice& best) {
    const bool is_set = bins_.categorical[column];
    const float whole = gain(total_.data());
    Vec *right = sides_.data(), *left = right + width_;
    std::fill_n(right, width_, Vec{});
    float most = best.gain;
    size_t taken = 0;
    for (size_t at = 0; at < std::min(codes_.size(), is_set ? kMaxMembers : 256); ++at) {
      for (int64_t k = 0; k < width_; ++k) {
        left[k] = total_[k] - (right[k] += bins[codes_[at] * width_ + k]);
      }
      if (rows_in(left) < growth_.min_rows) break;
      if (rows_in(right) < growth_.min_rows) continue;
      const float net = gain(left) + gain(right) - whole - growth_.price * (is_set ? at + 1 : 1);
      if (net > most) most = net, taken = at + 1;
    }
    if (taken == 0) return;
    best = {most, column, {codes_.begin() + (is_set ? 0 : taken - 1), codes_.begin() + taken}};
  }

  const Rows& rows_;
  const Bins& bins_;
  const Growth growth_;
  const int64_t outputs_ = rows_.outputs, width_ = ceil_div(2 * outputs_ + 1, kLanes);
  const Mask last_ = first_lanes(outputs_ % kLanes);
  std::vector<Vec> sums_;  // of each row
  std::vector<Vec> total_ = std::vector<Vec>(width_ + 1), sides_ = std::vector<Vec>(2 * width_ + 1);
  std::vector<int32_t> order_ = std::vector<int32_t>(rows_.count), spare_ = order_, columns_;
  std::vector<uint8_t> chosen_ = std::vector<uint8_t>(rows_.count), codes_;
  std::vector<int64_t> starts_;  // of each column in a histogram
  int64_t size_ = 0;
};

}  // namespace

GreedyTree TREEATTN_ISA::grow(const Rows& rows, const Bins& bins, Growth growth, int32_t* reached) {
  [[maybe_unused]] const FlushSubnormals flush;
  return Grower(rows, bins, growth).grow(reached);
}

}  // namespace treeattn::fit
