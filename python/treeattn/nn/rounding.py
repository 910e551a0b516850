"""The few values that leaves may take, so that training can adapt to their rounding."""

from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

Array = TypeVar("Array", Tensor, np.ndarray)

ROUND_FROM, FIXED_FROM = 0.3, 0.9  # in progress
MAX_SCALE = 63  # of a tree's step, in units that all trees share

# By bits: the step, in deviations, that rounds normal numbers with the least squared error.
_STEPS = {1: 1.596, 2: 0.996, 3: 0.586, 4: 0.335}


class Scheduled(nn.Module):
    """A module that `anneal` moves along a run."""

    def set_progress(self, progress: float) -> None:
        raise NotImplementedError


def integer_scales(steps: Array, least_unit: float = 0) -> tuple[Array, Any]:
    """Each tree's step as a whole multiple of one unit, and that unit."""
    unit = (steps.max() / MAX_SCALE).clip(min=least_unit)
    return (steps / unit).round().clip(min=1), unit


def best_step(numbers: Tensor, bits: int) -> Tensor:
    """The step for `2**bits` levels around zero, for each row of `numbers`."""
    if bits not in _STEPS:  # there are levels to spare for outliers
        return numbers.abs().amax(-1) / (2 ** (bits - 1) - 0.5)
    return _STEPS[bits] * numbers.square().mean(-1).sqrt()


class LeafGrid(nn.Module):
    """A leaf's score is `origin + step * level`, with levels from `lowest` to `highest`.

    A step of zero means that nothing is rounded yet. Two classes have one score, their difference.
    """

    origin: Tensor  # [T, 1, scores]
    step: Tensor  # [T, 1, 1]

    def __init__(self, leaves: Tensor, bits: int, classes: bool) -> None:
        super().__init__()
        self.bits, self.lowest, self.highest = bits, -(2 ** (bits - 1)), 2 ** (bits - 1) - 1
        self.classes = classes
        self.register_buffer("origin", torch.empty_like(scores(leaves.detach()[:, :1], classes)))
        self.register_buffer("step", leaves.new_empty((len(leaves), 1, 1)))

    def reset_parameters(self) -> None:
        self.origin.zero_()
        self.step.zero_()

    @torch.no_grad()
    def follow(self, leaves: Tensor, progress: float) -> None:
        """Fits the grid to the leaves, unless it is too early, or late and there is one."""
        if progress < ROUND_FROM:
            self.step.zero_()
        elif progress < FIXED_FROM or not self.step.any():
            if self.classes:  # this changes no output, and leaves less to round
                leaves -= leaves.mean(-1, keepdim=True)
            values = scores(leaves, self.classes)
            centre = values.mean(1, keepdim=True)
            step = best_step((values - centre).flatten(1), self.bits)
            scales, unit = integer_scales(step, max(torch.finfo(step.dtype).tiny, 1e-20))
            self.step.copy_((scales * unit).view(-1, 1, 1))
            torch.add(centre, self.step, alpha=0.5, out=self.origin)

    def levels(self, leaves: Tensor) -> Tensor:
        steps = (scores(leaves.detach(), self.classes) - self.origin) / self.step
        return steps.round().clamp(self.lowest, self.highest)

    def forward(self, leaves: Tensor) -> Tensor:
        """The rounded leaves, whose gradient passes straight through."""
        rounded = self.origin.addcmul(self.step, self.levels(leaves))
        change = (rounded - scores(leaves.detach(), self.classes)).where(self.step > 0, 0)
        return leaves + nn.functional.pad(change, (leaves.shape[-1] - change.shape[-1], 0))


def scores(leaves: Tensor, classes: bool) -> Tensor:
    """What the leaves add to a Model's scores."""
    return leaves[..., 1:] - leaves[..., :1] if classes and leaves.shape[-1] == 2 else leaves
