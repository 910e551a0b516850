"""What the learners of a search share: their rows, their limits, and how they try settings."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from treeattn.model import Forest, Linear, Task
from treeattn.model.evaluate import expectations
from treeattn.tabular.budget import Budget
from treeattn.tabular.dataset import Dataset, Indices
from treeattn.tabular.encoder import BinMapper
from treeattn.tabular.projector import projection_inputs
from treeattn.train.history import History

_SOLVED = 1e-3  # a share of the prior's error that leaves nothing to gain
_MAX_SCORES = 2**24  # rows times outputs that are held at once
_LONG_TAIL = 3  # a deviation of so many interquartile ranges; a normal's is 0.74
_TAIL = 0.1  # the power of the plain error, which one row can move a hundredfold
_CHANCE = 0.3  # over the root of the judged rows, the share of the error that a setting must gain
_ENOUGH_JUDGED, _MOST_FOLDS = 3000, 5


ALL_ROWS = -1  # in place of a fold

Bulk = tuple[np.ndarray, np.ndarray]  # where most values lie, and how far they spread


@dataclass(frozen=True)
class Settings:
    projections: int | None  # None lets validation decide
    effort: float
    seed: int
    device: torch.device
    verbose: bool


@dataclass(frozen=True)
class Trial:
    """A model of the training rows."""

    design: tuple[str, ...]  # the learners that made it
    forest: Forest
    values: NDArray[np.float32]  # on the judged rows
    error: float
    history: History
    refit: Callable[[int], Forest]  # the same, from `Bench.places(fold)`
    offered: frozenset[int]  # the columns that it could read


class Judge:
    """The mean squared error of values or probabilities, on some rows.

    A few rows of a long tail would decide it, so there the `bulk` counts for most.
    """

    def __init__(self, rows: Dataset, bulk: Bulk | None) -> None:
        self.rows, self.bulk, self.expected = rows, bulk, rows.expected()
        self.shares = rows.weight / rows.weight.sum(dtype=np.float64)
        self.task = Task.BITS if rows.task == Task.CLASSES and rows.outputs == 1 else rows.task

    def __call__(self, values: np.ndarray) -> float:
        error = self._mean_square(expectations(self.task, values) - self.expected)
        if self.bulk is None:
            return error
        middle, spread = self.bulk
        own, true = (np.arcsinh((v - middle) / spread) for v in (values, self.expected))
        return error**_TAIL * self._mean_square(own - true) ** (1 - _TAIL)

    def _mean_square(self, differences: np.ndarray) -> float:
        return float((self.shares @ np.square(differences, dtype=np.float64)).sum())


class Bench:
    """Learners train on the first `n_train` rows of `data`, and are judged on `valid`.

    The other rows of `data` are `valid`'s. That is fold 0; if those were drawn at random and are
    few, further folds hold out as many others each.
    """

    def __init__(
        self,
        data: Dataset,
        n_train: int,
        valid: Dataset,
        budget: Budget,
        settings: Settings,
        at_random: bool = False,
    ) -> None:
        self.data, self.train, self.valid = data, data[:n_train], valid
        self.budget, self.settings = budget, settings
        self.judged = _with_unseen_classes(valid, self.train)[: _MAX_SCORES // data.outputs]
        self.held = data[: _MAX_SCORES // data.outputs]  # the rows that the quick learners take
        folds = min(_ENOUGH_JUDGED // len(valid), _MOST_FOLDS, n_train // len(valid))
        self.folds = range(1, 1 + folds * (at_random and len(self.held) == len(data)))
        self.sample = self.train[: max(2000, min(3_000_000 // data.columns, 60_000))]
        target = self.sample.target
        if target.ndim == 2 and data.outputs > 8:  # a few random mixes tell enough
            target = target @ np.random.default_rng(0).normal(size=(data.outputs, 8))
        self.bins = BinMapper(self.sample.rows, data.categorical, target, self.sample.weight, 512)
        self.bulk = _bulk(self.sample) if data.task == Task.VALUES else None
        self.error = Judge(self.judged, self.bulk)
        self.prior_error = self.error(self.judged.values(data.constant_forest()))
        self.solved = _SOLVED * max(self.prior_error, 1e-12) * (1 if self.bulk is None else _SOLVED)

    @cached_property
    def inputs(self) -> Linear:
        """How projections read each column."""
        offered = self.bins.ranking() if self.settings.projections != 0 else []
        return projection_inputs(self.sample.rows, offered, self.budget.max_bytes)

    def places(self, fold: int) -> Indices:
        """Of the rows that a fold trains on, among the `held`."""
        every, size = np.arange(len(self.held)), len(self.valid)
        if fold <= 0:
            return every[: len(self.train) if fold == 0 else None]
        return np.delete(every, slice((fold - 1) * size, fold * size))

    def crossed(self, trial: Trial) -> float:
        """Its mean error over all folds."""
        size, errors = len(self.valid), [trial.error]
        for fold in self.folds:
            rows = self.data[(fold - 1) * size : fold * size]
            errors.append(Judge(rows, self.bulk)(rows.values(trial.refit(fold))))
        return max(float(np.mean(errors)), self.solved / 2)

    def trial(
        self,
        design: tuple[str, ...],
        forest: Forest,
        history: History,
        refit: Callable[[int], Forest],
        offered: frozenset[int] = frozenset(),
    ) -> Trial:
        values = self.judged.values(forest)
        error = max(self.error(values), self.solved / 2)
        if self.settings.verbose:
            size = self.budget.size(forest)
            print(
                f"tried {' and '.join(design)}: {size:,} bytes, error {error:.4g}", file=sys.stderr
            )
        return Trial(design, forest, values, error, history, cache(refit), offered)

    def climb(
        self, start: dict[str, Any], axes: Mapping[str, Sequence], run: Callable[..., Trial | None]
    ) -> tuple[Trial | None, dict[str, Any]]:
        """Moves each setting in turn along its values, for as long as that lowers the error."""
        best, chosen = run(**start), start
        better = 1 - max(_CHANCE / len(self.judged) ** 0.5, 0.004)
        for name, values in axes.items():
            first = values.index(chosen[name])
            for onward in (values[first + 1 :], values[:first][::-1]):
                for value in onward:
                    if best is not None and best.error < self.solved:
                        return best, chosen
                    trial = run(**chosen | {name: value})
                    if best is not None and (trial is None or trial.error > better * best.error):
                        break
                    if trial is not None:
                        best, chosen = trial, chosen | {name: value}
                if chosen[name] != values[first]:
                    break
        return best, chosen


def _bulk(sample: Dataset) -> Bulk | None:
    """If there is a long tail."""
    quartiles = [np.quantile(np.unique(column), [0.25, 0.5, 0.75]) for column in sample.target.T]
    low, middle, high = np.transpose(quartiles)
    spread = np.where(high > low, high - low, 1)
    return (middle, spread) if (sample.target.std(0) > _LONG_TAIL * spread).any() else None


def _with_unseen_classes(valid: Dataset, train: Dataset) -> Dataset:
    """A class that is too rare to be held out is judged on one of its training rows."""
    if valid.all_targets.ndim > 1 or valid.all_rows is not train.all_rows:
        return valid
    classes, firsts = np.unique(train.target, return_index=True)
    unseen = train.indices[firsts[~np.isin(classes, valid.target)]]
    return replace(valid, indices=np.concatenate([unseen, valid.indices]))
