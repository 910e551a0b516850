"""The parts of a hardened model as plain arrays: what training builds and the byte format stores.

A row is `n_columns` float32 numbers. A category is its index, and a missing value is NaN.
"""

from dataclasses import dataclass, replace
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

FULL_GAIN, RAMP_TOP, MAX_CHAIN = 256, 127, 1024


class Task(IntEnum):
    CLASSES = 0  # the first highest score wins; a single score is class 1 where it is above 0
    BITS = 1  # each output is true where its score is above 0
    VALUES = 2


class Kind(IntEnum):
    ABOVE = 0  # feature > value
    EQUALS = 1  # feature == value, so false for a missing or unknown category
    MISSING = 2  # feature is NaN


class Activation(IntEnum):
    NONE = 0
    RELU = 1
    ABSOLUTE = 2


@dataclass(frozen=True)
class Conditions:
    """The propositions about a row that slots can read, one per index."""

    feature: NDArray[np.int32]  # a column, or `n_columns + p` for projection p (ABOVE only)
    kind: NDArray[np.uint8]
    value: NDArray[np.float32]  # a whole number for a projection
    if_missing: NDArray[np.bool_]  # what ABOVE says of NaN


@dataclass(frozen=True)
class Linear:
    """Whole sums of levels: a stage, or the projections in front of a forest's conditions.

    q_i = clamp(floor(row[columns_i] * 2**exponent_i) - offset_i, -127, 127), or fill_i for NaN
    output_p = activation((sum_i weights_pi * q_i + bias_p) >> shift_p)

    With gains, q_i is multiplied by gain_i / 256 and rounded down before it is clamped.
    """

    columns: NDArray[np.int32]  # [I], ascending
    exponent: NDArray[np.int8]  # [I]
    offset: NDArray[np.int32]  # [I], at most 2**24 in size
    fill: NDArray[np.int8]  # [I]
    weights: NDArray[np.int8]  # [P, I], or in a window [P, taps * I]
    bias: NDArray[np.int32]  # [P]
    shift: NDArray[np.uint8]  # [P]
    activation: Activation = Activation.NONE  # only in a stage of its own, as are gains
    gain: NDArray[np.int16] | None = None  # [I], from 1 to 256

    @property
    def reach(self) -> NDArray[np.int64]:
        """No output's sum is larger in size, before its bias."""
        return 128 * np.abs(self.weights.astype(np.int64)).sum(1)

    @classmethod
    def reading(
        cls, columns: np.ndarray, exponent: np.ndarray, offset: np.ndarray, fill: np.ndarray
    ) -> "Linear":
        """One that has no outputs yet."""
        inputs = columns.astype(np.int32), exponent.astype(np.int8), offset.astype(np.int32)
        weights = np.zeros((0, len(columns)), np.int8)
        return cls(
            *inputs, fill.astype(np.int8), weights, np.zeros(0, np.int32), np.zeros(0, np.uint8)
        )


@dataclass(frozen=True)
class Tree:
    """A binary tree of any shape: n >= 0 inner nodes, with node 0 as the root, and n + 1 leaves.

    With `z_k = conditions[condition_k] XOR negate_k`, a node goes right where the chain
    `z_0 op (z_1 op (... op TRUE))` holds; `op` is AND where `boundary_k` is set and OR elsewhere.
    """

    children: NDArray[np.int32]  # [n, 2] left and right: a later node, or `~leaf`
    condition: NDArray[np.int32]  # [n, K]; -1 marks the unused slots at the end of a chain
    negate: NDArray[np.bool_]  # [n, K]
    boundary: NDArray[np.bool_]  # [n, K]
    leaves: NDArray[np.int32]  # [n + 1, V]
    scale: int = 1  # from 1 to 255


@dataclass(frozen=True)
class Ramps:
    """Ramp r adds `scale * weights[r] * clamp(projection r, 0, 127)` to a forest's scores."""

    weights: NDArray[np.int8]  # [R, V]
    scale: int = 1  # from 1 to 255


@dataclass(frozen=True)
class Forest:
    """Trees whose integer scores add: `scores = bias + sum_t scale_t * leaves_t[leaf reached]`.

    `origin + unit * scores` is the value, or the logits of the classes or bits.
    """

    task: Task
    n_columns: int
    conditions: Conditions
    trees: tuple[Tree, ...]
    bias: NDArray[np.int32]  # [V]
    unit: NDArray[np.float32]  # [V], positive; all equal unless the task is VALUES
    origin: NDArray[np.float64]  # [V]; zero unless the task is VALUES
    projection: Linear | None = None
    ramps: Ramps | None = None  # only in a model that is one forest
    votes: bool = False  # whether the classes' values are their probabilities, and not logits

    @property
    def n_ramps(self) -> int:
        return 0 if self.ramps is None else len(self.ramps.weights)

    @property
    def slopes(self) -> NDArray[np.int64]:
        """What each step of each ramp adds to the scores, [R, V]."""
        if self.ramps is None:
            return np.zeros((0, len(self.bias)), np.int64)
        return self.ramps.scale * self.ramps.weights.astype(np.int64)

    @property
    def bound(self) -> float:
        """No score is larger in size, as the loader reckons it."""
        leaf = max((float(np.abs(tree.leaves).max()) for tree in self.trees), default=0)
        ramps = float(np.abs(self.slopes).max(initial=0)) * self.n_ramps * RAMP_TOP
        return (
            float(np.abs(self.bias).max()) + ramps + leaf * sum(tree.scale for tree in self.trees)
        )

    def stacked(self, field: str) -> np.ndarray:
        """A field of all trees, which must have one shape."""
        return np.stack([getattr(tree, field) for tree in self.trees])


def settled(forest: Forest) -> Forest:
    """As a model stores it: only values have an origin, and other scores a whole bias."""
    origin = np.where(forest.task == Task.VALUES, forest.origin, 0)  # -0.0 would cost bytes
    bias = forest.bias + ((forest.origin - origin) / forest.unit).round().astype(np.int32)
    return replace(forest, bias=bias, origin=origin)


def above(features: NDArray[np.integer], values: NDArray[np.floating]) -> Conditions:
    """The conditions `feature > value`, which a missing value fails."""
    kinds, never = np.full(len(features), Kind.ABOVE, np.uint8), np.zeros(len(features), bool)
    return Conditions(features.astype(np.int32), kinds, values.astype(np.float32), never)


def complete_trees(
    condition: np.ndarray,
    negate: np.ndarray,
    boundary: np.ndarray,
    leaves: np.ndarray,
    scales: np.ndarray,
) -> tuple[Tree, ...]:
    """Trees whose nodes are in heap order, from the fields of all of them."""
    nodes = condition.shape[1]
    children = np.arange(1, 2 * nodes + 1, dtype=np.int32).reshape(nodes, 2)
    children = np.where(children < nodes, children, ~(children - nodes))
    fields = (
        condition.astype(np.int32),
        negate,
        boundary,
        leaves.astype(np.int32),
        scales.tolist(),
    )
    return tuple(Tree(children, *parts) for parts in zip(*fields, strict=True))
