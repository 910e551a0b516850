"""Where to clamp a layer's inputs, so that rare far values do not cost the rest its precision."""

import numpy as np

from treeattn.hardening.linear import Reals
from treeattn.nn.ranges import SHARES

# The most that a clamped value is taken to cost, as a squared error in deviations of the outputs.
# A class is merely wrong, while a regression's rare large values are much of its error.
WORST_FOR_CLASSES, WORST_FOR_VALUES = 0.25, 100.0

_STEPS = 64  # what 8 bits are worth, since steps are powers of two and the weights are rounded too
_MASS = np.diff(np.concatenate([[0], (SHARES[1:] + SHARES[:-1]) / 2, [1]]))[:, None, None]
_MIDDLE, _BULK = len(SHARES) // 2, int(np.searchsorted(SHARES, 0.01))


def deviations(quantiles: Reals) -> Reals:
    """Each channel's, without its outliers unless nothing else varies."""

    def of(values: Reals) -> Reals:
        mean = (_MASS * values).sum(0).mean(1)
        return np.sqrt((_MASS * (values - mean[:, None]) ** 2).sum(0).mean(1))

    bulk = of(quantiles.clip(quantiles[_BULK], quantiles[-1 - _BULK]))
    return bulk if bulk.any() else of(quantiles)


def share_above(quantiles: Reals, low: Reals) -> Reals:
    return (_MASS * (quantiles > low[:, None])).sum(0).mean(1)


def clamped_ranges(weight: Reals, quantiles: Reals, worst: float) -> Reals:
    """The `quartiles` [5, channels], whose ends give the least error of rounding and clamping.

    From weights [outputs, taps, channels] and quantiles [SHARES, channels, places].
    """
    spread = np.linalg.norm(weight * deviations(quantiles), axis=(1, 2))
    shares = weight[spread > 0] / spread[spread > 0, None, None]
    influence = np.sqrt((shares**2).sum((0, 1)) / max(shares[..., 0].size, 1))

    def upper_end(values: Reals, low: Reals) -> Reals:
        ends = values[_MIDDLE:].max(2)
        beyond = ((values - end[:, None]).clip(min=0) * influence[:, None] for end in ends)
        clamping = [(_MASS * (far**2).clip(max=worst)).sum(0).mean(1) for far in beyond]
        costs = clamping + (influence * (ends - low) / _STEPS) ** 2 / 12
        return np.take_along_axis(ends[::-1], costs[::-1].argmin(0)[None], 0)[0]

    high = upper_end(quantiles, quantiles[_BULK].min(1))
    low = -upper_end(-quantiles[::-1], -high)
    return np.vstack([low, quantiles[_MIDDLE - 1 : _MIDDLE + 2].mean(2), high])
