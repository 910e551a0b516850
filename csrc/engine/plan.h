// Compiles a forest into a Program, and owns the program's arrays.
#pragma once

#include <cstdint>
#include <vector>

#include "engine/circuit.h"
#include "engine/program.h"
#include "format/forest.h"

namespace treeattn {

struct Plan {
  // Offsets into the masks are 32 bits, so a forest may have up to this many slots.
  static constexpr uint32_t kMaxSlots = 1 << 22;

  std::vector<Quad> quads;
  std::vector<Tile> tiles;
  std::vector<Stretch> stretches;
  std::vector<Term> terms;
  std::vector<Comparison> comparisons;
  Circuit circuit;
  std::vector<Phase> phases;
  std::vector<Section> sections;
  std::vector<ByteSum> runs;
  std::vector<uint32_t> lookups;
  std::vector<uint8_t> tables;
  std::vector<int32_t> bias;
  uint32_t n_planes = 0, n_masks = 0, n_indices = 0;
  uint32_t n_field_tiles = 0, n_ramp_tiles = 0, ramp_scale = 1;

  explicit Plan(const Forest& forest);

  Program program() const;

  uint32_t n_verdicts() const;

  // About how many cycles a block takes with 32-byte vectors.
  double cycles() const;

  // Adds a phase, with the gates that were built since the phase before.
  void add_phase(Phase phase);
};

// A projection, clamped to the range of its thresholds and counted from the bottom of that range.
struct Field {
  int32_t low, high;
  uint32_t first_bit, width;  // within the planes
};

std::vector<Field> plan_projection(const Forest& forest, Plan& plan);

// Adds the projection and the phases that slice keys. Returns each condition's mask.
std::vector<Literal> plan_conditions(const Forest& forest, Plan& plan);

// Adds the phases that walk the trees and sum their leaves.
void plan_trees(const Forest& forest, const std::vector<Literal>& conditions, Plan& plan);

// Up to four path bits, and for each output the 16 values that they choose from.
struct Piece {
  std::vector<int64_t> values;  // [outputs, 16]
  uint32_t factor = 0;          // which divides all values
};

// Adds a phase that sums the pieces, whose indices the latest gates wrote in this order.
void plan_sums(std::vector<Piece> pieces, uint32_t first_output, Plan& plan);

}  // namespace treeattn
