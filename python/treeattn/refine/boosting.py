"""Gradient boosting whose trees serve all outputs at once, and whose leaves are rounded at once."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from treeattn.model import Task, Tree
from treeattn.refine.scored import Bins, Growth, ScoredRows, Split, grow_tree

_FIRST_SCALE = 96  # later trees take smaller steps, and now and then a larger one
_MAX_STEP = 8  # of a logit; a Newton step on a rare class would overshoot


@dataclass(frozen=True)
class Boosting:
    growth: Growth
    rate: float
    leaf_bits: int


class Booster:
    """Adds trees to `rows.scores`, in place."""

    def __init__(self, rows: ScoredRows, bins: Bins, boosting: Boosting) -> None:
        self.rows, self.bins, self.boosting = rows, bins, boosting
        self.firsts = np.cumsum([-1, *(bins.counts - 1)])  # the condition of each group's code 0
        self.trees: list[Tree] = []
        self.losses: list[float] = []
        self.unit = 0.0

    def grow(self, seed: int) -> bool:
        """Returns whether some split was worth its price."""
        rows, boosting, half = self.rows, self.boosting, 2 ** (self.boosting.leaf_bits - 1)
        growth = boosting.growth._replace(price=boosting.growth.price * self._variance())
        splits, steps, reached, loss = grow_tree(rows, self.bins, growth, seed)
        if rows.task == Task.CLASSES and steps.shape[1] > 1:  # as in Friedman's algorithm
            steps *= 1 - 1 / steps.shape[1]
        steps = boosting.rate * (
            steps if rows.task == Task.VALUES else steps.clip(-_MAX_STEP, _MAX_STEP)
        )
        if not splits or (size := max(steps.max() / (half - 1), -steps.min() / half)) < 1e-30:
            return False
        self.unit = self.unit or size / _FIRST_SCALE
        scale = min(max(round(size / self.unit), 1), 255)
        leaves = (steps / (scale * self.unit)).round().clip(-half, half - 1)
        if not leaves.any():
            return False
        rows.scores[:] += (leaves * (scale * self.unit)).astype(np.float32).take(reached, 0)
        self.trees.append(self._tree(splits, leaves.astype(np.int32), scale))
        self.losses.append(loss)
        return True

    def _variance(self) -> float:
        """Squared errors count as the log-likelihood of normal noise, like most of them now."""
        if self.rows.task != Task.VALUES:
            return 1
        squares = np.square(self.rows.scores[:1024] - self.rows.target[:1024]).mean(1)
        return float(min(squares.mean(), 2.2 * np.median(squares)))  # equal, if they are normal

    def _tree(self, splits: list[Split], leaves: NDArray[np.int32], scale: int) -> Tree:
        """A set is a chain of ORs."""
        columns, codes, *children = zip(*splits, strict=True)
        sizes = np.array([len(members) for members in codes])[:, None]
        places = np.arange(sizes.max())
        condition = np.full((len(splits), len(places)), -1, np.int32)
        members = np.frombuffer(b"".join(codes), np.uint8)
        condition[places < sizes] = self.firsts[np.repeat(columns, sizes[:, 0])] + members
        boundary = places == sizes - 1
        return Tree(
            np.array(children, np.int32).T,
            condition,
            np.zeros_like(boundary),
            boundary,
            leaves,
            scale,
        )
