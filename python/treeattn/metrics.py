"""Accuracy and errors, summed over batches. Every reported score comes from here."""

import numpy as np
from numpy.typing import ArrayLike, NDArray


class Metrics:
    """Of classes, bits or values: `[rows]` or `[rows, outputs]`. A NaN target does not count."""

    def __init__(self) -> None:
        self.rows = self.rows_wrong = 0.0  # weighted
        self._batches: list[NDArray[np.float64]] = []

    def add(self, predicted: ArrayLike, target: ArrayLike, weight: ArrayLike = 1) -> "Metrics":
        target = np.asarray(target, np.float64)
        target = target.reshape(len(target), np.prod(target.shape[1:], dtype=int))
        weight, counted = (
            np.broadcast_to(np.asarray(weight, np.float64), len(target)),
            ~np.isnan(target),
        )
        errors = np.where(counted, np.reshape(predicted, target.shape) - target, 0)
        self.rows += weight.sum()
        self.rows_wrong += weight @ errors.any(1)
        count, target = weight @ counted, np.where(counted, target, 0)
        mean = weight @ target / count.clip(min=1e-300)
        terms = errors != 0, abs(errors), errors**2, counted * (target - mean) ** 2
        self._batches.append(np.stack([count, mean, *(weight @ term for term in terms)]))
        return self

    def __add__(self, other: "Metrics") -> "Metrics":
        both = Metrics()
        vars(both).update({name: own + vars(other)[name] for name, own in vars(self).items()})
        return both

    def _mean(self, term: int) -> float:
        return float(sum(batch[term].sum() for batch in self._batches) / (self.count or 1))

    @property
    def count(self) -> float:
        return float(sum(batch[0].sum() for batch in self._batches))

    @property
    def accuracy(self) -> float:
        """The share of the classes or bits that are right."""
        return 1 - self._mean(2)

    @property
    def subset_accuracy(self) -> float:
        """The share of the rows with nothing wrong."""
        return float(1 - self.rows_wrong / self.rows)

    @property
    def mean_absolute_error(self) -> float:
        return self._mean(3)

    @property
    def mean_squared_error(self) -> float:
        return self._mean(4)

    def r2(self, unit: ArrayLike = np.nan) -> float:
        """The mean over the outputs. For one that is constant, errors are measured in `unit`."""
        counts, means, _, _, errors, variations = np.stack(self._batches, 1)
        count = counts.sum(0)
        mean = (counts * means).sum(0) / count
        variation = (variations + counts * (means - mean) ** 2).sum(0)
        constant = variation <= count * (1e-14 * mean) ** 2
        return float(
            np.mean(
                1 - errors.sum(0) / np.where(constant, count * np.asarray(unit) ** 2, variation)
            )
        )
