"""Finds the row of column names among a file's first records."""

from collections import Counter
from collections.abc import Collection
from statistics import median_low

from treeattn.data.cells import Spelling

Rows = list[list[str]]


def extent(row: list[str]) -> int:
    """The number of cells up to the last one that is filled."""
    return max((i + 1 for i, cell in enumerate(row) if cell), default=0)


def row_with(names: Collection[str], rows: Rows) -> int | None:
    wanted = {name.casefold() for name in names}
    holding = (i for i, row in enumerate(rows) if wanted <= {cell.casefold() for cell in row})
    return next(holding, None) if wanted else None


def first_full_row(rows: Rows) -> int:
    """Passes over titles, which are mostly empty or have another length than the table's rows."""
    filled = [row for row in rows if any(row)]
    body = filled[len(filled) // 2 :]
    [(length, _)] = Counter(len(row) for row in body).most_common(1)
    usual = median_low(extent(row) for row in body)
    cells = max(sum(map(bool, row)) for row in body)
    fitting = (
        i
        for i, row in enumerate(rows)
        if extent(row) <= length and len(row) >= usual and 2 * sum(map(bool, row)) > cells
    )
    return next(fitting, rows.index(filled[0]))


def resembles_data(row: list[str], below: Rows, spelling: Spelling) -> bool:
    """Whether a row has numbers above all the numbers or, with none, repeats the words below."""
    above_numbers, repeats = [], []
    for i, cell in enumerate(row):
        column = [r[i] for r in below if i < len(r) and not spelling.is_missing(r[i])]
        if 2 * sum(map(spelling.resembles_number, column)) <= len(column):
            repeats.append(cell in column)
        elif cell:
            above_numbers.append(spelling.resembles_number(cell))
    return all(above_numbers) if above_numbers else 2 * sum(repeats) > len(repeats)
