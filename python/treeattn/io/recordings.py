"""Recordings, which have a row for each sample, cut into windows."""

import warnings
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from treeattn.table.columns import Column
from treeattn.table.frames import Table
from treeattn.table.inference import holds_numbers
from treeattn.table.numbers import NumberReader
from treeattn.text import count

Indices = NDArray[np.intp]

MAX_VALUES = 2**30  # in all the windows that are learned from
_GAP = 10  # usual steps of a clock; a logger's jitter stays below that
_STRETCHES, _STRETCH_WINDOWS = 40, 4  # of all recordings at most, and the windows that one holds


@dataclass(frozen=True)
class Windows:
    starts: Indices
    length: int

    @classmethod
    def within(cls, parts: np.ndarray, length: int, hop: int, owner: str) -> "Windows":
        """Each run of equal `parts` has its own, from its first sample on. Below 0 is left out."""
        firsts = np.flatnonzero(np.diff(parts, prepend=parts[:1] - 1))
        sizes = np.diff(firsts, append=len(parts)) * (parts[firsts] >= 0)
        if not (sizes >= length).any():
            raise ValueError(
                f"{owner}: a window needs {length:,} samples in a row, but the longest unbroken "
                f"stretch has {sizes.max(initial=0):,}"
            )
        if short := int(((sizes > 0) & (sizes < length)).sum()):
            message = f"left out {count(short, 'piece')} of {owner}, shorter than a window"
            warnings.warn(message, stacklevel=2)
        runs = (
            at + np.arange(0, size - length + 1, hop)
            for at, size in zip(firsts, sizes, strict=True)
        )
        return cls(np.concatenate(list(runs)), length)

    def __len__(self) -> int:
        return len(self.starts)

    def batches(self, values: int) -> list["Windows"]:
        step = max(values // self.length, 1)
        return [Windows(self.starts[at:][:step], self.length) for at in range(0, len(self), step)]

    def of(self, samples: np.ndarray) -> np.ndarray:
        """`[windows, length, ...]`."""
        view = np.lib.stride_tricks.sliding_window_view(samples, self.length, axis=0)
        return np.moveaxis(view, -1, 1)[self.starts]

    def commonest(self, codes: np.ndarray) -> Indices:
        """For each window, a sample that has its commonest code; in a tie, the latest such."""
        found = []
        for batch in self.batches(2**20):
            own = batch.of(codes).astype(np.int64)
            keys = own - own.min() + np.arange(len(own))[:, None] * (np.ptp(own) + 1)
            _, kinds, counts = np.unique(keys.ravel(), return_inverse=True, return_counts=True)
            often = counts[kinds].reshape(own.shape)
            found.append(batch.starts + self.length - 1 - often[:, ::-1].argmax(1))
        return np.concatenate(found)

    def mean(self, values: np.ndarray) -> NDArray[np.float64]:
        return np.concatenate([batch.of(values).mean(1) for batch in self.batches(2**20)])


def runs(*columns: np.ndarray | None) -> Indices:
    """Numbers the runs of samples in which none of the columns changes."""
    changes = [column[1:] != column[:-1] for column in columns if column is not None]
    return np.concatenate([[0], np.any(changes, 0).cumsum()])


def numbers(table: Table, at: int) -> NDArray[np.float64]:
    name = (table.names or ())[at]
    return (
        NumberReader(Column(name), any_unit=True).read(table, table.columns[at]).astype(np.float64)
    )


def read_samples(table: Table) -> np.ndarray:
    """`[samples, channels]`, as int16 if that holds them all, and else as float32."""
    channels = []
    for at, name in enumerate(table.names or ()):
        values = numbers(table, at)
        if len(gaps := np.flatnonzero(~np.isfinite(values))):
            place = table.locate(int(gaps[0])) if table.locate else f"row {gaps[0] + 1}"
            raise ValueError(
                f"{place}: {name!r} has a gap, in {count(len(gaps), 'row')}; fill it in, or cut "
                "the recording there"
            )
        whole = not (values % 1).any() and abs(values + 0.5).max(initial=0) < 2**15
        channels.append(values.astype(np.int16 if whole else np.float32))
    return np.stack(channels, 1)


def unbroken(clock: np.ndarray) -> Indices:
    """Numbers the runs between the places where a clock jumps or goes back."""
    steps = np.diff(clock)
    usual = np.nanmedian(steps) if np.isfinite(steps).any() else 0
    jumps = (steps < 0) | ((steps > _GAP * usual) & (usual > 0))
    return np.concatenate([[0], jumps.cumsum()])


def find_channels(table: Table, window: int, kept: Collection[str]) -> tuple[list[int], int | None]:
    """The columns that are signals, and the clock among the others. Those would leak the target."""
    channels, clock = [], None
    for at, name in enumerate(table.names or ()):
        if not holds_numbers(table, table.columns[at], name):
            raise ValueError(
                f"{name!r} does not hold numbers, so it is no channel; pass --ignore {name!r}, or "
                f"--group {name!r} if it tells recordings apart"
            )
        values = numbers(table, at)
        steps = np.diff(values)
        up, down = (steps > 0).sum(), (steps < 0).sum()
        if name in kept or not up + down:
            channels.append(at)
        elif (up + down + 1) * window <= len(values) and up + down + 1 == len(pd.unique(values)):
            message = f"left out {name!r}, which looks like an identifier; --group {name!r} uses it"
            warnings.warn(f"{message} as one, and --keep {name!r} as a channel", stacklevel=2)
        elif up > window and down * window < up:
            clock = at if clock is None else clock
            message = f"took {name!r} for a clock, and no channel; --keep {name!r} keeps it"
            warnings.warn(message, stacklevel=2)
        else:
            channels.append(at)
    if not channels:
        raise ValueError("no column is left to learn from; --keep takes one as a channel")
    return channels, clock


def stretches(parts: Indices, window: int) -> Indices:
    """Cuts long parts into stretches that can be held out whole."""
    length = max(len(parts) // _STRETCHES, _STRETCH_WINDOWS * window)
    _, firsts, sizes = np.unique(parts, return_index=True, return_counts=True)
    pieces = (np.arange(len(parts)) - firsts[parts]) * (sizes // length).clip(min=1)[parts]
    return runs(parts, pieces // sizes[parts])
