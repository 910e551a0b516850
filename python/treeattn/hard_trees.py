"""From a layer's parameters to the hard trees that make each choice the likelier way."""

import copy
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from treeattn.grid import MOST_SCALE, LeafGrid, scores
from treeattn.model import Conditions, Forest, Kind, Projection, Task, Tree

TASKS = {"classes": Task.CLASSES, "bits": Task.BITS, "values": Task.VALUES}


@dataclass
class Leaves:
    """The scores are `origin + sum_t scales_t * unit * levels_t[leaf reached]`."""

    levels: NDArray[np.int32]  # [T, L, V], from `lowest` to `highest`
    scales: NDArray[np.int32]  # [T]
    unit: NDArray[np.float32]  # [V]
    origin: NDArray[np.float64]  # [V]
    lowest: int
    highest: int

    @property
    def steps(self) -> NDArray[np.float32]:
        return (self.scales[:, None] * self.unit).astype(np.float32)


@dataclass
class HardTrees:
    """Complete trees in heap order, whose slots name a layer's inputs."""

    task: Task
    inputs: NDArray[np.int32]  # [T, N, K]
    negate: NDArray[np.bool_]  # [T, N, K]
    boundary: NDArray[np.bool_]  # [T, N, K]
    leaves: Leaves

    def forest(
        self, n_columns: int, conditions: Conditions, projection: Projection | None = None
    ) -> Forest:
        """The forest in which input i stands for condition i."""
        leaves, children = self.leaves, heap_children(self.inputs.shape[1])
        parts = (self.inputs, self.negate, self.boundary, leaves.levels, leaves.scales.tolist())
        trees = tuple(Tree(children, *part) for part in zip(*parts, strict=True))
        bias, origin = bias_and_origin(self.task, leaves.origin, leaves.unit)
        return Forest(
            self.task, n_columns, conditions, trees, bias, leaves.unit, origin, projection
        )


def above(features: NDArray[np.integer], values: NDArray[np.floating]) -> Conditions:
    """The conditions `feature > value`, which a missing value fails."""
    count = len(features)
    kinds = np.full(count, Kind.ABOVE, np.uint8)
    return Conditions(
        features.astype(np.int32), kinds, values.astype(np.float32), np.zeros(count, bool)
    )


def bias_and_origin(
    task: Task, offset: NDArray[np.float64], unit: NDArray[np.float32]
) -> tuple[NDArray[np.int32], NDArray[np.float64]]:
    """A constant in the scores, as a Forest holds it: only values have an origin."""
    origin = np.where(task == Task.VALUES, offset, 0)  # -0.0 would cost bytes
    return ((offset - origin) / unit).round().astype(np.int32), origin


def rescaled(forest: Forest, origin: NDArray[np.float64], unit: NDArray[np.float64]) -> Forest:
    """The forest whose values are `origin + unit * v`, where this one gives `v`."""
    step = (unit * forest.unit).astype(np.float32).clip(min=np.finfo(np.float32).tiny)
    return replace(forest, origin=origin + unit * forest.origin, unit=step)


def to_numpy(parameter: Tensor) -> NDArray[np.float64]:
    return parameter.detach().cpu().double().numpy()


def hard_trees(
    task: Task, parameters: tuple[Tensor, Tensor, Tensor, Tensor], grid: LeafGrid | None
) -> HardTrees:
    """`parameters` are the selection, negate, boundary and leaves."""
    if not all(p.isfinite().all() for p in parameters):
        raise ValueError("the layer's parameters are not all finite; its training has diverged")
    selection, negate, boundary, leaves = parameters
    chosen = np.ascontiguousarray(selection.argmax(-1).cpu().numpy(), np.int32)
    rounded = _in_bytes(task, leaves) if grid is None else _on_grid(grid, leaves)
    return HardTrees(task, chosen, to_numpy(negate) > 0, to_numpy(boundary) > 0, rounded)


def heap_children(nodes: int) -> NDArray[np.int32]:
    children = np.arange(1, 2 * nodes + 1, dtype=np.int32).reshape(nodes, 2)
    return np.where(children < nodes, children, ~(children - nodes))


def _on_grid(grid: LeafGrid, leaves: Tensor) -> Leaves:
    grid, leaves = copy.deepcopy(grid), leaves.detach().clone()
    grid.follow(leaves, 1)
    steps, origin = to_numpy(grid.step).ravel(), to_numpy(grid.origin).sum((0, 1))
    unit = steps.max() / MOST_SCALE
    scales = (steps / unit).round().astype(np.int32)
    # Leaves that are all but equal have a unit so small that the bias would overflow.
    coarser = max(1, np.abs(origin).max() / unit / 2**24)
    levels = (to_numpy(grid.levels(leaves)) / coarser).round().astype(np.int32)
    units = np.full(len(origin), unit * coarser, np.float32)
    return Leaves(levels, scales, units, origin, grid.lowest, grid.highest)


def _in_bytes(task: Task, parameter: Tensor) -> Leaves:
    """Leaves that were not trained to be rounded get 8 bits, which span each tree's range."""
    leaves = to_numpy(scores(parameter.double(), task == Task.CLASSES))
    trees, _, outputs = leaves.shape
    origin, lowest, highest = np.zeros(outputs), -127, 127
    if task == Task.CLASSES and outputs > 1:
        leaves, lowest, highest = leaves - leaves.max(-1, keepdims=True), -255, 0
    elif task == Task.VALUES:
        centre = (leaves.max(1, keepdims=True) + leaves.min(1, keepdims=True)) / 2
        leaves, origin = leaves - centre, centre.sum((0, 1))
    size = np.abs(leaves).max(1) / -lowest + 1e-30
    widest = size.max(0) if task == Task.VALUES else np.full(outputs, size.max())
    unit = (widest / (MOST_SCALE if trees > 1 else 1)).astype(np.float32)
    scales = np.ceil((size / unit).max(1) - 1e-4).clip(min=1).astype(np.int32)
    steps = leaves / (scales[:, None, None] * unit)
    levels = steps.round()
    if trees == 1 and task != Task.VALUES:  # one leaf decides, so rounding must not make a tie
        levels = np.where(levels == 0, np.sign(steps), levels)
    return Leaves(levels.astype(np.int32), scales, unit, origin, lowest, highest)
