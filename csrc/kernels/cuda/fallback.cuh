// Does a flagged pair of a row and a tree again, in the wide range, with a whole block. This is
// rare, so it is written to be plain: it reads the problem itself and keeps its numbers in global
// memory.
#pragma once

#include "kernels/cuda/pass.cuh"
#include "kernels/wide.h"

namespace treeattn::cuda {

constexpr int kFallbackThreads = 128;

// A block's numbers. The root is 1, and the children of n are 2n and 2n + 1.
struct FallbackScratch {
  Belief<Wide>*selected, *rest;  // [N, K]
  Wide* selected_grad;           // [N, K]
  Wide *branch, *mass, *grad;    // [2L]; grad is of the mass, or for the attention of its logarithm
  Wide* totals;                  // [V]; then their gradients

  template <class Real>
  TREEATTN_INLINE static size_t bytes(const Problem<Real>& p) {
    return sizeof(Wide) * (5 * p.n_nodes() * p.slots + 6 * p.n_leaves() + p.outputs);
  }

  template <class Real>
  __device__ explicit FallbackScratch(const Pass<Real>& p) {
    selected = reinterpret_cast<Belief<Wide>*>(p.wide_scratch + blockIdx.x * bytes(p));
    rest = selected + p.n_nodes() * p.slots;
    selected_grad = reinterpret_cast<Wide*>(rest + p.n_nodes() * p.slots);
    branch = selected_grad + p.n_nodes() * p.slots;
    mass = branch + 2 * p.n_leaves();
    grad = mass + 2 * p.n_leaves();
    totals = grad + 2 * p.n_leaves();
  }
};

// These are long, and inlining them at each use would double the time that nvcc takes.
__device__ __noinline__ inline Wide wide_exp(double value) { return Wide::from_log(value); }
__device__ __noinline__ inline Belief<Wide> wide_sigmoid(double t) { return wide_belief(t); }

// Calls `step` for each number from `first` up to `last`, and waits for the block.
template <class Step>
__device__ __forceinline__ void share_out(int64_t first, int64_t last, Step step) {
#pragma unroll 1
  for (int64_t i = first + threadIdx.x; i < last; i += blockDim.x) step(i);
  __syncthreads();
}

template <class Real>
class Underflows : FallbackScratch {
 public:
  __device__ Underflows(const Pass<Real>& pass, int64_t row, int64_t tree)
      : FallbackScratch(pass), p(pass), row(row), tree(tree) {}

  __device__ void forward() const {
    share_out(0, tree_slots, [&](int64_t slot) { selected[slot] = select(slot); });
    share_out(1, size, [&](int64_t n) { gate(n); });
    for (int64_t first = 1; first < size; first *= 2) {
      share_out(2 * first, 4 * first, [&](int64_t n) { mass[n] = mass_of(n / 2) * branch[n]; });
    }
    share_out(0, p.outputs, [&](int64_t j) { totals[j] = total(j); });
  }

  __device__ void write_outputs() const {
    share_out(0, p.outputs, [&](int64_t j) {
      const double out = p.read == Read::mean ? double(totals[j]) : totals[j].log();
      if (p.read == Read::attention) {
        p.result.out[p.out_index(row, tree) + j] = Real(out);
      } else {
        p.exact[(row * p.trees + tree) * p.outputs + j] = out;
      }
    });
  }

  // Adds the parameters' gradients to a part, or with a negative `part` adds those of x.
  __device__ void backward(int64_t part) const {
    share_out(0, p.outputs, [&](int64_t j) {
      const Wide out = Wide::of(p.grad_scale() * p.grad.out[p.out_index(row, tree) + j]);
      totals[j] = p.read == Read::logsum ? out / totals[j] : out;
    });
    share_out(0, size, [&](int64_t l) { leaf_backward(l, part); });
    for (int64_t first = size / 2; first > 0; first /= 2) {
      share_out(first, 2 * first, [&](int64_t n) { node_backward(n, part); });
    }
    if (part >= 0) {
      share_out(0, tree_slots * choices, [&](int64_t at) { select_backward(at, part); });
    } else {
      share_out(0, p.inputs, [&](int64_t i) { input_backward(i); });
    }
  }

