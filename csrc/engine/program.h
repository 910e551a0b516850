// A model compiled for blocks of 512 rows, and the kernels that run it.
//
// A mask is one bit for each row of a block. The kernel slices each column into masks, one for
// each bit of its key, and runs a circuit of gates on them: conditions, then nodes, then the path
// bits of up to four levels, which index a 16-byte table of leaf values.
//
// The kernels are compiled with other instruction sets than their callers, so this file has only
// plain structs: an inline function shared with them could be linked in its AVX form.
#pragma once

#include <cstddef>
#include <cstdint>

namespace treeattn {

inline constexpr size_t kBlockRows = 512;
inline constexpr size_t kMaskBytes = kBlockRows / 8;
inline constexpr uint32_t kLanes = 16;  // 32-bit lanes in the widest vector

// A float's key falls as it rises: its bits if the sign is set, else 2^31 minus its bits.
inline constexpr uint32_t kNanKey = 0xffffffff;

// Mask 0 is all clear. Slicing four columns writes bit b of column c to mask 1 + 32 * c + b.
inline constexpr uint32_t kFirstSliced = 1, kFirstFree = kFirstSliced + 4 * 32;

// The kinds of gate. A chain joins two to four masks, with one Step for each after the first. Its
// kind is a 1 followed by its steps as base-4 digits, the first step last.
enum Step : uint32_t { kAnd, kAndNot, kNotAnd, kOr };  // x & y, x & ~y, ~x & y, x | y
inline constexpr uint32_t kSelect = 0;                 // x ? y : z
inline constexpr uint32_t kSelectNot = 1;              // x ? y : ~z
inline constexpr uint32_t kIndex = 2;                  // from four masks, a byte for each row
inline constexpr uint32_t kGateKinds = 2 * 4 * 4 * 4;

// Gates of one kind. Each one's operands are the offsets of its inputs and then of its result.
struct Batch {
  uint32_t kind, n_gates;
};

// Lookups whose sum fits in a byte, and what that sum is multiplied by.
struct Run {
  uint32_t n_lookups;
  uint32_t factor;  // in both halves
};

// Runs whose sum fits in 16 bits, and how far that sum is shifted.
struct Section {
  uint32_t n_runs, shift;
};

// A stage may slice four columns, then runs gates, then adds sections to the scores. Its parts
// follow those of the stage before in the program's arrays.
struct Stage {
  enum Source : uint32_t { kNone, kColumns, kProjected };

  Source source;
  uint32_t first_column;
  uint32_t needed_bytes;  // a bit for each of the four keys' 16 bytes
  uint32_t n_batches, n_sections, n_runs, n_lookups;
};

// Projections go in tiles of kLanes. Each is clamped to the range of its thresholds, counted from
// the bottom of that range, and packed with those of other tiles into 32-bit keys.
struct ProjectionTile {
  int32_t bias[kLanes], shift[kLanes], low[kLanes], high[kLanes];
  uint32_t first_column, first_bit;
};

// The inputs among kLanes neighbouring columns.
struct InputTile {
  float scale[kLanes], step[kLanes];  // 2^exponent and its inverse
  float reach[kLanes];                // a size beyond which every scaled value is clamped
  int32_t low[kLanes], high[kLanes], offset[kLanes], fill[kLanes];
  uint32_t first_column;
};

struct ProjectionProgram {
  const InputTile* inputs;
  const ProjectionTile* tiles;
  const uint32_t* pairs;   // the pairs of neighbouring inputs that have a weight
  const int16_t* weights;  // [tiles, pairs, kLanes, 2]
  uint32_t n_inputs, n_tiles, n_pairs, n_keys;
};

struct Program {
  ProjectionProgram projection;
  const Stage* stages;
  const Batch* batches;
  const uint32_t* operands;
  const Section* sections;
  const Run* runs;
  const uint32_t* lookups;  // offsets into the indices
  const uint8_t* tables;    // for each stage, [outputs, lookups, 16]
  const int32_t* bias;
  uint32_t n_stages, n_outputs;
};

inline constexpr size_t kProjectionRows = 4;  // rows that are projected together

// One block's input and memory. All but `rows` is aligned to 64 bytes.
struct Block {
  const float* const* rows;  // kBlockRows of them, each readable for kLanes floats past its end
  uint8_t* masks;
  uint8_t* indices;
  int16_t* levels;   // [kProjectionRows, n_inputs, kLanes]
  uint32_t* keys;    // [kBlockRows, n_keys]
  int32_t* scores;   // [n_outputs, kBlockRows]
  int32_t* classes;  // [kBlockRows], or null
};

using BlockKernel = void (*)(const Program&, const Block&);

void run_block_baseline(const Program& program, const Block& block);
void run_block_avx2(const Program& program, const Block& block);
void run_block_avx512(const Program& program, const Block& block);

}  // namespace treeattn
