// The discrete steps on one hardened tree: polish, grow, prune, rebuild and trim.
//
// Leaves are not stored: each says what most of its rows want. Every step but trim lowers
// `wrong bits + price * size`, where size counts the slots and kNodeSize more for each node.
#pragma once

#include <cstdint>
#include <vector>

#include "chain.h"
#include "rows.h"

namespace treeattn::boolean {

struct Node {
  Chain chain;                       // empty for a leaf
  std::vector<Node> children;        // none, or left and right
  std::int64_t wrong = 0, size = 0;  // of the subtree, as of the last step

  bool is_leaf() const { return chain.empty(); }
};

// Calls `visit` with each leaf's rows, `[first, last)`, from the left leaf to the right.
using LeafVisitor = std::function<void(const int* first, const int* last)>;
void visit_leaves(const Node& tree, const Rows& rows, const LeafVisitor& visit);

class Search {
 public:
  Search(int slots, double price, std::uint64_t seed, Meter& meter)
      : slots_(slots), price_(price), random_(seed), meter_(meter) {}

  // Removes the nodes that do not pay for themselves.
  void prune(Node& node, const Rows& rows);

  // Gives each node, from the root down, the chain that best suits its two subtrees.
  void polish(Node& node, const Rows& rows);

  // Grows a subtree under each impure leaf.
  void grow(Node& node, const Rows& rows);

  // Tries other subtrees in place of each one until `steps` are spent or nothing changes.
  void rebuild(Node& node, const Rows& rows, double steps);

 private:
  template <class Step>
  void recurse(Node& node, const Rows& rows, Step step);
  void grow_with(Node& node, const Rows& rows, const Beam& beam, int depth);
  void polish_chain(Node& node, const Rows& rows);
  void improve(Node& node, const Rows& rows, int depth, bool nested);
  Node rival(const Node& node, const Rows& rows, int depth);
  void shake(Chain& chain, int n_inputs);
  double cost(const Node& node) const { return node.wrong + price_ * node.size; }

  const int slots_;
  const double price_;
  Random random_;
  Meter& meter_;
  double limit_ = 0;
};

// Merges the two leaves that matter least, again and again, until `n_nodes` are left.
void trim(Node& tree, const Rows& rows, int n_nodes);

}  // namespace treeattn::boolean
