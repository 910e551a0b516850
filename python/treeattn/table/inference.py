"""Works out which of a training table's columns hold numbers and which categories."""

import math
import re
import warnings
from collections import Counter

import numpy as np
from numpy.typing import NDArray

from treeattn.table.columns import Column, categories
from treeattn.table.frames import Cells, Table, bulk_numbers, is_categorical, is_untyped
from treeattn.table.numbers import CellError, NumberReader
from treeattn.table.values import MISSING, TRUTHS, Label, Reading, category_key, decimal_readings
from treeattn.text import listing

MAX_CATEGORIES = 4096  # of one column; rarer ones count as unknown
_FEW_CATEGORIES = 32  # among more, those of under _MIN_ROWS are identifiers, which leak the target
_MIN_ROWS = 5
_MAX_CODES = 12  # a rating scale or the months; more distinct numbers are a quantity
_SHRINKING = 10  # rows of the mean target that each category's mean starts from
_SAMPLE_ROWS, _SAMPLE_VALUES = 20_000, 1000  # that show what a column holds
_SEASON = re.compile(r"(\d{4})[-/](\d\d)")
_PADDED = re.compile(r"0\d+")


def infer_columns(table: Table, signal: np.ndarray, train: NDArray[np.intp]) -> tuple[Column, ...]:
    """The columns, with categories in the order of their mean `signal` over the `train` rows.

    In that order, one threshold on the index parts many categories from many others.
    """
    names = table.names or [f"x{at}" for at in range(len(table.columns))]
    if repeated := [name for name, times in Counter(names).items() if times > 1]:
        raise ValueError(f"X has more than one column named {repeated[0]!r}")
    return tuple(
        _number_column(table, cells, name)
        if holds_numbers(table, cells, name)
        else Column(name, _ordered(*categories(table, cells, name), signal, train))
        for name, cells in zip(names, table.columns, strict=True)
    )


def holds_numbers(table: Table, cells: Cells, name: str) -> bool:
    """Whether half or more of a column's distinct values look like numbers, and are not codes."""
    if name in table.categorical or is_categorical(cells):
        return False
    if getattr(getattr(cells, "dtype", None), "kind", None) == "c":
        raise ValueError(f"Complex data not supported, which column {name!r} holds")
    numbers, _, others, _ = bulk_numbers(cells[:_SAMPLE_ROWS], table.reading.decimal)
    if others is None and not is_untyped(cells):
        return True
    if len(np.unique(numbers)) > _SAMPLE_VALUES and np.isnan(numbers).mean() < 0.5:
        return True
    labels, codes = categories(table, cells, name)
    counts = np.bincount(codes + 1, minlength=len(labels) + 1)[1:]
    spread = range(0, len(labels), 1 + len(labels) // _SAMPLE_VALUES)
    rows = {
        key: int(counts[at]) for at in spread if (key := category_key(labels[at])) not in MISSING
    }
    if not rows:  # of no categories, so that what it holds later is unknown and not an error
        return False
    if set(rows) <= {*TRUTHS, "0", "1"}:
        return True
    numeric = [text for text in rows if table.reading.resembles_number(text)]
    if 2 * len(numeric) >= len(rows) and not _are_codes(rows, table.reading):
        return True
    if 2 * len(numeric) >= len(rows) or 2 * sum(map(rows.__getitem__, numeric)) > counts.sum():
        shown = listing([*numeric[:3], *(text for text in rows if text not in numeric)])
        warnings.warn(f"took {name!r} as categories, since it holds {shown}", stacklevel=2)
    return False


def _are_codes(rows: dict[str, int], reading: Reading) -> bool:
    """Seasons such as 2011-12, a few codes such as 007, or a few whole numbers beside words that
    recur, as a slip does not."""
    seasons = [_SEASON.fullmatch(text) for text in rows]
    if all(years and (int(years[1]) + 1) % 100 == int(years[2]) for years in seasons):
        return True
    if all(map(str.isdecimal, rows)):
        return len(rows) <= _FEW_CATEGORIES and any(map(_PADDED.fullmatch, rows))
    words = [text for text in rows if not text.removeprefix("-").isdecimal()]
    return 0 < len(words) <= len(rows) <= _MAX_CODES and all(
        rows[w] > 1 and not (reading.quantity(w) or decimal_readings(w)) for w in words
    )


def _number_column(table: Table, cells: Cells, name: str) -> Column:
    reader = NumberReader(Column(name), any_unit=True)
    try:
        numbers = reader.read(table, cells)
    except CellError as error:
        fix = f"pass --categorical {name!r}" if table.locate else "use astype('category')"
        raise ValueError(f"{error}; if it holds categories, {fix}") from None
    return Column(name, None, reader.unit or "", offset_for(numbers, name), None, reader.date_order)


def offset_for(numbers: np.ndarray, name: str) -> float:
    """A round number near the values, where float32 would merge them but not what is left."""
    if numbers.dtype.itemsize < 4 or numbers.dtype == np.float32:
        return 0
    values = np.unique(numbers[:: 1 + len(numbers) // _SAMPLE_ROWS])
    values = values[np.abs(values) < np.finfo(np.float32).max]

    def kept(offset: float) -> int:
        return len(np.unique((values.astype(np.float64) - offset).astype(np.float32)))

    # A column gets at most 127 thresholds, which a thousand steps place well enough.
    if (plain := kept(0)) == len(values) or plain >= max(1000, len(values) / 2):
        return 0
    low, middle, high = np.quantile(values.astype(np.float64), [0.25, 0.5, 0.75])
    offset = round(float(middle), -math.ceil(math.log10(high - low))) if high > low else 0
    if max(plain, kept(offset)) < min(0.9 * len(values), 1000):
        warnings.warn(
            f"column {name!r} has {len(values):,} distinct values, but only "
            f"{max(plain, kept(offset)):,} as float32, which models read; rescale it to keep them, "
            "or take it as categories",
            stacklevel=2,
        )
    return offset if kept(offset) > plain else 0


def _ordered(
    labels: list[Label], codes: NDArray[np.intp], signal: np.ndarray, train: NDArray[np.intp]
) -> tuple[Label, ...]:
    places, size = codes[train] + 1, len(labels) + 1
    counts = np.bincount(codes + 1, minlength=size)[1:]
    least = 1 if len(labels) <= _FEW_CATEGORIES else _MIN_ROWS
    kept = np.argsort(-counts, kind="stable")[: min((counts >= least).sum(), MAX_CATEGORIES)]
    sums = np.bincount(places, signal[train] - signal[train].mean(), size)
    means = (sums / (np.bincount(places, minlength=size) + _SHRINKING))[1:]
    return tuple(labels[at] for at in kept[np.argsort(means[kept], kind="stable")])
