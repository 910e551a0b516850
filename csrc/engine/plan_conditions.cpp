// The first phases of a program: from rows to one mask for each condition.
#include <algorithm>
#include <map>

#include "engine/keys.h"
#include "engine/plan.h"

namespace treeattn {
namespace {

constexpr uint32_t kLowestNan = 0xffc00000;  // above every number's key, and has few bits
constexpr uint32_t kWideRow = 64;            // narrower rows do not repay the slicing of verdicts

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

// The conditions that read each feature, by its first bit and its last bit plus one. Bits count
// through a row's keys, its verdicts or its planes.
using Features = std::map<std::pair<uint32_t, uint32_t>, std::vector<uint32_t>>;

// Takes the columns that need no more comparisons than phases, and returns their verdicts.
Features plan_comparisons(const Forest& forest, Features& columns, Plan& plan) {
  Features verdicts;
  const auto column = [](const auto& feature) { return feature.first.first / 32; };
  for (auto begin = columns.begin(), end = begin; begin != columns.end(); begin = end) {
    const uint32_t first = column(*begin);
    size_t layers = 0, phases = 0;
    for (uint32_t sliced = 0; end != columns.end() && column(*end) < first + kWindow; ++end) {
      layers = std::max(layers, end->second.size());
      if (column(*end) >= sliced) ++phases, sliced = column(*end) + kQuad;
    }
    if (layers > phases) continue;
    const size_t earlier = plan.comparisons.size();
    plan.comparisons.resize(earlier + layers, {{}, {}, first});
    for (auto feature = begin; feature != end; ++feature) {
      const uint32_t lane = column(*feature) - first;
      uint32_t index = earlier;
      for (const uint32_t c : feature->second) {
        const KeyRange range = range_of(forest.conditions[c]);
        plan.comparisons[index].low[lane] = range.low ^ 1u << 31;
        plan.comparisons[index].span[lane] = range.span ^ 1u << 31;
        const uint32_t bit = 32 * (index / 32 * kWindow + lane) + index % 32;
        verdicts[{bit, bit + 1}] = {c};
        ++index;
      }
    }
    columns.erase(begin, end);
  }
  return verdicts;
}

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

  void verdict(uint32_t mask, uint32_t condition) {
    results[condition] = plan.circuit.chain({{{mask, true}, true}});
  }

  void add_stages(Phase::Source source, const Features& features) {
    // Verdicts have no room past a row's end, so their phases are aligned.
    const uint32_t unit = source == Phase::kProjected ? 8 : 32;
    const uint32_t alignment = source == Phase::kCompared ? 128 : unit;
    for (auto feature = features.begin(); feature != features.end();) {
      const uint32_t start = feature->first.first / alignment * alignment;
      for (; feature != features.end() && feature->first.second <= start + 128; ++feature) {
        const uint32_t first_mask = kFirstSliced + feature->first.first - start;
        if (source == Phase::kColumns) column(first_mask, feature->second);
        if (source == Phase::kCompared) verdict(first_mask, feature->second[0]);
        if (source == Phase::kProjected) projection(first_mask, feature->second);
      }
      plan.add_phase({source, start / unit, 0, 0, 0, 0, 0});
    }
  }
};

}  // namespace

std::vector<Literal> plan_conditions(const Forest& forest, Plan& plan) {
  ConditionPlanner planner{forest, plan, plan_projection(forest, plan),
                           std::vector<Literal>(forest.conditions.size())};
  Features columns, projected;
  for (uint32_t c = 0; c < forest.conditions.size(); ++c) {
    const Forest::Test& test = forest.conditions[c];
    if (test.kind == kProjected) {
      const Field field = planner.fields[test.feature];
      projected[{field.first_bit, field.first_bit + field.width}].push_back(c);
    } else {
      columns[{32 * test.feature, 32 * test.feature + 32}].push_back(c);
    }
  }
  if (forest.n_columns >= kWideRow) {
    planner.add_stages(Phase::kCompared, plan_comparisons(forest, columns, plan));
  }
  planner.add_stages(Phase::kColumns, columns);
  planner.add_stages(Phase::kProjected, projected);
  return planner.results;
}

}  // namespace treeattn
