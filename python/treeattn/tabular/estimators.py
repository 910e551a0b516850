"""The scikit-learn estimators."""

import math
import warnings
from dataclasses import replace
from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import (
    check_array,
    check_consistent_length,
    check_is_fitted,
    validate_data,
)

from treeattn import ops
from treeattn.model import Column, Model, Schema, Task, to_rows
from treeattn.model.rows import RowReader
from treeattn.model.schema import plain_outputs
from treeattn.table.frames import Table, as_array, as_table, has_columns
from treeattn.table.inference import infer_columns
from treeattn.tabular import targets
from treeattn.tabular.budget import Budget
from treeattn.tabular.dataset import Dataset
from treeattn.tabular.holdout import Holdout, hold_out
from treeattn.tabular.importance import importances
from treeattn.tabular.search import Search, Settings
from treeattn.text import listing
from treeattn.train.trainer import plain_modes

MAX_PROJECTIONS, MAX_EFFORT = 256, 1000


class _Estimator(BaseEstimator):
    """
    Args:
        max_bytes: a ceiling on `model_.nbytes`. Without one, validation decides the size.
        max_instructions: a ceiling on `model_.costs().instructions`, which estimates a
            prediction's mean instructions on a Cortex-M3.
        projections: how many learned mixes of the columns the trees may read. With "auto" they are
            kept where validation prefers them; 0 gives rules on the raw columns.
        effort: multiplies the training time, which allows more steps and larger forests.
        random_state: the same integer gives the same model.
        device: where gradient descent runs, such as "cuda".
        verbose: whether to show progress on standard error.

    Attributes:
        model_: the hardened `treeattn.Model`.
        validation_score_: its accuracy or R2 on the rows that `validation_` names.
        history_: the last run's losses and validation scores.
        feature_importances_: each column's share of the variance of the trees' scores.
    """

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

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, *, eval_set: Any = None, groups: Any = None
    ) -> Any:
        """Finds the best hard model that fits.

        Args:
            X: any table that `Model.predict` takes. Words are categories, and NaN or None is
                missing.
            sample_weight: only the ratios matter, and a row of weight 0 is left out.
            eval_set: `(X, y)` to validate on, which is never trained on. Without it, some rows are
                held out until the last steps of training.
            groups: a label for each row, such as its recording. Whole groups are held out.
        """
        settings = self._settings()
        if y is None:
            name = type(self).__name__
            raise ValueError(f"{name} requires y to be passed, but the target y is None")
        if self.__sklearn_is_fitted__():
            del self.model_  # a fit that fails must not leave an old model with new names
        table = self._checked_table(X, reset=True)
        y = targets.as_array(y)
        check_consistent_length(range(len(table)), y, groups)
        weight = _weights(sample_weight, len(table))
        coding = self._coding(y, weight)
        target = coding.encode(y)
        split = _split(coding, target, weight, eval_set, groups, settings.seed)

        columns = infer_columns(table, coding.signal(target), split.train)
        named, outputs = table.names is not None, _output_names(y, coding)
        schema = Schema(columns, outputs, coding.labels, named, reading=table.reading)
        categorical = np.array([column.categories is not None for column in columns])
        whole = schema.plain and isinstance(X, np.ndarray) and X.dtype == np.float32  # not copied
        rows = to_rows(X, schema) if whole else RowReader(schema).read(table)
        indices = np.append(split.train, split.valid)
        data = Dataset(coding.task, coding.outputs, categorical, rows, target, weight, indices)
        valid = data[len(split.train) :] if len(split.valid) else data
        if eval_set is not None:
            valid = self._given(eval_set, data, schema, coding)

        size, time = (n if n is None else int(n) for n in (self.max_bytes, self.max_instructions))
        budget = Budget(size, time, coding.restore)
        with plain_modes(settings.device.type):
            result = Search(data, len(split.train), valid, budget, settings).result()
        columns = tuple(
            replace(column, median=median) if column.categories is None else column
            for column, median in zip(columns, result.medians, strict=True)
        )
        self.model_ = Model(coding.restore(result.forest), replace(schema, columns=columns))
        _name_unpredicted(self.model_, data)
        if named:
            _name_ignored(columns, rows, result.offered)
        self.validation_score_, self.validation_ = result.score, split.phrase
        self.history_ = result.history
        self.feature_importances_ = importances(result.forest, data.blocks()[0][:4096].rows)
        self._names = [column.name for column in columns]
        self._remember(coding, y)
        return self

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

    def _table(self, X: Any) -> Any:
        """scikit-learn's checks take longer than a prediction, so plain input skips them."""
        if not self.__sklearn_is_fitted__():
            check_is_fitted(self)
        if self.model_.schema.named:
            plain = type(X) is pd.DataFrame and X.columns.tolist() == self._names
        else:
            plain = type(X) is np.ndarray and X.shape[1:] == (self.n_features_in_,)
            plain = plain and X.dtype.kind in "fiub"
        if plain and len(X):
            return X
        return self._checked_table(X, reset=False)

    def _checked_table(self, X: Any, reset: bool) -> Table:
        """scikit-learn keeps the columns' names and their number, and is shown only those."""
        if not has_columns(X):
            masked, mixed = np.ma.is_masked(X), isinstance(X, list | tuple)
            checked = check_array(as_array(X) if mixed else X, dtype=None, ensure_all_finite=False)
            validate_data(self, checked, reset=reset, skip_check_array=True)
            return as_table(X if masked else checked)
        table = as_table(X)
        if not (len(table) and table.columns):
            check_array(np.empty((len(table), len(table.columns))))
        if reset or not isinstance(X, list | tuple):  # the keys of records have no order
            keys = X.columns if isinstance(X, pd.DataFrame) else table.names
            outline = pd.DataFrame(np.zeros((1, len(table.columns))), columns=keys)
            validate_data(self, outline, reset=reset, skip_check_array=True)
        return table

    def _given(
        self, eval_set: Any, data: Dataset, schema: Schema, coding: targets.Targets
    ) -> Dataset:
        pair = eval_set[0] if isinstance(eval_set, list) and len(eval_set) == 1 else eval_set
        if not isinstance(pair, tuple | list) or len(pair) != 2 or isinstance(pair[1], tuple):
            raise ValueError("eval_set must be one pair (X, y)")
        try:
            rows, target = to_rows(pair[0], schema), coding.encode(targets.as_array(pair[1]))
            check_consistent_length(rows, target)
            if not len(rows) or (coding.task == Task.CLASSES and (target < 0).all()):
                raise ValueError("it has no row with a target like the training rows'")
        except ValueError as error:
            raise ValueError(f"eval_set: {error}") from None
        weight, indices = np.ones(len(rows), np.float32), np.arange(len(rows))
        return replace(data, all_rows=rows, all_targets=target, all_weights=weight, indices=indices)


