"""Plans that suit the size of the table, the budget and the work allowed."""

import math
from bisect import bisect
from dataclasses import replace

import numpy as np

from treeattn.model import Linear, Task
from treeattn.tabular.budget import Budget
from treeattn.tabular.costs import (
    forest_bytes,
    forest_instructions,
    polish_work,
    step_work,
    tree_bits,
)
from treeattn.tabular.dataset import Dataset
from treeattn.tabular.encoder import BinMapper
from treeattn.tabular.plan import TrainingPlan
from treeattn.train.trainer import Rates

_OVERFILL = 1.03  # pruning takes back what is too much, and takes the least useful
_MAX_MEMBERS = 6
_MIN_NODES = 56  # however few the rows, unless the budget says otherwise
_MIN_STEPS = 1200  # of a final run: a smaller forest is better than fewer steps

# Work, in the units of `step_work`.
_WORK = 24e9  # of a final run, about 24 s of one core with AVX2
_LARGE_CELLS, _MAX_SCALING = 2e6, 16  # a larger table gets more, by the root of its size
_SMALL_ROWS = 6000  # a smaller table gets less, in proportion
_POLISH_SHARE, _MIN_POLISH_ROWS, _MAX_POLISH_SCORES = 1 / 6, 10_000, 2**25

# Steps grow with the root of the rows. These were tuned on splits of the training rows.
_FINAL_STEPS, _PILOT_STEPS = 18, 7  # for each root
_MIN_FINAL_STEPS, _PILOT_STEP_RANGE = 300, (100, 700)
_GROWN_STEPS = 2.5  # a forest that is worth growing is worth this many times the steps
_ROWS_PER_NODE = 4  # with fewer, a forest memorises

# The shape.
_DEEP_NODES = 700  # from here on, depth 4 gives more for a byte than depth 3
_WIDE_COLUMNS = 32  # beyond this, one column says little, so a node gets a fourth slot
_PROJECTION_SHARE = 4  # projections take at most one in this many bytes
_BYTES_PER_CONDITION = 8  # of the budget; each one in use takes about 10 bits

_RANKING_TIME, _PROJECTION_TIME = 0.35, 0.6  # the most of the instructions that each may take

# Tuned likewise: for values, for several logits, and for one.
_LEAF_DECAY = {"values": 0.15, "many": 0.3, "one": 0.6}
_CHOICE_DECAY, _RATE = 0.02, 0.03  # the rate is that of the leaves and the projections


