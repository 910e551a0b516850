"""`treeattn eval`: scores a model in one pass over a file."""

import json
import math
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import click
import numpy as np
from numpy.typing import NDArray

from treeattn.cli.inputs import Batches, Rows, coded, open_input
from treeattn.metrics import Metrics
from treeattn.model import Column, Model, Task
from treeattn.table.columns import LabelIndex, is_gap
from treeattn.table.frames import distinct
from treeattn.table.numbers import NumberReader
from treeattn.table.values import Reading, category_key
from treeattn.text import listing

Scores = dict[str, Any]


def evaluate(
    model: Path, data: Path, target: str | None, keep_totals: bool, as_json: bool, reading: Reading
) -> None:
    loaded = Model.load(model)
    if target is not None and len(loaded.schema.outputs) > 1:
        raise ValueError(
            f"--target names one column, but the model has {len(loaded.schema.outputs)} outputs"
        )
    batches = open_input(data, reading, loaded, keep_totals).with_targets(target)
    if loaded.task is Task.CLASSES:
        scores = _classes(loaded, batches)
    else:
        numbers = _numbers(batches, [target] if target else loaded.schema.outputs)
        scores = (_bits if loaded.task is Task.BITS else _values)(coded(loaded), numbers)
    click.echo(json.dumps(scores, indent=1) if as_json else "\n".join(_lines(scores)))


def _numbers(batches: Batches, names: Iterable[str]) -> Iterator[tuple[Rows, NDArray]]:
    readers = [NumberReader(Column(name), any_unit=True) for name in names]
    for rows, table in batches:
        pairs = zip(readers, table.columns, strict=True)
        yield rows, np.stack([reader.read(table, cells) for reader, cells in pairs], 1, dtype=float)


def _classes(model: Model, batches: Batches) -> Scores:
    classes = LabelIndex(model.schema.labels or range(max(2, len(model.network.unit))))
    known, predictor = len(classes.labels), coded(model)
    unknown: dict[str, int] = {}

    def code(value: Any, reading: Reading) -> int:
        if (found := classes.find(value, reading)) is not None:
            return found
        if is_gap(value, reading):
            return -1
        return unknown.setdefault(category_key(value), known + len(unknown))

    rows: Counter[int] = Counter()
    right: Counter[int] = Counter()
    for inputs, table in batches:
        values, places = distinct(table.columns[0])
        truth = np.array([code(value, table.reading) for value in [*values, None]])[places]
        rows.update(truth.tolist())
        right.update(truth[truth == predictor.predict(inputs)].tolist())
    _check_rows(rows.total() - rows[-1], rows.pop(-1, 0))
    names = [*map(str, classes.labels), *unknown]
    if names[known:]:
        warnings.warn(f"the model does not know the classes {listing(names[known:])}", stacklevel=2)
    recall = {name: right[c] / rows[c] if rows[c] else None for c, name in enumerate(names)}
    return {
        "rows": rows.total(),
        "accuracy": right.total() / rows.total(),
        "mean_recall": float(np.mean([value for value in recall.values() if value is not None])),
        "recall": recall,
        "class_rows": {name: rows[c] for c, name in enumerate(names)},
    }


def _bits(model: Model, batches: Iterable[tuple[Rows, NDArray]]) -> Scores:
    metrics = Metrics()
    for inputs, truth in batches:
        if not np.isin(truth[~np.isnan(truth)], (0, 1)).all():
            raise ValueError("the model predicts bits, but a target is neither 0 nor 1")
        metrics.add(model.predict(inputs), truth)
    _check_rows(int(metrics.count), 0)
    return {
        "rows": int(metrics.rows),
        "accuracy": metrics.accuracy,
        "rows_wrong": int(metrics.rows_wrong),
    }


def _values(model: Model, batches: Iterable[tuple[Rows, NDArray]]) -> Scores:
    metrics, missing = Metrics(), 0
    for inputs, truth in batches:
        if np.isinf(truth).any():
            raise ValueError("a target is infinite")
        known = ~np.isnan(truth).any(axis=1)
        missing += int((~known).sum())
        metrics.add(model.values(inputs), truth, known)
    _check_rows(int(metrics.rows), missing)
    return {
        "rows": int(metrics.rows),
        "r2": None if math.isnan(metrics.r2()) else metrics.r2(),
        "rmse": math.sqrt(metrics.mean_squared_error),
        "mae": metrics.mean_absolute_error,
    }


def _check_rows(scored: int, missing: int) -> None:
    if not scored:
        raise ValueError("no row has a value for the target")
    if missing:
        message = f"left out {missing:,} of {scored + missing:,} rows, whose target is missing"
        warnings.warn(message, stacklevel=2)


def _lines(scores: Scores) -> Iterator[str]:
    for key, value in scores.items():
        if not isinstance(value, dict):
            yield f"{key.replace('_', ' '):12}{_figure(value)}"
    if "recall" in scores:
        names = {name: name if name.isprintable() else repr(name) for name in scores["recall"]}
        width = max(len("class"), *map(len, names.values()))
        yield f"\n{'class':{width}}  {'rows':>9}  recall"
        for name, shown in names.items():
            recall = _figure(scores["recall"][name])
            yield f"{shown:{width}}  {scores['class_rows'][name]:9,}  {recall}"


def _figure(value: float | None) -> str:
    if value is None:
        return "-"
    whole = isinstance(value, int) or 999.5 <= abs(value) < 1e15
    return f"{value:,.0f}" if whole else f"{value:#.4g}"
