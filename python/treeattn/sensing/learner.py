"""One network of a design: how it trains on rows, and the Model that it hardens to."""

import warnings
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from treeattn.hardening.network import harden
from treeattn.model import Network, Task
from treeattn.nn.schedule import calibrate
from treeattn.nn.tree_conv import TreeConv
from treeattn.sensing.designs import Design, Problem
from treeattn.tabular.dataset import Dataset
from treeattn.train.seeds import reseed
from treeattn.train.trainer import Rates, Trainer, shuffled

BATCH = 64
_SAMPLE_VALUES, _SAMPLE_ROWS = 2**21, (16, 2048)  # that calibrate and harden a network
_JITTER = 0.1  # the deviation of a channel's gain, and of its offset in its own deviations
_WARP = 0.08  # and of the speed of time; half as much of the window's length for its start
_SHIFT = 1 / 24  # of an image's side
_RATES = Rates(choice_decay=0.02, leaves=0.05, leaf_decay=0.05, others=0.01, other_decay=0.05)


@dataclass(frozen=True)
class Plan:
    design: Design
    width: int
    pace: int = 1
    jittered: bool = False  # in gain and offset, as when a sensor is worn differently
    moved: bool = False  # warped in time, or shifted
    steps: int = 0


class Learner:
    """`data`'s rows are the problem's signals or images, with their channels last."""

    def __init__(self, problem: Problem, data: Dataset, device: torch.device) -> None:
        self.problem, self.data, self.device = problem, data, device
        self.sample = self._inputs(
            data[: int(np.clip(_SAMPLE_VALUES // data.columns, *_SAMPLE_ROWS))]
        )
        values = self.sample.transpose(0, 1).flatten(1).double()
        deviation, mean = torch.std_mean(values, 1, correction=0)
        # Powers of two, and their multiples, keep whole samples exact and thresholds short.
        self.scale = deviation.where(deviation > 0, 1).log2().round().exp2().float()
        self.centre = ((mean / self.scale).round() * self.scale).float()
        shape = (-1, *[1] * len(problem.places))
        self.mean, self.deviation = mean.float().view(shape), deviation.float().view(shape)
        self.whole = bool((values % 1 == 0).all())

    def network(self, plan: Plan, seed: int, rows: int | None = None) -> nn.Sequential:
        """Untrained, and calibrated on the sample's first `rows`."""
        reseed(seed, self.device)
        kind = nn.BatchNorm1d if len(self.problem.places) == 1 else nn.BatchNorm2d
        with torch.device("cpu"):
            standard = kind(self.problem.channels, eps=1e-30).requires_grad_(False)
            layers = list(plan.design.layers(self.problem, plan.width, plan.pace))
        network = nn.Sequential(standard, *layers).to(self.device, torch.float32)
        for part in network:
            if isinstance(part, nn.Conv2d):  # pooling and small convolutions are faster so
                part.to(memory_format=torch.channels_last)
        standard.get_buffer("running_mean").copy_(self.centre)
        standard.weight.copy_(1 / self.scale)
        standard.eval()
        calibrate(network, self.sample[:rows])
        return network

    def train(self, plan: Plan, data: Dataset, seed: int, bar: tqdm) -> tuple[Network, list[float]]:
        """The hardened network, and each step's loss."""
        network, rates = self.network(plan, seed), _RATES
        if data.task == Task.VALUES and not isinstance(network[-1], nn.Linear):
            size = 1 / plan.width**0.5  # values are a sum of many small leaves, and logits are not
            rates = replace(rates, leaves=rates.leaves * size, leaf_decay=rates.leaf_decay / size)
        trainer = Trainer(network, plan.steps, replace(rates, others_slow_from=0))

        def loss(batch: Tensor) -> Tensor:
            rows = data[batch.numpy()]
            x = self._inputs(rows)
            x = self._moved(x) if plan.moved else x
            out = network(self._jittered(x) if plan.jittered else x)
            target, weight = (
                torch.from_numpy(a).to(out.device) for a in (rows.target, rows.weight)
            )
            return (_losses(data.task, out, target) * weight).mean()

        trainer.run(loss, shuffled(len(data), BATCH, torch.Generator().manual_seed(seed)), bar=bar)
        return self.hardened(network), trainer.history.loss

    def largest(self, plan: Plan) -> Network:
        """A network of the plan, about as large as training could leave it."""
        network = self.network(plan, 0, _SAMPLE_ROWS[0])
        with torch.no_grad():
            for part in network:
                if isinstance(part, TreeConv):
                    part.layer.boundary.fill_(1)  # so that no slot is left out
                elif isinstance(part, nn.BatchNorm1d | nn.BatchNorm2d):
                    part.momentum = 1.0  # and no ramp is idle
            network(self._some(_SAMPLE_ROWS[0]))
        return self.hardened(network, _SAMPLE_ROWS[0])

    def hardened(self, network: nn.Sequential, rows: int | None = None) -> Network:
        task, sample = self.data.task, self._some(rows)
        with warnings.catch_warnings():  # advice for whoever builds the network
            warnings.filterwarnings("ignore", "a layer's inputs differ")
            hard = harden(network, sample, task="values" if task == Task.VALUES else "bits").network
        return replace(hard, task=task, planar=False)

    def _some(self, rows: int | None) -> Tensor:
        """The sample's first rows, repeated if they are too few."""
        sample = self.sample[:rows]
        return sample.repeat(-(-_SAMPLE_ROWS[0] // len(sample)), *[1] * (sample.dim() - 1))

    def _inputs(self, rows: Dataset) -> Tensor:
        x = rows.rows.astype(np.float32).reshape(-1, *self.problem.places, self.problem.channels)
        return torch.from_numpy(x).to(self.device).movedim(-1, 1)

    def _jittered(self, x: Tensor) -> Tensor:
        gain, offset = _JITTER * x.new_empty((2, len(x), *self.mean.shape)).normal_()
        x = x + (x - self.mean) * gain + self.deviation * offset
        return x.round() if self.whole else x

    def _moved(self, x: Tensor) -> Tensor:
        """Places beyond an end repeat that end."""
        x, index = x.movedim(1, -1), x.new_zeros((len(x), 1), dtype=torch.int64)
        for length in self.problem.places:
            places = torch.arange(length, device=x.device) - (length - 1) / 2
            if len(self.problem.places) == 1:
                speed, start = _WARP * x.new_empty((2, len(x), 1)).normal_()
                places = places * (1 + speed) + start * length / 2
            else:
                most = max(round(_SHIFT * length), 1)
                places = places + x.new_empty((len(x), 1)).random_(-most, most + 1)
            places = (places + (length - 1) / 2).round().clamp(0, length - 1).long()
            index = (index[:, :, None] * length + places[:, None]).flatten(1)
        moved = x.flatten(1, -2).gather(1, index[..., None].expand(-1, -1, x.shape[-1]))
        return moved.view(x.shape).movedim(-1, 1)


def _losses(task: Task, out: Tensor, target: Tensor) -> Tensor:
    if task == Task.VALUES:
        return (out - target).square().mean(1)
    if task == Task.CLASSES and out.shape[1] > 1:
        return nn.functional.cross_entropy(out, target, reduction="none")
    bits = target.view(out.shape).to(out.dtype)
    return nn.functional.binary_cross_entropy_with_logits(out, bits, reduction="none").mean(1)
