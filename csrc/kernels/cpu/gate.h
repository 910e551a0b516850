// The sources of branches: the gate (select, negate, compare), with nodes in the lanes, or the
// caller's own branches.
#pragma once

#include "kernels/cpu/inputs.h"
#include "kernels/cpu/softmax.h"

namespace treeattn::cpu {
namespace {

// A task calls `begin` for each group, then `forward` and perhaps `backward` for each tile, then
// `end`. Without `both`, only the true half of each belief is computed, and the other is one minus
// it. `grads` is null in a forward pass.
class Source {
 public:
  virtual ~Source() = default;
  virtual void begin(const Group& group) = 0;
  virtual void forward(const Tile& tile, bool both, const Branches& branches) = 0;
  virtual void backward(const Tile& tile, bool both, const Branches& grad_branches) = 0;
  virtual void end() {}
};

class GivenBranches final : public Source {
 public:
  GivenBranches(const Problem<Real>& p, const Gradients<Real>* grads) : p_(p), grads_(grads) {}

  void begin(const Group& group) override { group_ = group; }

  void forward(const Tile& tile, bool, const Branches& branches) override {
    for (int64_t r = 0; r < tile.padded_rows(); r += kLanes) {
      Vec* to = branches.at(r / kStrip, 0) + r / kLanes % 2;
      rows_to_lanes(rows(static_cast<const Real*>(p_.x), tile.first_row + r), tile.rows - r,
                    2 * group_.nodes, to, 2);
      for (int64_t i = 0; i < 2 * group_.nodes; ++i) to[2 * i] = exp(to[2 * i]);
    }
  }

  void backward(const Tile& tile, bool, const Branches& grad_branches) override {
    for (int64_t r = 0; grads_->x && r < tile.rows; r += kLanes) {
      lanes_to_rows<false>(grad_branches.at(r / kStrip, 0) + r / kLanes % 2, 2, 2 * group_.nodes,
                           rows(grads_->x, tile.first_row + r), tile.rows - r);
    }
  }

 private:
  template <class T>
  auto rows(T* array, int64_t first_row) const -> decltype(strided(array, 0)) {
    const int64_t per_tree = 2 * p_.n_nodes();
    return strided(array + (first_row * p_.trees + group_.first_tree) * per_tree,
                   p_.trees * per_tree);
  }

  const Problem<Real>& p_;
  const Gradients<Real>* grads_;
  Group group_{};
};

class Gate final : public Source {
 public:
  Gate(const Problem<Real>& p, const Plan& plan, const Inputs& inputs, const Gradients<Real>* grads)
      : p_(p), plan_(plan), inputs_(inputs), grads_(grads) {
    const int64_t vectors = plan.group(0).slot_vectors;
    selection_ = Plane(vectors, p.inputs);
    yes_ = Plane(vectors, plan.tile_rows);
    slots_.resize(vectors);
    if (grads) grad_selection_ = Plane(vectors, p.inputs);
  }

  void begin(const Group& group) override {
    group_ = group;
    for (int64_t v = 0; v < group.slot_vectors; ++v) {
      Vec negate, boundary;
      rows_to_lanes(rows(p_.select, v, p_.inputs), lanes(v), p_.inputs, selection_[v], 1);
      rows_to_lanes(rows(p_.negate, v, 1), lanes(v), 1, &negate, 1);
      rows_to_lanes(rows(p_.boundary, v, 1), lanes(v), 1, &boundary, 1);
      softmax(selection_[v], p_.inputs);
      slots_[v] = make_slot(sigmoid(negate), sigmoid(boundary));
    }
    if (!grads_) return;
    grad_selection_.clear();
    moments_.assign(group.slot_vectors, {});
    scratch_.new_group = true;
  }

