// The gate: select, negate and compare, with nodes in the lanes.
#pragma once

#include "kernels/cpu/chains.h"
#include "kernels/cpu/inputs.h"
#include "kernels/cpu/saved.h"
#include "kernels/cpu/softmax.h"

namespace treeattn::cpu {
namespace {

// `grads` is null in a forward pass. Of the tasks that share a group, the one with the first tile
// keeps its selections.
class Gate final : public GateStage {
 public:
  Gate(const Problem<Real>& p, const Tiling& tiling, Range tiles, const Inputs& inputs,
       const SavedForBackward& saved, const Gradients<Real>* grads)
      : GateStage(tiling),
        p_(p),
        tiling_(tiling),
        tiles_(tiles),
        inputs_(inputs),
        saved_(saved),
        grads_(grads),
        slots_(tiling.largest.slot_vectors),
        heads_(inputs.heads()) {
    if (!grads) return;
    grad_selection_ = Plane(tiling.largest.slot_vectors, p.inputs);
    if (grads->x) grad_x_ = inputs.gradient(tiles, *grads);
  }

  void begin(const Group& group, Real slack) override {
    group_ = group;
    const bool keeps = tiles_.begin == 0 && (tiles_.end > 0 || tiling_.row_parts == 1);
    selection_ = grads_ || keeps ? saved_.selection(group) : Plane();
    const bool ready = grads_ && !selection_.empty();
    if (selection_.empty()) selection_ = scratch(own_selection_, p_.inputs);
    auto* ahead = reinterpret_cast<const char*>(rows(p_.select, p_.slots, p_.inputs)(0));
    for (int64_t v = 0; v < group.slot_vectors; ++v) {
      Vec negate, boundary;
      rows_to_lanes(rows(p_.negate, v, 1), lanes(v), 1, &negate, 1);
      rows_to_lanes(rows(p_.boundary, v, 1), lanes(v), 1, &boundary, 1);
      slots_[v] = make_slot(sigmoid(negate), sigmoid(boundary));
      if (!ready) softmax(rows(p_.select, v, p_.inputs), lanes(v), p_.inputs, selection_[v], ahead);
    }
    headed_ =
        heads_ && heads_->choose(group, selection_, slack, [&](int64_t v) { return lanes(v); });
    both = headed_ || p_.read == Read::attention;
    if (!grads_) return;
    grad_selection_.fill(0);
    moments_.assign(group.slot_vectors, {});
    for (int64_t node = group.nodes; node < group.node_vectors * kLanes; ++node)
      std::fill_n(grad.right(node), tiling_.tile_rows / kLanes, Vec{});
    if (grad_x_) grad_x_->begin(group, selection_);
  }

  void forward(const Tile& tile) override {
    yes_ = saved_.truth(group_, tile);
    const bool ready = grads_ && !yes_.empty();
    if (yes_.empty()) yes_ = row_scratch(own_yes_);
    if (!ready) inputs_.select(1, group_, tile, headed_ ? heads_->tails() : selection_, yes_);
    branches.clear_tail(group_, tile);
    if (headed_) return use_heads(tile);
    if (both) return use_both(tile);
    for (int64_t n = 0; n < group_.node_vectors; ++n)
      chains(n, tile).forward({yes_, n * p_.slots}, branches);
  }

  void use_both(const Tile& tile) override {
    both = true;
    inputs_.select(0, group_, tile, selection_, row_scratch(no_));
    for (int64_t n = 0; n < group_.node_vectors; ++n)
      chains(n, tile).forward({no_, n * p_.slots}, {yes_, n * p_.slots}, branches);
  }

  void backward(const Tile& tile) override {
    const Plane grad_y = row_scratch(both ? grad_y_ : own_yes_);
    for (int64_t n = 0, v = 0; n < group_.node_vectors; ++n, v += p_.slots) {
      const auto get = [&](int64_t row, int count, Vec* to) TREEATTN_LAMBDA {
        const Real* from = reals(grad.right(n * kLanes)) + row;
        rows_to_lanes(strided(from, grad.node_stride() * kLanes), kLanes, count, to, 1);
      };
      both ? chains(n, tile).backward({no_, v}, {yes_, v}, get, {grad_y, v}, &moments_[v])
           : chains(n, tile).backward({yes_, v}, get, {grad_y, v}, &moments_[v]);
      for (int64_t k = v; headed_ && k < v + p_.slots; ++k)
        heads_->backward(k, tile, grad_y[k], {no_[k], yes_[k]});
    }
    for (int64_t v = group_.node_vectors * p_.slots; v < group_.slot_vectors; ++v)
      std::fill_n(grad_y[v], tile.padded_rows(), Vec{});
    if (grad_x_) grad_x_->add(tile, grad_y);
    if (both && !headed_) {
      centre(tile);
      inputs_.select_backward(0, group_, tile, no_, grad_selection_);
    }
    inputs_.select_backward(1, group_, tile, grad_y, grad_selection_);
  }

