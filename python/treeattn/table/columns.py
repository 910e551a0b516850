"""A model's column, and how cells are matched with its categories."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treeattn.table.frames import Cells, Table, bulk_numbers, distinct
from treeattn.table.values import (
    MEASURES,
    MISSING,
    Label,
    Reading,
    category_key,
    clean,
    is_missing,
    label,
)


@dataclass(frozen=True)
class Column:
    name: str
    categories: tuple[Label, ...] | None = None  # None for a column of numbers
    unit: str | None = None  # of the numbers in training; None if that is not known
    offset: float = 0  # is subtracted from a number before it is rounded to float32
    median: float | None = None  # what a missing number counts as, less the offset
    date_order: str | None = None  # that training's dates showed

    @cached_property
    def index(self) -> "LabelIndex":
        return LabelIndex(self.categories or ())

    @property
    def plain(self) -> bool:
        """Whether any number goes to the trees as it is."""
        return self.categories is None and not self.offset and self.unit not in MEASURES


class LabelIndex:
    """Finds a value among labels: as it is, else as it is written, else by what it counts."""

    def __init__(self, labels: Sequence[Label]) -> None:
        self.labels = labels
        self._exact = {value: at for at, value in enumerate(labels)}
        self._counted: dict[str | None, dict[float | None, int]] = {}

    def find(self, value: Any, reading: Reading) -> int | None:
        if is_missing(value) or not self.labels:
            return None
        if (at := self._exact.get(value)) is None:
            at = self._written.get(category_key(value))
        if at is None and (counted := self.counted(reading)):
            at = counted.get(_count(value, reading))
        return at

    @cached_property
    def _written(self) -> dict[str, int]:
        return {category_key(value): at for at, value in enumerate(self.labels)}

    def counted(self, reading: Reading) -> dict[float | None, int]:
        """The labels that are numbers or dates, where no two count the same."""
        if reading.decimal not in self._counted:
            counts = [_count(value, Reading(decimal=reading.decimal)) for value in self.labels]
            times = Counter(counts)
            unique = ((n, at) for at, n in enumerate(counts) if n is not None and times[n] == 1)
            self._counted[reading.decimal] = dict(unique)
        return self._counted[reading.decimal]


def _count(value: Any, reading: Reading) -> float | None:
    quantity = reading.quantity(value)
    if quantity is None or len(set(quantity.numbers)) > 1:
        return None
    number = quantity.numbers[0]
    if not abs(number) < 2**53:  # from there on, different whole numbers are one float
        return None
    return number if quantity.unit or number % 1 == 0 else float(np.float32(number))


def distinct_values(cells: Cells, name: str) -> tuple[list, np.ndarray]:
    try:
        return distinct(cells)
    except (TypeError, NotImplementedError) as error:
        raise TypeError(
            f"each cell of column {name!r} is an argument that must be a string or a number "
            f"({str(error).strip()})"
        ) from None


def categories(table: Table, cells: Cells, name: str) -> tuple[list[Label], NDArray[np.intp]]:
    """The categories that occur, sorted and in one spelling each; and each row's, or -1."""
    values, places = distinct_values(cells, name)
    marks = table.reading.missing or (MISSING if table.from_text else ())
    keys = {
        at: key
        for at in np.flatnonzero(np.bincount(places + 1, minlength=len(values) + 1)[1:]).tolist()
        if not is_missing(values[at]) and (key := category_key(values[at])) and key not in marks
    }
    spellings = {key: label(values[at]) for at, key in reversed(keys.items())}
    order = {key: at for at, key in enumerate(sorted(spellings))}
    codes = np.full(len(values) + 1, -1)
    codes[list(keys)] = [order[key] for key in keys.values()]
    labels = [spellings[key] for key in order]
    return [clean(text) if isinstance(text, str) else text for text in labels], codes[places]


class CategoryReader:
    """Reads one column of categories, in batches, and counts the values that it does not know."""

    def __init__(self, column: Column) -> None:
        self.column = column
        self.known = self.unknown = 0
        self.example: Label | None = None

    def read(self, table: Table, cells: Cells) -> NDArray[np.float32]:
        """Each row's index among the categories, or NaN."""
        column, reading = self.column, table.reading
        if not column.categories:
            return np.full(len(cells), np.nan, np.float32)
        values, places = distinct_values(cells, column.name)
        found = [column.index.find(value, reading) for value in values]
        indices = np.array([*found, None], np.float32)[places]
        strange = [
            at is None and not is_gap(x, reading) for x, at in zip(values, found, strict=True)
        ]
        self.known += len(indices) - int(np.count_nonzero(np.isnan(indices)))
        if any(strange) and (rows := np.array([*strange, False])[places]).any():
            self.unknown += int(rows.sum())
            self.example = label(values[places[rows.argmax()]])
            if type(self.example) in (int, float) and not (
                self.known or column.index.counted(reading)
            ):
                self._check_type(cells)
        return indices

    def _check_type(self, cells: Cells) -> None:
        """Most likely these are the indices of the categories, or else another column."""
        if bulk_numbers(cells, None)[2] is None:
            raise ValueError(
                f"column {self.column.name!r} holds numbers, but the model takes categories such "
                f"as {self.column.index.labels[0]!r}"
            )


def is_gap(value: Any, reading: Reading) -> bool:
    """Whether a value that is no known label stands for a missing one."""
    return is_missing(value) or category_key(value) in ("", *(reading.missing or MISSING))
