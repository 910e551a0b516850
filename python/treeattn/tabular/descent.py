"""Short pilot runs choose what the slots read and how large the forest is; one long run follows."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from tqdm.auto import tqdm

from treeattn.model import Forest
from treeattn.tabular.blend import reading_only
from treeattn.tabular.dataset import evaluate
from treeattn.tabular.ensemble import Ensemble
from treeattn.tabular.plan import TrainingPlan
from treeattn.tabular.planner import Planner
from treeattn.tabular.trials import Bench, Trial
from treeattn.train.history import History
from treeattn.train.seeds import derive
from treeattn.train.trainer import progress_bar

NAME = "trees by descent"

_PILOT_NODES = 336
_NOISES, _FEW_ROWS = (0, 0.08, 0.2), 8000
_CLEARLY = 1.1  # an error this many times another is clearly worse
_MIN_GAP = 0.05  # as a share of the error; below it, nothing is memorised for noise to prevent
_GROWTH = ((0.15, math.inf), (0.04, 2), (-0.06, 1), (-math.inf, 1 / 3))  # by a pilot's gain
_CHECKS = (0.2, 0.4, 0.6, 0.8)  # the progress at which the history gets the hard model's score
JOIN_AT = 0.7  # the progress at which held-out rows join the training


@dataclass(frozen=True)
class _Pilot:
    plan: TrainingPlan
    forest: Forest
    error: float
    gap: float  # by which the error is lower on the training rows
    node_bytes: float  # after pruning, for each node of the plan

    @property
    def outlook(self) -> float:
        """A longer run of a larger forest suffers more from what it memorises."""
        return self.error + self.gap / 2


class DescentLearner:
    """Trees of several slots, trained by gradient descent."""

    def __init__(self, bench: Bench) -> None:
        self.bench, self.data, self.valid = bench, bench.data, bench.valid
        self.n_train, self.solved = len(bench.train), bench.solved
        self.budget, self.settings = bench.budget, bench.settings
        numbers = np.flatnonzero(~self.data.categorical[bench.inputs.columns])
        limits = (bench.budget, self.settings.projections, self.settings.effort)
        self.planner = Planner(self.data, bench.bins, reading_only(bench.inputs, numbers), *limits)

    @cached_property
    def first(self) -> _Pilot:
        """The better of a short run with projections and one without."""
        planner = self.planner
        # Few rows are likely to want noise, so that is how their projections are judged.
        noise = _NOISES[self.n_train < _FEW_ROWS]
        plans = (planner.pilot(projected, _PILOT_NODES, noise) for projected in planner.choices())
        # Projections take conditions from the categories, which they cannot read in their place.
        handicap = 1 + 0.03 * self.data.categorical.mean()
        pilots = map(self._pilot, plans)
        return min(pilots, key=lambda t: t.error * (handicap if t.plan.projections else 1))

    def best(self) -> Trial:
        """Its run pauses where the validation rows would join, and `refit` ends it on all rows."""
        plan, history = self._choose(), History(metric=self.data.metric)
        ensemble = Ensemble(plan, self.data, derive(self.settings.seed, 1), self.settings.device)
        end = JOIN_AT if self.n_train < len(self.data) else 1
        with self._bar(round(end * plan.steps) * plan.members, "fitting") as bar:
            for progress in (p for p in _CHECKS if p < end):
                ensemble.train(self.n_train, progress, bar)
                score = evaluate(ensemble.forest(self.n_train, sweeps=0), self.valid).score
                history.validated(round(progress * plan.steps), score)
            ensemble.train(self.n_train, end, bar)
        history.loss = ensemble.losses()

        def refit(_: int) -> Forest:
            with self._bar((plan.steps - len(history.loss)) * plan.members, "ending") as bar:
                ensemble.train(len(self.data), 1, bar)
            history.loss = ensemble.losses()
            return ensemble.forest(len(self.data), plan.sweeps, self.budget)

        offered = {group.column for group in plan.encoder.groups}
        offered |= set(plan.inputs.columns.tolist() if plan.projections else ())
        forest = ensemble.forest(self.n_train, plan.sweeps, self.budget)
        return self.bench.trial((NAME,), forest, history, refit, frozenset(offered))

    def _choose(self) -> TrainingPlan:
        planner, best = self.planner, self._best_noise(self._best_sampling(self.first))
        plan = best.plan
        if plan.nodes < _PILOT_NODES / 2:
            return planner.final(plan, 1, best.node_bytes, alone=best.error < self.solved)
        third = planner.pilot(plan.projections > 0, plan.nodes // 3, plan.noise, plan.oversample)
        small = self._pilot(third)
        if small.error < self.solved:
            return planner.final(small.plan, 1, small.node_bytes, alone=True)
        if best.error < self.solved:
            return planner.final(plan, 1, best.node_bytes, alone=True)
        # What a threefold size has gained tells what more will, less what may be chance.
        gain = 1 - best.error / small.error - len(self.valid) ** -0.5
        growth = next(growth for least, growth in _GROWTH if gain > least)
        return planner.final(plan, growth, best.node_bytes)

    def _best_sampling(self, first: _Pilot) -> _Pilot:
        """Oversampling learns a rare class that columns give away, but memorises a noisy one."""
        plan, rare = first.plan, self.valid.rare()
        if first.error < self.solved or not rare.any():
            return first
        trial = self._pilot(
            self.planner.pilot(plan.projections > 0, _PILOT_NODES, plan.noise, True)
        )
        before, after = (evaluate(each.forest, self.valid[rare]).error for each in (first, trial))
        return trial if after < before / 2 and trial.error < _CLEARLY * first.error else first

    def _best_noise(self, first: _Pilot) -> _Pilot:
        if first.error < self.solved or self.data.categorical.all():
            return first
        best, at = first, _NOISES.index(first.plan.noise)
        for noise in _NOISES[at + 1 :]:
            if best.gap < _MIN_GAP * best.error:
                break
            trial = self._pilot(replace(first.plan, noise=noise))
            if trial.outlook >= best.outlook:
                break
            best = trial
        if best is first and at > 0:
            # Noise slows learning, which costs a short run more than a long one.
            quiet = self._pilot(replace(first.plan, noise=0))
            return quiet if quiet.outlook < 0.85 * first.outlook else first
        return best

    def _pilot(self, plan: TrainingPlan) -> _Pilot:
        data = self.data[: min(self.n_train, plan.steps * plan.batch)]
        ensemble = Ensemble(plan, data, derive(self.settings.seed, 0), self.settings.device)
        label = f"trying {plan.trees} trees, {plan.projections} projections, noise {plan.noise}"
        with self._bar(plan.steps, label) as bar:
            ensemble.train(len(data), 1, bar)
            forest = ensemble.forest(len(data), plan.sweeps, self.budget)
            evaluation = evaluate(forest, self.valid)
            bar.set_postfix_str(f"{data.metric} {evaluation.score:.4f}", refresh=False)
        error = self.bench.error(self.bench.judged.values(forest))
        gap = error * (1 - evaluate(forest, data[:20_000]).error / max(evaluation.error, 1e-30))
        node_bytes = self.budget.size(forest) / plan.nodes
        return _Pilot(plan, forest, max(error, self.solved / 2), gap, node_bytes)

    def _bar(self, steps: int, label: str) -> tqdm:
        return progress_bar(steps, self.settings.verbose, label)
