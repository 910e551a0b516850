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

from treeattn.cli.feed import Rows, TableFeed, coded, open_feed
from treeattn.cli.options import Reading
from treeattn.data.cells import Categories, Spelling
from treeattn.data.table import Texts, listing
from treeattn.model import Model, Task

Scores = dict[str, Any]


def evaluate(model: Path, data: Path, target: str | None, as_json: bool, reading: Reading) -> None:
    loaded = Model.load(model)
    if target is not None and len(loaded.schema.outputs) > 1:
        raise ValueError(
            f"--target names one column, but the model has {len(loaded.schema.outputs)} outputs"
        )
    feed = open_feed(data, reading, loaded)
    if isinstance(feed, TableFeed) and loaded.task is Task.CLASSES:
        scores = _classes(loaded, feed.with_labels(target), reading.format().spelling)
    elif loaded.task is Task.BITS:
        scores = _bits(coded(loaded), feed.with_values(target))
    else:
        scores = _values(coded(loaded), feed.with_values(target))
    click.echo(json.dumps(scores, indent=1) if as_json else "\n".join(_lines(scores)))


def _classes(model: Model, batches: Iterable[tuple[Rows, Texts]], spelling: Spelling) -> Scores:
    classes = Categories(model.schema.labels or range(max(2, len(model.forest.bias))))
    known, predictor = len(classes.labels), coded(model)

    def code(text: str) -> int:
        return -1 if spelling.is_missing(text) and classes.find(text) is None else classes.add(text)

    rows: Counter[int] = Counter()
    right: Counter[int] = Counter()
    for inputs, labels in batches:
        truth = labels.map(code, np.int64)
        rows.update(truth.tolist())
        right.update(truth[truth == predictor.predict(inputs)].tolist())
    _check_rows(rows.total() - rows[-1], rows.pop(-1, 0))
    names = [str(label) for label in classes.labels]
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
    rows = rows_wrong = bits = bits_wrong = 0
    for inputs, truth in batches:
        cared = ~np.isnan(truth)
        if not np.isin(truth[cared], (0, 1)).all():
            raise ValueError("the model predicts bits, but a target is neither 0 nor 1")
        wrong = (model.predict(inputs) != truth) & cared
        rows, rows_wrong = rows + len(truth), rows_wrong + int(wrong.any(axis=1).sum())
        bits, bits_wrong = bits + int(cared.sum()), bits_wrong + int(wrong.sum())
    _check_rows(bits, 0)
    return {"rows": rows, "accuracy": 1 - bits_wrong / bits, "rows_wrong": rows_wrong}


def _values(model: Model, batches: Iterable[tuple[Rows, NDArray]]) -> Scores:
    """The sums are of differences from the first target, so large targets lose no digits."""
    rows = missing = 0
    sums = np.zeros((4, len(model.forest.bias)))
    centre = None
    for inputs, truth in batches:
        if np.isinf(truth).any():
            raise ValueError("a target is infinite")
        known = ~np.isnan(truth).any(axis=1)
        rows, missing = rows + int(known.sum()), missing + int((~known).sum())
        if known.any():
            truth, errors = truth[known], (model.values(inputs) - truth)[known]
            centre = truth[0] if centre is None else centre
            terms = truth - centre, (truth - centre) ** 2, errors**2, abs(errors)
            sums += [term.sum(axis=0) for term in terms]
    _check_rows(rows, missing)
    mean, square, squared_error, absolute_error = sums / rows
    variance = square - mean**2
    return {
        "rows": rows,
        "r2": float(np.mean(1 - squared_error / variance)) if variance.all() else None,
        "rmse": math.sqrt(squared_error.mean()),
        "mae": float(absolute_error.mean()),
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
