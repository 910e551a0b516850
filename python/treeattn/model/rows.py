"""From the user's table to the float32 rows that every engine reads."""

import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import date, datetime, time, timedelta, timezone
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treeattn.model.forest import Projection
from treeattn.model.schema import Column, Label, Schema, written

_NUMERIC = "fiub"
NATIVE = frozenset(map(np.dtype, ("f4", "f8", "u1", "i4", "i8")))  # the engine reads these in place
_FEW_ROWS = 128  # for which Python finds the distinct values sooner than pandas


def to_rows(table: Any, schema: Schema) -> NDArray[np.float32]:
    """The [rows, columns] matrix of an array, a list of rows, a DataFrame or a dict of columns.

    A category becomes its index; a missing value or an unknown category becomes NaN. Where the
    schema is `named`, columns that have names are matched by them and extra ones are ignored.
    A float32 array of numbers is returned as it is, without a copy.
    """
    all_numbers = all(column.categories is None for column in schema.columns)
    if isinstance(table, Mapping) or hasattr(table, "columns"):
        keys = column_keys(table)
        places = _column_places(keys, schema)
        if not hasattr(table, "iloc"):
            columns = [table[keys[at]] for at in places]
        else:
            table = table if places == list(range(len(keys))) else table.iloc[:, places]
            if all_numbers and all(map(_is_plain, table.dtypes.tolist())):
                with np.errstate(over="ignore"):
                    return table.to_numpy(np.float32)
            columns = [cells.array for _, cells in table.items()]
    else:
        matrix = _matrix(table, schema)
        if matrix.dtype.kind in _NUMERIC and all_numbers:
            return _as_float32(matrix)
        columns = list(matrix.T)
    lengths = {len(values) for values in columns} or {len(table)}
    if len(lengths) > 1:
        raise ValueError(f"the columns differ in length: {min(lengths)} and {max(lengths)} rows")
    rows = np.empty((lengths.pop(), len(columns)), np.float32, order="F")
    for index, (values, column) in enumerate(zip(columns, schema.columns, strict=True)):
        rows[:, index] = (
            _numbers(values, column) if column.categories is None else _indices(values, column)
        )
    return rows


def column_keys(frame: Any) -> list[Any]:
    """The names in a dict of columns, or in a pandas, Polars or Arrow table."""
    if isinstance(frame, Mapping):
        return list(frame)
    keys = frame.column_names if hasattr(type(frame), "column_names") else frame.columns
    return keys.tolist() if hasattr(keys, "tolist") else list(keys)


def to_numbers(table: Any, schema: Schema) -> np.ndarray:
    """Like `to_rows`, but a DataFrame of one type that the engine reads is not converted."""
    frame = hasattr(table, "iloc") and hasattr(table, "columns")
    if frame and all(column.categories is None for column in schema.columns):
        types = set(table.dtypes.tolist())
        if len(types) == 1 and types <= NATIVE:
            places = _column_places(column_keys(table), schema)
            if places == list(range(table.shape[1])):
                return table.to_numpy()
    return to_rows(table, schema)


def project(projection: Projection | None, rows: NDArray[np.float32]) -> NDArray[np.int32]:
    """The [rows, projections] integer features of float32 rows."""
    if projection is None:
        return np.zeros((len(rows), 0), np.int32)
    weights = projection.weights.T.astype(np.float64)
    sums = levels(projection, rows) @ weights  # exact: whole numbers below 2**53
    return (sums.astype(np.int32) + projection.bias) >> projection.shift


def levels(projection: Projection, rows: NDArray[np.float32]) -> NDArray[np.int8]:
    """The [rows, inputs] integers that a projection weighs."""
    scaled = rows[:, projection.columns] * np.exp2(projection.exponent.astype(np.float64))
    clamped = np.clip(np.floor(scaled) - projection.offset, -127, 127)
    return np.where(np.isnan(clamped), projection.fill, clamped).astype(np.int8)


def _check_width(width: int, schema: Schema) -> None:
    if width != len(schema.columns):
        raise ValueError(f"X has {width} columns, but the model takes {len(schema.columns)}")


def _matrix(table: Any, schema: Schema) -> np.ndarray:
    matrix = np.asanyarray(table)
    if matrix.dtype.kind in "US" and not isinstance(table, np.ndarray):
        matrix = np.array(table, dtype=object)  # keeps the numbers of a mixed list numbers
    if matrix.ndim != 2:
        raise ValueError(
            f"X must be a dense table of shape [rows, {len(schema.columns)}], but its shape is "
            f"{list(matrix.shape)}; write one row as [row]"
        )
    _check_width(matrix.shape[1], schema)
    return matrix if np.ma.isMaskedArray(matrix) else np.asarray(matrix)


