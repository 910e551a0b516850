"""A CSV, TSV or Parquet file as named columns, read in batches of bounded size."""

import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from treeattn.data import header
from treeattn.data.cells import Spelling, clean
from treeattn.data.source import Csv, Parquet, open_source, quoted
from treeattn.model.wording import count

BATCH_CELLS = 1 << 20

_BLANK, _SHORT, _LONG = 1, 2, 3


@dataclass(frozen=True)
class Format:
    """What the user has said about the file. None leaves it to be worked out."""

    header: bool | None = None
    delimiter: str | None = None
    encoding: str = "utf-8"
    spelling: Spelling = field(default_factory=Spelling)


@dataclass(frozen=True)
class Texts:
    """A column of text: row r holds `distinct[codes[r]]`."""

    distinct: list[str]
    codes: NDArray[np.int32]

    def map(self, function: Callable[[str], object], dtype: type) -> NDArray:
        return np.array([function(text) for text in self.distinct], dtype)[self.codes]


@dataclass(frozen=True)
class Batch:
    size: int
    numbers: dict[int, NDArray[np.float64]]  # by column; NaN where missing
    texts: dict[int, Texts]

    def part(self, start: int, stop: int) -> "Batch":
        numbers = {i: values[start:stop] for i, values in self.numbers.items()}
        texts = {i: Texts(t.distinct, t.codes[start:stop]) for i, t in self.texts.items()}
        return Batch(stop - start, numbers, texts)


class NotANumberError(ValueError):
    def __init__(self, where: str, column: str, text: str, spelling: Spelling) -> None:
        shown = text if len(text) <= 40 else text[:37] + "..."
        super().__init__(
            f"{where}: column {column!r} holds {shown!r}, which is not a number; "
            + spelling.advice(shown)
        )
        self.column = column


