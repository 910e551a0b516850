// One thread's memory for running a plan, and the step from a range of rows to a Block.
#pragma once

#include <algorithm>
#include <memory>

#include "engine/plan.h"
#include "engine/row_reader.h"

namespace treeattn {

class BlockRunner {
 public:
  BlockRunner(const Plan& plan, BlockKernel kernel, bool with_classes)
      : program_(plan.program()),
        kernel_(kernel),
        masks_(plan.n_masks * kMaskBytes),
        indices_(plan.n_indices * kBlockRows),
        levels_(std::max<size_t>(plan.quads.size(), plan.n_ramp_tiles) * 4 * kWidest),
        planes_(kBlockRows * plan.n_planes),
        verdicts_(kBlockRows * plan.n_verdicts()),
        scores_(kBlockRows * plan.bias.size()),
        classes_(kBlockRows),
        with_classes_(with_classes) {}

  // Runs `count` rows, from 1 to kBlockRows.
  void run(RowReader& reader, size_t first, size_t count) {
    const float* pointers[kBlockRows];
    reader.read(first, count, kWindow, pointers);
    std::fill(pointers + count, pointers + kBlockRows, pointers[0]);
    const auto [upcoming, end] = reader.upcoming(first, count);
    kernel_(program_,
            {pointers, upcoming, end, masks_.get(), indices_.get(), levels_.get(), planes_.get(),
             verdicts_.get(), scores_.get(), with_classes_ ? classes_.get() : nullptr});
  }

  const int32_t* classes() const { return classes_.get(); }

  // Writes convert(score, output) to out, which is [count, outputs].
  template <typename Out, typename Convert>
  void copy_scores(size_t count, Out* out, Convert convert) const {
    const size_t outputs = program_.n_outputs;
    const int32_t* scores = scores_.get();
    for (size_t r = 0; outputs == 1 && r < count; ++r) out[r] = convert(scores[r], 0);
    for (size_t first = 0; outputs > 1 && first < count; first += kCopiedRows) {
      const size_t end = std::min(first + kCopiedRows, count);
      for (size_t v = 0; v < outputs; ++v) {
        for (size_t r = first; r < end; ++r) {
          out[r * outputs + v] = convert(scores[v * kBlockRows + r], v);
        }
      }
    }
  }

 private:
  static constexpr size_t kCopiedRows = 16;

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
  Buffer<uint8_t> masks_, indices_, levels_, planes_;
  Buffer<uint32_t> verdicts_;
  Buffer<int32_t> scores_, classes_;
  bool with_classes_;
};

}  // namespace treeattn
