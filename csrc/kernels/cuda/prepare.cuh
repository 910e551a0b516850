// Turns logits into probabilities, in the layouts that the other kernels read.
#pragma once

#include "kernels/cuda/pass.cuh"
#include "kernels/cuda/team.cuh"

namespace treeattn::cuda {

// The logarithm of the least sum that the true halves alone may give to a caller that averages.
// Tensor cores leave it an absolute error of up to 1e-5.
constexpr double kLeastCoarseLog = -7;

// The slots of the nodes that pad the last group have no choices.
template <class Real>
__device__ __forceinline__ void prepare_slot(const Pass<Real>& p, int64_t slot) {
  const int64_t node = slot / p.slots, line = p.slot_line(node, int(slot % p.slots));
  const int64_t count = node < p.all_nodes() ? p.n_choices() : 0;
  const Real* logits = p.select + slot * count;
  const auto input = [&](int64_t j) { return p.shortlist ? p.shortlist[slot * count + j] : j; };
  const auto exists = [&](int64_t j) { return uint64_t(input(j)) < uint64_t(p.inputs); };

  Real most = -INFINITY;
  for (int64_t j = lane_index(); j < count; j += kWarp) most = fmax(most, logits[j]);
  most = warp_max(most);
  double sum = 0;
  for (int64_t j = lane_index(); j < count; j += kWarp) {
    const bool good = exists(j) && (!p.ranges || p.good_range(input(j)));
    sum += good ? exp(logits[j] - most) : Real(NAN);
  }
  sum = warp_sum(sum);
  const Real scale = 1 / Real(sum);
  for (int64_t j = lane_index(); j < p.slot_width(); j += kWarp) {
    const int64_t at = p.shortlist ? slot * p.slot_width() + j : p.weight_index(line, j);
    p.weights[at] = j < count ? exp(logits[j] - most) * scale : 0;
    if (p.shortlist) p.places[at] = j < count && exists(j) ? int32_t(input(j)) : 0;
  }
  if (lane_index() > 0) return;
  p.choices[line] = {};
  if (count == 0) return;
  const Belief<Real> negate = belief_of(p.negate[slot]), boundary = belief_of(p.boundary[slot]);
  p.choices[line] = {{negate.no, negate.yes, boundary.no, boundary.yes}};
  p.normalisers[slot] = double(most) + log(Real(sum));
}

// This is the first half of the logsum: the shift. A few lanes share each output.
template <class Real>
__device__ __forceinline__ void prepare_leaves(const Pass<Real>& p, int64_t tree) {
  const LossSteps<Real>& o = p.objective;
  const int64_t count = p.n_leaves(), first = tree * count;
  if (p.has_loss()) {
    for_each_team<Real>(o.outputs, first, first + count, [&](const Team<Real>& team, int64_t l) {
      o.tabulate(team, o.leaves + l * o.outputs, o.centre_of(l), p.loss.state + l * o.width);
    });
    __syncthreads();
  }
  const int lanes = lanes_for(kPrepareThreads / p.width), own = lane_index() & (lanes - 1);
  const auto finite = [](Real value) { return isfinite(value) ? value : 0; };
  bool steep = false;
  for (int start = 0; start < p.width; start += kPrepareThreads / lanes) {
    const int j = start + int(threadIdx.x) / lanes;
    const auto leaf = [&](int64_t l) {
      return j < p.outputs ? p.leaves[(first + l) * p.outputs + j] : 0;
    };
    Real highest = -INFINITY, lowest = INFINITY;
#pragma unroll 4
    for (int64_t l = own; l < count; l += lanes)
      highest = fmax(highest, leaf(l)), lowest = fmin(lowest, leaf(l));
    highest = warp_max(highest, lanes), lowest = -warp_max(-lowest, lanes);
    steep |= !((p.label ? 2 : 1) * (lowest - highest) >= Real(kLeastCoarseLog));
    highest = finite(highest), lowest = finite(lowest);
    if (j >= p.width) continue;
    for (int64_t l = own; l < count; l += lanes) {
      const int64_t at = (first + l) * p.width + j;
      p.values[at] = p.read == Read::mean ? leaf(l) : exp(leaf(l) - highest);
      if (p.label) p.inverses[at] = exp(lowest - leaf(l));
    }
    if (p.read == Read::mean) highest = p.has_loss() && j < o.outputs ? o.centre_of(first)[j] : 0;
    if (own == 0) p.highest[tree * p.width + j] = highest, p.lowest[tree * p.width + j] = lowest;
  }
  const uint32_t any = __ballot_sync(kAllLanes, steep);
  if (lane_index() == 0) p.steep[warp_index()] = any;
}

// A lane has an input, and goes through the rows of a tile.
template <class Real>
__device__ __forceinline__ void prepare_inputs(const Pass<Real>& p, int64_t tile, int64_t i) {
  if (i >= p.input_lines()) return;
  const int64_t line = tile * p.input_lines() + i, first = tile * kTile;
  const int rows = i >= p.inputs ? 0 : p.rows - first < kTile ? int(p.rows - first) : kTile;
  if (p.certain()) {
    const Span span = rows ? p.span_of(i) : Span{};
    uint32_t word = 0;
#pragma unroll 8
    for (int r = 0; r < rows; ++r) word |= uint32_t(p.holds(first + r, span)) << r;
    p.bits[line] = word;
    return;
  }
#pragma unroll 2
  for (int r = 0; r < kTile; r += 4) {
    Quad<Real> logits{};
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const int64_t at = ((first + r + j) * p.inputs + i) * 2;
      if (r + j < rows) logits.at[j] = p.real_x()[at + 1] - p.real_x()[at];
    }
#pragma unroll
    for (int j = 0; j < 4; ++j) logits.at[j] = pack(belief_of(logits.at[j]));
    store_quad(p.beliefs + line * kTile + r, logits);
  }
}

// A block for each of the `trees`, then a warp for each of the `slots`, then for each 32 inputs of
// each tile. All clear the flags.
template <class Real>
__global__ void __launch_bounds__(kPrepareThreads)
    prepare(const Pass<Real> p, int64_t trees, int64_t slots) {
  for (int64_t i = thread_index(); i < p.tiles * p.trees; i += int64_t{gridDim.x} * blockDim.x)
    p.flags[i] = 0;
  if (thread_index() == 0) *p.any_flag = *p.arrivals = 0;
  const int64_t slot = warp_index() - trees * kPrepareWarps, span = slot - slots;
  const int64_t spans = ceil_div(p.inputs, kWarp);
  if (slot < 0) {
    prepare_leaves(p, blockIdx.x);
  } else if (span < 0) {
    prepare_slot(p, slot);
  } else if (span < p.tiles * spans) {
    prepare_inputs(p, span / spans, span % spans * kWarp + lane_index());
  }
}

}  // namespace treeattn::cuda
