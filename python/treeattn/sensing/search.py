"""Short pilot runs choose the design, the distortions and the size; one long run follows.

Nothing here reads a clock, so the same seed gives the same model on a slow machine and a fast one.
"""

import math
from bisect import bisect
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from treeattn.model import Forest, Linear, Network
from treeattn.sensing.designs import Design, Problem, designs_for
from treeattn.sensing.learner import BATCH, Learner, Plan
from treeattn.tabular.budget import Budget
from treeattn.tabular.dataset import Dataset, Evaluation, evaluate
from treeattn.tabular.holdout import Holdout
from treeattn.tabular.trials import Settings
from treeattn.train.history import History
from treeattn.train.seeds import derive, private_random_state
from treeattn.train.trainer import progress_bar

_PILOT_BYTES, _GROWTH = 4096, 4  # pilots are no larger, and a final run this many times that
_PACES, _ROOMY = (1, 2, 4), 6  # a faster pace is taken until this width fits
_MARGIN = 0.01  # of the budget, so that a long run seldom ends too large
_CLOSE = 1.1  # an error up to this many times the least may be chance
# A design's error counts times this power of its instructions, so ten times as many must cut it by
# a tenth. Designs fail on different subjects, so where few groups are held out it takes a third.
_THRIFT, _FEW_GROUPS = (1 / 24, 1 / 6), 10
# There, and on few rows, designs within a factor of the best are judged on further splits too.
_FEW_ROWS, _NEAR, _MORE_SPLITS = 300, 1.5, 2
_SOLVED = 2e-3  # a share of the prior's error, below which errors count as equal

# Work, in nanoseconds of one core with AVX2.
_PILOT_WORK, _FINAL_WORK = 6e9, 24e9
_LARGE_VALUES, _MAX_SCALING = 4e6, 6  # more data gets more, in proportion
_PILOT_PASSES, _FINAL_PASSES = 60, 240  # the most over the rows
_MIN_STEPS = 200


@dataclass(frozen=True)
class Result:
    network: Network
    score: float
    history: History
    design: str


@dataclass(frozen=True)
class _Trial:
    plan: Plan
    network: Network
    valid: Evaluation
    gap: float  # by which the error is lower on the training rows

    @property
    def outlook(self) -> float:
        """A longer run suffers more from what it memorises."""
        return self.valid.error + self.gap / 2


