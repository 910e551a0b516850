"""Files as examples to learn from: each column's role, and what the target asks for."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from treeattn.io.table_file import TableFile
from treeattn.io.tables import counts_rows, without_totals
from treeattn.table.columns import Column, categories
from treeattn.table.frames import Cells, Table, find_columns
from treeattn.table.inference import holds_numbers
from treeattn.table.numbers import NumberReader
from treeattn.table.values import TRUTHS, Label
from treeattn.text import listing

MAX_WHOLE_CLASSES = 20  # more different whole numbers than this are taken for a quantity

_PADDED = re.compile(r"0\d+")
_LABEL_TYPES = {int: r"[-+]?(0|[1-9]\d{0,17})", float: r"[-+]?(0|[1-9]\d{0,14})(\.\d+)?"}


@dataclass(frozen=True)
class Roles:
    """What the user has said about the columns."""

    target: str | None = None  # by default the last column that has no other role
    classify: bool | None = None
    ignore: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()
    weight: str | None = None
    group: str | None = None
    keep: tuple[str, ...] = ()  # though they look like row numbers
    keep_totals: bool = False


@dataclass(frozen=True)
class Examples:
    X: Table
    y: pd.Series  # float64 values, or else labels as categories
    weights: NDArray[np.float64] | None = None
    groups: NDArray[np.intp] | None = None
    origins: NDArray[np.intp] | None = None  # [2, rows]: each one's file, and its row in all files

    @property
    def classify(self) -> bool:
        return self.y.dtype != np.float64


def read_examples(
    train: Sequence[TableFile], valid: Sequence[TableFile], roles: Roles
) -> tuple[Examples, Examples | None]:
    """The training and validation rows, with labels of one type."""
    roles, features = _resolved(roles, train[0])
    assert roles.target is not None
    parts = [whole_table(file, roles.keep_totals) for file in (*train, *valid)]
    if len(features) > 1:
        features = _without_row_numbers(features, parts[0], roles)
    paths, marked = [str(file.path) for file in (*train, *valid)], set(roles.categorical)

    def columns(names: list[str], files: slice) -> Table:
        pairs = zip(parts[files], paths[files], strict=True)
        table = _stack(
            [part.select(find_columns(part.names or (), names, path)) for part, path in pairs]
        )
        return replace(table, names=names, categorical=table.categorical | marked)

    own, others = slice(len(train)), slice(len(train), None)
    X = columns(features, own)
    y = _target(columns([roles.target], slice(None)), roles.classify)
    kept, held = np.split(y.notna().to_numpy(), [len(X)])
    for path, rows in ((paths[0], kept), *([(paths[-1], held)] if valid else [])):
        if not rows.any():
            raise ValueError(f"{path}: no row has a value for the target {y.name!r}")
    if lost := y.isna().sum():
        message = f"left out {lost:,} of {len(y):,} rows, whose {y.name!r} is missing"
        warnings.warn(message, stacklevel=2)
    weights = _numbers(columns([roles.weight], own))[kept] if roles.weight else None
    groups = group_codes(_rows(columns([roles.group], own), kept)) if roles.group else None
    files = np.arange(len(parts)).repeat(list(map(len, parts)))
    origins = np.split(np.stack([files, np.arange(len(files))]), [len(X)], 1)
    examples = Examples(_rows(X, kept), y[: len(X)][kept], weights, groups, origins[0][:, kept])
    if not valid:
        return examples, None
    groups = group_codes(_rows(columns([roles.group], others), held)) if roles.group else None
    X, y = _rows(columns(features, others), held), y[len(X) :][held]
    return examples, Examples(X, y, None, groups, origins[1][:, held])


def array_target(y: np.ndarray, classify: bool | None) -> pd.Series:
    """As `Examples.y`."""
    return _target(Table(["y"], [y], len(y)), classify)


def whole_table(file: TableFile, keep_totals: bool) -> Table:
    batches = list(file.batches())
    if not batches:
        raise ValueError(f"{file.path}: there are no rows below the header")
    return _stack(batches if keep_totals else list(without_totals(lambda: batches)))


def _stack(tables: list[Table]) -> Table:
    """Tables of the same columns, one below the other."""
    starts = np.cumsum([0, *map(len, tables)])
    locators = [table.locate for table in tables if table.locate]

    def locate(row: int) -> str:
        at = int(np.searchsorted(starts, row, side="right")) - 1
        return locators[at](row - int(starts[at]))

    columns = list(map(_joined, zip(*(table.columns for table in tables), strict=True)))
    from_text = any(table.from_text for table in tables)
    return replace(
        tables[0], columns=columns, rows=int(starts[-1]), locate=locate, from_text=from_text
    )


def _joined(parts: Sequence[Cells]) -> Cells:
    if len({part.type for part in parts}) > 1:  # as a CSV file's text beside a Parquet file's dates
        return np.array([value for part in parts for value in part.to_pylist()], object)
    chunks = [chunk for part in parts for chunk in getattr(part, "chunks", [part])]
    return pa.chunked_array(chunks, parts[0].type)


def _rows(table: Table, kept: NDArray[np.bool_]) -> Table:
    return table if kept.all() else table[np.flatnonzero(kept)]


def _resolved(roles: Roles, file: TableFile) -> tuple[Roles, list[str]]:
    """The roles with the file's own spelling of each name and with a target; and the features."""

    def spelled(names: Sequence[str]) -> tuple[str, ...]:
        return tuple(file.names[at] for at in find_columns(file.names, names, str(file.path)))

    target, weight, group = (
        None if name is None else spelled([name])[0]
        for name in (roles.target, roles.weight, roles.group)
    )
    ignore, categorical, keep = map(spelled, (roles.ignore, roles.categorical, roles.keep))
    for at, name in enumerate(file.names):
        if not name:  # most often row numbers
            message = f"left out column {at + 1}, which has no name; give it one to keep it"
            warnings.warn(message, stacklevel=2)
    index = [name for name in file.index if name not in (*keep, *ignore, target, weight, group)]
    for name in index:
        warnings.warn(f"left out {name!r}, a pandas index; --keep {name!r} keeps it", stacklevel=2)
    free = [name for name in file.names if name and name not in (*ignore, *index, weight, group)]
    if len(free) < 2:
        hint = "; if its cells are not told apart, pass --delimiter" if len(file.names) < 2 else ""
        raise ValueError(
            f"{file.path}: a target and a column to learn from are needed, "
            f"but there is only {listing(free) or 'the header'}{hint}"
        )
    target = target or free[-1]
    if target not in free or (weight and weight == group):
        raise ValueError(f"column {weight if target in free else target!r} is given two roles")
    roles = replace(
        roles, target=target, weight=weight, group=group, categorical=categorical, keep=keep
    )
    return roles, [name for name in free if name != target]


