// A forest and its projections, read in place. A `Row` gives the bits of a float for each column.
#ifndef TREEATTN_TREES_H_
#define TREEATTN_TREES_H_

#include "treeattn/linear.h"

namespace treeattn {

inline constexpr uint32_t kMaxLoneValues = 1 << 24;  // that such leaves stand for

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

// Whether a condition holds for a feature's `value`: the `halves` of a column in the condition's
// scale, or twice a projection. Only a sound condition's answer has a meaning.
TREEATTN_PORTABLE constexpr bool compares(Kind kind, int32_t value, uint32_t mantissa) {
  const int32_t bound = static_cast<int32_t>(2 * mantissa);
  return kind == kEquals ? value == bound : kind != kMissing && value > bound;
}

TREEATTN_PORTABLE constexpr int32_t ramp_height(int32_t projection) {
  return projection < 0 ? 0 : projection > kRampTop ? kRampTop : projection;
}

// The heights of a forest's first `count` projections, each times `scale` and a row of weights.
struct PackedRamps {
  uint32_t count = 0, scale = 0;
  Packed weights;

  constexpr void parse(BitReader& in, uint32_t n_projections, uint32_t n_outputs) {
    if ((count = in.number(n_projections)) == 0) return;
    scale = 1 + in.number(254);
    weights = in.dense_array(in.product(count, n_outputs, kMaxCount));
  }

  // No score gains more in size.
  uint64_t bound(const uint8_t* data, uint32_t n_outputs) const {
    return uint64_t{weights.largest_size(data, count * n_outputs)} * count * kRampTop * scale;
  }
};

struct PackedForest {
  uint32_t n_columns = 0, n_outputs = 0, n_trees = 0, n_nodes = 0, n_slots = 0;
  uint32_t tap_step = 0;  // if all taps of a window share the tables, the columns of one tap
  bool lone = false;      // whether each tree adds to just one `output`
  Packed bias, scale, output;
  PackedLinear projection;
  ConditionTable tables[kKinds];
  Links inner;    // over the nodes and leaves of all trees, level by level
  Links chained;  // over the first slots of all nodes, then the second slots, and so on
  Packed slots, leaves;
  PackedRamps ramps;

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
    if (lone) output = in.array(n_trees);
    projection.parse(in);
    for (ConditionTable& table : tables) table.parse(in);
    inner.parse(in, n_trees + 2 * n_nodes, n_nodes);
    chained.parse(in, n_slots, n_slots - n_nodes);
    slots = in.dense_array(n_slots);
    // A small file must not stand for a large matrix of zeros.
    in.product(n_trees + n_nodes, n_outputs, lone ? kMaxLoneValues : kMaxCount);
    leaves = in.dense_array(in.malformed ? 0 : (n_trees + n_nodes) * leaf_width());
  }

  TREEATTN_PORTABLE constexpr uint32_t leaf_width() const { return lone ? 1 : n_outputs; }

  TREEATTN_PORTABLE constexpr uint32_t first_output(const uint8_t* data, uint32_t tree) const {
    return lone ? output.at(data, tree) : 0;
  }

  // Writes the row's n_outputs scores, using `projected` for its projections.
  template <class Row>
  TREEATTN_PORTABLE void score(const uint8_t* data, const Row& row, int32_t* scores,
                               int32_t* projected) const {
    projection.apply(data, [&](uint32_t) { return row; }, projected);
    for (uint32_t v = 0; v < n_outputs; ++v) scores[v] = bias.signed_at(data, v);
    for (uint32_t r = 0; r < ramps.count; ++r) {
      const int32_t height = ramp_height(projected[r]) * static_cast<int32_t>(ramps.scale);
      if (height != 0) ramps.weights.add_row(data, r, n_outputs, height, scores);
    }
    uint32_t truths[kMaxKnown / 32];
    const uint32_t known = decide(data, row, projected, truths);
    const auto holds = [&](uint32_t index) {
      return index < known ? (truths[index / 32] >> index % 32 & 1) != 0
                           : meets(condition(data, index), row, projected);
    };
    for (uint32_t tree = 0; tree < n_trees; ++tree) {
      leaves.add_row(data, walk(data, tree, holds), leaf_width(), scale.signed_at(data, tree),
                     scores + first_output(data, tree));
    }
  }

  TREEATTN_PORTABLE constexpr Slot slot(const uint8_t* data, uint32_t index) const {
    const uint32_t bits = slots.at(data, index);
    return {bits >> 2, (bits & 2) != 0, (bits & 1) != 0};
  }

  TREEATTN_PORTABLE constexpr uint32_t n_conditions() const {
    return tables[kAbove].count + tables[kEquals].count + tables[kMissing].count +
           tables[kProjected].count;
  }

