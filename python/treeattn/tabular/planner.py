"""Plans that suit the size of the table, the budget and the work allowed."""

import math
from dataclasses import replace

import numpy as np

from treeattn.data.encoder import Survey
from treeattn.model import Projection, Task
from treeattn.tabular.costs import forest_bytes, polish_work, step_work, tree_bits
from treeattn.tabular.dataset import Dataset
from treeattn.tabular.plan import Plan
from treeattn.training.recipe import Rates

_OVERFILL = 1.03  # pruning takes back what is too much, and takes the least useful
_MOST_MEMBERS = 6
_LEAST_NODES = 56  # however few the rows, unless the budget says otherwise
_LEAST_STEPS = 1200  # of a final run: a smaller forest is better than fewer steps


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
        # In the units of `step_work`. A large table is worth more time, but not in proportion.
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
        nodes = round(min(growth * pilot.nodes, max(len(self.data) / 4, _LEAST_NODES)))
        most_work = self.work / _LEAST_STEPS
        while (
            nodes > _LEAST_NODES and step_work(self._shape(projected, nodes), self.data) > most_work
        ):
            nodes = int(nodes / 1.1)
        plan = self._within_budget(projected, nodes)
        least = 300 * min(self.effort, 1)
        enough = max(least, min(self.effort, 4) * 12 * math.sqrt(len(self.data)))
        steps = self.work / step_work(plan, self.data)
        room = math.inf if self.max_bytes is None else self.max_bytes / (node_bytes * plan.nodes)
        alone = alone or bool(self.projections)  # each member would learn as many of its own
        members = 1 if alone else int(max(min(steps / enough, room, _MOST_MEMBERS), 1))
        steps = np.clip(steps / members, least, enough * (2.5 if growth > 1 else 1))
        plan = replace(plan, members=members, noise=pilot.noise, oversample=pilot.oversample)
        return self._scheduled(plan, steps)

    def pilot(self, projected: bool, nodes: int, noise: float, oversample: bool = False) -> Plan:
        """A short run of a small forest."""
        plan = self._within_budget(projected, min(nodes, max(len(self.data) // 4, _LEAST_NODES)))
        steps = np.clip(7 * math.sqrt(len(self.data)), 100, 700) * min(self.effort, 1)
        return self._scheduled(replace(plan, noise=noise, oversample=oversample, sweeps=1), steps)

    def _shape(self, projected: bool, nodes: int, thrifty: bool = False) -> Plan:
        """`thrifty` says that the budget binds, so that more trees are worth coarser leaves."""
        outputs, width = self.data.outputs, len(self.inputs.columns)
        depth = min(3 if nodes < 700 else 4, (nodes + 1).bit_length() - 1)
        # The layer's inputs stay within a power of two, since a slot stores an index among them.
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
        """How many fit in a quarter of the budget."""
        if self.max_bytes is None:
            return 2**16
        width = len(self.inputs.columns)
        return (8 * self.max_bytes // 4 - 16 * width - 160) // (width * self._weight_bits() + 16)

    def _within_budget(self, projected: bool, nodes: int) -> Plan:
        plan = self._shape(projected, nodes)
        if self.max_bytes is None or forest_bytes(plan, self.data) <= self.max_bytes:
            return plan
        # The shape follows the number of nodes, and so does what a node costs.
        wanted = nodes
        for _ in range(4):
            plan = self._shape(projected, nodes, thrifty=True)
            spare = 8 * (_OVERFILL * self.max_bytes - forest_bytes(plan, self.data))
            more = math.floor(spare / tree_bits(plan, self.data))
            fitting = replace(plan, trees=plan.trees + more)
            if fitting.nodes >= 0.8 * nodes:
                break
            nodes = max(fitting.nodes, nodes // 8, 1)
        most = round(wanted / (2**plan.depth - 1))
        return replace(fitting, trees=max(min(fitting.trees, most), 1))

    def _scheduled(self, plan: Plan, steps: float) -> Plan:
        # Real values are a sum of many small leaves, where logits are not.
        size = 0.3 / math.sqrt(plan.trees) if self.data.task == Task.VALUES else 1
        decay = 0.15 if self.data.task == Task.VALUES else 0.3 if self.data.outputs > 1 else 0.6
        if plan.oversample:
            # Adam keeps a leaf within 1 / decay of the prior, and rounding clips a lone outlier to
            # about a sixth of that. The trees must still lift the rarest class to a logit of 3.
            decay = min(decay, plan.trees / (6 * (np.abs(self.data.prior()).max() + 3)))
        rates = Rates(choice_decay=0.02, leaves=0.03 * size, leaf_decay=decay / size, others=0.03)
        affordable = min(self.work / 6 / polish_work(plan, self.data), 2**25 / self.data.outputs)
        polish_rows = max(int(affordable), 10_000)
        return replace(plan, steps=math.ceil(steps), rates=rates, polish_rows=polish_rows)
