"""Random forests and rows for the tests of inference, and a slow, plain walk to check them by."""

import math
from dataclasses import replace
from fractions import Fraction

import numpy as np
from hypothesis import strategies as st

from treeattn.model import Conditions, Forest, Kind, Linear, Ramps, Task, Tree

EXTREMES = np.array([0.0, -0.0, 1e-45, -1e-45, 1e-30, 3.4028235e38, -3e38, np.inf, -np.inf], "f4")


def random_tree(rng, n_conditions, outputs, depth, slots, bits, prune=0.0, ragged=False):
    children, depths, n_leaves = [], [0] if depth else [], 0 if depth else 1
    for level in depths:
        pair = []
        for _ in range(2):
            if level + 1 < depth and rng.random() >= prune:
                pair.append(len(depths))
                depths.append(level + 1)
            else:
                pair.append(~n_leaves)
                n_leaves += 1
        children.append(pair)
    shape = (len(children), slots)
    condition = rng.integers(n_conditions, size=shape, dtype=np.int32)
    boundary = rng.random(shape) < 0.5
    if ragged:
        condition[np.arange(slots) >= rng.integers(1, slots + 1, (len(children), 1))] = -1
    else:
        boundary[:, -1] = True
    half = 2 ** (bits - 1)
    return Tree(
        np.array(children, np.int32).reshape(-1, 2),
        condition,
        rng.random(shape) < 0.5,
        boundary,
        rng.integers(-half, half, (n_leaves, outputs), dtype=np.int32),
        int(rng.integers(1, 256 if bits < 12 else 9)),
    )


def random_values(rng, style, count):
    if style == "grid":
        return rng.integers(15, size=count).astype("f4") + 0.5
    values = (rng.normal(size=count) * 40).astype("f4")
    if style == "short":
        return (values.view("u4") & 0xFFFE0000).view("f4")
    return np.where(rng.random(count) < 0.3, rng.choice(EXTREMES, count), values)


def random_conditions(rng, columns, projections, count, style):
    feature = rng.integers(columns + projections, size=count, dtype=np.int32)
    projected, mixed = feature >= columns, style != "grid"
    kind = np.where(projected, 0, rng.choice(3, count, p=[0.8, 0.15, 0.05]) * mixed).astype("u1")
    value = random_values(rng, style, count)
    whole = projected | ((kind == Kind.EQUALS) & (rng.random(count) < 0.8))
    value[whole] = rng.integers(-300 if style == "wild" else 0, 15, whole.sum())
    return Conditions(feature, kind, value, (rng.random(count) < 0.5) & mixed)


def random_projection(rng, columns, projections, style, bits=4):
    wild, half = style == "wild", 128 if style == "wild" else 2 ** (bits - 1)
    used = np.flatnonzero((rng.random(columns) < 0.8) | (not wild)).astype(np.int32)
    exponents = [-128, -3, -1, 0, 0, 1, 1, 2, 20, 127] if wild else [0, 1]
    offsets = [-(2**24), -20, -1, 0, 0, 7, 2**24] if wild else [7, 8]
    shift = round(math.log2(half * math.sqrt(columns) * (1 if style == "grid" else 8)))
    return Linear(
        used,
        rng.choice(exponents, len(used)).astype(np.int8),
        rng.choice(offsets, len(used)).astype(np.int32),
        rng.integers(-127 if wild else 0, 128 if wild else 2, len(used), dtype=np.int8),
        rng.integers(-half, half, (projections, len(used)), dtype=np.int8),
        rng.integers(6 << shift, 8 << shift, projections, dtype=np.int32),
        rng.integers(0 if wild else shift, shift + 1, projections, dtype=np.uint8),
    )


