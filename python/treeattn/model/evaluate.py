"""What a model computes, in plain NumPy. Every engine and export is tested against this."""

import numpy as np
from numpy.typing import NDArray

from treeattn.model.filters import SAMPLES, Filters
from treeattn.model.forest import (
    FULL_GAIN,
    RAMP_TOP,
    Activation,
    Conditions,
    Forest,
    Kind,
    Linear,
    Task,
)
from treeattn.model.stages import Network, Pool, Shape, Stage

Integers = NDArray[np.int64]
Given = dict[int, Integers] | None  # values to put in place of some stages' own


def scores(network: Network, rows: NDArray[np.float32], given: Given = None) -> Integers:
    """The integer scores [rows, outputs]."""
    pairs = zip(network.stages, activations(network, rows, given), strict=True)
    added = [values.transpose(0, 3, 1, 2) for stage, values in pairs if stage.adds]
    return np.sum([values.reshape(len(rows), len(network.unit)) for values in added], 0)


@np.errstate(under="ignore")
def expectations(task: Task, values: np.ndarray) -> np.ndarray:
    """The probabilities that logits stand for; or else the values themselves."""
    if task is Task.VALUES:
        return values
    if task is Task.BITS:
        odds = np.exp(-abs(values))
        return np.where(values > 0, 1, odds) / (1 + odds)
    if values.shape[1] == 1:
        return expectations(Task.BITS, np.hstack([-values, values]))
    odds = np.exp(values - values.max(axis=1, keepdims=True))
    return odds / odds.sum(axis=1, keepdims=True)


def activations(network: Network, rows: NDArray[np.float32], given: Given = None) -> list[Integers]:
    """Each stage's values [rows, height, width, channels]."""
    results: list[Integers] = []
    for stage, source, shape in network.sources():
        x = windows(stage, as_map(network, rows) if source is None else results[source])
        values: np.ndarray
        if isinstance(stage.operation, Pool):
            values = pool(stage.operation, x)
        elif isinstance(stage.operation, Linear):
            values = project(stage.operation, x)
        elif isinstance(stage.operation, Filters):
            values = filtered(stage.operation, x)
        else:
            values = forest_scores(stage.operation, x.reshape(len(x), stage.operation.n_columns))
        values = values.astype(np.int64).reshape(len(rows), *stage.target(shape))
        results.append((given or {}).get(len(results), values))
    return results


def as_map(network: Network, rows: NDArray[np.float32]) -> NDArray[np.float32]:
    height, width, channels = network.shape
    if network.planar:
        return rows.reshape(len(rows), channels, height, width).transpose(0, 2, 3, 1)
    return rows.reshape(len(rows), height, width, channels)


def windows(stage: Stage, x: np.ndarray) -> NDArray[np.float32]:
    """[rows * positions, taps, channels], with NaN for padding. float32 holds all values."""
    down, across = stage.axes(Shape(*x.shape[1:]))
    padded = np.pad(x.astype(np.float32), [(0, 0), (0, 1), (0, 1), (0, 0)], constant_values=np.nan)
    taken = padded[:, down.places(x.shape[1])[:, None, :, None], across.places(x.shape[2])[:, None]]
    return taken.reshape(-1, down.size * across.size, x.shape[3])


def pool(kind: Pool, x: NDArray[np.float32]) -> NDArray[np.float64]:
    if kind is Pool.MAX:
        return np.nan_to_num(np.asarray(np.fmax.reduce(x, 1)))
    sums, counts = np.nan_to_num(x).astype(np.float64).sum(1), (~np.isnan(x)).sum(1)
    return sums if kind is Pool.SUM else np.trunc(sums / counts.clip(min=1))


