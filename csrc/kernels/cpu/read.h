// Splits each tree's probability down to its leaves, and reads them:
//   sum_j = sum_l mass_l * weight_l * scaled_lj,  where the weight is 1 or the label's inverse.
// The output is the sum itself for the mean, and otherwise its logarithm with the scaling undone.
#pragma once

#include "kernels/cpu/gemm.h"
#include "kernels/cpu/leaves.h"
#include "kernels/cpu/sink.h"

namespace treeattn::cpu {
namespace {

// The forward steps, which the backward pass repeats.
class Reader : public Sink {
 protected:
  Reader(const Problem<Real>& p, const Plan& plan)
      : p_(p),
        nodes_(p.n_nodes()),
        count_(p.n_leaves()),
        leaves_(p, plan.group(0).trees),
        mass_(1, 2 * (nodes_ + count_)),
        weights_(p.label ? 2 : 0, 2 * count_),
        sums_(1, 2 * leaves_.vectors * kLanes) {
    sums_.clear();
  }

  void begin(const Group& group) override {
    group_ = group;
    leaves_.load_group(group);
  }

  // One half gives a sum with an absolute error of a few 1e-7, so the sum must not be small.
  Real smallest_sum(bool both) const {
    return both ? kSmallestTrusted<Real> : p_.coarse ? Real(0x1p-15) : Real(0x1p-6);
  }

  // The line of a table over outputs that belongs to the label of a lane's row.
  auto by_label(const Strip& strip, int q, int64_t t, const Plane& table) const {
    Real* first = reals(table[t * leaves_.vectors * kLanes]);
    return [first, label = p_.label + strip.first(q), stride = table.stride() * kLanes](int64_t r) {
      return first + label[r] * stride;
    };
  }

  // Returns mass times weight, for each leaf.
  const Vec* split_tree(const Strip& strip, int64_t t, const Vec* branch) {
    Vec *mass = mass_[0], *leaf_mass = mass + 2 * nodes_;
    for (int q = 0; q < 2; ++q) mass[q] = strip.valid(q) ? splat(1) : Vec{};
    down_the_tree(nodes_, [&](uint64_t i) {
      const Belief<Vec> children =
          split(mass[i], {branch[left_branch(i)], branch[left_branch(i) + 2]});
      mass[left_child(i)] = children.no, mass[left_child(i) + 2] = children.yes;
    });
    if (!p_.label) return leaf_mass;
    Vec *weight = weights_[0], *weighted = weights_[1];
    for (int q = 0; q < 2; ++q)
      rows_to_lanes(by_label(strip, q, t, leaves_.inverse), strip.count(q), count_, weight + q, 2);
    for (int64_t i = 0; i < 2 * count_; ++i) weighted[i] = leaf_mass[i] * weight[i];
    return weighted;
  }

  void sum_leaves(int64_t t, const Vec* weighted) {
    gemm_long(p_.outputs, 2,
              {reals(leaves_.scaled[t * count_]), 1, leaves_.scaled.stride() * kLanes},
              {weighted, 2, 1}, {sums_[0], 2, 1}, count_);
  }

  // Whether the strip can go on, with the lanes of `small` left to the wide range.
  static bool settle(const Strip& strip, bool both, const Mask* small, std::vector<int64_t>& redo) {
    if (!any((small[0] & strip.valid(0)) | (small[1] & strip.valid(1)))) return true;
    for (int q = 0; both && q < 2; ++q) note_redo(redo, strip.first(q), small[q] & strip.valid(q));
    return both;
  }

  const Problem<Real>& p_;
  const int64_t nodes_, count_;
  Group group_{};
  Leaves leaves_;
  Plane mass_, weights_, sums_;
};

class ForwardReader final : public Reader {
 public:
  ForwardReader(const Problem<Real>& p, const Plan& plan, const Outputs<Real>& outputs)
      : Reader(p, plan),
        outputs_(outputs),
        joined_(p.join ? plan.tile_rows / kStrip : 0, 2 * p.outputs),
        shares_(plan.group(0).trees * count_) {}

  void begin(const Group& group) override {
    Reader::begin(group);
    if (outputs_.share)
      std::fill_n(outputs_.share + group.first_tree * count_, group.trees * count_, 0);
  }

