"""The user's targets as the learner's, and a trained forest back in the user's units."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.utils.multiclass import type_of_target
from sklearn.utils.validation import check_array, column_or_1d

from treeattn.data.columns import label
from treeattn.model import Forest, Label, Task

MOST_CLASSES = 4096


@dataclass(frozen=True)
class Classes:
    classes: np.ndarray
    task = Task.CLASSES

    @property
    def outputs(self) -> int:
        return len(self.classes) if len(self.classes) > 2 else 1

    @property
    def labels(self) -> tuple[Label, ...]:
        return tuple(label(value, "y") for value in self.classes)

    def encode(self, y: Any) -> NDArray[np.int64]:
        """A label that is none of the classes becomes -1."""
        return pd.Index(self.classes).get_indexer(_labels(y)).astype(np.int64)

    def signal(self, target: np.ndarray) -> np.ndarray:
        """One number for each row, by which categories are ordered."""
        return (target == np.bincount(target).argmax()) * (1.0 if self.outputs > 1 else -1.0)

    def restore(self, forest: Forest) -> Forest:
        return forest


@dataclass(frozen=True)
class Bits:
    outputs: int
    task, labels = Task.BITS, None

    def encode(self, y: Any) -> NDArray[np.float32]:
        bits = _matrix(y, self.outputs)
        if not np.isin(bits, (0, 1)).all():
            raise ValueError(
                "a y of several columns must hold only 0 and 1, a label in each column"
            )
        return bits.astype(np.float32)

    def signal(self, target: np.ndarray) -> np.ndarray:
        return target[:, 0]

    def restore(self, forest: Forest) -> Forest:
        return forest


@dataclass(frozen=True)
class Values:
    mean: NDArray[np.float64]
    deviation: NDArray[np.float64]
    task, labels = Task.VALUES, None

    @property
    def outputs(self) -> int:
        return len(self.mean)

    def encode(self, y: Any) -> NDArray[np.float32]:
        return ((_matrix(y, self.outputs) - self.mean) / self.deviation).astype(np.float32)

    def signal(self, target: np.ndarray) -> np.ndarray:
        return target[:, 0]

    def restore(self, forest: Forest) -> Forest:
        unit = (self.deviation * forest.unit).astype(np.float32)
        unit = unit.clip(min=np.finfo(np.float32).tiny)
        return replace(forest, unit=unit, origin=self.mean + self.deviation * forest.origin)


Targets = Classes | Bits | Values


def classes_or_bits(y: Any) -> Classes | Bits:
    if np.ndim(y) == 2 and np.shape(y)[1] > 1:
        return Bits(np.shape(y)[1])
    labels = _labels(y, warn=True)
    classes = np.unique(labels)
    if len(classes) < 2:
        raise ValueError(f"y holds one class, {label(classes[0], 'y')!r}, and needs at least two")
    if len(classes) > MOST_CLASSES:
        raise ValueError(f"y has {len(classes):,} classes, and the limit is {MOST_CLASSES:,}")
    return Classes(classes)


def values(y: Any, weight: np.ndarray) -> Values:
    numbers = _matrix(y)
    if np.abs(numbers).max() > 1e36:
        raise ValueError("y holds values beyond 1e36, which a model cannot; rescale it")
    mean = np.average(numbers, 0, weight)
    deviation = np.sqrt(np.average(np.square(numbers - mean), 0, weight))
    # A constant target is its mean, and what the trees add to it must vanish.
    return Values(mean, np.where(deviation > 0, deviation, 1e-30))


def _labels(y: Any, warn: bool = False) -> np.ndarray:
    labels = column_or_1d(np.asarray(y), warn=warn)
    if (gaps := pd.isna(labels)).any():
        raise ValueError(f"y contains NaN or another missing value, first in row {gaps.argmax()}")
    if labels.dtype == object and not all(isinstance(value, str) for value in labels):
        raise ValueError("Unknown label type: y must hold only strings, or have a numeric dtype")
    if labels.dtype.kind not in "OUb" and type_of_target(labels, "y") == "continuous":
        raise ValueError("Unknown label type: continuous; TreeAttentionRegressor fits real numbers")
    return labels


def _matrix(y: Any, outputs: int | None = None) -> NDArray[np.float64]:
    numbers = check_array(y, dtype=np.float64, ensure_2d=False, input_name="y")
    numbers = numbers.reshape(len(numbers), -1)
    if outputs not in (None, numbers.shape[1]):
        raise ValueError(f"y has {numbers.shape[1]} columns, but the training y has {outputs}")
    return numbers
