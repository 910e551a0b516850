"""A map from bits to bits, as rows of its truth table."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike, NDArray

from treeattn.metrics import Metrics

Bits = NDArray[np.bool_]


@dataclass(frozen=True, eq=False)
class BooleanFunction:
    """All the rows of a truth table, or samples of them."""

    inputs: Bits  # [R, X]
    outputs: Bits  # [R, V]
    care: Bits  # [R, V]; false where either value will do
    input_names: tuple[str, ...]
    output_names: tuple[str, ...]
    specified: bool = False  # the rows are all that some cubes cover, and not a sample

    @classmethod
    def from_arrays(cls, x: ArrayLike, y: ArrayLike) -> "BooleanFunction":
        """Takes zeros and ones: `x` [R, X], and `y` [R, V] or [R] with NaN for don't-care."""
        inputs, outputs = np.asarray(x), np.asarray(y, dtype=np.float32)
        if outputs.ndim == 1:
            outputs = outputs[:, None]
        if inputs.ndim != 2 or outputs.ndim != 2 or len(inputs) != len(outputs):
            raise ValueError(
                f"expected x of shape [rows, inputs] and y of shape [rows, outputs], "
                f"got {list(inputs.shape)} and {list(outputs.shape)}"
            )
        if not ((inputs == 0) | (inputs == 1)).all():
            raise ValueError("x must hold only 0 and 1")
        care = ~np.isnan(outputs)
        if not ((outputs == 0) | (outputs == 1) | ~care).all():
            raise ValueError("y must hold only 0, 1 and NaN for don't-care")
        names = default_names("x", inputs.shape[1]), default_names("y", outputs.shape[1])
        return cls(inputs == 1, outputs == 1, care, *names)

    def __len__(self) -> int:
        return len(self.inputs)

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of inputs and of outputs."""
        return self.inputs.shape[1], self.outputs.shape[1]

    @property
    def named(self) -> bool:
        return self.input_names != default_names("x", self.shape[0])

    @cached_property
    def complete(self) -> bool:
        """Whether every row of the truth table is present."""
        size = 2 ** self.shape[0]
        return len(self) >= size and len(np.unique(row_keys(self.inputs))) == size

    def take(self, rows: NDArray) -> "BooleanFunction":
        return replace(
            self, inputs=self.inputs[rows], outputs=self.outputs[rows], care=self.care[rows]
        )

    def check_matches(self, other: "BooleanFunction", what: str) -> None:
        """Refuses rows, called `what` in the message, that belong to another function."""
        if other.shape != self.shape:
            raise ValueError(
                f"{what} has {other.shape[0]} inputs and {other.shape[1]} outputs, "
                f"where {self.shape[0]} and {self.shape[1]} were expected"
            )
        for prefix, ours, theirs in (
            ("x", self.input_names, other.input_names),
            ("y", self.output_names, other.output_names),
        ):
            if ours != theirs and default_names(prefix, len(ours)) not in (ours, theirs):
                raise ValueError(
                    f"{what} has the names {' '.join(theirs)}, where {' '.join(ours)} were expected"
                )

    def rows_wrong(self, predicted: ArrayLike) -> int:
        return int(Metrics().add(predicted, self.targets).rows_wrong)

    def accuracy(self, predicted: ArrayLike) -> float:
        """The share of the bits that matter which `predicted` [R, V] has right."""
        return Metrics().add(predicted, self.targets).accuracy

    @property
    def targets(self) -> NDArray[np.float32]:
        """The outputs, with NaN where they do not matter."""
        return np.where(self.care, self.outputs, np.float32("nan"))


def default_names(prefix: str, count: int) -> tuple[str, ...]:
    return tuple(f"{prefix}{index}" for index in range(count))


def all_rows(n_inputs: int) -> Bits:
    """The inputs of a whole truth table: input k of row r is bit k of r."""
    row_bytes = np.arange(2**n_inputs, dtype="<u4").view(np.uint8).reshape(-1, 4)
    return np.unpackbits(row_bytes, axis=1, count=n_inputs, bitorder="little").view(bool)


def row_keys(rows: Bits) -> NDArray[np.void]:
    """One sortable value for each row, equal where the rows are."""
    packed = np.ascontiguousarray(np.packbits(rows, axis=1))
    return packed.view(f"V{packed.shape[1]}").ravel()
