"""Arrays, frames and records as one type: named columns, each in NumPy, pandas or Arrow form."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treeattn.table.values import DATE, DURATION, Reading, clean
from treeattn.text import listing

Cells = Any  # one column

MAX_COLUMNS = 2**20  # of a model's format
NUMERIC = "fiub"  # NumPy's kinds
_NUMBER_TYPES = frozenset([float, int, bool, type(None), np.float64, np.float32, np.int64])
_FEW_ROWS = 128  # for which Python finds the distinct values sooner than pandas
_TICKS = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}  # in a second


@dataclass(frozen=True)
class Table:
    names: Sequence[str] | None  # None where only the order tells the columns apart
    columns: Sequence[Cells]
    rows: int
    categorical: frozenset[str] = frozenset()  # the user says so, whatever their type
    reading: Reading = field(default_factory=Reading)
    locate: Callable[[int], str] | None = None  # says where a row stands, if that is in a file
    from_text: bool = False  # then NA is a missing value even among words

    def __len__(self) -> int:
        return self.rows

    def __getitem__(self, rows: slice | np.ndarray) -> "Table":
        places, above = np.arange(self.rows)[rows], self.locate
        columns = [c[rows] if isinstance(rows, slice) else c.take(rows) for c in self.columns]
        locate = None if above is None else lambda row: above(int(places[row]))
        return replace(self, columns=columns, rows=len(places), locate=locate)

    def select(self, places: Sequence[int]) -> "Table":
        names = None if self.names is None else [self.names[at] for at in places]
        return replace(self, names=names, columns=[self.columns[at] for at in places])


def has_columns(X: Any) -> bool:
    """Whether X is a frame, a dict of columns or a list of records, and so no plain matrix."""
    if isinstance(X, list | tuple):
        return bool(X) and (isinstance(X[0], Mapping) or hasattr(X[0], "_asdict"))
    if isinstance(X, np.ndarray):
        return X.dtype.names is not None
    sparse = hasattr(X, "toarray")  # one sparse format is a dict
    return (
        isinstance(X, Table)
        or hasattr(type(X), "columns")
        or (isinstance(X, Mapping) and not sparse)
    )


def as_table(X: Any) -> Table:
    if isinstance(X, Table):
        return X
    if not has_columns(X):
        matrix = as_array(X)
        if matrix.ndim != 2:
            raise ValueError(
                f"X must be a dense table of rows and columns, but its shape is "
                f"{list(matrix.shape)}; write one row as [row]"
            )
        check_width(matrix.shape[1])
        return Table(None, list(matrix.T), len(matrix))
    first: Any = X[0] if isinstance(X, list | tuple | np.ndarray) and len(X) else X
    check_width(len(getattr(first, "columns", first)))
    keys, columns = _keys_and_columns(X)
    lengths = set(map(len, columns)) or {len(X)}
    if len(lengths) > 1:
        raise ValueError(f"the columns differ in length: {min(lengths)} and {max(lengths)} rows")
    return Table(column_names(keys), columns, lengths.pop())


def check_width(columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise ValueError(f"the table has {columns:,} columns, and the limit is {MAX_COLUMNS:,}")


def column_names(keys: list[Any]) -> list[str] | None:
    """The numbers that pandas gives to columns without names are no names."""
    return None if keys == list(range(len(keys))) else list(map(str, keys))


def find_columns(given: Sequence[str], wanted: Sequence[str], owner: str) -> list[int]:
    """The places of names. Letter case, spaces and underscores matter only to tell two apart."""
    if list(given) == list(wanted) and len(set(given)) == len(given):
        return list(range(len(given)))
    found: dict[str, list[int]] = {}
    for form in (str, clean, lambda name: clean(name).casefold().replace("_", " ")):
        if absent := [name for name in wanted if not found.get(name)]:
            places: dict[str, list[int]] = {}
            for at in sorted(set(range(len(given))).difference(*found.values())):
                places.setdefault(form(given[at]), []).append(at)
            found |= {name: places.pop(form(name), []) for name in dict.fromkeys(absent)}
    if absent := [name for name in wanted if not found[name]]:
        raise ValueError(f"{owner} has no column {listing(absent)}; it has {listing(given)}")
    if repeated := [name for name in wanted if len(found[name]) > 1]:
        raise ValueError(f"{owner} has more than one column named {repeated[0]!r}")
    return [found[name][0] for name in wanted]


def as_array(values: Any) -> np.ndarray:
    """Keeps the numbers of a mixed list numbers, where NumPy would turn them into words."""
    array = np.asanyarray(values)
    if array.dtype.kind in "US" and not isinstance(values, np.ndarray):
        return np.array(values, object)
    return array if np.ma.isMaskedArray(array) else np.asarray(array)


def as_cells(values: Any) -> Cells:
    """A list, an array, or a series of any library."""
    if _is_arrow(values) or hasattr(values, "categories"):
        return values
    if hasattr(values, "iloc"):
        if hasattr(values.dtype, "pyarrow_dtype"):
            return values.array.__arrow_array__()
        return values.to_numpy() if isinstance(values.dtype, np.dtype) else values.array
    return values.to_arrow() if hasattr(values, "to_arrow") else as_array(values)


def is_categorical(cells: Cells) -> bool:
    return hasattr(cells, "categories") or (_is_arrow(cells) and hasattr(cells.type, "index_type"))


def is_untyped(cells: Cells) -> bool:
    """Whether only the cells, and not their type, say if they are numbers."""
    if _is_arrow(cells):
        return str(cells.type) in ("string", "large_string", "string_view", "null")
    return cells.dtype.kind in "OUST"


def distinct(cells: Cells) -> tuple[list, np.ndarray]:
    """Some values, and the place of each row's among them. -1 may stand for a missing one."""
    if _is_arrow(cells):
        whole = _whole(cells)
        if extension := getattr(whole.type, "extension_name", None):  # such as UUIDs or periods
            boxed = whole.to_pandas() if extension.startswith("pandas") else whole.to_pylist()
            return distinct(as_cells(boxed))
        coded = whole if is_categorical(whole) else whole.dictionary_encode()
        places = _from_arrow(coded.indices.cast("int64"), np.int64, -1)
        if str(coded.type.value_type).startswith("extension"):  # such as pandas' intervals
            return coded.dictionary.to_pandas().tolist(), places
        return coded.dictionary.to_pylist(), places
    if hasattr(cells, "categories") and len(cells.categories) <= max(len(cells), _FEW_ROWS):
        return cells.categories.tolist(), cells.codes
    if hasattr(cells, "factorize") and len(cells) > _FEW_ROWS:
        places, values = cells.factorize()
        return values.tolist(), places
    if type(cells) is np.ndarray and cells.dtype.kind in NUMERIC + "Mm":
        values, places = np.unique(cells, return_inverse=True)
        return list(values), places
    items = (np.char.decode(cells, "utf-8") if cells.dtype.kind == "S" else cells).tolist()
    index = {value: at for at, value in enumerate(dict.fromkeys(items))}
    return list(index), np.fromiter(map(index.__getitem__, items), np.intp, len(items))


