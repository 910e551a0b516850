#include "format/tables.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <optional>
#include <tuple>

namespace treeattn {
namespace {

constexpr double kAnyUnit = 0x1p200;  // the unit of zero, which is a multiple of everything

// A distinct condition. Its value is a whole multiple of `unit`, a power of two.
struct Entry {
  uint32_t feature;
  bool if_missing;
  double value, unit;

  // Within a feature, those that hold for NaN come first, as a group's route requires.
  auto key() const { return std::make_tuple(feature, !if_missing, value); }
  bool operator<(const Entry& other) const { return key() < other.key(); }
  bool operator==(const Entry& other) const { return key() == other.key(); }
  bool can_follow(const Entry& last) const { return feature == last.feature && value > last.value; }
};

Entry entry_of(const Forest::Test& test) {
  if (test.kind == kMissing) return {test.feature, true, 0, 1};
  const double value = std::clamp<double>(test.value, -0x1p128, 0x1p128);
  double unit = kAnyUnit;
  if (value != 0) {
    const int exponent = std::ilogb(value) - 24;
    const auto mantissa = static_cast<uint32_t>(std::ldexp(std::abs(value), -exponent));
    unit = std::ldexp(1.0, exponent + __builtin_ctz(mantissa));
  }
  if (test.kind != kAbove && std::abs(value) <= kMaxMantissa) unit = std::min(unit, 1.0);
  return {test.feature, test.kind == kAbove && test.if_missing, value, unit};
}

bool fits_mantissa(double low, double high, double unit) {
  return std::max(-low, high) <= kMaxMantissa * unit;
}

// One way to store a kind's entries.
struct Candidate {
  TablePlan plan;
  std::vector<uint32_t> index;  // of each entry
  uint64_t bits = 0;

  void open_group(uint32_t feature, double start, double unit) {
    plan.feature.push_back(static_cast<int32_t>(feature));
    plan.route.push_back(0);
    plan.exponent.push_back(unit == kAnyUnit ? 0 : std::ilogb(unit));
    plan.start.push_back(static_cast<int32_t>(start / unit));
  }

