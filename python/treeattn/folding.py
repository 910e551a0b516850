"""A Linear in front of thresholds, as a Model's integer projection."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from treeattn.model import Projection

Reals = NDArray[np.float64]

WATCHED_ROWS = 13  # of each batch give the quartiles; all of them give the extremes
WATCH_RATE = 0.02
REACH = 32  # an input is an outlier beyond this many of its own spreads, and of the outputs'
LEVELS = 64  # to 128 of a projection's steps make one spread


def quartiles(x: Tensor) -> Tensor:
    """The least value, three quartiles and greatest value of each column, `[5, columns]`."""
    return x.sort(0).values[[round((len(x) - 1) * k / 4) for k in range(5)]]


class InputRanges(nn.Module):
    """The `quartiles` of what a Linear was given in training. Empty until it watches one."""

    seen: Tensor

    def __init__(self, like: Tensor) -> None:
        super().__init__()
        self.register_buffer("seen", like.new_empty((5, 0)))

    def watch(self, linear: nn.Linear) -> None:
        if self.seen.shape[1] != linear.in_features:
            self.seen = self.seen.new_full((5, linear.in_features), torch.nan)
        if self._observe not in linear._forward_pre_hooks.values():
            linear.register_forward_pre_hook(self._observe)

    def _observe(self, linear: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if not (linear.training and inputs and inputs[0].numel()):
            return
        x, seen = inputs[0].detach().reshape(-1, self.seen.shape[1]).to(self.seen), self.seen
        new, old = quartiles(x[:WATCHED_ROWS])[1:4], seen[1:4]
        moved = old.lerp(new, WATCH_RATE).where(old.isfinite(), new)
        seen[1:4] = moved.where(new.isfinite(), old)
        seen[0], seen[4] = seen[0].fmin(x.amin(0)), seen[4].fmax(x.amax(0))

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *others: Any) -> None:
        if f"{prefix}seen" in state:
            self.seen = self.seen.new_empty(state[f"{prefix}seen"].shape)
        super()._load_from_state_dict(state, prefix, *others)


def fold(weight: Reals, cuts: Reals, spread: Reals, ranges: Reals) -> tuple[Projection, Reals]:
    """The projection and whole thresholds `[P, count]` that stand for `weight @ x > cuts`.

    `spread` `[P]` is the scale on which each output matters, and `ranges` the inputs' `quartiles`.
    """
    low, high = _window(ranges, (np.abs(weight) / spread[:, None]).max(0))
    median = ranges[2].clip(low, high)
    cuts = cuts - (weight @ median)[:, None]

    # A constant input is now part of the cuts. One stays, since a projection needs an input.
    columns = np.flatnonzero(high > low) if (high > low).any() else np.zeros(1, np.int64)
    weight = (weight * (high > low))[:, columns]
    low, high, median = low[columns], high[columns], median[columns]
    exponent = exponents(low, high)
    scale = np.exp2(exponent)
    offset = np.floor((low + high) / 2 * scale)

    # Flooring takes half a step from a value on average, unless most rows sit on the least one.
    level = median * scale - offset
    level = np.where(median - low < 1 / scale, np.floor(level), level - 0.5)
    unit = np.abs(weight / scale).max(1) / 127
    unit = np.where(unit > 0, unit, spread)
    weights = (weight / scale / unit[:, None]).round()

    # The sums that pass are those from `least` on, which the shift rounds to a short number.
    most = 127 * np.abs(weights).sum(1, keepdims=True) + 1
    least = (np.floor(cuts / unit[:, None] + (weights @ level)[:, None]) + 1).clip(-most, most)
    shift = np.floor(np.log2(np.minimum(spread / unit, most[:, 0]) / LEVELS))
    shift = np.maximum(shift, np.ceil(np.log2(most[:, 0])) - 23).clip(min=0)
    projection = Projection(
        columns=columns.astype(np.int32),
        exponent=exponent.astype(np.int8),
        offset=offset.astype(np.int32),
        fill=level.round().clip(-127, 127).astype(np.int8),
        weights=weights.astype(np.int8),
        bias=np.zeros(len(weights), np.int32),
        shift=shift.astype(np.uint8),
    )
    return projection, (least / np.exp2(shift)[:, None]).round() - 1


def _window(ranges: Reals, influence: Reals) -> tuple[Reals, Reals]:
    """Each input's extremes, drawn in where an outlier would take the other rows' resolution."""
    low, lower, median, upper, high = ranges
    reach = REACH * np.maximum(upper - lower, 1 / influence.clip(min=1e-30))
    return np.maximum(low, median - reach), np.minimum(high, median + reach)


def exponents(low: Reals, high: Reals) -> Reals:
    """The finest steps, as powers of two, that span the window and keep the offset in its limit."""
    spanning = 253 / (high - low).clip(min=1e-300)
    limited = 2**24 / np.maximum(-low, high).clip(min=1e-300)
    return np.floor(np.log2(np.minimum(spanning, limited))).clip(-128, 127)
