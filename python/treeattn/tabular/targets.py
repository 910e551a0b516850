"""The user's targets as the learner's, and a trained forest back in the user's units."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.api.types import infer_dtype
from sklearn.utils.validation import check_array, column_or_1d

from treeattn.hardening.trees import rescaled
from treeattn.model import Forest, Label, Network, Task
from treeattn.table.columns import LabelIndex
from treeattn.table.values import Reading, category_key, label
from treeattn.text import listing

MAX_CLASSES = 4096
_LARGEST, _MIN_DEVIATION = 1e36, 1e-33  # a model's unit is a float32
_FARTHEST = 1e15  # in deviations; its square is a float32


@dataclass(frozen=True)
class Classes:
    classes: np.ndarray
    task = Task.CLASSES

    @property
    def outputs(self) -> int:
        return len(self.classes) if len(self.classes) > 2 else 1

    @property
    def labels(self) -> tuple[Label, ...]:
        return tuple(label(value) for value in self.classes)

    def encode(self, y: Any) -> NDArray[np.int64]:
        """A label that is none of the classes becomes -1."""
        codes, distinct = pd.factorize(_labels(y))
        index, reading = LabelIndex(self.labels), Reading()
        found = (index.find(value, reading) for value in distinct)
        return np.array([-1 if at is None else at for at in found], np.int64)[codes]

    def signal(self, target: np.ndarray) -> np.ndarray:
        """One number for each row, by which categories are ordered."""
        return (target == np.bincount(target).argmax()) * (1.0 if self.outputs > 1 else -1.0)

    def restore[Scored: (Forest, Network)](self, forest: Scored) -> Scored:
        return forest


@dataclass(frozen=True)
class Bits:
    outputs: int
    task, labels = Task.BITS, None

    def encode(self, y: Any) -> NDArray[np.float32]:
        if not pd.DataFrame(y).isin([0, 1, False, True]).all(axis=None):
            raise ValueError(
                "a y of several columns must hold only 0 and 1, a label in each column"
            )
        return _matrix(y, self.outputs).astype(np.float32)

    def signal(self, target: np.ndarray) -> np.ndarray:
        return target[:, 0]

    def restore[Scored: (Forest, Network)](self, forest: Scored) -> Scored:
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
        standard = (_matrix(y, self.outputs) - self.mean) / self.deviation
        return standard.clip(-_FARTHEST, _FARTHEST).astype(np.float32)

    def signal(self, target: np.ndarray) -> np.ndarray:
        return target[:, 0]

    def restore[Scored: (Forest, Network)](self, forest: Scored) -> Scored:
        return rescaled(forest, self.mean, self.deviation)


Targets = Classes | Bits | Values


def as_array(y: Any) -> pd.Series | pd.DataFrame | np.ndarray:
    if isinstance(y, pd.Series | pd.DataFrame):
        return y
    if hasattr(y, "to_pandas"):  # of Arrow or Polars
        return y.to_pandas()
    array = np.asarray(y.toarray() if hasattr(y, "toarray") else y)
    mixed = array.dtype.kind == "U" and isinstance(y, list | tuple) and array.tolist() != list(y)
    return np.array(y, object) if mixed else array  # NumPy would turn NaN into the word "nan"


def classes_or_bits(y: Any) -> Classes | Bits:
    if np.ndim(y) == 2 and np.shape(y)[1] > 1:
        return Bits(np.shape(y)[1])
    labels = _labels(y, warn=True)
    classes = np.unique(labels)
    first = np.sort(np.unique(list(map(category_key, classes)), return_index=True)[1])
    if len(first) < len(classes):
        merged = listing(np.delete(classes, first).tolist())
        warnings.warn(f"took {merged} for other spellings of labels in y", stacklevel=2)
        classes = classes[first]
    if len(classes) < 2:
        raise ValueError(f"y holds one class, {label(classes[0])!r}, and needs at least two")
    if len(classes) > MAX_CLASSES:
        raise ValueError(f"y has {len(classes):,} classes, and the limit is {MAX_CLASSES:,}")
    return Classes(classes)


def values(y: Any, weight: np.ndarray) -> Values:
    numbers = _matrix(y)[weight > 0]
    if np.abs(numbers).max() > _LARGEST:
        raise ValueError(f"y holds values beyond {_LARGEST}, which a model cannot; rescale it")
    varies, weight = np.ptp(numbers, 0) > 0, weight[weight > 0]
    mean = np.where(varies, np.average(numbers, 0, weight), numbers[0])
    deviation = np.sqrt(np.average(np.square(numbers - mean), 0, weight))
    if (varies & (deviation < _MIN_DEVIATION)).any():
        raise ValueError(f"y varies by under {_MIN_DEVIATION}, which a model cannot; rescale it")
    # A constant target is its mean, and what the trees add to it must vanish.
    return Values(mean, np.where(varies, deviation, _MIN_DEVIATION))


def _labels(y: Any, warn: bool = False) -> np.ndarray:
    labels = column_or_1d(np.asarray(y), warn=warn)
    _check_gaps(pd.isna(labels))
    kind = infer_dtype(labels)
    if kind in ("datetime64", "datetime", "date", "timedelta64", "timedelta"):
        return labels
    if kind not in ("string", "boolean", "integer", "floating", "mixed-integer-float", "empty"):
        raise ValueError(f"Unknown label type: {kind}; y must hold only strings or only numbers")
    if labels.dtype == object and kind != "string":
        labels = np.array(labels.tolist())
    if labels.dtype.kind == "f" and np.isinf(labels).any():
        raise ValueError("y contains infinity")
    declared = isinstance(getattr(y, "dtype", None), pd.CategoricalDtype)
    if labels.dtype.kind == "f" and (labels % 1).any() and not declared:
        raise ValueError("Unknown label type: continuous; TreeAttentionRegressor fits real numbers")
    return labels


def _check_gaps(gaps: NDArray[np.bool_]) -> None:
    if gaps.any():
        row = np.argwhere(gaps)[0, 0]
        raise ValueError(f"y contains NaN or another missing value, first in row {row}")


def _matrix(y: Any, outputs: int | None = None) -> NDArray[np.float64]:
    _check_gaps(np.asarray(pd.isna(y)))
    if any(dtype.kind in "Mm" for dtype in pd.DataFrame(y).dtypes):
        raise ValueError("y holds dates or durations; convert them to numbers, such as seconds")
    try:
        numbers = check_array(y, dtype=np.float64, ensure_2d=False, input_name="y")
    except ValueError as error:
        raise ValueError(f"y must hold finite numbers: {error}") from None
    numbers = numbers.reshape(len(numbers), -1)
    if outputs not in (None, numbers.shape[1]):
        raise ValueError(f"y has {numbers.shape[1]} columns, but the training y has {outputs}")
    return numbers
