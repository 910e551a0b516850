// Linear and pooling stages on the lines of a chunk, which StagedEngine describes.
#pragma once

#include "format/forest.h"
#include "simd/dispatch.h"

namespace treeattn {

inline constexpr size_t kLineStep = 16;   // a line's length is a multiple of the widest vector
inline constexpr size_t kSumsAtOnce = 8;  // outputs whose sums stay in registers

struct StageCall {
  const Stage& stage;
  Window window;
  const float* weights;
  size_t length;     // of a line
  const void* from;  // floats if the stage reads the input, and else integers
  int32_t* to;       // which is added to, if the stage adds
  float* levels;     // room for kLineStep rows of the source, and of one more place
  uint32_t* places;  // room for the taps
};

TREEATTN_FOR_EACH_ISA(void run_stage(const StageCall& call);)

}  // namespace treeattn
