"""Ramps: a network of one hidden layer, whose weights are trained rounded."""

import math
from bisect import bisect
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treeattn.hardening.linear import with_weights
from treeattn.model import Forest, Linear, Ramps, Task
from treeattn.model.evaluate import levels
from treeattn.model.forest import RAMP_TOP, settled
from treeattn.refine.scored import Descent, train_ramps
from treeattn.tabular.blend import reading_only
from treeattn.tabular.budget import Budget
from treeattn.tabular.dataset import Dataset, evaluate
from treeattn.tabular.importance import importances
from treeattn.tabular.trials import ALL_ROWS, Bench, Trial
from treeattn.train.history import History
from treeattn.train.seeds import derive

_MOST, _ROWS_PER_RAMP, _FEWEST_CUT = 256, 40, 16  # ramps
_STEPS_PER_ROOT = 64  # of the rows
_WORK = 1.5e9  # of one run, in nanoseconds of a core with AVX2
_RATE, _NARROW = 0.015, 32  # the rate falls with the root of more inputs than this
_ATTEMPTS = 6  # at the last fit of a few ramps, which may settle badly but cannot memorise
_SAMPLE_ROWS = 10_000
_CLAMPED = 1e-4  # the share of all heights that may pass the top

# The weight decay and the noise on the inputs, from the weakest.
_RESTRAINTS = ((0.02, 0), (0.04, 0.1), (0.15, 0.15), (0.4, 0.25))
_AXES = {
    "restraint": _RESTRAINTS,
    "haste": (1, 2, 4),  # times the rate; a clean target takes more than a noisy one
    "reads": (1, 1 / 2, 1 / 4, 1 / 8, 1 / 16, 1 / 32),  # a share of the columns
    "bits": (3, 4, 5, 6, 7),
    "length": (1, 4),
}


