"""The shape and schedule of a run, from the size of the table, the budget and the work allowed.

Nothing here reads a clock, so the same seed gives the same model on a slow machine and a fast one.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from treeattn.data.encoder import Encoder, Survey
from treeattn.hard_trees import HardTrees, Leaves, above
from treeattn.model import Conditions, Projection, Task, nbytes
from treeattn.tabular.dataset import Dataset
from treeattn.training.recipe import Rates

_OVERFILL = 1.03  # pruning takes back what is too much, and takes the least useful
_MOST_MEMBERS = 6
_LEAST_STEPS = 1200  # of a final run: a smaller forest is better than fewer steps


@dataclass(frozen=True)
class Plan:
    encoder: Encoder
    inputs: Projection  # without outputs
    projections: int
    cuts: int  # of each projection
    weight_bits: int
    trees: int
    depth: int
    slots: int
    leaf_bits: int
    noise: float = 0  # on a column of numbers in training, as a share of its bins
    members: int = 1  # layers of this shape, which train apart
    steps: int = 0
    batch: int = 256
    rates: Rates = Rates()  # noqa: RUF009
    polish_rows: int = 0
    sweeps: int = 2

    @property
    def nodes(self) -> int:
        return self.trees * (2**self.depth - 1)

    def ranges(self) -> np.ndarray:
        """The layer's inputs: the cuts of the projections, and then the encoder's conditions."""
        cuts = [(p, k + 1, 255) for p in range(self.projections) for k in range(self.cuts)]
        own = self.encoder.ranges() + np.array([self.projections, 0, 0])
        return np.concatenate([np.reshape(cuts, (-1, 3)), own]).astype(np.int32)

    def conditions(self, columns: int) -> Conditions:
        features = columns + np.arange(self.projections).repeat(self.cuts)
        cuts = vars(above(features, np.tile(np.arange(self.cuts), self.projections)))
        own = vars(self.encoder.conditions())
        return Conditions(**{name: np.append(cuts[name], own[name]) for name in own})


class Planner:
    def __init__(
        self,
        data: Dataset,
        survey: Survey,
        inputs: Projection,
        max_bytes: int | None,
        projections: int | None,
        effort: float,
    ) -> None:
        self.data, self.survey, self.inputs = data, survey, inputs
        self.max_bytes, self.projections, self.effort = max_bytes, projections, effort
        # In the units of `_step_work`. A large table is worth more time, but not in proportion.
        cells = len(data) * data.columns
        self.work = effort * 24e9 * float(np.clip(cells / 2e6, 1, 16)) ** 0.5
        self.work *= min(1, len(data) / 6000)

    def choices(self) -> list[bool]:
        """Whether a plan may be without projections, and whether with them."""
        width = len(self.inputs.columns)
        if not width or self.projections == 0:
            return [False]
        if self.projections is not None:
            return [True]
        return [False] if width < 2 or self._affordable_projections() < 2 else [False, True]

    def final(self, pilot: Plan, growth: float, node_bytes: float, alone: bool = False) -> Plan:
        """The pilot grown as the rows, the work and the budget allow, as many times as they do.

        `node_bytes` is what a node of the pilot took after pruning.
        """
        projected = pilot.projections > 0
        nodes = round(min(growth * pilot.nodes, max(len(self.data) / 4, 56)))
        while (
            nodes > 56 and self._step_work(self._shape(projected, nodes)) * _LEAST_STEPS > self.work
        ):
            nodes = int(nodes / 1.1)
        plan = self._within_budget(projected, nodes)
        least = 300 * min(self.effort, 1)
        enough = max(least, min(self.effort, 4) * 12 * math.sqrt(len(self.data)))
        steps = self.work / self._step_work(plan)
        room = math.inf if self.max_bytes is None else self.max_bytes / (node_bytes * plan.nodes)
        members = 1 if alone else int(max(min(steps / enough, room, _MOST_MEMBERS), 1))
        steps = np.clip(steps / members, least, enough * (2.5 if growth > 1 else 1))
        return self._scheduled(replace(plan, members=members, noise=pilot.noise), steps)

    def pilot(self, projected: bool, nodes: int, noise: float) -> Plan:
        """A short run of a small forest."""
        plan = self._within_budget(projected, min(nodes, max(len(self.data) // 4, 56)))
        steps = np.clip(7 * math.sqrt(len(self.data)), 100, 700) * min(self.effort, 1)
        return replace(self._scheduled(plan, steps), noise=noise, sweeps=1)

    def _shape(self, projected: bool, nodes: int, thrifty: bool = False) -> Plan:
        outputs, width = self.data.outputs, len(self.inputs.columns)
        depth = min(3 if nodes < 700 else 4, (nodes + 1).bit_length() - 1)
        size = 128 if nodes < 80 else 256 if nodes < (500 if outputs < 3 else 700) else 512
        cuts = 7 if outputs > 2 else 15
        count = min(3 * width, size * 2 // 3 // cuts, max(self._affordable_projections(), 1))
        count = min(count, max(nodes // (15 if outputs > 2 else 40), 6))
        count = (self.projections or count) * projected
        conditions = max(size - count * cuts, size // 4)
        if self.data.columns > conditions:
            conditions = max(conditions, 512 - count * cuts)
        if self.max_bytes is not None:  # each one in use takes about 10 bits
            conditions = min(conditions, max(self.max_bytes // 8, 16))
        return Plan(
            encoder=self.survey.encoder(conditions),
            inputs=self.inputs,
            projections=count,
            cuts=cuts,
            weight_bits=self._weight_bits(),
            trees=max(round(nodes / (2**depth - 1)), 1),
            depth=depth,
            slots=4 if self.data.columns > 32 else 2 if outputs > 2 and depth < 4 else 3,
            leaf_bits=4 if outputs == 1 or not thrifty else 3 if outputs < 5 else 2,
        )

    def _weight_bits(self) -> int:
        return int(np.clip(9 - math.log2(max(len(self.inputs.columns), 1)) * 0.9, 3, 7))

    def _affordable_projections(self) -> int:
        if self.max_bytes is None:
            return 2**16
        width = len(self.inputs.columns)
        return (8 * self.max_bytes // 4 - 16 * width - 160) // (width * self._weight_bits() + 16)

    def _within_budget(self, projected: bool, nodes: int) -> Plan:
        plan = self._shape(projected, nodes)
        if self.max_bytes is None or self._bytes(plan) <= self.max_bytes:
            return plan
        # The shape follows the number of nodes, and so does what a node costs.
        wanted = nodes
        for _ in range(4):
            plan = self._shape(projected, nodes, thrifty=True)
            spare = 8 * (_OVERFILL * self.max_bytes - self._bytes(plan)) / self._tree_bits(plan)
            fitting = replace(plan, trees=plan.trees + math.floor(spare))
            if fitting.nodes >= 0.8 * nodes:
                break
            nodes = max(fitting.nodes, nodes // 8, 1)
        most = round(wanted / (2**plan.depth - 1))
        return replace(fitting, trees=max(min(fitting.trees, most), 1))

    def _tree_bits(self, plan: Plan) -> float:
        slot = (len(plan.ranges()) - 1).bit_length() + 2
        leaf = self.data.outputs * plan.leaf_bits
        return (2**plan.depth - 1) * plan.slots * slot + 2**plan.depth * leaf + 6

    def _bytes(self, plan: Plan) -> int:
        """The size of a random forest of this shape."""
        draw, data = np.random.default_rng(0).integers, self.data
        slots = (plan.trees, 2**plan.depth - 1, plan.slots)
        levels = draw(2**plan.leaf_bits, size=(plan.trees, 2**plan.depth, data.outputs))
        unit, origin = np.full(data.outputs, 0.01, np.float32), draw(9, size=data.outputs) / 3
        scales = draw(1, 64, plan.trees, np.int32)
        leaves = Leaves(levels.astype(np.int32), scales, unit, origin, 0, 0)
        inputs = draw(len(plan.ranges()), size=slots).astype(np.int32)
        trees = HardTrees(data.task, inputs, inputs % 2 > 0, np.ones(slots, bool), leaves)
        half, shape = 2 ** (plan.weight_bits - 1), (plan.projections, len(plan.inputs.columns))
        projection = replace(
            plan.inputs,
            weights=draw(-half, half, shape).astype(np.int8),
            bias=draw(2**13, size=plan.projections).astype(np.int32),
            shift=draw(8, 12, plan.projections).astype(np.uint8),
        )
        conditions = plan.conditions(data.columns)
        return nbytes(trees.forest(data.columns, conditions, projection if shape[0] else None))

    def _step_work(self, plan: Plan) -> float:
        """About the nanoseconds that a step takes on one core with AVX2."""
        slots, inputs = plan.nodes * plan.slots, plan.encoder.size + plan.projections * plan.cuts
        lookups = min(plan.encoder.size / 4, len(plan.encoder.groups)) + 1.5 * plan.projections
        reads = plan.trees * self.data.outputs * (2**plan.depth / 8 + 1.5)
        mixing = plan.projections * len(plan.inputs.columns) / 10
        row = slots * (0.1 * lookups + 1.2) + reads + mixing
        return (
            7e5
            + 6e5 * bool(plan.projections)
            + 2.2 * slots * inputs
            + min(plan.batch, len(self.data)) * row
        )

    def _scheduled(self, plan: Plan, steps: float) -> Plan:
        # Real values are a sum of many small leaves, where logits are not.
        size = 0.3 / math.sqrt(plan.trees) if self.data.task == Task.VALUES else 1
        decay = 0.15 if self.data.task == Task.VALUES else 0.3 if self.data.outputs > 1 else 0.6
        rates = Rates(choice_decay=0.02, leaves=0.03 * size, leaf_decay=decay / size, others=0.03)
        lookups = plan.depth * plan.slots * (len(plan.encoder.groups) + plan.projections)
        row = plan.members * plan.trees * (lookups / 10 + 30 + 3 * self.data.outputs)
        polish_rows = max(int(min(self.work / 6 / row, 2**25 / self.data.outputs)), 10_000)
        return replace(plan, steps=math.ceil(steps), rates=rates, polish_rows=polish_rows)
