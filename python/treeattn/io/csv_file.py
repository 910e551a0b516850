"""Delimited text. Every cell stays text, since `treeattn.table` says what it means."""

import csv
import re
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow.csv import ConvertOptions, ParseOptions, ReadOptions, read_csv

from treeattn.io import table_file
from treeattn.io.header import extent, find_header
from treeattn.table.frames import check_width, flags
from treeattn.table.values import Reading, clean
from treeattn.text import count, listing

MAX_LINE = 4_000_000
_HEAD_ROWS = 100
_CHUNK = 1 << 21  # characters that Arrow parses at once
_DELIMITERS = "\t;|,"  # the first wins a tie, as it is the least likely to stand inside a cell


class CsvFile(table_file.TableFile):
    """`told` is what the user says of this file, and `stored` what `fit` was told of its own.

    `expected` are names that the header should hold, which settles where it is.
    """

    is_text = True

    def __init__(
        self, path: Path, told: Reading, stored: Reading, expected: Collection[str]
    ) -> None:
        super().__init__(path, stored.updated(told))
        with self._refusing(), self._open("rb") as file:
            start = file.read(1 << 20)
        # What is stored does not hold where this file plainly differs.
        text = start.decode(errors="replace")[:-1]
        differs = not start.decode(stored.encoding or "utf-8", "replace").startswith(text)
        in_utf8 = differs and "\ufffd" not in text and "\0" not in text
        self._encoding = (told if in_utf8 else self.reading).encoding or "utf-8"
        with self._refusing():
            lines = [line for line in islice(self._lines(), _HEAD_ROWS) if line.strip()]
        if not lines:
            raise ValueError(f"{path}: the file is empty")
        if any(line.startswith(".i ") for line in lines):
            raise ValueError(f"{path}: this looks like a PLA file, whose name must end in .pla")
        known = stored.delimiter if stored.delimiter and stored.delimiter in lines[-1] else None
        self._delimiter = told.delimiter or known or _delimiter(lines, len(expected))
        self._padded = self._delimiter == " " or any(
            f'{self._delimiter} "' in line or f'" {self._delimiter}' in line for line in lines
        )

        with self._refusing():
            head = list(islice(self._records(strict=False), _HEAD_ROWS))
        check_width(max(len(row) for _, row in head))
        rows = [[clean(cell) for cell in row] for _, row in head]
        if self._delimiter == "," and not any("," in cell for row in rows for cell in row):
            self.reading = replace(self.reading, decimal=told.decimal or (stored.decimal and "."))
        if (found := find_header(path, rows, self.reading, told.header, expected)) is None:
            self.has_header, self._skip = False, 0
            self.names = [f"column{at + 1}" for at in range(max(map(extent, rows)))]
        else:
            self._skip, self.names = head[found][0], rows[found][: extent(rows[found])]

    def _batches(self) -> Iterator[pa.Table]:
        """Blank lines are not rows, and nor are the rows of bare separators that spreadsheets leave
        at the end. Further up such a row is kept, so that the rows below it keep their places."""
        parts = []
        for batch in self._read():
            parts.append(batch)
            if sum(map(len, parts)) >= table_file.BATCH_ROWS and _filled(batch) == len(batch) > 0:
                yield pa.concat_tables(parts)
                parts = []
        if parts:
            rest = pa.concat_tables(parts)
            if filled := _filled(rest):
                yield rest[:filled]
            if filled < len(rest):
                empty = count(len(rest) - filled, "empty row")
                warnings.warn(f"{self.path}: skipped {empty} at the end", stacklevel=2)

    def _read(self) -> Iterator[pa.Table]:
        """Arrow is three times as fast as `csv`, but takes only rows of one length and lets a stray
        quote swallow rows. So it reads until it fails, or meets a line break in a cell."""
        names, done = list(map(str, range(len(self.names)))), 0
        options = (
            ReadOptions(use_threads=False, block_size=1 << 30, column_names=names),
            ParseOptions(delimiter=self._delimiter, ignore_empty_lines=len(names) > 1),
            ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()),
                null_values=[""],
                strings_can_be_null=True,
            ),
        )
        with self._text() as file, suppress(pa.ArrowInvalid):
            for _ in range(self._skip):
                file.readline()
            while not self._padded:
                if not (text := file.read(_CHUNK) + self._line(file)):
                    return
                batch = read_csv(pa.BufferReader(text.encode()), *options)
                if '"' in text and any(map(_has_line_break, batch.columns)):
                    break
                done += len(batch)
                yield batch
        rows = islice(self._rows(), done, None)
        while chunk := list(islice(rows, 1 + _CHUNK // 16 // len(names))):
            yield pa.table(
                [pa.array(cells, pa.string()) for cells in zip(*chunk, strict=True)], names
            )

    def _text(self) -> IO[str]:
        return self._open(
            "rt", encoding="utf-8-sig" if self._encoding == "utf-8" else self._encoding
        )

    def _line(self, file: IO[str]) -> str:
        if len(line := file.readline(MAX_LINE + 1)) > MAX_LINE:
            raise ValueError(f"{self.path}: a line has over {MAX_LINE:,} characters")
        return line

    def _lines(self) -> Iterator[str]:
        with self._text() as file:
            yield from iter(lambda: self._line(file), "")

    def _records(self, strict: bool) -> Iterator[tuple[int, list[str]]]:
        """Each record's last line, and its cells."""
        csv.field_size_limit(MAX_LINE)
        lines = (f"{line.strip()}\n" if self._delimiter == " " else line for line in self._lines())
        reader = csv.reader(lines, delimiter=self._delimiter, skipinitialspace=True, strict=strict)
        done = 0
        try:
            for row in reader:
                yield (done := reader.line_num), row
        except csv.Error:
            raise ValueError(
                f"{self.path}: line {done + 1}: a quoted cell does not end at its closing quote"
            ) from None

    def _rows(self) -> Iterator[list[str]]:
        """The rows below the header, all of its length."""
        width = len(self.names)
        below = (row for line, row in self._records(not self._padded) if line > self._skip)
        rows = (row for row in below if width == 1 or len(row) > 1 or "".join(row).strip())
        for number, row in enumerate(rows, 1):
            if "".join(row[width:] if len(row) >= width else row).strip():
                raise ValueError(
                    f"{self.path}: data row {number} has {'fewer' if len(row) < width else 'more'} "
                    f"cells than the {width} columns {listing(self.names)}; check its quotes, or "
                    "pass --delimiter"
                )
            yield row[:width] + [""] * (width - len(row))

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            with super()._refusing():
                yield
        except UnicodeError:
            raise ValueError(
                f"{self.path}: the text is not {self._encoding}; name its encoding, as in "
                "--encoding cp1252 or --encoding utf-16"
            ) from None


def _delimiter(lines: list[str], columns: int) -> str:
    """`columns` is how many are expected, if that is known."""
    sniffer = csv.Sniffer()
    sniffer.preferred = list(_DELIMITERS)
    for sample in (lines, lines[len(lines) // 2 :]):  # the lower half has no title
        with suppress(csv.Error):
            # Given quotes, it would go by what stands beside the first few.
            return sniffer.sniff(re.sub('"[^"]*"|\'', "", "".join(sample)), _DELIMITERS).delimiter
    holding = {mark: sum(mark in line for line in lines) for mark in reversed(_DELIMITERS)}
    likeliest = max(holding, key=holding.__getitem__)
    return likeliest if columns == 1 or 2 * holding[likeliest] >= len(lines) else " "


def _filled(batch: pa.Table) -> int:
    """The number of rows up to the last one that holds anything."""
    filled = np.zeros(len(batch), bool)
    for cells in batch.columns:
        if any(text and text.strip() for text in cells[-1:].to_pylist()):
            return len(batch)
        filled |= flags(pc.match_substring_regex(cells, r"\S"))
    return int(np.flatnonzero(filled).max(initial=-1)) + 1


def _has_line_break(cells: pa.ChunkedArray) -> bool:
    return any(b"\n" in chunk.buffers()[2].to_pybytes() for chunk in cells.chunks)
