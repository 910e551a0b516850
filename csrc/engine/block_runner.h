// One thread's memory for running a plan, and the step from a range of rows to a Block.
#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "engine/plan.h"

namespace treeattn {

class BlockRunner {
 public:
  BlockRunner(const Plan& plan, BlockKernel kernel, size_t n_columns, bool with_classes)
      : program_(plan.program()),
        kernel_(kernel),
        n_columns_(n_columns),
        masks_(plan.n_masks * kMaskBytes),
        indices_(plan.n_indices * kBlockRows),
        levels_(kProjectionRows * plan.inputs.size() * kLanes),
        keys_(kBlockRows * plan.n_keys),
        scores_(kBlockRows * plan.bias.size()),
        classes_(kBlockRows),
        with_classes_(with_classes) {}

  // Runs `count` rows, from 1 to kBlockRows, of which `remaining` or more may be read.
  void run(const float* rows, size_t count, size_t remaining) {
    const float* pointers[kBlockRows];
    const size_t overhang = (kLanes + n_columns_ - 1) / std::max<size_t>(n_columns_, 1);
    const size_t direct = std::min(count, remaining - std::min(remaining, overhang));
    for (size_t r = 0; r < direct; ++r) pointers[r] = rows + r * n_columns_;
    if (direct < count) {  // vector loads would run past the caller's last rows
      tail_.assign(rows + direct * n_columns_, rows + count * n_columns_);
      tail_.resize(tail_.size() + kLanes);
    }
    for (size_t r = direct; r < count; ++r) pointers[r] = &tail_[(r - direct) * n_columns_];
    std::fill(pointers + count, pointers + kBlockRows, direct > 0 ? rows : tail_.data());
    kernel_(program_, {pointers, masks_.get(), indices_.get(), levels_.get(), keys_.get(),
                       scores_.get(), with_classes_ ? classes_.get() : nullptr});
  }

  void copy_classes(size_t count, int32_t* out) const { std::copy_n(classes_.get(), count, out); }

  void copy_scores(size_t count, int32_t* out) const {
    const size_t outputs = program_.n_outputs;
    const int32_t* scores = scores_.get();
    if (outputs == 1) std::copy_n(scores, count, out);
    for (size_t first = 0; outputs > 1 && first < count; first += kLanes) {
      const size_t end = std::min(first + kLanes, count);
      for (size_t v = 0; v < outputs; ++v) {
        for (size_t r = first; r < end; ++r) out[r * outputs + v] = scores[v * kBlockRows + r];
      }
    }
  }

 private:
  // Uninitialised, and aligned to a cache line.
  template <typename T>
  class Buffer {
   public:
    explicit Buffer(size_t count) : lines_(new Line[count * sizeof(T) / sizeof(Line) + 1]) {}
    T* get() const { return reinterpret_cast<T*>(lines_.get()); }

   private:
    struct alignas(64) Line {
      unsigned char bytes[64];
    };
    std::unique_ptr<Line[]> lines_;
  };

  Program program_;
  BlockKernel kernel_;
  size_t n_columns_;
  Buffer<uint8_t> masks_, indices_;
  Buffer<int16_t> levels_;
  Buffer<uint32_t> keys_;
  Buffer<int32_t> scores_, classes_;
  bool with_classes_;
  std::vector<float> tail_;
};

}  // namespace treeattn
