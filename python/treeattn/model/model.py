"""The hardened model: its bytes, its names, and what can be done with them."""

import math
import warnings
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from treeattn import _engine
from treeattn.model import files
from treeattn.model.evaluate import expectations
from treeattn.model.explain import stages
from treeattn.model.explain.evidence import evidence
from treeattn.model.explain.explanation import Explanation, explain, one_row
from treeattn.model.explain.rules import rules
from treeattn.model.explain.wording import Wording
from treeattn.model.export.aiger import to_aiger
from treeattn.model.export.c.costs import Costs, costs
from treeattn.model.export.c.header import INPUTS, row_values, to_header
from treeattn.model.files import StrPath
from treeattn.model.forest import Forest, Task
from treeattn.model.rows import NATIVE, flattened, sensed_rows, to_numbers
from treeattn.model.schema import Schema, plain_columns, plain_outputs
from treeattn.model.stages import Network

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from treeattn.model.export.torch_module import HardModule


def nbytes(parts: Network | Forest) -> int:
    """`Model(parts).nbytes`, without preparing the model for prediction."""
    return len(_engine.encode(Network.of(parts)))


class Model:
    """Integer stages, most often one forest of hard trees, and the names of columns and labels.

    `X` is an array, a list of rows or records, a dict of columns, or a pandas, Polars or Arrow
    table. `threads` is a ceiling;
    0 stands for all the CPUs that the process may use.
    """

    _given: Forest | None = None  # keeps the branches that only a soft layer's attention takes

    def __init__(self, parts: Network | Forest, schema: Schema | None = None) -> None:
        self.__setstate__((_engine.encode(Network.of(parts)), schema))
        self._given = Network.of(parts).forest

    def __getstate__(self) -> tuple[bytes, Schema]:
        return self._bytes, self._schema

    def __setstate__(self, state: tuple[bytes, Schema | None]) -> None:
        self._bytes, schema = state
        self._engine = _engine.Engine(self._bytes)
        if self._engine.nbytes != len(self._bytes):
            raise ValueError("other data follows the model: it was altered")
        self.task = Task(self._engine.task)
        self._schema = self._plain_schema() if schema is None else self._checked(schema)
        self._labels = _label_array(self._schema.labels)
        self._plain = self._schema.plain

    def __repr__(self) -> str:
        return (
            f"<Model of {self.task.name.lower()}: {len(self.schema.columns)} columns, "
            + f"{self._engine.n_stages} stages, " * (self.network.forest is None)
            + f"{len(self.network.trees)} trees, {self.n_nodes} nodes, "
            + f"{self.n_ramps} ramps, " * bool(self.n_ramps)
            + f"{self.nbytes} bytes>"
        )

    @classmethod
    def load(cls, path: StrPath) -> "Model":
        """Reads a model file, or an exported .bin, which has no names. It runs no code."""
        model = cls.__new__(cls)
        try:
            model.__setstate__(files.unpack(Path(path).read_bytes()))
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None
        return model

    def save(self, path: StrPath) -> None:
        """Writes the model file. If that fails, an earlier file is intact."""
        files.write_atomically(path, files.pack(self._bytes, self._schema))

    def export(self, path: StrPath, *, unroll: bool = False, input: str | None = None) -> None:
        """Writes the bare bytes (.bin), a self-contained C header (.h) or a circuit (.aig).

        With `unroll`, a header holds the trees as code, which is faster and takes more flash.
        `input` is the type of its rows: "float", "int16", "int8" or "uint8". By default that is
        "float", or the type of the signals or images that the model was fitted on.
        """
        path = Path(path)
        if (unroll or input not in (None, "float")) and path.suffix not in (".h", ".hpp"):
            raise ValueError(
                f"only a header has unroll and input, and {path.name!r} does not end in .h"
            )
        if path.suffix == ".bin":
            content = self._bytes
            if offsets := {c.name: c.offset for c in self._schema.columns if c.offset}:
                message = f"the bytes take rows from which these offsets are subtracted: {offsets}"
                warnings.warn(message, stacklevel=2)
        elif path.suffix in (".h", ".hpp"):
            content = to_header(path.stem, self.network, self._schema, unroll, input).encode()
        elif path.suffix == ".aig":
            content = to_aiger(self.forest, self._schema)
        else:
            raise ValueError(f"cannot export to {path.name!r}: it must end in .h, .bin or .aig")
        files.write_atomically(path, content)

    def costs(self) -> Costs:
        """Estimates the default header's flash, RAM and mean instructions on a Cortex-M3."""
        return costs(self.network, row_values(None, self._schema))

    def to_torch(self) -> "HardModule":
        """A module that takes the same activations as the one that was hardened. Imports torch."""
        from treeattn.model.export.torch_module import HardModule

        return HardModule(self._bytes, self.network, self._schema)

    def to_bytes(self) -> bytes:
        """What the C++ loader reads: everything but the names and labels."""
        return self._bytes

    @property
    def schema(self) -> Schema:
        return self._schema

    @property
    def nbytes(self) -> int:
        return len(self._bytes)

    @property
    def n_nodes(self) -> int:
        """The number of inner nodes."""
        return sum(len(tree.children) for tree in self.network.trees)

    @property
    def n_ramps(self) -> int:
        return 0 if self.network.forest is None else self.forest.n_ramps

    @cached_property
    def network(self) -> Network:
        """The stages as stored: nodes and leaves in level order, and nothing that is unused."""
        return Network.from_fields(self._engine.network_fields())

    @cached_property
    def forest(self) -> Forest:
        """The same, for a model that is one forest, as a table's is."""
        if (forest := self.network.forest) is None:
            raise ValueError("this model is not one forest; model.network.stages has its parts")
        return forest

    def predict(self, X: Any, *, threads: int = 0) -> np.ndarray:
        """Labels [B], bits [B, V] as booleans, or values: [B] for one output, else [B, V]."""
        if self.task is Task.CLASSES:
            classes = self._engine.classes(self._rows(X), threads)
            return classes if self._labels is None else self._labels.take(classes)
        if self.task is Task.BITS:
            return self.scores(X, threads=threads) > 0
        values = self._engine.values(self._rows(X), threads)
        return values[:, 0] if values.shape[1] == 1 else values

    def class_indices(self, X: Any, *, threads: int = 0) -> NDArray[np.int32]:
        """The predicted classes [B], as places in `schema.labels`."""
        if self.task is not Task.CLASSES:
            raise ValueError(f"a model of {self.task.name.lower()} has no classes; use predict")
        return self._engine.classes(self._rows(X), threads)

    def predict_proba(self, X: Any, *, threads: int = 0) -> NDArray[np.float64]:
        """The probability of each class, in the order of `schema.labels`, or of each bit."""
        if self.task is Task.VALUES:
            raise ValueError("a regression model has no probabilities; use predict")
        values = self.values(X, threads=threads)
        if self._engine.votes:
            return values / values.sum(1, keepdims=True)  # the unit is rounded
        return expectations(self.task, values)

    def scores(self, X: Any, *, threads: int = 0) -> NDArray[np.int32]:
        """The integer scores [B, V], which are the same in every engine."""
        return self._engine.scores(self._rows(X), threads)

    def values(self, X: Any, *, threads: int = 0) -> NDArray[np.float64]:
        """The scores as real numbers [B, V]: a regression's values, logits, or shares of votes."""
        return self._engine.values(self._rows(X), threads)

    def leaves(self, X: Any, *, threads: int = 0) -> NDArray[np.int32]:
        """The leaf reached in each tree [B, T], as an index into `forest.trees[t].leaves`."""
        return self._engine.leaves(self._rows(X), threads)

    def rules(self) -> str:
        """The whole model as exact pseudo-code, in the user's names and labels."""
        if self.network.forest is None:
            return stages.rules(self.network, self._schema)
        return rules(self._wording)

    def explain(self, row: Any) -> Explanation | stages.StagedExplanation:
        """The conditions that one row meets in each tree, and each tree's share of its score.

        For several stages, what stands out in each.
        """
        if self.network.forest is None:
            return stages.explain(self.network, self._schema, self._one_row(row))
        return explain(self._wording, self._one_row(row))

    def plot(
        self,
        row: Any = None,
        *,
        attention: Any = None,
        trees: Sequence[int] | None = None,
        depth: int = 6,
        stage: int | None = None,
    ) -> "Figure":
        """Draws `trees`, or else the most important ones, down to `depth`.

        `row` marks that row's path. `attention` is one row of `layer.attention(x)`, from the layer
        that was hardened into this model. A model of several stages gets a panel for each, unless
        `stage` names one of trees. A signal's or an image's row is drawn with its evidence.
        """
        from treeattn.model.explain.plot import plot

        rows = None if row is None else self._one_row(row)
        if self.network.forest is None:
            from treeattn.model.explain.evidence_plot import plot_evidence
            from treeattn.model.explain.stage_plot import plot_stages

            if attention is not None:
                raise ValueError("attention can be drawn only for a model that is one forest")
            if (
                rows is not None
                and self._schema.sensor
                and stage is None
                and trees is None
                and (found := evidence(self.network, rows))
            ):
                return plot_evidence(self.network, self._schema, rows, found)
            return plot_stages(self.network, self._schema, rows, stage, trees, depth)
        wording = self._wording
        if attention is not None and self._given is not None:
            wording = Wording(self._given, self._schema)
        return plot(wording, rows, attention, trees, depth)

    @cached_property
    def _wording(self) -> Wording:
        return Wording(self.forest, self._schema)

    def _one_row(self, row: Any) -> NDArray[np.float32]:
        if self._schema.shape is not None and math.prod(np.shape(row)) == len(self._schema.columns):
            row = self._rows(np.asarray(row)[None])[0] if np.ndim(row) > 1 else np.asarray(row)
        return one_row(row, self._schema)

    def _rows(self, X: Any) -> np.ndarray:
        if self._schema.sensor is not None:
            X = sensed_rows(X, self._schema)
        elif self._schema.shape is not None and np.ndim(X) > 2:
            X = flattened(np.asarray(X), self._schema.shape)
        # One row takes about a microsecond, so what needs no conversion goes straight through.
        if type(X) is np.ndarray and X.dtype in NATIVE and self._plain:
            return X
        return to_numbers(X, self._schema)

    def _plain_schema(self) -> Schema:
        columns = plain_columns(self._engine.n_columns)
        outputs = plain_outputs(self.task, self._engine.n_outputs)
        return Schema(columns, outputs, shape=(-1,) if self._engine.n_stages > 1 else None)

    def _checked(self, schema: Schema) -> Schema:
        n_columns, n_outputs = self._engine.n_columns, self._engine.n_outputs
        if len(schema.columns) != n_columns:
            raise ValueError(f"the schema has {len(schema.columns)} columns, not {n_columns}")
        if self.task is not Task.CLASSES:
            if len(schema.outputs) != n_outputs:
                raise ValueError(f"the schema has {len(schema.outputs)} outputs, not {n_outputs}")
        elif schema.labels is not None and len(schema.labels) != max(n_outputs, 2):
            raise ValueError(f"the schema has {len(schema.labels)} labels, not {max(n_outputs, 2)}")
        if (sensor := schema.sensor) is not None:
            suits = len(sensor.channels) == self.network.shape.channels and sensor.kind in INPUTS
            if not suits or (sensor.hop is not None and sensor.hop < 1):
                raise ValueError("the schema's channels, type or hop do not suit the model")
        return schema


def _label_array(labels: tuple | None) -> np.ndarray | None:
    if labels is None:
        return None
    return np.array(labels, dtype=None if len(set(map(type, labels))) == 1 else object)
