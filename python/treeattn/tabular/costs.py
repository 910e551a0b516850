"""What a plan will take in bytes, in instructions and in work, before it is run.

Nothing here reads a clock, so the same seed gives the same model on a slow machine and a fast one.
"""

from dataclasses import replace

import numpy as np

from treeattn.model import Forest, Model, nbytes
from treeattn.model.forest import complete_trees, settled
from treeattn.tabular.dataset import Dataset
from treeattn.tabular.plan import TrainingPlan


def tree_bits(plan: TrainingPlan, data: Dataset) -> float:
    slot = (len(plan.ranges()) - 1).bit_length() + 2
    leaf = data.outputs * plan.leaf_bits
    return (2**plan.depth - 1) * plan.slots * slot + 2**plan.depth * leaf + 6


def forest_bytes(plan: TrainingPlan, data: Dataset) -> int:
    return nbytes(_random_forest(plan, data))


def forest_instructions(plan: TrainingPlan, data: Dataset) -> int:
    return Model(_random_forest(plan, data)).costs().instructions


def _random_forest(plan: TrainingPlan, data: Dataset) -> Forest:
    draw = np.random.default_rng(0).integers
    slots = (plan.trees, 2**plan.depth - 1, plan.slots)
    levels = draw(2**plan.leaf_bits, size=(plan.trees, 2**plan.depth, data.outputs))
    unit, origin = np.full(data.outputs, 0.01, np.float32), draw(9, size=data.outputs) / 3
    scales = draw(1, 64, plan.trees, np.int32)
    inputs = draw(len(plan.ranges()), size=slots).astype(np.int32)
    trees = complete_trees(inputs, inputs % 2 > 0, np.ones(slots, bool), levels, scales)
    half, shape = 2 ** (plan.weight_bits - 1), (plan.projections, len(plan.inputs.columns))
    projection = replace(
        plan.inputs,
        weights=draw(-half, half, shape).astype(np.int8),
        bias=draw(2**13, size=plan.projections).astype(np.int32),
        shift=draw(8, 12, plan.projections).astype(np.uint8),
    )
    conditions, bias = plan.conditions(data.columns), np.zeros(data.outputs, np.int32)
    parts = (conditions, trees, bias, unit, origin, projection if shape[0] else None)
    return settled(Forest(data.task, data.columns, *parts))


def step_work(plan: TrainingPlan, data: Dataset) -> float:
    """About the nanoseconds that a step takes on one core with AVX2."""
    slots, inputs = plan.nodes * plan.slots, plan.encoder.size + plan.projections * plan.cuts
    lookups = min(plan.encoder.size / 4, len(plan.encoder.groups)) + 1.5 * plan.projections
    reads = plan.trees * data.outputs * (2**plan.depth / 8 + 1.5)
    mixing = plan.projections * len(plan.inputs.columns) / 10
    row = slots * (0.1 * lookups + 1.2) + reads + mixing
    overhead = 7e5 + 6e5 * bool(plan.projections)
    return overhead + 2.2 * slots * inputs + min(plan.batch, len(data)) * row


def polish_work(plan: TrainingPlan, data: Dataset) -> float:
    """Likewise for each row of a sweep."""
    lookups = plan.depth * plan.slots * (len(plan.encoder.groups) + plan.projections)
    return plan.members * plan.trees * (lookups / 10 + 30 + 3 * data.outputs)
