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

#include "simd/dispatch.h"

namespace treeattn {

inline constexpr size_t kBlockRows = 512;
inline constexpr size_t kMaskBytes = kBlockRows / 8;
inline constexpr size_t kWidest = 64;  // bytes in a vector
inline constexpr uint32_t kQuad = 4;   // neighbouring columns that are read together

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
struct ByteSum {
  uint32_t n_lookups;
  uint32_t factor;  // in both halves
};

// Runs whose sum fits in 16 bits, and how far that sum is shifted.
struct Section {
  uint32_t n_runs, shift;
};

// A phase may slice four columns, four verdicts or 16 planes, then runs gates, then adds sections
// to the scores. Its parts follow those of the phase before in the program's arrays.
struct Phase {
  enum Source : uint32_t { kNone, kColumns, kCompared, kProjected };

  Source source;
  uint32_t first;         // column, verdict or plane
  uint32_t needed_bytes;  // a bit for each of the 16 bytes of the four keys, or for each plane
  uint32_t n_batches, n_sections, n_runs, n_lookups;
  uint32_t first_output = 0, n_outputs = 0;  // that the sections add to
};

// A column that the projection reads. Its levels here still include the offset.
struct ProjectedColumn {
  float scale, step;  // 2^exponent and its inverse
  float reach;        // a size beyond which every scaled value is clamped
  int32_t low, high, fill;
};

// Its levels become two pairs of unsigned bytes.
struct Quad {
  ProjectedColumn inputs[kQuad];
  uint32_t centres[2];  // what moves a word of two rows' pairs into that range
  uint32_t first_column, n_pairs;
};

inline constexpr size_t kTile = 4;  // projections that are summed together

// A pair of levels, and for each projection of a tile its two weights, twice over.
struct Term {
  uint32_t pair;
  int8_t weights[kTile][4];
};

// Terms whose sum, from `start` on, stays within 16 unsigned bits.
struct Stretch {
  uint32_t start[kTile];  // in both halves
  uint32_t n_terms;
};

// A projection's field is clamp((bias + stretches) >> shift, low, high) - low. In a narrow tile it
// is (clamp(stretch, low, high) - low) >> shift, in 16 bits. Fields fill planes of a byte a row.
struct Tile {
  uint32_t bias[kTile];
  int32_t shift[kTile], low[kTile], high[kTile];
  uint32_t n_stretches, field_bits;  // 4, 8, 16, 24 or 32
  bool narrow;
};

// The first tiles give the ramps' heights, as bytes. The last ones weigh those, and have no fields.
struct ProjectionProgram {
  const Quad* quads;
  const Tile* tiles;
  const Stretch* stretches;
  const Term* terms;
  uint32_t n_quads, n_tiles, n_ramp_tiles, n_outputs, ramp_scale;
};

inline constexpr uint32_t kWindow = kWidest / 4;

// A condition for each of kWindow neighbouring columns, which is tested before slicing. That suits
// wide rows with few conditions to a column. Each 32 comparisons fill kWindow words, or verdicts,
// with a set bit where a condition fails: where key - low > span, as signed numbers.
struct Comparison {
  uint32_t low[kWindow], span[kWindow];
  uint32_t first_column;
};

struct Program {
  ProjectionProgram projection;
  const Comparison* comparisons;
  const Phase* phases;
  const Batch* batches;
  const uint32_t* operands;
  const Section* sections;
  const ByteSum* runs;
  const uint32_t* lookups;  // offsets into the indices
  const uint8_t* tables;    // for each phase, [outputs, lookups, 16]
  const int32_t* bias;
  uint32_t n_comparisons, n_verdicts, n_phases, n_outputs;
};

// One block's input and memory. All but the rows is aligned to 64 bytes.
struct Block {
  const float* const* rows;  // kBlockRows of them, each readable for kWindow floats past its end
  const char *upcoming, *upcoming_end;  // rows to fetch into the cache meanwhile
  uint8_t* masks;
  uint8_t* indices;
  uint8_t* levels;     // [n_quads or n_ramp_tiles, 4, kWidest]
  uint8_t* planes;     // [n_planes, kBlockRows]
  uint32_t* verdicts;  // [kBlockRows, n_verdicts]
  int32_t* scores;     // [n_outputs, kBlockRows]
  int32_t* classes;    // [kBlockRows], or null
};

using BlockKernel = void (*)(const Program&, const Block&);

TREEATTN_FOR_EACH_ISA(void run_block(const Program& program, const Block& block);)

}  // namespace treeattn