def random_forest(
    seed=0, *, task=Task.CLASSES, columns=6, outputs=3, trees=5, depth=3, slots=3, bits=4,
    conditions=60, projections=0, style="short", prune=0.0, ragged=False, ramps=0, lone=False,
):  # fmt: skip
    """`style` is "grid" (thresholds shared by all columns), "short" mantissas, or "wild"."""
    rng = np.random.default_rng(seed)
    values = task is Task.VALUES
    shape = (conditions, outputs, depth, slots, bits, prune, ragged)
    forest = Forest(
        task,
        columns,
        random_conditions(rng, columns, projections, conditions, style),
        tuple(random_tree(rng, *shape) for _ in range(trees)),
        rng.integers(-100, 100, outputs, dtype=np.int32),
        (rng.random(outputs) + 0.1 if values else np.full(outputs, 0.002)).astype(np.float32),
        rng.normal(size=outputs) * 1e9 if values else np.zeros(outputs),
        random_projection(rng, columns, projections, style) if projections else None,
    )
    if lone:
        kept = [np.arange(outputs) == rng.integers(outputs) for _ in forest.trees]
        pairs = zip(forest.trees, kept, strict=True)
        forest = replace(forest, trees=tuple(replace(t, leaves=t.leaves * k) for t, k in pairs))
    if not (ramps := min(ramps, projections)):
        return forest
    half, p = 2 ** (min(bits, 8) - 1), forest.projection
    weights = rng.integers(-half, half, (ramps, outputs), dtype=np.int8)
    steeper = replace(p, shift=(p.shift.clip(min=4) - 4).astype("u1"), bias=p.bias // 8)
    return replace(forest, projection=steeper, ramps=Ramps(weights, int(rng.integers(1, 6))))


any_forest = st.builds(
    random_forest,
    st.integers(0, 1000),
    task=st.sampled_from(Task),
    columns=st.sampled_from([1, 3, 8, 17, 40, 70, 300]),
    outputs=st.sampled_from([1, 2, 3, 10, 26]),
    trees=st.integers(0, 9),
    depth=st.integers(0, 7),
    slots=st.integers(1, 6),
    bits=st.sampled_from([1, 2, 4, 8, 16]),
    conditions=st.sampled_from([1, 20, 700]),
    projections=st.sampled_from([0, 0, 1, 5, 19]),
    style=st.sampled_from(["grid", "short", "wild"]),
    prune=st.sampled_from([0.0, 0.1, 0.4]),
    ragged=st.booleans(),
    lone=st.sampled_from([False, False, True]),
    ramps=st.sampled_from([0, 0, 3, 19]),
)


def random_rows(forest, count, seed=0):
    """Values on the thresholds and one float either side, mixed with others, extremes and NaN."""
    rng = np.random.default_rng(seed)
    shape = (count, forest.n_columns)
    rows = np.where(
        rng.random(shape) < 0.5, rng.normal(size=shape) * 40, rng.integers(-2, 16, shape)
    ).astype("f4")
    for column in range(forest.n_columns):
        own = forest.conditions.value[forest.conditions.feature == column]
        with np.errstate(over="ignore"):
            edges = [
                own,
                np.nextafter(own, np.float32("inf")),
                np.nextafter(own, np.float32("-inf")),
            ]
        chosen = rng.random(count) < 0.4
        if len(own):
            rows[chosen, column] = rng.choice(np.concatenate(edges), chosen.sum())
    odd = rng.random(shape) < 0.1
    rows[odd] = rng.choice(np.append(EXTREMES, np.float32([np.nan, -np.nan] * 2)), odd.sum())
    return rows


def plain_projected(projection, row):
    if projection is None:
        return []
    levels = []
    parts = (projection.columns, projection.exponent, projection.offset, projection.fill)
    for column, exponent, offset, fill in zip(*(part.tolist() for part in parts), strict=True):
        x = row[column]
        if not math.isnan(x):
            exact = Fraction(max(-(2.0**200), min(2.0**200, x))) * Fraction(2) ** exponent
        levels.append(fill if math.isnan(x) else max(-127, min(127, math.floor(exact) - offset)))
    parts = (projection.weights, projection.bias, projection.shift)
    return [
        (sum(w * q for w, q in zip(weights, levels, strict=True)) + bias) >> shift
        for weights, bias, shift in zip(*(part.tolist() for part in parts), strict=True)
    ]


def plain_holds(conditions, index, features):
    x, value = features[conditions.feature[index]], float(conditions.value[index])
    if conditions.kind[index] == Kind.MISSING:
        return math.isnan(x)
    if conditions.kind[index] == Kind.EQUALS:
        return x == value
    return bool(conditions.if_missing[index]) if math.isnan(x) else x > value


def plain_leaf(tree, conditions, features):
    node = 0 if len(tree.children) else ~0
    while node >= 0:
        right = True
        for k in reversed(np.flatnonzero(tree.condition[node] >= 0)):
            z = plain_holds(conditions, tree.condition[node, k], features) != tree.negate[node, k]
            right = (z and right) if tree.boundary[node, k] else (z or right)
        node = tree.children[node, int(right)]
    return ~node


def plain_leaves(forest, rows):
    result = np.zeros((len(rows), len(forest.trees)), np.int64)
    for index, row in enumerate(rows.tolist()):
        features = row + plain_projected(forest.projection, row)
        result[index] = [plain_leaf(tree, forest.conditions, features) for tree in forest.trees]
    return result


def plain_scores(forest, rows):
    scores = np.tile(forest.bias.astype(np.int64), (len(rows), 1))
    for tree, reached in zip(forest.trees, plain_leaves(forest, rows).T, strict=True):
        scores += tree.scale * tree.leaves[reached].astype(np.int64)
    for own, row in zip(scores, rows.tolist() if forest.ramps else [], strict=False):
        mixes = plain_projected(forest.projection, row)
        for weights, mix in zip(forest.ramps.weights.astype(np.int64), mixes, strict=False):
            own += forest.ramps.scale * weights * max(0, min(127, mix))
    return scores


def assorted_forests():
    """Classifiers that between them use every part of the format and of the engines."""
    return [
        random_forest(1, columns=16, outputs=26, depth=4, projections=20, style="grid", bits=3),
        random_forest(2, outputs=1, trees=30, depth=2, conditions=150, ragged=True),
        random_forest(3, columns=19, depth=6, prune=0.3, projections=5, style="wild", bits=16),
        random_forest(4, columns=1, outputs=2, trees=2, slots=7, style="wild", bits=1),
        random_forest(5, trees=2, depth=0),
        random_forest(6, columns=90, trees=6, conditions=90, style="wild"),
        random_forest(7, columns=70, outputs=7, trees=0, projections=90, ramps=90, bits=6),
        random_forest(9, trees=12, bits=14, lone=True),
        random_forest(8, outputs=1, trees=3, slots=70, projections=9, ramps=5, ragged=True),
    ]


def rows_and_scores(forest, count, distinct=48):
    """Many rows with their plain scores, drawn from few so that the slow walk stays quick."""
    rows = random_rows(forest, distinct)
    drawn = np.random.default_rng(count).integers(distinct, size=count)
    return rows[drawn], plain_scores(forest, rows)[drawn]
