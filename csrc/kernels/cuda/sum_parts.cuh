// Adds up the copies of the sums over rows, in a fixed order, and takes a loss's last steps.
#pragma once

#include <algorithm>

#include "kernels/cuda/pass.cuh"
#include "kernels/cuda/team.cuh"

namespace treeattn::cuda {

constexpr int kSumThreads = 512;

// A block takes `span` adjacent elements at a time, and its other threads share out their parts.
// In all it takes `stride` of them, a multiple of `together`.
template <class Real>
struct Sum {
  Parts<Real> parts;
  Real* totals;
  int span = kSumThreads;
  int64_t stride, blocks;

  Sum(const Parts<Real>& parts, Real* totals, int64_t together = 1) : parts(parts), totals(totals) {
    while (span > 8 && parts.count > 4 * kSumThreads / span) span /= 2;
    stride = std::max<int64_t>(span / together, 1) * together;
    blocks = ceil_div(parts.size, stride);
  }
};

// The last block to arrive adds up what all have left in `terms`.
template <class Real>
__device__ __forceinline__ void finish_loss(const Pass<Real>& p) {
  unsigned earlier = 0;
  if (threadIdx.x == 0) {
    __threadfence();
    earlier = atomicAdd(p.arrivals, 1u);
    __threadfence();
  }
  if (__shfl_sync(kAllLanes, earlier, 0) + 1 < gridDim.x) return;
  const volatile Real* terms = p.terms;
  double sum = 0;
#pragma unroll 8
  for (int64_t i = lane_index(); i < kTile + p.objective.all_leaves; i += kWarp) sum += terms[i];
  sum = warp_sum(sum);
  if (threadIdx.x > 0) return;
  *p.result.out = p.rows ? Real(sum) : Real(NAN);
  p.objective.keep_sharpness();
}

// The grid has the blocks of each sum in turn. The last sum is that of the leaves.
template <class Real>
__global__ void __launch_bounds__(kSumThreads)
    sum_parts(const Pass<Real> p, const Sum<Real> a, const Sum<Real> b, const Sum<Real> c,
              const Sum<Real> leaves) {
  Sum<Real> s = a;
  int64_t block = blockIdx.x;
  if (block >= s.blocks) block -= s.blocks, s = b;
  if (block >= s.blocks) block -= s.blocks, s = c;
  const bool of_table = block >= s.blocks && p.has_loss();
  if (block >= s.blocks) block -= s.blocks, s = leaves;

  const LossSteps<Real>& o = p.objective;
  double* sums = reinterpret_cast<double*>(block_memory);
  const int thread = int(threadIdx.x), sharers = kSumThreads / s.span;
  const int64_t first = block * s.stride;
  const int64_t end = first + s.stride < s.parts.size ? first + s.stride : s.parts.size;
  for (int64_t start = first; start < end; start += s.span) {
    const int64_t i = start + (thread & (s.span - 1));
    double sum = 0;
#pragma unroll 4
    for (int part = thread / s.span; i < end && part < s.parts.count; part += sharers)
      sum += s.parts[part][i];
    sums[thread] = sum;
    __syncthreads();
    if (thread < s.span && i < end) {
      for (int other = thread + s.span; other < kSumThreads; other += s.span) sum += sums[other];
      if (of_table && !p.backward)
        sum *= o.grad_share[i] = o.imbalance(Team<Real>(1, true), Real(sum));
      s.totals[i] = Real(sum);
    }
    __syncthreads();
  }
  if (p.has_loss() && !p.backward && thread < kWarp) finish_loss(p);
  if (!of_table || !p.backward) return;
  for_each_team<Real>(o.outputs, first / o.width, end / o.width, [&](auto team, int64_t l) {
    o.tabulate_backward(team, o.leaves + l * o.outputs, o.centre_of(l), s.totals + l * o.width,
                        p.grad.leaves + l * o.outputs);
  });
}

}  // namespace treeattn::cuda
