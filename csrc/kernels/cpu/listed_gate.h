// The gate of slots that have shortlists, with rows in the lanes. It holds one tree at a time.
#pragma once

#include "kernels/cpu/chains.h"
#include "kernels/cpu/columns.h"
#include "kernels/cpu/softmax.h"

namespace treeattn::cpu {
namespace {

// Slots are numbered from the group's first. What belongs to a slot and not to a row has slots in
// the lanes. `grads` is null in a forward pass.
class ListedGate final : public GateStage {
 public:
  ListedGate(const Problem<Real>& p, const Tiling& tiling, const Gradients<Real>* grads)
      : GateStage(tiling),
        p_(p),
        grads_(grads),
        listed_(p.listed),
        tree_slots_(p.n_nodes() * p.slots),
        columns_(p, tiling, grads),
        softs_(ceil_div(tiling.largest.trees * tree_slots_, kLanes)),
        weights_(softs_.size(), listed_),
        sums_(grads ? softs_.size() : 0, listed_ + 2),
        unsummed_(listed_ + 2, kLanes),
        no_(grads ? tree_slots_ : 1, tiling.tile_rows / kLanes),
        yes_(grads ? tree_slots_ : 1, tiling.tile_rows / kLanes),
        grad_y_(p.slots, tiling.tile_rows / kLanes) {
    unsummed_.fill(0);
  }

  void begin(const Group& group, Real) override {
    first_ = group.first_tree * tree_slots_, count_ = group.trees * tree_slots_;
    auto* ahead = reinterpret_cast<const char*>(p_.select + first_ * listed_);
    for (int64_t m = 0; m < count_; m += kLanes) {
      const auto belief = [&](const Real* logits) {
        return sigmoid(load(logits + first_ + m, count_ - m));
      };
      softs_[m / kLanes] = make_slot(belief(p_.negate), belief(p_.boundary));
      softmax(strided(p_.select + (first_ + m) * listed_, listed_), count_ - m, listed_,
              weights_[m / kLanes], ahead);
    }
    sums_.fill(0);
  }

  void forward(const Tile& tile) override { columns_.load(tile); }

  void open(const Tile& tile, int64_t t) override {
    tree_ = t, both = false;
    run<false>(tile);
  }

  void use_both(const Tile& tile) override {
    both = true;
    run<true>(tile);
  }

  void close(const Tile& tile) override {
    SoftSlot<Vec> slots[kMaxSlots];
    Moments<Vec> moments[kMaxSlots];
    for (int64_t n = 0, line = 0; n < p_.n_nodes(); ++n) {
      const int64_t first = tree_ * tree_slots_ + line;
      for (int k = 0; k < p_.slots; ++k) slots[k] = soft(first + k), moments[k] = {};
      const Chains chains(slots, p_.slots, tile.strips * kBand);
      const auto get = [from = grad.right(n)](int64_t v, int count, Vec* to) {
        for (int j = 0; j < count; j += kBand) *bands(to + j) = *bands(from + v + j);
      };
      both ? chains.backward({no_, line}, {yes_, line}, get, {grad_y_, 0}, moments)
           : chains.backward({yes_, line}, get, {grad_y_, 0}, moments);
      for (int k = 0; k < p_.slots; ++k, ++line) {
        const int64_t m = first + k, lane = m % kLanes;
        unsummed_[listed_][lane] = negate_logit_gradient(slots[k], moments[k]);
        unsummed_[listed_ + 1][lane] = boundary_logit_gradient(slots[k], moments[k]);
        select_backward(tile, m, line, grad_y_[k]);
        if (lane == kLanes - 1 || m == count_ - 1) sum_lanes(sums_[m / kLanes]);
      }
    }
  }

  void backward(const Tile&) override { columns_.add_gradient(); }

  void end() override {
    for (int64_t m = 0; grads_ && m < count_; m += kLanes) {
      Vec* sums = sums_[m / kLanes];
      store(grads_->negate + first_ + m, sums[listed_], count_ - m);
      store(grads_->boundary + first_ + m, sums[listed_ + 1], count_ - m);
      softmax_backward(weights_[m / kLanes], sums, listed_,
                       strided(grads_->select + (first_ + m) * listed_, listed_), count_ - m);
    }
  }

 private:
  struct List {
    const int32_t* inputs;
    const Real* weights;  // kLanes apart
  };

  TREEATTN_INLINE List list(int64_t m) const {
    return {p_.shortlist + (first_ + m) * listed_, reals(weights_[m / kLanes]) + m % kLanes};
  }

  TREEATTN_INLINE SoftSlot<Vec> soft(int64_t m) const {
    const SoftSlot<Vec>& s = softs_[m / kLanes];
    const auto own = [m](const Vec& v) TREEATTN_LAMBDA { return splat(reals(&v)[m % kLanes]); };
    return {{own(s.negate.no), own(s.negate.yes)},
            {own(s.boundary.no), own(s.boundary.yes)},
            {own(s.win[0]), own(s.win[1])},
            {own(s.tie[0]), own(s.tie[1])},
            {own(s.lose[0]), own(s.lose[1])}};
  }

  // Calls `visit(first vector, count)`. Two strips at a time hide the latency of a sum.
  template <class Visit>
  TREEATTN_INLINE static void in_steps(const Tile& tile, Visit visit) {
    int64_t s = 0;
    for (; s + 1 < tile.strips; s += 2) visit(s * kBand, std::integral_constant<int, 2 * kBand>());
    if (s < tile.strips) visit(s * kBand, std::integral_constant<int, kBand>());
  }