class TreeAttentionClassifier(ClassifierMixin, _Estimator):
    __doc__ = f"""A small forest of hard trees for two classes, many, or a 0/1 column a label.
    {_Estimator.__doc__}"""

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def predict(self, X: Any) -> np.ndarray:
        table = self._table(X)
        if self.model_.task is Task.CLASSES:
            return self.classes_[self.model_.class_indices(table)]
        return self.model_.predict(table).astype(self._bit_dtype, copy=False)

    def predict_proba(self, X: Any) -> NDArray[np.float64]:
        table = self._table(X)
        return self.model_.predict_proba(table)

    def decision_function(self, X: Any) -> NDArray[np.float64]:
        """The logits: `[rows]` for two classes, or else `[rows, classes]`."""
        table = self._table(X)
        logits = self.model_.values(table)
        return logits[:, 0] if logits.shape[1] == 1 else logits

    def _coding(self, y: Any, weight: np.ndarray) -> targets.Targets:
        return targets.classes_or_bits(y)

    def _remember(self, coding: targets.Targets, y: Any) -> None:
        if isinstance(coding, targets.Classes):
            self.classes_ = coding.classes
        else:
            self.classes_, self._bit_dtype = np.arange(coding.outputs), np.asarray(y).dtype


class TreeAttentionRegressor(RegressorMixin, _Estimator):
    __doc__ = f"""A small forest of hard trees for one real target or several.
    {_Estimator.__doc__}"""

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def predict(self, X: Any) -> NDArray[np.float64]:
        table = self._table(X)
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
    bare, names = Model(model.forest), model.schema.labels or model.schema.outputs
    given, predicted = np.zeros((2, len(names)), bool)
    for block in data.blocks():
        for seen, labels in ((given, block.target), (predicted, bare.predict(block.rows))):
            seen[labels if data.task == Task.CLASSES else labels.any(0)] = True
    if missed := [names[at] for at in np.flatnonzero(given & ~predicted)]:
        warnings.warn(
            f"the model never predicts {listing(missed)} on the training rows; to predict a rare "
            "class at the cost of false alarms, give its rows more weight",
            stacklevel=3,
        )


def _name_ignored(columns: tuple[Column, ...], rows: np.ndarray, offered: set[int]) -> None:
    reasons: dict[str, list[str]] = {}
    for at in sorted(set(range(len(columns))) - offered):
        if len(np.unique(rows[:, at])) > 1:
            reason = "other columns say more about the target"
        elif columns[at].categories == ():
            reason = "empty, or identifiers; no value recurs enough"
        else:
            reason = "always the same"
        reasons.setdefault(reason, []).append(columns[at].name)
    for reason, names in reasons.items():
        warnings.warn(f"ignored {listing(names, 20)}: {reason}", stacklevel=3)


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


def _split(
    coding: targets.Targets,
    target: np.ndarray,
    weight: np.ndarray,
    eval_set: Any,
    groups: Any,
    seed: int,
) -> Holdout:
    random, indices = np.random.default_rng(seed), np.flatnonzero(weight)
    if eval_set is None:
        if groups is not None and (groups := np.asarray(groups)).size != len(weight):
            raise ValueError(f"groups must hold one label a row, but its shape is {groups.shape}")
        return hold_out(indices, target if coding.task == Task.CLASSES else None, groups, random)
    if groups is not None:
        raise ValueError("eval_set and groups both say what to validate on; give one of them")
    return Holdout(random.permutation(indices), indices[:0], "the validation table")


def _output_names(y: Any, coding: targets.Targets) -> tuple[str, ...]:
    names = list(y.columns) if isinstance(y, pd.DataFrame) else [getattr(y, "name", None)]
    if all(isinstance(name, str) for name in names):
        return tuple(map(str, names))
    return plain_outputs(coding.task, coding.outputs)
