// Arranges the conditions in use into the tables that cost the fewest bits.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "format/bit_writer.h"
#include "format/forest.h"

namespace treeattn {

// A ConditionTable before it is packed.
struct TablePlan {
  uint32_t size = 0;
  bool shared = false;
  std::vector<int32_t> feature, route, exponent, start, steps;

  uint64_t count() const { return feature.size() * size; }
  void write(BitWriter& out) const;
};

struct Tables {
  std::array<TablePlan, kKinds> plans;
  std::vector<uint32_t> index;  // what a slot stores for each of the given conditions
};

// A sparser table is cheaper but widens every slot, so the choice depends on `n_slots`.
Tables arrange(const std::vector<Forest::Test>& conditions, uint64_t n_slots);

}  // namespace treeattn
