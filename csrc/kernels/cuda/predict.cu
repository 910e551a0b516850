// A launch for each stage, in which a thread runs the loader's code for one position of one row.
#include "kernels/cuda/predict.h"

#include <algorithm>
#include <cstring>

#include "kernels/cuda/launch.cuh"

namespace treeattn::cuda {
namespace {

constexpr int kThreads = 128;      // of a block
constexpr int kPieceWords = 1000;  // a kernel's arguments may take 4 KiB

struct Piece {
  uint32_t words[kPieceWords];
};

__global__ void store_piece(const Piece piece, uint32_t* to, int words) {
  if (thread_index() < words) to[thread_index()] = piece.words[thread_index()];
}

// The bytes travel as arguments of kernels. Unlike a copy from pageable memory, a launch never
// waits for the stream, and a CUDA graph that captures it keeps no pointer to the host.
const uint8_t* upload(const Model& model, const Device& device) {
  auto* copy = static_cast<uint32_t*>(device.allocate(4 * ceil_div(model.nbytes, 4)));
  for (size_t first = 0; first < model.nbytes; first += sizeof(Piece)) {
    const size_t bytes = std::min(model.nbytes - first, sizeof(Piece));
    const int words = int(ceil_div(bytes, 4));
    Piece piece{};
    std::memcpy(piece.words, model.data + first, bytes);
    launch(device, "copying the model", store_piece, threads_for(words, kWarp), piece,
           copy + first / 4, words);
  }
  return reinterpret_cast<const uint8_t*>(copy);
}

// A stage's arrays for some rows.
struct Chunk {
  const uint8_t* data;
  int64_t rows;
  const float* from;
  int32_t* to;
  int32_t* sums;  // null if they are in shared memory
};

// The count is odd, so that the lanes use different banks.
__host__ __device__ int sums_per_thread(const PackedStage& stage) {
  return int(stage.n_sums()) | 1;
}

__global__ void run_stage(const PackedStage stage, const Chunk chunk) {
  const int64_t positions = stage.window.positions(), row = thread_index() / positions;
  if (row >= chunk.rows) return;
  int32_t* sums =
      chunk.sums ? chunk.sums + thread_index() * sums_per_thread(stage)
                 : reinterpret_cast<int32_t*>(block_memory) + threadIdx.x * sums_per_thread(stage);
  stage.run(chunk.data, chunk.from + row * stage.source.size(),
            uint32_t(thread_index() % positions), sums, chunk.to + row * stage.target().size());
}

}  // namespace

void predict(const Model& model, const float* rows, int64_t n_rows, int32_t* scores,
             const Device& device) {
  if (n_rows == 0) return;
  const auto shared_bytes = [](const PackedStage& stage) {
    return sizeof(int32_t) * kThreads * sums_per_thread(stage);
  };
  size_t passed = 0, sums = 0;  // the most words for a row
  model.for_each_stage([&](const PackedStage& stage) {
    if (!stage.adds) passed = std::max<size_t>(passed, stage.target().size());
    if (shared_bytes(stage) <= device.shared_bytes) return;
    sums = std::max(sums, size_t{stage.window.positions()} * sums_per_thread(stage));
  });
  const size_t row_bytes = sizeof(int32_t) * (2 * passed + sums);
  const int64_t step =
      row_bytes ? std::clamp<int64_t>(device.chunk_bytes / row_bytes, 1, n_rows) : n_rows;
  const auto allocate = [&](size_t words) {
    return static_cast<int32_t*>(words ? device.allocate(sizeof(int32_t) * step * words) : nullptr);
  };
  int32_t *latest = allocate(passed), *next = allocate(passed), *spilled = allocate(sums);
  const uint8_t* data = upload(model, device);
  check(cudaMemsetAsync(scores, 0, sizeof(int32_t) * n_rows * model.n_outputs,
                        static_cast<cudaStream_t>(device.stream)),
        "clearing the scores");
  for (int64_t first = 0; first < n_rows; first += step) {
    model.for_each_stage([&](const PackedStage& stage) {
      const bool shared = shared_bytes(stage) <= device.shared_bytes;
      const Chunk chunk{data, std::min(step, n_rows - first),
                        stage.reads_input ? rows + first * model.n_columns
                                          : reinterpret_cast<const float*>(latest),
                        stage.adds ? scores + first * model.n_outputs : next,
                        shared ? nullptr : spilled};
      const int64_t blocks = ceil_div(chunk.rows * stage.window.positions(), kThreads);
      launch(device, "predicting", run_stage, {blocks, kThreads, shared ? shared_bytes(stage) : 0},
             stage, chunk);
      if (!stage.adds) std::swap(latest, next);
    });
  }
}

}  // namespace treeattn::cuda
