"""How cells become the numbers of a model's column."""

import warnings
from typing import Any, NoReturn

import numpy as np

from treeattn.table.columns import Column, distinct_values
from treeattn.table.frames import Cells, Table, bulk_numbers
from treeattn.table.values import (
    DATE,
    DATE_ORDERS,
    DURATION,
    MEASURES,
    PERCENT,
    clean,
    decimal_readings,
    label,
)

# Plain numbers in a column of dates are seconds since 1970 only within this size. Below it lie a
# spreadsheet's day numbers, years and 20230914; above it, milliseconds.
_PLAUSIBLE_SECONDS = (3e7, 1e11)
_CENTURY = 36525 * 86400
_KINDS = {
    "": ("plain numbers", "12.5"),
    DATE: ("dates", "2021-03-04"),
    DURATION: ("durations", "1:30:00"),
    PERCENT: ("percentages", "40%"),
}


class CellError(ValueError):
    """A cell that a column of numbers cannot hold. `column` is that column's name."""

    column: str


class NumberReader:
    """Reads one column of numbers, in batches. It holds them to one unit and one order of dates.

    That unit is the column's, or with `any_unit` the first that it meets.
    """

    def __init__(self, column: Column, any_unit: bool = False) -> None:
        self.column, self._any_unit = column, any_unit
        self.unit = column.unit
        self.assumed = False  # whether plain numbers were taken for seconds or per cent
        self._orders = np.ones(len(DATE_ORDERS), bool)  # that suit all dates so far

    @property
    def date_order(self) -> str | None:
        return DATE_ORDERS[self._orders.argmax()] if self._orders.sum() == 1 else None

    def read(self, table: Table, cells: Cells) -> np.ndarray:
        """Each row's number, or NaN."""
        numbers, unit, rows, others = bulk_numbers(cells, table.reading.decimal)
        if rows is None and not (unit or self.unit or table.reading.missing):
            return numbers
        units = {unit: ~np.isnan(numbers)}
        if rows is not None:
            self._read_each(table, rows, others, numbers, units)
        if marks := table.reading.missing_numbers:
            written = np.array(marks).astype(np.result_type(numbers, np.float32))
            numbers = np.where(np.isin(numbers, written), np.nan, numbers)
        for unit in sorted(units, reverse=True):  # plain numbers come last
            held = units[unit] & ~np.isnan(numbers)
            if held.any() and not self._suits(unit, numbers[held]):
                row = int(held.argmax())
                values, places = distinct_values(cells[row : row + 1], self.column.name)
                owner = "the column holds" if self._any_unit else "the model takes"
                kind, example = _KINDS.get(self.unit or "", (f"sums in {self.unit}", "12.5"))
                cause, fix = f"but {owner} {kind}", f"write it like {example}"
                self._refuse(table, row, values[places[0]], cause, fix)
        return numbers

    def _read_each(
        self, table: Table, rows: np.ndarray, cells: Cells, numbers: np.ndarray, units: dict
    ) -> None:
        values, places = distinct_values(cells, self.column.name)
        used = np.unique(places[places >= 0]).tolist()
        readings = np.full((len(values) + 1, len(DATE_ORDERS)), np.nan)
        found = np.full(len(values) + 1, None, object)
        short = np.zeros(len(values) + 1, bool)

        def refuse(at: int, cause: str, fix: str) -> NoReturn:
            self._refuse(table, int(rows[(places == at).argmax()]), values[at], cause, fix)

        for at in used:
            if (quantity := table.reading.quantity(values[at])) is None:
                refuse(at, "which is not a number", _advice(table, values[at]))
            found[at], readings[at], short[at] = quantity
        if short.any():
            readings[short] = self._in_century(readings[short])
        valid = ~np.isnan(readings) | np.isnan(readings).all(1, keepdims=True)
        if told := table.reading.date_order:
            self._orders = np.array(DATE_ORDERS) == told
        left = np.logical_and.accumulate(valid & self._orders)
        if not left[-1].any():
            cause = f"which is not in the order {told or 'of the other dates'}"
            refuse(int(left.any(1).argmin()), cause, "write the dates as year-month-day")
        self._orders = left[-1]
        if (unclear := np.ptp(readings[:, self._orders], axis=1) > 0).any():
            told = self.column.date_order
            if told is None or not self._orders[DATE_ORDERS.index(told)]:
                orders = " or ".join(np.array(DATE_ORDERS)[self._orders])
                fix = f"pass --date-order {orders}" if table.locate else "use pandas.to_datetime"
                refuse(int(unclear.argmax()), "whose day and month could swap", fix)
            self._orders = np.array(DATE_ORDERS) == told
        if self.column.date_order and self.date_order not in (None, self.column.date_order):
            message = (
                f"the dates in {self.column.name!r} are {self.date_order}, unlike those in training"
            )
            warnings.warn(message, stacklevel=2)
        numbers[rows] = readings[places, self._orders.argmax()]
        for unit in set(found[used]):
            units.setdefault(unit, np.zeros(len(numbers), bool))[rows] |= (found == unit)[places]

    def _in_century(self, seconds: np.ndarray) -> np.ndarray:
        """Dates with years of two digits, in the century that is nearest to training's."""
        if self.column.median is not None:
            centre = self.column.median + self.column.offset
            return seconds - _CENTURY * np.round((seconds - centre) / _CENTURY)
        if np.nanmax(seconds) - np.nanmin(seconds) > 0.9 * _CENTURY:
            message = f"took the years in {self.column.name!r} to be from 1969 to 2068"
            warnings.warn(f"{message}; write them with four digits if they are not", stacklevel=2)
        return seconds

    def _suits(self, unit: str, numbers: np.ndarray) -> bool:
        trained = self.column.unit is not None
        if self.unit is None and (unit != PERCENT or self._any_unit):
            self.unit = unit
        own = self.unit or ""
        if unit == own or ("" in (unit, own) and (unit or own) not in MEASURES):
            return True  # a currency's sign may be left out
        if unit or not trained:
            return own != DATE and not numbers.any()  # zero is the same in any unit
        if own == DATE:
            largest = np.abs(numbers[np.isfinite(numbers)]).max(initial=0)
            return _PLAUSIBLE_SECONDS[0] <= largest < _PLAUSIBLE_SECONDS[1]
        self.assumed = True
        return True

    def _refuse(self, table: Table, row: int, value: Any, cause: str, fix: str) -> NoReturn:
        shown = label(value)
        shown = shown[:37] + "..." if isinstance(shown, str) and len(shown) > 40 else shown
        place = table.locate(row) if table.locate else f"row {row}"
        error = CellError(f"{place}: column {self.column.name!r} holds {shown!r}, {cause}; {fix}")
        error.column = self.column.name
        raise error


def _advice(table: Table, value: Any) -> str:
    """How to get past a cell that is not a number."""
    if table.locate is None:
        return "convert the column with pandas.to_numeric or to_datetime"
    text = clean(str(value))
    if readings := decimal_readings(text):
        fixes = [f"--decimal '{mark}' if it means {x:.15g}" for mark, x in readings.items()]
        return "pass " + ", or ".join(fixes)
    if table.reading.resembles_number(text):
        return "write it as a plain number, or as a date such as 2021-03-04"
    return f"correct it, or pass --missing={text[:40]!r}"
