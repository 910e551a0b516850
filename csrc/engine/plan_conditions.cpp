// The first stages of a program: from rows to one mask for each condition.
#include <algorithm>
#include <map>

#include "engine/keys.h"
#include "engine/plan.h"

namespace treeattn {
namespace {

constexpr uint32_t kLowestNan = 0xffc00000;  // above every number's key, and has few bits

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
  std::vector<Field> fields;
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
    const Field field = fields[forest.conditions[members[0]].feature];
    std::vector<uint32_t> bounds;
    for (const uint32_t c : members) {
      bounds.push_back(static_cast<int32_t>(forest.conditions[c].value) + 1 - field.low);
    }
    const Ladder ladder(plan.circuit, first_mask, field.width, bounds);
    for (size_t i = 0; i < members.size(); ++i) results[members[i]] = ladder.at_least(bounds[i]);
  }

  // The bits of a condition's feature, counted through a row's keys or through the planes.
  std::pair<uint32_t, uint32_t> bits(const Forest::Test& test) const {
    if (test.kind != kProjected) return {32 * test.feature, 32 * test.feature + 32};
    const Field field = fields[test.feature];
    return {field.first_bit, field.first_bit + field.width};
  }

  void add_stages(Stage::Source source) {
    std::map<std::pair<uint32_t, uint32_t>, std::vector<uint32_t>> features;
    for (uint32_t c = 0; c < forest.conditions.size(); ++c) {
      const Forest::Test& test = forest.conditions[c];
      if ((test.kind == kProjected) == (source == Stage::kProjected)) {
        features[bits(test)].push_back(c);
      }
    }
    for (auto feature = features.begin(); feature != features.end();) {
      const uint32_t start = feature->first.first / 8 * 8;
      for (; feature != features.end() && feature->first.second <= start + 128; ++feature) {
        const uint32_t first_mask = kFirstSliced + feature->first.first - start;
        source == Stage::kColumns ? column(first_mask, feature->second)
                                  : projection(first_mask, feature->second);
      }
      plan.add_stage({source, start / (source == Stage::kColumns ? 32 : 8), 0, 0, 0, 0, 0});
    }
  }
};

}  // namespace

std::vector<Literal> plan_conditions(const Forest& forest, Plan& plan) {
  ConditionPlanner planner{forest, plan, plan_projection(forest, plan),
                           std::vector<Literal>(forest.conditions.size())};
  planner.add_stages(Stage::kColumns);
  planner.add_stages(Stage::kProjected);
  return planner.results;
}

}  // namespace treeattn
