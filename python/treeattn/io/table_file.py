"""A file of named columns, as tables of a bounded size."""

import gzip
import shutil
import sys
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa

from treeattn.table.frames import Table
from treeattn.table.values import Reading

BATCH_ROWS = 4096  # at least, so that Python's work on each column counts for little


class TableFile:
    names: list[str]
    has_header = True
    is_text = False
    index: tuple[str, ...] = ()  # the columns that pandas has stored an index in
    categorical: frozenset[str] = frozenset()

    def __init__(self, path: Path, reading: Reading) -> None:
        self.path, self.reading, self._location = path, reading, path
        if str(path) == "-" or not path.is_file():  # a pipe can be read only once
            self._copy = tempfile.NamedTemporaryFile(prefix="treeattn-", buffering=0)  # noqa: SIM115
            with sys.stdin.buffer if str(path) == "-" else path.open("rb") as pipe:
                shutil.copyfileobj(pipe, self._copy)
            self._location = Path(self._copy.name)

    def batches(self) -> Iterator[Table]:
        """Every row, in order."""
        done = 0
        with self._refusing():
            for batch in self._batches():
                yield self._table(batch, done)
                done += len(batch)

    def _batches(self) -> Iterator[Any]:
        raise NotImplementedError

    def _table(self, batch: Any, first: int) -> Table:
        def locate(row: int) -> str:
            return f"{self.path}: data row {first + row + 1}"

        known = (self.categorical, self.reading, locate, self.is_text)
        return Table(self.names, batch.columns, len(batch), *known)

    def _open(self, mode: str, **text: Any) -> Any:
        packed = self.path.suffix.lower() == ".gz"
        return (gzip.open if packed else open)(self._location, mode, **text)

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise ValueError(f"{self.path}: {str(error).strip()}") from None


class ParquetFile(TableFile):
    def __init__(self, path: Path, reading: Reading) -> None:
        from pyarrow import parquet

        super().__init__(path, reading)
        with self._refusing(), self._open("rb") as file:
            schema = parquet.read_schema(file)
        self.names = schema.names
        if pandas := schema.pandas_metadata:
            self.index = tuple(name for name in pandas["index_columns"] if isinstance(name, str))
            coded = (
                column for column in pandas["columns"] if column["pandas_type"] == "categorical"
            )
            self.categorical = frozenset(column["field_name"] for column in coded)

    def _batches(self) -> Iterator[pa.RecordBatch]:
        from pyarrow.parquet import ParquetFile

        with self._open("rb") as file:
            reader = ParquetFile(file, buffer_size=1 << 16, pre_buffer=False)
            yield from reader.iter_batches(max(BATCH_ROWS, 2**20 // max(len(self.names), 1)))
