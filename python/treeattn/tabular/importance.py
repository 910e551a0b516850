"""How much a forest relies on each column."""

import numpy as np
from numpy.typing import NDArray

from treeattn.model import Forest, Model
from treeattn.model.evaluate import heights, levels


def importances(forest: Forest, rows: NDArray[np.float32]) -> NDArray[np.float64]:
    """Each column's share of the variance of the trees' and the ramps' scores over `rows`.

    A node's part of it is shared evenly by its slots, and a projection's by its inputs in
    proportion to their weighted deviations.
    """
    model = Model(forest)
    forest, reached = model.forest, model.leaves(rows)
    projection = forest.projection
    shares = np.zeros(forest.n_columns + (0 if projection is None else len(projection.bias)))
    for t, tree in enumerate(forest.trees):
        # Leaves come last and backwards, so that a child's number is its index.
        counts = np.bincount(reached[:, t], minlength=len(tree.leaves))
        counts = np.concatenate([np.zeros(len(tree.children)), counts[::-1]])
        points = np.zeros((len(counts), len(forest.unit)))
        points[len(tree.children) :] = tree.scale * tree.leaves[::-1]
        for node, children in reversed(list(enumerate(tree.children))):
            counts[node] = counts[children].sum()
            points[node] = counts[children] @ points[children] / max(counts[node], 1)
            parted = counts[children] @ np.square(points[children] - points[node]).sum(1)
            read = tree.condition[node][tree.condition[node] >= 0]
            np.add.at(shares, forest.conditions.feature[read], parted / max(len(read), 1))
    shares, mixes = shares[: forest.n_columns], shares[forest.n_columns :]
    mixes[: forest.n_ramps] += (
        len(rows) * heights(forest, rows).var(0) * np.square(forest.slopes).sum(1)
    )
    if projection is not None:
        pull = np.abs(projection.weights * levels(projection, rows).std(0))
        shares[projection.columns] += mixes @ (pull / (pull.sum(1, keepdims=True) + 1e-30))
    return shares / shares.sum() if shares.any() else shares
