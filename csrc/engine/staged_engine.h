// Any list of stages on many rows. A chunk of rows goes through them together, with the rows in the
// lanes of vectors: each value of a map has a line, with that value for all rows of the chunk.
#pragma once

#include <functional>
#include <memory>

#include "engine/forest_engine.h"
#include "engine/stage_kernel.h"

namespace treeattn {

class StagedEngine {
 public:
  explicit StagedEngine(const Network& network);

  const ForestEngine& forest(size_t stage) const { return *steps_[stage].forest; }

  // Calls visit(index, scores) for each row.
  void run(const Rows& rows, int threads,
           const std::function<void(size_t, const int32_t*)>& visit) const;

 private:
  struct Step {
    const Stage& stage;
    Window window;
    std::vector<float> weights;  // [tiles of outputs, terms, kWeightTile]
    std::vector<int32_t> bands;
    std::unique_ptr<ForestEngine> forest;
  };
  class Chunk;

  const Network& network_;
  Isa isa_ = active_isa();
  std::vector<Step> steps_;
  size_t widest_;  // map
  bool has_trees_ = false;
  double cycles_ = 0;  // for a row
};

}  // namespace treeattn
