"""Signals, images or a recording in a NumPy .npz file."""

import zipfile
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from treeattn.text import listing


class Arrays(NamedTuple):
    x: np.ndarray
    y: np.ndarray | None
    groups: np.ndarray | None


def is_arrays_file(path: Path) -> bool:
    return path.suffix.lower() == ".npz"


def read_arrays(path: Path, split: str, needs_y: bool = True) -> Arrays:
    """`x`, `y` and `groups` in either case; or else those of a split, such as `x_train`."""
    if not zipfile.is_zipfile(path):
        raise ValueError(f"{path}: this is not a whole .npz file")
    with np.load(path) as file:
        keys = {key.lower(): key for key in file}
        suffix = "" if "x" in keys else f"_{split}"
        for name in ("x", "y")[: 1 + needs_y]:
            if name + suffix not in keys:
                raise ValueError(
                    f"{path}: it needs an array {name!r} or '{name}_{split}', but has "
                    f"{listing(list(file)) or 'none'}"
                )
        names = (keys.get(name + suffix) for name in Arrays._fields)
        try:
            x, *others = (None if name is None else file[name] for name in names)
        except (ValueError, zipfile.BadZipFile, zlib.error) as error:
            raise ValueError(
                f"{path}: an array cannot be read as plain numbers or text: {error}"
            ) from None
    assert x is not None
    if not x.ndim or any(a is not None and a.shape[:1] != x.shape[:1] for a in others):
        shapes = [list(a.shape) for a in (x, *others) if a is not None]
        raise ValueError(f"{path}: the arrays must have as many rows each, but are {shapes}")
    return Arrays(x, *(a if a is None or a[:1].size != 1 else a.ravel() for a in others))
