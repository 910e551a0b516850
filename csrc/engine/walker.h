// Walks a few rows at a time over unpacked arrays, without a branch that depends on a row. It
// serves batches too small for a block, and trees so large that visiting every node costs more.
#pragma once

#include <cstdint>
#include <vector>

#include "format/forest.h"

namespace treeattn {

class Walker {
 public:
  explicit Walker(const Forest& forest);

  // How many rows are worth walking together, so that their loads overlap.
  size_t rows_at_once() const { return rows_at_once_; }

  // The 32-bit words of working memory that `reach` needs.
  size_t scratch_size() const;

  // About how many cycles a row takes.
  double cycles() const { return cycles_; }

  size_t width() const { return first_leaves_.size() + n_ramps_; }

  // Returns [count, width()], within the scratch: the leaves reached, counted over all trees, and
  // then the ramps' heights.
  const uint32_t* reach(const float* const* rows, size_t count, uint32_t* scratch) const;

  // These two take one row of that result. `leaves` counts each within its tree.
  void score(const uint32_t* reached, int32_t* scores) const;
  void leaves(const uint32_t* reached, int32_t* leaves) const;

 private:
  // Holds where keys[key] - low <= span, modulo 2^32.
  struct Range {
    uint32_t key, low, span;
  };

  // Part of a chain. Its slots, read as a number, are below the boundary, at it or above it, and
  // it goes left, on along the chain, or right.
  struct Node {
    uint32_t boundary;
    int32_t children[3];
  };

  // One row on its way through one tree.
  struct Walk {
    uint32_t node, keys, result;
  };

  std::vector<Range> ranges(const Forest& forest);
  void choose_slots(const Forest& forest);
  void add_tree(const Forest::Tree& tree, const std::vector<Range>& conditions);
  void write_keys(const float* row, uint32_t* keys, uint32_t* scratch) const;
  size_t n_keys() const { return projection_.bias.size() + columns_.size(); }

  template <typename Count>
  void descend(Count n_slots, const uint32_t* keys, Walk* walks, Walk* end,
               uint32_t* reached) const;

  Linear projection_;
  std::vector<int16_t> weights_, ramp_weights_;  // [outputs, inputs or ramps]
  size_t n_ramps_;
  int32_t ramp_scale_;
  std::vector<uint32_t> columns_;  // whose keys follow those of the projections
  std::vector<Node> nodes_;
  std::vector<Range> slots_;  // [nodes, n_slots_]
  std::vector<Walk> starts_;
  std::vector<uint32_t> first_leaves_;
  std::vector<int32_t> values_, bias_;
  uint32_t n_slots_ = 1;
  size_t rows_at_once_;
  double cycles_ = 0;
};

}  // namespace treeattn
