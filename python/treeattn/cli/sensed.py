"""Recordings and .npz arrays: as the windows that `fit` learns from, or that a model is given."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from treeattn.io import recordings
from treeattn.io.arrays import is_arrays_file, read_arrays
from treeattn.io.examples import Examples, array_target, group_codes, whole_table
from treeattn.io.recordings import Windows, numbers, read_samples, runs
from treeattn.io.tables import open_table
from treeattn.model import Model, Task
from treeattn.model.rows import real_array, sensed_rows
from treeattn.table.columns import is_gap
from treeattn.table.frames import Table, distinct, find_columns
from treeattn.table.values import Reading

Batches = Iterator[tuple[np.ndarray, Table]]

_BATCH_VALUES = 2**21


@dataclass(frozen=True)
class Sensed:
    """A row for each window or image; or, with `parts`, for each sample."""

    X: np.ndarray
    y: pd.Series  # as for `Examples`
    weights: np.ndarray | None = None
    groups: np.ndarray | None = None
    files: np.ndarray | None = None  # each row's
    parts: np.ndarray | None = None  # no window spans two
    held_out: str = "groups"  # what the groups are

    @property
    def classify(self) -> bool:
        return self.y.dtype != np.float64

    def cut(self, length: int, hop: int, owner: str, validates: bool) -> "Sensed":
        """With `validates`, the windows get groups that share no samples, if they have none."""
        assert self.parts is not None and self.files is not None
        groups, parts, held_out = self.groups, self.parts, self.held_out
        if validates and groups is None and self._files_suffice():
            groups, held_out = self.files, "files"
        elif validates and groups is None:
            groups = parts = recordings.stretches(parts, length)
            held_out = "stretches"
        windows = Windows.within(parts, length, hop, owner)
        if len(windows) * length * self.X.shape[1] > recordings.MAX_VALUES:
            raise ValueError(f"{len(windows):,} windows are too many to learn from; raise --hop")
        if self.classify:
            y = self.y.iloc[windows.commonest(self.y.cat.codes.to_numpy())]
        else:
            y = pd.Series(windows.mean(self.y.to_numpy()), name=self.y.name)
        groups = None if groups is None or not validates else groups[windows.starts]
        if held_out == "stretches" and len(np.unique(groups)) < 2:  # type: ignore[arg-type]
            raise ValueError(f"{owner} is too short to hold a stretch out; pass --valid FILE")
        weights = None if self.weights is None else windows.mean(self.weights)
        return Sensed(windows.of(self.X), y, weights, groups, held_out=held_out)

    def _files_suffice(self) -> bool:
        """Whether training can do without some files: each class must be in several."""
        kinds = self.y.cat.codes if self.classify else np.zeros(len(self.y))
        return pd.Series(self.files).groupby(np.asarray(kinds)).nunique().min() >= 3


def from_tables(examples: Examples, channels: list[int], clock: int | None) -> Sensed:
    """A row that was left out for want of a target breaks the recording too."""
    assert examples.origins is not None
    files, rows = examples.origins
    ticks = None if clock is None else recordings.unbroken(numbers(examples.X, clock))
    parts = runs(files, rows - np.arange(len(rows)), examples.groups, ticks)
    samples = read_samples(examples.X.select(channels))
    return Sensed(samples, examples.y, examples.weights, examples.groups, files, parts)


def from_arrays(
    paths: Sequence[Path], split: str, classify: bool | None, images: bool, is_recording: bool
) -> Sensed:
    read = [read_arrays(path, split) for path in paths]
    shapes = {(each.x.shape[1:], each.groups is None) for each in read}
    if len(shapes) > 1:
        raise ValueError("the files' arrays differ in shape, or only some have groups")
    x, y, groups = (None if a[0] is None else np.concatenate(a) for a in zip(*read, strict=True))
    assert y is not None
    if y.ndim != 1:
        raise ValueError(f"{paths[0]}: y must have one target a row, but is {list(y.shape)}")
    X, target = real_array(x), array_target(y, classify)
    if not is_recording:
        return Sensed(_squared(X) if images else X, target, groups=groups)
    files = np.arange(len(read)).repeat([len(each.x) for each in read])
    if X.ndim > 2:
        raise ValueError(
            f"{paths[0]}: x is {list(X.shape)}, so it is in windows already; drop --window"
        )
    return Sensed(X.reshape(len(X), -1), target, None, groups, files, runs(files, groups))


def _squared(X: np.ndarray) -> np.ndarray:
    side = math.isqrt(X.shape[-1])
    return X.reshape(len(X), side, side) if X.shape[1:] == (side * side,) else X


def _found(names: Sequence[str], name: str | None) -> list[int]:
    with suppress(ValueError):
        return find_columns(names, [name] if name else [], "")
    return []


class SensedInput:
    """For a model of signals or images. A recording is read whole, and cut in batches."""

    def __init__(self, path: Path, told: Reading, model: Model) -> None:
        schema, self._model, self._owner = model.schema, model, str(path)
        assert schema.sensor is not None and schema.shape is not None
        self._sensor, self._length = schema.sensor, schema.shape[0]
        self._parts: np.ndarray | None = None
        self._read_arrays(path) if is_arrays_file(path) else self._read_table(path, told)
        self.leading = ("first_row",) * (self._parts is not None)  # columns that predictions add

    def with_columns(self, names: Sequence[str]) -> Batches:
        """A window has the cells of its last row."""
        kept = self._table.select(find_columns(self._table.names or (), names, self._owner))
        if self._parts is None:
            return self._batches(None, kept)
        windows = self._windows(self._parts)
        kept = kept[windows.starts + self._length - 1]
        columns = [windows.starts + 1, *kept.columns]
        return self._batches(windows, replace(kept, names=[*self.leading, *names], columns=columns))

    def with_targets(self, target: str | None) -> Batches:
        names = self._table.names or ()
        wanted = [target] if target else ["y"] if self._arrays else self._model.schema.outputs
        table = self._table.select(find_columns(names, wanted, self._owner))
        if self._parts is None:
            return self._batches(None, table)
        values, codes = distinct(table.columns[0])
        gaps = np.array([is_gap(value, table.reading) for value in [*values, None]])[codes]
        windows = self._windows(np.where(gaps, -1, self._parts))
        if self._model.task is Task.VALUES:
            return self._batches(
                windows, Table(wanted, [windows.mean(numbers(table, 0))], len(windows))
            )
        return self._batches(windows, table[windows.commonest(codes)])

    def _read_arrays(self, path: Path) -> None:
        x, y, groups = read_arrays(path, "test", needs_y=False)
        given = {
            name: a for name, a in (("y", y), ("groups", groups)) if a is not None and a.ndim == 1
        }
        self._arrays, self._x = True, x
        self._table = Table(list(given), list(given.values()), len(x))
        if not self._sensor.is_image and x.ndim < 3 and x[:1].size == len(self._sensor.channels):
            self._x, self._parts = x.reshape(len(x), -1), runs(np.zeros(len(x)), groups)

    def _read_table(self, path: Path, told: Reading) -> None:
        sensor = self._sensor
        if sensor.is_image:
            raise ValueError(f"{path}: a model of images takes an .npz file")
        file = open_table(path, told, sensor.channels, self._model.schema.reading)
        self._arrays, self._table = False, whole_table(file, keep_totals=True)
        table, names = self._table, list(file.names)
        self._x = read_samples(table.select(find_columns(names, sensor.channels, self._owner)))
        groups = ticks = None
        for at in _found(names, sensor.group):
            groups = group_codes(table.select([at]))
        for at in _found(names, sensor.clock):
            ticks = recordings.unbroken(numbers(table, at))
        self._parts = runs(np.zeros(len(table)), groups, ticks)

    def _windows(self, parts: np.ndarray) -> Windows:
        return Windows.within(parts, self._length, self._sensor.pace(self._length), self._owner)

    def _batches(self, windows: Windows | None, others: Table) -> Batches:
        step = max(_BATCH_VALUES // len(self._model.schema.columns), 1)
        for part in (slice(at, at + step) for at in range(0, len(others), step)):
            x = (
                self._x[part]
                if windows is None
                else Windows(windows.starts[part], self._length).of(self._x)
            )
            yield sensed_rows(x, self._model.schema), others[part]
