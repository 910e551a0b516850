#include <algorithm>
#include <cstring>
#include <numeric>

#include "format/bit_writer.h"
#include "format/checks.h"
#include "format/tables.h"

namespace treeattn {
namespace {

// A chain without its last slots that change nothing: `z OR TRUE`, and the repeat in `z AND z`.
std::vector<Slot> trimmed(std::vector<Slot> chain) {
  while (!chain.empty() && !chain.back().boundary) chain.pop_back();
  drop_padding(chain);
  return chain;
}

// All trees together, level by level.
struct Levels {
  std::vector<bool> inner;
  std::vector<std::vector<Slot>> chains;
  std::vector<int32_t> leaves;
};

Levels in_level_order(const Forest& forest) {
  std::vector<std::pair<const Forest::Tree*, int32_t>> queue;
  for (const Forest::Tree& tree : forest.trees)
    queue.emplace_back(&tree, tree.nodes.empty() ? ~0 : 0);
  Levels levels;
  for (size_t place = 0; place < queue.size(); ++place) {
    auto [tree, at] = queue[place];
    std::vector<Slot> chain;
    while (at >= 0 && (chain = trimmed(tree->nodes[at].chain)).empty()) {
      at = tree->nodes[at].children[1];
    }
    levels.inner.push_back(at >= 0);
    if (at >= 0) {
      levels.chains.push_back(std::move(chain));
      for (const int32_t child : tree->nodes[at].children) queue.emplace_back(tree, child);
    } else {
      const auto row = tree->leaves.begin() + ~at * forest.bias.size();
      levels.leaves.insert(levels.leaves.end(), row, row + forest.bias.size());
    }
  }
  return levels;
}

// Returns the conditions that the chains read, and makes the chains refer to that list.
std::vector<Forest::Test> keep_used_conditions(const Forest& forest, Levels& levels) {
  std::vector<Forest::Test> used;
  std::vector<int32_t> moved(forest.conditions.size(), -1);
  for (std::vector<Slot>& chain : levels.chains) {
    for (Slot& slot : chain) {
      if (moved[slot.condition] < 0) {
        moved[slot.condition] = static_cast<int32_t>(used.size());
        used.push_back(forest.conditions[slot.condition]);
        check_condition(used.back(), forest);
      }
      slot.condition = moved[slot.condition];
    }
  }
  return used;
}

// Likewise for the projections and their inputs.
Linear keep_used_projections(const Forest& forest, std::vector<Forest::Test>& conditions) {
  const Linear& all = forest.projection;
  std::vector<uint32_t> used(forest.n_ramps());
  std::iota(used.begin(), used.end(), 0);
  for (const Forest::Test& test : conditions) {
    if (test.kind == kProjected) used.push_back(test.feature);
  }
  std::sort(used.begin(), used.end());
  used.erase(std::unique(used.begin(), used.end()), used.end());
  for (Forest::Test& test : conditions) {
    if (test.kind != kProjected) continue;
    test.feature = std::lower_bound(used.begin(), used.end(), test.feature) - used.begin();
  }
  Linear kept;
  for (const uint32_t p : used) {
    kept.bias.push_back(all.bias[p]);
    kept.shift.push_back(all.shift[p]);
  }
  std::vector<size_t> inputs;
  for (size_t i = 0; i < all.columns.size(); ++i) {
    const auto weight = [&](uint32_t p) { return all.weights[p * all.columns.size() + i]; };
    if (std::none_of(used.begin(), used.end(), weight)) continue;
    kept.columns.push_back(all.columns[i]);
    kept.exponent.push_back(all.exponent[i]);
    kept.offset.push_back(all.offset[i]);
    kept.fill.push_back(all.fill[i]);
    inputs.push_back(i);
  }
  for (const uint32_t p : used) {
    for (const size_t i : inputs) kept.weights.push_back(all.weights[p * all.columns.size() + i]);
  }
  return kept;
}

// If each tree adds to one of several outputs, returns those, and gives each leaf that one value.
std::vector<int32_t> keep_lone_outputs(const Forest& forest, Levels& levels) {
  const size_t width = forest.bias.size();
  if (width == 1 || forest.trees.size() < width || levels.leaves.size() > kMaxLoneValues) return {};
  std::vector<int32_t> outputs, values(levels.leaves.size() / width);
  for (const Forest::Tree& tree : forest.trees) {
    if (outputs.emplace_back(tree.lone_output()) < 0) return {};
  }
  for (size_t at = 0; at < levels.leaves.size(); ++at) values[at / width] += levels.leaves[at];
  levels.leaves = std::move(values);
  return outputs;
}

// The first slots of all chains, then the second slots, and so on.
struct SlotPlan {
  std::vector<bool> chained;
  std::vector<int32_t> slots;