  bool take(const Tile& tile, bool both, const Branches& branches, Redo& redo) override {
    std::fill(shares_.begin(), shares_.end(), 0);
    Vec* sums = sums_[0];
    for (int64_t s = 0; s < tile.strips; ++s) {
      const Strip strip(tile, s);
      for (int64_t t = 0; t < group_.trees; ++t) {
        sum_leaves(t, split_tree(strip, t, branches.at(s, t * nodes_)));
        if (p_.read == Read::logsum && !take_logs(strip, t, both, redo[t])) return false;
        if (outputs_.share) add_shares(t);
        if (!p_.join) strip.store<false>(p_, sums, group_.first_tree + t, outputs_.out);
        for (int64_t i = 0; p_.join && i < 2 * p_.outputs; ++i)
          joined_[s][i] = t ? joined_[s][i] + sums[i] : sums[i];
      }
    }
    for (int64_t s = 0; p_.join && s < tile.strips; ++s)
      Strip(tile, s).store<true>(p_, joined_[s], 0, outputs_.out);
    for (int64_t i = 0; outputs_.share && i < group_.trees * count_; ++i)
      outputs_.share[group_.first_tree * count_ + i] += std::max(shares_[i], Real(0)) / p_.rows;
    return true;
  }

 private:
  bool take_logs(const Strip& strip, int64_t t, bool both, std::vector<int64_t>& redo) {
    Vec* sums = sums_[0];
    const Real smallest = smallest_sum(both), *top = reals(leaves_.top[t]);
    Mask small[2] = {};
    for (int64_t j = 0; j < p_.outputs; ++j)
      for (int q = 0; q < 2; ++q) small[q] |= sums[2 * j + q] < smallest;
    if (!settle(strip, both, small, redo)) return false;
    Vec bottom[2] = {};
    for (int r = 0; p_.label && r < std::min<int64_t>(strip.rows, kStrip); ++r)
      reals(bottom)[r] = reals(leaves_.bottom[t])[p_.label[strip.first_row + r]];
    for (int64_t j = 0; j < p_.outputs; ++j)
      for (int q = 0; q < 2; ++q)
        sums[2 * j + q] = small[q] ? Vec{} : log(sums[2 * j + q]) + (top[j] - bottom[q]);
    return true;
  }

  void add_shares(int64_t t) {
    const Vec* mass = mass_[0] + 2 * nodes_;
    Real* to = shares_.data() + t * count_;
    int64_t l = 0;
    for (; l + kLanes <= count_; l += kLanes) {
      Vec square[kLanes];
#pragma GCC unroll 16
      for (int j = 0; j < kLanes; ++j) square[j] = mass[2 * (l + j)] + mass[2 * (l + j) + 1];
      add_to(to + l, sum_each(square));
    }
    for (; l < count_; ++l) to[l] += sum_lanes(mass[2 * l] + mass[2 * l + 1]);
  }

  const Outputs<Real>& outputs_;
  Plane joined_;              // [strip][output], over the group
  std::vector<Real> shares_;  // over the tile
};

class BackwardReader final : public Reader {
 public:
  BackwardReader(const Problem<Real>& p, const Plan& plan, const Gradients<Real>& grads)
      : Reader(p, plan),
        grads_(grads),
        grad_out_(1, 2 * p.outputs),
        grad_sums_(kStrip, leaves_.vectors),
        grad_mass_(1, 2 * (nodes_ + count_)),
        grad_scaled_(plan.group(0).trees * count_, leaves_.vectors),
        grad_inverse_(p.label ? plan.group(0).trees * leaves_.vectors * kLanes : 0,
                      ceil_div(count_, kLanes)) {}

  void begin(const Group& group) override {
    Reader::begin(group);
    std::fill_n(grad_leaves(), group.trees * count_ * p_.outputs, 0);
  }

  bool take(const Tile& tile, bool both, const Branches& branches, Redo& redo) override {
    grad_scaled_.clear();
    grad_inverse_.clear();
    for (int64_t s = 0; s < tile.strips; ++s) {
      const Strip strip(tile, s);
      for (int64_t t = 0; t < group_.trees; ++t) {
        if (t == 0 || !p_.join) strip.load(p_, grads_.out, group_.first_tree + t, grad_out_[0]);
        Vec* branch = branches.at(s, t * nodes_);
        const Vec* weighted = split_tree(strip, t, branch);
        if (p_.read == Read::mean) {
          std::copy_n(grad_out_[0], 2 * p_.outputs, sums_[0]);
        } else {
          sum_leaves(t, weighted);
          if (!logs_backward(strip, both, redo[t])) return false;
        }
        sum_backward(strip, t, weighted);
        split_tree_backward(branch);
      }
    }
    add_leaf_gradients();
    return true;
  }