class RampLearner:
    def __init__(self, bench: Bench, importance: NDArray[np.float64]) -> None:
        """`importance` ranks the columns, until the first ramps have their own say."""
        self.bench, self.inputs, self.ranked = bench, bench.inputs, False
        self.importance = importance.copy()
        self.data = bench.held
        blocks = self.data.blocks()
        self.levels = np.concatenate([levels(self.inputs, block.rows) for block in blocks])
        self.chosen: dict[str, Any] = {
            "restraint": _RESTRAINTS[0],
            "haste": 2,
            "reads": 1,
            "bits": 5,
            "length": 1,
        }

    def best(self) -> Trial | None:
        """Weights get all the bits that cost no ramp. Where ramps are scarce, each must count."""
        count = partial(self._count, self.bench.budget, self.inputs)
        free = [bits for bits in (5, 6, 7) if count(bits) == self._most()]
        self.chosen |= {"bits": free[-1]} if free else {"bits": 4, "length": 4}
        axes = _AXES | ({"bits": free[-1:]} if 7 in free else {} if free else {"length": (4,)})
        trial, self.chosen = self.bench.climb(self.chosen, axes, partial(self._run, 1))
        return trial

    def smaller(self, share: float) -> Trial | None:
        """With the best settings, in a share of the budget."""
        return self._run(share, **self.chosen)

    def _most(self) -> int:
        enough = int(np.clip(len(self.data) // _ROWS_PER_RAMP, _FEWEST_CUT, _MOST))
        return self.bench.settings.projections or enough

    def _count(self, budget: Budget, inputs: Linear, bits: int) -> int:
        def excess(count: int) -> float:
            return budget.excess(_random_ramps(self.data, inputs, count, bits))

        most = self._most()
        return most if excess(most) <= 0 else bisect(range(1, most), 0.0, key=excess)

    def _run(
        self,
        share: float,
        restraint: tuple[float, float],
        haste: int,
        reads: float,
        bits: int,
        length: int,
    ) -> Trial | None:
        bench, data, width = self.bench, self.data, len(self.inputs.columns)
        order = np.argsort(-self.importance[self.inputs.columns], kind="stable")
        kept, budget = np.sort(order[: round(reads * width)]), bench.budget.scaled(share)
        inputs = reading_only(self.inputs, kept)
        if not len(kept) or not (count := self._count(budget, inputs, bits)):
            return None
        steps = length * min(
            _STEPS_PER_ROOT * len(data) ** 0.5, _WORK / _step_work(len(kept), count, data.outputs)
        )
        descent = Descent(
            steps=math.ceil(max(steps * bench.settings.effort, 10)),
            rate=haste * _RATE * min(_NARROW / len(kept), 1) ** 0.5,
            decay=restraint[0],
            second_rate=min(2 / count**0.5, 1) if data.task == Task.VALUES else 1,
            noise=restraint[1],
            bits=bits,
        )

        def fit(fold: int, attempt: int = 0) -> tuple[Forest, list[float]]:
            places, seed = bench.places(fold), derive(bench.settings.seed, 2 + attempt)
            x, tried = self.levels[np.ix_(places, kept)], count
            while True:  # trained weights may take a few bytes more than random ones
                forest, losses = _trained(data[places], x, inputs, tried, descent, seed)
                if (excess := budget.excess(forest)) <= 0 or not tried:
                    return forest, losses
                tried = min(int(tried / (1 + excess)), tried - 1)

        def refit(fold: int) -> Forest:
            attempts = _ATTEMPTS if fold == ALL_ROWS and count < self._most() / 2 else 1
            forests = [fit(fold, attempt)[0] for attempt in range(attempts)]
            return min(forests, key=lambda f: attempts == 1 or evaluate(f, data[:50_000]).error)

        forest, losses = fit(0)
        if not self.ranked:
            self.importance += importances(forest, data.blocks()[0][:2048].rows)
            self.ranked = True
        history, offered = History(losses, metric=data.metric), self.inputs.columns.tolist()
        return bench.trial(("ramps",), forest, history, refit, frozenset(offered))


def _step_work(inputs: int, ramps: int, outputs: int) -> float:
    return 3000 + 128 * (inputs + 4 * outputs) + 5 * (ramps + 8) * (2 * inputs + 3 * outputs)


def _trained(
    data: Dataset, x: NDArray[np.int8], inputs: Linear, count: int, descent: Descent, seed: int
) -> tuple[Forest, list[float]]:
    empty = data.constant_forest()
    if not count:
        return empty, []
    found, losses = train_ramps(data.scored(None), x, count, descent, seed)
    first = found.first.T.astype(np.float64) / found.first_step
    second = (found.second.T / found.second_step).round()
    sums = x[:_SAMPLE_ROWS] @ first[:, :-1].T + first[:, -1]
    if not (used := second.any(1) & (sums > 0).any(0)).any():
        return empty, losses
    shift = math.ceil(math.log2(max(np.quantile(sums[:, used], 1 - _CLAMPED) / RAMP_TOP, 1)))
    forest = replace(
        empty,
        bias=0 * empty.bias,
        unit=np.full_like(empty.unit, found.first_step * found.second_step * 2**shift),
        origin=found.bias + data.prior(),
        projection=with_weights(inputs, first[used, :-1], first[used, -1] + 2**shift // 2, shift),
        ramps=Ramps(second[used].astype(np.int8)),
    )
    return settled(forest), losses


def _random_ramps(data: Dataset, inputs: Linear, count: int, bits: int) -> Forest:
    """About as costly as trained ones."""
    normal, half = np.random.default_rng(0).normal, 2 ** (bits - 1)

    def weights(*shape: int) -> np.ndarray:
        return normal(0, half / 3, shape).round().clip(-half, half - 1)

    projection = with_weights(
        inputs, weights(count, len(inputs.columns)), normal(0, 30 * half, count), 4
    )
    bias = normal(0, 300, data.outputs).astype(np.int32) * (data.task != Task.VALUES)
    ramps = Ramps(weights(count, data.outputs).astype(np.int8))
    return replace(data.constant_forest(), bias=bias, projection=projection, ramps=ramps)
