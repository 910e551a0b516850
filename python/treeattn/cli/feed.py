"""The rows of a table or a Boolean function, in batches and in the form that a model takes."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from treeattn.cli.options import Reading
from treeattn.data.function import BooleanFunction
from treeattn.data.function_files import is_function_file, read_function
from treeattn.data.inputs import Inputs
from treeattn.data.table import BATCH_CELLS, Texts, listing
from treeattn.model import Model, Task

Rows = NDArray[np.float32]


def coded(model: Model) -> Model:
    """The same model without names: it takes a category's index, and gives a class's."""
    return Model(model.forest)


class TableFeed:
    def __init__(self, path: Path, reading: Reading, model: Model) -> None:
        self._inputs = Inputs(path, reading.format(), model.schema)

    def with_columns(self, names: Sequence[str]) -> Iterator[tuple[Rows, list[Texts]]]:
        batches = self._inputs.batches(texts=self._inputs.table.find(names))
        return ((rows, batch.texts) for rows, batch in batches)

    def with_labels(self, target: str | None) -> Iterator[tuple[Rows, Texts]]:
        batches = self._inputs.batches(texts=self._inputs.find_targets(target))
        return ((rows, batch.texts[0]) for rows, batch in batches)

    def with_values(self, target: str | None) -> Iterator[tuple[Rows, NDArray[np.float64]]]:
        batches = self._inputs.batches(numbers=self._inputs.find_targets(target))
        return ((rows, batch.numbers) for rows, batch in batches)


class FunctionFeed:
    def __init__(self, path: Path, model: Model) -> None:
        if model.task is not Task.BITS:
            raise ValueError(f"{path} is a Boolean function, but the model does not predict bits")
        self._function = read_function(path)
        inputs = tuple(column.name for column in model.schema.columns)
        outputs = model.schema.outputs
        x, y = np.zeros((0, len(inputs)), bool), np.zeros((0, len(outputs)), bool)
        learned = BooleanFunction(x, y, y, inputs, outputs)
        learned.check_matches(self._function, str(path))

    def with_columns(self, names: Sequence[str]) -> Iterator[tuple[Rows, list[Texts]]]:
        known = self._function.input_names
        if absent := [name for name in names if name not in known]:
            raise ValueError(f"there is no input {listing(absent)}; there are {listing(known)}")
        places = [known.index(name) for name in names]
        return (
            (rows, [Texts(["0", "1"], rows[:, at].astype(np.int32)) for at in places])
            for rows, _ in self.with_values(None)
        )

    def with_values(self, target: str | None) -> Iterator[tuple[Rows, NDArray[np.float64]]]:
        if target is not None:
            raise ValueError("--target is for tables; a Boolean function has its own outputs")
        function = self._function
        step = max(1, BATCH_CELLS // sum(function.shape))
        for part in (slice(start, start + step) for start in range(0, len(function), step)):
            values = np.where(function.care[part], function.outputs[part], np.nan)
            yield function.inputs[part].astype(np.float32), values


def open_feed(path: Path, reading: Reading, model: Model) -> TableFeed | FunctionFeed:
    return FunctionFeed(path, model) if is_function_file(path) else TableFeed(path, reading, model)