 private:
  Real* grad_leaves() const { return grads_.leaves + group_.first_tree * count_ * p_.outputs; }

  // Replaces the sums with their gradients. A sum whose output has no gradient may be small.
  bool logs_backward(const Strip& strip, bool both, std::vector<int64_t>& redo) {
    Vec *sums = sums_[0], *grad = grad_out_[0];
    const Real smallest = smallest_sum(both);
    Mask small[2] = {};
    for (int64_t j = 0; j < p_.outputs; ++j)
      for (int q = 0; q < 2; ++q) small[q] |= (sums[2 * j + q] < smallest) & (grad[2 * j + q] != 0);
    if (!settle(strip, both, small, redo)) return false;
    for (int64_t j = 0; j < p_.outputs; ++j)
      for (int q = 0; q < 2; ++q) {
        const int64_t i = 2 * j + q;
        sums[i] = small[q] | (grad[i] == 0) ? Vec{} : grad[i] / sums[i];
      }
    return true;
  }

  void sum_backward(const Strip& strip, int64_t t, const Vec* weighted) {
    const Plane& scaled = leaves_.scaled;
    Vec* grad = grad_mass_[0] + 2 * nodes_;
    gemm<false>(count_, 2, {reals(scaled[t * count_]), scaled.stride() * kLanes, 1},
                {sums_[0], 2, 1}, {grad, 2, 1}, {p_.outputs});
    for (int q = 0; q < 2; ++q)
      lanes_to_rows<false>(sums_[0] + q, 2, leaves_.vectors * kLanes,
                           strided(reals(grad_sums_[q * kLanes]), grad_sums_.stride() * kLanes),
                           kLanes);
    gemm<true>(count_, leaves_.vectors, {reals(weighted), kStrip, 1},
               {grad_sums_[0], grad_sums_.stride(), 1},
               {grad_scaled_[t * count_], grad_scaled_.stride(), 1}, {kStrip});
    if (p_.label) {
      Vec *weight = weights_[0], *of_log_weight = weights_[1];
      for (int64_t i = 0; i < 2 * count_; ++i)
        of_log_weight[i] = weighted[i] * grad[i], grad[i] *= weight[i];
      for (int q = 0; q < 2; ++q)
        lanes_to_rows<true>(of_log_weight + q, 2, count_, by_label(strip, q, t, grad_inverse_),
                            strip.count(q));
    }
    if (!grads_.share) return;
    const Real *share = grads_.share + (group_.first_tree + t) * count_, scale = Real(1) / p_.rows;
    for (int64_t l = 0; l < count_; ++l)
      for (int q = 0; q < 2; ++q) grad[2 * l + q] += share[l] * scale;
  }

  void split_tree_backward(Vec* branch) {
    Vec *mass = mass_[0], *grad = grad_mass_[0];
    const bool given = p_.input == Input::branches;
    up_the_tree(nodes_, [&](uint64_t i) {
      const Belief<Vec> children{grad[left_child(i)], grad[left_child(i) + 2]};
      Vec* b = branch + left_branch(i);
      grad[i] = split_backward({b[0], b[2]}, children);
      if (given) b[0] = mass[left_child(i)] * children.no;
      b[2] =
          given ? mass[left_child(i) + 2] * children.yes : mass[i] * (children.yes - children.no);
    });
  }

  void add_leaf_gradients() {
    const int64_t outputs = p_.outputs;
    for (int64_t l = 0; l < group_.trees * count_; ++l) {
      for (int64_t v = 0; v < leaves_.vectors; ++v) {
        const Vec grad =
            p_.read == Read::mean ? grad_scaled_[l][v] : grad_scaled_[l][v] * leaves_.scaled[l][v];
        add_to(grad_leaves() + l * outputs + v * kLanes, grad, outputs - v * kLanes);
      }
    }
    for (int64_t t = 0; p_.label && t < group_.trees; ++t) {
      for (int64_t j = 0; j < outputs; ++j) {
        const Real* from = reals(grad_inverse_[t * leaves_.vectors * kLanes + j]);
        Real* to = grad_leaves() + t * count_ * outputs + j;
        for (int64_t l = 0; l < count_; ++l) to[l * outputs] -= from[l];
      }
    }
  }

  const Gradients<Real>& grads_;
  Plane grad_out_;
  Plane grad_sums_;  // [row][output]
  Plane grad_mass_;
  Plane grad_scaled_, grad_inverse_;  // over the tile; the second is of the logarithm
};

}  // namespace
}  // namespace treeattn::cpu
