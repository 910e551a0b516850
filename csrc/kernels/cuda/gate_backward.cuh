// From the gradients of the branches to those of the nodes' logits and the inputs. With d the
// gradient of a slot's belief y = sum_i s_i x_i:
//   the logit of s_i gets  s_i sum_rows d (x_i.yes y.no - x_i.no y.yes)
//   the truth of x_i gets  sum_slots s_i d
#pragma once

#include "kernels/cuda/gate.cuh"

namespace treeattn::cuda {

constexpr int kSelectSteps = 8;  // of inputs, that a warp of select_backward has
constexpr int kTruthSteps = 4;   // and a warp of truth_backward

// A warp for each node and part, and a lane for each row. K is at most kSlots.
template <int kSlots, class Real>
__global__ void __launch_bounds__(kGateThreads, kGateBlocks) chain_backward(const Pass<Real> p) {
  const int64_t node = warp_index() % (p.groups * kGroup),
                part = warp_index() / (p.groups * kGroup);
  if (part >= p.negate_grads.count) return;
  const int64_t line = p.slot_line(node, 0);
  Moments<Real> moments[kSlots] = {};

  for (int64_t tile = part; tile < p.tiles; tile += p.negate_grads.count) {
    const int64_t at = (tile * p.slot_lines() + line) * kTile + lane_index();
    Real grad = node < p.all_nodes() ? p.branch_grad_line(tile, node)[lane_index()] : 0;
    Real y[kSlots];
#pragma unroll
    for (int k = 0; k < kSlots; ++k) y[k] = k < p.slots ? p.selected[at + k * kGroup * kTile] : 0;
    Belief<Real> rest[kSlots];
    rest[kSlots - 1] = {0, 1};
#pragma unroll
    for (int k = kSlots - 1; k > 0; --k) {
      rest[k - 1] =
          k < p.slots ? compare(p.slot_at(line + k * kGroup), unpack(y[k]), rest[k]) : rest[k];
    }
#pragma unroll
    for (int k = 0; k < kSlots; ++k) {
      if (k >= p.slots) continue;
      p.selected_grad[at + k * kGroup * kTile] =
          compare_backward(p.slot_at(line + k * kGroup), unpack(y[k]), rest[k], grad, moments[k]);
    }
  }

#pragma unroll
  for (int k = 0; k < kSlots; ++k) {
    if (k >= p.slots || node >= p.all_nodes()) continue;
    const SoftSlot<Real> slot = p.slot_at(line + k * kGroup);
    const Real negate = warp_sum(negate_logit_gradient(slot, moments[k]));
    const Real boundary = warp_sum(boundary_logit_gradient(slot, moments[k]));
    if (lane_index() > 0) continue;
    p.add(p.negate_grads[part][node * p.slots + k], negate);
    p.add(p.boundary_grads[part][node * p.slots + k], boundary);
  }
}

// d y.no and -d y.yes for four adjacent rows: the pulls on an input that is true, and false.
template <class Real>
__device__ __forceinline__ Quad<Belief<Real>> load_pulls(const Pass<Real>& p, int64_t line,
                                                         int row) {
  const Quad<Real> packed = load_quad(p.selected + line * kTile + row);
  const Quad<Real> d = load_quad(p.selected_grad + line * kTile + row);
  Quad<Belief<Real>> pulls;
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    const Belief<Real> y = unpack(packed.at[j]);
    pulls.at[j] = {-d.at[j] * y.yes, d.at[j] * y.no};
  }
  return pulls;
}

// Adds a tile's pulls of the 16 slots from `line` on, on `steps` steps from the line `input` on.
// With one half, the pull on a false input goes to `common`, which all inputs get.
template <bool kCertain, bool kBoth, class Real>
__device__ __forceinline__ void add_pulls(const Pass<Real>& p, int64_t line, int64_t input,
                                          int64_t steps, Real (&sums)[kSelectSteps][4],
                                          Real (&common)[2]) {
  const Lane lane;
  if constexpr (kTensorCores<Real>) {
    Belief<Left> pulls[4];  // the rows are laid out as in GroupBeliefs
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto q = load_pulls(p, line + lane.g + i % 2 * 8, 8 * lane.t + i / 2 * 4);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        pulls[j].no.set(i, q.at[j].no);
        pulls[j].yes.set(i, kBoth ? q.at[j].yes : q.at[j].yes - q.at[j].no);
        if (!kBoth) common[i % 2] += q.at[j].no;
      }
    }
