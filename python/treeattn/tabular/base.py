"""What all the scikit-learn estimators share: their settings, targets and validation rows."""

import math
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_consistent_length

from treeattn import ops
from treeattn.model import Model, Task
from treeattn.model.schema import plain_outputs
from treeattn.tabular import targets
from treeattn.tabular.budget import Budget
from treeattn.tabular.dataset import Dataset, Indices
from treeattn.tabular.holdout import Holdout, hold_out
from treeattn.tabular.trials import Settings
from treeattn.text import listing
from treeattn.train.history import History
from treeattn.train.trainer import plain_modes

MAX_PROJECTIONS, MAX_EFFORT = 256, 1000


@dataclass(frozen=True)
class Job:
    """All of a fit's arguments but X, checked."""

    y: Any
    coding: targets.Targets
    target: np.ndarray
    weight: NDArray[np.float32]
    split: Holdout
    eval_set: Any
    budget: Budget
    settings: Settings

    @property
    def outputs(self) -> tuple[str, ...]:
        y = self.y
        names = list(y.columns) if isinstance(y, pd.DataFrame) else [getattr(y, "name", None)]
        if all(isinstance(name, str) for name in names):
            return tuple(map(str, names))
        return plain_outputs(self.coding.task, self.coding.outputs)

    def modes(self) -> AbstractContextManager[None]:
        return plain_modes(self.settings.device.type)

    def datasets(
        self, rows: np.ndarray, categorical: np.ndarray, read: Callable[[Any], np.ndarray]
    ) -> tuple[Dataset, Dataset]:
        """All rows, with those for training first; and those for validation."""
        split, coding = self.split, self.coding
        indices = np.concatenate([split.train, split.valid, split.beside])
        data = Dataset(
            coding.task, coding.outputs, categorical, rows, self.target, self.weight, indices
        )
        if self.eval_set is not None:
            return data, self._given(data, read)
        return data, replace(data, indices=split.valid) if len(split.valid) else data

    def _given(self, data: Dataset, read: Callable[[Any], np.ndarray]) -> Dataset:
        eval_set, coding = self.eval_set, self.coding
        pair = eval_set[0] if isinstance(eval_set, list) and len(eval_set) == 1 else eval_set
        if not isinstance(pair, tuple | list) or len(pair) != 2 or isinstance(pair[1], tuple):
            raise ValueError("eval_set must be one pair (X, y)")
        try:
            rows, target = read(pair[0]), coding.encode(targets.as_array(pair[1]))
            check_consistent_length(rows, target)
            if not len(rows) or (coding.task == Task.CLASSES and (target < 0).all()):
                raise ValueError("it has no row with a target like the training rows'")
        except ValueError as error:
            raise ValueError(f"eval_set: {error}") from None
        weight, indices = np.ones(len(rows), np.float32), np.arange(len(rows))
        return replace(data, all_rows=rows, all_targets=target, all_weights=weight, indices=indices)


class Estimator(BaseEstimator):
    model_: Model

    def __init__(
        self,
        max_bytes: int | None = None,
        *,
        max_instructions: int | None = None,
        projections: int | str = "auto",
        effort: float = 1.0,
        random_state: Any = None,
        device: str | torch.device = "cpu",
        verbose: bool = False,
    ) -> None:
        self.max_bytes = max_bytes
        self.max_instructions = max_instructions
        self.projections = projections
        self.effort = effort
        self.random_state = random_state
        self.device = device
        self.verbose = verbose

    def _begin(self, y: Any) -> Settings:
        settings = self._settings()
        if y is None:
            name = type(self).__name__
            raise ValueError(f"{name} requires y to be passed, but the target y is None")
        if self.__sklearn_is_fitted__():
            del self.model_  # a fit that fails must not leave an old model with new names
        return settings

    def _job(
        self, X: Any, y: Any, sample_weight: Any, eval_set: Any, groups: Any, settings: Settings
    ) -> Job:
        y = targets.as_array(y)
        check_consistent_length(range(len(X)), y, groups)
        weight = _weights(sample_weight, len(X))
        coding = self._coding(y, weight)
        target = coding.encode(y)
        random, indices = np.random.default_rng(settings.seed), np.flatnonzero(weight)
        classes = target if coding.task == Task.CLASSES else None
        if eval_set is not None and groups is not None:
            raise ValueError("eval_set and groups both say what to validate on; give one of them")
        if eval_set is not None:
            split = Holdout(random.permutation(indices), indices[:0], "the validation table")
        elif groups is None:
            split = self._hold_out(X, indices, classes, random)
        elif (groups := np.asarray(groups)).size != len(weight):
            raise ValueError(f"groups must hold one label a row, but its shape is {groups.shape}")
        else:
            split = hold_out(indices, classes, groups, random)
        size, time = (n if n is None else int(n) for n in (self.max_bytes, self.max_instructions))
        return Job(
            y, coding, target, weight, split, eval_set, Budget(size, time, coding.restore), settings
        )

    def _hold_out(
        self, X: Any, indices: Indices, classes: np.ndarray | None, random: np.random.Generator
    ) -> Holdout:
        return hold_out(indices, classes, None, random)

    def _end(self, job: Job, model: Model, data: Dataset, score: float, history: History) -> None:
        self.model_, self.history_ = model, history
        self.validation_score_, self.validation_ = score, job.split.phrase
        _name_unpredicted(model, data)
        self._remember(job.coding, job.y)

    def _input(self, X: Any) -> Any:
        """What the model is given to predict on."""
        raise NotImplementedError

    def _coding(self, y: Any, weight: np.ndarray) -> targets.Targets:
        raise NotImplementedError

    def _remember(self, coding: targets.Targets, y: Any) -> None:
        raise NotImplementedError

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def _settings(self) -> Settings:
        for unit, most in (("bytes", self.max_bytes), ("instructions", self.max_instructions)):
            if most is not None and not _whole(most, 0, math.inf):
                self._refuse(f"max_{unit}", f"None or a whole number of {unit}")
        if self.projections != "auto" and not _whole(self.projections, 0, MAX_PROJECTIONS):
            self._refuse("projections", f"'auto' or a whole number from 0 to {MAX_PROJECTIONS}")
        if not (isinstance(self.effort, Real) and 0 < float(self.effort) <= MAX_EFFORT):
            self._refuse("effort", f"a number above 0 and at most {MAX_EFFORT}")
        # None must leave NumPy's global state alone.
        source = np.random.RandomState() if self.random_state is None else self.random_state
        return Settings(
            projections=None if self.projections == "auto" else int(self.projections),
            effort=float(self.effort),
            seed=int(check_random_state(source).randint(2**31)),
            device=ops.require_device(self.device),
            verbose=bool(self.verbose),
        )

    def _refuse(self, name: str, expected: str) -> None:
        raise ValueError(f"{name} must be {expected}, not {getattr(self, name)!r}")


