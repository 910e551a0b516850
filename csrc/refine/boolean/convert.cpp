#include <algorithm>
#include <stdexcept>

#include "refine/boolean/search.h"

namespace treeattn::boolean {
namespace {

Node read(const Forest::Tree& tree, int index, int n_inputs) {
  Node node;
  if (index < 0 || tree.nodes.empty()) return node;
  for (const int child : tree.nodes.at(index).children) {
    if (child >= 0 && child <= index) throw std::invalid_argument("a child precedes its parent");
    node.children.push_back(read(tree, child, n_inputs));
  }
  for (const Slot slot : tree.nodes[index].chain) {
    if (slot.condition >= uint32_t(n_inputs)) throw std::invalid_argument("a slot reads no input");
    node.chain.push_back({int(slot.condition), slot.boundary == slot.negate, !slot.boundary});
  }
  while (!node.chain.empty() && node.chain.back().right) node.chain.pop_back();
  return node.is_leaf() ? std::move(node.children[1]) : std::move(node);
}

int write(const Node& node, Forest::Tree& tree, int& n_leaves) {
  if (node.is_leaf()) return ~n_leaves++;
  const int index = int(tree.nodes.size());
  std::vector<Slot>& chain = tree.nodes.emplace_back().chain;
  for (Exit exit : node.chain) {
    const bool last = chain.size() + 1 == node.chain.size();
    if (last && exit.right) exit = {exit.input, !exit.value, false};  // before TRUE
    chain.push_back({uint32_t(exit.input), exit.value != exit.right, !exit.right});
  }
  for (const int side : {0, 1}) {
    const int child = write(node.children[side], tree, n_leaves);
    tree.nodes[index].children[side] = child;
  }
  return index;
}

}  // namespace

Node to_nodes(const Forest::Tree& tree, int n_inputs) { return read(tree, 0, n_inputs); }

Forest::Tree to_tree(const Node& root, const TruthTable& rows) {
  Forest::Tree tree{{}, {}, 1};
  int n_leaves = 0;
  write(root, tree, n_leaves);
  visit_leaves(root, rows, [&](const int* first, const int* last) {
    const auto wanting = [&](int p) {
      return std::count_if(first, last, [&](int row) { return has(rows.plane(p), row); });
    };
    for (int p = 0; p < rows.n_planes(); p += 2) tree.leaves.push_back(wanting(p + 1) > wanting(p));
  });
  return tree;
}

}  // namespace treeattn::boolean
