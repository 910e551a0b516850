#include "polish/polish.h"

#include <numeric>
#include <random>
#include <tuple>

#include "polish/scores.h"

namespace treeattn::polish {
namespace {

// A row at a node, with the leaf and the cost that each branch leads to.
struct Visit {
  int32_t row;
  int32_t leaf[2];
  float cost[2];
  bool right;

  float extra() const { return cost[1] - cost[0]; }
};

struct Visits {
  Visit *first, *last;

  Visit* begin() const { return first; }
  Visit* end() const { return last; }
};

class Sweep {
 public:
  Sweep(const Rows& rows, const Trees& trees, Prices prices, uint32_t seed)
      : rows_(rows),
        trees_(trees),
        prices_(prices),
        random_(seed),
        scores_(rows, trees),
        visits_(rows.count),
        offsets_(rows.columns + 1) {
    std::vector<int> top(rows.columns);
    for (int64_t r = 0; r < rows.count; ++r)
      for (int64_t c = 0; c < rows.columns; ++c) top[c] = std::max<int>(top[c], codes(r)[c]);
    for (int64_t c = 0; c < rows.columns; ++c) offsets_[c + 1] = offsets_[c] + top[c] + 2;
    sums_.resize(2 * offsets_.back());
  }

  void run() {
    for (tree_ = 0; tree_ < trees_.count; ++tree_) {
      scores_.read_leaves(tree_);
      for (int64_t r = 0; r < rows_.count; ++r) scores_.put_in(r, walk(r, 0));
    }
    if (rows_.loss == Loss::values) {
      const double variance = scores_.mean_squared_error() + kLeastVariance;
      prices_ = {prices_.change * variance, prices_.keep * variance};
    }
    for (tree_ = 0; tree_ < trees_.count; ++tree_) {
      scores_.read_leaves(tree_);
      for (int32_t r = 0; r < rows_.count; ++r) {
        const int32_t leaf = walk(r, 0);
        scores_.take_out(r, leaf);
        visits_[r] = {r, {leaf, 0}, {scores_.cost(r, leaf), 0}, false};
      }
      descend(0, {visits_.data(), visits_.data() + visits_.size()});
    }
  }

 private:
  // Rows whose two costs differ by less, in prices, do not steer the search; the check counts them.
  static constexpr float kNegligible = 1e-3f;
  static constexpr double kLeastVariance = 1e-6;

  const uint8_t* codes(int64_t row) const { return rows_.codes + row * rows_.columns; }
  int64_t slot(int64_t node, int64_t k) const {
    return (tree_ * trees_.nodes + node) * trees_.slots + k;
  }
  bool literal(int64_t row, int64_t slot) const {
    const int32_t* range = rows_.ranges + 3 * trees_.input[slot];
    const int code = codes(row)[range[0]];
    return ((range[1] <= code) & (code <= range[2])) != trees_.negate[slot];
  }
  bool chain(int64_t row, int64_t node, int64_t from = 0) const {
    int right = 1;
    for (int64_t at = slot(node, trees_.slots - 1); at >= slot(node, from); --at)
      right = literal(row, at) + right > trees_.boundary[at];
    return right;
  }
  int64_t length(int64_t node) const {
    int64_t length = trees_.slots;
    while (length > 0 && !trees_.boundary[slot(node, length - 1)]) --length;
    return length;
  }
  int32_t walk(int64_t row, int64_t node) const {
    while (node < trees_.nodes) node = 2 * node + 1 + chain(row, node);
    return static_cast<int32_t>(node - trees_.nodes);
  }

  // Each visit arrives with its present leaf and cost on the side that `right` names.
  void descend(int64_t node, Visits visits) {
    if (node >= trees_.nodes) return refit_leaf(node - trees_.nodes, visits);
    const bool searching = std::isfinite(prices_.change);
    if (searching && length(node) == 0) offer_branch(node);
    for (Visit& v : visits) {
      const bool right = chain(v.row, node);
      v.leaf[right] = v.leaf[v.right], v.cost[right] = v.cost[v.right];
      v.leaf[!right] = walk(v.row, 2 * node + 1 + !right);
      v.cost[!right] = scores_.cost(v.row, v.leaf[!right]);
    }
    if (searching) improve_chain(node, visits);
    if (prune_chain(node, visits)) {
      for (Visit& v : visits) v.leaf[1] = walk(v.row, 2 * node + 2), v.cost[1] = v.cost[0];
    }
    for (Visit& v : visits) v.right = chain(v.row, node);
    Visit* middle =
        std::stable_partition(visits.first, visits.last, [](const Visit& v) { return !v.right; });
    descend(2 * node + 1, {visits.first, middle});
    descend(2 * node + 2, {middle, visits.last});
  }

