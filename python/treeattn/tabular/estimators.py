"""The scikit-learn estimators for tables."""

import warnings
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils import Tags
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from treeattn.model import Column, Model, Schema, to_rows
from treeattn.model.rows import RowReader
from treeattn.table.frames import Table, as_array, as_table, has_columns
from treeattn.table.inference import infer_columns
from treeattn.tabular.base import Classifier, Estimator, Regressor
from treeattn.tabular.importance import importances
from treeattn.tabular.search import Search
from treeattn.tabular.trials import Bench
from treeattn.text import listing


class _TableEstimator(Estimator):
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
        design_: in words, the learners that validation chose.
        validation_score_: its accuracy or R2 on the rows that `validation_` names.
        history_: the last run's losses and validation scores.
        feature_importances_: each column's share of the variance of the trees' scores.
    """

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
        settings = self._begin(y)
        table = self._checked_table(X, reset=True)
        job = self._job(table, y, sample_weight, eval_set, groups, settings)
        columns = infer_columns(table, job.coding.signal(job.target), job.split.train)
        named = table.names is not None
        schema = Schema(columns, job.outputs, job.coding.labels, named, reading=table.reading)
        categorical = np.array([column.categories is not None for column in columns])
        whole = schema.plain and isinstance(X, np.ndarray) and X.dtype == np.float32  # not copied
        rows = to_rows(X, schema) if whole else RowReader(schema).read(table)
        data, valid = job.datasets(rows, categorical, partial(to_rows, schema=schema))
        with job.modes():
            at_random = groups is None and len(job.split.valid) > 0
            bench = Bench(data, len(job.split.train), valid, job.budget, settings, at_random)
            result = Search(bench).result()
        columns = tuple(
            replace(column, median=median) if column.categories is None else column
            for column, median in zip(columns, result.medians, strict=True)
        )
        model = Model(job.coding.restore(result.forest), replace(schema, columns=columns))
        self._end(job, model, data, result.score, result.history)
        self.design_ = result.design
        if len(job.split.valid):
            self.validation_ += ", which then joined the training"
        if named:
            _name_ignored(columns, rows, result.offered)
        self.feature_importances_ = importances(result.forest, data.blocks()[0][:4096].rows)
        self._names = [column.name for column in columns]
        return self

    def _input(self, X: Any) -> Any:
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


class TreeAttentionClassifier(Classifier, _TableEstimator):
    __doc__ = f"""A small forest of hard trees for two classes, many, or a 0/1 column a label.
    {_TableEstimator.__doc__}"""


class TreeAttentionRegressor(Regressor, _TableEstimator):
    __doc__ = f"""A small forest of hard trees for one real target or several.
    {_TableEstimator.__doc__}"""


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
