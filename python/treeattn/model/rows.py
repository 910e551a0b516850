"""From the user's table to the float32 rows that every engine reads."""

import math
import warnings
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treeattn.model.schema import Schema
from treeattn.table.columns import CategoryReader
from treeattn.table.frames import NUMERIC, Table, as_table, column_names, find_columns
from treeattn.table.numbers import CellError, NumberReader
from treeattn.table.values import PERCENT, Reading
from treeattn.text import listing

_LARGEST = np.finfo(np.float32).max
NATIVE = frozenset(
    map(np.dtype, ("f4", "f8", "u1", "i2", "i4", "i8"))
)  # the engine reads these in place


def to_rows(table: Any, schema: Schema) -> NDArray[np.float32]:
    """The [rows, columns] matrix of an array, a frame, a dict of columns, or rows or records.

    A category becomes its index; a missing value or an unknown category becomes NaN; and a number
    loses its column's offset. Where the schema is `named`, columns that have names are matched by
    them and extra ones are ignored. A float32 array that needs no change is not copied.
    """
    with np.errstate(over="ignore"):
        return to_numbers(table, schema).astype(np.float32, copy=False)


def to_numbers(table: Any, schema: Schema) -> np.ndarray:
    """Like `to_rows`, but numbers of one type that the engine reads are not converted."""
    if schema.plain and (matrix := _plain_matrix(table, schema)) is not None:
        return matrix
    reader, table = RowReader(schema), as_table(table)
    rows = reader.read(table.select(column_places(table.names, len(table.columns), schema)))
    reader.warn(unknown_share=0.5, named=table.names is not None)
    return rows


