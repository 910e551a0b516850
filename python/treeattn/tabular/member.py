"""Gradient descent on one layer of a plan."""

import numpy as np
import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from treeattn.codes import Codes
from treeattn.model import Kind, Task
from treeattn.model.evaluate import levels
from treeattn.nn.tree_attention import TreeAttention
from treeattn.tabular.dataset import Dataset
from treeattn.tabular.plan import TrainingPlan
from treeattn.tabular.projector import Projector
from treeattn.train.trainer import Rates, Trainer, shuffled

_FADE = (0.4, 0.7)  # the progress over which oversampled rows lose their extra weight


class Encoded:
    """A dataset's rows as a plan reads them, on the device."""

    def __init__(self, plan: TrainingPlan, data: Dataset, device: torch.device) -> None:
        def tensor(*blocks: np.ndarray) -> Tensor:
            return torch.from_numpy(np.concatenate(blocks)).to(device)

        self.data, self.device, self.ranges = data, device, tensor(plan.ranges())
        self.codes = tensor(*(plan.encoder.codes(block.rows) for block in data.blocks()))
        if plan.projections:
            self.levels = tensor(*(levels(plan.inputs, block.rows) for block in data.blocks()))
        groups = plan.encoder.groups
        ordered = [g.kind == Kind.ABOVE and not data.categorical[g.column] for g in groups]
        self.highest = tensor(np.array([len(group.values) for group in groups], np.float32))
        self.deviations = plan.noise * (self.highest + 1) * tensor(np.array(ordered, bool))
        self.target = tensor(data.target)
        copies = data.copies() if plan.oversample else np.ones(len(data), np.intp)
        self.copies = tensor(copies.astype(np.float32))
        self.pool = tensor(np.arange(len(data)).repeat(copies))
        self.weight = None if (data.weight == 1).all() else tensor(data.weight)


class Member:
    """A layer in training, with a projector in front of it if the plan has one."""

    def __init__(self, plan: TrainingPlan, rows: Encoded, seed: int) -> None:
        self.plan, self.rows = plan, rows
        self.generator = torch.Generator().manual_seed(seed)
        self.noise = torch.Generator(rows.device).manual_seed(seed + 1)
        self.layer, self.projector = self._layer(rows.data), None
        if plan.projections:
            sizes = (plan.projections, plan.cuts, plan.weight_bits)
            self.projector = Projector(plan.inputs, rows.levels[:20_000], *sizes, self.generator)
        parts = nn.ModuleList(filter(None, [self.layer, self.projector]))
        # Leaves decay towards the prior. Their tree's mean would not do: Adam moves the leaves
        # without a rare class down at full speed, and they would drag the rest along.
        prior = torch.from_numpy(rows.data.prior() / plan.trees).float().to(rows.device)
        self.trainer = Trainer(parts.to(rows.device), plan.steps, plan.rates, prior)

    def train(self, rows: int, until: float, bar: tqdm | None = None) -> None:
        """Goes on to the progress `until`, on the first `rows` rows."""
        pool = self.rows.pool[self.rows.pool < rows]
        batches = map(pool.take, shuffled(len(pool), self.plan.batch, self.generator, pool.device))
        self.trainer.run(self._loss, batches, round(until * self.plan.steps), bar=bar)

    def _loss(self, batch: Tensor) -> Tensor:
        rows = self.rows
        codes, position = rows.codes.index_select(0, batch), None
        if self.plan.noise:
            codes = self._noisy(codes.float() + 0.5, rows.deviations, rows.highest)
        if self.projector:
            position = self.projector(rows.levels.index_select(0, batch))
            deviation = 0.3 + 2.5 * self.plan.noise  # in cuts
            codes = torch.cat([self._noisy(position.detach(), deviation, self.plan.cuts), codes], 1)
        x = Codes(codes, rows.ranges, position)
        weight = None if rows.weight is None else rows.weight[batch]
        if self.plan.oversample:
            # A rare class counts in full while the slots choose, and by the end as it really does.
            fading = ((self.layer.progress - _FADE[0]) / (_FADE[1] - _FADE[0])).clamp(0, 1)
            weight = rows.copies[batch] ** -fading * (1 if weight is None else weight)
        return self.layer.loss(x, rows.target[batch], weight)

    def _noisy(self, position: Tensor, deviation: Tensor | float, highest: Tensor | int) -> Tensor:
        noise = torch.empty_like(position).normal_(generator=self.noise)
        return noise.mul_(deviation).add_(position).clamp_(min=0).clamp_(max=highest).byte()

    def _layer(self, data: Dataset) -> TreeAttention:
        plan, many = self.plan, data.task == Task.CLASSES and data.outputs > 1
        layer = TreeAttention(
            len(self.rows.ranges),
            data.outputs,
            depth=plan.depth,
            trees=plan.trees,
            slots=plan.slots,
            leaves="values" if data.task == Task.VALUES else "classes" if many else "bits",
            leaf_bits=plan.leaf_bits,
            device="cpu",  # where the generator is
            dtype=torch.float32,
            generator=self.generator,
        )
        layer.narrows = plan.narrows
        with torch.no_grad():
            layer.leaves.mul_(plan.rates.leaves / Rates.leaves)
            layer.leaves.add_(torch.from_numpy(data.prior()) / plan.trees)
        return layer
