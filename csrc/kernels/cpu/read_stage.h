// What becomes of the branches: the split and read stages, with rows in the lanes. An array over
// nodes, leaves or outputs has a band for each, so that it covers a strip.
#pragma once

#include "kernels/cpu/gate_stage.h"

namespace treeattn::cpu {
namespace {

// For each tree of a group, the rows that need the wide range.
using Underflows = std::vector<std::vector<int64_t>>;

// Its calls follow the gate's. `take` asks the gate for both halves if one is not enough; it
// leaves out the rows for which both are not enough, and lists them in `fallback`. In a backward
// pass it fills the gate's `grad`.
class ReadStage {
 public:
  virtual ~ReadStage() = default;
  virtual void begin(const Group& group) = 0;
  // For the group, the share of one half's error that is sure to do no harm to any row.
  virtual Real slack() const { return 0; }
  virtual void take(const Tile& tile, GateStage& gate, Underflows& fallback) = 0;
  virtual void end() {}
  virtual void finish() {}
};

// Some of a strip's rows.
struct Lanes {
  Mask at[kBand];

  bool any() const { return cpu::any((at[0] | at[1]) | (at[2] | at[3])); }
  TREEATTN_INLINE Band cleared(const Band& values) const {
    return band_of([&](int q) { return at[q] ? Vec{} : values.at[q]; });
  }
};

struct Strip {
  int64_t index;            // within its tile
  int64_t first_row, rows;  // the rows may go on past the strip

  Strip(const Tile& tile, int64_t index)
      : index(index),
        first_row(tile.first_row + index * kStrip),
        rows(tile.rows - index * kStrip) {}

  int64_t first(int q) const { return first_row + q * kLanes; }
  int64_t count(int q) const { return rows - q * kLanes; }

  // One for each row, and zero past the last.
  TREEATTN_INLINE Band ones() const {
    if (rows >= kStrip) return all(1);
    return band_of([&](int q) { return first_lanes(count(q)) ? splat(1) : Vec{}; });
  }

  TREEATTN_INLINE Lanes below(const Band& values, Real limit) const {
    const Band one = ones();
    const auto of = [&](int q) { return (values.at[q] < limit) & (one.at[q] != 0); };
    return {{of(0), of(1), of(2), of(3)}};
  }

  void note(const Lanes& lanes, std::vector<int64_t>& fallback) const {
    for (int r = 0; r < kStrip; ++r)
      if (lanes.at[r / kLanes][r % kLanes]) fallback.push_back(first_row + r);
  }

  // Between an array over outputs and a tree's part of the output, or of its gradient.
  void load(const Problem<Real>& p, const Real* out, int64_t tree, Band* to) const {
    for (int q = 0; q < kBand; ++q)
      rows_to_lanes(strided(out + p.out_index(first(q), tree), p.out_index(1, 0)), count(q),
                    p.outputs, to->at + q, kBand);
  }

  template <bool Add>
  void store(const Problem<Real>& p, const Band* from, int64_t tree, Real* out) const {
    for (int q = 0; q < kBand && count(q) > 0; ++q)
      lanes_to_rows<Add>(spaced(from->at + q, kBand), p.outputs,
                         strided(out + p.out_index(first(q), tree), p.out_index(1, 0)), count(q));
  }
};

// One tree's branches, or their gradients, over one strip.
class Forks {
 public:
  Forks(const Branches& branches, int64_t first_node, const Strip& strip)
      : first_(branches.left(first_node) + strip.index * kBand), stride_(branches.side_stride()) {}

  Band& left(int64_t node) const { return *bands(first_ + 2 * node * stride_); }
  Band& right(int64_t node) const { return *bands(first_ + (2 * node + 1) * stride_); }

  template <bool Both>
  TREEATTN_INLINE Belief<Band> at(int64_t node) const {
    const Band yes = right(node);
    return {Both ? left(node) : all(1) - yes, yes};
  }

 private:
  Vec* first_;
  int64_t stride_;
};

// Lines of bands.
class Bands {
 public:
  explicit Bands(int64_t length, int64_t lines = 1) : plane_(lines, length * kBand) {}

  Band* line(int64_t index = 0) const { return bands(plane_[index]); }
  void fill(Real value) const { plane_.fill(value); }

 private:
  Plane plane_;
};

}  // namespace
}  // namespace treeattn::cpu
