"""A table's file as DuckDB sees it: records of columns `c0`, `c1`, ..., streamed through Arrow."""

import glob
import gzip
import re
import shutil
import tempfile
import weakref
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa

HEAD_ROWS = 100
LONGEST_LINE = 4_000_000

_SETTINGS: dict[str, Any] = {
    "autoinstall_known_extensions": False,
    "temp_directory": "",
    "threads": 1,
}
_CSV = (
    "auto_detect=false, header=false, quote='\"', escape='\"', parallel=false, "
    f"hive_partitioning=false, max_line_size={LONGEST_LINE}, buffer_size={2 * LONGEST_LINE}"
)
_MIXED_LINE_ENDS = "state machine reached an invalid state"
_DELIMITERS = "\t;|,"  # the first wins a tie, as it is the least likely to stand inside a cell
_QUOTED_CELL = re.compile(r'(?<![^\s,;|])"[^"]*(?:""[^"]*)*(?:"|\Z)')
_FAILURES = (duckdb.Error, pa.ArrowException, OSError, EOFError, UnicodeError, zlib.error)
_CAUSES = {
    "not utf-8 encoded": "the text is not UTF-8; pass --encoding latin-1 or --encoding utf-16",
    "unterminated quote": "a quoted cell is not closed",
    "Expected Number of Columns": "a row has more cells than the header",
}


def quoted(text: str) -> str:
    """Text as an SQL literal."""
    return "'" + text.replace("'", "''") + "'"


class Source:
    """Runs queries on one file, and turns DuckDB's errors into one line."""

    types: list[str]  # DuckDB's type for each column

    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise ValueError(f"{path}: {'not a regular' if path.exists() else 'no such'} file")
        self.path = path
        self._packed = path.suffix.lower() == ".gz"
        self._connection = duckdb.connect(config=_SETTINGS)

    def head(self) -> list[list[str]]:
        """The first records as text, each with as many cells as the file gives it."""
        batches = self.stream("select columns(*)::varchar from records", HEAD_ROWS)
        columns = [column.to_pylist() for column in next(batches, pa.table({})).columns]
        return [self._cells(row) for row in zip(*columns, strict=True)]

    def stream(self, query: str, rows: int) -> Iterator[pa.RecordBatch]:
        """The result of a query on the table `records`, in file order and `rows` at a time."""
        with self._refusing():
            yield from self._stream(query, rows)

    def _scratch(self) -> str:
        """A new folder that lasts as long as this source."""
        folder = tempfile.mkdtemp(prefix="treeattn-")
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        return folder

    def _stream(self, query: str, rows: int) -> Iterator[pa.RecordBatch]:
        raise NotImplementedError

    def _cells(self, row: tuple[str | None, ...]) -> list[str]:
        return [cell or "" for cell in row]

    def _run(self, records: str, query: str, rows: int) -> Iterator[pa.RecordBatch]:
        sql = f"with records as not materialized ({records}) {query}"
        with self._connection.cursor() as cursor:
            yield from cursor.sql(sql).to_arrow_reader(rows)

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except _FAILURES as error:
            text = str(error)
            cause = next((_CAUSES[sign] for sign in _CAUSES if sign in text), text.split("\n")[0])
            line = re.search(r"Error on Line: (\d+)", text)
            raise ValueError(f"{self.path}: {f'line {line[1]}: ' if line else ''}{cause}") from None


class Parquet(Source):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with self._refusing():
            location = _location(self._unpacked() if self._packed else path)
            self._reader = f"read_parquet({location}, hive_partitioning=false)"
            columns = self._connection.execute(f"describe from {self._reader}").fetchall()
        self.names: list[str] = [column[0] for column in columns]
        self.types = [column[1] for column in columns]

    def _unpacked(self) -> Path:
        """Parquet is read from its end, which a gzip stream does not allow."""
        copy = Path(self._scratch(), "table.parquet")
        with gzip.open(self.path) as packed, copy.open("wb") as unpacked:
            shutil.copyfileobj(packed, unpacked)
        return copy

    def _stream(self, query: str, rows: int) -> Iterator[pa.RecordBatch]:
        aliases = ", ".join(f"c{i}" for i in range(len(self.types)))
        return self._run(f"from {self._reader} as file({aliases})", query, rows)