#pragma unroll
    for (int step = 0; step < kSelectSteps; ++step) {
      if (step >= steps) continue;
      const auto a = load_inputs<kCertain>(p, input + step * kStep + lane.g, 8 * lane.t);
      const auto b = load_inputs<kCertain>(p, input + step * kStep + lane.g, 8 * lane.t + 4);
      Real up[4] = {}, down[4] = {};
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        multiply_add<kCertain>(up, pulls[j].yes, right_of<kCertain>(a.at[j].yes, b.at[j].yes));
        if (kBoth)
          multiply_add<kCertain>(down, pulls[j].no, right_of<kCertain>(a.at[j].no, b.at[j].no));
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[step][i] += up[i] + down[i];
    }
  } else {
#pragma unroll 1
    for (int row = 0; row < kTile; row += 4) {
      const Quad<Belief<Real>> pulls[2] = {load_pulls(p, line + lane.g, row),
                                           load_pulls(p, line + lane.g + 8, row)};
#pragma unroll
      for (int n = 0; n < 2 * kSelectSteps; ++n) {
        if (n / 2 >= steps) continue;
        const auto x = load_inputs<kCertain>(p, input + n / 2 * kStep + 2 * lane.t + n % 2, row);
#pragma unroll
        for (int m = 0; m < 2; ++m) {
          Real sum = 0;
#pragma unroll
          for (int j = 0; j < 4; ++j) {
            sum = sum + pulls[m].at[j].no * x.at[j].no + pulls[m].at[j].yes * x.at[j].yes;
          }
          sums[n / 2][2 * m + n % 2] += sum;
        }
      }
    }
  }
}

// A warp for each 64 inputs, slot of a group, and part. It keeps its sums in registers throughout.
template <bool kCertain, class Real>
__global__ void __launch_bounds__(kGateThreads, kGateBlocks) select_backward(const Pass<Real> p) {
  const Lane lane;
  const int64_t spans = ceil_div(p.steps, kSelectSteps), matrices = p.groups * p.slots;
  const int64_t first_step = warp_index() % spans * kSelectSteps;
  const int64_t matrix = warp_index() / spans % matrices, part = warp_index() / spans / matrices;
  if (part >= p.select_grads.count) return;

  const int64_t group = matrix / p.slots, k = matrix % p.slots, steps = p.steps - first_step;
  const bool both = !kTensorCores<Real> || p.needs_both(group);
  Real sums[kSelectSteps][4] = {}, common[2] = {};
  for (int64_t tile = part; tile < p.tiles; tile += p.select_grads.count) {
    const int64_t line = tile * p.slot_lines() + matrix * kGroup;
    const int64_t input = tile * p.input_lines() + first_step * kStep;
    both ? add_pulls<kCertain, true>(p, line, input, steps, sums, common)
         : add_pulls<kCertain, false>(p, line, input, steps, sums, common);
  }
  common[0] = warp_sum(common[0], 1, 4), common[1] = warp_sum(common[1], 1, 4);

#pragma unroll
  for (int n = 0; n < kSelectSteps * 4; ++n) {
    const int m = lane.g + n % 4 / 2 * 8;
    const int64_t node = group * kGroup + m, i = (first_step + n / 4) * kStep + 2 * lane.t + n % 2;
    if (node >= p.all_nodes() || i >= p.inputs) continue;
    p.add(p.select_grads[part][(node * p.slots + k) * p.inputs + i],
          p.weights[p.weight_index(matrix * kGroup + m, i)] *
              (sums[n / 4][n % 4] + common[n % 4 / 2]));
  }
}

