"""The few values that leaves and weights may take, so that training can adapt to their rounding."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

ROUND_FROM, FIXED_FROM = 0.3, 0.9  # in progress
MAX_SCALE = 63  # of a tree's step, in units that all trees share

# By bits: the step, in deviations, that rounds normal numbers with the least squared error.
_STEPS = {1: 1.596, 2: 0.996, 3: 0.586, 4: 0.335}


class Scheduled(nn.Module):
    """A module that `anneal` moves along a run."""

    def set_progress(self, progress: float) -> None:
        raise NotImplementedError


def integer_scales[Array: (Tensor, np.ndarray)](
    steps: Array, least_unit: float = 0
) -> tuple[Array, Any]:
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


class WeightGrid(Scheduled):
    """Rounds a layer's weights to one step, from `ROUND_FROM` of an annealed run on."""

    progress: Tensor

    def __init__(self, bits: int, like: Tensor) -> None:
        super().__init__()
        self.bits = bits
        self.register_buffer("progress", like.new_zeros(()))

    def set_progress(self, progress: float) -> None:
        self.progress.fill_(progress)

    def step(self, weight: Tensor) -> Tensor:
        return best_step(weight.detach().flatten(), self.bits).clamp_min(1e-20)

    def rounded(self, weight: Tensor) -> Tensor:
        step, half = self.step(weight), 2 ** (self.bits - 1)
        return (weight.detach() / step).round().clamp(-half, half - 1) * step

    def forward(self, weight: Tensor) -> Tensor:
        """The gradient passes straight through."""
        return weight + (self.rounded(weight) - weight.detach()) * (self.progress >= ROUND_FROM)


def round_weights(module: nn.Module, bits: int) -> nn.Module:
    """Makes each Linear, Conv1d and Conv2d in `module` harden to weights of 2 to 8 bits.

    From 30% of an annealed run on, they are rounded in training too, which makes up for it. This is
    a torch parametrization, so call it before loading a `state_dict`. Returns the module.
    """
    if bits not in range(2, 9):
        raise ValueError(f"bits must be a whole number from 2 to 8, but is {bits!r}")
    for part in list(module.modules()):
        if (grid := weight_grid(part)) is not None:
            grid.bits = int(bits)
        elif isinstance(part, nn.Linear | nn.Conv1d | nn.Conv2d):
            parametrize.register_parametrization(part, "weight", WeightGrid(int(bits), part.weight))
    return module


def weight_grid(layer: Any) -> WeightGrid | None:
    last = (
        layer.parametrizations.weight[-1] if parametrize.is_parametrized(layer, "weight") else None
    )
    return last if isinstance(last, WeightGrid) else None


@torch.no_grad()
def rounded_weight(layer: Any) -> tuple[Tensor, float | None]:
    """A layer's weights as they harden, and their step if they have one."""
    if (grid := weight_grid(layer)) is None:
        return layer.weight, None
    weight = layer.parametrizations.weight.original
    for earlier in list(layer.parametrizations.weight)[:-1]:
        weight = earlier(weight)
    return grid.rounded(weight), grid.step(weight).item()
