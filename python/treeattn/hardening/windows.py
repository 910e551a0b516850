"""The windows of torch's convolutions and pooling layers."""

from typing import Any

import numpy as np
from torch import nn

from treeattn.model.stages import Axis, Pool, Shape, Window

CONVOLUTIONS: dict[type, int] = {nn.Conv1d: 1, nn.Conv2d: 2}  # and their dimensions
POOLS: dict[type, int] = {
    **dict.fromkeys([nn.MaxPool1d, nn.AvgPool1d, nn.AdaptiveMaxPool1d, nn.AdaptiveAvgPool1d], 1),
    **dict.fromkeys([nn.MaxPool2d, nn.AvgPool2d, nn.AdaptiveMaxPool2d, nn.AdaptiveAvgPool2d], 2),
}
_MAX_SUMMED = 64  # places; a larger sum would cost the stage before it precision, so it is a mean


def window_of(part: Any, dimensions: int, shape: Shape) -> Window:
    """A signal is one row of places, so only its second axis does anything."""

    def setting(name: str, default: Any, axis: int) -> Any:
        value = getattr(part, name, default)
        return value[axis] if isinstance(value, tuple | list) else value

    axes = [Axis(1, 1)] * (2 - dimensions)
    for axis, length in enumerate(shape[2 - dimensions : 2]):
        if hasattr(part, "output_size"):
            count = setting("output_size", None, axis) or length
            axes.append(Axis(count, length // count, length // count))
            if length % count:
                longest = int((Axis(count, length, 0).places(length) >= 0).sum(1).max())
                axes[-1] = Axis(count, longest, 0)
            continue
        size, stride, dilation = (
            setting(name, 1, axis) for name in ("kernel_size", "stride", "dilation")
        )
        reach, padding = dilation * (size - 1), setting("padding", 0, axis)
        both = reach * (padding == "same") if isinstance(padding, str) else 2 * padding
        count = (length + both - reach - 1) // stride + 1
        # With ceil_mode, a last window may hang over the end if it starts inside.
        if getattr(part, "ceil_mode", False) and (length + both - reach - 1) % stride:
            count += count * stride < length + both // 2
        axes.append(Axis(count, size, stride, dilation, both // 2))
    return axes[0], axes[1]


def inside(window: Window, shape: Shape) -> np.ndarray:
    """How many taps of each position lie inside the source."""
    down, across = ((a.places(n) >= 0).sum(1) for a, n in zip(window, shape[:2], strict=True))
    return np.outer(down, across)


def pooling_of(part: Any, window: Window, shape: Shape) -> tuple[Pool, int]:
    """The kind of pooling, and what its result must still be divided by."""
    if hasattr(part, "return_indices"):  # which only maxima can
        if part.return_indices:
            raise ValueError("it returns indices")
        return Pool.MAX, 1
    counts, taps = inside(window, shape), window[0].size * window[1].size
    if getattr(part, "divisor_override", None):
        return Pool.SUM, part.divisor_override
    if getattr(part, "count_include_pad", False) and any(axis.padding for axis in window):
        reaches = ((a.positions - 1) * a.stride + a.size - 2 * a.padding for a in window)
        if any(reach > length for reach, length in zip(reaches, shape[:2], strict=True)):
            raise ValueError("ceil_mode makes it count its padding unevenly")
        return Pool.SUM, taps
    return (Pool.SUM, taps) if taps <= _MAX_SUMMED and (counts == taps).all() else (Pool.MEAN, 1)