  // What the rows lose by the chain from slot k on, against all going left.
  double extra(int64_t node, int64_t k, const std::vector<const Visit*>& visits) const {
    double sum = 0;
    for (const Visit* v : visits) sum += chain(v->row, node, k) * v->extra();
    return sum;
  }

  void improve_chain(int64_t node, Visits visits) {
    open_.clear();
    for (const Visit& v : visits) open_.push_back(&v);
    for (int64_t k = 0; k < trees_.slots && !open_.empty(); ++k) {
      const int64_t at = slot(node, k);
      const auto old = std::tuple(trees_.input[at], trees_.negate[at], trees_.boundary[at]);
      auto now = std::tie(trees_.input[at], trees_.negate[at], trees_.boundary[at]);
      if (const auto best = best_slot(node, k); best != old) {
        const double before = extra(node, k, open_);
        now = best;
        if (before - extra(node, k, open_) <= prices_.change) now = old;
      }
      const auto decided = [&](const Visit* v) {
        return literal(v->row, at) != trees_.boundary[at];
      };
      open_.erase(std::remove_if(open_.begin(), open_.end(), decided), open_.end());
    }
  }

  // AND sends a row right if the slot and the rest of the chain hold, and OR if either does. So
  // one histogram for each value of the rest prices every input, negation and boundary bit.
  std::tuple<int32_t, bool, bool> best_slot(int64_t node, int64_t k) {
    std::fill(sums_.begin(), sums_.end(), 0);
    const int64_t size = offsets_.back();
    for (const Visit* v : open_) {
      const double extra = v->extra();
      if (std::abs(extra) < kNegligible * prices_.change) continue;
      double* sums = &sums_[chain(v->row, node, k + 1) * size + 1];
      const uint8_t* row = codes(v->row);
      for (int64_t c = 0; c < rows_.columns; ++c) sums[offsets_[c] + row[c]] += extra;
    }
    std::partial_sum(sums_.begin(), sums_.end(), sums_.begin());
    const auto total = [&](bool rest, int column, int low, int high) {
      const double* sums = &sums_[rest * size + offsets_[column]];
      const int end = offsets_[column + 1] - offsets_[column] - 1;
      return sums[std::min(high + 1, end)] - sums[std::min(low, end)];
    };
    const double all[2] = {total(false, 0, 0, 255), total(true, 0, 0, 255)};
    std::tuple<int32_t, bool, bool> best;
    double least = INFINITY;
    for (int32_t i = 0; i < rows_.inputs; ++i) {
      const int32_t* range = rows_.ranges + 3 * i;
      for (const bool boundary : {false, true}) {
        const double inside = total(boundary, range[0], range[1], range[2]);
        for (const bool negate : {false, true}) {
          const double sum = (negate ? all[boundary] - inside : inside) + !boundary * all[true];
          if (sum < least) least = sum, best = {i, negate, boundary};
        }
      }
    }
    return best;
  }

  // Cuts the chain where the slots after that are not worth their price. A node that should always
  // go left gets its left subtree on the right, and then this returns true.
  bool prune_chain(int64_t node, Visits visits) {
    bool* boundary = trees_.boundary + slot(node, 0);
    const int64_t length = this->length(node);
    if (length == 0) return false;
    // What the rows lose that the first k slots send right, and those that they leave open.
    std::vector<double> decided(length + 1), open(length + 1);
    for (const Visit& v : visits) {
      int64_t k = 0;
      while (k < length && literal(v.row, slot(node, k)) == boundary[k]) open[k++] += v.extra();
      open[k] += v.extra();
      if (k < length && !boundary[k]) decided[k + 1] += v.extra();
    }
    std::partial_sum(decided.begin(), decided.end(), decided.begin());
    int64_t best_length = length;
    bool best_end = true;
    double least = decided[length] + open[length] + length * prices_.keep;
    for (int64_t k = length - 1; k >= 0; --k) {
      for (const bool end : {false, true}) {
        const double sum = decided[k] + end * open[k] + k * prices_.keep;
        if (sum <= least) least = sum, best_length = k, best_end = end;
      }
    }
    std::fill(boundary + best_length, boundary + length, false);
    if (best_end) return false;
    // `z OR false` is `z AND true`, and `z AND false` is false again.
    while (best_length > 0 && boundary[best_length - 1]) boundary[--best_length] = false;
    if (best_length > 0) boundary[best_length - 1] = true;
    if (best_length == 0) copy_subtree(2 * node + 1, 2 * node + 2);
    return best_length == 0;
  }

