// The first stages of a program: from rows to one mask for each condition.
#include <algorithm>
#include <cfloat>
#include <cmath>
#include <map>

#include "engine/bit_writer.h"
#include "engine/keys.h"
#include "engine/plan.h"

namespace treeattn {
namespace {

constexpr uint32_t kLowestNan = 0xffc00000;  // above every number's key, and has few bits

// Returns each input's place among the tiles' lanes.
std::vector<uint32_t> plan_inputs(const Forest::Projection& p, Plan& plan) {
  std::vector<uint32_t> places;
  uint32_t next = 0;  // the first column that the last tile still has room for
  for (size_t i = 0; i < p.columns.size(); ++i) {
    const auto column = static_cast<uint32_t>(p.columns[i]);
    if (i == 0 || column < next || column >= plan.inputs.back().first_column + kLanes) {
      plan.inputs.emplace_back().first_column = column;
    }
    InputTile& tile = plan.inputs.back();
    const uint32_t lane = column - tile.first_column;
    tile.scale[lane] = std::ldexp(1.0f, p.exponent[i]);
    tile.step[lane] = std::min(std::ldexp(1.0f, -p.exponent[i]), FLT_MAX);
    tile.reach[lane] = static_cast<float>(std::abs(p.offset[i]) + 256);
    tile.low[lane] = p.offset[i] - 127;
    tile.high[lane] = p.offset[i] + 127;
    tile.offset[lane] = p.offset[i];
    tile.fill[lane] = p.fill[i];
    places.push_back(static_cast<uint32_t>(plan.inputs.size() - 1) * kLanes + lane);
    next = column + 1;
  }
  return places;
}

void plan_weights(const Forest::Projection& p, const std::vector<uint32_t>& places, Plan& plan) {
  std::vector<size_t> pair_of;
  for (const uint32_t place : places) {
    if (plan.pairs.empty() || plan.pairs.back() != (place & ~1u)) plan.pairs.push_back(place & ~1u);
    pair_of.push_back(plan.pairs.size() - 1);
  }
  plan.weights.resize(plan.tiles.size() * plan.pairs.size() * kLanes * 2);
  for (size_t j = 0; j < p.bias.size(); ++j) {
    for (size_t i = 0; i < places.size(); ++i) {
      const size_t at = (j / kLanes * plan.pairs.size() + pair_of[i]) * kLanes + j % kLanes;
      plan.weights[2 * at + places[i] % 2] = static_cast<int16_t>(p.weights[j * places.size() + i]);
    }
  }
}

// Returns the bits of each projection's field in the keys.
uint32_t plan_tiles(const Forest& forest, Plan& plan) {
  const Forest::Projection& p = forest.projection;
  plan.tiles.resize((p.bias.size() + kLanes - 1) / kLanes);
  uint32_t width = 1;
  for (const Forest::Test& test : forest.conditions) {
    if (test.kind != kProjected) continue;
    ProjectionTile& tile = plan.tiles[test.feature / kLanes];
    const uint32_t lane = test.feature % kLanes;
    const auto value = static_cast<int32_t>(test.value);
    const bool first = tile.low[lane] == tile.high[lane];
    tile.low[lane] = first ? value : std::min(tile.low[lane], value);
    tile.high[lane] = first ? value + 1 : std::max(tile.high[lane], value + 1);
    tile.bias[lane] = p.bias[test.feature];
    tile.shift[lane] = p.shift[test.feature];
    width = std::max(width, bit_length(tile.high[lane] - tile.low[lane]));
  }
  for (uint32_t t = 0; t < plan.tiles.size(); ++t) {
    plan.tiles[t].first_column = t / (32 / width) * kLanes;
    plan.tiles[t].first_bit = t % (32 / width) * width;
    plan.n_keys = plan.tiles[t].first_column + kLanes;
  }
  return width;
}

// Answers whether a key is at least one of the bounds that it was given.
class Ladder {
 public:
  Ladder(Circuit& circuit, uint32_t first_mask, uint32_t width, std::vector<uint32_t> bounds)
      : bounds_(std::move(bounds)) {
    std::sort(bounds_.begin(), bounds_.end());
    bounds_.erase(std::unique(bounds_.begin(), bounds_.end()), bounds_.end());
    reached_ = circuit.at_least(first_mask, width, bounds_);
  }

  Literal at_least(uint32_t bound) const {
    return reached_[std::lower_bound(bounds_.begin(), bounds_.end(), bound) - bounds_.begin()];
  }

