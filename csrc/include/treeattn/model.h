// A treeattn model, read in place from its bytes, and its prediction for one row.
//
// C++17 with no dependency, heap, exceptions or RTTI. Scores need no floating-point arithmetic.
//
//   treeattn::Model model;
//   if (model.open(bytes, size) != treeattn::Status::ok) { /* refuse it */ }
//   model.score(row, scores, projected);  // n_columns, n_outputs and n_projections long
//   uint32_t label = model.best_class(scores);
//
// In a row, a category is its index, and a missing value or unknown category is NaN. The bytes
// need no alignment and must outlive the Model. After `open` accepts a buffer, however it was
// made, no call reads outside it or overflows. docs/format.md describes the bytes.
#ifndef TREEATTN_MODEL_H_
#define TREEATTN_MODEL_H_

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "treeattn/packed.h"

namespace treeattn {

inline constexpr uint32_t kMagic = 'T' | 'A' << 8 | 'B' << 16;
inline constexpr uint32_t kVersion = 1;
inline constexpr uint32_t kMaxCount = 1 << 28;  // of trees, slots, conditions or leaf values
inline constexpr uint32_t kMaxColumns = 1 << 20;
inline constexpr uint32_t kMaxWidth = 1 << 16;  // of outputs, projections or projected columns
inline constexpr uint32_t kMaxChain = 64;
inline constexpr int32_t kMaxMantissa = 1 << 24;

enum class Status { ok, not_a_model, other_version, truncated, bad_checksum, malformed, overflow };

constexpr const char* describe(Status status) {
  switch (status) {
    case Status::ok:
      return "ok";
    case Status::not_a_model:
      return "not a treeattn model";
    case Status::other_version:
      return "the model's format version is not 1; a newer treeattn may read it";
    case Status::truncated:
      return "the model ends before its contents do: it was truncated or altered";
    case Status::bad_checksum:
      return "the model's checksum is wrong: it was altered";
    case Status::overflow:
      return "the model's scores could overflow 32 bits";
    default:
      return "the model is malformed: a count, index or value is out of range";
  }
}

enum class Task : uint32_t { classes, bits, values };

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

TREEATTN_PORTABLE uint32_t float_bits(float value) {
  uint32_t bits = 0;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

TREEATTN_PORTABLE constexpr bool is_nan(uint32_t bits) { return bits << 1 > 0xff000000u; }

// 2 * floor(x / 2^exponent), plus 1 if that dropped a fraction, for the float x with these bits.
// Exact up to 2^27 in size and saturated beyond; an infinity counts as 2^128. exponent >= -149.
TREEATTN_PORTABLE constexpr int32_t halves(uint32_t bits, int32_t exponent) {
  const int32_t biased = static_cast<int32_t>(bits >> 23 & 0xff);
  const int32_t mantissa = static_cast<int32_t>((bits & 0x7fffff) | (biased ? 0x800000 : 0));
  const int32_t drop = exponent + 150 - (biased ? biased : 1);
  int32_t size = 0;
  if (drop <= 0) {
    size = mantissa << (drop < -3 ? 4 : 1 - drop);
  } else {
    const int32_t shift = drop > 24 ? 24 : drop, whole = mantissa >> shift;
    size = 2 * whole + (whole << shift != mantissa);
  }
  return bits >> 31 ? -size : size;
}

// A column's value as a projection reads it.
TREEATTN_PORTABLE constexpr int32_t quantize(uint32_t bits, int32_t exponent, int32_t offset,
                                             int32_t fill) {
  if (bits << 1 >= 0xff000000u) return is_nan(bits) ? fill : bits >> 31 ? -127 : 127;
  const int32_t level = (halves(bits, -exponent) >> 1) - offset;
  return level < -127 ? -127 : level > 127 ? 127 : level;
}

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

struct Model {
  const uint8_t* data = nullptr;
  uint32_t nbytes = 0;  // of the model, which may be shorter than its buffer
  Task task = Task::classes;
  uint32_t n_columns = 0, n_outputs = 0, n_trees = 0, n_nodes = 0, n_slots = 0;
  uint32_t n_projections = 0, n_inputs = 0;
  Packed bias, unit, origin_low, origin_high, scale;
  Packed input_column, input_exponent, input_offset, input_fill;
  Packed weights, projection_bias, projection_shift;
  ConditionTable tables[kKinds];
  Links inner;    // over the nodes and leaves of all trees, level by level
  Links chained;  // over the first slots of all nodes, then the second slots, and so on
  Packed slots, leaves;

  // Reads and checks an untrusted buffer. On failure the Model is left empty.
  Status open(const void* bytes, size_t size) {
    Status status = parse(static_cast<const uint8_t*>(bytes), size);
    if (status == Status::ok) status = check();
    if (status != Status::ok) *this = Model();
    return status;
  }

  // Finds the arrays of bytes that are known to be sound. It can run at compile time.
  static constexpr Model trusted(const uint8_t* bytes, size_t size) {
    Model model;
    model.parse(bytes, size);
    return model;
  }

  // Writes the row's n_outputs scores, using `projected` for its n_projections features.
  TREEATTN_PORTABLE void score(const float* row, int32_t* scores, int32_t* projected) const {
    project(row, projected);
    for (uint32_t v = 0; v < n_outputs; ++v) scores[v] = bias.signed_at(data, v);
    for (uint32_t tree = 0; tree < n_trees; ++tree) {
      leaves.add_row(data, walk(tree, row, projected), n_outputs, scale.signed_at(data, tree),
                     scores);
    }
  }

  // The first highest score, or for a single score 1 if it is above 0.
  TREEATTN_PORTABLE uint32_t best_class(const int32_t* scores) const {
    uint32_t best = 0;
    for (uint32_t v = 1; v < n_outputs; ++v) best = scores[v] > scores[best] ? v : best;
    return n_outputs == 1 ? scores[0] > 0 : best;
  }

  // The value of a regression's output, or the logit of a class or bit.
  double value(const int32_t* scores, uint32_t output) const {
    return origin_of(output) + static_cast<double>(unit_of(output)) * scores[output];
  }

  float unit_of(uint32_t output) const {
    const uint32_t bits = unit.at(data, output);
    float result = 0;
    memcpy(&result, &bits, sizeof result);
    return result;
  }

  double origin_of(uint32_t output) const {
    const uint64_t high = origin_high.at(data, output);
    const uint64_t bits = high << 32 | origin_low.at(data, output);
    double result = 0;
    memcpy(&result, &bits, sizeof result);
    return result;
  }

  TREEATTN_PORTABLE void project(const float* row, int32_t* projected) const {
    for (uint32_t p = 0; p < n_projections; ++p) projected[p] = projection_bias.signed_at(data, p);
    for (uint32_t i = 0; i < n_inputs; ++i) {
      const int32_t level =
          quantize(float_bits(row[input_column.at(data, i)]), input_exponent.signed_at(data, i),
                   input_offset.signed_at(data, i), input_fill.signed_at(data, i));
      if (level != 0) weights.add_row(data, i, n_projections, level, projected);
    }
    for (uint32_t p = 0; p < n_projections; ++p) projected[p] >>= projection_shift.at(data, p);
  }

  // The leaf that the row reaches in a tree, counted over all trees. Call `project` first.
  TREEATTN_PORTABLE uint32_t walk(uint32_t tree, const float* row, const int32_t* projected) const {
    for (uint32_t place = tree;;) {
      const uint32_t node = inner.rank(data, place);
      if (!inner.test(data, place)) return place - node;
      place = n_trees + 2 * node + goes_right(node, row, projected);
    }
  }

  TREEATTN_PORTABLE constexpr Slot slot(uint32_t index) const {
    const uint32_t bits = slots.at(data, index);
    return {bits >> 2, (bits & 2) != 0, (bits & 1) != 0};
  }

  TREEATTN_PORTABLE constexpr Condition condition(uint32_t index) const {
    if (index < tables[kAbove].count) return tables[kAbove].at(data, kAbove, index);
    index -= tables[kAbove].count;
    if (index < tables[kEquals].count) return tables[kEquals].at(data, kEquals, index);
    index -= tables[kEquals].count;
    if (index < tables[kMissing].count) return tables[kMissing].at(data, kMissing, index);
    index -= tables[kMissing].count;
    if (index < tables[kProjected].count) return tables[kProjected].at(data, kProjected, index);
    return {kMissing, n_columns, 0, 0, false};  // no such column, so `open` refuses it
  }

 private:
  TREEATTN_PORTABLE static bool holds(Condition c, const float* row, const int32_t* projected) {
    if (c.kind == kProjected) return projected[c.feature] > c.mantissa;
    const uint32_t bits = float_bits(row[c.feature]);
    if (is_nan(bits)) return c.if_missing;
    const int32_t excess = halves(bits, c.exponent) - 2 * c.mantissa;
    return c.kind == kAbove ? excess > 0 : c.kind == kEquals && excess == 0;
  }

  TREEATTN_PORTABLE bool goes_right(uint32_t node, const float* row,
                                    const int32_t* projected) const {
    for (uint32_t index = node;; index = n_nodes + chained.rank(data, index)) {
      const Slot step = slot(index);
      const bool z = holds(condition(step.condition), row, projected) != step.negate;
      if (z != step.boundary) return z;
      if (!chained.test(data, index)) return true;
    }
  }

  constexpr Status parse(const uint8_t* bytes, size_t size) {
    if (size < 4 || (load32(bytes) & 0xffffff) != kMagic) return Status::not_a_model;
    if (bytes[3] != kVersion) return Status::other_version;
    if (size < 8) return Status::truncated;
    BitReader in(bytes, size);
    data = bytes;
    task = static_cast<Task>(in.number(2));
    n_columns = in.number(kMaxColumns);
    n_outputs = in.number(kMaxWidth);
    n_trees = in.number(kMaxCount);
    n_nodes = in.number(kMaxCount);
    n_slots = n_nodes + in.number(kMaxCount - n_nodes);
    n_projections = in.number(kMaxWidth);
    n_inputs = in.number(kMaxWidth);
    bias = in.array(n_outputs);
    unit = in.array(n_outputs);
    origin_low = in.array(n_outputs);
    origin_high = in.array(n_outputs);
    scale = in.array(n_trees);
    input_column = in.array(n_inputs);
    input_exponent = in.array(n_inputs);
    input_offset = in.array(n_inputs);
    input_fill = in.array(n_inputs);
    projection_bias = in.array(n_projections);
    projection_shift = in.array(n_projections);
    weights = in.dense_array(in.product(n_inputs, n_projections, kMaxCount));
    for (ConditionTable& table : tables) table.parse(in);
    inner.parse(in, n_trees + 2 * n_nodes, n_nodes);
    chained.parse(in, n_slots, n_slots - n_nodes);
    slots = in.dense_array(n_slots);
    leaves = in.dense_array(in.product(n_trees + n_nodes, n_outputs, kMaxCount));
    nbytes = (in.position + 7) / 8 + 4;
    return in.truncated ? Status::truncated : in.malformed ? Status::malformed : Status::ok;
  }

  Status check() const {
    if (crc32(data, nbytes - 4) != load32(data + nbytes - 4)) return Status::bad_checksum;
    const bool sound = n_outputs > 0 && inner.is_forest(data, n_trees, 2) &&
                       chained.is_forest(data, n_nodes, 1) && chains_are_short() &&
                       outputs_are_sound() && projection_is_sound() && conditions_are_sound() &&
                       scale.within(data, n_trees, 1, 255);
    return !sound ? Status::malformed : scores_fit() ? Status::ok : Status::overflow;
  }

  bool chains_are_short() const {
    uint32_t end = n_nodes;
    for (uint32_t k = 1; k < kMaxChain && end < n_slots; ++k) {
      end = n_nodes + chained.rank(data, end);
    }
    return end == n_slots;
  }

  bool outputs_are_sound() const {
    for (uint32_t v = 0; v < n_outputs; ++v) {
      const uint32_t high = origin_high.at(data, v) << 1;
      const bool plain =
          (high | origin_low.at(data, v)) == 0 && unit.at(data, v) == unit.at(data, 0);
      if (task == Task::values ? high >= 0xffe00000u : !plain) return false;
    }
    return unit.within(data, n_outputs, 1, 0x7f7fffff);
  }

  bool projection_is_sound() const {
    return input_column.within(data, n_inputs, 0, static_cast<int32_t>(n_columns) - 1) &&
           input_exponent.within(data, n_inputs, -128, 127) &&
           input_offset.within(data, n_inputs, -kMaxMantissa, kMaxMantissa) &&
           input_fill.within(data, n_inputs, -128, 127) &&
           projection_bias.within(data, n_projections, -(1 << 30), (1 << 30) - 1) &&
           projection_shift.within(data, n_projections, 0, 31) &&
           weights.within(data, n_inputs * n_projections, -128, 127);
  }

  // Each value must be a float32, or 2^128 for an infinity.
  bool conditions_are_sound() const {
    for (uint32_t index = 0; index < n_slots; ++index) {
      const Condition c = condition(slot(index).condition);
      if (c.feature >= (c.kind == kProjected ? n_projections : n_columns)) return false;
      if (c.exponent < -149 || c.exponent > 128) return false;
      const int32_t largest = c.exponent > 104 ? 1 << (128 - c.exponent) : kMaxMantissa;
      if (c.mantissa < -largest || c.mantissa > largest) return false;
      if (c.kind == kProjected && c.exponent != 0) return false;
      if (c.kind != kAbove && c.if_missing != (c.kind == kMissing)) return false;
    }
    return true;
  }

  bool scores_fit() const {
    const uint64_t leaf = leaves.largest_size(data, (n_trees + n_nodes) * n_outputs);
    uint64_t bound = bias.largest_size(data, n_outputs);
    for (uint32_t tree = 0; tree < n_trees && bound <= INT32_MAX; ++tree) {
      bound += leaf * scale.at(data, tree);
    }
    return bound <= INT32_MAX;
  }
};

}  // namespace treeattn

#endif  // TREEATTN_MODEL_H_
