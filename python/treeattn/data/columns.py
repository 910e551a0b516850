"""Which of a user's columns hold numbers and which categories, and their float32 rows."""

import warnings
from collections import Counter
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.api import types

from treeattn.data.cells import Spelling
from treeattn.model import Column, Label, Schema, to_rows

MOST_CATEGORIES = 4096  # of one column; rarer ones count as unknown
_NUMBERS = {"integer", "floating", "mixed-integer-float", "decimal"}
_TIMES = {"datetime64", "datetime", "date", "timedelta64", "timedelta"}
_FEW = 32  # categories
_SHRINKING = 10  # rows of the mean target that each category's mean starts from


def describe(
    frame: pd.DataFrame, named: bool, signal: np.ndarray, known: NDArray[np.intp]
) -> tuple[Column, ...]:
    """The columns, with categories in the order of their mean `signal` over the `known` rows.

    In that order, one threshold on the index parts many categories from many others.
    """
    names = [str(name) if named else f"x{at}" for at, name in enumerate(frame.columns)]
    if repeated := [name for name, times in Counter(names).items() if times > 1]:
        raise ValueError(f"X has more than one column named {repeated[0]!r}")
    columns = []
    for name, (_, cells) in zip(names, frame.items(), strict=True):
        worded = _holds_categories(name, cells)
        columns.append(Column(name, _categories(name, cells, signal, known) if worded else None))
    return tuple(columns)


def training_rows(table: Any, frame: pd.DataFrame, schema: Schema) -> NDArray[np.float32]:
    """`to_rows(table)`, with a warning where float32 merges a column's values."""
    rows, sample = to_rows(table, schema), frame.iloc[:20_000]
    for at, (column, (_, cells)) in enumerate(zip(schema.columns, sample.items(), strict=True)):
        if column.categories is None and cells.dtype.kind != "b" and _may_merge(cells):
            given, kept = cells.nunique(), pd.Series(rows[: len(cells), at]).nunique()
            if kept < 0.9 * given and (kept < given / 2 or kept < 1000):
                warnings.warn(
                    f"column {column.name!r} has {given:,} distinct values, but only {kept:,} as "
                    "float32, which models read; subtract an offset or rescale it to keep them",
                    stacklevel=3,
                )
    return rows


def label(value: Any, where: str) -> Label:
    value = value.item() if isinstance(value, np.generic) else value
    if not isinstance(value, str | int | float):
        raise TypeError(
            f"{where} holds a {type(value).__name__}, but the argument must be a string or a number"
        )
    return value


def _may_merge(cells: pd.Series) -> bool:
    return getattr(cells.dtype, "itemsize", 8) > 4 or cells.dtype.kind in "iu"


def _holds_categories(name: str, cells: pd.Series) -> bool:
    if types.is_complex_dtype(cells):
        raise ValueError(f"Complex data not supported, which column {name!r} holds")
    if isinstance(cells.dtype, pd.CategoricalDtype):
        return True
    kind = types.infer_dtype(cells, skipna=True)
    if cells.dtype == object and cells.isna().all():
        return True  # of none, so that whatever it holds later is unknown and not an error
    if cells.dtype.kind in "fiu" or kind in _NUMBERS | _TIMES | {"boolean"}:
        return False
    present = cells.dropna()
    if kind != "string":
        for value in present:
            label(value, f"column {name!r}")
        if all(isinstance(value, Real) for value in present):
            return False
    _refuse_numbers(name, [str(value).strip() for value in present.unique()[:1000]])
    return True


def _refuse_numbers(name: str, texts: list[str]) -> None:
    """A few codes such as 007 are categories. Other numbers that came as text are a mistake."""
    if len(texts) <= _FEW and all(text.isdecimal() for text in texts):
        return
    words = [text for text in texts if not Spelling().resembles_number(text)]
    if 2 * len(words) <= len(texts):
        fault = f"numbers and {words[0]!r}" if words else f"numbers as text, such as {texts[0]!r}"
        raise ValueError(
            f"column {name!r} holds {fault}; convert it with pandas.to_numeric or to_datetime, or "
            "with astype('category') if it holds categories"
        )


def _categories(
    name: str, cells: pd.Series, signal: np.ndarray, known: NDArray[np.intp]
) -> tuple[Label, ...]:
    codes, distinct = cells.factorize()
    counts = np.bincount(codes + 1, minlength=len(distinct) + 1)[1:]
    # Among many categories, those of a row or two are identifiers, which would leak the target.
    least = 1 if len(distinct) <= _FEW else 5
    kept = np.argsort(-counts, kind="stable")[: min((counts >= least).sum(), MOST_CATEGORIES)]
    places, size = codes[known] + 1, len(distinct) + 1
    sums = np.bincount(places, signal[known] - signal[known].mean(), size)
    means = (sums / (np.bincount(places, minlength=size) + _SHRINKING))[1:]
    ordered = distinct[kept[np.argsort(means[kept], kind="stable")]]
    return tuple(map(_category, ordered.tolist()))


def _category(value: Any) -> Label:
    """Other objects, such as the intervals of `pandas.cut`, are matched by how they are written."""
    value = value.item() if isinstance(value, np.generic) else value
    return value if type(value) in (str, int, float, bool) else str(value)
