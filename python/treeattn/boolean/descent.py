"""The gradient descent that every fit of a Boolean function starts with."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from treeattn.boolean.bit_trees import CERTAIN
from treeattn.boolean.context import Context
from treeattn.boolean.features import Features
from treeattn.boolean.report import Result, Stage
from treeattn.hardening.trees import hard_forest, to_numpy
from treeattn.io.function import BooleanFunction
from treeattn.model import Forest
from treeattn.model.forest import settled
from treeattn.nn.thresholds import Thresholds
from treeattn.nn.tree_attention import TreeAttention
from treeattn.train.history import History
from treeattn.train.trainer import Trainer, shuffled

_TREE_STEPS, _FOREST_STEPS, _SUM_STEPS = 400, 800, 1600
_BATCH = 256
_FLOATS: dict[str, Any] = {"device": "cpu", "dtype": torch.float32}  # whatever the defaults are
_DEPTH = 6
_FORESTS = ((40, 4), (20, 4), (20, 3), (10, 3), (5, 3))  # trees and depth, largest first
_LEAF_LEVELS = 7  # on either side of zero
_SUMS, _CUTS = 8, 5
_SUM_PACE = 6  # weights that start this much smaller than usual turn that much faster


def descend_tree(function: BooleanFunction, features: Features, context: Context) -> Result:
    """One hardened tree, whose condition i is feature i."""
    context.announce(f"gradient descent on {features.name}")
    width, n_outputs = len(features.feature), function.shape[1]
    layer = _layer(context, width, n_outputs, depth=min(width + 2, _DEPTH))
    history = _train(
        nn.Identity(), layer, features.read(function.inputs), function, _TREE_STEPS, context
    )
    return _result(_harden(layer, features), "one tree", function, history)


def descend_forest(function: BooleanFunction, context: Context) -> Result | None:
    """The largest forest that the budget holds, if it holds any."""
    features = Features.of_inputs(function.shape[0])
    for trees, depth in _FORESTS:
        layer = _layer(context, *function.shape, trees=trees, depth=depth)
        if not context.budget.holds(_coarsen(_harden(layer, features))):
            continue
        context.announce(f"gradient descent on {trees} trees")
        history = _train(nn.Identity(), layer, function.inputs, function, _FOREST_STEPS, context)
        forest = _coarsen(_harden(layer, features))
        if context.budget.holds(forest):
            return _result(forest, f"{trees} trees of depth {depth}", function, history)
    return None


def learn_sums(
    function: BooleanFunction, inputs: Features, context: Context
) -> tuple[NDArray, NDArray]:
    """The weights and cuts for `Features.with_sums`, learned through trees that read the sums."""
    context.announce("gradient descent on sums of inputs")
    signs = inputs.read(function.inputs).astype(np.float32) * 2 - 1
    linear, thresholds = _linear(context, signs.shape[1]), Thresholds(_SUMS, _CUTS, **_FLOATS)
    with torch.no_grad():
        linear.weight /= _SUM_PACE
    thresholds.calibrate(linear(torch.from_numpy(signs[:: 1 + len(signs) // 4096])))
    shape = {"depth": 3, "trees": 4, "slots": 2}
    layer = _layer(context, thresholds.out_features, function.shape[1], **shape)
    _train(nn.Sequential(linear, thresholds), layer, signs, function, _SUM_STEPS, context)
    return to_numpy(linear.weight), to_numpy(thresholds.values() - linear.bias[:, None])


def _generator(context: Context) -> torch.Generator:
    return torch.Generator().manual_seed(context.seed())


def _layer(context: Context, inputs: int, outputs: int, **shape: Any) -> TreeAttention:
    return TreeAttention(inputs, outputs, **shape, **_FLOATS, generator=_generator(context))


def _linear(context: Context, width: int) -> nn.Linear:
    """Drawn as torch draws it, but not from the global state, which other threads share."""
    linear, generator = (
        nn.Linear(width, _SUMS, device="meta", dtype=torch.float32),
        _generator(context),
    )
    for parameter in linear.to_empty(device="cpu").parameters():
        nn.init.uniform_(parameter, -(width**-0.5), width**-0.5, generator)
    return linear


def _train(
    front: nn.Module,
    layer: TreeAttention,
    inputs: NDArray,
    function: BooleanFunction,
    steps: int,
    context: Context,
) -> History:
    rows = function.care.any(axis=1)
    x, y = torch.from_numpy(inputs[rows]), torch.from_numpy(function.targets[rows])
    batches = shuffled(len(x), _BATCH, _generator(context))
    trainer = Trainer(nn.Sequential(front, layer), math.ceil(context.effort * steps))
    trainer.run(lambda batch: layer.loss(front(x[batch]), y[batch]), batches)
    return trainer.history


def _harden(layer: TreeAttention, features: Features) -> Forest:
    return settled(hard_forest(layer, features.n_inputs, features.conditions, features.projection))


def _coarsen(forest: Forest) -> Forest:
    """Rounds the leaves to a few levels on one scale, which keeps a circuit's adders small."""
    scores = [tree.scale * tree.leaves for tree in forest.trees]
    step = max(np.abs(scores).max(), 1) / (_LEAF_LEVELS + 0.4)
    trees = tuple(
        replace(tree, leaves=np.round(own / step).astype(np.int32), scale=1)
        for tree, own in zip(forest.trees, scores, strict=True)
    )
    bias = np.round(forest.bias / step).astype(np.int32)
    return replace(forest, trees=trees, bias=bias, unit=np.full_like(forest.unit, CERTAIN))


def _result(forest: Forest, method: str, function: BooleanFunction, history: History) -> Result:
    return Result(forest, method, (Stage.of("gradient descent", forest, function),), history)
