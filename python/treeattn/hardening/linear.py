"""A Linear in front of thresholds, as a Model's integer projection."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from treeattn.model import Linear

Reals = NDArray[np.float64]

REACH = 32  # an input is an outlier beyond this many of its own spreads, and of the outputs'
LEVELS = 64  # to 128 of a projection's steps make one spread


def fold(weight: Reals, cuts: Reals, spread: Reals, ranges: Reals) -> tuple[Linear, Reals]:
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
    inputs = reading(columns, low, median, high)
    scale, offset = np.exp2(inputs.exponent.astype(np.float64)), inputs.offset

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
    projection = with_weights(inputs, weights, shift=shift)
    return projection, (least / np.exp2(shift)[:, None]).round() - 1


def _window(ranges: Reals, influence: Reals) -> tuple[Reals, Reals]:
    """Each input's extremes, drawn in where an outlier would take the other rows' resolution."""
    low, lower, median, upper, high = ranges
    reach = REACH * np.maximum(upper - lower, 1 / influence.clip(min=1e-30))
    return np.maximum(low, median - reach), np.minimum(high, median + reach)


def reading(columns: np.ndarray, low: Reals, median: Reals, high: Reals) -> Linear:
    """A Linear without outputs, whose levels span each input's window in the finest steps."""
    spanning = 253 / (high - low).clip(min=1e-300)
    limited = 2**24 / np.maximum(-low, high).clip(min=1e-300)  # for the offset
    exponent = np.floor(np.log2(np.minimum(spanning, limited))).clip(-128, 127)
    offset = np.floor((low + high) / 2 * np.exp2(exponent))
    fill = (np.floor(median * np.exp2(exponent)) - offset).clip(-127, 127)
    return Linear.reading(columns, exponent, offset, fill)


def with_weights(
    inputs: Linear, weights: Reals, bias: Reals | int = 0, shift: Reals | int = 0
) -> Linear:
    """Gives outputs to a `reading`. The weights and the bias are in steps, and are rounded here."""
    return replace(
        inputs,
        weights=weights.round().astype(np.int8),
        bias=np.broadcast_to(np.round(bias), len(weights)).astype(np.int32),
        shift=np.broadcast_to(np.round(shift), len(weights)).astype(np.uint8),
    )
