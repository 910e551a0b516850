"""What a plan will take in bytes and in work, before it is run.

Nothing here reads a clock, so the same seed gives the same model on a slow machine and a fast one.
"""

from dataclasses import replace

import numpy as np

from treeattn.hard_trees import HardTrees, Leaves
from treeattn.model import nbytes
from treeattn.tabular.dataset import Dataset
from treeattn.tabular.plan import Plan


def tree_bits(plan: Plan, data: Dataset) -> float:
    slot = (len(plan.ranges()) - 1).bit_length() + 2
    leaf = data.outputs * plan.leaf_bits
    return (2**plan.depth - 1) * plan.slots * slot + 2**plan.depth * leaf + 6


def forest_bytes(plan: Plan, data: Dataset) -> int:
    """The size of a random forest of this shape."""
    draw = np.random.default_rng(0).integers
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


def step_work(plan: Plan, data: Dataset) -> float:
    """About the nanoseconds that a step takes on one core with AVX2."""
    slots, inputs = plan.nodes * plan.slots, plan.encoder.size + plan.projections * plan.cuts
    lookups = min(plan.encoder.size / 4, len(plan.encoder.groups)) + 1.5 * plan.projections
    reads = plan.trees * data.outputs * (2**plan.depth / 8 + 1.5)
    mixing = plan.projections * len(plan.inputs.columns) / 10
    row = slots * (0.1 * lookups + 1.2) + reads + mixing
    overhead = 7e5 + 6e5 * bool(plan.projections)
    return overhead + 2.2 * slots * inputs + min(plan.batch, len(data)) * row


def polish_work(plan: Plan, data: Dataset) -> float:
    """Likewise for each row of a sweep."""
    lookups = plan.depth * plan.slots * (len(plan.encoder.groups) + plan.projections)
    return plan.members * plan.trees * (lookups / 10 + 30 + 3 * data.outputs)