  void forward(const Tile& tile, bool both, const Branches& branches) override {
    inputs_.select(1, group_, tile, selection_, yes_);
    if (both) {
      if (no_.empty()) no_ = Plane(plan_.group(0).slot_vectors, plan_.tile_rows);
      inputs_.select(0, group_, tile, selection_, no_);
    }
    for (int64_t n = 0; n < group_.node_vectors; ++n)
      both ? chains<true>(n, tile, branches) : chains<false>(n, tile, branches);
  }

  void backward(const Tile& tile, bool both, const Branches& grad_branches) override {
    if (both && grad_y_.empty()) grad_y_ = Plane(plan_.group(0).slot_vectors, plan_.tile_rows);
    const Plane& grad_y = both ? grad_y_ : yes_;
    for (int64_t n = 0; n < group_.node_vectors; ++n)
      both ? chains_backward<true>(n, tile, grad_branches, grad_y)
           : chains_backward<false>(n, tile, grad_branches, grad_y);
    for (int64_t v = group_.node_vectors * p_.slots; v < group_.slot_vectors; ++v)
      std::fill_n(grad_y[v], tile.padded_rows(), Vec{});
    if (grads_->x) inputs_.input_backward(group_, tile, selection_, grad_y, *grads_, scratch_);
    scratch_.new_group = false;
    if (both) {
      centre(tile);
      inputs_.select_backward(0, group_, tile, no_, grad_selection_);
    }
    inputs_.select_backward(1, group_, tile, yes_, grad_selection_);
  }

  void end() override {
    for (int64_t v = 0; grads_ && v < group_.node_vectors * p_.slots; ++v) {
      const Vec negate = negate_logit_gradient(slots_[v], moments_[v]);
      const Vec boundary = boundary_logit_gradient(slots_[v], moments_[v]);
      softmax_backward(selection_[v], grad_selection_[v], p_.inputs);
      lanes_to_rows<false>(grad_selection_[v], 1, p_.inputs, rows(grads_->select, v, p_.inputs),
                           lanes(v));
      lanes_to_rows<false>(&negate, 1, 1, rows(grads_->negate, v, 1), lanes(v));
      lanes_to_rows<false>(&boundary, 1, 1, rows(grads_->boundary, v, 1), lanes(v));
    }
  }

 private:
  // How many lanes of a slot vector hold a node, and where their rows of a parameter are.
  int64_t lanes(int64_t v) const { return group_.nodes - v / p_.slots * kLanes; }

  template <class T>
  auto rows(T* parameter, int64_t v, int64_t length) const -> decltype(strided(parameter, 0)) {
    const int64_t node = group_.first_tree * p_.n_nodes() + v / p_.slots * kLanes;
    return strided(parameter + (node * p_.slots + v % p_.slots) * length, p_.slots * length);
  }

  template <bool Both>
  TREEATTN_INLINE static Belief<Vec> step(const Slot<Vec>& slot, const Vec* no, const Vec* yes,
                                          int r, const Belief<Vec>& rest) {
    if constexpr (Both) return compare(slot, {no[r], yes[r]}, rest);
    return {Vec{}, compare_yes(slot, yes[r], rest.yes)};
  }

  template <bool Both>
  void chains(int64_t n, const Tile& tile, const Branches& branches) const {
    for (int64_t r = 0; r < tile.padded_rows(); r += kLanes) {
      Vec left[kLanes], right[kLanes];
#pragma GCC unroll 16
      for (int j = 0; j < kLanes; ++j) left[j] = Vec{}, right[j] = splat(1);
      for (int64_t v = (n + 1) * p_.slots - 1; v >= n * p_.slots; --v) {
        const Vec *no = Both ? no_[v] + r : nullptr, *yes = yes_[v] + r;
#pragma GCC unroll 16
        for (int j = 0; j < kLanes; ++j) {
          const Belief<Vec> verdict = step<Both>(slots_[v], no, yes, j, {left[j], right[j]});
          left[j] = verdict.no, right[j] = verdict.yes;
        }
      }
      transpose(right);
      if (Both) transpose(left);
      Vec* to = branches.at(r / kStrip, n * kLanes) + r / kLanes % 2;
#pragma GCC unroll 16
      for (int j = 0; j < kLanes; ++j) {
        to[j * Branches::kPerNode] = Both ? left[j] : 1 - right[j];
        to[j * Branches::kPerNode + 2] = right[j];
      }
    }
  }

