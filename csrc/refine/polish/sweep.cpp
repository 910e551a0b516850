// Compiled once for each instruction set, which the build names in TREEATTN_ISA.
#include <numeric>
#include <random>

#include "refine/polish/chain.h"
#include "refine/polish/polish.h"
#include "refine/polish/scores.h"

namespace treeattn::polish {
namespace {

// The rows at a node, in ascending order, with as much room to sort them into its children.
struct Visits {
  Visit *at, *spare;
  int64_t count;
};

class Sweep {
 public:
  Sweep(const Rows& rows, Forest& forest, Levels range, MinGains gains, uint32_t seed)
      : rows_(rows),
        forest_(forest),
        range_(range),
        trees_(forest.trees.size()),
        nodes_(forest.trees[0].nodes.size()),
        slots_(forest.trees[0].nodes[0].chain.size()),
        outputs_(forest.bias.size()),
        searching_(std::isfinite(gains.change)),
        gains_(gains),
        random_(seed),
        truths_(rows),
        tally_(truths_, rows.inputs, slots_),
        scores_(rows, forest),
        rights_(truths_.words() * nodes_),
        visits_(2 * rows.count),
        others_(rows.count),
        reached_(rows.count),
        steering_(rows.count),
        deciders_(rows.count),
        extras_(rows.count) {}

  void run(Pause pause) {
    const int depth = __builtin_ctzll(nodes_ + 1);
    for (tree_ = 0; tree_ < trees_; ++tree_) {
      read_tree(pause);
      for (int32_t r = 0; r < rows_.count; ++r) reached_[r] = walk(r, 0, depth);
      scores_.put_in(reached_.data());
    }
    if (rows_.task == Task::values) {
      const double variance = scores_.mean_squared_error() + kMinVariance;
      gains_ = {gains_.change * variance, gains_.keep * variance};
    }
    const Visits all{visits_.data(), visits_.data() + rows_.count, rows_.count};
    for (tree_ = 0; tree_ < trees_; ++tree_) {
      read_tree(pause);
      for (int32_t r = 0; r < rows_.count; ++r) all.at[r] = {r, walk(r, 0, depth), 0};
      scores_.exchange(all.at, tree_ ? reached_.data() : nullptr);
      scores_.set_costs(all.at, all.count);
      descend(0, depth, all);
    }
  }

 private:
  // Rows whose two costs differ by less, in least gains, do not steer the search; the check counts
  // them.
  static constexpr float kNegligible = 1e-3f;
  static constexpr double kMinVariance = 1e-6;
  static constexpr int64_t kRowsPerPause = 1 << 18;

  std::vector<Slot>& slots(int64_t node) const { return forest_.trees[tree_].nodes[node].chain; }
  Chain chain_of(int64_t node) const { return {slots(node), truths_}; }
  int32_t* levels(int64_t leaf) const { return &forest_.trees[tree_].leaves[leaf * outputs_]; }

  void read_tree(Pause pause) {
    if ((unpaused_ += rows_.count + nodes_) >= kRowsPerPause) pause(), unpaused_ = 0;
    scores_.turn_to(tree_);
    for (int64_t node = 0; node < nodes_; ++node) read_node(node);
  }

  void read_node(int64_t node) {
    const Chain chain = chain_of(node);
    const int64_t nodes = nodes_, words = truths_.words();
    for (int64_t word = 0; word < words; ++word) rights_[word * nodes + node] = chain.rights(word);
  }

  // Nodes change from the top down, so what was read of those below is still true.
  int32_t walk(uint32_t row, int64_t node, int height) const {
    const uint64_t* rights = &rights_[row / 64 * nodes_];
    for (; height > 0; --height) node = 2 * node + 1 + (rights[node] >> row % 64 & 1);
    return static_cast<int32_t>(node - nodes_);
  }

  // Each visit arrives with the leaf that it reaches from here, and its cost.
  void descend(int64_t node, int height, Visits visits) {
    if (visits.count == 0) return switch_off(node);
    if (height == 0) return refit_leaf(node - nodes_, visits);
    if (chain_of(node).length() == 0) {
      if (!searching_) return switch_off(2 * node + 1), descend(2 * node + 2, height - 1, visits);
      offer_branch(node);
    }
    try_other_branches(node, height, visits);
    if (searching_) improve_chain(node, visits);
    const bool all_left = prune_chain(node, visits);
    int64_t left = partition(node, height, visits, all_left);
    if (all_left) {  // the left subtree moves to the right, with its rows
      copy_subtree(2 * node + 1, 2 * node + 2);
      while (left > 0) visits.spare[--left].leaf += 1 << (height - 1);
    }
    descend(2 * node + 1, height - 1, {visits.spare, visits.at, left});
    descend(2 * node + 2, height - 1, {visits.spare + left, visits.at + left, visits.count - left});
  }

