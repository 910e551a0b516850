"""Tables as examples to learn from: which columns are numbers, and what the target asks for."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from treeattn.data.cells import MISSING, Categories, Spelling
from treeattn.data.table import NotANumberError, Table, Texts, listing

MOST_WHOLE_CLASSES = 20  # more different whole numbers than this are taken for a quantity

_PADDED = re.compile(r"0\d+")
_INTEGER = re.compile(r"0|-?[1-9]\d{0,17}")


@dataclass(frozen=True)
class Roles:
    """What the user has said about the columns."""

    target: str | None = None  # by default the last column that has no other role
    classify: bool | None = None
    ignore: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()
    weight: str | None = None
    group: str | None = None


@dataclass(frozen=True)
class Examples:
    X: pd.DataFrame
    y: pd.Series
    weights: NDArray[np.float64] | None = None
    groups: NDArray[np.int64] | None = None

    @property
    def classify(self) -> bool:
        return self.y.dtype != np.float64


def read_examples(
    train: Sequence[Table], valid: Sequence[Table], roles: Roles
) -> tuple[Examples, Examples | None]:
    """The training and validation rows, read together so that their columns are of one kind."""
    first = train[0]
    roles = _resolved(roles, first)
    assert roles.target is not None
    features = _features(first, roles)
    tables = _Stack([*train, *valid])
    places = zip(features, first.find(features), strict=True)
    words = [name for name, i in places if name in roles.categorical or _has_words(first, i)]
    frame = tables.read([n for n in features if n not in words], [*words, roles.target])
    for name in words:
        if name not in roles.categorical:
            frame[name] = _feature(frame[name], tables)
    y = _target(frame[roles.target], roles.classify, tables)
    extras = _Stack(train).read(_given(roles.weight), _given(roles.group))
    n_train = sum(tables.sizes[: len(train)])
    in_train = np.arange(len(y)) < n_train
    kept = _with_target(y, in_train)
    weights = extras[roles.weight].to_numpy()[kept[:n_train]] if roles.weight else None
    groups = _groups(extras[roles.group])[kept[:n_train]] if roles.group else None
    examples = Examples(*_rows(frame[features], y, kept & in_train), weights, groups)
    if not valid:
        return examples, None
    if not (kept & ~in_train).any():
        raise ValueError(f"{valid[0].path}: no row has a value for the target {roles.target!r}")
    return examples, Examples(*_rows(frame[features], y, kept & ~in_train))


class _Stack:
    """Tables one below the other, matched by their columns' names."""

    def __init__(self, tables: Sequence[Table]) -> None:
        self.tables = tables
        self.spelling = tables[0].spelling
        self.sizes = [0] * len(tables)

    def read(self, numbers: list[str], texts: list[str]) -> pd.DataFrame:
        if not numbers and not texts:
            return pd.DataFrame()
        categories = [Categories() for _ in texts]
        values, codes = [], []
        for t, table in enumerate(self.tables):
            for batch in table.batches(table.find(numbers), table.find(texts)):
                self.sizes[t] += len(batch)
                values.append(batch.numbers)
                codes.append(list(map(self._codes, batch.texts, categories)))
            if not self.sizes[t]:
                raise ValueError(f"{table.path}: there are no rows below the header")
        worded = {
            name: pd.Categorical.from_codes(np.concatenate(parts), known.labels)
            for name, known, *parts in zip(texts, categories, *codes, strict=True)
        }
        frame = pd.DataFrame(np.concatenate(values), columns=numbers, copy=False)
        return pd.concat([frame, pd.DataFrame(worded, index=frame.index)], axis=1)

    def _codes(self, texts: Texts, known: Categories) -> NDArray[np.int32]:
        return texts.map(lambda t: -1 if self.spelling.is_missing(t) else known.add(t), np.int32)

    def numbers(self, column: pd.Series) -> pd.Series:
        """A column of text as numbers, or an error that points at the first cell that is none."""
        numbers = [self.spelling.number(text) for text in column.cat.categories]
        codes = column.cat.codes.to_numpy()
        if None in numbers:
            code = numbers.index(None)
            where = self._where(int((codes == code).argmax()))
            raise NotANumberError(where, column.name, column.cat.categories[code], self.spelling)
        return pd.Series(np.array([*numbers, np.nan])[codes], name=column.name)

    def _where(self, row: int) -> str:
        t = int(np.searchsorted(np.cumsum(self.sizes), row, side="right"))
        return self.tables[t].where(row - sum(self.sizes[:t]))


