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


def find_header(
    path: Path, rows: Rows, reading: Reading, told: bool | None, expected: Collection[str]
) -> int | None:
    """The first row that holds the `expected` names; else the first that is no title, if any is.

    `told` is what the user says of this file, where `reading` may be what a model remembers.
    """
    wanted = {name.strip().casefold() for name in expected}
    for at, row in enumerate(rows if wanted else []):
        if wanted <= {cell.casefold() for cell in row}:
            return at
    found = _first_full_row(rows)
    if reading.header is False:
        numbered = len(rows[0]) > 1 and rows[0] == list(map(str, range(len(rows[0]))))
        worded = _above_numbers(rows[0], rows[1:], reading)
        if told is None and (numbered or (worded and not any(worded))):
            raise ValueError(
                f"{path}: the model's own file had no header, but this one starts with "
                f"{listing(rows[0])}; pass --header if these are names, or else --no-header"
            )
        return None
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


def _above_numbers(row: list[str], below: Rows, reading: Reading) -> list[bool]:
    """For each filled cell above a column of numbers, whether it is one too."""
    found = []
    for at, cell in enumerate(row):
        column = [r[at] for r in below[:20] if at < len(r) and not is_gap(r[at], reading)]
        if 2 * sum(map(reading.resembles_number, column)) > len(column) and not is_gap(
            cell, reading
        ):
            found.append(reading.resembles_number(cell))
    return found


def _resembles_data(row: list[str], below: Rows, reading: Reading) -> bool:
    """Whether a row has numbers above all the numbers or, with none, repeats the words below."""
    if numbers := _above_numbers(row, below, reading):
        return all(numbers)
    repeats = (any(r[at : at + 1] == [cell] for r in below) for at, cell in enumerate(row) if cell)
    return 2 * sum(repeats) > len(row)
