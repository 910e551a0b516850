"""Layers that train apart on one plan, and whose hard trees are averaged into one forest.

On a noisy table one large layer learns more of the noise, whereas the errors of several cancel.
"""

import math
from dataclasses import replace
from functools import cache

import numpy as np
import torch
from tqdm.auto import tqdm

from treeattn.grid import MOST_SCALE
from treeattn.hard_trees import HardTrees
from treeattn.model import Forest, Projection, Task, project
from treeattn.tabular.budget import Budget
from treeattn.tabular.dataset import Dataset
from treeattn.tabular.plan import Plan
from treeattn.tabular.run import Encoded, Run
from treeattn.training.polish import Evidence, polish
from treeattn.training.seeds import derive


class Committee:
    def __init__(self, plan: Plan, data: Dataset, seed: int, device: torch.device) -> None:
        self.plan, self.data, self.rows = plan, data, Encoded(plan, data, device)
        self.runs = [Run(plan, self.rows, derive(seed, member)) for member in range(plan.members)]

    def train(self, rows: int, until: float, bar: tqdm | None = None) -> None:
        """Goes on to the progress `until`, on the first `rows` rows."""
        for run in self.runs:
            run.train(rows, until, bar)

    def losses(self) -> list[float]:
        return np.mean([run.history.loss for run in self.runs], 0).tolist()

    def forest(self, rows: int, sweeps: int, budget: Budget | None = None) -> Forest:
        """The hard trees, polished on the first `rows` rows, and pruned until they fit."""
        data = self.data[: min(rows, self.plan.polish_rows)]
        members = [replace(run.layer.hard_trees(), task=data.task) for run in self.runs]
        projections = [run.projector.harden() for run in self.runs if run.projector]
        for at, trees in enumerate(members if sweeps else []):
            evidence = self._evidence(self.plan, data, projections[at] if projections else None)
            for sweep in range(sweeps):
                polish(trees, evidence, seed=sweep)

        whole = replace(self.plan, projections=self.plan.projections * len(members))
        trees = _average(members, self.plan.projections * self.plan.cuts)
        projection = _stack(projections) if projections else None
        conditions, rent = whole.conditions(data.columns), 0.1 / len(members) ** 2
        whole_evidence = cache(lambda: self._evidence(whole, data, projection))
        while True:
            forest = _without_idle_trees(trees.forest(data.columns, conditions, projection))
            if not forest.trees:
                return self.data.constant_forest()
            if budget is None or (excess := budget.excess(forest)) <= 0:
                return forest
            rent *= 1.3 + min(20 * excess, 3)
            polish(trees, whole_evidence(), price=math.inf, rent=rent)

    def _evidence(self, plan: Plan, data: Dataset, projection: Projection | None) -> Evidence:
        codes = self.rows.codes[: len(data)].cpu().numpy()
        if projection is not None:
            features = np.concatenate([project(projection, block.rows) for block in data.blocks()])
            codes = np.hstack([features.clip(0, plan.cuts).astype(np.uint8), codes])
        return Evidence(codes, plan.ranges(), data.target, data.weight)


def _average(members: list[HardTrees], own: int) -> HardTrees:
    """Each member's first `own` inputs are its projections', and the others are shared."""
    first, count = members[0], len(members)
    inputs = [
        trees.inputs + np.where(trees.inputs < own, at, count - 1).astype(np.int32) * own
        for at, trees in enumerate(members)
    ]
    steps = np.concatenate([trees.leaves.steps[:, 0] for trees in members]) / count
    unit = steps.max() / MOST_SCALE
    leaves = replace(
        first.leaves,
        levels=np.concatenate([trees.leaves.levels for trees in members]),
        scales=(steps / unit).round().clip(min=1).astype(np.int32),
        unit=np.full_like(first.leaves.unit, unit),
        origin=np.mean([trees.leaves.origin for trees in members], 0),
    )
    negate = np.concatenate([trees.negate for trees in members])
    boundary = np.concatenate([trees.boundary for trees in members])
    return HardTrees(first.task, np.concatenate(inputs), negate, boundary, leaves)


def _stack(projections: list[Projection]) -> Projection:
    names = ("weights", "bias", "shift")
    parts = {name: np.concatenate([vars(each)[name] for each in projections]) for name in names}
    return replace(projections[0], **parts)


def _without_idle_trees(forest: Forest) -> Forest:
    """Complete trees that always end in their last leaf become part of the bias."""
    right_edge = 2 ** np.arange(1, len(forest.trees[0].children).bit_length() + 1) - 2
    pairs = [(tree, tree.boundary[right_edge].any()) for tree in forest.trees]
    bias = forest.bias + sum(tree.scale * tree.leaves[-1] for tree, used in pairs if not used)
    trees = tuple(tree for tree, used in pairs if used)
    if forest.task != Task.VALUES:
        return replace(forest, trees=trees, bias=bias)
    origin = forest.origin + forest.unit * bias
    return replace(forest, trees=trees, bias=np.zeros_like(bias), origin=origin)
