// A treeattn model, read in place from its bytes, and its prediction for one row.
//
// C++17 with no dependency, heap, exceptions or RTTI. Scores need no floating-point arithmetic.
//
//   treeattn::Model model;
//   if (model.open(bytes, size) != treeattn::Status::ok) { /* refuse it */ }
//   model.score(row, scores, scratch);  // n_columns, n_outputs and n_scratch long
//   uint32_t label = model.best_class(scores);
//
// In a row, a category is its index, and a missing value or unknown category is NaN. The bytes
// need no alignment and must outlive the Model. After `open` accepts a buffer, however it was
// made, no call reads outside it or overflows. docs/format.md describes the bytes.
#ifndef TREEATTN_MODEL_H_
#define TREEATTN_MODEL_H_

#include "treeattn/stage.h"

namespace treeattn {

inline constexpr uint32_t kMagic = 'T' | 'A' << 8 | 'B' << 16;
inline constexpr uint32_t kVersion = 2;

enum class Status { ok, not_a_model, other_version, truncated, bad_checksum, malformed, overflow };

constexpr const char* describe(Status status) {
  switch (status) {
    case Status::ok:
      return "ok";
    case Status::not_a_model:
      return "not a treeattn model";
    case Status::other_version:
      return "the model's format version is not 1 or 2; a newer treeattn may read it";
    case Status::truncated:
      return "the model ends before its contents do: it was truncated or altered";
    case Status::bad_checksum:
      return "the model's checksum is wrong: it was altered";
    case Status::overflow:
      return "the model's scores could overflow 32 bits, or a stage's values 24";
    default:
      return "the model is malformed: a count, index or value is out of range";
  }
}

enum class Task : uint32_t { classes, bits, values };
inline constexpr uint32_t kVotes = 3;  // is stored in place of the task

struct Model {
  const uint8_t* data = nullptr;
  uint32_t nbytes = 0;  // of the model, which may be shorter than its buffer
  Task task = Task::classes;
  bool votes = false;  // whether the classes' values are their probabilities, and not logits
  uint32_t n_columns = 0, n_outputs = 0, n_stages = 0;
  uint32_t n_scratch = 0;      // the 32-bit words that `score` needs
  uint32_t n_projections = 0;  // the same: for one forest, that is its projections
  Packed unit, origin_low, origin_high;
  Map input;
  PackedStage only;          // if the model is one forest on the whole row
  uint32_t first_stage = 0;  // or else where its stages start
  uint32_t n_sums = 0;       // these start the scratch; passed values take the rest's ends in turn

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

  // Writes the row's n_outputs scores.
  void score(const float* row, int32_t* scores, int32_t* scratch) const {
    if (is_forest()) {
      return only.forest.score(data, Floats32{reinterpret_cast<const char*>(row)}, scores, scratch);
    }
    for (uint32_t v = 0; v < n_outputs; ++v) scores[v] = 0;
    const void* passed = nullptr;
    for_each_stage([&](const PackedStage& stage) {
      const uint32_t start =
          passed == scratch + n_sums ? n_scratch - stage.target().size() : n_sums;
      int32_t* to = stage.adds ? scores : scratch + start;
      for (uint32_t position = 0; position < stage.window.positions(); ++position) {
        stage.run(data, stage.reads_input ? row : passed, position, scratch, to);
      }
      if (!stage.adds) passed = to;
    });
  }

  template <class Visit>
  constexpr void for_each_stage(Visit visit) const {
    if (is_forest()) return visit(only);
    BitReader in(data, nbytes);
    in.position = first_stage;
    read_stages(in, visit);
  }

  // The first highest score, or for a single score 1 if it is above 0.
  uint32_t best_class(const int32_t* scores) const {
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

 private:
  constexpr bool is_forest() const { return kMaxStages == 0 || first_stage == 0; }

  template <class Visit>
  constexpr void read_stages(BitReader& in, Visit visit) const {
    PackedStage stage;
    Map passed;
    for (uint32_t index = 0; index < n_stages; ++index) {
      stage.parse(in, input, passed);
      if (in.truncated || in.malformed) return;
      visit(stage);
      if (!stage.adds) passed = stage.target();
    }
  }

  constexpr Status parse(const uint8_t* bytes, size_t size) {
    if (size < 4 || (load32(bytes) & 0xffffff) != kMagic) return Status::not_a_model;
    if (bytes[3] < 1 || bytes[3] > kVersion) return Status::other_version;
    if (size < 8) return Status::truncated;
    BitReader in(bytes, size);
    data = bytes;
    const uint32_t kind = in.number(bytes[3] == 1 ? 2 : kVotes);
    votes = kind == kVotes, task = static_cast<Task>(kind % kVotes);
    n_columns = input.channels = in.number(kMaxColumns);
    n_outputs = in.number(kMaxWidth);
    // Version 1 lacks this field, `lone` and the ramps, and is always one forest.
    n_stages = bytes[3] == 1 ? 0 : in.number(kMaxStages);
    kMaxStages == 0 || n_stages == 0 ? parse_forest(in) : parse_stages(in);
    in.malformed |= votes && n_outputs < 2;
    n_projections = n_scratch;
    nbytes = (in.position + 7) / 8 + 4;
    return in.truncated ? Status::truncated : in.malformed ? Status::malformed : Status::ok;
  }

  constexpr void parse_units(BitReader& in) {
    unit = in.array(n_outputs);
    origin_low = in.array(n_outputs);
    origin_high = in.array(n_outputs);
  }

  constexpr void parse_forest(BitReader& in) {
    n_stages = 1, only.source = input;
    only.forest.n_columns = n_columns, only.forest.n_outputs = n_outputs;
    only.forest.parse_counts(in);
    parse_units(in);
    only.forest.lone = data[3] > 1 && in.bits(1);
    only.forest.parse_arrays(in);
    n_scratch = only.forest.projection.n_outputs;
    if (data[3] > 1) only.forest.ramps.parse(in, n_scratch, n_outputs);
  }

  constexpr void parse_stages(BitReader& in) {
    input.height = in.number(kMaxColumns), input.width = in.number(kMaxColumns);
    const uint32_t places = in.product(input.height, input.width, kMaxColumns);
    in.malformed |= places == 0 || n_columns % places != 0;
    input.channels = places == 0 ? 0 : n_columns / places;
    input.planar = in.bits(1);
    parse_units(in);
    first_stage = in.position;
    uint32_t passed = 0, both = 0;
    bool adds = false;
    read_stages(in, [&](const PackedStage& stage) {
      const uint32_t size = stage.target().size();
      n_sums = stage.n_sums() > n_sums ? stage.n_sums() : n_sums;
      if ((adds = stage.adds)) return void(in.malformed |= size != n_outputs);
      both = passed + size > both ? passed + size : both;
      passed = size;
    });
    in.malformed |= !adds;
    n_scratch = n_sums + both;
  }

  Status check() const {
    if (crc32(data, nbytes - 4) != load32(data + nbytes - 4)) return Status::bad_checksum;
    Status status = n_outputs > 0 && outputs_are_sound() ? Status::ok : Status::malformed;
    uint64_t passed = 0, scores = 0;
    for_each_stage([&](const PackedStage& stage) {
      if (status == Status::ok && !stage.is_sound(data)) status = Status::malformed;
      if (status != Status::ok) return;
      const uint64_t bound = stage.bound(data, passed);
      stage.adds ? scores += bound : passed = bound;
      if (scores > INT32_MAX || passed > kMaxMantissa) status = Status::overflow;
    });
    return status;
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
};

}  // namespace treeattn

#endif  // TREEATTN_MODEL_H_
