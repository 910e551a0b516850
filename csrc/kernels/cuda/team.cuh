// The adjacent lanes that share a leaf or a row, for kernels/loss.h.
#pragma once

#include "kernels/cuda/launch.cuh"
#include "kernels/node.h"

namespace treeattn::cuda {

template <class Real>
__device__ __forceinline__ Belief<Real> belief_of(Real logit) {
  const Real odds = exp(-fabs(logit)), likely = 1 / (1 + odds);
  return logit < 0 ? Belief<Real>{likely, odds * likely} : Belief<Real>{odds * likely, likely};
}

// A team that has no work still takes part in the shuffles.
template <class Real>
struct Team {
  int step;
  int64_t first;

  __device__ Team(int64_t outputs, bool works)
      : step(lanes_for(outputs)), first(works ? lane_index() & (step - 1) : outputs) {}

  __device__ Real sum(Real x) const { return warp_sum(x, 1, step); }
  __device__ Real max(Real x) const { return warp_max(x, step); }
  __device__ static Real exp(Real x) { return std::exp(x); }
  __device__ static Real log(Real x) { return std::log(x); }
  __device__ static Real truth(Real logit) { return belief_of(logit).yes; }
};

// Shares the leaves from `first` up to `end` among the block's teams.
template <class Real, class Step>
__device__ __forceinline__ void for_each_team(int64_t outputs, int64_t first, int64_t end,
                                              Step step) {
  const int lanes = lanes_for(outputs);
  for (; first < end; first += blockDim.x / lanes) {
    const int64_t leaf = first + threadIdx.x / lanes;
    step(Team<Real>(outputs, leaf < end), leaf < end ? leaf : first);
  }
}

}  // namespace treeattn::cuda
