// The arithmetic of one node, on probabilities, for any number type: a scalar, a vector or Wide.
//
// A slot maps its selected input y, and the verdict r of the slots after it, to a verdict:
//   z = y XOR negate;  right = z > boundary, or z == boundary and r.
// Both halves of a belief are sums of non-negative products, so each keeps its relative precision.
// The halves sum to one, so a gradient is a single number: the change as probability moves from
// `no` to `yes`.
#pragma once

#include "kernels/args.h"

namespace treeattn {

template <class N>
struct Belief {
  N no, yes;
};

// P(win | y), P(tie | y) and P(lose | y) of the negated input against the boundary.
template <class N>
struct SoftSlot {
  Belief<N> negate, boundary;
  N win[2], tie[2], lose[2];
};

template <class N>
TREEATTN_INLINE SoftSlot<N> make_slot(const Belief<N>& n, const Belief<N>& b) {
  return {n,
          b,
          {n.yes * b.no, n.no * b.no},
          {n.yes * b.yes + n.no * b.no, n.no * b.yes + n.yes * b.no},
          {n.no * b.yes, n.yes * b.yes}};
}

template <class N>
TREEATTN_INLINE N expect(const N (&given)[2], const Belief<N>& y) {
  return given[0] * y.no + given[1] * y.yes;
}

// One step of the chain. It starts at the last slot, with a `rest` that is certainly true.
template <class N>
TREEATTN_INLINE Belief<N> compare(const SoftSlot<N>& slot, const Belief<N>& y,
                                  const Belief<N>& rest) {
  const N tie = expect(slot.tie, y);
  return {expect(slot.lose, y) + tie * rest.no, expect(slot.win, y) + tie * rest.yes};
}

// The true half of `compare` alone: a third of the work, with absolute precision only.
template <class N>
TREEATTN_INLINE N compare_yes(const SoftSlot<N>& slot, const N& y, const N& rest) {
  const N win = slot.win[0] + (slot.win[1] - slot.win[0]) * y;
  const N tie = slot.tie[0] + (slot.tie[1] - slot.tie[0]) * y;
  return win + tie * rest;
}

// Sums over rows of gradient * P(y) * P(rest): all that a slot's own gradients need.
template <class N>
struct Moments {
  N at[2][2];
};

// Takes the gradient of a slot's verdict, from the first slot to the last. Replaces it with the
// gradient of `rest`, and returns that of `y`.
template <class N>
TREEATTN_INLINE N compare_backward(const SoftSlot<N>& slot, const Belief<N>& y,
                                   const Belief<N>& rest, N& grad, Moments<N>& moments) {
  const N no = grad * rest.no, yes = grad * rest.yes;
  moments.at[0][0] = moments.at[0][0] + y.no * no;
  moments.at[0][1] = moments.at[0][1] + y.no * yes;
  moments.at[1][0] = moments.at[1][0] + y.yes * no;
  moments.at[1][1] = moments.at[1][1] + y.yes * yes;
  grad = grad * expect(slot.tie, y);
  const N sign = slot.negate.no - slot.negate.yes;
  return (sign * slot.boundary.no) * no + (sign * slot.boundary.yes) * yes;
}

template <class N>
TREEATTN_INLINE N negate_logit_gradient(const SoftSlot<N>& slot, const Moments<N>& m) {
  const Belief<N>&n = slot.negate, &b = slot.boundary;
  return n.no * n.yes * (b.no * (m.at[0][0] - m.at[1][0]) + b.yes * (m.at[0][1] - m.at[1][1]));
}

template <class N>
TREEATTN_INLINE N boundary_logit_gradient(const SoftSlot<N>& slot, const Moments<N>& m) {
  const Belief<N>&n = slot.negate, &b = slot.boundary;
  return -(b.no * b.yes * (n.no * (m.at[1][0] + m.at[0][1]) + n.yes * (m.at[0][0] + m.at[1][1])));
}

// A node passes its probability `mass` to its children.
template <class N>
TREEATTN_INLINE Belief<N> split(const N& mass, const Belief<N>& branch) {
  return {mass * branch.no, mass * branch.yes};
}

// The gradient of a node's mass, from those of its children's. Its branch has the gradient
// mass * (children.yes - children.no).
template <class N>
TREEATTN_INLINE N split_backward(const Belief<N>& branch, const Belief<N>& children) {
  return branch.no * children.no + branch.yes * children.yes;
}

}  // namespace treeattn
