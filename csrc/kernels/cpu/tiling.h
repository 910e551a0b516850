// How a problem is cut up. A group is a few whole trees, whose nodes fill some vectors. A tile is
// some strips, and a strip is a band of rows. A task takes a part of the trees, group by group,
// through a part of the tiles. With shortlists, a task's trees are one group.
#pragma once

#include <vector>

#include "kernels/cpu/kernels.h"
#include "kernels/cpu/plane.h"

namespace treeattn::cpu {
namespace {

constexpr int kStrip = kBand * kLanes;

struct Group {
  int64_t index, first_tree, trees, nodes;
  int64_t node_vectors;
  int64_t slot_vectors;  // vector n * K + k holds slot k of node vector n; padded to an even count
};

struct Tile {
  int64_t index, first_row, rows, strips;

  int64_t padded_rows() const { return round_up(rows, kLanes); }
};

struct Range {
  int64_t begin, end;
};

inline Range part_of(int64_t count, int64_t part, int64_t parts) {
  return {count * part / parts, count * (part + 1) / parts};
}

class Tiling {
 public:
  Tiling(const Problem<Real>& p, int64_t threads) : p_(p) {
    share_threads(threads);
    const int64_t trees = ceil_div(p.trees, tree_parts);
    largest = group_of(0, 0, p.shortlist ? trees : fullest_group(trees));
    held_nodes = p.shortlist ? p.n_nodes() : largest.node_vectors * kLanes;
    tree_stride = p.shortlist ? 0 : p.n_nodes();
    groups_per_part = ceil_div(trees, largest.trees);
    // A tile's slots stay in the second-level cache, unless the selections are larger anyway.
    const int64_t slots = std::max(largest.slot_vectors, 2 * largest.node_vectors) * kLanes;
    const int64_t wanted = p.shortlist
                               ? std::clamp<int64_t>(131072 / p.inputs, 128, 256)  // and its inputs
                               : std::clamp<int64_t>(std::max(131072 / slots, p.inputs), 64, 512);
    const int64_t count = round_up(ceil_div(std::max<int64_t>(p.rows, 1), wanted), row_parts);
    tile_rows = round_up(ceil_div(std::max<int64_t>(p.rows, 1), count), kStrip);
    tiles = ceil_div(p.rows, tile_rows);
  }

  // The last group of a part may have no trees.
  Group group(int64_t part, int64_t i) const {
    const Range range = part_of(p_.trees, part, tree_parts);
    const int64_t first = range.begin + i * largest.trees;
    return group_of(part * groups_per_part + i, first, std::min(largest.trees, range.end - first));
  }

  Tile tile(int64_t index) const {
    const int64_t first = index * tile_rows, rows = std::min(tile_rows, p_.rows - first);
    return {index, first, rows, ceil_div(rows, kStrip)};
  }

  Range rows_of(Range tiles) const {
    return {std::min(tiles.begin * tile_rows, p_.rows), std::min(tiles.end * tile_rows, p_.rows)};
  }

  // About how many cycles the select stage takes for a row and a vector of slots.
  double select_cost() const {
    if (p_.shortlist || p_.input == Input::beliefs) return p_.n_choices();
    return std::min<double>(p_.columns, p_.inputs / 4.0 + 1);
  }

  Group largest;
  int64_t groups_per_part, tiles, tile_rows;
  int64_t held_nodes, tree_stride;  // of a gate's branches: how many, and from tree to tree
  int64_t tree_parts = 1, row_parts = 1;

 private:
  Group group_of(int64_t index, int64_t first, int64_t trees) const {
    const int64_t nodes = trees * p_.n_nodes(), vectors = ceil_div(nodes, kLanes);
    return {index, first, trees, nodes, vectors, round_up(vectors * p_.slots, 2)};
  }

  // The vectors that some trees take, as a measure of their work.
  int64_t work(int64_t trees) const {
    const Group group = group_of(0, 0, trees);
    return group.slot_vectors + group.node_vectors;
  }

  // The size of group that leaves the fewest lanes empty, of those small enough for the cache.
  int64_t fullest_group(int64_t trees) const {
    const auto total = [&](int64_t size) {
      return trees / size * work(size) + work(trees % size) + ceil_div(trees, size);
    };
    int64_t best = 1;
    for (int64_t size = 2; size <= trees && work(size) <= 32; ++size)
      if (total(size) < total(best)) best = size;
    return best;
  }

  // Splitting by trees shares all the work, but may be uneven. Splitting by rows is even, but each
  // part repeats the work on the parameters and has a copy of their gradient. Costs are in cycles.
  void share_threads(int64_t threads) {
    constexpr double kThreadCost = 20000, kCopyBytes = 1 << 30;
    const double bytes =
        sizeof(Real) * p_.trees * p_.n_leaves() * (p_.slots * p_.n_choices() + p_.outputs);
    double best = kInfinity;
    for (int64_t by_rows = 1; by_rows <= threads; ++by_rows) {
      if (by_rows > 1 && (by_rows * kStrip > p_.rows || (by_rows - 1) * bytes > kCopyBytes)) break;
      for (int64_t by_trees = 1; by_trees <= std::min(p_.trees, threads / by_rows); ++by_trees) {
        const Group part = group_of(0, 0, ceil_div(p_.trees, by_trees));
        const double fixed = 15.0 * part.slot_vectors * p_.n_choices();
        const double per_row =
            part.slot_vectors * (select_cost() + 6) + part.node_vectors * (p_.outputs + 10.0);
        const double cost = fixed + per_row * p_.rows / by_rows +
                            (by_rows - 1) * by_trees * fixed / 4 / threads +
                            (by_rows * by_trees > 1 ? kThreadCost : 0);
        if (cost < best) best = cost, tree_parts = by_trees, row_parts = by_rows;
      }
    }
  }

  const Problem<Real>& p_;
};

}  // namespace
}  // namespace treeattn::cpu