class Planner:
    def __init__(
        self,
        data: Dataset,
        bins: BinMapper,
        inputs: Linear,
        budget: Budget,
        projections: int | None,
        effort: float,
    ) -> None:
        self.data, self.bins, self.inputs = data, bins, inputs
        self.max_bytes, self.max_instructions = budget.max_bytes, budget.max_instructions
        self.projections, self.effort = projections, effort
        cells = len(data) * data.columns
        self.scaling = float(np.clip(cells / _LARGE_CELLS, 1, _MAX_SCALING)) ** 0.5
        self.work = effort * _WORK * self.scaling
        self.work *= min(1, len(data) / _SMALL_ROWS)

    def choices(self) -> list[bool]:
        """Whether a plan may be without projections, and whether with them."""
        width = len(self.inputs.columns)
        if not width or self.projections == 0:
            return [False]
        if self.projections is not None:
            return [True]
        return [False] if width < 2 or self._affordable_projections() < 2 else [False, True]

    def final(
        self, pilot: TrainingPlan, growth: float, node_bytes: float, alone: bool = False
    ) -> TrainingPlan:
        """The pilot grown as the rows, the work and the budget allow, as many times as they do.

        `node_bytes` is what a node of the pilot took after pruning.
        """
        projected = pilot.projections > 0
        nodes = round(min(growth * pilot.nodes, max(len(self.data) / _ROWS_PER_NODE, _MIN_NODES)))
        most_work = self.work / _MIN_STEPS
        while (
            nodes > _MIN_NODES and step_work(self._shape(projected, nodes), self.data) > most_work
        ):
            nodes = int(nodes / 1.1)
        plan = self._within_budget(projected, nodes)
        least = _MIN_FINAL_STEPS * min(self.effort, 1)
        enough = max(least, min(self.effort, 4) * _FINAL_STEPS * math.sqrt(len(self.data)))
        steps = self.work / step_work(plan, self.data)
        room = math.inf if self.max_bytes is None else self.max_bytes / (node_bytes * plan.nodes)
        if self.max_instructions is not None:
            room = min(room, self.max_instructions / forest_instructions(plan, self.data))
        alone = alone or bool(self.projections)  # each member would learn as many of its own
        members = 1 if alone else int(max(min(steps / enough, room, _MAX_MEMBERS), 1))
        steps = np.clip(steps / members, least, enough * (_GROWN_STEPS if growth > 1 else 1))
        plan = replace(plan, members=members, noise=pilot.noise, oversample=pilot.oversample)
        return self._scheduled(plan, steps)

    def pilot(
        self, projected: bool, nodes: int, noise: float, oversample: bool = False
    ) -> TrainingPlan:
        """A short run of a small forest. Shortlists would come too early, and skew comparisons."""
        plan = self._within_budget(
            projected, min(nodes, max(len(self.data) // _ROWS_PER_NODE, _MIN_NODES))
        )
        steps = np.clip(_PILOT_STEPS * math.sqrt(len(self.data)), *_PILOT_STEP_RANGE) * min(
            self.effort, 1
        )
        return self._scheduled(
            replace(plan, noise=noise, oversample=oversample, sweeps=1, narrows=False), steps
        )

    def _shape(self, projected: bool, nodes: int, thrifty: bool = False) -> TrainingPlan:
        """`thrifty` says that the budget binds, so that more trees are worth coarser leaves."""
        outputs, width = self.data.outputs, len(self.inputs.columns)
        depth = min(3 if nodes < _DEEP_NODES else 4, (nodes + 1).bit_length() - 1)
        # The layer's inputs stay within a power of two, since a slot stores an index among them.
        size = 128 if nodes < 80 else 256 if nodes < (500 if outputs < 3 else 700) else 512
        cuts = 7 if outputs > 2 else 15
        count = min(3 * width, size * 2 // 3 // cuts, max(self._affordable_projections(), 1))
        count = min(count, max(nodes // (15 if outputs > 2 else 40), 6))
        count = (self.projections or count) * projected
        conditions = max(size - count * cuts, size // 4)
        if self.data.columns > conditions:
            conditions = max(conditions, 512 - count * cuts)
        if self.max_bytes is not None:
            conditions = min(conditions, max(self.max_bytes // _BYTES_PER_CONDITION, 16))
        if self.max_instructions is not None:
            time = _RANKING_TIME * self.max_instructions
            conditions = max(bisect(range(1, conditions + 1), time, key=self._ranking_time), 4)
        return TrainingPlan(
            encoder=self.bins.encoder(conditions),
            inputs=self.inputs,
            projections=count,
            cuts=cuts,
            weight_bits=self._weight_bits(),
            trees=max(round(nodes / (2**depth - 1)), 1),
            depth=depth,
            slots=4 if self.data.columns > _WIDE_COLUMNS else 2 if outputs > 2 and depth < 4 else 3,
            leaf_bits=4 if outputs == 1 or not thrifty else 3 if outputs < 5 else 2,
        )

    def _ranking_time(self, conditions: int) -> int:
        """About the instructions that the columns take before any tree is walked."""
        return 38 * len({g.column for g in self.bins.encoder(conditions).groups}) + 3 * conditions

    def _weight_bits(self) -> int:
        return int(np.clip(9 - math.log2(max(len(self.inputs.columns), 1)) * 0.9, 3, 7))

    def _affordable_projections(self) -> int:
        """How many fit their shares of the budgets."""
        width, most = len(self.inputs.columns), 2**16
        if self.max_bytes is not None:  # 16 bits for each input and projection, beside the weights
            bits = 8 * self.max_bytes // _PROJECTION_SHARE - 16 * width - 160
            most = bits // (width * self._weight_bits() + 16)
        if self.max_instructions is not None:  # to round each input, then to weigh and to rank
            time = _PROJECTION_TIME * self.max_instructions - 33 * width
            most = min(most, int(time // (3 * width + 75)))
        return most

    def _within_budget(self, projected: bool, nodes: int) -> TrainingPlan:
        plan = self._within_bytes(projected, nodes)
        if self.max_instructions is None:
            return plan
        most = self.max_instructions

        def time(trees: int) -> int:
            return forest_instructions(replace(plan, trees=trees), self.data)

        return replace(plan, trees=max(bisect(range(1, plan.trees + 1), most, key=time), 1))

    def _within_bytes(self, projected: bool, nodes: int) -> TrainingPlan:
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

    def _scheduled(self, plan: TrainingPlan, steps: float) -> TrainingPlan:
        # Real values are a sum of many small leaves, where logits are not.
        size = 0.3 / math.sqrt(plan.trees) if self.data.task == Task.VALUES else 1
        many = "many" if self.data.outputs > 1 else "one"
        decay = _LEAF_DECAY["values" if self.data.task == Task.VALUES else many]
        if plan.oversample:
            # Adam keeps a leaf within 1 / decay of the prior, and rounding clips a lone outlier to
            # about a sixth of that. The trees must still lift the rarest class to a logit of 3.
            decay = min(decay, plan.trees / (6 * (np.abs(self.data.prior()).max() + 3)))
        rates = Rates(
            choice_decay=_CHOICE_DECAY, leaves=_RATE * size, leaf_decay=decay / size, others=_RATE
        )
        affordable = min(
            self.work * _POLISH_SHARE / polish_work(plan, self.data),
            _MAX_POLISH_SCORES / self.data.outputs,
        )
        polish_rows = max(int(affordable), _MIN_POLISH_ROWS)
        return replace(plan, steps=math.ceil(steps), rates=rates, polish_rows=polish_rows)
