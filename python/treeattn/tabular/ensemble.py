"""Layers that train apart on one plan, and whose hard trees are averaged into one forest.

On a noisy table one large layer learns more of the noise, whereas the errors of several cancel.
"""

import math
from dataclasses import replace
from functools import cache, partial

import numpy as np
import torch
from tqdm.auto import tqdm

from treeattn.hardening.trees import hard_forest, leaf_range
from treeattn.model import Forest, Linear, Task, project
from treeattn.model.forest import settled
from treeattn.nn.rounding import integer_scales
from treeattn.refine.polish import PolishRows, polish
from treeattn.tabular.blend import stacked
from treeattn.tabular.budget import Budget
from treeattn.tabular.dataset import Dataset
from treeattn.tabular.member import Encoded, Member
from treeattn.tabular.plan import TrainingPlan
from treeattn.train.seeds import derive

_FIRST_PENALTY = 0.1  # nats for each slot, which prunes next to nothing


class Ensemble:
    def __init__(self, plan: TrainingPlan, data: Dataset, seed: int, device: torch.device) -> None:
        self.plan, self.data, self.rows = plan, data, Encoded(plan, data, device)
        self.members = [Member(plan, self.rows, derive(seed, at)) for at in range(plan.members)]

    def train(self, rows: int, until: float, bar: tqdm | None = None) -> None:
        """Goes on to the progress `until`, on the first `rows` rows."""
        for member in self.members:
            member.train(rows, until, bar)

    def losses(self) -> list[float]:
        return np.mean([member.trainer.history.loss for member in self.members], 0).tolist()

    def forest(self, rows: int, sweeps: int, budget: Budget | None = None) -> Forest:
        """The hard trees, polished on the first `rows` rows, and pruned until they fit."""
        data, levels = (
            self.data[: min(rows, self.plan.polish_rows)],
            leaf_range(self.members[0].layer),
        )
        forests = []
        for member in self.members:
            projection = member.projector.harden() if member.projector else None
            conditions = self.plan.conditions(data.columns)
            forest = hard_forest(member.layer, data.columns, conditions, projection)
            forest = replace(forest, task=data.task)
            seen = cache(partial(self._polish_rows, self.plan, data, projection))
            for sweep in range(sweeps):
                forest = polish(forest, seen(), levels, seed=sweep)
            forests.append(forest)

        whole = replace(self.plan, projections=self.plan.projections * len(forests))
        forest = _average(forests, self.plan.projections * self.plan.cuts)
        forest = replace(forest, conditions=whole.conditions(data.columns))
        all_rows = cache(partial(self._polish_rows, whole, data, forest.projection))
        penalty = _FIRST_PENALTY / len(forests) ** 2
        while (result := _without_idle_trees(settled(forest))).trees:
            if budget is None or (excess := budget.excess(result)) <= 0:
                return result
            penalty *= 1.3 + min(20 * excess, 3)  # the further over, the faster it rises
            forest = polish(forest, all_rows(), levels, min_gain=math.inf, slot_penalty=penalty)
        return self.data.constant_forest()

    def _polish_rows(
        self, plan: TrainingPlan, data: Dataset, projection: Linear | None
    ) -> PolishRows:
        codes = self.rows.codes[: len(data)].cpu().numpy()
        if projection is not None:
            features = np.concatenate([project(projection, block.rows) for block in data.blocks()])
            codes = np.hstack([features.clip(0, plan.cuts).astype(np.uint8), codes])
        return PolishRows(codes, plan.ranges(), data.target, data.weight)


def _average(forests: list[Forest], own: int) -> Forest:
    """Each forest's first `own` conditions are its projections', and the others are shared."""
    first, count = forests[0], len(forests)
    steps = [(f.stacked("scale") * f.unit[0]).astype(np.float32) for f in forests]
    scales, unit = integer_scales(np.concatenate(steps) / count)
    trees = [
        replace(
            tree,
            condition=tree.condition
            + own * np.where(tree.condition < own, at, count - 1).astype(np.int32),
        )
        for at, forest in enumerate(forests)
        for tree in forest.trees
    ]
    projections = [forest.projection for forest in forests if forest.projection]
    return replace(
        first,
        trees=tuple(replace(t, scale=int(scale)) for t, scale in zip(trees, scales, strict=True)),
        unit=np.full_like(first.unit, unit),
        origin=np.mean([forest.origin for forest in forests], 0),
        projection=stacked(projections),
    )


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
