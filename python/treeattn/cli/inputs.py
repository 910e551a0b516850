"""The rows of a table or a Boolean function, in batches and in the form that a model takes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from treeattn.io.function import BooleanFunction
from treeattn.io.function_files import is_function_file, read_function
from treeattn.io.tables import open_table, without_totals
from treeattn.model import Model, Task
from treeattn.model.rows import RowReader, column_places
from treeattn.table.frames import Table, find_columns
from treeattn.table.values import Reading

if TYPE_CHECKING:
    from treeattn.cli.sensed import SensedInput

Rows = NDArray[np.float32]
Batches = Iterator[tuple[Rows, Table]]  # the model's rows, and the further columns asked for

_BATCH_BITS = 1 << 19


def coded(model: Model) -> Model:
    """The same model without names: it takes `to_rows`, and gives a class's index."""
    return Model(model.network)


class TableInput:
    leading: tuple[str, ...] = ()  # columns that `with_columns` gives unasked

    def __init__(self, path: Path, told: Reading, model: Model, keep_totals: bool) -> None:
        self._keep_totals = keep_totals
        self._schema = schema = model.schema
        self._names = [column.name for column in schema.columns]
        self._file = file = open_table(
            path, told, self._names if schema.named else (), schema.reading
        )
        self._reader, self._owner = (
            RowReader(replace(schema, reading=file.reading), told),
            str(path),
        )
        self._named = schema.named and file.has_header and schema.reading.header is not False
        self._data = [at for at, name in enumerate(file.names) if name and name not in file.index]

    def with_columns(self, names: Sequence[str]) -> Batches:
        self._find_inputs(names, ends_in_targets=not self._file.has_header)
        return self._read(find_columns(self._file.names, names, self._owner))

    def with_targets(self, target: str | None) -> Batches:
        names = self._schema.outputs if target is None else [target]
        self._find_inputs(names, ends_in_targets=target is None)
        others = sorted(set(self._data) - set(self._places))
        if target is None and not self._named and len(others) == len(names):
            return self._read(others)
        return self._read(find_columns(self._file.names, names, self._owner))

    def _find_inputs(self, others: Sequence[str], ends_in_targets: bool) -> None:
        """By name where both sides have names. Otherwise in order, without targets and `others`."""
        names, schema, places, n = self._file.names, self._schema, self._data, len(self._names)
        if set(self._names) <= set(names) or self._named:
            self._places = find_columns(names, self._names, self._owner)
            return
        unnamed = [at for at in places if names[at] not in (*others, *schema.outputs)]
        if len(unnamed) == n:
            places = unnamed
        elif ends_in_targets and len(places) == n + len(schema.outputs):
            places = places[:n]
        elif len(places) > n:
            raise ValueError(
                f"{self._owner} has {len(places)} columns, but the model takes {n} in order, since "
                "it has no names for them; name the others with --keep or --target"
            )
        column_places(
            [names[at] for at in places], len(places), replace(schema, named=False), self._owner
        )
        self._places = places

    def _read(self, others: list[int]) -> Batches:
        read = self._file.batches
        for batch in read() if self._keep_totals else without_totals(read):
            rows, batch = self._reader.read(batch.select(self._places)), batch.select(others)
            yield rows, replace(batch, reading=self._reader.reading)
        self._reader.warn(unknown_share=0, named=True)


class FunctionInput:
    leading: tuple[str, ...] = ()

    def __init__(self, path: Path, model: Model) -> None:
        if model.task is not Task.BITS:
            raise ValueError(f"{path} is a Boolean function, but the model does not predict bits")
        self._function, self._owner = read_function(path), str(path)
        inputs = tuple(column.name for column in model.schema.columns)
        outputs = model.schema.outputs
        x, y = np.zeros((0, len(inputs)), bool), np.zeros((0, len(outputs)), bool)
        learned = BooleanFunction(x, y, y, inputs, outputs)
        learned.check_matches(self._function, str(path))

    def with_columns(self, names: Sequence[str]) -> Batches:
        places = find_columns(self._function.input_names, names, self._owner)
        return self._read(names, self._function.inputs[:, places].view(np.uint8))

    def with_targets(self, target: str | None) -> Batches:
        if target is not None:
            raise ValueError("--target is for tables; a Boolean function has its own outputs")
        return self._read(self._function.output_names, self._function.targets)

    def _read(self, names: Sequence[str], others: np.ndarray) -> Batches:
        step = max(1, _BATCH_BITS // sum(self._function.shape))
        for part in (slice(start, start + step) for start in range(0, len(others), step)):
            rows = self._function.inputs[part].astype(np.float32)
            yield rows, Table(names, list(others[part].T), len(rows))


def open_input(
    path: Path, reading: Reading, model: Model, keep_totals: bool
) -> "TableInput | FunctionInput | SensedInput":
    if model.schema.sensor is not None:
        from treeattn.cli.sensed import SensedInput  # which imports pandas

        return SensedInput(path, reading, model)
    if is_function_file(path):
        return FunctionInput(path, model)
    return TableInput(path, reading, model, keep_totals)
