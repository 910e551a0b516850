"""The scikit-learn estimators for signals and images."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from treeattn.model import Model, Schema
from treeattn.model.rows import sensed_rows
from treeattn.model.schema import Sensor, plain_columns
from treeattn.sensing import arrays
from treeattn.sensing.designs import Problem
from treeattn.sensing.overlap import hold_out_stretches
from treeattn.sensing.search import Search
from treeattn.tabular.base import Classifier, Estimator, Regressor
from treeattn.tabular.holdout import Holdout

_SETTINGS = """
    Args:
        max_bytes, max_instructions, effort, random_state, device, verbose: as for
            `TreeAttentionClassifier`.
        projections: how many learned filters the first layer has. With "auto", validation chooses
            between those and trees on fixed filters; 0 keeps to the trees.

    Attributes:
        model_: the hardened `treeattn.Model`, which takes X in the same shape.
        design_: in words, the kind of model that validation chose.
        validation_score_: its accuracy or R2 on the rows that `validation_` names.
        history_: the last run's losses.
"""


class _SensorEstimator(Estimator):
    _is_image = False

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array, tags.input_tags.two_d_array = True, not self._is_image
        return tags

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        eval_set: Any = None,
        groups: Any = None,
        channel_names: Sequence[str] | None = None,
    ) -> Any:
        """Finds the best hard model that fits.

        Args:
            X: an array of numbers without gaps, with its channels last.
            sample_weight, eval_set, groups: as for `TreeAttentionClassifier`. Without `eval_set`
                or `groups`, signals are validated on long stretches that overlap no other window.
            channel_names: for the rules, the plots and the exported C.
        """
        settings = self._begin(y)
        X = (arrays.images if self._is_image else arrays.signals)(X, channel_names is not None)
        names = arrays.channel_names(channel_names, X.shape[-1])
        job = self._job(X, y, sample_weight, eval_set, groups, settings)
        sensor, rows = Sensor(names, self._is_image, arrays.c_type(X)), X.reshape(len(X), -1)
        schema = Schema(
            plain_columns(rows.shape[1]),
            job.outputs,
            job.coding.labels,
            shape=X.shape[1:],
            sensor=sensor,
        )
        data, valid = job.datasets(
            rows, np.zeros(rows.shape[1], bool), lambda X: sensed_rows(X, schema)
        )
        problem = Problem(X.shape[1:-1], X.shape[-1], data.outputs, settings.projections)
        budget = replace(job.budget, schema=schema)
        with job.modes():
            result = Search(problem, data, job.split, valid, budget, settings).result()
        self.design_, self.n_features_in_ = result.design, X.shape[1]
        model = Model(job.coding.restore(result.network), schema)
        self._end(job, model, data, result.score, result.history)
        if len(job.split.valid):
            self.validation_ += ", in a pilot run; the last run trained on them too"
        return self

    def _input(self, X: Any) -> Any:
        check_is_fitted(self)
        return X

    def _hold_out(self, X: Any, *others: Any) -> Holdout:
        return super()._hold_out(X, *others) if self._is_image else hold_out_stretches(X, *others)


class SignalClassifier(Classifier, _SensorEstimator):
    __doc__ = f"""Classifies windows of a signal, `[rows, time, channels]` or `[rows, time]`.
    {_SETTINGS}"""


class SignalRegressor(Regressor, _SensorEstimator):
    __doc__ = f"""Real targets for windows of a signal, `[rows, time, channels]` or `[rows, time]`.
    {_SETTINGS}"""


class ImageClassifier(Classifier, _SensorEstimator):
    __doc__ = f"""Classifies `[rows, height, width]` or `[rows, height, width, channels]`.
    {_SETTINGS}"""
    _is_image = True
