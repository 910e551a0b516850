"""The scikit-learn estimators."""

from dataclasses import replace
from numbers import Integral, Real
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, _fit_context
from sklearn.utils import Tags, check_random_state
from sklearn.utils._param_validation import Interval, StrOptions
from sklearn.utils.validation import (
    _check_sample_weight,
    check_array,
    check_consistent_length,
    check_is_fitted,
    validate_data,
)

from treeattn import ops
from treeattn.data.columns import describe, training_rows
from treeattn.model import Model, Schema, Task, to_rows
from treeattn.tabular import targets
from treeattn.tabular.budget import Budget
from treeattn.tabular.dataset import Dataset
from treeattn.tabular.holdout import Holdout, hold_out
from treeattn.tabular.importance import importances
from treeattn.tabular.search import Search, Settings


class _Estimator(BaseEstimator):
    """
    Args:
        max_bytes: a ceiling on `model_.nbytes`. Without one, validation decides the size.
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

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        "max_bytes": [Interval(Integral, 0, None, closed="left"), None],
        "projections": [Interval(Integral, 0, 256, closed="both"), StrOptions({"auto"})],
        "effort": [Interval(Real, 0, 1000, closed="right")],
        "random_state": ["random_state"],
        "device": [str, torch.device],
        "verbose": ["verbose"],
    }

    def __init__(
        self,
        max_bytes: int | None = None,
        *,
        projections: int | str = "auto",
        effort: float = 1.0,
        random_state: Any = None,
        device: str | torch.device = "cpu",
        verbose: bool = False,
    ) -> None:
        self.max_bytes = max_bytes
        self.projections = projections
        self.effort = effort
        self.random_state = random_state
        self.device = device
        self.verbose = verbose

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    @_fit_context(prefer_skip_nested_validation=True)
    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, *, eval_set: Any = None, groups: Any = None
    ) -> Any:
        """Finds the best hard model that fits.

        Args:
            X: an array or a DataFrame. Strings and pandas categories are categories, and NaN or
                None is missing.
            sample_weight: only the ratios matter, and a row of weight 0 is left out.
            eval_set: `(X, y)` to validate on, which is never trained on. Without it, some rows are
                held out until the last steps of training.
            groups: a label for each row, such as its recording. Whole groups are held out.
        """
        settings = self._settings()
        if y is None:
            name = type(self).__name__
            raise ValueError(f"{name} requires y to be passed, but the target y is None")
        table = self._table(X, reset=True)
        y = y if isinstance(y, pd.Series | pd.DataFrame) else np.asarray(y)
        check_consistent_length(table, y, groups)
        weight = _weights(sample_weight, len(table))
        coding = self._coding(y, weight)
        target = coding.encode(y)
        split = _split(coding, target, weight, eval_set, groups, settings.seed)

        frame, named = pd.DataFrame(table, copy=False), hasattr(self, "feature_names_in_")
        columns = describe(frame, named, coding.signal(target), split.known)
        schema = Schema(columns, _output_names(y, coding), coding.labels, named)
        categorical = np.array([column.categories is not None for column in columns])
        rows, places = training_rows(table, frame, schema), np.append(split.known, split.held)
        data = Dataset(coding.task, coding.outputs, categorical, rows, target, weight, places)
        valid = data[len(split.known) :] if len(split.held) else data
        if eval_set is not None:
            valid = self._given(eval_set, data, schema, coding)

        budget = Budget(None if self.max_bytes is None else int(self.max_bytes), coding.restore)
        result = Search(data, len(split.known), valid, budget, settings).result()
        self.model_ = Model(coding.restore(result.forest), schema)
        self.validation_score_, self.validation_ = result.score, split.phrase
        self.history_ = result.history
        self.feature_importances_ = importances(result.forest, data.blocks()[0][:4096].rows)
        self._remember(coding, y)
        return self

    def _coding(self, y: Any, weight: np.ndarray) -> targets.Targets:
        raise NotImplementedError

    def _remember(self, coding: targets.Targets, y: Any) -> None:
        raise NotImplementedError

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def _settings(self) -> Settings:
        # None must leave NumPy's global state alone.
        source = np.random.RandomState() if self.random_state is None else self.random_state
        return Settings(
            projections=None if self.projections == "auto" else int(self.projections),
            effort=self.effort,
            seed=int(check_random_state(source).randint(2**31)),
            device=ops.require_device(self.device),
            verbose=bool(self.verbose),
        )

    def _table(self, X: Any, reset: bool = False) -> Any:
        if not reset:
            check_is_fitted(self)
            plain = type(X) is np.ndarray and X.dtype.kind == "f" and X.ndim == 2 and len(X)
            if plain and X.shape[1] == self.n_features_in_ and not self.model_.schema.named:
                return X  # scikit-learn's checks take longer than a prediction
        elif self.__sklearn_is_fitted__():
            del self.model_  # a fit that fails must not leave an old model with new names
        if hasattr(X, "columns") and not isinstance(X, pd.DataFrame):
            X = pd.DataFrame({name: np.asarray(X[name]) for name in X.columns})
        if not isinstance(X, pd.DataFrame) or 0 in X.shape:
            mixed = isinstance(X, list | tuple) and np.asarray(X).dtype.kind == "U"
            X = check_array(X, dtype=object if mixed else None, ensure_all_finite=False)
        return validate_data(self, X, reset=reset, skip_check_array=True)

    def _given(
        self, eval_set: Any, data: Dataset, schema: Schema, coding: targets.Targets
    ) -> Dataset:
        pair = eval_set[0] if isinstance(eval_set, list) and len(eval_set) == 1 else eval_set
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise ValueError("eval_set must be one pair (X, y)")
        try:
            check_consistent_length(*pair)
            rows, target = to_rows(pair[0], schema), coding.encode(pair[1])
            if not len(rows) or (coding.task == Task.CLASSES and (target < 0).all()):
                raise ValueError("it has no row with a target like the training rows'")
        except ValueError as error:
            raise ValueError(f"eval_set: {error}") from None
        weight, places = np.ones(len(rows), np.float32), np.arange(len(rows))
        return replace(data, all_rows=rows, all_targets=target, all_weights=weight, places=places)


class TreeAttentionClassifier(ClassifierMixin, _Estimator):
    """A small forest of hard trees for two classes, many, or a 0/1 column for each label."""

    __doc__ += _Estimator.__doc__ or ""

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def predict(self, X: Any) -> np.ndarray:
        table = self._table(X)
        return self.model_.predict(table).astype(self._label_dtype, copy=False)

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
            self.classes_, self._label_dtype = coding.classes, coding.classes.dtype
        else:
            self.classes_, self._label_dtype = np.arange(coding.outputs), np.asarray(y).dtype


class TreeAttentionRegressor(RegressorMixin, _Estimator):
    """A small forest of hard trees for one real target or several."""

    __doc__ += _Estimator.__doc__ or ""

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


def _weights(sample_weight: Any, rows: int) -> NDArray[np.float32]:
    like = np.empty((rows, 0))
    weight = _check_sample_weight(sample_weight, like, dtype=np.float64, ensure_non_negative=True)
    if not weight.any():
        raise ValueError("the sample weights are all zero")
    return (weight / weight[weight > 0].mean()).astype(np.float32)


def _split(
    coding: targets.Targets,
    target: np.ndarray,
    weight: np.ndarray,
    eval_set: Any,
    groups: Any,
    seed: int,
) -> Holdout:
    random, places = np.random.default_rng(seed), np.flatnonzero(weight)
    if eval_set is None:
        groups = None if groups is None else np.asarray(groups).reshape(len(weight))
        return hold_out(places, target if coding.task == Task.CLASSES else None, groups, random)
    if groups is not None:
        raise ValueError("eval_set and groups both say what to validate on; give one of them")
    return Holdout(random.permutation(places), places[:0], "the validation table")


def _output_names(y: Any, coding: targets.Targets) -> tuple[str, ...]:
    names = list(y.columns) if isinstance(y, pd.DataFrame) else [getattr(y, "name", None)]
    if all(isinstance(name, str) for name in names):
        return tuple(map(str, names))
    count = 1 if coding.task == Task.CLASSES else coding.outputs
    return ("y",) if count == 1 else tuple(f"y{at}" for at in range(count))
