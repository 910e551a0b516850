// The later phases of a program: from the conditions' masks to the path bits of every tree.
//
// A tree is cut into fragments of up to four levels. Where a fragment goes on into another, it
// gives the value of that one's leftmost leaf, and the lower one adds the difference; rows that do
// not come there take its leftmost path, which adds nothing. Shallow fragments share a piece.
#include <algorithm>
#include <array>
#include <map>
#include <numeric>

#include "engine/plan.h"

namespace treeattn {
namespace {

constexpr uint32_t kLevels = 4;
constexpr size_t kPiecesPerStage = 96;

using Path = std::array<Literal, kLevels>;  // the turn taken at each level, set for right

// Gathers fragments into pieces, and pieces into phases.
class Packer {
 public:
  // For trees that add to one output, or if that is -1 to all.
  Packer(Plan& plan, int32_t output)
      : plan_(plan), first_(std::max(output, 0)), outputs_(output < 0 ? plan.bias.size() : 1) {}

  // value(turns, output) is what the fragment adds; bit d of `turns` is the turn at level d.
  template <typename Value>
  void add(const Path& path, uint32_t depth, uint32_t scale, Value value) {
    auto open = std::find_if(open_.begin(), open_.end(),
                             [&](const Open& other) { return other.used + depth <= kLevels; });
    if (open == open_.end()) {
      if (open_.size() == 3) close(open_.begin());
      open = open_.insert(open_.end(), {{std::vector<int64_t>(16 * outputs_), 0}, {}, 0});
    }
    uint32_t flips = 0;
    for (uint32_t d = 0; d < depth; ++d) {
      open->masks[open->used + d] = path[d].mask;
      flips |= path[d].flip << d;
    }
    for (uint32_t index = 0; index < 16; ++index) {
      const uint32_t turns = (index >> open->used & ((1u << depth) - 1)) ^ flips;
      for (size_t v = 0; v < outputs_; ++v) {
        open->piece.values[16 * v + index] += scale * value(turns, first_ + v);
      }
    }
    open->piece.factor = std::gcd(open->piece.factor, scale);
    open->used += depth;
    if (open->used == kLevels) close(open);
  }

  void finish() {
    while (!open_.empty()) close(open_.begin());
    if (!closed_.empty()) plan_sums(std::move(closed_), first_, plan_);
  }

 private:
  struct Open {
    Piece piece;
    std::array<uint32_t, kLevels> masks;
    uint32_t used;
  };

  void close(std::vector<Open>::iterator open) {
    plan_.circuit.index(open->masks, static_cast<uint32_t>(closed_.size() * kBlockRows));
    closed_.push_back(std::move(open->piece));
    open_.erase(open);
    if (closed_.size() < kPiecesPerStage) return;
    plan_sums(std::move(closed_), first_, plan_);
    closed_.clear();
  }

  Plan& plan_;
  uint32_t first_, outputs_;
  std::vector<Open> open_;
  std::vector<Piece> closed_;
};

class TreePlanner {
 public:
  TreePlanner(const Forest::Tree& tree, const std::vector<Literal>& conditions, Circuit& circuit)
      : tree_(tree), conditions_(conditions), circuit_(circuit), shapes_(tree.nodes.size()) {
    for (size_t node = tree.nodes.size(); node-- > 0;) {
      const auto [left, right] = tree.nodes[node].children;
      shapes_[node] = {1 + std::max(shape(left).height, shape(right).height), shape(left).leftmost};
    }
  }

  void add_to(Packer& packer) {
    waiting_ = {{tree_.nodes.empty() ? ~0 : 0, {}}};
    while (!waiting_.empty()) {
      const Fragment fragment = std::move(waiting_.back());
      waiting_.pop_back();
      add_fragment(fragment, packer);
    }
  }

 private:
  struct Shape {
    uint32_t height;
    int32_t leftmost;
  };

  struct Fragment {
    int32_t root;
    std::vector<Link> way;  // what a row meets on its way here; empty for the tree's root
  };

  Shape shape(int32_t at) const { return at < 0 ? Shape{0, ~at} : shapes_[at]; }

  void add_fragment(const Fragment& fragment, Packer& packer) {
    const uint32_t height = shape(fragment.root).height;
    const uint32_t depth = height == 0 ? 0 : (height - 1) % kLevels + 1;
    const bool top = fragment.way.empty();
    std::vector<Link> way;
    if (!top) way.push_back({circuit_.chain(fragment.way), true});
    Path path = descend(fragment.root, depth, way);
    for (uint32_t d = 0; !top && d < depth; ++d)
      path[d] = circuit_.chain({way[0], {path[d], true}});

    const size_t outputs = tree_.leaves.size() / (tree_.nodes.size() + 1);
    std::array<const int32_t*, 16> leaves{};
    for (uint32_t turns = 0; turns < 1u << depth; ++turns) {
      int32_t at = fragment.root;
      for (uint32_t d = 0; d < depth && at >= 0; ++d) at = tree_.nodes[at].children[turns >> d & 1];
      leaves[turns] = &tree_.leaves[shape(at).leftmost * outputs];
    }
    packer.add(path, depth, tree_.scale, [&](uint32_t turns, size_t v) {
      return int64_t{leaves[turns][v]} - (top ? 0 : leaves[0][v]);
    });
  }

  Path descend(int32_t at, uint32_t depth, std::vector<Link>& way) {
    if (at >= 0 && depth == 0) waiting_.push_back({at, way});
    if (at < 0 || depth == 0) return {};
    const Literal right = goes_right(tree_.nodes[at]);
    Path below[2];
    for (const bool turn : {false, true}) {
      way.push_back({right ^ !turn, true});
      below[turn] = descend(tree_.nodes[at].children[turn], depth - 1, way);
      way.pop_back();
    }
    Path path = {right};
    for (uint32_t d = 1; d < depth; ++d) {
      path[d] = circuit_.select(right, below[1][d - 1], below[0][d - 1]);
    }
    return path;
  }

  Literal goes_right(const Forest::Node& node) {
    std::vector<Link> links;
    for (const Slot& slot : node.chain) {
      links.push_back({conditions_[slot.condition] ^ slot.negate, slot.boundary});
    }
    if (!links.back().is_and) links.push_back({~Literal(), true});
    return circuit_.chain(links);
  }

  const Forest::Tree& tree_;
  const std::vector<Literal>& conditions_;
  Circuit& circuit_;
  std::vector<Shape> shapes_;
  std::vector<Fragment> waiting_;
};

}  // namespace

void plan_trees(const Forest& forest, const std::vector<Literal>& conditions, Plan& plan) {
  std::map<int32_t, std::vector<const Forest::Tree*>> by_output;
  for (const Forest::Tree& tree : forest.trees) by_output[tree.lone_output()].push_back(&tree);
  for (auto& [output, trees] : by_output) {
    std::stable_sort(trees.begin(), trees.end(),
                     [](auto a, auto b) { return a->scale < b->scale; });
    Packer packer(plan, output);
    for (const Forest::Tree* tree : trees)
      TreePlanner(*tree, conditions, plan.circuit).add_to(packer);
    packer.finish();
  }
}

}  // namespace treeattn