  template <int Count>
  TREEATTN_INLINE void select(List list, const Plane& columns, int64_t v, Vec (&y)[Count]) const {
    const Vec* first = columns[0] + v;
#pragma GCC unroll 8
    for (int j = 0; j < Count; ++j) y[j] = Vec{};
    for (int64_t s = 0, stride = columns.stride(), listed = listed_; s < listed; ++s) {
      const Vec *x = first + list.inputs[s] * stride, weight = splat(list.weights[s * kLanes]);
#pragma GCC unroll 8
      for (int j = 0; j < Count; ++j) y[j] += weight * x[j];
    }
  }

  template <bool Both>
  void run(const Tile& tile) {
    const Plane &x_yes = columns_.yes(), &x_no = Both ? columns_.no() : x_yes;
    const int slots = p_.slots;
    in_steps(tile, [&](int64_t v, auto count) TREEATTN_LAMBDA {
      constexpr int kCount = decltype(count)::value;
      for (int64_t n = 0, nodes = p_.n_nodes(); n < nodes; ++n) {
        Vec left[kCount], right[kCount], no[kCount], yes[kCount];
#pragma GCC unroll 8
        for (int j = 0; j < kCount; ++j) left[j] = Vec{}, right[j] = splat(1);
        for (int64_t line = (n + 1) * slots - 1; line >= n * slots; --line) {
          const int64_t m = tree_ * tree_slots_ + line, kept = grads_ ? line : 0;
          select(list(m), x_yes, v, yes);
          if (Both) select(list(m), x_no, v, no);
          const SoftSlot<Vec> slot = soft(m);
          Vec *keep_no = no_[kept] + v, *keep_yes = yes_[kept] + v;
#pragma GCC unroll 8
          for (int j = 0; j < kCount; ++j) {
            keep_yes[j] = yes[j];
            if constexpr (Both) {
              const Belief<Vec> verdict = compare(slot, {no[j], yes[j]}, {left[j], right[j]});
              keep_no[j] = no[j], left[j] = verdict.no, right[j] = verdict.yes;
            } else {
              right[j] = compare_yes(slot, yes[j], right[j]);
            }
          }
        }
        Vec *to_left = branches.left(n) + v, *to_right = branches.right(n) + v;
#pragma GCC unroll 8
        for (int j = 0; j < kCount; ++j) {
          to_right[j] = right[j];
          if (Both) to_left[j] = left[j];
        }
      }
    });
  }

  // With both halves, x_i - y is taken as in `Gate::centre`.
  void select_backward(const Tile& tile, int64_t m, int64_t line, const Vec* grad_y) {
    const List own = list(m);
    Vec* sums = unsummed_[0] + m % kLanes;
    in_steps(tile, [&](int64_t v, auto count) TREEATTN_LAMBDA {
      constexpr int kCount = decltype(count)::value;
      Vec pull[kCount];
      const auto add_pulls = [&](const Plane& columns, bool add, auto of) TREEATTN_LAMBDA {
#pragma GCC unroll 8
        for (int j = 0; j < kCount; ++j) pull[j] = of(v + j);
        const Vec* first = columns[0] + v;
        const int64_t stride = columns.stride(), apart = unsummed_.stride();
        for (int64_t s = 0, listed = listed_; s < listed; ++s) {
          const Vec* x = first + own.inputs[s] * stride;
          Vec sum = add ? sums[s * apart] : Vec{};
#pragma GCC unroll 8
          for (int j = 0; j < kCount; ++j) sum += pull[j] * x[j];
          sums[s * apart] = sum;
        }
      };
      if (both) {
        add_pulls(columns_.yes(), v > 0, [&](int64_t j) { return grad_y[j] * no_[line][j]; });
        add_pulls(columns_.no(), true, [&](int64_t j) { return -grad_y[j] * yes_[line][j]; });
      } else {
        add_pulls(columns_.yes(), v > 0, [&](int64_t j) { return grad_y[j]; });
      }
      if (columns_.grad().empty()) return;
#pragma GCC unroll 8
      for (int j = 0; j < kCount; ++j) pull[j] = grad_y[v + j];
      Vec* first = columns_.grad()[0] + v;
      for (int64_t s = 0, stride = columns_.grad().stride(), listed = listed_; s < listed; ++s) {
        Vec *to = first + own.inputs[s] * stride, weight = splat(own.weights[s * kLanes]);
#pragma GCC unroll 8
        for (int j = 0; j < kCount; ++j) to[j] += weight * pull[j];
      }
    });
  }

  void sum_lanes(Vec* to) const {
    for (int64_t s = 0; s < listed_ + 2; ++s) {
      Vec square[kLanes];
#pragma GCC unroll 16
      for (int j = 0; j < kLanes; ++j) square[j] = unsummed_[s][j];
      to[s] += sum_each(square);
    }
  }

  const Problem<Real>& p_;
  const Gradients<Real>* grads_;
  const int64_t listed_, tree_slots_;
  int64_t first_ = 0, count_ = 0, tree_ = 0;
  Columns columns_;
  std::vector<SoftSlot<Vec>> softs_;
  const Plane weights_;  // [slot vector][entry]
  // The gradients of the entries' weights, then of negate and boundary.
  const Plane sums_;      // [slot vector][entry]
  const Plane unsummed_;  // [entry][slot of a vector], with rows in the lanes
  const Plane no_, yes_;  // [slot of the tree][rows]
  const Plane grad_y_;    // [slot of a node][rows]
};

}  // namespace
}  // namespace treeattn::cpu