  // Chains shorter than `shortest` repeat their last slot.
  SlotPlan(const Levels& levels, const Tables& tables, size_t shortest) {
    std::vector<std::pair<const std::vector<Slot>*, size_t>> queue;
    for (const std::vector<Slot>& chain : levels.chains) queue.emplace_back(&chain, 0);
    for (size_t place = 0; place < queue.size(); ++place) {
      const auto [chain, k] = queue[place];
      const Slot slot = (*chain)[std::min(k, chain->size() - 1)];
      slots.push_back(tables.index[slot.condition] << 2 | slot.negate << 1 | slot.boundary);
      chained.push_back(k + 1 < std::max(chain->size(), shortest));
      if (chained.back()) queue.emplace_back(chain, k + 1);
    }
  }

  void write(BitWriter& out) const {
    out.links(chained);
    out.dense_array(slots);
  }

  uint64_t bits() const {
    BitWriter counter = BitWriter::counter();
    write(counter);
    return counter.size();
  }
};

// Where few chains are short, padding them costs less than a flag for every slot.
SlotPlan cheapest_slots(const Levels& levels, const Tables& tables) {
  SlotPlan best(levels, tables, 1);
  for (size_t shortest = 2; shortest <= kMaxChain; ++shortest) {
    SlotPlan padded(levels, tables, shortest);
    if (padded.slots.empty() || padded.bits() > best.bits()) break;
    best = std::move(padded);
  }
  return best;
}

void write_units(const Network& network, BitWriter& out) {
  std::vector<int32_t> unit, low, high;
  for (size_t v = 0; v < network.unit.size(); ++v) {
    uint64_t origin = 0;
    std::memcpy(&origin, &network.origin[v], sizeof origin);
    unit.push_back(static_cast<int32_t>(float_bits(network.unit[v])));
    low.push_back(static_cast<int32_t>(origin));
    high.push_back(static_cast<int32_t>(origin >> 32));
  }
  for (const auto* values : {&unit, &low, &high}) out.array(*values);
}

// The most groups that leave out only weights of zero, as in a depthwise convolution.
size_t count_groups(const Linear& p) {
  const size_t inputs = p.columns.size(), outputs = p.bias.size();
  const auto suits = [&](size_t groups) {
    const size_t terms = p.weights.size() / outputs;
    for (size_t at = 0; at < p.weights.size(); ++at) {
      if (p.weights[at] && at % inputs * groups / inputs != at / terms * groups / outputs)
        return false;
    }
    return true;
  };
  const size_t most =
      p.weights.empty() || p.weights.size() > kMaxMantissa ? 1 : std::gcd(inputs, outputs);
  for (size_t groups = most; groups > 1; --groups) {
    if (most % groups == 0 && suits(groups)) return groups;
  }
  return 1;
}

void write_linear(const Linear& p, size_t groups, BitWriter& out) {
  for (const auto* values : {&p.columns, &p.exponent, &p.offset, &p.fill, &p.bias, &p.shift}) {
    out.array(*values);
  }
  const size_t inputs = p.columns.size(), width = p.bias.size() / groups;
  const size_t terms = p.bias.empty() ? 0 : p.weights.size() / p.bias.size();
  std::vector<int32_t> weights;
  for (size_t term = 0; term < terms; ++term) {
    const size_t first = term % inputs * groups / inputs * width;
    for (size_t j = first; j < first + width; ++j) weights.push_back(p.weights[j * terms + term]);
  }
  out.dense_array(weights);
}

// Tables for the columns of one tap, which the slots count through once for each tap; unless
// they would count too far.
std::optional<Tables> arrange_by_tap(std::vector<Forest::Test> conditions, uint64_t n_slots,
                                     uint32_t tap_step) {
  std::vector<uint32_t> taps;
  for (Forest::Test& test : conditions) {
    taps.push_back(test.feature / tap_step);
    test.feature %= tap_step;
  }
  Tables tables = arrange(conditions, n_slots);
  uint64_t total = 0;
  for (const TablePlan& table : tables.plans) total += table.count();
  for (size_t c = 0; c < taps.size(); ++c) {
    if ((taps[c] + 1) * total > kMaxCount) return {};
    tables.index[c] += taps[c] * total;
  }
  return tables;
}

// The units of `alone`, a network that is this forest, go in the middle. With a `tap_step` it may
// write nothing, and return false.
bool write_forest(const Forest& forest, const Network* alone, uint32_t tap_step, BitWriter& out) {
  check(forest);
  Levels levels = in_level_order(forest);
  std::vector<Forest::Test> conditions = keep_used_conditions(forest, levels);
  const Linear projection = keep_used_projections(forest, conditions);
  uint64_t n_slots = 0;
  for (const std::vector<Slot>& chain : levels.chains) n_slots += chain.size();
  const std::optional<Tables> tables =
      tap_step ? arrange_by_tap(conditions, n_slots, tap_step) : arrange(conditions, n_slots);
  if (!tables) return false;
  const SlotPlan slots = cheapest_slots(levels, *tables);
  const std::vector<int32_t> outputs =
      alone ? keep_lone_outputs(forest, levels) : std::vector<int32_t>();
  std::vector<int32_t> scales;
  for (const Forest::Tree& tree : forest.trees) scales.push_back(tree.scale);

  out.number(forest.trees.size());
  out.number(levels.chains.size());
  out.number(slots.slots.size() - levels.chains.size());
  out.number(projection.bias.size());
  out.number(projection.columns.size());
  out.array(forest.bias);
  if (alone) write_units(*alone, out), out.bits(!outputs.empty(), 1);
  out.array(scales);
  out.array(outputs);
  write_linear(projection, 1, out);
  for (const TablePlan& table : tables->plans) table.write(out);
  out.links(levels.inner);
  slots.write(out);
  out.dense_array(levels.leaves);
  require(alone || !forest.n_ramps(), "only a model that is one forest has ramps");
  if (alone) out.number(forest.n_ramps());
  if (forest.n_ramps()) out.number(forest.ramp_scale - 1), out.dense_array(forest.ramp_weights);
  return true;
}

// Whether that is smaller.
bool taps_share_tables(const Forest& forest, uint32_t channels) {
  if (forest.n_columns == channels || !forest.projection.bias.empty()) return false;
  BitWriter apart = BitWriter::counter(), shared = BitWriter::counter();
  write_forest(forest, nullptr, 0, apart);
  return write_forest(forest, nullptr, channels, shared) && shared.size() < apart.size();
}

// Returns the shape of the stage's values.
Map write_stage(const Stage& stage, Map source, BitWriter& out) {
  const Window window = stage.window.value_or(Window::whole(source));
  require(source.channels > 0, "a stage has nothing to read");
  out.number(static_cast<uint32_t>(stage.operation));
  for (const bool flag : {stage.reads_input, stage.adds, bool(stage.window)}) out.bits(flag, 1);
  for (const Axis a : {window.down, window.across}) {
    for (const uint32_t field : {a.count, a.size, a.stride, a.dilation, a.padding}) {
      if (stage.window) out.number(field);
    }
  }
  Map target{window.down.count, window.across.count, source.channels};
  if (stage.operation == Operation::trees) {
    require(stage.forest.n_columns == window.taps() * source.channels,
            "a forest's columns are not those of its window");
    out.number(target.channels = stage.forest.bias.size());
    const bool shared = taps_share_tables(stage.forest, source.channels);
    out.bits(shared, 1);
    write_forest(stage.forest, nullptr, shared ? source.channels : 0, out);
  } else if (const Filters& filters = stage.filters; stage.operation == Operation::filters) {
    require(filters.exponent.size() == source.channels && filters.offset.size() == source.channels,
            "filters need an exponent and an offset for each channel");
    out.number(target.channels = source.channels * filters.bank.size());
    std::vector<int32_t> scales, kinds;
    for (const Filter filter : filters.bank)
      scales.push_back(filter.scale), kinds.push_back(filter.kind);
    for (const auto& values : {filters.exponent, filters.offset, scales, kinds}) out.array(values);
  } else if (const Linear& linear = stage.linear; stage.operation == Operation::linear) {
    check(linear, window.taps());
    const size_t groups = count_groups(linear);
    out.number(target.channels = linear.bias.size());
    for (const size_t field : {linear.columns.size(), groups - 1, size_t(linear.activation)})
      out.number(field);
    std::vector<int32_t> losses;
    for (const int32_t gain : linear.gain) losses.push_back(kFullGain - gain);
    out.array(losses);
    write_linear(linear, groups, out);
  }
  return target;
}

void write_stages(const Network& network, BitWriter& out) {
  out.number(network.input.height);
  out.number(network.input.width);
  out.bits(network.input.planar, 1);
  write_units(network, out);
  Map passed;
  for (const Stage& stage : network.stages) {
    const Map target = write_stage(stage, stage.reads_input ? network.input : passed, out);
    require(!stage.adds || target.size() == network.unit.size(),
            "a stage that adds needs a value for each score");
    if (!stage.adds) passed = target;
  }
}

}  // namespace

std::vector<uint8_t> encode(const Network& network) {
  check(network);
  require(network.stages.back().adds, "the last stage must add to the scores");
  BitWriter out;
  out.bits(kMagic | kVersion << 24, 32);
  out.number(network.votes ? kVotes : static_cast<uint32_t>(network.task));
  out.number(network.input.size());
  out.number(network.unit.size());
  out.number(network.is_one_forest() ? 0 : network.stages.size());
  if (const Forest& forest = network.stages[0].forest; network.is_one_forest()) {
    require(forest.bias.size() == network.unit.size(),
            "bias, unit and origin must have the same length");
    write_forest(forest, &network, 0, out);
  } else {
    write_stages(network, out);
  }
  out.bits(0, -out.size() % 8);
  require(out.bytes().size() + 4 <= BitReader::kMaxBytes, "it takes more than 256 MiB");
  out.bits(crc32(out.bytes().data(), out.bytes().size()), 32);
  return out.bytes();
}

}  // namespace treeattn
