// Linear, filter and pooling stages on the lines of a chunk, which StagedEngine describes.
#pragma once

#include "format/forest.h"
#include "simd/dispatch.h"

namespace treeattn {

inline constexpr size_t kLineStep = 16;    // a line's length is a multiple of the widest vector
inline constexpr size_t kWeightTile = 16;  // outputs whose weights for a term lie together
inline constexpr size_t kSumsAtOnce = 8;   // outputs whose sums stay in registers

struct StageCall {
  const Stage& stage;
  Window window;
  const float* weights;
  const int32_t* bands;  // the weights of each band in turn
  size_t length;         // of a line; 1 for a single row, whose outputs then take the lanes
  const void* from;      // floats if the stage reads the input, and else integers
  int32_t* to;           // which is added to, if the stage adds
  float* levels;     // room for kLineStep rows of the source and one more place, and for a window
  uint32_t* places;  // room for the taps
};

TREEATTN_FOR_EACH_ISA(void run_stage(const StageCall& call);)

// The lines of rows of at least four floats. They repeat the last row up to their length.
TREEATTN_FOR_EACH_ISA(void to_lines(const float* rows, ptrdiff_t row_step, size_t count,
                                    size_t columns, float* lines, size_t length, size_t line_step);)

}  // namespace treeattn
