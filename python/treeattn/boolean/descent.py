"""The gradient descent that every fit of a Boolean function starts with."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np
import torch
from torch import nn

from treeattn.boolean.features import Features
from treeattn.boolean.job import Job
from treeattn.boolean.report import Result, Stage
from treeattn.data.function import BooleanFunction
from treeattn.hard_trees import to_numpy
from treeattn.layer import TreeAttention
from treeattn.model import Forest
from treeattn.thresholds import Thresholds
from treeattn.training.history import History
from treeattn.training.loop import fit

Module = TypeVar("Module", bound=nn.Module)

_STEPS = 800
_DEPTH = 6
_FORESTS = ((40, 4), (20, 4), (20, 3), (10, 3), (5, 3))  # trees and depth, largest first
_LEAF_LEVELS = 7  # on either side of zero
_SUMS, _CUTS = 8, 5


def descend_tree(function: BooleanFunction, features: Features, job: Job) -> Result:
    """One hardened tree, whose condition i is feature i."""
    job.announce(f"gradient descent on {features.name}")
    width, n_outputs = len(features.feature), function.shape[1]
    layer = _seeded(lambda: TreeAttention(width, n_outputs, depth=min(width + 2, _DEPTH)), job)
    history = _train(layer, features.read(function.inputs), function, job)
    return _result(_harden(layer, features), "one tree", function, history)


def descend_forest(function: BooleanFunction, job: Job) -> Result | None:
    """The largest forest that the budget holds, if it holds any."""
    features = Features.of_inputs(function.shape[0])
    for trees, depth in _FORESTS:
        layer = _seeded(partial(TreeAttention, *function.shape, trees=trees, depth=depth), job)
        if not job.budget.holds(_coarsen(_harden(layer, features))):
            continue
        job.announce(f"gradient descent on {trees} trees")
        history = _train(layer, function.inputs, function, job)
        forest = _coarsen(_harden(layer, features))
        if job.budget.holds(forest):
            return _result(forest, f"{trees} trees of depth {depth}", function, history)
    return None


def learn_sums(function: BooleanFunction, inputs: Features, job: Job) -> Features:
    """Adds thresholds on weighted sums of `inputs`, learned through the trees that read them."""
    job.announce("gradient descent on sums of inputs")

    def build() -> nn.Sequential:
        trees = TreeAttention(_SUMS * _CUTS, function.shape[1], depth=3, trees=4, slots=2)
        return nn.Sequential(nn.Linear(len(inputs.feature), _SUMS), Thresholds(_SUMS, _CUTS), trees)

    network = _seeded(build, job)
    _train(network, inputs.read(function.inputs).astype(np.float32) * 2 - 1, function, job)
    linear, thresholds, _ = network
    weights, bias = to_numpy(linear.weight), to_numpy(linear.bias)
    return inputs.with_sums(weights, to_numpy(thresholds.values()) - bias[:, None])


def _seeded(build: Callable[[], Module], job: Job) -> Module:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(job.random.integers(2**31)))
        return build()


def _train(module: nn.Module, x: np.ndarray, function: BooleanFunction, job: Job) -> History:
    rows = function.care.any(axis=1)
    y = np.where(function.care, function.outputs, np.float32("nan"))
    steps, seed = math.ceil(job.effort * _STEPS), int(job.random.integers(2**31))
    x_rows, y_rows = torch.from_numpy(x[rows]), torch.from_numpy(y[rows])
    return fit(module, x_rows, y_rows, steps=steps, seed=seed, progress=False)


def _harden(layer: TreeAttention, features: Features) -> Forest:
    return layer.hard_forest(features.n_inputs, features.conditions, features.projection)


def _coarsen(forest: Forest) -> Forest:
    """Rounds the leaves to a few levels on one scale, which keeps a circuit's adders small."""
    scores = [tree.scale * tree.leaves for tree in forest.trees]
    step = max(np.abs(scores).max(), 1) / (_LEAF_LEVELS + 0.4)
    trees = tuple(
        replace(tree, leaves=np.round(own / step).astype(np.int32), scale=1)
        for tree, own in zip(forest.trees, scores, strict=True)
    )
    bias = np.round(forest.bias / step).astype(np.int32)
    return replace(forest, trees=trees, bias=bias, unit=(forest.unit * step).astype(np.float32))


def _result(forest: Forest, method: str, function: BooleanFunction, history: History) -> Result:
    return Result(forest, method, (Stage.of("gradient descent", forest, function),), history)
