// From the trees' totals to the outputs, or on to each row's cost.
#pragma once

#include "kernels/cuda/pass.cuh"
#include "kernels/cuda/team.cuh"

namespace treeattn::cuda {

// The sum of an output over every `step`-th tree from `tree` up to `end`.
template <class Real>
__device__ __forceinline__ double sum_outputs(const Pass<Real>& p, int64_t row, int j, int64_t tree,
                                              int64_t end, int step) {
  const int half = p.variance && j >= p.outputs / 2 ? int(p.outputs / 2) : 0;
  const int label = p.label ? int(p.label_of(row)) : 0;
  const bool any_flag = *p.any_flag;
  const Real* total = p.sums_of(0, row, tree) + j;
  double sum = 0;
#pragma unroll 4
  for (; tree < end; tree += step, total += int64_t{step} * kTile * p.width) {
    const int64_t first = tree * p.width;
    Real out = p.read == Read::mean ? *total : log(*total);
    if (half) out -= total[-half] * total[-half];
    double own = double(out) + p.highest[first + j];
    if (p.label) own -= p.lowest[first + label];
    if (any_flag && p.flagged(row, tree)) own = p.exact[(row * p.trees + tree) * p.outputs + j];
    sum += own;
  }
  return sum;
}

// `lanes` adjacent lanes, a power of two, share the trees of each output.
template <class Real>
__global__ void write_outputs(const Pass<Real> p, int lanes) {
  const int64_t output = thread_index() >> (31 - __clz(lanes));
  const int64_t j = output % p.outputs, place = output / p.outputs;
  const int64_t row = p.join ? place : place / p.trees, first = p.join ? 0 : place % p.trees;
  const int own = lane_index() & (lanes - 1);
  const int64_t end = p.join ? p.trees : first + 1;
  const double part = row < p.rows ? sum_outputs(p, row, int(j), first + own, end, lanes) : 0;
  const double sum = warp_sum(part, 1, lanes);
  if (row < p.rows && own == 0) p.result.out[output] = Real(sum);
}

// Each row of the tiles has `teams` adjacent teams, which share the trees. The first goes on.
template <class Real>
__global__ void write_costs(const Pass<Real> p, int teams) {
  const LossSteps<Real>& o = p.objective;
  const int v = int(o.outputs), size = lanes_for(v), lanes = size * teams;
  const int64_t row = thread_index() >> (31 - __clz(lanes));
  const int own = (lane_index() & (lanes - 1)) / size;
  const bool exists = row < p.rows;
  const int64_t in_batch = exists ? p.first_row + row : 0;
  Real* out = o.grad_out + in_batch * o.width;
  for (int half = 0; half < o.width; half += v) {
    for (int first = 0; first < v; first += size) {
      const int j = first + (lane_index() & (size - 1));
      const double part = exists && j < v ? sum_outputs(p, row, half + j, own, p.trees, teams) : 0;
      const double sum = warp_sum(part, size, lanes);
      if (exists && j < v && own == 0) out[half + j] = Real(sum);
    }
  }
  const int64_t label = o.label && exists ? o.label[in_batch] : 0;
  const Real weight = p.row_weight * (p.loss.weight && exists ? p.loss.weight[in_batch] : 1);
  const Real* target = o.label ? nullptr : p.loss.target + in_batch * v;
  const Real cost = o.cost(Team<Real>(v, exists && own == 0), out, target, Real(label), weight);
  if ((lane_index() & (lanes - 1)) == 0 && row < p.tiles * kTile)
    p.add(p.costs[row / kTile][row % kTile], uint64_t(label) < uint64_t(v) ? cost : Real(NAN));
}

}  // namespace treeattn::cuda