  TREEATTN_PORTABLE constexpr Condition condition(const uint8_t* data, uint32_t index) const {
    if (tap_step == 0 || n_conditions() == 0) return listed(data, index);
    Condition result = listed(data, index % n_conditions());
    result.feature += index / n_conditions() * tap_step;
    return result;
  }

  TREEATTN_PORTABLE constexpr Condition listed(const uint8_t* data, uint32_t index) const {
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
           conditions_are_sound(data) && scale.within(data, n_trees, 1, 255) &&
           output.within(data, lone ? n_trees : 0, 0, static_cast<int32_t>(n_outputs) - 1) &&
           ramps.weights.within(data, ramps.count * n_outputs, -128, 127);
  }

  // No score is larger in size.
  uint64_t bound(const uint8_t* data) const {
    const uint64_t leaf = leaves.largest_size(data, (n_trees + n_nodes) * leaf_width());
    uint64_t sum = bias.largest_size(data, n_outputs) + ramps.bound(data, n_outputs);
    for (uint32_t tree = 0; tree < n_trees && sum <= INT32_MAX; ++tree)
      sum += leaf * scale.at(data, tree);
    return sum;
  }

 private:
  static constexpr uint32_t kMaxKnown = 1024;    // conditions whose truth is kept on the stack
  static constexpr uint32_t kKnownPerTree = 16;  // deciding so many costs what a walk would save

  // Decides all conditions, reading each group's feature once, and returns how many those are; or
  // none, where that does not pay. `open` has not checked the conditions that no slot reads.
  template <class Row>
  TREEATTN_PORTABLE uint32_t decide(const uint8_t* data, const Row& row, const int32_t* projected,
                                    uint32_t* truths) const {
    const uint32_t total = n_conditions();
    uint32_t index = 0, word = 0;
    if (total > kMaxKnown || total / kKnownPerTree > n_trees) return 0;
    for (uint32_t k = 0; k < kKinds; ++k) {
      const ConditionTable& table = tables[k];
      const Kind kind = static_cast<Kind>(k);
      for (uint32_t first = 0; first < table.count; first += table.size) {
        const Condition c = table.at(data, kind, first);
        const uint32_t group = first / table.size, start = table.start.at(data, group);
        const uint32_t route = table.route.at(data, group);
        const Value x = is_readable(c) ? value(c, row, projected) : Value{0, false};
        Packed::Cursor steps(table.steps, data, table.shared ? 0 : first);
        for (uint32_t member = 0; member < table.size; ++member, ++index) {
          const bool truth = x.missing ? member < route : compares(kind, x.twice, start + *steps);
          ++steps;
          word = (index % 32 ? word : 0) | uint32_t{truth} << index % 32;
          truths[index / 32] = word;
        }
      }
    }
    return total;
  }

  struct Value {
    int32_t twice;
    bool missing;
  };

  template <class Row>
  TREEATTN_PORTABLE static Value value(Condition c, const Row& row, const int32_t* projected) {
    if (c.kind == kProjected) return {2 * within(projected[c.feature], 2 * kMaxMantissa), false};
    const uint32_t bits = row[c.feature];
    return {halves(bits, c.exponent), is_nan(bits)};
  }

  template <class Row>
  TREEATTN_PORTABLE static bool meets(Condition c, const Row& row, const int32_t* projected) {
    const Value x = value(c, row, projected);
    return x.missing ? c.if_missing : compares(c.kind, x.twice, static_cast<uint32_t>(c.mantissa));
  }

  // The leaf that a row reaches in a tree, counted over all trees.
  template <class Holds>
  TREEATTN_PORTABLE uint32_t walk(const uint8_t* data, uint32_t tree, const Holds& holds) const {
    for (uint32_t place = tree;;) {
      const uint32_t node = inner.rank(data, place);
      if (!inner.test(data, place)) return place - node;
      place = n_trees + 2 * node + goes_right(data, node, holds);
    }
  }

  template <class Holds>
  TREEATTN_PORTABLE bool goes_right(const uint8_t* data, uint32_t node, const Holds& holds) const {
    for (uint32_t index = node;; index = n_nodes + chained.rank(data, index)) {
      const Slot step = slot(data, index);
      const bool z = holds(step.condition) != step.negate;
      if (z != step.boundary) return z;
      if (!chained.test(data, index)) return true;
    }
  }

  TREEATTN_PORTABLE bool is_readable(Condition c) const {
    return c.feature < (c.kind == kProjected ? projection.n_outputs : n_columns) &&
           c.exponent >= -149 && c.exponent <= 128;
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
      if (!is_readable(c)) return false;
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