def filtered(filters: Filters, x: NDArray[np.float32]) -> Integers:
    """[rows, channels, filters], from windows [rows, taps, channels]."""
    steps = np.floor(x * np.exp2(filters.exponent.astype(np.float64))) - filters.offset
    samples = np.nan_to_num(steps.clip(SAMPLES.min, SAMPLES.max)).transpose(0, 2, 1)
    weights = np.stack([each.weights(x.shape[1]) for each in filters.bank], 1)
    sums, shifts = (samples @ weights).astype(np.int64), [each.shift for each in filters.bank]
    return np.where([each.is_band for each in filters.bank], abs(sums) >> shifts, sums)


def levels(linear: Linear, x: NDArray[np.float32]) -> NDArray[np.int8]:
    """The integers [..., inputs] that a Linear weighs, from values [..., columns]."""
    steps = (
        np.floor(x[..., linear.columns] * np.exp2(linear.exponent.astype(np.float64)))
        - linear.offset
    )
    if linear.gain is not None:
        steps = np.floor(steps.clip(-32767, 32767) * linear.gain / FULL_GAIN)
    return np.where(np.isnan(steps), linear.fill, steps.clip(-127, 127)).astype(np.int8)


def project(linear: Linear | None, x: NDArray[np.float32]) -> NDArray[np.int32]:
    """A Linear's outputs [rows, outputs], from [rows, columns] or [rows, taps, columns]."""
    if linear is None:
        return np.zeros((len(x), 0), np.int32)
    weighed = levels(linear, x).reshape(len(x), linear.weights.shape[1])
    sums = weighed @ linear.weights.T.astype(np.float64)  # exact: whole numbers below 2**53
    sums = (sums.astype(np.int32) + linear.bias) >> linear.shift
    if linear.activation == Activation.RELU:
        return sums.clip(min=0)
    return abs(sums) if linear.activation == Activation.ABSOLUTE else sums


def features(projection: Linear | None, rows: NDArray[np.float32]) -> NDArray[np.float64]:
    """The columns, and then the projections."""
    return np.hstack([rows, project(projection, rows)], dtype=np.float64)


def truths(
    conditions: Conditions, projection: Linear | None, rows: NDArray[np.float32]
) -> NDArray[np.bool_]:
    """Whether each condition holds, [rows, conditions]."""
    x = features(projection, rows)[:, conditions.feature]
    above = np.where(np.isnan(x), conditions.if_missing, x > conditions.value)
    others = np.where(conditions.kind == Kind.EQUALS, x == conditions.value, np.isnan(x))
    return np.where(conditions.kind == Kind.ABOVE, above, others)


def leaves(forest: Forest, rows: NDArray[np.float32]) -> NDArray[np.int32]:
    """The leaf that each row reaches in each tree."""
    held = truths(forest.conditions, forest.projection, rows)
    reached = np.zeros((len(rows), len(forest.trees)), np.int32)
    for at, tree in zip(reached.T, forest.trees, strict=True):
        at[:] = 0 if len(tree.children) else ~0
        while len(inner := np.flatnonzero(at >= 0)):
            node, right = at[inner], np.ones(len(inner), bool)
            for k in reversed(range(tree.condition.shape[1])):
                z = held[inner, tree.condition[node, k]] ^ tree.negate[node, k]
                chained = np.where(tree.boundary[node, k], z & right, z | right)
                right = chained | (tree.condition[node, k] < 0)
            at[inner] = tree.children[node, right.astype(int)]
    return ~reached


def heights(forest: Forest, rows: NDArray[np.float32]) -> NDArray[np.int32]:
    """Of the ramps, [rows, ramps]."""
    return project(forest.projection, rows)[:, : forest.n_ramps].clip(0, RAMP_TOP)


def forest_scores(forest: Forest, rows: NDArray[np.float32]) -> Integers:
    pairs = zip(forest.trees, leaves(forest, rows).T, strict=True)
    added = (tree.scale * tree.leaves[at].astype(np.int64) for tree, at in pairs)
    return sum(added, forest.bias + heights(forest, rows) @ forest.slopes)