  // A node that always goes right gets a left subtree like its right one, with one output shifted.
  // If some rows are better off there, the search for a chain finds them.
  void offer_branch(int64_t node) {
    const int64_t output = random_() % trees_.outputs;
    const int32_t size = 1 + random_() % ((trees_.highest - trees_.lowest + 1) / 2);
    copy_subtree(2 * node + 2, 2 * node + 1, output, random_() % 2 ? size : -size);
  }

  void copy_subtree(int64_t from, int64_t to, int64_t output = 0, int32_t shift = 0) {
    if (from >= trees_.nodes) {
      int32_t* copy = levels(to - trees_.nodes);
      std::copy_n(levels(from - trees_.nodes), trees_.outputs, copy);
      copy[output] = std::clamp(copy[output] + shift, trees_.lowest, trees_.highest);
      return scores_.read_leaf(tree_, to - trees_.nodes);
    }
    std::copy_n(trees_.input + slot(from, 0), trees_.slots, trees_.input + slot(to, 0));
    std::copy_n(trees_.negate + slot(from, 0), trees_.slots, trees_.negate + slot(to, 0));
    std::copy_n(trees_.boundary + slot(from, 0), trees_.slots, trees_.boundary + slot(to, 0));
    for (const int side : {1, 2}) copy_subtree(2 * from + side, 2 * to + side, output, shift);
  }

  int32_t* levels(int64_t leaf) const {
    return trees_.levels + (tree_ * (trees_.nodes + 1) + leaf) * trees_.outputs;
  }

  // Newton's step proposes new levels, and the exact loss decides.
  void refit_leaf(int64_t leaf, Visits visits) {
    const int64_t V = trees_.outputs;
    std::vector<double> first(V), second(V, 1e-9);
    for (const Visit& v : visits) scores_.add_slopes(v.row, leaf, first.data(), second.data());
    int32_t* now = levels(leaf);
    const std::vector<int32_t> old(now, now + V);
    int64_t changes = 0;
    for (int64_t j = 0; j < V; ++j) {
      const double step = trees_.step[tree_ * V + j];
      const double reach = rows_.loss == Loss::values ? INFINITY : std::max(step, 1.0);
      const double wanted = old[j] + std::clamp(-first[j] / second[j], -reach, reach) / step;
      const double level = std::clamp<double>(std::round(wanted), trees_.lowest, trees_.highest);
      const double move = (level - old[j]) * step;
      if (-move * (first[j] + move * second[j] / 2) > prices_.change) now[j] = level, ++changes;
    }
    if (changes) {
      scores_.read_leaf(tree_, leaf);
      double gain = 0;
      for (const Visit& v : visits) gain += v.cost[v.right] - scores_.cost(v.row, leaf);
      if (gain <= prices_.change) std::copy(old.begin(), old.end(), now);
      scores_.read_leaf(tree_, leaf);
    }
    for (const Visit& v : visits) scores_.put_in(v.row, leaf);
  }

  const Rows& rows_;
  const Trees& trees_;
  Prices prices_;
  std::mt19937 random_;
  Scores scores_;
  int64_t tree_ = 0;
  std::vector<Visit> visits_;
  std::vector<const Visit*> open_;  // those that the slots so far leave undecided
  std::vector<int> offsets_;        // of each column's histogram, which starts with a spare entry
  std::vector<double> sums_;
};

}  // namespace

void sweep(const Rows& rows, const Trees& trees, Prices prices, uint32_t seed) {
  Sweep(rows, trees, prices, seed).run();
}

}  // namespace treeattn::polish
