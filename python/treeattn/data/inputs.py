"""A table as a model's inputs: its columns found by name, and its categories numbered."""

import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from treeattn.data.cells import Categories
from treeattn.data.table import Batch, Format, Table, Texts, listing
from treeattn.model.schema import Schema


class Inputs:
    def __init__(self, path: Path, format: Format, schema: Schema) -> None:
        self._schema = schema
        self._names = [column.name for column in schema.columns]
        self.table = Table(path, format, self._names if schema.named else ())
        self._places = self._find_columns()
        self._categories = {
            c: Categories(column.categories)
            for c, column in enumerate(schema.columns)
            if column.categories is not None
        }
        self._unseen: dict[str, str] = {}

    def _find_columns(self) -> list[int]:
        """By name where both sides have names, and otherwise in order, before any target."""
        table, n = self.table, len(self._names)
        known = set(self._names) <= set(table.names)
        if known or (self._schema.named and table.has_header):
            return table.find(self._names)
        if len(table.names) not in (n, n + len(self._schema.outputs)):
            raise ValueError(
                f"{table.path}: it has {len(table.names)} columns, but the model takes {n}: "
                + listing(self._names)
            )
        return list(range(n))

    def find_targets(self, target: str | None) -> list[int]:
        names = self._schema.outputs if target is None else [target]
        others = sorted(set(range(len(self.table.names))) - set(self._places))
        unnamed = not (self._schema.named and self.table.has_header)
        if target is None and unnamed and len(others) == len(names):
            return others
        return self.table.find(names)

    def batches(
        self, numbers: Sequence[int] = (), texts: Sequence[int] = ()
    ) -> Iterator[tuple[NDArray[np.float32], Batch]]:
        """The model's float32 rows, and a batch of the further columns that are asked for."""
        worded = list(self._categories)
        plain = [c for c in range(len(self._places)) if c not in self._categories]
        own_numbers, own_texts = ([self._places[c] for c in part] for part in (plain, worded))
        for batch in self.table.batches([*own_numbers, *numbers], [*own_texts, *texts]):
            rows = np.empty((len(batch), len(self._places)), np.float32)
            with np.errstate(over="ignore"):
                rows[:, plain] = batch.numbers[:, : len(plain)]
            for c, column in zip(worded, batch.texts, strict=False):
                rows[:, c] = self._codes(c, column)
            yield rows, Batch(batch.numbers[:, len(plain) :], batch.texts[len(worded) :])
        if self._unseen:
            name, text = next(iter(self._unseen.items()))
            warnings.warn(
                f"categories that the model does not know, such as {text!r} in {name!r}, "
                f"were taken as missing in {listing(list(self._unseen))}",
                stacklevel=2,
            )

    def _codes(self, c: int, texts: Texts) -> NDArray[np.float32]:
        def code(text: str) -> int | None:
            found = self._categories[c].find(text)
            if (
                found is None
                and self._categories[c].labels
                and not self.table.spelling.is_missing(text)
            ):
                self._unseen.setdefault(self._names[c], text)
            return found

        return texts.map(code, np.float32)
