"""A CSV, TSV or Parquet file as named columns, read in batches of bounded size."""

import re
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from treeattn.data import header
from treeattn.data.cells import Spelling, clean
from treeattn.data.source import Csv, Parquet, open_source
from treeattn.model.wording import count

BATCH_CELLS = 1 << 19

_BLANK, _SHORT, _LONG = 1, 2, 3
_NUMERIC = re.compile(r"(U?[A-Z]*INT(EGER)?|FLOAT|DOUBLE|DECIMAL\(.*\)|BOOLEAN)$")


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
    """Rows of the columns that were asked for, in the order of the request."""

    numbers: NDArray[np.float64]  # [rows, columns]; NaN where missing
    texts: list[Texts]

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, rows: slice) -> "Batch":
        return Batch(self.numbers[rows], [Texts(t.distinct, t.codes[rows]) for t in self.texts])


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
                yield batch[:end]
            if end < len(batch):
                held.append(batch[end:])
        if held:
            rows = count(sum(map(len, held)), "empty row")
            warnings.warn(f"{self.path}: skipped {rows} at the end", stacklevel=2)

    def _read(
        self, numbers: Sequence[int], texts: Sequence[int]
    ) -> Iterator[tuple[Batch, NDArray[np.bool_]]]:
        outputs = [self._state_sql(), *self._numbers_sql(numbers)]
        outputs += [f"coalesce(c{i}::varchar, '')" for i in texts]
        named = ", ".join(f"{sql} as o{i}" for i, sql in enumerate(outputs))
        query = f"select {named} from (from records offset {self._skip})"
        done = 0
        for record in self._source.stream(
            query, max(256, BATCH_CELLS // (1 + len(numbers) + len(texts)))
        ):
            state, plain, written, *words = record.columns
            self._check_lengths(_array(state), done)
            values = self._numbers(plain.values, written.values, numbers, done)
            batch = Batch(values.reshape(len(record), len(numbers)), list(map(_texts, words)))
            yield batch, _array(state) == _BLANK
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

    def _numbers_sql(self, columns: Sequence[int]) -> tuple[str, str]:
        """A row's plain numbers and their text, as two lists: thousands of columns plan slowly."""
        types = self._source.types
        if isinstance(self._source, Parquet):
            typed = [(f"c{i}", _NUMERIC.match(types[i])) for i in columns]
            plain = ", ".join(f"{cell}::double" if numeric else "null" for cell, numeric in typed)
            texts = ", ".join("null" if numeric else f"{cell}::varchar" for cell, numeric in typed)
            return f"[{plain}]::double[]", f"[{texts}]::varchar[]"
        cast = texts = f"[{', '.join(f'c{i}' for i in columns)}]::varchar[]"
        if self.spelling.decimal == ",":
            cast = f"list_transform({texts}, lambda x: replace(replace(x, '.', '!'), ',', '.'))"
        return f"try_cast({cast} as double[])", texts

    def _numbers(
        self, plain: pa.Array, written: pa.Array, columns: Sequence[int], done: int
    ) -> NDArray[np.float64]:
        """Fills in the cells that DuckDB could not take for numbers, or names the first bad one."""
        values = np.frombuffer(plain.buffers()[1] or b"", np.float64, len(plain))
        if plain.null_count:
            others = plain.is_null()
            places = np.flatnonzero(_array(others.cast("uint8")))
            texts = _texts(written.filter(others))
            bad = np.flatnonzero(texts.map(lambda t: self.spelling.number(t) is None, bool))
            if len(bad):
                row, column = divmod(int(places[bad[0]]), len(columns))
                name, text = self.names[columns[column]], texts.distinct[texts.codes[bad[0]]]
                raise NotANumberError(self.where(done + row), name, text, self.spelling)
            values = values.copy()
            values[places] = texts.map(self.spelling.number, np.float64)
        markers = self.spelling.missing_numbers
        return np.where(np.isin(values, markers), np.nan, values) if markers else values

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
