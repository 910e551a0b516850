"""From a layer's parameters to the forest that makes each choice the likelier way."""

import copy
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from treeattn.model import Conditions, Forest, Linear, Network, Task
from treeattn.model.forest import above, complete_trees
from treeattn.nn.rounding import MAX_SCALE, LeafGrid, integer_scales, scores
from treeattn.nn.tree_attention import TreeAttention
from treeattn.nn.tree_conv import TreeConv

TASKS = {"classes": Task.CLASSES, "bits": Task.BITS, "values": Task.VALUES}
_CERTAIN = 40.0  # a logit whose doubt is far below a float32's precision


class _Leaves(NamedTuple):
    levels: NDArray[np.int32]  # [T, L, V]
    scales: NDArray[np.int32]  # [T]
    unit: NDArray[np.float32]  # [V]
    origin: NDArray[np.float64]  # [V]


def hard_forest(
    layer: TreeAttention,
    n_columns: int | None = None,
    conditions: Conditions | None = None,
    projection: Linear | None = None,
) -> Forest:
    """Complete trees in the layer's own units, whose condition i is its input i: by default a bit.

    The constant of the scores is still an unrounded `origin`; see `settled`.
    """
    if layer.leaf_kind == "classes" and layer.out_features == 1:
        raise ValueError("a layer of classes needs at least two of them to be hardened")
    if not all(p.isfinite().all() for p in layer.parameters()):
        raise ValueError("the layer's parameters are not all finite; its training has diverged")
    if n_columns is None or conditions is None:
        n_columns = layer.in_features
        conditions = above(np.arange(n_columns), np.full(n_columns, 0.5))
    task, chosen = TASKS[layer.leaf_kind], layer.selection().argmax(-1).cpu().numpy()
    leaves = _in_bytes(layer) if layer.grid is None else _on_grid(layer.grid, layer.leaves)
    signs = to_numpy(layer.negate) > 0, to_numpy(layer.boundary) > 0
    trees = complete_trees(chosen, *signs, leaves.levels, leaves.scales)
    bias = np.zeros(len(leaves.unit), np.int32)
    return Forest(task, n_columns, conditions, trees, bias, leaves.unit, leaves.origin, projection)


@torch.no_grad()
def certain(conv: TreeConv) -> TreeConv:
    """A copy in which every choice is made, so that the soft kernels give the hard trees' sums."""
    conv = copy.deepcopy(conv).eval().requires_grad_(False)
    conv._forward_hooks.clear()
    layer = conv.layer
    if layer.grid is not None:
        layer.grid.follow(layer.leaves, 1)
    chosen = layer.select.argmax(-1, keepdim=True)
    layer.select.zero_().scatter_(-1, chosen, _CERTAIN)
    for logits in (layer.negate, layer.boundary):
        logits.copy_(torch.where(logits > 0, _CERTAIN, -_CERTAIN))
    return conv


def leaf_range(layer: TreeAttention) -> tuple[int, int]:
    """The lowest and highest level of a hardened leaf."""
    if layer.grid is not None:
        return layer.grid.lowest, layer.grid.highest
    return (-255, 0) if layer.leaf_kind == "classes" and layer.out_features > 2 else (-127, 127)


def rescaled[Scored: (Forest, Network)](
    forest: Scored, origin: NDArray[np.float64], unit: NDArray[np.float64]
) -> Scored:
    """The forest whose values are `origin + unit * v`, where this one gives `v`."""
    step = (unit * forest.unit).astype(np.float32).clip(min=np.finfo(np.float32).tiny)
    return replace(forest, origin=origin + unit * forest.origin, unit=step)


def to_numpy(parameter: Tensor) -> NDArray[np.float64]:
    return parameter.detach().cpu().double().numpy()


def _on_grid(grid: LeafGrid, leaves: Tensor) -> _Leaves:
    grid, leaves = copy.deepcopy(grid), leaves.detach().clone()
    grid.follow(leaves, 1)
    steps, origin = to_numpy(grid.step).ravel(), to_numpy(grid.origin).sum((0, 1))
    scales, unit = integer_scales(steps)
    # Leaves that are all but equal have a unit so small that the bias would overflow.
    coarser = max(1, np.abs(origin).max() / unit / 2**24)
    levels = (to_numpy(grid.levels(leaves)) / coarser).round().astype(np.int32)
    units = np.full(len(origin), unit * coarser, np.float32)
    return _Leaves(levels, scales.astype(np.int32), units, origin)


def _in_bytes(layer: TreeAttention) -> _Leaves:
    """Leaves that were not trained to be rounded get 8 bits, which span each tree's range."""
    task, (lowest, _) = TASKS[layer.leaf_kind], leaf_range(layer)
    leaves = to_numpy(scores(layer.leaves.double(), task == Task.CLASSES))
    trees, _, outputs = leaves.shape
    origin = np.zeros(outputs)
    if task == Task.CLASSES and outputs > 1:
        leaves = leaves - leaves.max(-1, keepdims=True)
    elif task == Task.VALUES:
        centre = (leaves.max(1, keepdims=True) + leaves.min(1, keepdims=True)) / 2
        leaves, origin = leaves - centre, centre.sum((0, 1))
    size = np.abs(leaves).max(1) / -lowest + 1e-30
    widest = size.max(0) if task == Task.VALUES else np.full(outputs, size.max())
    unit = (widest / (MAX_SCALE if trees > 1 else 1)).astype(np.float32)
    scales = np.ceil((size / unit).max(1) - 1e-4).clip(min=1).astype(np.int32)
    steps = leaves / (scales[:, None, None] * unit)
    levels = steps.round()
    if trees == 1 and task != Task.VALUES:  # one leaf decides, so rounding must not make a tie
        levels = np.where(levels == 0, np.sign(steps), levels)
    return _Leaves(levels.astype(np.int32), scales, unit, origin)
