// A forest and its projections, read in place. A `Row` gives the bits of a float for each column.
#ifndef TREEATTN_TREES_H_
#define TREEATTN_TREES_H_

#include "treeattn/linear.h"

namespace treeattn {

// What a condition asks: column > value, column == value, column is NaN, projection > value.
enum Kind : uint32_t { kAbove, kEquals, kMissing, kProjected, kKinds };

struct Condition {
  Kind kind;
  uint32_t feature;  // a column, or a projection
  int32_t mantissa;  // the value is mantissa * 2^exponent
  int32_t exponent;
  bool if_missing;
};

// One step of the chain z_0 op (z_1 op (... op TRUE)), where z is the condition XOR negate.
struct Slot {
  uint32_t condition;
  bool negate;
  bool boundary;  // AND if set, else OR
};

// The conditions of one kind, in groups of `size` that share a feature and a scale.
struct ConditionTable {
  uint32_t count = 0, size = 0;
  bool shared = false;  // whether all groups have the same steps
  Packed feature, route, exponent, start, steps;

  constexpr void parse(BitReader& in) {
    const uint32_t groups = in.number();
    if (groups == 0) return;
    size = in.number();
    shared = in.bits(1);
    count = in.product(groups, size, kMaxCount);
    feature = in.array(groups);
    route = in.array(groups);
    exponent = in.array(groups);
    start = in.array(groups);
    steps = in.array(shared ? size : count);
  }

  TREEATTN_PORTABLE constexpr Condition at(const uint8_t* data, Kind kind, uint32_t index) const {
    const uint32_t group = index / size, member = index % size;
    const uint32_t mantissa = start.at(data, group) + steps.at(data, shared ? member : index);
    return {kind, feature.at(data, group), static_cast<int32_t>(mantissa),
            exponent.signed_at(data, group), member < route.at(data, group)};
  }
};

struct PackedForest {
  uint32_t n_columns = 0, n_outputs = 0, n_trees = 0, n_nodes = 0, n_slots = 0;
  Packed bias, scale;
  PackedLinear projection;
  ConditionTable tables[kKinds];
  Links inner;    // over the nodes and leaves of all trees, level by level
  Links chained;  // over the first slots of all nodes, then the second slots, and so on
  Packed slots, leaves;

  // `n_columns` and `n_outputs` come first, from the caller. Its own fields may follow the bias.
  constexpr void parse_counts(BitReader& in) {
    n_trees = in.number(kMaxCount);
    n_nodes = in.number(kMaxCount);
    n_slots = n_nodes + in.number(kMaxCount - n_nodes);
    projection.n_outputs = in.number(kMaxWidth);
    projection.n_inputs = in.number(kMaxWidth);
    bias = in.array(n_outputs);
  }

  constexpr void parse_arrays(BitReader& in) {
    scale = in.array(n_trees);
    projection.parse(in);
    for (ConditionTable& table : tables) table.parse(in);
    inner.parse(in, n_trees + 2 * n_nodes, n_nodes);
    chained.parse(in, n_slots, n_slots - n_nodes);
    slots = in.dense_array(n_slots);
    leaves = in.dense_array(in.product(n_trees + n_nodes, n_outputs, kMaxCount));
  }

  // Writes the row's n_outputs scores, using `projected` for its projections.
  template <class Row>
  TREEATTN_PORTABLE void score(const uint8_t* data, const Row& row, int32_t* scores,
                               int32_t* projected) const {
    projection.apply(data, [&](uint32_t) { return row; }, projected);
    for (uint32_t v = 0; v < n_outputs; ++v) scores[v] = bias.signed_at(data, v);
    for (uint32_t tree = 0; tree < n_trees; ++tree) {
      leaves.add_row(data, walk(data, tree, row, projected), n_outputs, scale.signed_at(data, tree),
                     scores);
    }
  }

  TREEATTN_PORTABLE constexpr Slot slot(const uint8_t* data, uint32_t index) const {
    const uint32_t bits = slots.at(data, index);
    return {bits >> 2, (bits & 2) != 0, (bits & 1) != 0};
  }