def bulk_numbers(cells: Cells, decimal: str | None) -> tuple[np.ndarray, str, Any, Cells]:
    """The numbers that need no look at single cells, and their unit; then the other rows, if any,
    and their cells."""
    if _is_arrow(cells):
        return _arrow_numbers(_whole(cells), decimal)
    kind = cells.dtype.kind
    if kind in NUMERIC + "Mm" and not isinstance(cells, np.ndarray):  # nullable, or in a time zone
        plain = np.dtype("f8" if kind in NUMERIC else f"{kind}8[us]")
        cells = cells.to_numpy(
            plain, na_value=np.array("nan" if kind in NUMERIC else "nat", plain)[()]
        )
    if kind in "Mm":
        seconds = (cells - np.zeros((), cells.dtype)) / np.timedelta64(1, "s")
        return np.ma.filled(seconds, np.nan), DATE if kind == "M" else DURATION, None, None
    boxed = type(cells) is np.ndarray and kind == "O" and _NUMBER_TYPES.issuperset(map(type, cells))
    if boxed or (kind in NUMERIC and np.ma.isMaskedArray(cells)):
        return np.ma.filled(cells.astype(np.float64), np.nan), "", None, None
    if kind in NUMERIC:
        return cells, "", None, None
    return np.full(len(cells), np.nan), "", np.arange(len(cells)), cells


