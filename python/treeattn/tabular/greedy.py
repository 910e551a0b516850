"""Greedy trees: boosted forests whose pace and size validation chooses."""

import math
from bisect import bisect
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from treeattn.model import Forest, Kind
from treeattn.model.forest import settled
from treeattn.refine.boosting import Booster, Boosting
from treeattn.refine.scored import Bins, Growth, ScoredRows
from treeattn.tabular.blend import blend
from treeattn.tabular.budget import Budget
from treeattn.tabular.dataset import Dataset
from treeattn.tabular.encoder import Encoder
from treeattn.tabular.trials import Bench, Trial
from treeattn.train.history import History
from treeattn.train.seeds import derive

_PRICE = 1.0  # in nats, of a slot
_MIN_ROWS = 5  # of a leaf
_CLEAN = 0.1  # a share of the prior's error, below which a far row is no noise
_MAX_COLUMNS = 1024
_HISTOGRAM = 2**13  # sums of one leaf, which limit the thresholds of a wide table
_WORK = 2e9  # of one run, in nanoseconds of a core with AVX2
_PATIENCE = 3  # trees without a gain, over the rate
_CLOSE = 1.002  # fewer trees are kept if their error is within this
_FEW_BYTES = 1024  # in which the thresholds themselves are worth saving on

# The rate, and the shares of the rows and of the columns that a tree sees. Small steps by
# different trees average the noise out, but take more bytes.
Pace = tuple[float, float, float]
_PACES = ((1.0, 1, 1), (0.5, 1, 1), (0.25, 0.7, 0.7), (0.1, 0.6, 0.5))
_LEAVES = (4, 8, 16, 32, 64, 128)
_CONDITIONS = (4, 8, 16, 32, 64, 128, None)  # None is all that a fine grid has