class Search:
    """Pilots train on `split.train`, the first rows of `data`, and the last run on all."""

    def __init__(
        self,
        problem: Problem,
        data: Dataset,
        split: Holdout,
        valid: Dataset,
        budget: Budget,
        settings: Settings,
    ) -> None:
        self.problem, self.data, self.valid = problem, data, valid
        self.train = data[: len(split.train)]
        few_groups = split.groups is not None and split.groups < _FEW_GROUPS
        self.thrift = _THRIFT[few_groups]
        self.again = split.again if few_groups or len(valid) < _FEW_ROWS else None
        self.budget, self.settings = budget, settings
        self.learner = Learner(problem, self.train, settings.device)
        self.largest = cache(self.learner.largest)
        self.scaling = float(np.clip(len(data) * data.columns / _LARGE_VALUES, 1, _MAX_SCALING))
        self.solved = _SOLVED * evaluate(data.constant_forest(), data).error

    def result(self) -> Result:
        with private_random_state(self.settings.device):
            best = self._best_distortions(self._best_design())
            plan = self._scheduled(self._best_size(best), _FINAL_WORK * self.scaling, _FINAL_PASSES)
            network, losses = self._trained(plan, self.data, "fitting")
        final, history = evaluate(network, self.valid), History(losses, metric=self.data.metric)
        # The long run has most often trained on the validation rows too, so it should do better.
        if final.error > _CLOSE * best.valid.error + self.solved:
            network, final = best.network, best.valid
        score = final.score if len(self.train) == len(self.data) else best.valid.score
        history.validated(len(losses), score)
        return Result(network, score, history, plan.design.name)

    def _best_design(self) -> _Trial:
        plans = [self._within(design, _PILOT_BYTES) for design in designs_for(self.problem)]
        if not any(plans):
            smallest = (Plan(d, d.widths[0], _PACES[-1]) for d in designs_for(self.problem))
            self.budget.check(
                min(map(self.largest, smallest), key=self.budget.excess), "these rows"
            )
        is_signal = len(self.problem.places) == 1
        trials = [
            self._pilot(replace(plan, jittered=is_signal, moved=plan.design.ordered))
            for plan in plans
            if plan
        ]
        prices = np.array([self.budget.instructions(t.network) ** self.thrift for t in trials])
        costs = np.array([t.valid.error + self.solved for t in trials]) * prices
        for _ in range(_MORE_SPLITS):
            near = np.flatnonzero(costs < _NEAR * costs.min())
            if self.again is None or len(near) < 2:
                break
            if not len((split := self.again()).valid):
                continue
            train, valid = (replace(self.data, indices=i) for i in (split.train, split.valid))
            trials, prices, costs = [trials[at] for at in near], prices[near], costs[near]
            errors = [self._pilot(t.plan, train, valid).valid.error for t in trials]
            costs += (np.array(errors) + self.solved) * prices
        return trials[costs.argmin()]

    def _best_distortions(self, best: _Trial) -> _Trial:
        """They slow learning, which costs a short run more than a long one."""
        for name in ("jittered", "moved"):
            if getattr(best.plan, name) and best.valid.error > self.solved:
                trial = self._pilot(replace(best.plan, **{name: False}))  # type: ignore[arg-type]
                best = trial if _CLOSE * trial.outlook < best.outlook else best
        return best

    def _best_size(self, best: _Trial) -> Plan:
        """What a threefold size has gained tells what more will."""
        plan, size = best.plan, self.budget.size(best.network)
        third = self._within(plan.design, size // 3, plan.pace)
        if third is None or size < _PILOT_BYTES / 3:
            return plan
        small = self._pilot(replace(plan, width=third.width))
        gain = (small.valid.error + self.solved) / (best.valid.error + self.solved)
        if gain > _CLOSE:
            most = max(self.budget.max_bytes or 0, _GROWTH * _PILOT_BYTES)
            return replace(plan, width=(self._within(plan.design, most, plan.pace) or plan).width)
        # Room that the user has given is used unless it clearly does harm.
        return small.plan if gain < (1 / _CLOSE if self.budget.max_bytes else 1) else plan

    def _within(self, design: Design, most_bytes: int, pace: int | None = None) -> Plan | None:
        """The widest plan that fits, if any."""
        budget = replace(
            self.budget, max_bytes=min(most_bytes, self.budget.max_bytes or most_bytes)
        )
        best = None
        for each in [pace] if pace else _PACES[: 1 if budget.max_instructions is None else None]:
            plans = [Plan(design, width, each) for width in design.widths]
            fitting = bisect(plans, -_MARGIN, key=lambda plan: budget.excess(self.largest(plan)))
            if fitting and (best is None or plans[fitting - 1].width > best.width):
                best = plans[fitting - 1]
            if best and best.width >= _ROOMY:
                break
        narrowest = Plan(design, design.widths[0], pace or _PACES[-1])
        if best is None and not pace and self.budget.excess(self.largest(narrowest)) <= 0:
            return narrowest
        return best

    def _scheduled(self, plan: Plan, work: float, passes: int) -> Plan:
        each = _step_work(self.largest(Plan(plan.design, plan.width, plan.pace)))
        steps = max(min(work / each, passes * len(self.data) / BATCH), _MIN_STEPS)
        return replace(plan, steps=math.ceil(steps * self.settings.effort))

    def _pilot(
        self, plan: Plan, train: Dataset | None = None, held: Dataset | None = None
    ) -> _Trial:
        train, held = train or self.train, held or self.valid
        work = _PILOT_WORK * self.scaling**0.5 / max(self.settings.effort, 1) ** 0.5
        plan = self._scheduled(plan, work, _PILOT_PASSES)
        network, _ = self._trained(plan, train, f"trying {plan.design.name}")
        valid = evaluate(network, held)
        gap = valid.error - evaluate(network, train[: len(held)]).error
        return _Trial(plan, network, valid, max(gap, 0))

    def _trained(self, plan: Plan, data: Dataset, label: str) -> tuple[Network, list[float]]:
        """In the rare case that training leaves it too large, a narrower one trains."""
        while True:
            with progress_bar(plan.steps, self.settings.verbose, label) as bar:
                network, losses = self.learner.train(plan, data, derive(self.settings.seed, 0), bar)
            if (excess := self.budget.excess(network)) <= 0:
                return network, losses
            if plan.width == plan.design.widths[0]:
                self.budget.check(network, "these rows")
            narrower = min(int(plan.width / (1 + excess)), plan.width - 1)
            plan = replace(plan, width=max(narrower, plan.design.widths[0]))


def _step_work(network: Network) -> float:
    row = 6.0 * network.shape.size
    for stage, _, shape in network.sources():
        operation, target, (down, across) = stage.operation, stage.target(shape), stage.axes(shape)
        each = 8.0 * target.channels
        if isinstance(operation, Linear):
            each += 0.1 * operation.weights.size
        elif isinstance(operation, Forest):
            slots = sum(tree.condition.size for tree in operation.trees)
            each += slots * (0.04 * operation.n_columns + 1.5)
            each += 5 * len(operation.trees) * target.channels
        else:
            each += 0.1 * target.channels * down.size * across.size
        row += each * target.height * target.width
    return 1.2e6 + BATCH * row
