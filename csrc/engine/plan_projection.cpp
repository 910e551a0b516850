// The projection of a program: from rows to a small whole number, its field, for each projection.
#include <algorithm>
#include <array>
#include <cfloat>
#include <cmath>

#include "engine/plan.h"
#include "format/bit_writer.h"

namespace treeattn {
namespace {

// Levels are moved into unsigned bytes.
struct ByteRange {
  int64_t centre, highest;
};

constexpr int64_t kCentre = 128;
constexpr ByteRange kInputs = {kCentre, 255}, kHeights = {0, kRampTop};
constexpr int kHeaviestPair = 128;  // beyond it, x86's product saturates

// Returns each input's place among the quads' columns.
std::vector<uint32_t> plan_quads(const Linear& p, Plan& plan) {
  std::vector<uint32_t> places;
  uint32_t next = 0;  // the first column that the last quad still has room for
  for (size_t i = 0; i < p.columns.size(); ++i) {
    const auto column = static_cast<uint32_t>(p.columns[i]);
    if (i == 0 || column < next || column >= plan.quads.back().first_column + kQuad) {
      plan.quads.emplace_back().first_column = column;
    }
    Quad& quad = plan.quads.back();
    const uint32_t lane = column - quad.first_column;
    const int32_t offset = p.offset[i];
    quad.inputs[lane] = {std::ldexp(1.0f, p.exponent[i]),
                         std::min(std::ldexp(1.0f, -p.exponent[i]), FLT_MAX),
                         static_cast<float>(std::abs(offset) + 256),
                         offset - 127,
                         offset + 127,
                         offset + p.fill[i]};
    quad.centres[lane / 2] += (static_cast<uint32_t>(kCentre - offset) << lane % 2 * 8) * 0x10001;
    quad.n_pairs = lane / 2 + 1;
    places.push_back(static_cast<uint32_t>(plan.quads.size() - 1) * kQuad + lane);
    next = column + 1;
  }
  return places;
}

class TilePlanner {
 public:
  TilePlanner(const Linear& p, size_t first, size_t end, ByteRange bytes, Plan& plan)
      : p_(p), first_(first), count_(std::min(kTile, end - first)), bytes_(bytes), plan_(plan) {
    std::copy_n(&p.bias[first], count_, bias_.begin());
    std::copy_n(&p.shift[first], count_, tile_.shift);
    start_stretch();
  }

  void add_input(size_t input, uint32_t place) {
    std::array<int8_t, kTile> weights{};
    for (size_t j = 0; j < count_; ++j) {
      weights[j] = static_cast<int8_t>(p_.weights[(first_ + j) * p_.columns.size() + input]);
    }
    if (weights == std::array<int8_t, kTile>{}) return;
    if (any([&](size_t j) { return range_[j] + bytes_.highest * std::abs(weights[j]) > 0xffff; })) {
      start_stretch();
    }
    Stretch& stretch = plan_.stretches.back();
    const bool joins =
        stretch.n_terms > 0 && plan_.terms.back().pair == place / 2 && !any([&](size_t j) {
          const int other = plan_.terms.back().weights[j][0];
          return std::abs(other) + std::abs(weights[j]) > kHeaviestPair;
        });
    if (!joins) {
      plan_.terms.emplace_back().pair = place / 2;
      ++stretch.n_terms;
    }
    for (size_t j = 0; j < kTile; ++j) {
      int8_t* pairs = plan_.terms.back().weights[j];
      pairs[place % 2] = pairs[2 + place % 2] = weights[j];
      const int64_t lift = bytes_.highest * std::max(0, -weights[j]);
      stretch.start[j] += static_cast<uint32_t>(lift) * 0x10001;
      bias_[j] -= lift + bytes_.centre * weights[j];
      range_[j] += bytes_.highest * std::abs(weights[j]);
    }
  }