def _is_plain(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in _NUMERIC


def _column_places(keys: list[Any], schema: Schema) -> list[int]:
    if schema.named and any(isinstance(key, str) for key in keys):
        return _places([str(key) for key in keys], [column.name for column in schema.columns])
    _check_width(len(keys), schema)
    return list(range(len(keys)))


def _places(given: list[str], wanted: list[str]) -> list[int]:
    if given == wanted:
        return list(range(len(given)))
    counts = Counter(given)
    if absent := [name for name in wanted if counts[name] == 0]:
        raise ValueError(f"X lacks the columns {_some(absent)}; it has {_some(given)}")
    if repeated := [name for name in wanted if counts[name] > 1]:
        raise ValueError(f"X has more than one column named {_some(repeated)}")
    places = {name: at for at, name in enumerate(given)}
    return [places[name] for name in wanted]


def _some(names: Sequence[str]) -> str:
    rest = f" and {len(names) - 10} more" if len(names) > 10 else ""
    return ", ".join(map(repr, names[:10])) + rest


def _as_float32(values: np.ndarray) -> NDArray[np.float32]:
    with np.errstate(over="ignore"):
        return np.ma.filled(values.astype(np.float32, copy=False), np.nan)


def _is_missing(value: object) -> bool:
    pandas = sys.modules.get("pandas")
    if value is None or (pandas is not None and (value is pandas.NA or value is pandas.NaT)):
        return True
    return isinstance(value, float | np.floating) and bool(np.isnan(value))


def _number(value: Any) -> float:
    if _is_missing(value):
        return np.nan
    if isinstance(value, date) and not isinstance(value, datetime):
        value = datetime.combine(value, time())
    if isinstance(value, datetime):
        return (value if value.tzinfo else value.replace(tzinfo=timezone.utc)).timestamp()
    return value.total_seconds() if isinstance(value, timedelta) else float(value)


def _numbers(values: Any, column: Column) -> NDArray[np.float32]:
    array = np.asanyarray(values)
    if array.dtype.kind in "Mm":  # dates count from 1970, and both count in seconds
        array = (array - np.zeros((), array.dtype)) / np.timedelta64(1, "s")
    if array.dtype.kind not in _NUMERIC:
        try:
            array = np.array([_number(value) for value in array.tolist()])
        except (TypeError, ValueError, OverflowError) as error:
            raise ValueError(f"column {column.name!r} must hold numbers: {error}") from None
    return _as_float32(array)


def _factorize(values: Any) -> tuple[list, np.ndarray]:
    """The distinct values, and each value's place among them; -1 may stand for a missing one."""
    if hasattr(values, "categories") and len(values.categories) <= max(len(values), _FEW_ROWS):
        return values.categories.tolist(), values.codes
    if hasattr(values, "factorize") and len(values) > _FEW_ROWS:
        codes, distinct = values.factorize()
        return distinct.tolist(), codes
    if type(values) is np.ndarray and values.dtype.kind in _NUMERIC:
        distinct, codes = np.unique(values, return_inverse=True)
        return distinct.tolist(), codes
    items = values.tolist() if hasattr(values, "tolist") else np.array(values, object).tolist()
    places = {value: at for at, value in enumerate(dict.fromkeys(items))}
    return list(places), np.fromiter(map(places.__getitem__, items), np.intp, len(items))


def _indices(values: Any, column: Column) -> NDArray[np.float32]:
    """A value matches the category that equals it, or else the one that is written like it."""
    categories: tuple[Label, ...] = column.categories or ()
    index = column.index
    try:
        distinct, codes = _factorize(values)
    except TypeError as error:
        raise ValueError(f"column {column.name!r} must hold categories: {error}") from None
    found = [
        np.nan if _is_missing(value) else index.get(value, index.get(written(value), np.nan))
        for value in distinct
    ]
    numeric = getattr(getattr(values, "dtype", None), "kind", "O") in "fiu"
    given = not all(map(_is_missing, distinct))
    if numeric and given and categories and not any(map(_is_number, categories)):
        raise ValueError(
            f"column {column.name!r} holds numbers, but the model takes categories such as "
            f"{categories[0]!r}"
        )
    return np.array([*found, np.nan], np.float32)[codes]


def _is_number(label: Label) -> bool:
    try:
        float(label)
    except ValueError:
        return False
    return True
