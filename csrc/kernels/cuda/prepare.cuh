// Turns logits into probabilities, in the layouts that the other kernels read.
#pragma once

#include "kernels/cuda/pass.cuh"

namespace treeattn::cuda {

template <class Real>
__device__ __forceinline__ Belief<Real> belief_of(Real logit) {
  const Real odds = exp(-fabs(logit)), likely = 1 / (1 + odds);
  return logit < 0 ? Belief<Real>{likely, odds * likely} : Belief<Real>{odds * likely, likely};
}

// The largest of `count` values, for the whole warp. It ignores NaN.
template <class Real, class Value>
__device__ __forceinline__ Real warp_max(int64_t count, Value value) {
  Real most = -INFINITY;
  for (int64_t i = lane_index(); i < count; i += kWarp) most = fmax(most, value(i));
  return warp_reduce(most, [](Real a, Real b) { return fmax(a, b); });
}

template <class Real>
__device__ __forceinline__ void prepare_slot(const Pass<Real>& p, int64_t slot) {
  const int64_t node = slot / p.slots;
  const int64_t line = p.slot_line(node, int(slot % p.slots));
  const int64_t inputs = node < p.all_nodes() ? p.inputs : 0;
  const auto logit = [&](int64_t i) { return p.select[slot * p.inputs + i]; };

  const Real most = warp_max<Real>(inputs, logit);
  double sum = 0;
  for (int64_t i = lane_index(); i < inputs; i += kWarp) {
    sum += p.ranges && !p.good_range(i) ? Real(NAN) : exp(logit(i) - most);
  }
  sum = warp_sum(sum);
  const Real scale = 1 / Real(sum);
  for (int64_t i = lane_index(); i < p.input_lines(); i += kWarp) {
    p.weights[p.weight_index(line, i)] = i < inputs ? exp(logit(i) - most) * scale : 0;
  }
  if (lane_index() > 0) return;
  p.choices[line] = {};
  if (inputs == 0) return;
  const Belief<Real> negate = belief_of(p.negate[slot]), boundary = belief_of(p.boundary[slot]);
  p.choices[line] = {{negate.no, negate.yes, boundary.no, boundary.yes}};
  p.normalisers[slot] = double(most) + log(Real(sum));
}

// One output of one tree. This is the first half of the logsum: the shift.
template <class Real>
__device__ __forceinline__ void prepare_leaves(const Pass<Real>& p, int64_t column) {
  const int64_t tree = column / p.width, j = column % p.width;
  const int64_t first = tree * p.n_leaves();
  const auto leaf = [&](int64_t l) {
    return j < p.outputs ? p.leaves[(first + l) * p.outputs + j] : 0;
  };
  const auto finite = [](Real value) { return isfinite(value) ? value : 0; };

  const Real highest = finite(warp_max<Real>(p.n_leaves(), leaf));
  const Real lowest = -finite(warp_max<Real>(p.n_leaves(), [&](int64_t l) { return -leaf(l); }));
  for (int64_t l = lane_index(); l < p.n_leaves(); l += kWarp) {
    const int64_t at = (first + l) * p.width + j;
    p.values[at] = p.read == Read::mean ? leaf(l) : exp(leaf(l) - highest);
    if (p.label) p.inverses[at] = exp(lowest - leaf(l));
  }
  if (lane_index() == 0) p.highest[column] = highest, p.lowest[column] = lowest;
}

// One step of one tile. A lane has a row, and reads adjacent inputs.
template <class Real>
__device__ __forceinline__ void prepare_inputs(const Pass<Real>& p, int64_t step) {
  const int64_t row = step / p.steps * kTile + lane_index(), first = step % p.steps * kStep;
  for (int k = 0; k < kStep; ++k) {
    const int64_t i = first + k, line = step * kStep + k;
    const bool exists = row < p.rows && i < p.inputs;
    if (p.certain()) {
      const uint32_t word = __ballot_sync(kAllLanes, exists && p.holds(row, i));
      if (lane_index() == 0) p.bits[line] = word;
    } else {
      const int64_t at = (row * p.inputs + i) * 2;
      const Real logit = exists ? p.real_x()[at + 1] - p.real_x()[at] : 0;
      p.beliefs[line * kTile + lane_index()] = pack(belief_of(logit));
    }
  }
}

// A warp for each of the leaves' `columns`, then for each of the `slots`, then for each step of
// each tile. The longest jobs come first.
template <class Real>
__global__ void prepare(const Pass<Real> p, int64_t columns, int64_t slots) {
  const int64_t slot = warp_index() - columns, step = slot - slots;
  if (slot < 0) {
    prepare_leaves(p, warp_index());
  } else if (step < 0) {
    prepare_slot(p, slot);
  } else if (step < p.tiles * p.steps) {
    prepare_inputs(p, step);
  }
}

}  // namespace treeattn::cuda
