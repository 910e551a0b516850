// Adds up the copies of the sums over rows, in a fixed order.
#pragma once

#include "kernels/cuda/pass.cuh"

namespace treeattn::cuda {

constexpr int kSumThreads = 512;

// A block takes `span` adjacent elements, and its other threads share out their parts.
template <class Real>
struct Sum {
  Parts<Real> parts;
  Real* totals;
  int span = kSumThreads;
  int64_t blocks;

  Sum(const Parts<Real>& parts, Real* totals) : parts(parts), totals(totals) {
    while (span > 8 && parts.count > 4 * kSumThreads / span) span /= 2;
    blocks = ceil_div(parts.size, span);
  }
};

// The grid has the blocks of each sum in turn.
template <class Real>
__global__ void sum_parts(const Sum<Real> a, const Sum<Real> b, const Sum<Real> c,
                          const Sum<Real> d) {
  Sum<Real> s = a;
  int64_t block = blockIdx.x;
  if (block >= s.blocks) block -= s.blocks, s = b;
  if (block >= s.blocks) block -= s.blocks, s = c;
  if (block >= s.blocks) block -= s.blocks, s = d;

  double* sums = reinterpret_cast<double*>(block_memory);
  const int thread = int(threadIdx.x), sharers = kSumThreads / s.span;
  const int64_t i = block * s.span + thread % s.span;
  double sum = 0;
  if (i < s.parts.size) {
#pragma unroll 4
    for (int part = thread / s.span; part < s.parts.count; part += sharers) sum += s.parts[part][i];
  }
  sums[thread] = sum;
  __syncthreads();
  if (thread >= s.span || i >= s.parts.size) return;
  for (int other = thread + s.span; other < kSumThreads; other += s.span) sum += sums[other];
  s.totals[i] = Real(sum);
}

}  // namespace treeattn::cuda
