// Each thread runs the header's walk for one row.
#include "kernels/cuda/predict.h"

#include <algorithm>
#include <cstring>

#include "kernels/cuda/launch.cuh"

namespace treeattn::cuda {
namespace {

constexpr int kRows = 128;         // of a block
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

// A row's scores and projections. The count is odd, so that the lanes use different banks.
__host__ __device__ int sums_per_row(const Model& model) {
  return int(model.n_outputs + model.n_projections) | 1;
}

__global__ void score_in_shared(const Model model, const float* rows, int64_t n_rows,
                                int32_t* scores) {
  int32_t* sums = reinterpret_cast<int32_t*>(block_memory);
  const int stride = sums_per_row(model), outputs = int(model.n_outputs);
  if (thread_index() < n_rows) {
    int32_t* own = sums + threadIdx.x * stride;
    model.score(rows + thread_index() * model.n_columns, own, own + outputs);
  }
  __syncthreads();
  const int64_t first = int64_t{blockIdx.x} * kRows;
  for (int i = int(threadIdx.x); i < kRows * outputs && first + i / outputs < n_rows; i += kRows) {
    scores[first * outputs + i] = sums[i / outputs * stride + i % outputs];
  }
}

__global__ void score_in_global(const Model model, const float* rows, int64_t n_rows,
                                int32_t* scores, int32_t* projected) {
  const int64_t row = thread_index();
  if (row >= n_rows) return;
  model.score(rows + row * model.n_columns, scores + row * model.n_outputs,
              projected + row * model.n_projections);
}

}  // namespace

void predict(Model model, const float* rows, int64_t n_rows, int32_t* scores,
             const Device& device) {
  if (n_rows == 0) return;
  model.data = upload(model, device);
  const size_t shared_bytes = sizeof(int32_t) * kRows * sums_per_row(model);
  if (shared_bytes <= device.shared_bytes) {
    return launch(device, "predicting", score_in_shared,
                  {ceil_div(n_rows, kRows), kRows, shared_bytes}, model, rows, n_rows, scores);
  }
  const size_t row_bytes = sizeof(int32_t) * std::max(model.n_projections, 1u);
  const int64_t chunk = std::clamp<int64_t>(device.chunk_bytes / row_bytes, 1, n_rows);
  auto* projected = static_cast<int32_t*>(device.allocate(chunk * row_bytes));
  for (int64_t first = 0; first < n_rows; first += chunk) {
    const int64_t count = std::min(chunk, n_rows - first);
    launch(device, "predicting", score_in_global, threads_for(count, kRows), model,
           rows + first * model.n_columns, count, scores + first * model.n_outputs, projected);
  }
}

}  // namespace treeattn::cuda