  template <bool Both>
  void chains_backward(int64_t n, const Tile& tile, const Branches& grad_branches,
                       const Plane& grad_y) {
    const int slots = p_.slots;
    Vec rest_no[Both ? kMaxSlots : 1][kStrip], rest_yes[kMaxSlots][kStrip], grad[kStrip];
    std::fill_n(rest_no[Both ? slots - 1 : 0], kStrip, Vec{});
    std::fill_n(rest_yes[slots - 1], kStrip, splat(1));
    for (int64_t strip = 0, r = 0; strip < tile.strips; ++strip, r += kStrip) {
      for (int k = slots - 1; k > 0; --k) {
        const int64_t v = n * slots + k;
        const Slot<Vec> slot = slots_[v];
        const Vec *no = Both ? no_[v] + r : nullptr, *yes = yes_[v] + r;
#pragma GCC unroll 4
        for (int j = 0; j < kStrip; ++j) {
          const Belief<Vec> verdict =
              step<Both>(slot, no, yes, j, {rest_no[Both ? k : 0][j], rest_yes[k][j]});
          if (Both) rest_no[k - 1][j] = verdict.no;
          rest_yes[k - 1][j] = verdict.yes;
        }
      }
      for (int q = 0; q < 2; ++q) {
        const Real* from = reals(grad_branches.at(strip, n * kLanes, 1) + q);
        rows_to_lanes(strided(from, Branches::kPerNode * kLanes), lanes(n * slots), kLanes,
                      grad + q * kLanes, 1);
      }
      for (int k = 0; k < slots; ++k) {
        const int64_t v = n * slots + k;
        const Slot<Vec> slot = slots_[v];
        const Vec *no = Both ? no_[v] + r : nullptr, *yes = yes_[v] + r;
        Vec* to = grad_y[v] + r;
        Moments<Vec> sums{};
#pragma GCC unroll 2
        for (int j = 0; j < kStrip; ++j) {
          const Belief<Vec> y{Both ? no[j] : 1 - yes[j], yes[j]};
          const Belief<Vec> rest{Both ? rest_no[k][j] : 1 - rest_yes[k][j], rest_yes[k][j]};
          to[j] = compare_backward(slot, y, rest, grad[j], sums);
        }
#pragma GCC unroll 4
        for (int i = 0; i < 4; ++i) moments_[v].at[i / 2][i % 2] += sums.at[i / 2][i % 2];
      }
    }
  }

  // A selection's gradient is that of y times (x_i - y). Where y is nearly certain the first may be
  // huge and the second tiny, so the second is taken as x_yes * y_no - x_no * y_yes.
  void centre(const Tile& tile) {
    for (int64_t v = 0; v < group_.slot_vectors; ++v) {
      Vec *no = no_[v], *yes = yes_[v];
      const Vec* grad = grad_y_[v];
      for (int64_t r = 0; r < tile.rows; ++r) {
        const Vec of_yes = grad[r] * no[r], of_no = -grad[r] * yes[r];
        yes[r] = of_yes, no[r] = of_no;
      }
    }
  }

  const Problem<Real>& p_;
  const Plan& plan_;
  const Inputs& inputs_;
  const Gradients<Real>* grads_;
  Group group_{};
  Plane selection_, grad_selection_;  // [slot vector][input]
  Plane no_, yes_, grad_y_;           // [slot vector][row]
  std::vector<Slot<Vec>> slots_;
  std::vector<Moments<Vec>> moments_;
  Inputs::Scratch scratch_;
};

}  // namespace
}  // namespace treeattn::cpu
