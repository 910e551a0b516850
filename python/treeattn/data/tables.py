"""Opens a table's file, and finds what in it is no data: totals and row numbers."""

import re
import warnings
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from treeattn.data.csv_file import CsvFile
from treeattn.data.table_file import ParquetFile, TableFile
from treeattn.table.columns import Column
from treeattn.table.frames import Cells, Table, bulk_numbers, distinct
from treeattn.table.numbers import CellError, NumberReader
from treeattn.table.values import Reading

_OTHER_KINDS = (".xls", ".xlsx", ".ods", ".zip", ".json", ".jsonl", ".npy", ".npz", ".feather")
_TOTAL = re.compile(r"\b(totals?|sum|summe|gesamt|somme|suma|totaa?le?|итого|合計|合计)\b", re.I)
_ROUNDING = 2e-3  # of a total, whose parts may be shown with fewer digits than they have
_DOUBLING = 2.5  # each value of a series that doubles is about the sum of those above it too
_MIN_COUNTED = 10  # rows; fewer may count up by chance


def open_table(
    path: Path, told: Reading, expected: Collection[str] = (), stored: Reading | None = None
) -> TableFile:
    suffix, stored = Path(path.name.lower().removesuffix(".gz")).suffix, stored or Reading()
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


def without_totals(batches: Iterable[Table]) -> Iterator[Table]:
    """The batches of one file, less a last row that adds up the others."""
    parts: dict[int, list[np.ndarray]] = {}  # of each column of numbers: sums and largest sizes

    def add(table: Table) -> None:
        for at, stats in list(parts.items()):
            if (numbers := _numbers(table, at)) is None:
                del parts[at]
            else:
                stats.append(
                    np.array([np.nansum(numbers), np.fmax.reduce(abs(numbers), initial=0)])
                )

    last = None
    for batch in batches:
        if last is None:
            parts = {at: [] for at in range(len(batch.columns))}
        else:
            add(last)
            yield last
        last = batch
    if last is None:
        return
    add(above := last[:-1])
    if _is_totals(last[-1:], {at: np.array(stats) for at, stats in parts.items()}):
        assert last.locate is not None
        place = last.locate(len(above))
        warnings.warn(f"{place} holds totals and is left out; --keep-totals keeps it", stacklevel=2)
        last = above
    yield last


def _numbers(table: Table, at: int) -> np.ndarray | None:
    with suppress(CellError, TypeError):
        return NumberReader(Column(""), any_unit=True).read(table, table.columns[at])
    return None


def _is_totals(row: Table, above: dict[int, np.ndarray]) -> bool:
    """One sum is enough beside a word such as Total. Without one, half the numbers must be sums."""
    sums, filled = [], 0
    for at, stats in above.items():
        if (last := _numbers(row, at)) is not None and np.isfinite(last[0]):
            total, largest, filled = stats[:, 0].sum(), stats[:, 1].max(), filled + 1
            if abs(last[0] - total) < _ROUNDING * abs(total):
                sums.append(abs(total) / largest)
    if not sums:
        return False
    texts = (str(value) for cells in row.columns for value in distinct(cells)[0])
    return any(map(_TOTAL.search, texts)) or (2 * len(sums) >= filled and max(sums) > _DOUBLING)