  // Fills `deciders_`, `others_` and `extras_`.
  void try_other_branches(int64_t node, int height, Visits visits) {
    const Chain chain = chain_of(node);
    read_deciders(chain, visits);
    for (int64_t i = 0; i < visits.count; ++i) {
      const int32_t row = visits.at[i].row;
      const int64_t other = 2 * node + 2 - (visits.at[i].leaf >> (height - 1) & 1);
      others_[i].row = row, others_[i].leaf = walk(row, other, height - 1);
    }
    scores_.set_costs(others_.data(), visits.count);
    for (int64_t i = 0; i < visits.count; ++i) {
      const int sign = 1 - 2 * (visits.at[i].leaf >> (height - 1) & 1);
      extras_[i] = sign * (others_[i].cost - visits.at[i].cost);
    }
  }

  void read_deciders(const Chain& chain, Visits visits) {
    for (int64_t i = 0; i < visits.count; ++i) deciders_[i] = chain.deciders(visits.at[i].row);
  }

  // Into `visits.spare`, the left ones first; returns how many those are.
  int64_t partition(int64_t node, int height, Visits visits, bool all_left) {
    const Chain chain = chain_of(node);
    const auto right = [&](int64_t i) { return !all_left & chain.right(deciders_[i]); };
    int64_t count = visits.count;
    for (int64_t i = 0; i < visits.count; ++i) count -= right(i);
    for (int64_t i = 0, rights = 0; i < visits.count; ++i) {
      const int64_t side = right(i), lefts = i - rights;
      if (side != (visits.at[i].leaf >> (height - 1) & 1)) visits.at[i] = others_[i];
      visits.spare[lefts + (-side & (count + rights - lefts))] = visits.at[i];
      rights += side;
    }
    return count;
  }

  void improve_chain(int64_t node, Visits visits) {
    const float negligible = kNegligible * gains_.change;
    int64_t steering = 0;
    for (int32_t i = 0; i < visits.count; ++i)
      steering_[steering] = i, steering += std::abs(extras_[i]) > negligible;
    bool stale = true;
    for (int k = 0; k < slots_ && steering > 0; ++k) {
      const Chain chain = chain_of(node);
      if (stale) {
        tally_.clear();
        for (int64_t s = 0; s < steering; ++s) {
          const int32_t i = steering_[s];
          tally_.add(chain, visits.at[i].row, deciders_[i], extras_[i]);
        }
      }
      const auto [best, gain] = tally_.best(chain, k);
      stale = gain > gains_.change / 2 && try_slot(node, k, best, visits);
    }
  }

  // Keeps the new setting if it gains enough on all rows.
  bool try_slot(int64_t node, int k, Slot setting, Visits visits) {
    const auto exchange = [&] { std::swap(slots(node)[k], setting); };
    const Chain before = chain_of(node);
    exchange();
    const Chain after = chain_of(node);
    double gain = 0;
    for (int64_t i = 0; i < visits.count; ++i)
      gain +=
          (before.right(deciders_[i]) - after.right(after.deciders(visits.at[i].row))) * extras_[i];
    const bool worth = gain > gains_.change;
    worth ? read_deciders(after, visits) : exchange();
    return worth;
  }

  // Cuts the chain where the slots after that are not worth their penalty. Returns true if all rows
  // should go left, which a chain without slots cannot say.
  bool prune_chain(int64_t node, Visits visits) {
    const Chain chain = chain_of(node);
    const int length = chain.length();
    if (length == 0) return false;
    // What the rows that each slot decides lose by going right, in sums that can run side by side.
    double parts[kMaxSlots + 1][4] = {};
    for (int64_t i = 0; i < visits.count; ++i)
      parts[__builtin_ctz(deciders_[i])][i % 4] += extras_[i];
    // A cut before slot k changes only the rows that are still open there.
    int best_length = length;
    bool best_end = true;
    double least = 0, open = 0, now = 0;
    for (int k = chain.slots(); k >= 0; --k) {
      const double extra = std::accumulate(parts[k], parts[k] + 4, 0.0);
      open += extra, now += chain.right_at(k) * extra;
      if (k >= length) continue;
      const double sum = std::min(open, 0.0) - now - (length - k) * gains_.keep;
      if (sum <= least) least = sum, best_length = k, best_end = open <= 0;
    }
    if (best_length == length) return false;
    std::vector<Slot>& own = slots(node);
    for (int k = best_length; k < length; ++k) own[k].boundary = false;
    if (!best_end) {  // `z OR false` is `z AND true`, and `z AND false` is false again
      while (best_length > 0 && own[best_length - 1].boundary) own[--best_length].boundary = false;
      if (best_length == 0) return true;
      own[best_length - 1].boundary = true;
    }
    read_deciders(chain_of(node), visits);
    return false;
  }