 private:
  __device__ Wide mass_of(int64_t n) const { return n == 1 ? Wide::of(1) : mass[n]; }
  __device__ int64_t in_x(int64_t child) const {
    return (row * p.trees + tree) * p.n_nodes() * 2 + child - 2;
  }

  __device__ Belief<Wide> input(int64_t i) const {
    if (p.certain()) {
      return p.holds(row, p.span_of(i)) ? Belief<Wide>{{}, Wide::of(1)}
                                        : Belief<Wide>{Wide::of(1), {}};
    }
    const Real* x = p.real_x() + (row * p.inputs + i) * 2;
    return wide_sigmoid(double(x[1]) - double(x[0]));
  }

  __device__ int64_t input_of(int64_t slot, int64_t j) const {
    return p.shortlist ? p.places[(tree * tree_slots + slot) * p.slot_width() + j] : j;
  }

  __device__ Wide weight(int64_t slot, int64_t j) const {
    const int64_t at = tree * tree_slots + slot;
    return wide_exp(p.select[at * choices + j] - p.normalisers[at]);
  }

  __device__ SoftSlot<Wide> slot_of(int64_t slot) const {
    const int64_t at = tree * tree_slots + slot;
    return make_slot(wide_sigmoid(p.negate[at]), wide_sigmoid(p.boundary[at]));
  }

  __device__ Wide value(int64_t l, int64_t j) const {
    const Real* leaf = p.leaves + (tree * size + l) * p.outputs;
    if (p.read == Read::mean) return Wide::of(leaf[j]);
    return wide_exp(double(leaf[j]) - (p.label ? leaf[p.label_of(row)] : 0));
  }

  __device__ Belief<Wide> select(int64_t slot) const {
    Belief<Wide> y;
#pragma unroll 1
    for (int64_t j = 0; j < choices; ++j) {
      const Belief<Wide> x = split(weight(slot, j), input(input_of(slot, j)));
      y = {y.no + x.no, y.yes + x.yes};
    }
    return y;
  }

  __device__ void gate(int64_t n) const {
    Belief<Wide> verdict{{}, Wide::of(1)};
#pragma unroll 1
    for (int64_t slot = n * p.slots - 1; slot >= (n - 1) * p.slots; --slot) {
      rest[slot] = verdict;
      verdict = compare(slot_of(slot), selected[slot], verdict);
    }
    if (!p.has_gate()) {
      verdict = {wide_exp(p.real_x()[in_x(2 * n)]), wide_exp(p.real_x()[in_x(2 * n + 1)])};
    }
    branch[2 * n] = verdict.no, branch[2 * n + 1] = verdict.yes;
  }

  __device__ Wide total(int64_t j) const {
    if (p.read == Read::attention) return mass[size + j];
    Wide sum;
#pragma unroll 1
    for (int64_t l = 0; l < size; ++l) sum = sum + mass[size + l] * value(l, j);
    return sum;
  }

  __device__ void leaf_backward(int64_t l, int64_t part) const {
    if (p.read == Read::attention) {
      grad[size + l] = totals[l];
      return;
    }
    Real* to = part < 0 ? nullptr : p.leaf_sums[part] + (tree * size + l) * p.outputs;
    Wide sum;
#pragma unroll 1
    for (int64_t j = 0; j < p.outputs; ++j) {
      const Wide term = totals[j] * value(l, j);
      sum = sum + term;
      if (to) to[j] += Real(double(mass[size + l] * (p.read == Read::mean ? totals[j] : term)));
    }
    if (to && p.label) to[p.label_of(row)] -= Real(double(mass[size + l] * sum));
    grad[size + l] = sum;
  }

