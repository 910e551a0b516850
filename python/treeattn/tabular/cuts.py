"""Where to cut a column of numbers: at its quantiles, and where the target changes."""

import numpy as np
from numpy.typing import NDArray
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

# A cut may move past this share of the rows between it and its neighbours, to a rounder number.
_SLACK = 0.1


def splits(
    ranks: NDArray[np.intp], target: np.ndarray, weight: np.ndarray | None, most: int
) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
    """The ranks after which a tree on this column alone splits, and the gain of each split.

    `target` is class indices `[rows]`, or real numbers `[rows, V]` of unit variance.
    """
    size = {"max_leaf_nodes": most + 1, "min_samples_leaf": 2, "random_state": 0}
    if target.ndim == 1:
        learner = DecisionTreeClassifier(criterion="entropy", **size)
    else:
        learner = DecisionTreeRegressor(**size)
    tree = learner.fit(ranks[:, None].astype(np.float32), target, weight, check_input=False).tree_
    inner = tree.children_left >= 0
    mass = tree.impurity * tree.weighted_n_node_samples / tree.weighted_n_node_samples[0]
    gains = mass - mass[tree.children_left] - mass[tree.children_right]
    return tree.threshold[inner].astype(np.intp), gains[inner]


def with_quantiles(chosen: NDArray[np.intp], counts: NDArray[np.intp], total: int) -> NDArray:
    """`chosen` and further ranks, up to `total`, each of which halves the fullest bin left.

    `counts` holds the number of rows of each rank.
    """
    if total >= len(counts) - 1:
        return np.arange(len(counts) - 1)
    below = np.concatenate([[0], counts.cumsum()])
    edges = np.unique(np.concatenate([[0], chosen + 1, [len(counts)]]))
    while len(edges) - 2 < total:
        low, high = edges[:-1], edges[1:]
        middle = (below[low] + below[high]) / 2
        after = np.searchsorted(below, middle)
        after = (after - (middle - below[after - 1] < below[after] - middle)).clip(
            low + 1, high - 1
        )
        parted = (below[after] - below[low]) * (below[high] - below[after]) * (high - low > 1)
        best = np.argmax(parted / (below[high] - below[low]))
        edges = np.insert(edges, best + 1, after[best])
    return edges[1:-1] - 1


def thresholds(
    distinct: NDArray[np.float32], counts: NDArray[np.intp], ranks: NDArray[np.intp]
) -> NDArray[np.float32]:
    """A number of few binary digits, which is cheap to store, near each of ascending `ranks`."""
    through = counts.cumsum()
    sizes = np.diff(through[ranks], prepend=0, append=through[-1])
    slack = _SLACK * np.minimum(sizes[:-1], sizes[1:])
    first = np.searchsorted(through, through[ranks] - slack)
    last = np.searchsorted(through, through[ranks] + slack, side="right")
    limit = np.finfo(np.float32).max
    low, high = distinct[first].clip(-limit, limit), distinct[last].clip(-limit, limit)
    gap = np.maximum(high.astype(np.float64) - low, 1e-200)
    step = np.exp2(np.ceil(np.log2(gap / 2)))
    coarse, fine = (np.ceil((low + gap / 4) / s) * s for s in (step, step / 2))
    values = np.where(coarse <= high - gap / 4, coarse, fine).astype(np.float32)
    return np.where(values < high, values, distinct[first])
