"""Ceilings on a model's size, and the best draft under them."""

import math
from bisect import bisect_left
from dataclasses import dataclass

import numpy as np

from treeattn.boolean.draft import Draft
from treeattn.model import Forest, Model, nbytes
from treeattn.model.aiger import count_gates

_PRICE_STEP = 1.25


@dataclass(frozen=True)
class Budget:
    max_bytes: int | None = None
    max_gates: int | None = None

    def holds(self, forest: Forest) -> bool:
        if self.max_bytes is not None and nbytes(forest) > self.max_bytes:
            return False
        return self.max_gates is None or count_gates(Model(forest).forest) <= self.max_gates

    def shrink(self, draft: Draft, steps: float) -> Draft:
        """The draft if it fits, and otherwise the smaller one with the fewest wrong bits."""
        if self.holds(draft.forest):
            return draft
        over = self._barely_over(draft)
        options = [self._trim(over), self._trim(over.rebuild(steps))]
        options += [option.at(draft.price).polish() for option in options]
        options = [option for option in options if self.holds(option.forest)]
        options.append(Draft.constant(draft.function, draft.random))
        return max(options, key=lambda option: option.stage("budget").accuracy)

    def _barely_over(self, draft: Draft) -> Draft:
        """The draft pruned at the highest price that still leaves it too large."""
        count = math.log(draft.function.care.size / draft.price, _PRICE_STEP)
        prices = draft.price * _PRICE_STEP ** np.arange(max(count, 1))
        first = bisect_left(prices, True, key=lambda p: self.holds(draft.at(p).prune().forest))
        return draft.at(prices[first - 1]).prune() if first else draft

    def _trim(self, draft: Draft) -> Draft:
        shares = np.linspace(1, 0, draft.n_leaves + 1)
        first = bisect_left(shares, True, key=lambda share: self.holds(draft.trim(share).forest))
        return draft.trim(shares[min(first, len(shares) - 1)])
