"""What pruning leaves of a forest."""

from dataclasses import replace

import numpy as np

from treeattn.hard_trees import above
from treeattn.model import Forest, Task
from treeattn.tabular.dataset import Dataset


def without_idle_trees(forest: Forest) -> Forest:
    """Complete trees that always end in their last leaf become part of the bias."""
    right_edge = 2 ** np.arange(1, len(forest.trees[0].children).bit_length() + 1) - 2
    pairs = [(tree, tree.boundary[right_edge].any()) for tree in forest.trees]
    bias = forest.bias + sum(tree.scale * tree.leaves[-1] for tree, used in pairs if not used)
    trees = tuple(tree for tree, used in pairs if used)
    if forest.task != Task.VALUES:
        return replace(forest, trees=trees, bias=bias)
    origin = forest.origin + forest.unit * bias
    return replace(forest, trees=trees, bias=np.zeros_like(bias), origin=origin)


def constant_forest(data: Dataset) -> Forest:
    """The smallest model of all, which reads no column."""
    prior, unit = data.prior(), np.full(data.outputs, 1 / 16, np.float32)
    origin = prior * (data.task == Task.VALUES)
    bias = ((prior - origin) / unit).round().astype(np.int32)
    return Forest(
        data.task, data.columns, above(np.zeros(0, int), np.zeros(0)), (), bias, unit, origin
    )
