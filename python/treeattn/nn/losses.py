"""Losses that move, as `progress` goes from 0 to 1, to what a drawn hard tree would suffer.

The soft tree's own likelihood rewards mixtures that no hard tree can express. Each function here
returns a loss for each row and the leaves' shares of the rows; docs/maths.md has the formulas.
Eager calls run csrc/kernels/loss.h, which is tested against these.
"""

from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, logsigmoid, softplus

from treeattn.functional import is_eager


class Read(Protocol):
    """`functional.forest` with the rows and the nodes already given."""

    def __call__(
        self,
        leaves: Tensor,
        *,
        label: Tensor | None = ...,
        mean: bool = ...,
        join: bool = ...,
        variance: bool = ...,
    ) -> tuple[Tensor, Tensor]: ...


def sharpness(kind: str, trees: int, progress: Tensor) -> Tensor:
    """The constant c of the loss for this kind of leaves."""
    if kind == "values":
        return progress * progress
    return 0.05**progress if trees == 1 else 0.02 + progress * progress


def classes(read: Read, leaves: Tensor, target: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
    """A label that is no class is an error. Where looking would stall the call, it costs NaN."""
    good = (target >= 0) & (target < leaves.shape[-1])
    if is_eager(target) and target.is_cpu and not good.all():
        wrong = int(target[~good][0])
        raise ValueError(f"a label must be from 0 to {leaves.shape[-1] - 1}, but one is {wrong}")
    costs, share = _classes(read, leaves, target * good, c)
    return costs.where(good.reshape(costs.shape), torch.nan), share


def _classes(read: Read, leaves: Tensor, target: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
    if leaves.shape[0] == 1:
        out, share = read(c * leaves.log_softmax(-1), join=True)
        return _pick(out, target) / -c, share
    if leaves.shape[-1] == 2:  # the other class's margin, for either label, is cheaper to read
        margins, share = read(c * (leaves.flip(-1) - leaves), join=True)
        return softplus(_pick(margins, target) / c), share
    centre = leaves.detach().mean(-1, keepdim=True)  # no margin depends on it
    margins, share = read(c * (leaves - centre), label=target, join=True)
    # The label's own margin is zero, so this is the log-sum-exp of the margins.
    if target.dim() != 1:
        margins, target = margins.reshape(-1, leaves.shape[-1]), target.flatten()
    return cross_entropy(margins / c, target, reduction="none"), share


def bits(read: Read, leaves: Tensor, target: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
    """A target is the probability of a 1, or NaN where the bit does not matter."""
    logits = torch.cat([-leaves, leaves], -1)  # of each bit's being 0, then of its being 1
    weights = torch.cat([1 - target, target], -1).nan_to_num(0)
    if leaves.shape[0] == 1:
        out, share = read(c * logsigmoid(logits), join=True)
        return (out * weights).sum(-1) / (c * -target.shape[-1]), share
    margins, share = read(-c * logits, join=True)
    return (softplus(margins / c) * weights).sum(-1) / target.shape[-1], share


def values(read: Read, leaves: Tensor, target: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
    mean, variance, share = moments(read, leaves)
    error = mean - target
    return (error * error + c * variance).mean(-1), share


def moments(read: Read, leaves: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The mean and variance of the sum of drawn hard trees, and the shares."""
    centre = leaves.detach().mean(1, keepdim=True)
    leaves = leaves - centre
    out, share = read(torch.cat([leaves, leaves * leaves], -1), mean=True, join=True, variance=True)
    mean, variance = out.chunk(2, -1)
    return mean + centre.sum((0, 1)), variance.relu(), share


def imbalance(share: Tensor) -> Tensor:
    """How far the shares `[T, L]` are from even: their divergence, as a mean over the trees."""
    # A tree's shares sum to one, so the logarithm's own derivative adds nothing.
    trees, leaves = share.shape
    return (share * share.detach().mul(leaves).add_(1e-6).log_().div_(trees)).sum()


def _pick(out: Tensor, target: Tensor) -> Tensor:
    return out.gather(-1, target.unsqueeze(-1)).squeeze(-1)
