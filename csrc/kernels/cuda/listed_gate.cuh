// The gate of slots that have shortlists. A thread has a node and four rows of a tile, so eight
// lanes read an input's line together. gate_backward.cuh has the formulas of the gradients.
#pragma once

#include "kernels/cuda/gate.cuh"

namespace treeattn::cuda {

constexpr int kQuads = kTile / 4;
constexpr int kListedThreads = kGroup * kQuads;

// Four rows of a tile's inputs.
template <bool kCertain, class Real>
class QuadInputs {
 public:
  __device__ QuadInputs(const Pass<Real>& p, int64_t tile, int row) : row_(row) {
    if constexpr (kCertain) bits_ = p.bits + tile * p.input_lines();
    if constexpr (!kCertain) beliefs_ = p.beliefs + tile * p.input_lines() * kTile + row;
  }

  // y += weight * x, for each row.
  __device__ __forceinline__ void add(int32_t input, Real weight, Quad<Belief<Real>>& y) const {
    each_row(
        input, [&](int j) { y.at[j].no += weight; }, [&](int j) { y.at[j].yes += weight; },
        [&](int j, Belief<Real> x) { y.at[j].no += weight * x.no, y.at[j].yes += weight * x.yes; });
  }

  __device__ __forceinline__ Real dot(int32_t input, const Quad<Belief<Real>>& pulls) const {
    Real sum = 0;
    each_row(
        input, [&](int j) { sum += pulls.at[j].no; }, [&](int j) { sum += pulls.at[j].yes; },
        [&](int j, Belief<Real> x) {
          sum = sum + pulls.at[j].no * x.no + pulls.at[j].yes * x.yes;
        });
    return sum;
  }

 private:
  template <class No, class Yes, class Soft>
  __device__ __forceinline__ void each_row(int32_t input, No no, Yes yes, Soft soft) const {
    const uint32_t word = kCertain ? bits_[input] >> row_ : 0;
    const Quad<Real> packed =
        kCertain ? Quad<Real>{} : load_quad(beliefs_ + int64_t{input} * kTile);
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      if (!kCertain) {
        soft(j, unpack(packed.at[j]));
      } else {
        word & 1u << j ? yes(j) : no(j);
      }
    }
  }

  const uint32_t* bits_ = nullptr;
  const Real* beliefs_ = nullptr;
  const int row_;
};

// Takes a slot into the `verdict` of those after it, and returns its belief.
template <bool kCertain, class Real>
__device__ __forceinline__ Quad<Belief<Real>> compare_listed(const Pass<Real>& p, int64_t node,
                                                             int k,
                                                             const QuadInputs<kCertain, Real>& x,
                                                             Quad<Belief<Real>>& verdict) {
  const int width = int(p.slot_width());
  const int64_t first = (node * p.slots + k) * width;
  const SoftSlot<Real> slot = p.slot_at(p.slot_line(node, k));
  Quad<Belief<Real>> y{};
#pragma unroll 1
  for (int s = 0; s < width; s += 4) {
    const Quad<int32_t> places = load_quad(p.places + first + s);
    const Quad<Real> weights = load_quad(p.weights + first + s);
#pragma unroll
    for (int e = 0; e < 4; ++e) x.add(places.at[e], weights.at[e], y);
  }
#pragma unroll
  for (int j = 0; j < 4; ++j) verdict.at[j] = compare(slot, y.at[j], verdict.at[j]);
  return y;
}

template <class Real>
__device__ __forceinline__ Quad<Real> pack(const Quad<Belief<Real>>& q) {
  return {{pack(q.at[0]), pack(q.at[1]), pack(q.at[2]), pack(q.at[3])}};
}

// A block for each tile and group.
template <bool kCertain, class Real>
__global__ void __launch_bounds__(kListedThreads) listed_gate(const Pass<Real> p) {
  const unsigned tile = blockIdx.x / unsigned(p.groups), row = threadIdx.x % kQuads * 4;
  const unsigned node = blockIdx.x % unsigned(p.groups) * kGroup + threadIdx.x / kQuads;
  const QuadInputs<kCertain, Real> x(p, tile, row);
  Quad<Belief<Real>> verdict{{{0, 1}, {0, 1}, {0, 1}, {0, 1}}};
  for (int k = p.slots - 1; k >= 0; --k) compare_listed(p, node, k, x, verdict);
  store_quad(p.branch_line(tile, node) + row, pack(verdict));
}

// Lists the slots of a part that read an input, in their order, after those of lower inputs.
template <class Real>
__device__ __forceinline__ void list_readers(const Pass<Real>& p, int64_t part, int64_t input) {
  const int64_t all = p.all_nodes() * p.slots * p.slot_width();
  const int64_t first = all * part / p.reader_parts, end = all * (part + 1) / p.reader_parts;
  int64_t next = 0;
#pragma unroll 8
  for (int64_t at = first + lane_index(); at < end; at += kWarp) next += p.places[at] < input;
  next = first + warp_sum(next);
  int64_t* starts = p.reader_starts + part * p.inputs + input;
  if (lane_index() == 0) starts[0] = next;
  if (lane_index() == 0 && input + 1 == p.inputs && part + 1 == p.reader_parts) starts[1] = all;
#pragma unroll 4
  for (int64_t at = first + lane_index(); at - lane_index() < end; at += kWarp) {
    const bool reads = at < end && p.places[at] == input;
    const uint32_t found = __ballot_sync(kAllLanes, reads);
    if (reads) {
      const int before = __popc(found & ((1u << lane_index()) - 1));
      p.readers[next + before] = {int32_t(at / p.slot_width()), p.weights[at]};
    }
    next += __popc(found);
  }
}

