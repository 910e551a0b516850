"""Ceilings on a model's size, and the best trees under them."""

import math
from bisect import bisect_left
from dataclasses import dataclass

import numpy as np

from treeattn.boolean.bit_trees import BitTrees
from treeattn.model import Forest, Model, nbytes
from treeattn.model.export.aiger import count_gates

_PENALTY_STEP = 1.25


@dataclass(frozen=True)
class Budget:
    max_bytes: int | None = None
    max_gates: int | None = None

    def holds(self, forest: Forest) -> bool:
        if self.max_bytes is not None and nbytes(forest) > self.max_bytes:
            return False
        return self.max_gates is None or count_gates(Model(forest).forest) <= self.max_gates

    def shrink(self, trees: BitTrees, steps: float) -> BitTrees:
        """The trees if it fits, and otherwise the smaller one with the fewest wrong bits."""
        if self.holds(trees.forest):
            return trees
        over = self._barely_over(trees)
        options = [self._trim(over), self._trim(over.rebuild(steps))]
        options += [option.at(trees.slot_penalty).polish() for option in options]
        options = [option for option in options if self.holds(option.forest)]
        options.append(BitTrees.constant(trees.function, trees.random))
        return max(options, key=lambda option: option.stage("budget").accuracy)

    def _barely_over(self, trees: BitTrees) -> BitTrees:
        """The trees pruned at the highest slot_penalty that still leaves it too large."""
        count = math.log(trees.function.care.size / trees.slot_penalty, _PENALTY_STEP)
        penalties = trees.slot_penalty * _PENALTY_STEP ** np.arange(max(count, 1))
        first = bisect_left(penalties, True, key=lambda p: self.holds(trees.at(p).prune().forest))
        return trees.at(penalties[first - 1]).prune() if first else trees

    def _trim(self, trees: BitTrees) -> BitTrees:
        shares = np.linspace(1, 0, trees.n_leaves + 1)
        first = bisect_left(shares, True, key=lambda share: self.holds(trees.trim(share).forest))
        return trees.trim(shares[min(first, len(shares) - 1)])