def _keys_and_columns(X: Any) -> tuple[list, list[Cells]]:
    if hasattr(X, "iloc"):  # pandas may repeat a name, and on one row narwhals triples the time
        return X.columns.tolist(), [as_cells(cells) for _, cells in X.items()]
    if isinstance(X, np.ndarray):
        X = {name: X[name] for name in X.dtype.names or ()}
    elif isinstance(X, list | tuple):
        records = [row._asdict() if hasattr(row, "_asdict") else row for row in X]
        keys = dict.fromkeys(key for record in records for key in record)
        X = {key: [record.get(key) for record in records] for key in keys}
    if isinstance(X, Mapping):
        if flat := [key for key in X if not hasattr(X[key], "__len__") or isinstance(X[key], str)]:
            raise ValueError(f"{flat[0]!r} must be a column of values; write one row as [row]")
        return list(X), list(map(as_cells, X.values()))
    import narwhals

    frame = narwhals.from_native(X)
    frame = frame.collect() if isinstance(frame, narwhals.LazyFrame) else frame
    names = [name for name in frame.columns if not name.startswith("__index_level_")]  # of pandas
    return names, [frame.get_column(name).to_arrow() for name in names]


def _is_arrow(cells: Cells) -> bool:
    return type(cells).__module__.startswith("pyarrow")


def _whole(cells: Cells) -> Cells:
    whole = cells.combine_chunks() if hasattr(cells, "chunks") else cells
    return whole.cast("large_string") if str(whole.type) in ("string_view", "null") else whole


def _from_arrow(array: Cells, dtype: type, missing: float) -> NDArray:
    """Unlike `to_numpy`, this does not import pandas, which would double a command's start-up."""
    values: NDArray = np.frombuffer(array.buffers()[1] or b"", dtype)[array.offset :][: len(array)]
    return np.where(flags(array.is_null()), missing, values) if array.null_count else values


def flags(array: Cells) -> NDArray[np.bool_]:
    """Arrow's booleans, with false for a missing one."""
    return _from_arrow(_whole(array).cast("uint8"), np.uint8, 0).astype(bool)


def _arrow_numbers(cells: Cells, decimal: str | None) -> tuple[np.ndarray, str, Any, Cells]:
    import pyarrow as pa
    import pyarrow.compute as pc

    def floats(array: Cells) -> np.ndarray:
        return _from_arrow(array.cast("float64", safe=False), np.float64, np.nan)

    types, kind = pa.types, cells.type
    if types.is_date(kind):
        return _arrow_numbers(cells.cast(pa.timestamp("ms")), decimal)
    if types.is_timestamp(kind) or types.is_duration(kind):
        unit = DURATION if types.is_duration(kind) else DATE
        return floats(cells.cast("int64")) / _TICKS[kind.unit], unit, None, None
    if any(
        f(kind) for f in (types.is_integer, types.is_floating, types.is_boolean, types.is_decimal)
    ):
        return floats(cells), "", None, None
    numbers = np.full(len(cells), np.nan)
    if not (types.is_string(kind) or types.is_large_string(kind)):
        return numbers, "", np.arange(len(cells)), cells
    if decimal != ",":
        try:
            floats(cells[:64])  # a cast is slow to fail on many cells
            return floats(cells), "", None, None
        except pa.ArrowInvalid:
            pass
    digits = rf"^ *-?[0-9]+([{decimal or '.'}][0-9]+)?([eE][-+]?[0-9]+)? *$"
    plain = pc.match_substring_regex(cells, digits)
    texts = pc.replace_substring(pc.ascii_trim_whitespace(cells.filter(plain)), ",", ".")
    numbers[flags(plain)] = floats(texts)
    others = pc.invert(plain)
    return numbers, "", np.flatnonzero(flags(others)), cells.filter(others)