  void switch_off(int64_t node) {
    if (node >= nodes_) return;
    for (Slot& slot : slots(node)) slot.boundary = false;
    switch_off(2 * node + 1), switch_off(2 * node + 2);
  }

  // A node that always goes right gets a left subtree like its right one, with one output shifted.
  // If some rows are better off there, the search for a chain finds them.
  void offer_branch(int64_t node) {
    const int64_t output = random_() % outputs_;
    const int32_t size = 1 + random_() % ((range_.highest - range_.lowest + 1) / 2);
    copy_subtree(2 * node + 2, 2 * node + 1, output, random_() % 2 ? size : -size);
  }

  void copy_subtree(int64_t from, int64_t to, int64_t output = 0, int32_t shift = 0) {
    if (from >= nodes_) {
      int32_t* copy = levels(to - nodes_);
      std::copy_n(levels(from - nodes_), outputs_, copy);
      copy[output] = std::clamp(copy[output] + shift, range_.lowest, range_.highest);
      return scores_.read_leaf(to - nodes_);
    }
    slots(to) = slots(from);
    read_node(to);
    for (const int side : {1, 2}) copy_subtree(2 * from + side, 2 * to + side, output, shift);
  }

  // Newton's step proposes new levels, and the exact loss decides.
  void refit_leaf(int64_t leaf, Visits visits) {
    for (int64_t i = 0; i < visits.count; ++i) reached_[visits.at[i].row] = leaf;
    if (!searching_) return;
    const int64_t V = outputs_;
    std::vector<double> first(V), second(V, 1e-9);
    scores_.add_slopes(visits.at, visits.count, first.data(), second.data());
    int32_t* now = levels(leaf);
    const std::vector<int32_t> old(now, now + V);
    int64_t changes = 0;
    for (int64_t j = 0; j < V; ++j) {
      const double step = scores_.step(j);
      const double reach = rows_.task == Task::values ? INFINITY : std::max(step, 1.0);
      const double wanted = old[j] + std::clamp(-first[j] / second[j], -reach, reach) / step;
      const double level = std::clamp<double>(std::round(wanted), range_.lowest, range_.highest);
      const double move = (level - old[j]) * step;
      if (-move * (first[j] + move * second[j] / 2) > gains_.change) now[j] = level, ++changes;
    }
    if (changes == 0) return;
    scores_.read_leaf(leaf);
    std::copy_n(visits.at, visits.count, visits.spare);
    scores_.set_costs(visits.spare, visits.count);
    double gain = 0;
    for (int64_t i = 0; i < visits.count; ++i) gain += visits.at[i].cost - visits.spare[i].cost;
    if (gain > gains_.change) return;
    std::copy(old.begin(), old.end(), now);
    scores_.read_leaf(leaf);
  }

  const Rows& rows_;
  Forest& forest_;
  const Levels range_;
  const int64_t trees_, nodes_, slots_, outputs_;
  const bool searching_;
  MinGains gains_;
  std::mt19937 random_;
  const Truths truths_;
  Tally tally_;
  Scores scores_;
  int64_t tree_ = 0, unpaused_ = 0;
  std::vector<uint64_t> rights_;  // [B / 64, N]: the rows that each node would send right
  std::vector<Visit> visits_;
  std::vector<Visit> others_;     // the visits of the node at hand, if they took the other branch
  std::vector<int32_t> reached_;  // [B]: each row's leaf
  std::vector<int32_t> steering_;
  std::vector<uint32_t> deciders_;
  std::vector<float> extras_;  // what each visit loses by going right, against going left
};

}  // namespace

void TREEATTN_ISA::sweep(const Rows& rows, Forest& forest, Levels range, MinGains gains,
                         uint32_t seed, Pause pause) {
  [[maybe_unused]] const FlushSubnormals flush;
  Sweep(rows, forest, range, gains, seed).run(pause);
}

}  // namespace treeattn::polish