class GreedyLearner:
    def __init__(self, bench: Bench) -> None:
        self.bench, self.data, budget = bench, bench.held, bench.budget
        self.binned = cache(self._binned)
        splits = 8 * (budget.max_bytes or math.inf) / (11 + 4 * self.data.outputs)
        ranked = (budget.max_instructions or math.inf) / 80  # conditions, in a quarter of the time
        self.chosen: dict[str, Any] = {
            "conditions": next((n for n in _CONDITIONS if n and n > ranked), None),
            "pace": _PACES[1 + (splits > 1500) + (splits > len(self.data))],
            "leaves": int(np.clip(2 ** np.round(np.log2(splits + 1) / 2), 4, 32)),
            "rows": min(_MIN_ROWS, len(self.data) // 10 + 1),
        }
        if bench.bulk is not None:  # a tree that lacks a column spreads the tail over the bulk
            self.chosen["pace"] = _PACES[1]

    def best(self) -> Trial | None:
        axes: dict[str, Any] = {"pace": _PACES, "leaves": _LEAVES}
        budget = self.bench.budget
        if budget.max_instructions is not None or (budget.max_bytes or math.inf) < _FEW_BYTES:
            axes = {"conditions": _CONDITIONS} | axes
        bench, run = self.bench, partial(self._run, None, 1)
        trial, self.chosen = bench.climb(self.chosen, axes, run)
        if trial and bench.bulk is not None and trial.error < _CLEAN * bench.prior_error:
            # What is left of one far row steers all later trees, unless it can have its own leaf.
            trial, self.chosen = bench.climb(self.chosen, {"rows": (self.chosen["rows"], 1)}, run)
        return trial

    def smaller(self, share: float) -> Trial | None:
        """With the best settings, in a share of the budget."""
        return self._run(None, share, **self.chosen)

    def after(self, base: Trial) -> Trial | None:
        """Trees that mend another model, in what it leaves of the budget."""
        return self._run(base, 1, **self.chosen)

    def _binned(self, conditions: int | None) -> tuple[Encoder, Bins]:
        """The codes of all rows, and then of the judged ones."""
        data, bins = self.data, self.bench.bins
        cuts = int(np.clip(_HISTOGRAM / data.outputs / min(data.columns, _MAX_COLUMNS), 15, 255))
        encoder = bins.fine(cuts, _MAX_COLUMNS) if conditions is None else bins.encoder(conditions)
        blocks = (*data.blocks(), *self.bench.judged.blocks())
        counts = np.array([len(group.values) + 1 for group in encoder.groups], np.int32)
        kinds = np.array([group.kind == Kind.EQUALS for group in encoder.groups])
        return encoder, Bins(np.concatenate([encoder.codes(b.rows) for b in blocks]), counts, kinds)

    def _boosting(self, pace: Pace, leaves: int, rows: int) -> Boosting:
        bench, bits = self.bench, 4 if self.bench.budget.max_bytes else 5
        if bench.bulk is not None:  # the bulk needs as many levels as it would alone
            reach = (np.ptp(self.data.target, 0) / bench.bulk[1]).max()
            bits += min(math.ceil(math.log2(reach)), 12)
        return Boosting(Growth(leaves, rows, 1, _PRICE, *pace[1:]), pace[0], bits)

    def _run(
        self,
        base: Trial | None,
        share: float,
        conditions: int | None,
        pace: Pace,
        leaves: int,
        rows: int,
    ) -> Trial | None:
        bench, data, budget = self.bench, self.data, self.bench.budget.scaled(share)
        (encoder, bins), boosting = self.binned(conditions), self._boosting(pace, leaves, rows)
        start, train = base.forest if base else None, data[: len(bench.train)]
        codes = np.concatenate([bins.codes[: len(train)], bins.codes[len(data) :]])
        booster = Booster(_beside(train, bench.judged, base), replace(bins, codes=codes), boosting)
        whole = partial(_forest, train, encoder, start, booster)
        if not (trees := self._best_count(booster, budget, whole)):
            return None

        def refit(fold: int) -> Forest:
            first, places = base.refit(fold) if base else None, bench.places(fold)
            own = data[places]
            again = Booster(own.scored(first), replace(bins, codes=bins.codes[places]), boosting)
            for tried in range(math.ceil(trees * len(own) / len(train))):
                again.grow(derive(bench.settings.seed, tried))
            final = partial(_forest, own, encoder, first, again)
            return final(_fitting(budget, final, len(again.trees)))

        history = base.history if base else History(booster.losses[:trees], metric=data.metric)
        design = (*(base.design if base else ()), "greedy trees")
        offered = frozenset(group.column for group in encoder.groups)
        return bench.trial(design, whole(trees), history, refit, offered)

    def _best_count(self, booster: Booster, budget: Budget, forest: Callable[[int], Forest]) -> int:
        """Grows trees until the work or the budget is spent, or validation has long stalled."""
        bench, checked, best_at = self.bench, 2, 0
        judged = booster.rows.scores[-len(bench.judged) :]
        errors = [least := bench.error(judged)]
        for tried in range(max(int(bench.settings.effort * _WORK / _tree_work(booster)), 8)):
            patience = _PATIENCE / booster.boosting.rate + tried / 4 + 5
            if least < bench.solved / 2 or tried - best_at > patience:
                break
            if booster.grow(derive(bench.settings.seed, tried)):
                errors.append(bench.error(judged))
            if errors[-1] < least:
                least, best_at = errors[-1], tried
            if len(booster.trees) >= checked and not budget.is_open:
                if budget.excess(forest(checked)) > 0:
                    break
                checked += 1 + checked // 2
        fitting = np.array(errors[: _fitting(budget, forest, len(booster.trees)) + 1])
        return int(np.argmax(fitting <= _CLOSE * fitting.min()))


def _tree_work(booster: Booster) -> float:
    (rows, outputs), growth = booster.rows.scores.shape, booster.boosting.growth
    counts, depth = booster.bins.counts, math.log2(growth.leaves)
    sums = growth.row_share * growth.column_share * depth / 2 * len(counts) * (1 + outputs / 4)
    scans = growth.leaves * growth.column_share * counts.sum() * (8 + 2 * outputs)
    return rows * (sums + 20 + 6 * depth + 6 * outputs) + scans + 3e5


def _beside(train: Dataset, judged: Dataset, base: Trial | None) -> ScoredRows:
    """The judged rows follow with no weight, so that they get each tree's scores."""
    rows = train.scored(base.forest if base else None)
    scores = base.values if base else np.broadcast_to(train.prior(), (len(judged), train.outputs))
    pairs = ((rows.target, 0 * scores), (rows.weight, 0 * judged.weight), (rows.scores, scores))
    return ScoredRows(
        rows.task, *(np.ascontiguousarray(np.concatenate(pair), np.float32) for pair in pairs)
    )


def _forest(
    data: Dataset, encoder: Encoder, base: Forest | None, booster: Booster, trees: int
) -> Forest:
    empty = data.constant_forest()
    if not trees:
        return base or empty
    own = replace(
        empty,
        conditions=encoder.conditions,
        trees=tuple(booster.trees[:trees]),
        bias=0 * empty.bias,
        unit=np.full_like(empty.unit, booster.unit),
        origin=data.prior() * (base is None),
    )
    return settled(own) if base is None else blend([base, own], [1, 1])


def _fitting(budget: Budget, forest: Callable[[int], Forest], trees: int) -> int:
    """How many of the first trees keep to the budget."""
    if budget.excess(forest(trees)) <= 0:
        return trees
    return bisect(range(1, trees), 0.0, key=lambda count: budget.excess(forest(count)))
