"""Validation rows for windows that may have been cut from longer recordings."""

from collections import deque
from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse import csgraph

from treeattn.tabular.dataset import Indices
from treeattn.tabular.holdout import MAX_ROWS, MIN_TABLE, SHARE, TOO_FEW, Holdout

_FEWEST_SHARED = 4  # samples; fewer can be alike by chance
_STRETCHES = 3  # that are held out of each class
_ODD = np.uint64(0x9E3779B97F4A7C15)


def hold_out_stretches(
    X: np.ndarray, indices: Indices, classes: np.ndarray | None, random: np.random.Generator
) -> Holdout:
    """Long runs of each class's windows. Windows that share samples with those are set aside."""
    kinds, graph = overlaps(X)
    kinds = kinds[indices]
    order = _along_recordings(kinds, graph)
    strata = pd.Series(0, order) if classes is None else pd.Series(classes[indices[order]], order)
    sizes = strata.groupby(strata).transform("size")
    along = (strata.groupby(strata).cumcount() + 0.5) / sizes
    share, held = min(SHARE, MAX_ROWS / len(indices)), np.zeros(len(indices), bool)
    # Several stretches of a small class would each be a window or two.
    stretches = (sizes * share // 20).clip(1, _STRETCHES)
    held[order] = ((along * stretches + random.random()) % 1 < share) & (sizes * share >= 1)
    beside = (graph @ np.bincount(kinds, held, graph.shape[0]) > 0)[kinds] & ~held
    train = ~held & ~beside
    if len(indices) < MIN_TABLE or not held.any() or train.sum() < held.sum():
        return Holdout(random.permutation(indices), indices[:0], TOO_FEW)
    phrase = f"{held.sum():,} windows in long stretches, which share no samples with the others"
    parts = [random.permutation(indices[part]) for part in (train, held, beside)]
    again = partial(hold_out_stretches, X, indices, classes, random)
    return Holdout(parts[0], parts[1], phrase, parts[2], again=again)


def overlaps(X: np.ndarray) -> tuple[Indices, sparse.csr_array]:
    """A number for each window, which its copies share, and the graph of those that overlap.

    Two overlap if one ends as the other starts, wherever they stand in X. A window that never
    changes is silence, and a copy of nothing.
    """
    [(whole, _)] = deque(_hashes(X), maxlen=1)
    silent = (X.min(1) == X.max(1)).all(1)
    whole[silent] = np.flatnonzero(silent)
    _, firsts, kinds = np.unique(whole, return_index=True, return_inverse=True)
    pairs = [_matches(starts[firsts], ends[firsts]) for starts, ends in _hashes(X)]
    one, other = np.concatenate([np.tile(np.arange(len(firsts)), (2, 1)), *pairs], 1)
    graph = sparse.csr_array((np.ones(len(one)), (one, other)))
    return kinds, (graph + graph.T).tocsr()


def _hashes(X: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Of each window's first and last so many samples, up to all of them."""
    rows, time, channels = X.shape
    mixing = np.random.default_rng(0).integers(2**63, size=channels, dtype=np.uint64) * 2 + 1

    def sample(at: int) -> np.ndarray:
        bits = (X[:, at].astype(np.float32) + 0).view(np.uint32) @ mixing
        return bits ^ bits >> np.uint64(29)

    starts = ends = np.zeros(rows, np.uint64)
    power = np.ones(1, np.uint64)
    for length in range(1, time + 1):
        starts, ends = starts * _ODD + sample(length - 1), ends + sample(time - length) * power
        power = power * _ODD
        if length >= _FEWEST_SHARED:
            yield starts, ends


def _matches(starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Pairs of rows. Samples that many windows start or end with are silence, and no overlap."""
    (own, first, many), (other, last, often) = (
        np.unique(hashes, return_index=True, return_counts=True) for hashes in (starts, ends)
    )
    _, at, where = np.intersect1d(own, other, assume_unique=True, return_indices=True)
    rare = many[at] + often[where] <= 4
    return np.stack([first[at[rare]], last[where[rare]]])


def _along_recordings(kinds: Indices, graph: sparse.csr_array) -> Indices:
    """The given order, except that windows which overlap follow each other."""
    labels = csgraph.connected_components(graph, directed=False)[1][kinds]
    _, firsts, labels = np.unique(labels, return_index=True, return_inverse=True)
    places = np.argsort(csgraph.reverse_cuthill_mckee(graph, symmetric_mode=True))
    return np.lexsort((places[kinds], firsts[labels]))
