"""The user's signals or images as one checked array with its channels last."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from treeattn.model.rows import check_gaps, real_array
from treeattn.table.frames import MAX_COLUMNS

MIN_SAMPLES, MIN_SIDE, MAX_CHANNELS = 8, 4, 512
_FEW = 16  # samples; a window this short with more channels is all but surely turned round
_COLOURS = 4  # channels of an image, with transparency
_LOOKED_AT = 2**20  # values


def signals(X: Any, named: bool) -> np.ndarray:
    """`[rows, time, channels]`. Channels that are `named` are taken to be meant."""
    X = real_array(X)
    if X.ndim not in (2, 3) or not X.size:
        raise ValueError(
            f"X must have the shape [rows, time, channels] or [rows, time], but has {list(X.shape)}"
        )
    X = X.reshape(*X.shape[:2], -1)
    _, time, channels = X.shape
    if channels > time and not named and (time < _FEW or _roughness(X, 2) < _roughness(X, 1)):
        raise ValueError(
            f"X has the shape {list(X.shape)}, whose axes look swapped: it must be [rows, time, "
            "channels], so pass X.transpose(0, 2, 1); or else pass channel_names"
        )
    if time < MIN_SAMPLES:
        raise ValueError(
            f"a window of {time} samples is too short, and needs at least {MIN_SAMPLES}; a "
            "recording must first be cut into windows, and a table suits TreeAttentionClassifier"
        )
    return _checked(X)


def images(X: Any, named: bool) -> np.ndarray:
    """`[rows, height, width, channels]`."""
    X = real_array(X)
    if X.ndim not in (3, 4) or not X.size:
        raise ValueError(
            "X must have the shape [rows, height, width] or [rows, height, width, channels], but "
            f"has {list(X.shape)}" + "; reshape flat images first" * (X.ndim == 2)
        )
    X = X.reshape(*X.shape[:3], -1)
    if X.shape[1] <= _COLOURS < X.shape[3] and not named:
        raise ValueError(
            f"X has the shape {list(X.shape)}, whose axes look swapped: the channels go last, so "
            "pass X.transpose(0, 2, 3, 1); or else pass channel_names"
        )
    if min(X.shape[1:3]) < MIN_SIDE:
        raise ValueError(
            f"images of {X.shape[1]}x{X.shape[2]} are too small, and need {MIN_SIDE} pixels a side"
        )
    return _checked(X)


def channel_names(given: Sequence[str] | None, count: int) -> tuple[str, ...]:
    if given is None:
        return ("x",) if count == 1 else tuple(f"x{c}" for c in range(count))
    names = (given,) if isinstance(given, str) else tuple(map(str, given))
    if len(set(names)) != count or len(names) != count:
        raise ValueError(f"X has {count} channels, which need a different name each, not {given!r}")
    return names


def c_type(X: np.ndarray) -> str:
    """The array's own type if C has it, or int16 for wider integers that it holds."""
    if X.dtype.name in ("int16", "int8", "uint8", "bool"):
        return X.dtype.name.replace("bool", "uint8")
    fits = X.dtype.kind in "iu" and X.min() >= -(2**15) and X.max() < 2**15
    return "int16" if fits else "float"


def _checked(X: np.ndarray) -> np.ndarray:
    if X[0].size > MAX_COLUMNS or X.shape[-1] > MAX_CHANNELS:
        raise ValueError(
            f"a row of X may have {MAX_COLUMNS:,} values in {MAX_CHANNELS} channels, but its shape "
            f"is {list(X.shape[1:])}"
        )
    check_gaps(X)
    return X


def _roughness(X: np.ndarray, axis: int) -> float:
    """Neighbours in time are more alike than neighbouring channels."""
    some = X[:: X.size // _LOOKED_AT + 1].astype(np.float64)
    return float(np.abs(np.diff(some, axis=axis)).mean())
