// Select, negate and compare. A slot's belief is y = sum_i s_i x_i, a matrix product for each half
// that is needed, and the chain takes the products from the registers that they were summed in.
#pragma once

#include "kernels/cuda/pass.cuh"
#include "kernels/cuda/product.cuh"

namespace treeattn::cuda {

constexpr int kGateThreads = 128;
constexpr int kGateBlocks = 3;  // that must fit a multiprocessor, which allows 168 registers

// An input's beliefs for four adjacent rows of a tile.
template <bool kCertain, class Real>
__device__ __forceinline__ Quad<Belief<Real>> load_inputs(const Pass<Real>& p, int64_t line,
                                                          int row) {
  Quad<Belief<Real>> x;
  if constexpr (kCertain) {
    const uint32_t word = p.bits[line] >> row;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      // The bits of 1.0f, or none. This takes half the instructions of a comparison.
      const Real yes = __uint_as_float((word & 1u << j) * (0x3f800000u >> j));
      x.at[j] = {1 - yes, yes};
    }
  } else {
    const Quad<Real> packed = load_quad(p.beliefs + line * kTile + row);
#pragma unroll
    for (int j = 0; j < 4; ++j) x.at[j] = unpack(packed.at[j]);
  }
  return x;
}

// A lane's beliefs for a group of nodes and a tile of rows. Column n of the j-th product is row
// 4n + j, so at[j][i] is for the node g + 8 (i / 2) and the row 8t + 4 (i % 2) + j.
template <class Real>
struct GroupBeliefs {
  Belief<Real> at[4][4];

  __device__ __forceinline__ void store(Real* lines) const {
    const Lane lane;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      store_quad(lines + (lane.g + i / 2 * 8) * kTile + 8 * lane.t + i % 2 * 4,
                 {{pack(at[0][i]), pack(at[1][i]), pack(at[2][i]), pack(at[3][i])}});
    }
  }
};

// Adds a step's matrix of weights times the 8 inputs from the line `input` on.
template <bool kCertain, bool kBoth, class Real>
__device__ __forceinline__ void add_step(const Pass<Real>& p, const Real* weights, int64_t input,
                                         Real (&no)[4][4], Real (&yes)[4][4]) {
  const Lane lane;
  if constexpr (kTensorCores<Real>) {
    const Quad<Real> q = load_quad(weights + 4 * lane_index());
    const Left s = left_of(q.at[0], q.at[1], q.at[2], q.at[3]);
    const auto a = load_inputs<kCertain>(p, input + lane.t, 4 * lane.g);
    const auto b = load_inputs<kCertain>(p, input + lane.t + 4, 4 * lane.g);
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      if (kBoth) multiply_add<kCertain>(no[j], s, right_of<kCertain>(a.at[j].no, b.at[j].no));
      multiply_add<kCertain>(yes[j], s, right_of<kCertain>(a.at[j].yes, b.at[j].yes));
    }
  } else {
#pragma unroll 1
    for (int k = 0; k < 4; ++k) {
      const Quad<Real> s = load_quad(weights + 4 * (4 * lane.g + k));
#pragma unroll
      for (int n = 0; n < 4; ++n) {
        const int later = n / 2, half = n % 2;
        const auto x = load_inputs<kCertain>(p, input + k + 4 * later, 8 * lane.t + 4 * half);
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const int j = i % 4, m = i / 4;
          if (kBoth) no[j][2 * m + half] += s.at[2 * later + m] * x.at[j].no;
          yes[j][2 * m + half] += s.at[2 * later + m] * x.at[j].yes;
        }
      }
    }
  }
}

template <bool kCertain, bool kBoth, class Real>
__device__ __forceinline__ GroupBeliefs<Real> select_inputs(const Pass<Real>& p, int64_t tile,
                                                            int64_t first_line) {
  constexpr int kRun = 8;  // steps that the tensor cores sum by themselves
  const Real* weights = p.weights + first_line * p.input_lines();
  int64_t input = tile * p.input_lines();
  GroupBeliefs<Real> y{};
  for (int64_t left = p.steps; left > 0; left -= kRun) {
    Real no[4][4] = {}, yes[4][4] = {};
    const int run = int(left < kRun ? left : kRun);
#pragma unroll 2
    for (int step = 0; step < run; ++step, weights += 4 * kWarp, input += kStep) {
      add_step<kCertain, kBoth>(p, weights, input, no, yes);
    }
#pragma unroll
    for (int n = 0; n < 16; ++n) {
      y.at[n / 4][n % 4].no += no[n / 4][n % 4];
      y.at[n / 4][n % 4].yes += yes[n / 4][n % 4];
    }
  }
#pragma unroll
  for (int n = 0; n < 16; ++n)
    if (!kBoth) y.at[n / 4][n % 4].no = fabs(1 - y.at[n / 4][n % 4].yes);
  return y;
}

// A warp for each group and tile. The warps of a block share, through the cache, whichever operand
// is the larger: the weights if the inputs are bits, and otherwise the inputs.
template <bool kCertain, class Real>
__global__ void __launch_bounds__(kGateThreads, kGateBlocks) gate(const Pass<Real> p) {
  if (warp_index() >= p.groups * p.tiles) return;
  const int64_t tile = kCertain ? warp_index() % p.tiles : warp_index() / p.groups;
  const int64_t group = kCertain ? warp_index() / p.tiles : warp_index() % p.groups;

  const bool both = p.needs_both(group);
  GroupBeliefs<Real> verdict;
#pragma unroll
  for (int n = 0; n < 16; ++n) verdict.at[n / 4][n % 4] = {0, 1};
  for (int k = p.slots - 1; k >= 0; --k) {
    const int64_t line = (group * p.slots + k) * kGroup;
    const GroupBeliefs<Real> y = both ? select_inputs<kCertain, true>(p, tile, line)
                                      : select_inputs<kCertain, false>(p, tile, line);
    if (p.selected) y.store(p.selected + (tile * p.slot_lines() + line) * kTile);
    const SoftSlot<Real> slots[2] = {p.slot_at(line + Lane().g), p.slot_at(line + Lane().g + 8)};
#pragma unroll
    for (int n = 0; n < 16; ++n) {
      Belief<Real>& rest = verdict.at[n / 4][n % 4];
      rest = compare(slots[n % 4 / 2], y.at[n / 4][n % 4], rest);
    }
  }
  verdict.store(p.branch_line(tile, group * kGroup));
}

}  // namespace treeattn::cuda
