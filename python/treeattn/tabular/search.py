"""Three learners compete on the validation rows, alone and together. The winner learns all rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations

import numpy as np

from treeattn.model import Forest
from treeattn.tabular.blend import blend
from treeattn.tabular.dataset import evaluate
from treeattn.tabular.descent import NAME as DESCENT
from treeattn.tabular.descent import DescentLearner
from treeattn.tabular.greedy import GreedyLearner
from treeattn.tabular.importance import importances
from treeattn.tabular.ramps import RampLearner
from treeattn.tabular.trials import ALL_ROWS, Bench, Trial
from treeattn.train.history import History

_CLEARLY = 1.1  # an error this many times another is clearly worse
# Descent goes on if its pilot's error is within this factor of the best so far: under a budget, and
# without one, where it can join a blend. A large table's last run is far longer, which raises them.
_PROMISING = (1.1, 1.25)
_FINALISTS, _NEAR = 5, 1.15  # that are judged on further folds, and how far behind they may be
_THRIFT = 0.005  # an error counts times this power of the bytes: ten times as many must gain 1%
_ROOM = 0.25  # of the budget, which further trees need to be of use
_SHARES = (2 / 3, 1 / 3)  # of the budget, that ramps take in front of greedy trees
_MIXES = ((1, 1), (1, 2), (2, 1), (1, 1, 1), (2, 1, 1), (1, 2, 1), (1, 1, 2))


@dataclass(frozen=True)
class Result:
    forest: Forest
    design: str
    score: float
    history: History
    medians: list[float]  # what each column's missing values count as
    offered: set[int]  # the columns that the model could read


class Search:
    def __init__(self, bench: Bench) -> None:
        self.bench, constant = bench, bench.data.constant_forest()
        bench.budget.check(constant)
        history = History(metric=bench.data.metric)
        self.trials = [bench.trial(("a constant",), constant, history, lambda _: constant)]

    def result(self) -> Result:
        bench, offered = self.bench, set(self.bench.bins.ranking())
        if np.ptp(bench.data.target, 0).any():
            self._try_learners()
        if len(self.trials) > 1:
            offered &= set().union(*(trial.offered for trial in self.trials))
        best = self._winner([*self.trials, *self._blends()])
        forest, score = best.forest, evaluate(best.forest, bench.valid).score
        best.history.validated(len(best.history.loss), score)
        if len(bench.train) < len(bench.data):
            final = best.refit(ALL_ROWS)
            forest = forest if self._clearly_worse(final, forest) else final
        medians = [column.stand_in for column in bench.bins.columns]
        return Result(forest, " and ".join(best.design), score, best.history, medians, offered)

    def _try_learners(self) -> None:
        """The quick ones go first."""
        bench, add = self.bench, self._add
        greedy = GreedyLearner(bench)
        trees = add(greedy.best()) or self.trials[0]
        if len(bench.inputs.columns):
            ramps = RampLearner(bench, importances(trees.forest, bench.sample[:2048].rows))
            if (smooth := add(ramps.best())) and smooth.error > bench.solved:
                room = self._room(smooth)
                for base in (
                    [smooth] if room >= _ROOM else filter(None, map(ramps.smaller, _SHARES))
                ):
                    add(greedy.after(base))
                if _ROOM <= room < 1 - self._room(trees):  # to blend with
                    add(greedy.smaller(0.98 * room))
        descent, least = DescentLearner(bench), min(trial.error for trial in self.trials)
        promising = _PROMISING[bench.budget.is_open] * descent.planner.scaling
        if descent.first.error < promising * least + bench.solved:
            add(deep := descent.best())
            if deep.error > bench.solved and self._room(deep) >= _ROOM:
                add(greedy.after(deep))

    def _add(self, trial: Trial | None) -> Trial | None:
        self.trials += [trial] if trial else []
        return trial

    def _room(self, trial: Trial) -> float:
        """The share of the budget that it leaves."""
        return 1 if self.bench.budget.is_open else -self.bench.budget.excess(trial.forest)

    def _winner(self, trials: list[Trial]) -> Trial:
        """Descent is too slow for further folds, so those count for it as for the others."""
        bench = self.bench
        thrift = [bench.budget.size(trial.forest) ** _THRIFT for trial in trials]
        ranked = sorted(zip(trials, thrift, strict=True), key=lambda pair: pair[0].error * pair[1])
        near = [pair for pair in ranked[:_FINALISTS] if pair[0].error <= _NEAR * ranked[0][0].error]
        quick = [t for t, _ in near if DESCENT not in t.design and len(near) > 1]
        changes = {id(trial): bench.crossed(trial) / trial.error for trial in quick}
        usual = float(np.median([*changes.values()] or [1]))
        return min(
            near, key=lambda pair: pair[0].error * changes.get(id(pair[0]), usual) * pair[1]
        )[0]

    def _blends(self) -> Iterator[Trial]:
        """Means of different learners' scores, whose errors partly cancel."""
        bench, trials = self.bench, sorted(self.trials[1:], key=lambda t: not t.forest.ramps)
        least = min(trial.error for trial in self.trials)
        for members in (*combinations(trials, 2), *combinations(trials, 3)):
            if len({member.design[0] for member in members}) < len(members):
                continue
            values = [member.values for member in members]
            mixes = [np.array(parts) / sum(parts) for parts in _MIXES if len(parts) == len(members)]
            errors = [bench.error(np.tensordot(weights, values, 1)) for weights in mixes]
            weights = mixes[np.argmin(errors)]
            if least < bench.solved or min(errors) > (_NEAR if bench.folds else 1) * least:
                continue
            if self._fits(forest := blend([member.forest for member in members], weights)):
                design = tuple(dict.fromkeys(name for member in members for name in member.design))
                history = members[weights.argmax()].history
                yield bench.trial(design, forest, history, partial(_refitted, members, weights))

    def _fits(self, forest: Forest) -> bool:
        most, used = self.bench.settings.projections, forest.projection
        too_many = most is not None and used is not None and len(used.bias) > most
        return not too_many and forest.bound < 2**31 and self.bench.budget.excess(forest) <= 0

    def _clearly_worse(self, final: Forest, validated: Forest) -> bool:
        """The final forest has trained on the validation rows too, so it should do better on them.

        A rare class counts for little among all rows, so its own are compared as well.
        """
        bench = self.bench
        rare = bench.data.rare()
        return not self._fits(final) or any(
            evaluate(final, rows).error > _CLEARLY * evaluate(validated, rows).error + bench.solved
            for rows in (bench.valid, *([bench.data[rare]] if rare.any() else []))
        )


def _refitted(members: Sequence[Trial], weights: np.ndarray, fold: int) -> Forest:
    return blend([member.refit(fold) for member in members], weights)
