"""One plan, from random parameters to a polished forest within the budget."""

import math

import numpy as np
import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from treeattn.codes import Codes
from treeattn.layer import TreeAttention
from treeattn.model import Forest, Task, project
from treeattn.model.rows import levels
from treeattn.tabular.budget import Budget
from treeattn.tabular.dataset import Dataset
from treeattn.tabular.plan import Plan
from treeattn.tabular.projector import Projector
from treeattn.tabular.tidy import constant_forest, without_idle_trees
from treeattn.training.history import History
from treeattn.training.loop import shuffled, train
from treeattn.training.polish import Evidence, polish
from treeattn.training.recipe import Recipe


class Run:
    """A layer in training on `data`, with the projector in front of it if the plan has one."""

    def __init__(self, plan: Plan, data: Dataset, seed: int, device: torch.device) -> None:
        self.plan, self.data, self.device = plan, data, device
        encoder, inputs, self.ranges = plan.encoder, plan.inputs, plan.ranges()
        self.history, self.generator = History(metric=data.metric), torch.Generator()
        self.generator.manual_seed(seed)
        self.noise = torch.Generator(device).manual_seed(seed + 1)
        self.codes = np.concatenate([encoder.codes(block.rows) for block in data.blocks()])
        self.layer, self.projector = self._layer().to(device), None
        if plan.projections:
            sizes = (plan.projections, plan.cuts, plan.weight_bits)
            sample = data.blocks()[0].rows
            self.projector = Projector(inputs, sample, *sizes, self.generator).to(device)
            self.levels = np.concatenate([levels(inputs, block.rows) for block in data.blocks()])
        self.recipe = _Recipe(nn.ModuleList(filter(None, [self.layer, self.projector])), plan.rates)

    def train(self, rows: int, until: float, bar: tqdm | None = None) -> None:
        """Goes on to the progress `until`, on the first `rows` rows."""
        plan, data = self.plan, self.data[:rows]
        codes, ranges, weight = map(self._tensor, (self.codes[:rows], self.ranges, data.weight))
        target = self._tensor(data.target)
        mixed = self._tensor(self.levels[:rows]) if self.projector else codes
        even = bool((data.weight == 1).all())
        as_bits = plan.as_bits

        def loss_of(batch: Tensor) -> Tensor:
            x = Codes(codes.index_select(0, batch), ranges)
            if self.projector:
                position = self.projector(mixed.index_select(0, batch))
                noise = torch.empty_like(position).normal_(0, plan.jitter, generator=self.noise)
                own = noise.add_(position.detach()).clamp_(0, plan.cuts).byte()
                x = Codes(torch.cat([own, x.codes], 1), ranges, position)
            weights = None if even else weight[batch]
            return self.layer.loss(x.bits() if as_bits else x, target[batch], weights)

        batches = shuffled(rows, plan.batch, self.generator, self.device)
        history, steps = self.history, plan.steps
        start, stop = len(history.loss), round(until * steps)
        with torch.enable_grad():
            train(loss_of, batches, self.recipe, steps, history, start=start, stop=stop, bar=bar)

    def forest(self, rows: int, sweeps: int, budget: Budget | None = None) -> Forest:
        """The hard trees, polished on the first `rows` rows, and pruned until they fit."""
        trees, data = self.layer.hard_trees(), self.data[: min(rows, self.plan.polish_rows)]
        trees.task = data.task
        projection = self.projector.harden() if self.projector else None
        projected = np.concatenate([project(projection, block.rows) for block in data.blocks()])
        codes = [projected.clip(0, self.plan.cuts).astype(np.uint8), self.codes[: len(data)]]
        evidence = Evidence(np.hstack(codes), self.ranges, data.target, data.weight)
        for sweep in range(sweeps):
            polish(trees, evidence, seed=sweep)
        conditions, rent = self.plan.conditions(data.columns), 0.1
        while True:
            forest = without_idle_trees(trees.forest(data.columns, conditions, projection))
            if not forest.trees:
                return constant_forest(self.data)
            if budget is None or (excess := budget.excess(forest)) <= 0:
                return forest
            rent *= 1.3 + min(20 * excess, 3)
            polish(trees, evidence, price=math.inf, rent=rent)

    def _layer(self) -> TreeAttention:
        plan, data = self.plan, self.data
        many = data.task == Task.CLASSES and data.outputs > 1
        layer = TreeAttention(
            len(self.ranges),
            data.outputs,
            depth=plan.depth,
            trees=plan.trees,
            slots=plan.slots,
            leaves="values" if data.task == Task.VALUES else "classes" if many else "bits",
            leaf_bits=plan.leaf_bits,
            dtype=torch.float32,
            generator=self.generator,
        )
        with torch.no_grad():
            layer.leaves.mul_(plan.rates.leaves / 0.03)
            layer.leaves.add_(torch.from_numpy(data.prior()) / plan.trees)
        return layer

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device)


class _Recipe(Recipe):
    def move_to(self, progress: float) -> None:
        super().move_to(progress)
        leaves = self.optimizer.param_groups[1]
        for part in self.module.children():
            if isinstance(part, TreeAttention):  # decay towards each tree's mean spares the prior
                mean = part.leaves.detach().mean(1, keepdim=True)
                part.leaves.detach().add_(mean, alpha=leaves["lr"] * leaves["weight_decay"])
            elif isinstance(part, Projector):
                part.move_to(progress)
