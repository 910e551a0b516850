"""From a layer's parameters to the hard trees that make each choice the likelier way."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from treeattn.model import Conditions, Forest, Kind, Projection, Task, Tree

TASKS = {"classes": Task.CLASSES, "bits": Task.BITS, "values": Task.VALUES}
MOST_SCALE = 63


def above(features: NDArray[np.integer], values: NDArray[np.floating]) -> Conditions:
    """The conditions `feature > value`, which a missing value fails."""
    count = len(features)
    kinds = np.full(count, Kind.ABOVE, np.uint8)
    return Conditions(
        features.astype(np.int32), kinds, values.astype(np.float32), np.zeros(count, bool)
    )


def to_numpy(parameter: Tensor) -> NDArray[np.float64]:
    return parameter.detach().cpu().double().numpy()


def hard_forest(
    task: Task,
    parameters: tuple[Tensor, Tensor, Tensor, Tensor],
    n_columns: int,
    conditions: Conditions,
    projection: Projection | None = None,
) -> Forest:
    """`parameters` are the selection, negate, boundary and leaves; input i is condition i."""
    if not all(p.isfinite().all() for p in parameters):
        raise ValueError("the layer's parameters are not all finite; its training has diverged")
    selection, negate, boundary, leaves = parameters
    chosen = selection.argmax(-1).cpu().numpy().astype(np.int32)
    integers, scales, bias, unit, origin = _round_leaves(task, to_numpy(leaves))
    children = heap_children(chosen.shape[1])
    parts = zip(chosen, to_numpy(negate) > 0, to_numpy(boundary) > 0, integers, scales, strict=True)
    trees = tuple(Tree(children, c, n, b, leaf, int(scale)) for c, n, b, leaf, scale in parts)
    return Forest(task, n_columns, conditions, trees, bias, unit, origin, projection)


def heap_children(nodes: int) -> NDArray[np.int32]:
    children = np.arange(1, 2 * nodes + 1, dtype=np.int32).reshape(nodes, 2)
    return np.where(children < nodes, children, ~(children - nodes))


def _round_leaves(task: Task, leaves: NDArray[np.float64]) -> tuple[NDArray, ...]:
    """Leaves `[T, L, V]` as 8-bit integers, with each tree's scale, the bias, unit and origin."""
    trees, _, outputs = leaves.shape
    origin = np.zeros(outputs)
    if task == Task.CLASSES:
        top = leaves.max(-1, keepdims=True)
        leaves = leaves[..., 1:] - leaves[..., :1] if outputs == 2 else leaves - top
        origin = origin[: leaves.shape[-1]]
    elif task == Task.VALUES:
        centre = (leaves.max(1, keepdims=True) + leaves.min(1, keepdims=True)) / 2
        leaves, origin = leaves - centre, centre.sum((0, 1))
    relative = task == Task.CLASSES and outputs > 2  # all at or below zero, so 255 steps fit
    size = np.abs(leaves).max(1) / (255 if relative else 127) + 1e-30
    widest = size.max(0) if task == Task.VALUES else np.full(len(origin), size.max())
    unit = (widest / (MOST_SCALE if trees > 1 else 1)).astype(np.float32)
    scales = np.ceil((size / unit).max(1) - 1e-4).clip(min=1)
    steps = leaves / (scales[:, None, None] * unit)
    integers = steps.round()
    if trees == 1 and task != Task.VALUES:  # one leaf decides, so rounding must not make a tie
        integers = np.where(integers == 0, np.sign(steps), integers)
    return integers.astype(np.int32), scales, np.zeros(len(origin), np.int32), unit, origin
