"""`treeattn predict`: streams rows through a model and into CSV."""

import io
import os
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path

import numpy as np

from treeattn.cli.inputs import Rows, coded, open_input
from treeattn.cli.options import check_output
from treeattn.model import Model, Task, open_atomically
from treeattn.table.frames import Cells, distinct
from treeattn.table.values import Reading, clean, is_missing, label

_FORMULA = re.compile(r"[=@\t\r]|[+-](?![\d.]*([eE][+-]?\d+)?$)")
_NEEDS_QUOTES = re.compile('[,"\r\n]|^$')


def predict(
    model: Path,
    data: Path,
    output: Path | None,
    proba: bool,
    keep: Sequence[str],
    raw: bool,
    keep_totals: bool,
    reading: Reading,
) -> None:
    _check_destination(output, [model, data])
    loaded = Model.load(model)
    columns = _Columns(loaded, proba, raw)
    source = open_input(data, reading, loaded, keep_totals)
    batches = source.with_columns(keep)
    # The header waits for the first batch, so that a bad file gives no output.
    pending = _csv([[columns.cell(name)] for name in [*source.leading, *keep, *columns.names]])
    with nullcontext(sys.stdout.buffer) if output is None else open_atomically(output) as file:
        for rows, kept in batches:
            cells = list(map(columns.copy, kept.columns))
            file.write(pending + _csv([*cells, *columns.predict(rows)]))
            pending = b""
        file.write(pending)
        file.flush()


def _check_destination(output: Path | None, inputs: list[Path]) -> None:
    check_output(output, inputs)
    if output is not None and output.suffix.lower() in (".gz", ".parquet", ".pq", ".tsv", ".xlsx"):
        raise ValueError(f"{output}: predictions are written as CSV, so end the name in .csv")
    with suppress(io.UnsupportedOperation):
        stream = os.fstat(sys.stdout.fileno())
        if output is None and any(
            os.path.samestat(stream, path.stat()) for path in inputs if path.exists()
        ):
            raise ValueError("standard output is one of the input files; send it elsewhere")


def _csv(columns: list[list[str]]) -> bytes:
    """Joins cells that are formatted once for each distinct value, which `csv` cannot do."""
    lines = columns[0] if len(columns) == 1 else map(",".join, zip(*columns, strict=True))
    return ("\n".join(lines) + "\n").encode()


def _cells(numbers: np.ndarray, form: Callable[[float], str]) -> list[str]:
    values, codes = np.unique(numbers, return_inverse=True)
    return np.array(list(map(form, values.tolist())), object)[codes].tolist()


class _Columns:
    """The columns that a model writes."""

    def __init__(self, model: Model, proba: bool, raw: bool) -> None:
        if proba and model.task is Task.VALUES:
            raise ValueError("--proba needs a model of classes or bits, but this is a regression")
        self._model, self._proba, self._raw = coded(model), proba, raw
        outputs = model.schema.outputs
        labels = model.schema.labels or range(max(2, len(model.network.unit)))
        self._labels = np.array([self.cell(str(x)) for x in labels], object)
        self.names = ["prediction"] if len(outputs) == 1 else list(outputs)
        if proba:
            self.names += [f"p({x})" for x in (labels if model.task is Task.CLASSES else outputs)]

    def cell(self, text: str) -> str:
        """Text that a spreadsheet will not run: an apostrophe goes in front of a formula."""
        text = f"'{text}" if not self._raw and _FORMULA.match(text) else text
        return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text

    def copy(self, cells: Cells) -> list[str]:
        values, places = distinct(cells)
        texts = ["" if is_missing(value) else clean(str(label(value))) for value in [*values, None]]
        return np.array(list(map(self.cell, texts)), object)[places].tolist()

    def predict(self, rows: Rows) -> list[list[str]]:
        predicted = self._model.predict(rows).reshape(len(rows), -1).T
        if self._model.task is Task.CLASSES:
            columns = self._labels[predicted].tolist()
        elif self._model.task is Task.BITS:
            columns = np.where(predicted, "1", "0").tolist()
        else:
            columns = [_cells(values, repr) for values in predicted]
        if self._proba:
            columns += [_cells(p, "{:.7g}".format) for p in self._model.predict_proba(rows).T]
        return columns
