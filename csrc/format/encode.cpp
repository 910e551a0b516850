#include <algorithm>
#include <cmath>
#include <cstring>
#include <stdexcept>
#include <string>

#include "format/bit_writer.h"
#include "format/forest.h"
#include "format/tables.h"

namespace treeattn {
namespace {

void require(bool holds, const char* rule) {
  if (!holds) throw std::invalid_argument(std::string("invalid forest: ") + rule);
}

void check_tree(const Forest::Tree& tree, const Forest& forest) {
  const auto n = static_cast<int32_t>(tree.nodes.size());
  require(tree.leaves.size() == (n + 1) * forest.bias.size(),
          "a tree of n nodes needs leaves of shape [n + 1, outputs]");
  require(tree.scale >= 1 && tree.scale <= 255, "a tree's scale must be from 1 to 255");
  std::vector<bool> taken(2 * n + 1);
  for (int32_t node = 0; node < n; ++node) {
    for (const int32_t child : tree.nodes[node].children) {
      require(child < 0 ? ~child <= n : child > node && child < n,
              "a child must be a later node or one of the tree's leaves");
      require(!taken[n + 1 + child], "a node or leaf has two parents");
      taken[n + 1 + child] = true;
    }
    require(tree.nodes[node].chain.size() <= kMaxChain, "a node has more than 64 slots");
    for (const Slot& slot : tree.nodes[node].chain) {
      require(slot.condition < forest.conditions.size(), "a slot's condition does not exist");
    }
  }
}

void check_condition(const Forest::Test& test, const Forest& forest) {
  const bool projected = test.kind == kProjected;
  require(test.feature < (projected ? forest.projection.bias.size() : forest.n_columns),
          "a condition's feature does not exist");
  require(test.kind == kMissing || !std::isnan(test.value), "a condition's value is NaN");
  require(!projected || (test.value == std::floor(test.value) && std::abs(test.value) <= 0x1p24f),
          "a projection's threshold must be a whole number of at most 2**24 in size");
}

void check(const Forest& forest) {
  const size_t outputs = forest.bias.size();
  require(forest.n_columns <= kMaxColumns, "it has more than 1,048,576 columns");
  require(outputs >= 1 && outputs <= kMaxWidth, "it must have from 1 to 65,536 outputs");
  require(forest.unit.size() == outputs && forest.origin.size() == outputs,
          "bias, unit and origin must have the same length");
  for (size_t v = 0; v < outputs; ++v) {
    require(forest.unit[v] > 0 && std::isfinite(forest.unit[v]) && std::isfinite(forest.origin[v]),
            "units must be positive and finite, and origins finite");
    require(forest.task == Task::values || (forest.unit[v] == forest.unit[0] && !forest.origin[v]),
            "classes and bits need equal units and zero origins");
  }
  const Forest::Projection& p = forest.projection;
  const size_t inputs = p.columns.size();
  require(p.exponent.size() == inputs && p.offset.size() == inputs && p.fill.size() == inputs &&
              p.shift.size() == p.bias.size() && p.weights.size() == inputs * p.bias.size(),
          "the projection's arrays disagree in shape");
  for (const Forest::Tree& tree : forest.trees) check_tree(tree, forest);
}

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

// Likewise for the projections and their inputs. The weights come back as [inputs, projections].
Forest::Projection keep_used_projections(const Forest::Projection& all,
                                         std::vector<Forest::Test>& conditions) {
  std::vector<uint32_t> used;
  for (const Forest::Test& test : conditions) {
    if (test.kind == kProjected) used.push_back(test.feature);
  }
  std::sort(used.begin(), used.end());
  used.erase(std::unique(used.begin(), used.end()), used.end());
  for (Forest::Test& test : conditions) {
    if (test.kind != kProjected) continue;
    test.feature = std::lower_bound(used.begin(), used.end(), test.feature) - used.begin();
  }
  Forest::Projection kept;
  for (const uint32_t p : used) {
    kept.bias.push_back(all.bias[p]);
    kept.shift.push_back(all.shift[p]);
  }
  for (size_t i = 0; i < all.columns.size(); ++i) {
    const auto weight = [&](uint32_t p) { return all.weights[p * all.columns.size() + i]; };
    if (std::none_of(used.begin(), used.end(), weight)) continue;
    kept.columns.push_back(all.columns[i]);
    kept.exponent.push_back(all.exponent[i]);
    kept.offset.push_back(all.offset[i]);
    kept.fill.push_back(all.fill[i]);
    for (const uint32_t p : used) kept.weights.push_back(weight(p));
  }
  return kept;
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

void write_outputs(const Forest& forest, BitWriter& out) {
  std::vector<int32_t> unit, low, high, scale;
  for (size_t v = 0; v < forest.bias.size(); ++v) {
    uint64_t origin = 0;
    std::memcpy(&origin, &forest.origin[v], sizeof origin);
    unit.push_back(static_cast<int32_t>(float_bits(forest.unit[v])));
    low.push_back(static_cast<int32_t>(origin));
    high.push_back(static_cast<int32_t>(origin >> 32));
  }
  for (const Forest::Tree& tree : forest.trees) scale.push_back(tree.scale);
  out.array(forest.bias);
  for (const auto* values : {&unit, &low, &high, &scale}) out.array(*values);
}

void write_projection(const Forest::Projection& p, BitWriter& out) {
  for (const auto* values : {&p.columns, &p.exponent, &p.offset, &p.fill, &p.bias, &p.shift}) {
    out.array(*values);
  }
  out.dense_array(p.weights);
}

}  // namespace

std::vector<uint8_t> encode(const Forest& forest) {
  check(forest);
  Levels levels = in_level_order(forest);
  std::vector<Forest::Test> conditions = keep_used_conditions(forest, levels);
  const Forest::Projection projection = keep_used_projections(forest.projection, conditions);
  uint64_t n_slots = 0;
  for (const std::vector<Slot>& chain : levels.chains) n_slots += chain.size();
  const Tables tables = arrange(conditions, n_slots);
  const SlotPlan slots = cheapest_slots(levels, tables);

  BitWriter out;
  out.bits(kMagic | kVersion << 24, 32);
  out.number(static_cast<uint32_t>(forest.task));
  out.number(forest.n_columns);
  out.number(forest.bias.size());
  out.number(forest.trees.size());
  out.number(levels.chains.size());
  out.number(slots.slots.size() - levels.chains.size());
  out.number(projection.bias.size());
  out.number(projection.columns.size());
  write_outputs(forest, out);
  write_projection(projection, out);
  for (const TablePlan& table : tables.plans) table.write(out);
  out.links(levels.inner);
  slots.write(out);
  out.dense_array(levels.leaves);
  out.bits(0, -out.size() % 8);
  require(out.bytes().size() + 4 <= BitReader::kMaxBytes, "it takes more than 256 MiB");
  out.bits(crc32(out.bytes().data(), out.bytes().size()), 32);
  return out.bytes();
}

}  // namespace treeattn