class Csv(Source):
    """Every cell is text. An empty one is '', and one that a short line lacks is NULL."""

    def __init__(self, path: Path, delimiter: str | None, encoding: str) -> None:
        super().__init__(path)
        delimiter = "\t" if delimiter == r"\t" else delimiter
        self._encoding = encoding
        opener = gzip.open if self._packed else open
        with self._refusing(), opener(path, "rt", encoding=encoding, errors="replace") as file:
            start = "".join(file.readline(LONGEST_LINE) for _ in range(HEAD_ROWS))
        lines = _QUOTED_CELL.sub("q", start.lstrip("\ufeff")).split("\n")
        self._delimiter = delimiter or max(_DELIMITERS, key=lambda mark: _regularity(lines, mark))
        width = 1 + max(line.count(self._delimiter) for line in lines)
        # A spare column shows lines that are too long. With one column a blank line is a row.
        self.types = ["VARCHAR"] * (width + (width > 1))
        self._limit_memory(line_bytes=len(start.encode()) // len(lines))

    def _limit_memory(self, line_bytes: int) -> None:
        """DuckDB keeps all that it has read, up to a limit. Past it, unpacked gzip goes to disk.

        Its parallel reader does not, but that fails on blank lines and on line breaks in cells.
        """
        chunks = 4 * 2048 * (line_bytes + 16 * len(self.types))  # it reads 2,048 rows at once
        self._connection.execute(f"set memory_limit = '{(96 << 20) + chunks}B'")
        if self._packed:
            self._connection.execute(f"set temp_directory = {quoted(self._scratch())}")

    def _cells(self, row: tuple[str | None, ...]) -> list[str]:
        return [cell for cell in row if cell is not None]

    def _stream(self, query: str, rows: int) -> Iterator[pa.RecordBatch]:
        """Strict mode reports stray quotes, which swallow rows, but it stops at mixed line ends."""
        done = 0
        try:
            for batch in self._run(self._records(strict=True), query, rows):
                done += len(batch)
                yield batch
        except _FAILURES as error:
            if _MIXED_LINE_ENDS not in str(error):
                raise
            yield from self._run(self._records(strict=False), f"{query} offset {done}", rows)

    def _records(self, strict: bool) -> str:
        columns = ", ".join(f"c{i}: 'VARCHAR'" for i in range(len(self.types)))
        options = (
            f"{_location(self.path)}, {_CSV}, delim={quoted(self._delimiter)}, "
            f"columns={{{columns}}}, encoding={quoted(self._encoding)}, strict_mode={strict}, "
            f"compression={'gzip' if self._packed else 'none'!r}"
        )
        if len(self.types) == 1:
            return f"select coalesce(c0, '') as c0 from read_csv({options})"
        return (
            f"from read_csv({options}, null_padding=true, nullstr=chr(1)) "
            "where c1 is not null or trim(c0) is distinct from ''"
        )


def open_source(path: Path, delimiter: str | None, encoding: str) -> Source:
    suffixes = {suffix.lower() for suffix in path.suffixes[-2:]}
    if suffixes & {".xls", ".xlsx", ".ods", ".zip", ".json", ".npy", ".npz"}:
        raise ValueError(f"{path}: this kind of file is not read; save it as CSV or Parquet")
    if suffixes & {".parquet", ".pq"} and not suffixes & {".csv", ".tsv"}:
        return Parquet(path)
    return Csv(path, delimiter, encoding)


def _regularity(lines: list[str], delimiter: str) -> tuple[int, bool]:
    """How many lines a delimiter cuts into the same number of cells; a comma where none does.

    DuckDB's own guess prefers the most columns, so it splits `1,5;2,5` at the commas.
    """
    lengths = Counter(line.count(delimiter) for line in lines if delimiter in line)
    most = max(lengths.values(), default=0)
    return most, not most and delimiter == ","


def _location(path: Path) -> str:
    """DuckDB would take a bare name for a pattern or an address."""
    return quoted(glob.escape(str(path.absolute())))
