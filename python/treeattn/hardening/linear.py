"""Real weights as a Linear of whole numbers."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from treeattn.model import Linear
from treeattn.model.filters import SAMPLES
from treeattn.model.forest import FULL_GAIN

Reals = NDArray[np.float64]

REACH = 32  # an input is an outlier beyond this many of its own spreads, and of the outputs'
LEVELS = 64  # to 128 of a projection's steps make one spread
_ALIGNED = 2**12  # an offset that is a multiple of this keeps short thresholds short
_SPAN = 253  # levels; one is lost at either end to rounding the offset


class Rounded(NamedTuple):
    """The real outputs are about `origin + unit * sums`. The Linear has no bias or shift yet."""

    linear: Linear
    unit: Reals
    origin: Reals


class Grid(NamedTuple):
    """Says that a weight is a whole multiple of its output's `step` times its input's `size`."""

    step: Reals
    size: Reals


def round_linear(
    weight: Reals,
    ranges: Reals,
    *,
    spread: Reals | None = None,
    padding: Reals | None = None,
    floored: Reals | None = None,
    grid: Grid | None = None,
    one_unit: bool = False,
) -> Rounded:
    """From weights [outputs, taps, inputs], and the inputs' `quartiles`.

    `spread` [outputs] is the scale on which each output matters; with it, far outliers are clamped.
    `padding` [inputs] is what a missing value stands for, in place of the median.
    `floored` [inputs] is the share of values above the least one, which lose part of a step.
    """
    low, median, high = ranges[::2]
    if spread is not None:
        low, high = _window(ranges, (np.abs(weight).max(1) / spread[:, None]).max(0))
    if padding is not None:
        low, median, high = np.minimum(low, padding), padding, np.maximum(high, padding)
    median = median.clip(low, high)
    origin = weight.sum(1) @ median

    # A constant input is now part of the origin. One stays, since a Linear needs an input.
    columns = np.flatnonzero(high > low) if (high > low).any() else np.zeros(1, np.int64)
    weight = (weight * (high > low))[..., columns]
    low, high, median = low[columns], high[columns], median[columns]
    inputs = reading(columns, low, median, high)
    if grid is not None:
        inputs, level_size = _on_one_scale(inputs, low, median, high, grid.size[columns])
    fine = np.exp2(inputs.exponent.astype(np.float64))
    gain = 1 if inputs.gain is None else inputs.gain / FULL_GAIN
    # Weights that were trained rounded stay exactly so, whatever the gains were rounded to.
    weight = weight / fine if grid is None else weight / grid.size[columns] * level_size
    weight = weight.reshape(len(weight), -1)
    unit = np.abs(weight).max(1) / 127 if grid is None else grid.step * level_size
    unit = np.full_like(unit, unit.max()) if one_unit else unit
    unit = np.where(unit > 0, unit, 1 if spread is None else spread)
    linear = with_weights(inputs, (weight / unit[:, None]).clip(-128, 127))

    # Flooring takes half a step from a value on average, unless it sits on the least one.
    level = median * fine - inputs.offset - 0.5
    if inputs.gain is not None:  # which floors again, in multiples of this divisor
        level = level * gain - (1 - np.gcd(inputs.gain, FULL_GAIN) / FULL_GAIN) / 2
    if floored is None:
        level = np.where(median - low < 1 / fine, inputs.fill, level)
    else:
        least = (
            np.floor((np.floor(low * fine) - inputs.offset) * gain) + (median - low) * fine * gain
        )
        level = floored[columns] * level + (1 - floored[columns]) * least
    centre = linear.weights.reshape(len(weight), -1, len(columns)).sum(1, dtype=np.float64) @ level
    return Rounded(linear, unit, origin - unit * centre)


def for_thresholds(rounded: Rounded, spread: Reals) -> tuple[Linear, Reals]:
    """With a shift that makes the thresholds on its outputs short numbers; and its new unit."""
    most = rounded.linear.reach + 1
    shift = np.floor(np.log2(np.minimum(spread / rounded.unit, most) / LEVELS))
    shift = np.maximum(shift, np.ceil(np.log2(most)) - 22).clip(min=0)
    return replace(rounded.linear, shift=shift.astype(np.uint8)), rounded.unit * np.exp2(shift)


def _window(ranges: Reals, influence: Reals) -> tuple[Reals, Reals]:
    """Each input's extremes, drawn in where an outlier would take the other rows' resolution."""
    low, lower, median, upper, high = ranges
    reach = REACH * np.maximum(upper - lower, 1 / influence.clip(min=1e-30))
    return np.maximum(low, median - reach), np.minimum(high, median + reach)


def _on_one_scale(
    inputs: Linear, low: Reals, median: Reals, high: Reals, size: Reals
) -> tuple[Linear, float]:
    """Makes a level the same real amount in every input, where a stored one is `size`."""
    level_size = float((size / np.exp2(inputs.exponent.astype(np.float64))).max())
    exponent = np.ceil(np.log2(size / level_size) - 1e-9)
    gain = (FULL_GAIN * size / level_size / np.exp2(exponent)).round()
    return reading(inputs.columns, low, median, high, exponent, gain), level_size


def reading(
    columns: np.ndarray,
    low: Reals,
    median: Reals,
    high: Reals,
    exponent: Reals | None = None,
    gain: Reals | None = None,
) -> Linear:
    """A Linear without outputs, whose levels span each input's window: by default most finely."""
    limited = 2**24 / np.maximum(-low, high).clip(min=1e-300)  # for the offset
    if exponent is None:
        exponent = np.floor(np.log2(np.minimum(_SPAN / (high - low).clip(min=1e-300), limited)))
    exponent = exponent.clip(-128, 127)
    offset = np.floor((low + high) / 2 * np.exp2(exponent)).clip(-(2**24), 2**24)
    fill = np.floor(median * np.exp2(exponent)) - offset
    if gain is None or (gain == FULL_GAIN).all():
        return Linear.reading(columns, exponent, offset, fill.clip(-127, 127))
    fill = np.floor(fill * gain / FULL_GAIN).clip(-127, 127)
    return replace(Linear.reading(columns, exponent, offset, fill), gain=gain.astype(np.int16))


def sample_steps(ranges: Reals) -> tuple[Reals, Reals]:
    """The exponent and offset with which filters read each channel, from its quantiles.

    Whole numbers stay as they are if they fit. Others get room for four times their range.
    """
    low, high = ranges.min(0), ranges.max(0)
    whole = (ranges % 1 == 0).all() and (high - low < 2**16 - _ALIGNED).all()
    finest = np.minimum(
        2**14 / (high - low).clip(min=1e-300), 2**24 / np.maximum(-low, high).clip(min=1e-300)
    )
    exponent = np.floor(np.log2(finest)).clip(-128, 127) * (not whole or abs(ranges).max() > 2**24)
    offset = ((low + high) / 2 * np.exp2(exponent) / _ALIGNED).round() * _ALIGNED
    fits = (ranges % 1 == 0).all() and SAMPLES.min <= low.min() and high.max() <= SAMPLES.max
    return (0 * low, 0 * low) if fits else (exponent, offset.clip(-(2**24), 2**24))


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
