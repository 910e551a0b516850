// Walks one row at a time over unpacked arrays, without a branch that depends on the row. It
// serves batches too small for a block, and trees so large that visiting every node costs more.
#pragma once

#include <cstdint>
#include <vector>

#include "engine/forest.h"

namespace treeattn {

class Walker {
 public:
  explicit Walker(const Forest& forest);

  // The 32-bit words of working memory that `score` and `leaves` need.
  size_t scratch_size() const;

  // About how many cycles a row takes.
  double cycles() const { return cycles_; }

  void score(const float* row, int32_t* scores, uint32_t* scratch) const;

  // The leaf reached in each tree, counted within that tree.
  void leaves(const float* row, int32_t* leaves, uint32_t* scratch) const;

 private:
  // Holds where keys[key] - low <= span, modulo 2^32.
  struct Range {
    uint32_t key, low, span;
  };

  // Goes right where its slots, read as a number and negated, are at least the boundary.
  struct Node {
    uint64_t negate, boundary;
    int32_t children[2];
  };

  struct Leaf {
    uint32_t tree;
    int32_t index;
  };

  void add_conditions(const Forest& forest);
  void add_tree(const Forest::Tree& tree);
  void project(const float* row, uint32_t* keys, uint32_t* levels) const;
  const uint32_t* reach(const float* row, uint32_t* scratch) const;

  template <typename Count>
  void descend(Count n_slots, const uint32_t* holds, uint32_t* queue, uint32_t* reached) const;

  Forest::Projection projection_;
  std::vector<int16_t> weights_;
  std::vector<uint32_t> columns_;  // whose keys follow those of the projections
  std::vector<Range> conditions_;
  std::vector<Node> nodes_;
  std::vector<uint32_t> slots_;  // [nodes, n_slots_]
  std::vector<uint32_t> roots_, lone_leaves_;
  std::vector<Leaf> leaves_;
  std::vector<int32_t> values_, bias_;
  uint32_t n_slots_ = 1, n_trees_ = 0, longest_walk_ = 0;
  double cycles_ = 0;
};

}  // namespace treeattn