  __device__ void node_backward(int64_t n, int64_t part) const {
    const Belief<Wide> b{branch[2 * n], branch[2 * n + 1]}, children{grad[2 * n], grad[2 * n + 1]};
    const bool logs = p.read == Read::attention;
    grad[n] = logs ? children.no + children.yes : split_backward(b, children);
    if (p.has_gate()) {
      chain_backward(n, part,
                     logs ? children.yes / b.yes - children.no / b.no
                          : mass_of(n) * (children.yes - children.no));
    } else if (part < 0) {
      p.grad.x[in_x(2 * n)] = Real(double(mass[2 * n] * children.no));
      p.grad.x[in_x(2 * n + 1)] = Real(double(mass[2 * n + 1] * children.yes));
    }
  }

  __device__ void chain_backward(int64_t n, int64_t part, Wide verdict_grad) const {
#pragma unroll 1
    for (int64_t at = (n - 1) * p.slots; at < n * p.slots; ++at) {
      const SoftSlot<Wide> slot = slot_of(at);
      Moments<Wide> m;
      selected_grad[at] = compare_backward(slot, selected[at], rest[at], verdict_grad, m);
      if (part < 0) continue;
      p.negate_grads[part][tree * tree_slots + at] += Real(double(negate_logit_gradient(slot, m)));
      p.boundary_grads[part][tree * tree_slots + at] +=
          Real(double(boundary_logit_gradient(slot, m)));
    }
  }

  __device__ void select_backward(int64_t at, int64_t part) const {
    const int64_t slot = at / choices, j = at % choices;
    const Belief<Wide> x = input(input_of(slot, j)), y = selected[slot];
    p.select_grads[part][tree * tree_slots * choices + at] +=
        Real(double(weight(slot, j) * selected_grad[slot] * (x.yes * y.no - x.no * y.yes)));
  }

  __device__ void input_backward(int64_t i) const {
    Wide sum;
#pragma unroll 1
    for (int64_t slot = 0; slot < tree_slots; ++slot) {
#pragma unroll 1
      for (int64_t j = p.shortlist ? 0 : i; j < (p.shortlist ? choices : i + 1); ++j)
        if (input_of(slot, j) == i) sum = sum + weight(slot, j) * selected_grad[slot];
    }
    const Belief<Wide> x = input(i);
    const Real logit = Real(double(x.no * x.yes * sum));
    Real* to = p.grad.x + (row * p.inputs + i) * 2;
    to[0] -= logit, to[1] += logit;
  }

  const Pass<Real>& p;
  const int64_t row, tree, size = p.n_leaves(), tree_slots = p.n_nodes() * p.slots;
  const int64_t choices = p.n_choices();
};

// Each result has one owner, which takes its pairs in order. The first owners are the parts of each
// tree's gradients, with every `parts`-th tile. The others are rows, with their outputs or the
// gradient of their x.
template <class Real>
__global__ void __launch_bounds__(kFallbackThreads, 1) fallback(const Pass<Real> p) {
  if (!*p.any_flag) return;
  const int parts = !p.backward    ? 0
                    : p.has_gate() ? min(p.select_grads.count, p.negate_grads.count)
                                   : p.leaf_sums.count;
  const int64_t first_row = parts * p.trees;
  const int64_t rows = !p.backward || (p.grad.x && p.input != Input::codes) ? p.rows : 0;
  for (int64_t owner = blockIdx.x; owner < first_row + rows; owner += gridDim.x) {
    const int64_t part = owner < first_row ? owner / p.trees : -1, own_row = owner - first_row;
    for (int64_t i = 0; part < 0 ? i < p.trees : part + i * parts < p.tiles; ++i) {
      const int64_t tile = part < 0 ? own_row / kTile : part + i * parts;
      const int64_t tree = part < 0 ? i : owner % p.trees;
      uint32_t flags = p.flags_of(tile, tree) & (part < 0 ? 1u << own_row % kTile : kAllLanes);
      for (; flags; flags &= flags - 1) {
        const Underflows<Real> pair(p, tile * kTile + __ffs(flags) - 1, tree);
        pair.forward();
        p.backward ? pair.backward(part) : pair.write_outputs();
      }
    }
  }
}

}  // namespace treeattn::cuda
