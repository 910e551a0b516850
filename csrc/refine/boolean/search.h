// The discrete steps on one hardened tree: polish, grow, prune, rebuild and trim.
//
// Leaves are not stored: each says what most of its rows want. Every step but trim lowers
// `wrong bits + slot_penalty * size`, where size counts the slots and kNodeSize more for each node.
#pragma once

#include <cstdint>
#include <vector>

#include "format/forest.h"
#include "refine/boolean/chain.h"
#include "refine/boolean/rows.h"

namespace treeattn::boolean {

struct Node {
  Chain chain;                       // empty for a leaf
  std::vector<Node> children;        // none, or left and right
  std::int64_t wrong = 0, size = 0;  // of the subtree, as of the last step

  bool is_leaf() const { return chain.empty(); }
};

// From and to a tree whose condition i is input i. Its leaves say what most of their rows want.
Node to_nodes(const Forest::Tree& tree, int n_inputs);
Forest::Tree to_tree(const Node& root, const TruthTable& rows);

// Calls `visit` with each leaf's rows, `[first, last)`, from the left leaf to the right.
using LeafVisitor = std::function<void(const int* first, const int* last)>;
void visit_leaves(const Node& tree, const TruthTable& rows, const LeafVisitor& visit);

class Search {
 public:
  Search(int slots, double slot_penalty, std::uint64_t seed, Meter& meter)
      : slots_(slots), slot_penalty_(slot_penalty), random_(seed), meter_(meter) {}

  // Removes the nodes that do not pay for themselves.
  void prune(Node& node, const TruthTable& rows);

  // Gives each node, from the root down, the chain that best suits its two subtrees.
  void polish(Node& node, const TruthTable& rows);

  // Grows a subtree under each impure leaf.
  void grow(Node& node, const TruthTable& rows);

  // Tries other subtrees in place of each one until `steps` are spent or nothing changes.
  void rebuild(Node& node, const TruthTable& rows, double steps);

 private:
  template <class Step>
  void recurse(Node& node, const TruthTable& rows, Step step);
  void grow_with(Node& node, const TruthTable& rows, const Beam& beam, int depth);
  void polish_chain(Node& node, const TruthTable& rows);
  void improve(Node& node, const TruthTable& rows, int depth, bool nested);
  Node rival(const Node& node, const TruthTable& rows, int depth);
  void shake(Chain& chain, int n_inputs);
  double cost(const Node& node) const { return node.wrong + slot_penalty_ * node.size; }

  const int slots_;
  const double slot_penalty_;
  Random random_;
  Meter& meter_;
  double limit_ = 0;
};

// Merges the two leaves that matter least, again and again, until `n_nodes` are left.
void trim(Node& tree, const TruthTable& rows, int n_nodes);

}  // namespace treeattn::boolean
