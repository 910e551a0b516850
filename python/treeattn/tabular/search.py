"""Short pilot runs choose what the slots read and how large the forest is; one long run follows."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from tqdm.auto import tqdm

from treeattn.model import Forest, Task
from treeattn.tabular.budget import Budget
from treeattn.tabular.dataset import Dataset, evaluate
from treeattn.tabular.encoder import BinMapper
from treeattn.tabular.ensemble import Ensemble
from treeattn.tabular.plan import TrainingPlan
from treeattn.tabular.planner import Planner
from treeattn.tabular.projector import projection_inputs
from treeattn.train.history import History
from treeattn.train.seeds import derive
from treeattn.train.trainer import progress_bar

_PILOT_NODES = 336
_SOLVED = 1e-3  # a share of the prior's error that leaves nothing to gain
_NOISES, _FEW_ROWS = (0, 0.08, 0.2), 8000
_CLEARLY = 1.1  # an error this many times another is clearly worse
_MIN_COPIES = 4  # a class is rare where a batch has less than one row of it
_MIN_GAP = 0.05  # as a share of the error; below it, nothing is memorised for noise to prevent
_GROWTH = ((0.15, math.inf), (0.04, 2), (-0.06, 1), (-math.inf, 1 / 3))  # by a pilot's gain
_CHECKS = (0.2, 0.4, 0.6, 0.8)  # the progress at which the history gets the hard model's score
JOIN_AT = 0.7  # the progress at which held-out rows join the training


@dataclass(frozen=True)
class Settings:
    projections: int | None  # None lets validation decide
    effort: float
    seed: int
    device: torch.device
    verbose: bool


@dataclass(frozen=True)
class Result:
    forest: Forest
    score: float
    history: History
    medians: list[float]  # what each column's missing values count as
    offered: set[int]  # the columns that the slots could read


@dataclass(frozen=True)
class _Trial:
    plan: TrainingPlan
    forest: Forest
    error: float
    gap: float  # by which the error is lower on the training rows
    node_bytes: float  # after pruning, for each node of the plan

    @property
    def outlook(self) -> float:
        """A longer run of a larger forest suffers more from what it memorises."""
        return self.error + self.gap / 2


class Search:
    """Trains on the first `n_train` rows of `data`, and judges on `valid`.

    The other rows of `data` are `valid`'s. They join the last run after its last validation.
    """

    def __init__(
        self, data: Dataset, n_train: int, valid: Dataset, budget: Budget, settings: Settings
    ) -> None:
        self.data, self.n_train, self.valid = data, n_train, valid
        self.budget, self.settings = budget, settings
        budget.check(smallest := data.constant_forest())
        self.solved = _SOLVED * max(evaluate(smallest, data).error, 1e-12)
        sample = data[:n_train][: max(2000, min(3_000_000 // data.columns, 60_000))]
        rows, target = sample.rows, sample.target
        if data.task != Task.CLASSES and data.outputs > 8:  # a few random mixes tell enough
            target = target @ np.random.default_rng(0).normal(size=(data.outputs, 8))
        bins = BinMapper(rows, data.categorical, target, sample.weight, 512)
        self.medians, self.varying = [c.stand_in for c in bins.columns], set(bins.ranking())
        numbers = [column for column in bins.ranking() if not data.categorical[column]]
        inputs = projection_inputs(rows, numbers if settings.projections != 0 else [])
        limits = (budget, settings.projections, settings.effort)
        self.planner = Planner(data, bins, inputs, *limits)

    def result(self) -> Result:
        if not np.ptp(self.data.target, 0).any():
            forest = self.data.constant_forest()
            score, history = evaluate(forest, self.valid).score, History(metric=self.data.metric)
            return Result(forest, score, history, self.medians, self.varying)
        plan, history = self._choose(), History(metric=self.data.metric)
        ensemble = Ensemble(plan, self.data, derive(self.settings.seed, 1), self.settings.device)
        end = JOIN_AT if self.n_train < len(self.data) else 1
        with self._bar(plan.members * plan.steps, "fitting") as bar:
            for progress in (p for p in _CHECKS if p < end):
                ensemble.train(self.n_train, progress, bar)
                score = evaluate(ensemble.forest(self.n_train, sweeps=0), self.valid).score
                history.validated(round(progress * plan.steps), score)
            ensemble.train(self.n_train, end, bar)
            forest = ensemble.forest(self.n_train, plan.sweeps, self.budget)
            history.validated(round(end * plan.steps), evaluate(forest, self.valid).score)
            if end < 1:
                ensemble.train(len(self.data), 1, bar)
                final = ensemble.forest(len(self.data), plan.sweeps, self.budget)
                forest = forest if self._clearly_worse(final, forest) else final
        history.loss = ensemble.losses()
        offered = {group.column for group in plan.encoder.groups} & self.varying
        offered |= set(plan.inputs.columns.tolist() if plan.projections else ())
        return Result(forest, history.valid_scores[-1], history, self.medians, offered)

    def _clearly_worse(self, final: Forest, validated: Forest) -> bool:
        """The final forest has trained on the validation rows too, so it should do better on them.

        A rare class counts for little among all rows, so its own are compared as well.
        """
        rare = self.data.copies() >= _MIN_COPIES
        for rows in (self.valid, *([self.data[rare]] if rare.any() else [])):
            if (
                evaluate(final, rows).error
                > _CLEARLY * evaluate(validated, rows).error + self.solved
            ):
                return True
        return False

    def _choose(self) -> TrainingPlan:
        planner = self.planner
        # Few rows are likely to want noise, so that is how their projections are judged.
        first = _NOISES[self.n_train < _FEW_ROWS]
        plans = (planner.pilot(projected, _PILOT_NODES, first) for projected in planner.choices())
        # Projections take conditions from the categories, which they cannot read in their place.
        handicap = 1 + 0.03 * self.data.categorical.mean()
        trials = map(self._pilot, plans)
        best = min(trials, key=lambda t: t.error * (handicap if t.plan.projections else 1))
        best = self._best_noise(self._best_sampling(best))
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

    def _best_sampling(self, first: _Trial) -> _Trial:
        """Oversampling learns a rare class that columns give away, but memorises a noisy one."""
        plan, rare = first.plan, self.valid.copies() >= _MIN_COPIES
        if first.error < self.solved or not rare.any():
            return first
        trial = self._pilot(
            self.planner.pilot(plan.projections > 0, _PILOT_NODES, plan.noise, True)
        )
        before, after = (evaluate(each.forest, self.valid[rare]).error for each in (first, trial))
        return trial if after < before / 2 and trial.error < _CLEARLY * first.error else first

    def _best_noise(self, first: _Trial) -> _Trial:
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

    def _pilot(self, plan: TrainingPlan) -> _Trial:
        data = self.data[: min(self.n_train, plan.steps * plan.batch)]
        ensemble = Ensemble(plan, data, derive(self.settings.seed, 0), self.settings.device)
        label = f"trying {plan.trees} trees, {plan.projections} projections, noise {plan.noise}"
        with self._bar(plan.steps, label) as bar:
            ensemble.train(len(data), 1, bar)
            forest = ensemble.forest(len(data), plan.sweeps, self.budget)
            evaluation = evaluate(forest, self.valid)
            bar.set_postfix_str(f"{data.metric} {evaluation.score:.4f}", refresh=False)
        gap = evaluation.error - evaluate(forest, data[:20_000]).error
        node_bytes = self.budget.size(forest) / plan.nodes
        return _Trial(plan, forest, max(evaluation.error, self.solved / 2), gap, node_bytes)

    def _bar(self, steps: int, label: str) -> tqdm:
        return progress_bar(steps, self.settings.verbose, label)
