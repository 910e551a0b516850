"""Several forests as one, whose scores are a weighted sum of theirs."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from treeattn.model import Conditions, Forest, Linear
from treeattn.model.forest import settled

_MAX_SCALE = 255
_MIN_SCALE = 8  # so that rounding a tree's scale changes it little


def blend(forests: Sequence[Forest], weights: Sequence[float] | np.ndarray) -> Forest:
    """Only the first may have ramps. All read a column alike, and each has one unit."""
    first, units = forests[0], [w * float(f.unit[0]) for f, w in zip(forests, weights, strict=True)]
    steps = [unit * tree.scale for f, unit in zip(forests, units, strict=True) for tree in f.trees]
    unit = max(min(steps) / _MIN_SCALE, max(steps) / _MAX_SCALE) if steps else units[0]
    if (ramps := first.ramps) is not None:
        scale = min(max(int(units[0] * ramps.scale / unit), 1), _MAX_SCALE)
        unit, ramps = units[0] * ramps.scale / scale, replace(ramps, scale=scale)

    trees, features, earlier, start = [], [], 0, 0
    for forest, own in zip(forests, units, strict=True):
        for tree in forest.trees:
            times = math.ceil(own * tree.scale / unit / (_MAX_SCALE + 0.49))
            scale = max(round(own * tree.scale / unit / times), 1)
            condition = (tree.condition + start * (tree.condition >= 0)).astype(np.int32)
            trees.append(
                replace(tree, condition=condition, leaves=times * tree.leaves, scale=scale)
            )
        feature = forest.conditions.feature
        features.append(np.where(feature < first.n_columns, feature, feature + earlier))
        start += len(feature)
        earlier += 0 if forest.projection is None else len(forest.projection.bias)
    others = (
        np.concatenate([vars(forest.conditions)[name] for forest in forests])
        for name in ("kind", "value", "if_missing")
    )
    constants = [forest.origin + forest.unit * forest.bias for forest in forests]
    whole = Forest(
        first.task,
        first.n_columns,
        Conditions(np.concatenate(features), *others),
        tuple(trees),
        0 * first.bias,
        np.full_like(first.unit, unit),
        np.dot(weights, constants),
        stacked([forest.projection for forest in forests if forest.projection]),
        ramps,
    )
    return settled(whole)


def stacked(projections: Sequence[Linear]) -> Linear | None:
    """The outputs of all, which read a column alike."""
    if not projections:
        return None
    fields = ("columns", "exponent", "offset", "fill", "bias", "shift")
    every: dict[str, Any] = {
        name: np.concatenate([vars(p)[name] for p in projections]) for name in fields
    }
    columns, firsts = np.unique(every["columns"], return_index=True)
    blocks = [np.zeros((len(p.bias), len(columns)), np.int8) for p in projections]
    for block, p in zip(blocks, projections, strict=True):
        block[:, np.searchsorted(columns, p.columns)] = p.weights
    inputs = {name: every[name][firsts] for name in fields[:4]}
    return Linear(**every | inputs, weights=np.vstack(blocks))


def reading_only(inputs: Linear, kept: np.ndarray) -> Linear:
    """Some of the inputs of a Linear that has no outputs yet."""
    return Linear.reading(
        inputs.columns[kept], inputs.exponent[kept], inputs.offset[kept], inputs.fill[kept]
    )