// The weights of the slots `slot` and `slot` + 8 for the inputs g % 4 and g % 4 + 4 of a step.
template <class Real>
__device__ __forceinline__ Quad<Real> load_weights(const Pass<Real>& p, int64_t matrix,
                                                   int64_t step, int slot) {
  if (step >= p.steps) return {};
  return load_quad(p.weights + (matrix * p.steps + step) * 4 * kWarp +
                   (slot * 4 + Lane().g % 4) * 4);
}

// Adds a matrix's transposed weights times its slots' gradients `d`. In the m-th product, the rows
// g and g + 8 are the two inputs that load_weights gives for `step` + 2m.
template <class Real>
__device__ __forceinline__ void add_truths(const Pass<Real>& p, int64_t matrix, int64_t step,
                                           const Real* d, Real (&sums)[kTruthSteps / 2][4][4]) {
  const Lane lane;
  if constexpr (kTensorCores<Real>) {
    Quad<Real> q[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) q[i] = load_quad(d + (lane.t + 4 * i) * kTile + 4 * lane.g);
#pragma unroll
    for (int m = 0; m < kTruthSteps / 2; ++m) {
      const Quad<Real> a = load_weights(p, matrix, step + 2 * m, lane.t);
      const Quad<Real> b = load_weights(p, matrix, step + 2 * m, lane.t + 4);
      const Left first = left_of(a.at[0], a.at[2], a.at[1], a.at[3]);
      const Left second = left_of(b.at[0], b.at[2], b.at[1], b.at[3]);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        Real c[4] = {};
        multiply_add(c, first, right_of(q[0].at[j], q[2].at[j]));
        multiply_add(c, second, right_of(q[1].at[j], q[3].at[j]));
#pragma unroll
        for (int i = 0; i < 4; ++i) sums[m][j][i] += c[i];
      }
    }
  } else {
#pragma unroll 1
    for (int slot = 0; slot < kGroup / 2; ++slot) {
#pragma unroll
      for (int n = 0; n < kTruthSteps; ++n) {
        const int m = n / 2, half = n % 2;
        const Quad<Real> s = load_weights(p, matrix, step + 2 * m, slot);
        const Real* at = d + slot * kTile + 8 * lane.t + 4 * half;
        const Quad<Real> a = load_quad(at), b = load_quad(at + 8 * kTile);
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          sums[m][j][half] += s.at[0] * a.at[j] + s.at[1] * b.at[j];
          sums[m][j][2 + half] += s.at[2] * a.at[j] + s.at[3] * b.at[j];
        }
      }
    }
  }
}

// A warp for each 32 inputs, tile, and part of the slots.
template <class Real>
__global__ void __launch_bounds__(kGateThreads, kGateBlocks) truth_backward(const Pass<Real> p) {
  const Lane lane;
  const int64_t spans = ceil_div(p.steps, kTruthSteps);
  const int64_t first_step = warp_index() % spans * kTruthSteps + lane.g / 4;
  const int64_t tile = warp_index() / spans % p.tiles, part = warp_index() / spans / p.tiles;
  if (part >= p.truth_parts) return;

  Real sums[kTruthSteps / 2][4][4] = {};
  for (int64_t matrix = part; matrix < p.groups * p.slots; matrix += p.truth_parts) {
    const Real* d = p.selected_grad + (tile * p.slot_lines() + matrix * kGroup) * kTile;
    add_truths(p, matrix, first_step, d, sums);
  }

  Real* lines = p.truth_grad + (part * p.tiles + tile) * p.input_lines() * kTile;
#pragma unroll
  for (int n = 0; n < kTruthSteps * 2; ++n) {
    const int m = n / 4, i = n % 4;
    if (first_step + 2 * m >= p.steps) continue;
    const int64_t input = (first_step + 2 * m) * kStep + lane.g % 4 + i / 2 * 4;
    store_quad(lines + input * kTile + 8 * lane.t + i % 2 * 4,
               {{sums[m][0][i], sums[m][1][i], sums[m][2][i], sums[m][3][i]}});
  }
}

}  // namespace treeattn::cuda