  // Routes are 0 or `size` where they can be, so that their array is usually constant.
  void place(const Entry& entry, uint32_t member) {
    const uint32_t group = static_cast<uint32_t>(plan.feature.size()) - 1;
    int32_t& route = plan.route.back();
    if (entry.if_missing) route = static_cast<int32_t>(plan.size);
    if (!entry.if_missing && route > 0) route = std::min(route, static_cast<int32_t>(member));
    index.push_back(group * plan.size + member);
  }
};

// Groups of neighbouring values, each at most `max_step` units above the group's first. Their
// steps are either listed, or are all of 0 to size - 1, in use or not.
Candidate in_groups(const std::vector<Entry>& entries, uint32_t size, uint32_t max_step,
                    bool listed) {
  Candidate result;
  TablePlan& plan = result.plan;
  plan.size = size;
  plan.shared = !listed;
  for (size_t first = 0, end = 0; first < entries.size(); first = end) {
    const double low = entries[first].value;
    double unit = entries[first].unit;
    for (end = first + 1; end < entries.size() && end - first < size; ++end) {
      const Entry& next = entries[end];
      const double finer = std::min(unit, next.unit);
      if (!next.can_follow(entries[end - 1]) || next.value - low > max_step * finer ||
          !fits_mantissa(low, next.value, finer)) {
        break;
      }
      unit = finer;
    }
    result.open_group(entries[first].feature, low, unit);
    for (size_t i = first; i < end; ++i) {
      const auto step = static_cast<int32_t>((entries[i].value - low) / unit);
      result.place(entries[i], listed ? i - first : step);
      if (listed) plan.steps.push_back(step);
    }
    if (listed) plan.steps.resize(plan.count());
  }
  for (uint32_t step = 0; !listed && step < size; ++step) plan.steps.push_back(step);
  return result;
}

// Every feature with every value in use. With `fill`, unused features get a group as well, which
// spares the list of features.
std::optional<Candidate> as_grid(const std::vector<Entry>& entries, bool fill) {
  std::vector<double> values;
  double unit = kAnyUnit;
  for (const Entry& entry : entries) {
    values.push_back(entry.value);
    unit = std::min(unit, entry.unit);
  }
  std::sort(values.begin(), values.end());
  values.erase(std::unique(values.begin(), values.end()), values.end());
  const uint64_t span = entries.back().feature - entries.front().feature;
  if (!fits_mantissa(values.front(), values.back(), unit) || (fill && span > 64 * entries.size())) {
    return std::nullopt;
  }
  Candidate result;
  TablePlan& plan = result.plan;
  plan.size = static_cast<uint32_t>(values.size());
  plan.shared = true;
  for (const double value : values) plan.steps.push_back(static_cast<int32_t>(value / unit));
  for (size_t i = 0; i < entries.size(); ++i) {
    const Entry& entry = entries[i];
    while (fill && i > 0 && static_cast<uint32_t>(plan.feature.back()) + 1 < entry.feature) {
      const int32_t route = plan.route.back();
      result.open_group(plan.feature.back() + 1, 0, unit);
      plan.route.back() = route;
    }
    if (i == 0 || !entry.can_follow(entries[i - 1])) result.open_group(entry.feature, 0, unit);
    result.place(entry,
                 std::lower_bound(values.begin(), values.end(), entry.value) - values.begin());
  }
  return result;
}

// The candidates that no other beats in both bits and count.
std::vector<Candidate> candidates_for(const std::vector<Entry>& entries) {
  if (entries.empty()) return {Candidate()};
  std::vector<Candidate> kept;
  const auto consider = [&kept](Candidate next) {
    BitWriter counter = BitWriter::counter();
    next.plan.write(counter);
    next.bits = counter.size();
    const auto beats = [](const Candidate& a, const Candidate& b) {
      return a.bits <= b.bits && a.plan.count() <= b.plan.count();
    };
    for (const Candidate& old : kept) {
      if (beats(old, next)) return;
    }
    const auto beaten = [&](const Candidate& old) { return beats(next, old); };
    kept.erase(std::remove_if(kept.begin(), kept.end(), beaten), kept.end());
    kept.push_back(std::move(next));
  };
  for (const bool fill : {true, false}) {
    if (auto grid = as_grid(entries, fill)) consider(std::move(*grid));
  }
  for (uint32_t size = 1; size <= 256; size *= 2)
    consider(in_groups(entries, size, size - 1, false));
  for (const uint32_t size : {2, 4, 6, 8, 12, 16, 32}) {
    Candidate widest = in_groups(entries, size, 2 * kMaxMantissa, true);
    const std::vector<int32_t>& steps = widest.plan.steps;
    const uint32_t needed = bit_length(*std::max_element(steps.begin(), steps.end()));
    consider(std::move(widest));
    for (uint32_t width = bit_length(size); width < needed; width += width < 10 ? 1 : 3) {
      consider(in_groups(entries, size, (1u << width) - 1, true));
    }
  }
  return kept;
}

using Choice = std::array<const Candidate*, kKinds>;

Choice cheapest(const std::array<std::vector<Candidate>, kKinds>& options, uint64_t n_slots) {
  size_t combinations = 1;
  for (const auto& candidates : options) combinations *= candidates.size();
  Choice best{};
  uint64_t fewest = std::numeric_limits<uint64_t>::max();
  for (size_t combination = 0; combination < combinations; ++combination) {
    Choice choice{};
    uint64_t bits = 0, count = 0;
    for (size_t kind = 0, rest = combination; kind < kKinds; rest /= options[kind++].size()) {
      choice[kind] = &options[kind][rest % options[kind].size()];
      bits += choice[kind]->bits;
      count += choice[kind]->plan.count();
    }
    bits += n_slots * bit_length(count - 1);
    if (combination == 0 || (bits < fewest && count <= kMaxCount)) {
      best = choice;
      if (count <= kMaxCount) fewest = bits;
    }
  }
  return best;
}

}  // namespace

void TablePlan::write(BitWriter& out) const {
  out.number(feature.size());
  if (feature.empty()) return;
  out.number(size);
  out.bits(shared, 1);
  for (const auto* values : {&feature, &route, &exponent, &start, &steps}) out.array(*values);
}

Tables arrange(const std::vector<Forest::Test>& conditions, uint64_t n_slots) {
  std::array<std::vector<Entry>, kKinds> entries;
  for (const Forest::Test& test : conditions) entries[test.kind].push_back(entry_of(test));
  std::array<std::vector<Candidate>, kKinds> options;
  for (size_t kind = 0; kind < kKinds; ++kind) {
    std::vector<Entry>& list = entries[kind];
    std::sort(list.begin(), list.end());
    list.erase(std::unique(list.begin(), list.end()), list.end());
    options[kind] = candidates_for(list);
  }
  const Choice choice = cheapest(options, n_slots);

  Tables tables;
  std::array<uint32_t, kKinds + 1> first{};
  for (size_t kind = 0; kind < kKinds; ++kind) {
    tables.plans[kind] = choice[kind]->plan;
    first[kind + 1] = first[kind] + static_cast<uint32_t>(choice[kind]->plan.count());
  }
  for (const Forest::Test& test : conditions) {
    const std::vector<Entry>& list = entries[test.kind];
    const size_t at = std::lower_bound(list.begin(), list.end(), entry_of(test)) - list.begin();
    tables.index.push_back(first[test.kind] + choice[test.kind]->index[at]);
  }
  return tables;
}

}  // namespace treeattn
