"""Short pilot runs choose what the slots read and how large the forest is; one long run follows."""

from dataclasses import dataclass

import numpy as np
import torch
from tqdm.auto import tqdm

from treeattn.data.encoder import Survey
from treeattn.model import Forest, Task
from treeattn.tabular.budget import Budget
from treeattn.tabular.dataset import Dataset, Verdict, judge
from treeattn.tabular.plan import Front, Plan, Planner
from treeattn.tabular.projector import projection_inputs
from treeattn.tabular.run import Run
from treeattn.tabular.tidy import constant_forest
from treeattn.training.history import History
from treeattn.training.loop import progress_bar
from treeattn.training.seeds import derive

_PILOT_NODES, _GROWTH = 112, 4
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


class Search:
    """Trains on the first `known` rows of `data`, and judges on `valid`.

    The other rows of `data` are `valid`'s. They join the last run after its last validation.
    """

    def __init__(
        self, data: Dataset, known: int, valid: Dataset, budget: Budget, settings: Settings
    ) -> None:
        self.data, self.known, self.valid = data, known, valid
        self.budget, self.settings = budget, settings
        if budget.excess(smallest := constant_forest(data)) > 0:
            raise ValueError(
                f"max_bytes is {budget.max_bytes}, but the smallest model of this table takes "
                f"{budget.size(smallest)} bytes"
            )
        sample = data[:known][: max(2000, min(3_000_000 // data.columns, 60_000))]
        rows, target = sample.rows, sample.target
        if data.task != Task.CLASSES and data.outputs > 8:  # a few random mixes tell enough
            target = target @ np.random.default_rng(0).normal(size=(data.outputs, 8))
        survey = Survey(rows, data.categorical, target, sample.weight, 512)
        numbers = [column for column in survey.ranking() if not data.categorical[column]]
        inputs = projection_inputs(rows, numbers if settings.projections != 0 else [])
        wishes = (budget.max_bytes, settings.projections, settings.effort)
        self.planner = Planner(data, survey, inputs, *wishes)

    def result(self) -> Result:
        plan = self._choose()
        run = Run(plan, self.data, derive(self.settings.seed, 1), self.settings.device)
        end = JOIN_AT if self.known < len(self.data) else 1
        with self._bar(plan.steps, "fitting") as bar:
            for progress in (p for p in _CHECKS if p < end):
                run.train(self.known, progress, bar)
                self._validate(run, run.forest(self.known, sweeps=0))
            run.train(self.known, end, bar)
            forest = run.forest(self.known, plan.sweeps if end == 1 else 1, self.budget)
            score = self._validate(run, forest)
            if end < 1:
                run.train(len(self.data), 1, bar)
                forest = run.forest(len(self.data), plan.sweeps, self.budget)
        return Result(forest, score, run.history)

    def _choose(self) -> Plan:
        planner = self.planner
        largest = {front: planner.largest(front) for front in planner.fronts()}
        most = max(plan.nodes for plan in largest.values())
        # Where projections take bytes from the trees, their pilots have fewer trees too.
        share = min(_PILOT_NODES / most, 1)
        nodes = {front: max(round(share * plan.nodes), 1) for front, plan in largest.items()}
        if len(largest) == 1 and share > 1 / 2:
            return next(iter(largest.values()))
        verdicts = {front: self._pilot(front, nodes[front]) for front in largest}
        front = next(iter(verdicts))
        for other, verdict in verdicts.items():
            if verdict.beats(verdicts[front], margin=0.5):
                front = other
        if share > 1 / 2:
            return largest[front]
        more = min(_GROWTH * nodes[front], largest[front].nodes)
        larger = self._pilot(front, more)
        if larger.beats(verdicts[front], margin=0.5):
            return largest[front]
        worse = larger.error >= verdicts[front].error - 1e-4
        return planner.final(front, nodes[front] if worse else more)

    def _pilot(self, front: Front, nodes: int) -> Verdict:
        plan = self.planner.pilot(front, nodes)
        data = self.data[: min(self.known, plan.steps * plan.batch)]
        run = Run(plan, data, derive(self.settings.seed, 0), self.settings.device)
        with self._bar(plan.steps, f"trying {plan.trees} trees on {front.value}") as bar:
            run.train(len(data), 1, bar)
            verdict = judge(run.forest(len(data), plan.sweeps), self.valid)
            bar.set_postfix_str(f"{data.metric} {verdict.score:.4f}")
        return verdict

    def _validate(self, run: Run, forest: Forest) -> float:
        score = judge(forest, self.valid).score
        run.history.validated(len(run.history.loss), score)
        return score

    def _bar(self, steps: int, label: str) -> tqdm:
        return progress_bar(steps, self.settings.verbose, label)
