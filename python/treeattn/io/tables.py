"""Opens a table's file, and finds what in it is no data: totals and row numbers."""

import re
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path

import numpy as np

from treeattn.io.csv_file import CsvFile
from treeattn.io.table_file import ParquetFile, TableFile
from treeattn.table.columns import Column
from treeattn.table.frames import Cells, Table, bulk_numbers, distinct, is_untyped
from treeattn.table.numbers import CellError, NumberReader
from treeattn.table.values import Reading

_OTHER_KINDS = (".xls", ".xlsx", ".ods", ".zip", ".json", ".jsonl", ".npy", ".feather")
_TOTAL = re.compile(r"\b(totals?|sum|summe|gesamt|somme|suma|totaa?le?|итого|合計|合计)\b", re.I)
_ROUNDING = 2e-3  # of a total, whose parts may be shown with fewer digits than they have
_DOUBLING = 2.5  # each value of a series that doubles is about the sum of those above it too
_FOOT_ROWS = 4  # totals may stand above an average or a note
_MIN_COUNTED = 10  # rows; fewer may count up by chance


def open_table(
    path: Path, told: Reading, expected: Collection[str] = (), stored: Reading | None = None
) -> TableFile:
    suffix, stored = Path(path.name.lower().removesuffix(".gz")).suffix, stored or Reading()
    if suffix == ".npz":
        raise ValueError(f"{path}: arrays suit only a model of signals or images")
    if suffix in _OTHER_KINDS:
        raise ValueError(f"{path}: this kind of file is not read; save it as CSV or Parquet")
    if suffix in (".parquet", ".pq"):
        return ParquetFile(path, stored.updated(told))
    return CsvFile(path, told, stored, expected)


def counts_rows(cells: Cells) -> bool:
    """Whether a column is 0, 1, 2... or 1, 2, 3..., which gives away a sorted target."""
    if len(cells) < _MIN_COUNTED or bulk_numbers(cells[:2], None)[0].tolist() not in (
        [0, 1],
        [1, 2],
    ):
        return False
    return bool((np.diff(bulk_numbers(cells, None)[0]) == 1).all())


def without_totals(read: Callable[[], Iterable[Table]]) -> Iterator[Table]:
    """The batches of one file, less a row at the end that adds up the others."""
    last, batches = None, 0
    for batches, batch in enumerate(read()):  # noqa: B007
        if last is not None:
            yield last
        last = batch
    if last is None:
        return
    named = [row for row in range(len(last))[-_FOOT_ROWS:] if _says_total(last, row)]
    end = named[0] if named else len(last) - 1
    row, above = last[end : end + 1], last[:end]
    values = np.array([_numbers(row, cells)[0] for cells in row.columns])
    if named or (abs(values) > _DOUBLING * _sums(above)[1]).any():  # worth reading the file again
        parts = np.array([_sums(table) for table in chain(islice(read(), batches), [above])])
        total, largest = parts[:, 0].sum(0), parts[:, 1].max(0)
        sums = abs(values - total) < _ROUNDING * abs(total)
        # One sum is enough beside a word such as Total. Without one, half the numbers must be sums.
        telling = (sums & (abs(total) > (1 if named else _DOUBLING) * largest)).any()
        if telling and (named or 2 * sums.sum() >= np.isfinite(values).sum()):
            place = row.locate(0) if row.locate else "a row"
            below = ", with what follows" * (end + 1 < len(last))
            message = f"{place} holds totals and is left out{below}; --keep-totals keeps it"
            warnings.warn(message, stacklevel=2)
            last = above
    yield last


def _says_total(table: Table, row: int) -> bool:
    """Whether a row has such a word, and not as a category that rows above it have too."""
    for cells in filter(is_untyped, table.columns):
        word = cells[row].as_py()
        if word and _TOTAL.search(word) and word not in distinct(cells[:row])[0]:
            return True
    return False


def _numbers(table: Table, cells: Cells) -> np.ndarray:
    """NaN where a column holds anything but finite numbers."""
    with suppress(CellError, TypeError):
        numbers = NumberReader(Column(""), any_unit=True).read(table, cells)
        return np.where(np.isfinite(numbers), numbers, np.nan)
    return np.full(len(table), np.nan)


def _sums(table: Table) -> np.ndarray:
    """Each column's sum, and its largest size."""
    columns = (np.nan_to_num(_numbers(table, cells)) for cells in table.columns)
    return np.array([(cells.sum(), abs(cells).max(initial=0)) for cells in columns]).T