class Table:
    """`expected` are names that the header should hold, which settles where it is."""

    def __init__(self, path: Path, format: Format, expected: Collection[str] = ()) -> None:
        self.path = path
        self.spelling = format.spelling
        self._source = open_source(path, format.delimiter, format.encoding)
        rows = [[clean(cell) for cell in row] for row in self._source.head()]
        self.has_header = isinstance(self._source, Parquet) or format.header is not False
        self._skip = 0
        if isinstance(self._source, Parquet):
            self.names = [clean(name) for name in self._source.names]
        elif not any(map(any, rows)):
            raise ValueError(f"{path}: the file is empty")
        elif self.has_header:
            self._skip = self._find_header(rows, format, expected) + 1
            self.names = rows[self._skip - 1][: header.extent(rows[self._skip - 1])]
        else:
            self.names = [f"column{i + 1}" for i in range(max(map(header.extent, rows)))]
        self.sample = rows[self._skip :]

    def _find_header(self, rows: header.Rows, format: Format, expected: Collection[str]) -> int:
        if (found := header.row_with(expected, rows)) is not None:
            return found
        found = header.first_full_row(rows)
        if not format.header and header.resembles_data(
            rows[found], rows[found + 1 :], self.spelling
        ):
            raise ValueError(
                f"{self.path}: there seems to be no header, as the table starts with "
                f"{listing(rows[found])}; pass --no-header, or --header if these are names"
            )
        if titles := [cell for row in rows[:found] for cell in row if cell]:
            warnings.warn(f"{self.path}: skipped {listing(titles)} above the header", stacklevel=2)
        return found

    def find(self, names: Sequence[str]) -> list[int]:
        """The positions of columns. Letter case matters only where it tells two apart."""
        exact: dict[str, list[int]] = {}
        folded: dict[str, list[int]] = {}
        for i, name in enumerate(self.names):
            exact.setdefault(name, []).append(i)
            folded.setdefault(name.casefold(), []).append(i)
        found = {n: exact.get(clean(n)) or folded.get(clean(n).casefold(), []) for n in names}
        if absent := [name for name in names if not found[name]]:
            raise ValueError(
                f"{self.path}: no column {listing(absent)}; it has {listing(self.names)}"
            )
        if repeated := [name for name in names if len(found[name]) > 1]:
            raise ValueError(f"{self.path}: more than one column is named {repeated[0]!r}")
        return [found[name][0] for name in names]

    def batches(self, numbers: Sequence[int], texts: Sequence[int]) -> Iterator[Batch]:
        """Every row, in order.

        Blank lines are not rows, and nor are the rows of bare separators that spreadsheets leave
        at the end. Further up such a row is kept, so that the rows below it keep their places.
        """
        held: list[Batch] = []
        for batch, blank in self._read(numbers, texts):
            filled = np.flatnonzero(~blank)
            end = int(filled[-1]) + 1 if len(filled) else 0
            if end:
                yield from held
                held.clear()
                yield batch.part(0, end)
            if end < batch.size:
                held.append(batch.part(end, batch.size))
        if held:
            rows = count(sum(batch.size for batch in held), "empty row")
            warnings.warn(f"{self.path}: skipped {rows} at the end", stacklevel=2)

    def _read(
        self, numbers: Sequence[int], texts: Sequence[int]
    ) -> Iterator[tuple[Batch, NDArray[np.bool_]]]:
        outputs = [self._state_sql()]
        outputs += [f"coalesce(c{i}::varchar, '')" for i in texts]
        outputs += [sql for i in numbers for sql in self._number_sql(i)]
        named = ", ".join(f"{sql} as o{i}" for i, sql in enumerate(outputs))
        query = f"select {named} from (from records offset {self._skip})"
        done = 0
        for record in self._source.stream(query, max(1024, BATCH_CELLS // len(outputs))):
            columns = iter(record.columns)
            state = _array(next(columns))
            self._check_lengths(state, done)
            text = {i: _texts(next(columns)) for i in texts}
            number = {i: self._numbers(i, next(columns), next(columns), done) for i in numbers}
            yield Batch(len(record), number, text), state == _BLANK
            done += len(record)

    def _state_sql(self) -> str:
        if not isinstance(self._source, Csv):
            return "0"
        cells = [f"c{i}" for i in range(len(self._source.types))]
        width = len(self.names)
        blank = f"c0 in ('', ' ') and trim(concat({', '.join(cells)})) = ''"
        beyond = ", ".join(["''", *cells[width:]])
        return (
            f"case when {blank} then {_BLANK} when c{width - 1} is null then {_SHORT} "
            f"when trim(concat({beyond})) != '' then {_LONG} else 0 end"
        )

    def _number_sql(self, i: int) -> tuple[str, str]:
        """The plain numbers of a column, and the text of every other cell."""
        cell = f"c{i}"
        if self.spelling.decimal == "," and self._source.types[i] == "VARCHAR":
            cell = f"replace(replace({cell}, '.', '!'), ',', '.')"
        number = f"try_cast({cell} as double)"
        if self.spelling.missing:
            words = ", ".join(map(quoted, self.spelling.missing))
            whole = rf"regexp_replace(c{i}::varchar, '\.0+$', '')"
            marked = f"trim(c{i}::varchar) in ({words}) or trim({whole}) in ({words})"
            number = f"case when {marked} then 'nan'::double else {number} end"
        return f"coalesce({number}, 'nan')", f"case when {number} is null then c{i}::varchar end"

    def _numbers(self, i: int, plain: pa.Array, others: pa.Array, done: int) -> NDArray[np.float64]:
        values = _array(plain)
        if others.null_count == len(others):
            return values
        texts = _texts(others)
        bad = texts.map(lambda text: self.spelling.number(text) is None, bool)
        if bad.any():
            row = int(bad.argmax())
            text = texts.distinct[texts.codes[row]]
            raise NotANumberError(self.where(done + row), self.names[i], text, self.spelling)
        return np.where(np.isnan(values), texts.map(self.spelling.number, np.float64), values)

    def _check_lengths(self, state: NDArray, done: int) -> None:
        if len(bad := np.flatnonzero(state > _BLANK)):
            short = state[bad[0]] == _SHORT
            raise ValueError(
                f"{self.where(done + int(bad[0]))} has {'fewer' if short else 'more'} cells than "
                f"the {len(self.names)} columns {listing(self.names)}"
                + (", or a quote that is not closed" if short else "")
            )

    def where(self, row: int) -> str:
        return f"{self.path}: data row {row + 1}"


def listing(names: Sequence[str], limit: int = 6) -> str:
    shown = ", ".join(repr(name[:60]) for name in names[:limit])
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit:,} more"


def _array(column: pa.Array) -> NDArray:
    """Unlike `to_numpy`, this does not import pandas, which would double the start-up time."""
    return np.from_dlpack(column)


def _texts(column: pa.Array) -> Texts:
    encoded = column.dictionary_encode(null_encoding="encode")
    distinct = [clean(text or "") for text in encoded.dictionary.to_pylist()]
    return Texts(distinct, _array(encoded.indices))
