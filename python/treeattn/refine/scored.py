"""Rows that already have scores, and the native steps that add to those."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from treeattn import _refine
from treeattn.model import Task

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class ScoredRows:
    task: Task
    target: Floats  # [rows, V]: probabilities, or values
    weight: Floats  # [rows]; a row of weight 0 only rides along
    scores: Floats  # [rows, V]: logits, or values

    def __post_init__(self) -> None:
        """The native code takes shapes and types on trust."""
        arrays = (self.target, self.weight, self.scores)
        if not all(a.dtype == np.float32 and a.flags.c_contiguous for a in arrays):
            raise ValueError("the rows' arrays must be contiguous float32")
        if self.target.shape != self.scores.shape or self.weight.shape != self.scores.shape[:1]:
            raise ValueError("the rows' targets, weights and scores differ in shape")


class Descent(NamedTuple):
    steps: int  # of 128 rows
    rate: float
    decay: float
    second_rate: float  # as a share of the first layer's
    noise: float  # on the inputs, in their deviations
    bits: int


class Growth(NamedTuple):
    leaves: int
    min_rows: int  # of a leaf
    ridge: float
    price: float  # what a split must gain for each code that it names
    row_share: float
    column_share: float


class Split(NamedTuple):
    column: int
    codes: bytes  # that go right; of an ordered column, the least that does
    left: int  # a later split, or `~leaf`
    right: int


@dataclass(frozen=True)
class Bins:
    codes: NDArray[np.uint8]  # [rows, columns]
    counts: NDArray[np.int32]  # [columns], above each code
    categorical: NDArray[np.bool_]  # [columns]

    def __post_init__(self) -> None:
        if not self.codes.size or (self.codes.max(0) >= self.counts).any():
            raise ValueError("a code is not below its column's count")


class Weights(NamedTuple):
    """`max((x, 1) @ first, 0) @ second.T + bias`. Each layer has whole multiples of its step."""

    first: Floats  # [inputs + 1, ramps]
    second: Floats  # [V, ramps]
    bias: Floats
    first_step: float
    second_step: float


def train_ramps(
    rows: ScoredRows, levels: NDArray[np.int8], count: int, descent: Descent, seed: int
) -> tuple[Weights, list[float]]:
    """Ramps whose x is the `levels` [rows, inputs], and each step's mean squared error."""
    (_, inputs), outputs = levels.shape, rows.scores.shape[1]
    centre = levels.mean(0, np.float64)
    spread = max(float(np.sqrt(levels[:20_000].var(0).mean())), 1)
    normal = np.random.default_rng(seed).normal
    first = normal(0, 0.6 / inputs**0.5, (inputs + 1, count))
    second = normal(0, 0.3 * descent.second_rate / count**0.5, (outputs, count))
    start = (first, second, np.zeros(outputs))
    *parts, losses = _refine.train_ramps(rows, levels, centre, spread, *start, *descent, seed)
    found = Weights(*parts)
    found.first[:-1] /= spread
    found.first[-1] -= centre @ found.first[:-1]
    return found._replace(first_step=found.first_step / spread), losses.tolist()


def grow_tree(
    rows: ScoredRows, bins: Bins, growth: Growth, seed: int
) -> tuple[list[Split], NDArray[np.float64], NDArray[np.int32], float]:
    """The splits, a Newton step for each leaf, each row's leaf, and the error before."""
    arrays = (bins.codes, bins.counts, bins.categorical)
    splits, leaves, reached, loss = _refine.grow_tree(rows, *arrays, *growth, seed)
    return [Split(*split) for split in splits], leaves, reached, loss