  TREEATTN_PORTABLE constexpr Condition condition(const uint8_t* data, uint32_t index) const {
    if (index < tables[kAbove].count) return tables[kAbove].at(data, kAbove, index);
    index -= tables[kAbove].count;
    if (index < tables[kEquals].count) return tables[kEquals].at(data, kEquals, index);
    index -= tables[kEquals].count;
    if (index < tables[kMissing].count) return tables[kMissing].at(data, kMissing, index);
    index -= tables[kMissing].count;
    if (index < tables[kProjected].count) return tables[kProjected].at(data, kProjected, index);
    return {kMissing, n_columns, 0, 0, false};  // no such column, so `open` refuses it
  }

  bool is_sound(const uint8_t* data) const {
    return inner.is_forest(data, n_trees, 2) && chained.is_forest(data, n_nodes, 1) &&
           chains_are_short(data) && projection.is_sound(data, n_columns) &&
           conditions_are_sound(data) && scale.within(data, n_trees, 1, 255);
  }

  // No score is larger in size.
  uint64_t bound(const uint8_t* data) const {
    const uint64_t leaf = leaves.largest_size(data, (n_trees + n_nodes) * n_outputs);
    uint64_t sum = bias.largest_size(data, n_outputs);
    for (uint32_t tree = 0; tree < n_trees && sum <= INT32_MAX; ++tree)
      sum += leaf * scale.at(data, tree);
    return sum;
  }

 private:
  // The leaf that the row reaches in a tree, counted over all trees.
  template <class Row>
  TREEATTN_PORTABLE uint32_t walk(const uint8_t* data, uint32_t tree, const Row& row,
                                  const int32_t* projected) const {
    for (uint32_t place = tree;;) {
      const uint32_t node = inner.rank(data, place);
      if (!inner.test(data, place)) return place - node;
      place = n_trees + 2 * node + goes_right(data, node, row, projected);
    }
  }

  template <class Row>
  TREEATTN_PORTABLE static bool holds(Condition c, const Row& row, const int32_t* projected) {
    if (c.kind == kProjected) return projected[c.feature] > c.mantissa;
    const uint32_t bits = row[c.feature];
    if (is_nan(bits)) return c.if_missing;
    const int32_t excess = halves(bits, c.exponent) - 2 * c.mantissa;
    return c.kind == kAbove ? excess > 0 : c.kind == kEquals && excess == 0;
  }

  template <class Row>
  TREEATTN_PORTABLE bool goes_right(const uint8_t* data, uint32_t node, const Row& row,
                                    const int32_t* projected) const {
    for (uint32_t index = node;; index = n_nodes + chained.rank(data, index)) {
      const Slot step = slot(data, index);
      const bool z = holds(condition(data, step.condition), row, projected) != step.negate;
      if (z != step.boundary) return z;
      if (!chained.test(data, index)) return true;
    }
  }

  bool chains_are_short(const uint8_t* data) const {
    uint32_t end = n_nodes;
    for (uint32_t k = 1; k < kMaxChain && end < n_slots; ++k) {
      end = n_nodes + chained.rank(data, end);
    }
    return end == n_slots;
  }

  // Each value must be a float32, or 2^128 for an infinity.
  bool conditions_are_sound(const uint8_t* data) const {
    for (uint32_t index = 0; index < n_slots; ++index) {
      const Condition c = condition(data, slot(data, index).condition);
      if (c.feature >= (c.kind == kProjected ? projection.n_outputs : n_columns)) return false;
      if (c.exponent < -149 || c.exponent > 128) return false;
      const int32_t largest = c.exponent > 104 ? 1 << (128 - c.exponent) : kMaxMantissa;
      if (c.mantissa < -largest || c.mantissa > largest) return false;
      if (c.kind == kProjected && c.exponent != 0) return false;
      if (c.kind != kAbove && c.if_missing != (c.kind == kMissing)) return false;
    }
    return true;
  }
};

}  // namespace treeattn

#endif  // TREEATTN_TREES_H_
