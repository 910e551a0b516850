// How a problem is cut up. A group is a few whole trees, whose nodes fill some vectors. A tile is
// some strips, and a strip is two vectors of rows. A task takes a range of groups through a range
// of tiles.
#pragma once

#include <vector>

#include "kernels/cpu/kernels.h"
#include "kernels/cpu/vec.h"

namespace treeattn::cpu {
namespace {

constexpr int kStrip = 2 * kLanes;

struct Group {
  int64_t first_tree, trees, nodes;
  int64_t node_vectors;
  int64_t slot_vectors;  // vector n * K + k holds slot k of node vector n; padded to an even count
};

struct Tile {
  int64_t index, first_row, rows, strips;

  int64_t padded_rows() const { return strips * kStrip; }
};

struct Range {
  int64_t begin, end;
};

inline Range part_of(int64_t count, int64_t part, int64_t parts) {
  return {count * part / parts, count * (part + 1) / parts};
}

class Plan {
 public:
  Plan(const Problem<Real>& p, int64_t threads) : p_(p) {
    group_trees_ = std::clamp<int64_t>(4 * kLanes / p.n_nodes(), 1, p.trees);
    groups = ceil_div(p.trees, group_trees_);
    share_threads(threads);
    // A tile's slots stay in the second-level cache, unless the selections are larger anyway.
    const int64_t slots = std::max(group(0).slot_vectors, 2 * group(0).node_vectors) * kLanes;
    const int64_t wanted = std::clamp<int64_t>(std::max(65536 / slots, p.inputs), kStrip, 512);
    const int64_t count = round_up(ceil_div(std::max<int64_t>(p.rows, 1), wanted), row_parts);
    tile_rows = round_up(ceil_div(std::max<int64_t>(p.rows, 1), count), kStrip);
    tiles = ceil_div(p.rows, tile_rows);
  }

  Group group(int64_t index) const {
    const int64_t first = index * group_trees_, trees = std::min(group_trees_, p_.trees - first);
    const int64_t nodes = trees * p_.n_nodes(), vectors = ceil_div(nodes, kLanes);
    return {first, trees, nodes, vectors, round_up(vectors * p_.slots, 2)};
  }

  Tile tile(int64_t index) const {
    const int64_t first = index * tile_rows, rows = std::min(tile_rows, p_.rows - first);
    return {index, first, rows, ceil_div(rows, kStrip)};
  }

  int64_t groups, tiles, tile_rows;
  int64_t tree_parts = 1, row_parts = 1;

 private:
  // Splitting by trees shares all the work, but may be uneven. Splitting by rows is even, but each
  // part repeats the work on the parameters and has a copy of their gradient. Costs are in cycles.
  void share_threads(int64_t threads) {
    constexpr double kThreadCost = 20000, kCopyBytes = 1 << 30;
    const Group g = group(0);
    const double lookups = p_.input == Input::beliefs ? p_.inputs
                           : p_.input == Input::bits  ? p_.inputs / 4.0
                                                      : p_.columns;
    const double fixed = 30.0 * g.slot_vectors * p_.inputs;
    const double per_row = g.slot_vectors * (lookups + 10) + g.node_vectors * (p_.outputs + 10.0);
    const double bytes = 3.0 * sizeof(Vec) * g.slot_vectors * p_.inputs * groups;
    double best = kInfinity;
    for (int64_t by_rows = 1; by_rows <= threads; ++by_rows) {
      if (by_rows > 1 && (by_rows * kStrip > p_.rows || (by_rows - 1) * bytes > kCopyBytes)) break;
      for (int64_t by_trees = 1; by_trees <= std::min(groups, threads / by_rows); ++by_trees) {
        const double cost = ceil_div(groups, by_trees) * (fixed + per_row * p_.rows / by_rows) +
                            (by_rows - 1) * groups * fixed / 4 / threads +
                            (by_rows * by_trees > 1 ? kThreadCost : 0);
        if (cost < best) best = cost, tree_parts = by_trees, row_parts = by_rows;
      }
    }
  }

  const Problem<Real>& p_;
  int64_t group_trees_;
};

// An array that several tasks sum into: the first has the array itself, and the others copies.
class Partials {
 public:
  Partials(Real* result, int64_t size, int64_t parts)
      : result_(result),
        size_(result ? size : 0),
        parts_(parts),
        copies_(new Real[size_ * (parts - 1)]) {}

  Real* operator[](int64_t part) const {
    return part == 0 || !result_ ? result_ : copies_.get() + (part - 1) * size_;
  }

  void sum(const Threads& threads) const {
    if (parts_ == 1) return;
    const int64_t tasks = std::min(threads.count, ceil_div(size_, 1 << 15));
    threads.run(tasks, [&](int64_t task) {
      const Range range = part_of(size_, task, tasks);
      for (int64_t part = 1; part < parts_; ++part) {
        const Real* copy = (*this)[part];
        for (int64_t i = range.begin; i < range.end; ++i) result_[i] += copy[i];
      }
    });
  }

 private:
  Real* result_;
  int64_t size_, parts_;
  std::unique_ptr<Real[]> copies_;
};

// The branch probabilities of a group over a tile, with rows in the lanes. Backward overwrites
// them with their gradients.
class Branches {
 public:
  explicit Branches(const Plan& plan)
      : plane_(plan.tile_rows / kStrip, plan.group(0).node_vectors * kLanes * kPerNode) {}

  static constexpr int kPerNode = 4;  // left, left, right, right: two vectors of rows each

  Vec* at(int64_t strip, int64_t node, int half = 0) const {
    return plane_[strip] + node * kPerNode + 2 * half;
  }

 private:
  Plane plane_;
};

// For each tree of a group, the rows that need the wide range.
using Redo = std::vector<std::vector<int64_t>>;

inline void note_redo(std::vector<int64_t>& rows, int64_t first_row, Mask lanes) {
  for (int i = 0; i < kLanes; ++i)
    if (lanes[i]) rows.push_back(first_row + i);
}

}  // namespace
}  // namespace treeattn::cpu