def flattened(X: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Signals or images as rows. Dimensions of length 1 may be left out."""
    if shape != (-1,) and [n for n in X.shape[1:] if n != 1] != [n for n in shape if n != 1]:
        expected = ", ".join(map(str, shape))
        raise ValueError(f"X must have the shape [rows, {expected}], but has {list(X.shape)}")
    return X.reshape(len(X), math.prod(X.shape[1:]))


def sensed_rows(X: Any, schema: Schema) -> np.ndarray:
    """An estimator's signals or images as rows. They may have been flattened already."""
    X, shape = real_array(X), schema.shape or ()
    if X.shape[1:] != shape and X.shape[1:] != (len(schema.columns),):
        given, wanted = ([n for n in each if n != 1] for each in (X.shape[1:], shape))
        if given != wanted:
            hint = "; the channels go last" * (sorted(given) == sorted(wanted))
            hint += "; for one, pass X[None]" * ([n for n in X.shape if n != 1] == wanted)
            expected = ", ".join(map(str, shape))
            raise ValueError(
                f"X must have the shape [rows, {expected}], but has {list(X.shape)}{hint}"
            )
    check_gaps(X)
    return X.reshape(len(X), len(schema.columns))


def real_array(X: Any) -> np.ndarray:
    try:
        array = np.asarray(X)
        array = array.astype(np.float64) if array.dtype == object else array
    except (ValueError, TypeError) as error:
        raise ValueError(
            f"X must be one array of numbers, with rows of equal length: {error}"
        ) from None
    if array.dtype.kind not in NUMERIC:
        raise ValueError(f"X must hold real numbers, but its type is {array.dtype}")
    if np.ma.is_masked(X):
        return np.where(X.mask, np.nan, array)
    return array


def check_gaps(X: np.ndarray) -> None:
    if X.dtype.kind == "f" and X.size and not -_LARGEST <= X.min() <= X.max() <= _LARGEST:
        first = np.argwhere(~(abs(X) <= _LARGEST))[0].tolist()
        raise ValueError(
            f"X has a gap, since X{first} is {X[tuple(first)]}; fill it in or leave that row out"
        )


class RowReader:
    """Reads a table in batches. `told` overrides what the schema says of its text."""

    def __init__(self, schema: Schema, told: Reading | None = None) -> None:
        self._readers = [
            NumberReader(column) if column.categories is None else CategoryReader(column)
            for column in schema.columns
        ]
        self.reading = schema.reading.updated(told)
        # A model that learned from decimal commas may still be given points, as a whole table.
        self._open_decimal = self.reading.decimal == "," and not (told and told.decimal)

    def read(self, table: Table) -> NDArray[np.float32]:
        """`table` has the model's columns, in order."""
        if not self._open_decimal:
            return self._read(table, self.reading)
        self._open_decimal, points = False, replace(self.reading, decimal=None)
        try:
            plain = self._read(table, points)
        except CellError:
            return self._read(table, self.reading)
        try:
            rows = self._read(table, self.reading)
        except CellError:
            self.reading = points
            return plain
        if not np.array_equal(rows, plain, equal_nan=True):
            message = "took the points in numbers to group thousands, as in training"
            warnings.warn(f"{message}; --decimal . undoes that", stacklevel=2)
        return rows

    def _read(self, table: Table, reading: Reading) -> NDArray[np.float32]:
        table = replace(table, reading=reading)
        rows = np.empty((len(table), len(self._readers)), np.float32, order="F")
        with np.errstate(over="ignore"):
            for at, (reader, cells) in enumerate(zip(self._readers, table.columns, strict=True)):
                values, offset = reader.read(table, cells), reader.column.offset
                rows[:, at] = values.astype(np.float64) - offset if offset else values
        return rows

    def warn(self, unknown_share: float, named: bool) -> None:
        """Of guesses so far, and of columns in which more than a share of the values is unknown.

        In a matrix without names, plain numbers are the only way to give seconds or per cent.
        """
        strange = []
        for reader in self._readers:
            if isinstance(reader, CategoryReader):
                if reader.unknown > unknown_share * (reader.known + reader.unknown):
                    strange.append(reader)
            elif reader.assumed and named:
                unit = "per cent, so 40 is 40%" if reader.unit == PERCENT else "seconds"
                message = f"took the plain numbers in {reader.column.name!r} as {unit}"
                warnings.warn(message, stacklevel=2)
        if strange:
            names = [reader.column.name for reader in strange]
            warnings.warn(
                f"categories that the model does not know, such as {strange[0].example!r} in "
                f"{names[0]!r}, were taken as missing in {listing(names)}",
                stacklevel=2,
            )


def column_places(names: Any, width: int, schema: Schema, owner: str = "X") -> list[int]:
    """Where the model's columns stand: by name where both sides have names, and else in order."""
    wanted = [column.name for column in schema.columns]
    if names is not None and (schema.named or set(wanted) <= set(names)):
        return find_columns(names, wanted, owner)
    if width != len(wanted):
        raise ValueError(f"{owner} has {width} columns, but the model takes {len(wanted)}")
    in_order = list(map(str, range(width)))
    if names is not None and list(names) != in_order and set(names) == set(in_order):
        raise ValueError(
            f"{owner} has its numbered columns out of order, {listing(names)}; sort them, or pass "
            "an array if that is the model's order"
        )
    return list(range(width))


def _plain_matrix(X: Any, schema: Schema) -> np.ndarray | None:
    """An array or a DataFrame that holds nothing but plain numbers, in one piece."""
    if type(X) is np.ndarray and X.shape[1:] == (len(schema.columns),):
        types = {X.dtype}
    elif hasattr(X, "iloc") and X.ndim == 2:
        places = column_places(column_names(X.columns.tolist()), X.shape[1], schema)
        X = X if places == list(range(X.shape[1])) else X.iloc[:, places]
        types = set(X.dtypes.tolist())
    else:
        return None
    if not all(isinstance(dtype, np.dtype) and dtype.kind in NUMERIC for dtype in types):
        return None
    with np.errstate(over="ignore"):
        dtype = None if len(types) == 1 and types <= NATIVE else np.float32
        return np.asarray(X, dtype) if type(X) is np.ndarray else X.to_numpy(dtype)