  // Takes each field's `low` and `high`, and gives it its bits.
  void finish(Field* fields) {
    uint32_t width = 0;
    for (size_t j = 0; j < count_; ++j) {
      width = std::max(width, fields[j].width = bit_length(fields[j].high - fields[j].low));
    }
    tile_.field_bits = width <= 4 ? 4 : (width + 7) / 8 * 8;
    tile_.narrow = tile_.n_stretches == 1 && width <= 8 &&
                   !any([&](size_t j) { return tile_.shift[j] > 15 || floor(j, fields) >> 16; });
    for (size_t j = 0; j < count_; ++j) {
      Field& field = fields[j];
      field.first_bit = 8 * plan_.n_planes + static_cast<uint32_t>(j) * tile_.field_bits;
      tile_.low[j] = field.low;
      tile_.high[j] = field.high;
      if (!tile_.narrow) continue;
      const int64_t ceiling = floor(j, fields) + ((field.high - field.low) << tile_.shift[j]);
      tile_.low[j] = static_cast<int32_t>(floor(j, fields) * 0x10001);
      tile_.high[j] = static_cast<int32_t>(std::min<int64_t>(ceiling, 0xffff) * 0x10001);
    }
    plan_.n_planes += kTile * tile_.field_bits / 8;
    finish();
  }

  void finish() {
    std::copy(bias_.begin(), bias_.end(), tile_.bias);
    plan_.tiles.push_back(tile_);
  }

 private:
  template <typename Test>
  bool any(Test test) const {
    for (size_t j = 0; j < count_; ++j) {
      if (test(j)) return true;
    }
    return false;
  }

  // The sum of a lone stretch at which the field starts to rise.
  int64_t floor(size_t j, const Field* fields) const {
    return fields[j].low * (int64_t{1} << tile_.shift[j]) - bias_[j];
  }

  void start_stretch() {
    plan_.stretches.emplace_back();
    ++tile_.n_stretches;
    range_ = {};
  }

  const Linear& p_;
  size_t first_, count_;
  ByteRange bytes_;
  Plan& plan_;
  Tile tile_{};
  std::array<int64_t, kTile> bias_{}, range_{};
};

void plan_ramp_weights(const Forest& forest, Plan& plan) {
  const size_t ramps = forest.n_ramps(), outputs = forest.bias.size();
  Linear weighed;
  weighed.columns.resize(ramps);
  weighed.bias = weighed.shift = std::vector<int32_t>(outputs);
  for (size_t at = 0; at < outputs * ramps; ++at)
    weighed.weights.push_back(forest.ramp_weights[at % ramps * outputs + at / ramps]);
  for (size_t first = 0; ramps && first < outputs; first += kTile) {
    TilePlanner planner(weighed, first, outputs, kHeights, plan);
    for (uint32_t r = 0; r < ramps; ++r) planner.add_input(r, r);
    planner.finish();
  }
  plan.ramp_scale = forest.ramp_scale;
}

}  // namespace

std::vector<Field> plan_projection(const Forest& forest, Plan& plan) {
  const Linear& p = forest.projection;
  std::vector<Field> fields(p.bias.size()), heights(forest.n_ramps(), {0, kRampTop, 0, 0});
  size_t first_read = fields.size();
  for (const Forest::Test& test : forest.conditions) {
    if (test.kind != kProjected) continue;
    first_read = std::min<size_t>(first_read, test.feature);
    Field& field = fields[test.feature];
    const auto value = static_cast<int32_t>(test.value);
    const bool first = field.low == field.high;
    field.low = first ? value : std::min(field.low, value);
    field.high = first ? value + 1 : std::max(field.high, value + 1);
  }
  const std::vector<uint32_t> places = plan_quads(p, plan);
  const auto add_tiles = [&](std::vector<Field>& own, size_t first) {
    for (; first < own.size(); first += kTile) {
      TilePlanner planner(p, first, own.size(), kInputs, plan);
      for (size_t input = 0; input < places.size(); ++input)
        planner.add_input(input, places[input]);
      planner.finish(&own[first]);
    }
    return static_cast<uint32_t>(plan.tiles.size());
  };
  plan.n_ramp_tiles = add_tiles(heights, 0);
  plan.n_field_tiles = add_tiles(fields, first_read);
  plan_ramp_weights(forest, plan);
  return fields;
}

}  // namespace treeattn
