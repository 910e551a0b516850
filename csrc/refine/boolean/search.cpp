#include "refine/boolean/search.h"

#include <algorithm>
#include <numeric>
#include <queue>

namespace treeattn::boolean {
namespace {

constexpr int kNodeSize = 4;  // what a node and its leaf cost beside the chain, in slots
constexpr int kBeamWidth = 12;
constexpr int kPatience = 12;  // passes without a gain that end a rebuild

// A chain may peel off few rows at a time. A single slot uses up its input, so the last levels
// can finish any function that is narrow enough to be given in full.
constexpr int kMaxChainDepth = 64;
constexpr int kMaxDepth = kMaxChainDepth + 32;

void visit_leaves(const Node& node, const TruthTable& rows, int* first, int* last,
                  const LeafVisitor& visit) {
  if (node.is_leaf()) return visit(first, last);
  int* middle =
      std::partition(first, last, [&](int r) { return !goes_right(node.chain, rows, r); });
  visit_leaves(node.children[0], rows, first, middle, visit);
  visit_leaves(node.children[1], rows, middle, last, visit);
}

Mask complement(const Mask& mask, const TruthTable& rows) {
  Mask rest = rows.all();
  for (int w = 0; w < rows.words(); ++w) rest[w] ^= mask[w];
  return rest;
}

bool is_empty(const Mask& mask) {
  return std::all_of(mask.begin(), mask.end(), [](Word word) { return word == 0; });
}

void lift(Node& node, int side) { node = Node(std::move(node.children[side])); }

// For each output, the rows that `subtree` would get wrong, its leaves being set by `own` rows.
std::vector<Mask> mistakes(const Node& subtree, const TruthTable& rows, const Mask& own) {
  std::vector<Mask> wrong(rows.n_planes() / 2, Mask(rows.words()));
  visit_leaves(subtree, rows, [&](const int* first, const int* last) {
    for (int j = 0; j < int(wrong.size()); ++j) {
      const Word *off = rows.plane(2 * j), *on = rows.plane(2 * j + 1);
      std::int64_t vote = 0;  // the other rows only break a tie
      for (const int* r = first; r != last; ++r) {
        vote +=
            (has(own.data(), *r) ? std::int64_t{rows.size()} : 1) * (has(on, *r) - has(off, *r));
      }
      for (const int* r = first; r != last; ++r) {
        if (has(vote > 0 ? off : on, *r)) add(wrong[j].data(), *r);
      }
    }
  });
  return wrong;
}

// Which side of the node each row is better on, in the form that `descend` takes.
TruthTable better_sides(const Node& node, const TruthTable& rows) {
  const Mask right = goes_right(node.chain, rows);
  const auto wrong_left = mistakes(node.children[0], rows, complement(right, rows));
  const auto wrong_right = mistakes(node.children[1], rows, right);
  TruthTable sides = rows.with_blank_outputs(rows.n_planes() / 2);
  for (int j = 0; j < rows.n_planes() / 2; ++j) {
    for (int w = 0; w < rows.words(); ++w) {
      sides.plane(2 * j)[w] = wrong_right[j][w] & ~wrong_left[j][w];
      sides.plane(2 * j + 1)[w] = wrong_left[j][w] & ~wrong_right[j][w];
    }
  }
  return sides;
}

}  // namespace

void visit_leaves(const Node& tree, const TruthTable& rows, const LeafVisitor& visit) {
  std::vector<int> order(rows.size());
  std::iota(order.begin(), order.end(), 0);
  visit_leaves(tree, rows, order.data(), order.data() + order.size(), visit);
}

// Takes `step` on both children, and then prunes this node.
template <class Step>
void Search::recurse(Node& node, const TruthTable& rows, Step step) {
  Node leaf;
  leaf.wrong = minority(rows.count(rows.all()));
  if (node.is_leaf() || leaf.wrong == 0) {
    node = leaf;
    return;
  }
  const Mask right = goes_right(node.chain, rows), left = complement(right, rows);
  if (is_empty(left) || is_empty(right)) {
    lift(node, is_empty(left));
    return step(node, rows);
  }
  meter_.spend(600 + 20.0 * (rows.n_inputs() + rows.n_planes()) * rows.words());
  step(node.children[0], rows.unsettled(left));
  step(node.children[1], rows.unsettled(right));
  node.wrong = node.children[0].wrong + node.children[1].wrong;
  node.size = node.children[0].size + node.children[1].size + kNodeSize + node.chain.size();
  if (cost(leaf) <= cost(node)) node = leaf;
}

void Search::prune(Node& node, const TruthTable& rows) {
  recurse(node, rows, [&](Node& child, const TruthTable& part) { prune(child, part); });
}

void Search::polish_chain(Node& node, const TruthTable& rows) {
  while (!node.is_leaf()) {
    const TruthTable sides = better_sides(node, rows);
    meter_.spend(rows.size() * (100.0 + 10 * rows.n_planes()));
    Chain chain = descend(node.chain, sides, slots_, slot_penalty_, random_, meter_);
    if (!chain.empty()) {
      node.chain = std::move(chain);
      return;
    }
    const std::int64_t rightward = pull(sides.count(sides.all()).data(), sides.n_planes());
    lift(node, rightward ? rightward > 0 : node.children[1].size < node.children[0].size);
  }
}

void Search::polish(Node& node, const TruthTable& rows) {
  polish_chain(node, rows);
  recurse(node, rows, [&](Node& child, const TruthTable& part) { polish(child, part); });
}

void Search::grow(Node& node, const TruthTable& rows) {
  grow_with(node, rows, {slots_, kBeamWidth, 1, 0}, 0);
}

void Search::grow_with(Node& node, const TruthTable& rows, const Beam& beam, int depth) {
  if (node.is_leaf() && depth < kMaxDepth &&
      minority(rows.count(rows.all())) > slot_penalty_ * (kNodeSize + 1)) {
    node.chain =
        find_split(rows, depth < kMaxChainDepth ? beam : Beam{1, 1, 0, 0}, random_, meter_);
    node.children.resize(node.is_leaf() ? 0 : 2);
  }
  recurse(node, rows,
          [&](Node& child, const TruthTable& part) { grow_with(child, part, beam, depth + 1); });
}

// Drops a slot or adds one, at random.
void Search::shake(Chain& chain, int n_inputs) {
  const auto position = chain.begin() + random_() % chain.size();
  if (chain.size() > 1 && random_() % 2) {
    chain.erase(position);
  } else if (int(chain.size()) < slots_) {
    chain.insert(position, {int(random_() % n_inputs), random_() % 2 == 1, random_() % 2 == 1});
  }
}

// Another subtree for the same rows: from a new split, from one child, or from a shaken chain.
Node Search::rival(const Node& node, const TruthTable& rows, int depth) {
  const Beam beam{slots_, kBeamWidth, uniform(random_), 0.2 * uniform(random_)};
  const auto draw = random_() % 4;
  Node other;
  if (node.is_leaf() || draw < 2) {
    const Beam rough{1 + int(random_() % slots_), beam.width, beam.penalty, 0.5 * uniform(random_)};
    other.chain = find_split(rows, rough, random_, meter_);
    other.children.resize(other.is_leaf() ? 0 : 2);
  } else if (draw == 2) {
    other = node.children[random_() % 2];
    polish(other, rows);
  } else {
    other = node;
    shake(other.chain, rows.n_inputs());
    recurse(other, rows, [&](Node& child, const TruthTable& part) { polish(child, part); });
  }
  grow_with(other, rows, beam, depth);
  polish(other, rows);
  return other;
}

// One pass from the root down. A fresh rival seldom beats a subtree that has had many passes, so
// with `nested` a promising one first gets a pass of its own.
void Search::improve(Node& node, const TruthTable& rows, int depth, bool nested) {
  if (meter_.spent() > limit_ || depth >= kMaxChainDepth) return prune(node, rows);
  if (cost(node) > slot_penalty_ * (kNodeSize + 1)) {
    Node other = rival(node, rows, depth);
    if (nested && cost(other) <= 1.15 * cost(node) + 3 * slot_penalty_)
      improve(other, rows, depth, false);
    if (cost(other) <= cost(node)) node = std::move(other);
  }
  recurse(node, rows,
          [&](Node& child, const TruthTable& part) { improve(child, part, depth + 1, nested); });
}

void Search::rebuild(Node& node, const TruthTable& rows, double steps) {
  prune(node, rows);
  limit_ = meter_.spent() + steps;
  for (int pass = 0, idle = 0; idle < kPatience && meter_.spent() < limit_; ++pass) {
    const double before = cost(node);
    improve(node, rows, 0, pass >= 2);
    idle = cost(node) < before ? 0 : idle + 1;
  }
}

namespace {

// An inner node of the tree being trimmed. Its `wrong` is what it would get wrong as a leaf.
struct Twig {
  Node* node;
  int parent;
};

void list_twigs(Node& node, const TruthTable& rows, int parent, std::vector<Twig>& twigs) {
  node.wrong = minority(rows.count(rows.all()));
  if (node.is_leaf()) return;
  const int index = int(twigs.size());
  twigs.push_back({&node, parent});
  const Mask right = goes_right(node.chain, rows);
  list_twigs(node.children[0], rows.unsettled(complement(right, rows)), index, twigs);
  list_twigs(node.children[1], rows.unsettled(right), index, twigs);
}

}  // namespace

void trim(Node& tree, const TruthTable& rows, int n_nodes) {
  std::vector<Twig> twigs;
  list_twigs(tree, rows, -1, twigs);
  std::priority_queue<std::pair<double, int>> cheapest;
  const auto offer = [&](int index) {
    const Node& node = *twigs[index].node;
    if (!node.children[0].is_leaf() || !node.children[1].is_leaf()) return;
    const double saved = node.wrong - node.children[0].wrong - node.children[1].wrong;
    cheapest.emplace(-saved / (kNodeSize + node.chain.size()), index);
  };
  for (int index = 0; index < int(twigs.size()); ++index) offer(index);
  for (int left = int(twigs.size()); left > n_nodes; --left) {
    const Twig twig = twigs[cheapest.top().second];
    cheapest.pop();
    twig.node->chain.clear();
    twig.node->children.clear();
    if (twig.parent >= 0) offer(twig.parent);
  }
}

}  // namespace treeattn::boolean
