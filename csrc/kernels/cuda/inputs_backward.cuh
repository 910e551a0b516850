// From the gradient of the inputs' truth to that of beliefs, or of the positions behind codes.
#pragma once

#include "kernels/cuda/listed_gate.cuh"

namespace treeattn::cuda {

constexpr int kInputThreads = 512;

// A thread has an input and four rows. For codes it leaves the total in the first part's line.
template <class Real>
__global__ void __launch_bounds__(kInputThreads) inputs_backward(const Pass<Real> p) {
  const unsigned blocks = unsigned(ceil_div(p.inputs * kQuads, kInputThreads));
  const int64_t tile = blockIdx.x / blocks, row = threadIdx.x % kQuads * 4;
  const int64_t input = (int64_t{blockIdx.x % blocks} * kInputThreads + threadIdx.x) / kQuads;
  if (input >= p.inputs) return;
  const int64_t at = (tile * p.input_lines() + input) * kTile + row;
  Quad<Real> sum = p.shortlist ? listed_truth(p, tile, input, int(row)) : Quad<Real>{};
  for (int part = 0; !p.shortlist && part < p.truth_parts; ++part) {
    const Quad<Real> q = load_quad(p.truth_grad + part * p.tiles * p.input_lines() * kTile + at);
#pragma unroll
    for (int j = 0; j < 4; ++j) sum.at[j] += q.at[j];
  }
  if (p.certain()) return store_quad(p.truth_grad + at, sum);
  const Quad<Real> packed = load_quad(p.beliefs + at);
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    const int64_t r = tile * kTile + row + j;
    if (r >= p.rows) continue;
    const Belief<Real> x = unpack(packed.at[j]);
    const Real grad = x.no * x.yes * sum.at[j];
    Real* to = p.grad.x + (r * p.inputs + input) * 2;
    to[0] = -grad, to[1] = grad;
  }
}

// A warp for each column of x and tile, and a lane for each row. The whole warp looks for the
// column's thresholds, among 32 inputs at a time.
template <class Real>
__global__ void slopes(const Pass<Real> p) {
  const int64_t tile = warp_index() / p.grad.x_columns, column = warp_index() % p.grad.x_columns;
  const int64_t row = tile * kTile + lane_index();
  if (tile >= p.tiles) return;
  Real sum = 0;
  for (int64_t first = 0; first < p.inputs; first += kWarp) {
    const int64_t own = first + lane_index();
    const bool wanted =
        own < p.inputs && p.ranges[3 * own] == column && p.ranges[3 * own + 2] == 255;
    for (uint32_t found = __ballot_sync(kAllLanes, wanted); found; found &= found - 1) {
      const int64_t i = first + __ffs(found) - 1, line = tile * p.input_lines() + i;
      const auto holds = [&](int offset) { return p.bits[line + offset] >> lane_index() & 1; };
      const bool next_to_code =
          holds(0) ? !p.ascends(i) || !holds(1) : !p.ascends(i - 1) || holds(-1);
      if (next_to_code) sum += p.truth_grad[line * kTile + lane_index()];
    }
  }
  if (row < p.rows) p.grad.x[row * p.grad.x_columns + column] = sum / 2;
}

}  // namespace treeattn::cuda