def _without_row_numbers(features: list[str], table: Table, roles: Roles) -> list[str]:
    cells = dict(zip(table.names or (), table.columns, strict=True))
    counters = [name for name in features if name not in roles.keep and counts_rows(cells[name])]
    for name in counters[: len(features) - 1]:
        message = f"left out {name!r}, which only counts the rows; --keep {name!r} keeps it"
        warnings.warn(message, stacklevel=2)
        features = [other for other in features if other != name]
    return features


def _one(table: Table) -> tuple[Cells, str]:
    return table.columns[0], (table.names or [""])[0]


def _numbers(table: Table) -> NDArray[np.float64]:
    cells, name = _one(table)
    return NumberReader(Column(name), any_unit=True).read(table, cells).astype(np.float64)


def _target(table: Table, classify: bool | None) -> pd.Series:
    cells, name = _one(table)
    if classify is None:
        classify = not holds_numbers(table, cells, name) or _are_classes(table)
    if not classify:
        return pd.Series(_numbers(table), name=name)
    labels, codes = categories(table, cells, name)
    return pd.Series(pd.Categorical.from_codes(codes, pd.Index(_typed(labels), object)), name=name)


def _are_classes(table: Table) -> bool:
    """Whether a target of numbers has a few whole ones that repeat, or codes such as 007."""
    reader = NumberReader(Column(_one(table)[1]), any_unit=True)
    numbers = reader.read(table, table.columns[0])
    numbers = numbers[~np.isnan(numbers)]
    if reader.unit or (numbers % 1).any():
        return False
    few = len(np.unique(numbers)) <= max(2, min(MAX_WHOLE_CLASSES, len(numbers) // 2))
    return few or any(_PADDED.fullmatch(str(text)) for text in categories(table, *_one(table))[0])


def _typed(labels: list[Label]) -> list[Label]:
    """Booleans or numbers, as a DataFrame of the file holds them, unless that loses a digit."""
    texts = list(map(str, labels))
    if all(text.lower() in TRUTHS for text in texts):
        return [TRUTHS[text.lower()] for text in texts]
    for kind, pattern in _LABEL_TYPES.items():
        if all(re.fullmatch(pattern, text) for text in texts):
            numbers = list(map(kind, texts))
            return numbers if len(set(numbers)) == len(texts) else list(texts)
    return list(texts)


def group_codes(table: Table) -> NDArray[np.intp]:
    cells, name = _one(table)
    codes = categories(table, cells, name)[1]
    if missing := (codes < 0).sum():
        raise ValueError(f"the group column {name!r} is missing in {missing:,} of the rows")
    return codes