class Classifier(ClassifierMixin, Estimator):
    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def predict(self, X: Any) -> np.ndarray:
        table = self._input(X)
        if self.model_.task is Task.CLASSES:
            return self.classes_[self.model_.class_indices(table)]
        return self.model_.predict(table).astype(self._bit_dtype, copy=False)

    def predict_proba(self, X: Any) -> NDArray[np.float64]:
        table = self._input(X)
        return self.model_.predict_proba(table)

    def decision_function(self, X: Any) -> NDArray[np.float64]:
        """The logits: `[rows]` for two classes, or else `[rows, classes]`."""
        table = self._input(X)
        logits = self.model_.values(table)
        return logits[:, 0] if logits.shape[1] == 1 else logits

    def _coding(self, y: Any, weight: np.ndarray) -> targets.Targets:
        return targets.classes_or_bits(y)

    def _remember(self, coding: targets.Targets, y: Any) -> None:
        if isinstance(coding, targets.Classes):
            self.classes_ = coding.classes
        else:
            self.classes_, self._bit_dtype = np.arange(coding.outputs), np.asarray(y).dtype


class Regressor(RegressorMixin, Estimator):
    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def predict(self, X: Any) -> NDArray[np.float64]:
        table = self._input(X)
        values = self.model_.values(table)
        return values[:, 0] if self._flat else values

    def _coding(self, y: Any, weight: np.ndarray) -> targets.Targets:
        return targets.values(y, weight)

    def _remember(self, coding: targets.Targets, y: Any) -> None:
        self._flat = np.ndim(y) == 1


def _whole(value: Any, least: float, most: float) -> bool:
    return isinstance(value, Integral) and type(value) is not bool and least <= int(value) <= most


def _name_unpredicted(model: Model, data: Dataset) -> None:
    if data.task == Task.VALUES:
        return
    bare, names = Model(model.network), model.schema.labels or model.schema.outputs
    given, predicted = np.zeros((2, len(names)), bool)
    for block in data.blocks():
        for seen, labels in ((given, block.target), (predicted, bare.predict(block.rows))):
            seen[labels if data.task == Task.CLASSES else labels.any(0)] = True
    if missed := [names[at] for at in np.flatnonzero(given & ~predicted)]:
        warnings.warn(
            f"the model never predicts {listing(missed)} on the training rows; to predict a rare "
            "class at the cost of false alarms, give its rows more weight",
            stacklevel=4,
        )


def _weights(sample_weight: Any, rows: int) -> NDArray[np.float32]:
    weight = np.asarray(1 if sample_weight is None else sample_weight, np.float64)
    if weight.shape not in ((), (rows,)):
        raise ValueError(f"sample_weight has the shape {weight.shape}, but X has {rows} rows")
    if not (np.isfinite(weight) & (weight >= 0)).all():
        raise ValueError("sample_weight holds a negative, infinite or missing weight")
    if not weight.any():
        raise ValueError("the sample weights are all zero")
    weight = np.broadcast_to(weight / weight.max(), rows)
    return (weight / weight[weight > 0].mean()).astype(np.float32)