// Adds a slot's pulls on its inputs, summed over the tile, to a part.
template <bool kCertain, class Real>
__device__ __forceinline__ void add_listed_pulls(const Pass<Real>& p, int64_t slot,
                                                 const QuadInputs<kCertain, Real>& x,
                                                 const Quad<Belief<Real>>& pulls, Real* part,
                                                 bool fresh) {
  const int width = int(p.slot_width()), own = lane_index() % 4;
#pragma unroll 1
  for (int s = 0; s < width; s += 4) {
    const Quad<int32_t> places = load_quad(p.places + slot * width + s);
    Real* to = part && s + own < p.listed ? part + slot * p.listed + s + own : nullptr;
    const Real old = to && !fresh ? *to : 0, weight = p.weights[slot * width + s + own];
    Real sums[4];
#pragma unroll
    for (int e = 0; e < 4; ++e) sums[e] = x.dot(places.at[e], pulls);
    const Real sum = warp_fold(warp_fold(sums[0], sums[2], 2), warp_fold(sums[1], sums[3], 2), 1);
    const Real total = warp_sum(sum, 4, kQuads);
    if (to) *to = old + weight * total;
  }
}

// The first `listing` blocks have a warp for each part and input of the readers. Then there is one
// for each part and group. K is at most kSlots.
template <bool kCertain, int kSlots, class Real>
__global__ void __launch_bounds__(kListedThreads)
    listed_gate_backward(const Pass<Real> p, unsigned listing) {
  if (blockIdx.x < listing) {
    if (warp_index() < p.reader_parts * p.inputs)
      list_readers(p, warp_index() / p.inputs, warp_index() % p.inputs);
    return;
  }
  const unsigned block = blockIdx.x - listing, part = block / unsigned(p.groups);
  const unsigned node = block % unsigned(p.groups) * kGroup + threadIdx.x / kQuads;
  const int quad = threadIdx.x % kQuads, row = 4 * quad;
  const bool exists = node < p.all_nodes();
  Real* select_grads = exists && quad < 4 ? p.select_grads[part] : nullptr;
  Real* own_grads =
      !exists || quad > 1 ? nullptr : (quad ? p.boundary_grads : p.negate_grads)[part];

  for (int tile = part; tile < p.tiles; tile += p.select_grads.count) {
    const bool fresh = p.fresh && tile == int(part);
    const QuadInputs<kCertain, Real> x(p, tile, row);
    Quad<Real> grad = exists ? load_quad(p.branch_grad_line(tile, node) + row) : Quad<Real>{};
    Quad<Real> y[kSlots], rest[kSlots];
    Quad<Belief<Real>> verdict{{{0, 1}, {0, 1}, {0, 1}, {0, 1}}};
#pragma unroll
    for (int k = kSlots - 1; k >= 0; --k) {
      if (k >= p.slots) continue;
      rest[k] = pack(verdict);
      y[k] = pack(compare_listed(p, node, k, x, verdict));
    }
#pragma unroll
    for (int k = 0; k < kSlots; ++k) {
      if (k >= p.slots) continue;
      const int64_t at = int64_t{node} * p.slots + k;
      const Real old = own_grads && !fresh ? own_grads[at] : 0;
      const SoftSlot<Real> slot = p.slot_at(p.slot_line(node, k));
      Moments<Real> moments{};
      Quad<Real> d;
      Quad<Belief<Real>> pulls;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const Belief<Real> own = unpack(y[k].at[j]);
        d.at[j] = compare_backward(slot, own, unpack(rest[k].at[j]), grad.at[j], moments);
        pulls.at[j] = {-d.at[j] * own.yes, d.at[j] * own.no};
      }
      if (p.grad.x) store_quad(p.selected_grad + (tile * p.slot_lines() + at) * kTile + row, d);
      const Real pair = warp_fold(negate_logit_gradient(slot, moments),
                                  boundary_logit_gradient(slot, moments), 1);
      const Real total = warp_sum(pair, 2, kQuads);
      if (own_grads) own_grads[at] = old + total;
      add_listed_pulls(p, at, x, pulls, select_grads, fresh);
    }
  }
}

// The gradient of an input's truth, for four rows.
template <class Real>
__device__ __forceinline__ Quad<Real> listed_truth(const Pass<Real>& p, int64_t tile, int64_t input,
                                                   int row) {
  const Real* lines = p.selected_grad + tile * p.slot_lines() * kTile + row;
  Quad<Real> sum{};
  for (int part = 0; part < p.reader_parts; ++part) {
    const int64_t* starts = p.reader_starts + part * p.inputs + input;
    const Reader<Real>* readers = p.readers + starts[0];
#pragma unroll 4
    for (int r = 0, count = int(starts[1] - starts[0]); r < count; ++r) {
      const Reader<Real> reader = readers[r];
      const Quad<Real> d = load_quad(lines + int64_t{reader.slot} * kTile);
#pragma unroll
      for (int j = 0; j < 4; ++j) sum.at[j] += reader.weight * d.at[j];
    }
  }
  return sum;
}

}  // namespace treeattn::cuda
