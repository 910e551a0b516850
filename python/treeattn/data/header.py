"""Finds the row of column names among a file's first records."""

import warnings
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from statistics import median_low

from treeattn.table.columns import is_gap
from treeattn.table.values import Reading
from treeattn.text import listing

Rows = list[list[str]]


def find_header(path: Path, rows: Rows, reading: Reading, expected: Collection[str]) -> int | None:
    """The first row that holds the `expected` names; else the first that is no title, if any is."""
    wanted = {name.strip().casefold() for name in expected}
    for at, row in enumerate(rows if wanted else []):
        if wanted <= {cell.casefold() for cell in row}:
            return at
    if reading.header is False:
        return None
    found = _first_full_row(rows)
    if not reading.header and _resembles_data(rows[found], rows[found + 1 :], reading):
        raise ValueError(
            f"{path}: there seems to be no header, as the table starts with "
            f"{listing(rows[found])}; pass --no-header, or --header if these are names"
        )
    if titles := [cell for row in rows[:found] for cell in row if cell]:
        warnings.warn(f"{path}: skipped {listing(titles)} above the header", stacklevel=2)
    return found


def extent(row: list[str]) -> int:
    """The number of cells up to the last one that is filled."""
    return max((at + 1 for at, cell in enumerate(row) if cell), default=0)


def _first_full_row(rows: Rows) -> int:
    """Passes over titles, which are mostly empty or have another length than the table's rows."""
    filled = [row for row in rows if any(row)] or rows
    body = filled[len(filled) // 2 :]
    [(length, _)] = Counter(len(row) for row in body).most_common(1)
    usual = median_low(extent(row) for row in body)
    cells = max(sum(map(bool, row)) for row in body)
    fitting = (
        at
        for at, row in enumerate(rows)
        if extent(row) <= length and len(row) >= usual and 2 * sum(map(bool, row)) > cells
    )
    return next(fitting, rows.index(filled[0]))


def _resembles_data(row: list[str], below: Rows, reading: Reading) -> bool:
    """Whether a row has numbers above all the numbers or, with none, repeats the words below."""
    above_numbers, repeats = [], []
    for at, cell in enumerate(row):
        column = [r[at] for r in below if at < len(r) and not is_gap(r[at], reading)]
        if 2 * sum(map(reading.resembles_number, column[:20])) <= len(column[:20]):
            repeats.append(cell in column)
        elif not is_gap(cell, reading):
            above_numbers.append(reading.resembles_number(cell))
    return all(above_numbers) if above_numbers else 2 * sum(repeats) > len(repeats)