 private:
  std::vector<uint32_t> bounds_;
  std::vector<Literal> reached_;
};

struct ConditionPlanner {
  const Forest& forest;
  Plan& plan;
  uint32_t field_width;
  std::vector<Literal> results;

  // A key equals a value if it lies in the value's step and its bits below the step are clear.
  void column(uint32_t first_mask, const std::vector<uint32_t>& members) {
    uint32_t equal_bits = 1u << 22;
    for (const uint32_t c : members) {
      if (forest.conditions[c].kind == kEquals) equal_bits |= key_of(forest.conditions[c].value);
    }
    const uint32_t step = equal_bits & -equal_bits;
    std::vector<uint32_t> bounds;
    std::vector<Link> clear;
    for (const uint32_t c : members) {
      const Forest::Test& test = forest.conditions[c];
      if (test.kind == kMissing || test.if_missing) bounds.push_back(kLowestNan);
      if (test.kind != kMissing) bounds.push_back(key_of(test.value));
      if (test.kind != kEquals) continue;
      bounds.push_back(key_of(test.value) + step);
      clear = {{{0, true}, true}};
    }
    for (uint32_t bit = 0; !clear.empty() && step >> bit > 1; ++bit) {
      clear.push_back({{first_mask + bit, true}, true});
    }
    const Literal on_step = clear.empty() ? Literal() : plan.circuit.chain(clear);
    const Ladder ladder(plan.circuit, first_mask, 32, std::move(bounds));
    for (const uint32_t c : members)
      results[c] = answer(forest.conditions[c], ladder, step, on_step);
  }

  Literal answer(const Forest::Test& test, const Ladder& ladder, uint32_t step, Literal on_step) {
    if (test.kind == kMissing) return ladder.at_least(kLowestNan);
    const uint32_t key = key_of(test.value);
    const Literal above = ~ladder.at_least(key);
    if (test.kind == kEquals) {
      return plan.circuit.chain(
          {{~above, true}, {~ladder.at_least(key + step), true}, {on_step, true}});
    }
    if (!test.if_missing) return above;
    return plan.circuit.chain({{ladder.at_least(kLowestNan), false}, {above, true}});
  }

  void projection(uint32_t first_mask, const std::vector<uint32_t>& members) {
    const uint32_t feature = forest.conditions[members[0]].feature;
    const int32_t low = plan.tiles[feature / kLanes].low[feature % kLanes];
    std::vector<uint32_t> bounds;
    for (const uint32_t c : members) {
      bounds.push_back(static_cast<int32_t>(forest.conditions[c].value) + 1 - low);
    }
    const Ladder ladder(plan.circuit, first_mask, field_width, bounds);
    for (size_t i = 0; i < members.size(); ++i) results[members[i]] = ladder.at_least(bounds[i]);
  }

  // Where a condition's feature starts, in bits from the start of a row of keys.
  uint64_t first_bit(const Forest::Test& test) const {
    if (test.kind != kProjected) return uint64_t{32} * test.feature;
    const ProjectionTile& tile = plan.tiles[test.feature / kLanes];
    return 32 * (tile.first_column + test.feature % kLanes) + tile.first_bit;
  }

  void add_stages(Stage::Source source) {
    std::map<uint64_t, std::vector<uint32_t>> features;
    for (uint32_t c = 0; c < forest.conditions.size(); ++c) {
      const Forest::Test& test = forest.conditions[c];
      if ((test.kind == kProjected) == (source == Stage::kProjected)) {
        features[first_bit(test)].push_back(c);
      }
    }
    for (auto feature = features.begin(); feature != features.end();) {
      // Keys lie in whole tiles, so their stages stay aligned and inside the row.
      const uint64_t start = feature->first & (source == Stage::kColumns ? ~31ull : ~127ull);
      for (; feature != features.end() && feature->first < start + 128; ++feature) {
        const auto first_mask = static_cast<uint32_t>(kFirstSliced + feature->first - start);
        source == Stage::kColumns ? column(first_mask, feature->second)
                                  : projection(first_mask, feature->second);
      }
      plan.add_stage({source, static_cast<uint32_t>(start / 32), 0, 0, 0, 0, 0});
    }
  }
};

}  // namespace

std::vector<Literal> plan_conditions(const Forest& forest, Plan& plan) {
  ConditionPlanner planner{forest, plan, plan_tiles(forest, plan),
                           std::vector<Literal>(forest.conditions.size())};
  plan_weights(forest.projection, plan_inputs(forest.projection, plan), plan);
  planner.add_stages(Stage::kColumns);
  planner.add_stages(Stage::kProjected);
  return planner.results;
}

}  // namespace treeattn