def _given(name: str | None) -> list[str]:
    return [] if name is None else [name]


def _resolved(roles: Roles, table: Table) -> Roles:
    """The roles with the table's own spelling of each name, and with a target."""

    def spelled(names: Sequence[str]) -> tuple[str, ...]:
        return tuple(table.names[i] for i in table.find(names))

    target, weight, group = (
        next(iter(spelled(_given(name))), None)
        for name in (roles.target, roles.weight, roles.group)
    )
    ignore = spelled(roles.ignore)
    free = [name for name in table.names if name and name not in (*ignore, weight, group)]
    if len(free) < 2:
        hint = "; if its cells are not told apart, pass --delimiter" if len(table.names) < 2 else ""
        raise ValueError(
            f"{table.path}: a target and a column to learn from are needed, "
            f"but there is only {listing(free) or 'the header'}{hint}"
        )
    target = target or free[-1]
    if target not in free or (weight and weight == group):
        raise ValueError(f"column {weight if target in free else target!r} is given two roles")
    categorical = spelled(roles.categorical)
    classify = True if roles.classify is None and target in categorical else roles.classify
    return Roles(target, classify, ignore, categorical, weight, group)


def _features(table: Table, roles: Roles) -> list[str]:
    for i, name in enumerate(table.names):
        if not name:  # most often row numbers, which would give away a sorted target
            warnings.warn(f"left out column {i + 1}, which has no name", stacklevel=2)
    taken = {"", roles.target, roles.weight, roles.group, *roles.ignore}
    return [name for name in table.names if name not in taken]


def _has_words(table: Table, i: int) -> bool:
    """Whether the first rows leave it open that a column is not one of numbers."""
    numbers = [table.spelling.number(row[i]) for row in table.sample if i < len(row)]
    return None in numbers or bool(np.isnan(np.array(numbers, float)).all())


def _mostly_numbers(column: pd.Series, spelling: Spelling) -> bool:
    texts = [text for text in column.cat.categories if text not in MISSING]
    return 2 * sum(map(spelling.resembles_number, texts)) >= len(texts)


def _feature(column: pd.Series, tables: _Stack) -> pd.Series:
    numbers = column.notna().any() and _mostly_numbers(column, tables.spelling)
    return tables.numbers(column) if numbers else column


def _target(column: pd.Series, classify: bool | None, tables: _Stack) -> pd.Series:
    """Float64 values to regress on, or else the labels as they were written."""
    texts = list(column.cat.categories)
    if classify is None and _mostly_numbers(column, tables.spelling):
        values = tables.numbers(column).dropna()
        few = len(texts) <= max(2, min(MOST_WHOLE_CLASSES, len(values) // 2))
        classify = bool((values % 1 == 0).all()) and (few or any(map(_PADDED.fullmatch, texts)))
    if classify is False:
        return tables.numbers(column)
    if all(map(_INTEGER.fullmatch, texts)):
        return column.cat.rename_categories([int(text) for text in texts])
    return column


def _with_target(y: pd.Series, in_train: NDArray[np.bool_]) -> NDArray[np.bool_]:
    kept = y.notna().to_numpy()
    if not (kept & in_train).any():
        raise ValueError(f"no row has a value for the target {y.name!r}")
    if not kept.all():
        message = f"left out {(~kept).sum():,} of {len(y):,} rows, whose {y.name!r} is missing"
        warnings.warn(message, stacklevel=2)
    return kept


def _groups(column: pd.Series) -> NDArray[np.int64]:
    if missing := column.isna().sum():
        raise ValueError(f"the group column {column.name!r} is missing in {missing:,} of the rows")
    return column.cat.codes.to_numpy(np.int64)


def _rows(X: pd.DataFrame, y: pd.Series, chosen: NDArray) -> tuple[pd.DataFrame, pd.Series]:
    if not chosen.all():
        X, y = X[chosen].reset_index(drop=True), y[chosen].reset_index(drop=True)
    for name in X.select_dtypes("category"):
        used = X[name].cat.remove_unused_categories()
        X[name] = used.cat.reorder_categories(sorted(used.cat.categories))
    return X, y if y.dtype == np.float64 else y.astype(y.cat.categories.dtype)
