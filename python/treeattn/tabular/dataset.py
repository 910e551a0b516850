"""A table as the learner sees it, and how a forest does on it."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from treeattn.metrics import Metrics
from treeattn.model import Forest, Model, Task
from treeattn.model.forest import above, settled
from treeattn.model.stages import Parts
from treeattn.refine.scored import ScoredRows

Indices = NDArray[np.intp]

_RARE_SHARE = 1 / 64  # four rows of a batch


@dataclass(frozen=True)
class Dataset:
    """Some of a table's rows. Subsets share the table's arrays."""

    task: Task
    outputs: int  # scores; two classes have one
    categorical: NDArray[np.bool_]  # [columns]
    all_rows: NDArray[np.float32]
    all_targets: np.ndarray  # classes [rows], or probabilities or standard values [rows, outputs]
    all_weights: NDArray[np.float32]  # positive, with a mean of about 1
    indices: Indices  # in random order

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, part: slice | np.ndarray) -> "Dataset":
        return replace(self, indices=self.indices[part])

    @property
    def rows(self) -> NDArray[np.float32]:
        return self.all_rows[self.indices]

    @property
    def target(self) -> np.ndarray:
        return self.all_targets[self.indices]

    @property
    def weight(self) -> NDArray[np.float32]:
        return self.all_weights[self.indices]

    @property
    def columns(self) -> int:
        return self.all_rows.shape[1]

    @property
    def metric(self) -> str:
        return {Task.VALUES: "R2", Task.BITS: "subset accuracy"}.get(self.task, "accuracy")

    def blocks(self) -> list["Dataset"]:
        """Consecutive parts, each small enough to copy."""
        size = max(2**21 // max(self.columns, self.outputs), 64)
        return [self[start : start + size] for start in range(0, len(self), size)]

    def prior(self) -> NDArray[np.float64]:
        """The scores of the best model that reads no column."""
        target, count = self.target, self.weight.sum(dtype=np.float64)
        if target.ndim == 1:
            total: np.ndarray = np.bincount(target, self.weight, max(self.outputs, 2))[
                -self.outputs :
            ]
        else:
            total = self.weight @ target.astype(np.float64)
        if self.task == Task.CLASSES and self.outputs > 1:
            return np.log(total + 0.5) - np.log(total + 0.5).mean()
        if self.task != Task.VALUES:
            return np.log((total + 0.5) / (count - total + 0.5).clip(min=0.5))
        return total / count

    def expected(self) -> NDArray[np.float32]:
        """The target as `[rows, outputs]`, in which a class is a 1."""
        if (target := self.target).ndim == 2:
            return target.astype(np.float32, copy=False)
        return (target[:, None] == np.arange(self.outputs) + (self.outputs == 1)).astype(np.float32)

    def values(self, parts: Parts) -> NDArray[np.float32]:
        model = Model(parts)
        return np.concatenate([model.values(b.rows) for b in self.blocks()], dtype=np.float32)

    def scored(self, base: Parts | None) -> ScoredRows:
        """With the scores of a model, or else the prior."""
        prior = np.broadcast_to(self.prior(), (len(self), self.outputs))
        scores = prior.astype(np.float32, "C") if base is None else self.values(base)
        return ScoredRows(self.task, self.expected(), self.weight, scores)

    def copies(self) -> NDArray[np.intp]:
        """How often to take each row, so that a batch has some of each class or label."""
        target = self.target
        if self.task == Task.VALUES:
            return np.ones(len(self), np.intp)
        if self.task == Task.CLASSES:
            alike = np.bincount(target + 1)[target + 1]
        else:
            ones = (target > 0.5).sum(0)
            alike = np.where(target > 0.5, ones, len(self) - ones).min(1)
        share = min(
            _RARE_SHARE, 0.25 / self.outputs
        )  # so all copies add at most a quarter of the rows
        return np.maximum(share * len(self) // alike, 1).astype(np.intp)

    def rare(self) -> NDArray[np.bool_]:
        """The rows of classes or labels of which a batch has less than one."""
        return self.copies() >= 4

    def constant_forest(self) -> Forest:
        """The smallest model of all, which gives the prior."""
        unit = np.full(self.outputs, 1 / 16, np.float32)
        nothing, bias = above(np.zeros(0, int), np.zeros(0)), np.zeros(self.outputs, np.int32)
        return settled(Forest(self.task, self.columns, nothing, (), bias, unit, self.prior()))


@dataclass(frozen=True)
class Evaluation:
    score: float  # the dataset's metric
    error: float  # the mean squared error, of values or probabilities


def evaluate(parts: Parts, data: Dataset) -> Evaluation:
    model, decisions, values = Model(parts), Metrics(), Metrics()
    for block in data.blocks():
        rows, target = block.rows, block.target
        out = model.values(rows) if data.task == Task.VALUES else model.predict_proba(rows)
        if data.task == Task.CLASSES:  # a class that training never saw is -1, and always wrong
            decisions.add(out.argmax(1), target, block.weight)
            target = target[:, None] == np.arange(out.shape[1])
        elif data.task == Task.BITS:
            decisions.add(out > 0.5, target, block.weight)
        values.add(out, target, block.weight)
    score = values.r2(unit=1) if data.task == Task.VALUES else decisions.subset_accuracy
    return Evaluation(score, values.mean_squared_error * out.shape[1])