  void end() override {
    for (int64_t v = 0; grads_ && v < group_.node_vectors * p_.slots; ++v) {
      const Vec negate = negate_logit_gradient(slots_[v], moments_[v]);
      const Vec boundary = boundary_logit_gradient(slots_[v], moments_[v]);
      lanes_to_rows<false>(spaced(&negate, 1), 1, rows(grads_->negate, v, 1), lanes(v));
      lanes_to_rows<false>(spaced(&boundary, 1), 1, rows(grads_->boundary, v, 1), lanes(v));
      if (headed_) heads_->end(v, grad_selection_[v]);
      softmax_backward(selection_[v], grad_selection_[v], p_.inputs,
                       rows(grads_->select, v, p_.inputs), lanes(v));
    }
  }

  void finish() override {
    if (grad_x_) grad_x_->finish();
  }

 private:
  // A view of `own`, which is allocated on first use.
  Plane scratch(Plane& own, int64_t length) const {
    if (own.empty()) own = Plane(tiling_.largest.slot_vectors, length);
    return {group_.slot_vectors, length, own[0]};
  }
  Plane row_scratch(Plane& own) const { return scratch(own, tiling_.tile_rows + 1); }

  Chains chains(int64_t n, const Tile& tile) const {
    return {&slots_[n * p_.slots], p_.slots, tile.padded_rows(), n * kLanes};
  }

  // How many lanes of a slot vector hold a node, and where their rows of a parameter are.
  int64_t lanes(int64_t v) const { return group_.nodes - v / p_.slots * kLanes; }

  template <class T>
  auto rows(T* parameter, int64_t v, int64_t length) const -> decltype(strided(parameter, 0)) {
    const int64_t node = group_.first_tree * p_.n_nodes() + v / p_.slots * kLanes;
    return strided(parameter + (node * p_.slots + v % p_.slots) * length, p_.slots * length);
  }

  // A forward pass needs only one vector of nodes at a time, so it keeps to the first lines.
  void use_heads(const Tile& tile) {
    const Plane of_tails = std::exchange(yes_, row_scratch(own_yes_)), no = row_scratch(no_);
    for (int64_t n = 0, v = 0; n < group_.node_vectors; ++n, v += p_.slots) {
      const int64_t line = grads_ ? v : 0;
      for (int k = 0; k < p_.slots; ++k)
        heads_->complete(v + k, tile, of_tails[v + k], {no[line + k], yes_[line + k]});
      chains(n, tile).forward({no, line}, {yes_, line}, branches);
    }
  }

  // A selection's gradient is that of y times (x_i - y). Where y is nearly certain the first may be
  // huge and the second tiny, so the second is taken as x_yes * y_no - x_no * y_yes.
  void centre(const Tile& tile) {
    for (int64_t v = 0; v < group_.slot_vectors; ++v) {
      Vec *no = no_[v], *grad_y = grad_y_[v];
      const Vec* yes = yes_[v];
      for (int64_t r = 0; r < tile.rows; ++r) {
        const Vec of_yes = grad_y[r] * no[r], of_no = -grad_y[r] * yes[r];
        grad_y[r] = of_yes, no[r] = of_no;
      }
    }
  }

  const Problem<Real>& p_;
  const Tiling& tiling_;
  const Range tiles_;
  const Inputs& inputs_;
  const SavedForBackward& saved_;
  const Gradients<Real>* grads_;
  Group group_{};
  Plane selection_, own_selection_, grad_selection_;  // [slot vector][input]
  Plane yes_, own_yes_, no_, grad_y_;                 // [slot vector][row]
  std::vector<SoftSlot<Vec>> slots_;
  std::vector<Moments<Vec>> moments_;
  std::unique_ptr<InputGradient> grad_x_;
  const std::unique_ptr<Heads> heads_;
  bool headed_ = false;  // for this group; the memo then has the truth of the tails alone
};

}  // namespace
}  // namespace treeattn::cpu
