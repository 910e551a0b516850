"""treelite's trees as a Forest with the same questions, and leaves in steps too fine to matter."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from treeattn.conversion.sources import Source, refusal
from treeattn.model import Conditions, Forest, Kind, Task, Tree
from treeattn.model.forest import MAX_CHAIN, settled
from treeattn.table.inference import offset_for

_LEAF, _THRESHOLD, _BELOW = 0, 1, 2  # treelite's two types of node, and its operator <
_LOGIT_ERROR = 1.8e-3  # at most; a probability then moves by under half of that
_VALUE_ERROR = 1e-4  # at most, as a share of the deviation of the trees' sum
_VOTES = 2048  # that a tree shares out among the classes
_MAX_VALUES = 2**28  # in all leaves


class _Parsed(NamedTuple):
    """A tree's inner nodes in level order."""

    children: NDArray[np.int32]
    column: np.ndarray
    threshold: np.ndarray  # the highest value that goes left; NaN for a set
    missing_right: np.ndarray
    sets: dict[int, tuple[list[int], bool]]  # by node: the members, and whether they go right
    leaves: NDArray[np.float64]  # [leaves, V]


def exact_forest(source: Source) -> tuple[Forest, list[float]]:
    """And each column's offset."""
    header: Any = source.parsed.get_header_accessor().get_field
    task, votes = _task(source)
    outputs = int(header("num_class").sum())
    own = np.maximum(header("class_id"), header("target_id"))[: source.n_trees]
    parsed = [_parse(source, t, output, outputs) for t, output in enumerate(own)]
    if (values := outputs * sum(len(tree.leaves) for tree in parsed)) > _MAX_VALUES:
        raise refusal(f"a model of {values:,} leaf values; the limit is {_MAX_VALUES:,}")
    n_columns = source.parsed.num_feature
    conditions, offsets, numbers = _thresholds(parsed, n_columns, source)

    factor = source.factor or float(header("sigmoid_alpha")[0])
    share = 1 / np.bincount(own.clip(min=0)).max() if header("average_tree_output")[0] else 1
    leaves = [tree.leaves * (factor * share) for tree in parsed]
    origin = header("base_scores") * factor
    levels, unit = _votes(leaves) if votes else _levels(leaves, task, origin)
    listed: dict[tuple[int, Kind, float], int] = {}
    trees = tuple(
        _tree(*parts, listed, len(conditions.kind))
        for parts in zip(parsed, numbers, levels, strict=True)
    )
    more = np.reshape(list(listed), (-1, 3)).T
    pairs = zip(vars(conditions).values(), (*more, 0 * more[0]), strict=True)
    conditions = Conditions(*(np.append(old, new.astype(old.dtype)) for old, new in pairs))
    forest = Forest(task, n_columns, conditions, trees, np.zeros(outputs, np.int32), unit, origin)
    return settled(replace(forest, votes=votes)), offsets


def _task(source: Source) -> tuple[Task, bool]:
    """And whether the scores are votes."""
    header: Any = source.parsed.get_header_accessor().get_field
    link, several = header("postprocessor"), header("num_target")[0] > 1
    is_classifier = header("task_type")[0] in (0, 2) or source.labels is not None
    if link == "identity" and source.labels is None and "sqrt" not in source.objective:
        return Task.VALUES, False
    if link in ("sigmoid", "softmax", "identity_multiclass") and is_classifier:
        return Task.BITS if several else Task.CLASSES, link == "identity_multiclass"
    raise refusal(f"the objective {source.objective!r}, whose link a model does not have")


def _parse(source: Source, t: int, output: int, outputs: int) -> _Parsed:
    field: Any = source.parsed.get_tree_accessor(t).get_field
    kind, both = field("node_type"), np.stack([field("cleft"), field("cright")], 1)
    levels = [np.zeros(1, np.int32)]
    while len(levels[-1]):
        levels.append(both[levels[-1][kind[levels[-1]] != _LEAF]].ravel())
    order = np.concatenate(levels)
    inner, ends = order[kind[order] != _LEAF], order[kind[order] == _LEAF]
    places = np.zeros(len(kind), np.int32)
    places[inner], places[ends] = np.arange(len(inner)), ~np.arange(len(ends))

    leaves = np.zeros((len(ends), outputs))
    if len(vectors := field("leaf_vector")):
        starts = field("leaf_vector_begin")[ends].astype(np.intp)
        leaves[:] = vectors[starts[:, None] + np.arange(outputs)]
    else:
        leaves[:, output] = field("leaf_value")[ends]
    threshold = field("threshold")[inner]
    threshold = np.where(field("cmp")[inner] == _BELOW, np.nextafter(threshold, -np.inf), threshold)
    sets = {}
    if len(asked := np.flatnonzero(kind[inner] != _THRESHOLD)):
        members, begin, end, right = (
            field(f"category_list{part}") for part in ("", "_begin", "_end", "_right_child")
        )
        sets = {
            int(at): (members[begin[n] : end[n]].tolist(), bool(right[n]))
            for at, n in zip(asked, inner[asked], strict=True)
        }
        threshold[asked] = np.nan
    column = field("split_index")[inner]
    column = column if source.columns is None else source.columns[column]
    return _Parsed(
        places[both[inner]], column, threshold, field("default_left")[inner] == 0, sets, leaves
    )


def _thresholds(
    parsed: list[_Parsed], n_columns: int, source: Source
) -> tuple[Conditions, list[float], list[np.ndarray]]:
    """The distinct ones, each column's offset, and each tree's numbers among them."""
    fields: list[Any] = list(zip(*parsed, strict=True))
    column, value, route = map(np.concatenate, fields[1:4])
    value = np.where(np.isnan(value), np.inf, value).astype(np.float64)
    offsets = np.zeros(n_columns)
    if source.reads_float64:
        for at in np.unique(column[(abs(value) > 2**16) & np.isfinite(value)]):
            offsets[at] = offset_for(value[column == at], str(at))
    value = _float32(value - offsets[column], source.reads_float64)
    keys = column.astype(np.int64) << 33 | route.astype(np.int64) << 32 | value.view(np.uint32)
    _, firsts, numbers = np.unique(keys, return_index=True, return_inverse=True)
    kinds = np.full(len(firsts), Kind.ABOVE, np.uint8)
    conditions = Conditions(column[firsts].astype(np.int32), kinds, value[firsts], route[firsts])
    ends = np.cumsum([len(tree.column) for tree in parsed])[:-1]
    return conditions, offsets.tolist(), np.split(numbers, ends)


def _float32(threshold: NDArray[np.float64], decimal: bool) -> NDArray[np.float32]:
    """The highest float32 that is not above it.

    Halfway between 0.1 and 0.3 lies a value that the data may well have. With `decimal`, such a
    float32 goes where the float64 of its digits goes.
    """
    with np.errstate(over="ignore", invalid="ignore"):
        nearest = threshold.astype(np.float32)
        meant = nearest.astype(np.float64)
        if decimal:
            digits = nearest.astype(str).astype(np.float64)
            meant = np.where(np.isclose(digits, threshold, 1e-12, 0), digits, meant)
        return np.where(meant > threshold, np.nextafter(nearest, -np.float32("inf")), nearest)


def _tree(
    tree: _Parsed, numbers: np.ndarray, leaves: np.ndarray, listed: dict[Any, int], first: int
) -> Tree:
    """A set is a chain of ORs, whose conditions join those `listed` from the number `first` on."""
    chains, children = {}, tree.children.copy()
    for node, (members, right) in tree.sets.items():
        keys = [(Kind.EQUALS, float(member)) for member in members]
        keys += [(Kind.MISSING, 0)] * bool(tree.missing_right[node] == right)
        if len(keys) > MAX_CHAIN:
            raise refusal(f"a set of {len(keys):,} categories; the limit is {MAX_CHAIN:,}")
        own = ((int(tree.column[node]), *key) for key in keys or [(Kind.ABOVE, np.inf)])
        chains[node] = [first + listed.setdefault(key, len(listed)) for key in own]
        children[node] = children[node, :: 1 if right else -1].copy()
    condition = np.full((len(children), max(map(len, chains.values()), default=1)), -1, np.int32)
    condition[:, 0] = numbers
    for node, chain in chains.items():
        condition[node, : len(chain)] = chain
    boundary = np.diff(condition >= 0, append=False)
    return Tree(children, condition, np.zeros_like(boundary), boundary, leaves.astype(np.int32))


def _levels(
    leaves: list[np.ndarray], task: Task, origin: np.ndarray
) -> tuple[list[np.ndarray], NDArray[np.float32]]:
    """Rounding each leaf of an output by half a unit must keep to the error."""
    trees = np.sum([each.any(0) for each in leaves], 0) + 1
    if task == Task.VALUES:
        deviation = np.sqrt(np.sum([each.var(0) for each in leaves], 0))
        unit = 2 * _VALUE_ERROR * np.where(deviation > 0, deviation, 1e-30) / trees**0.5
    else:
        unit = np.full(len(trees), 2 * _LOGIT_ERROR / trees.max())
    # The scores must fit in 31 bits, as the loader reckons it.
    largest = np.max([abs(each).max(0) for each in leaves], 0) * len(leaves)
    needed = (largest + abs(origin) * (task != Task.VALUES)) / 2e9
    if task != Task.VALUES and needed.max() > unit[0]:
        raise refusal(f"{len(leaves):,} trees with such large leaves, whose scores would overflow")
    unit = np.maximum(unit, needed).astype(np.float32)
    return [(each / unit).round() for each in leaves], unit


def _votes(leaves: list[np.ndarray]) -> tuple[list[np.ndarray], NDArray[np.float32]]:
    """Every leaf has the same number of them. Rounding the running sum keeps it so."""
    total = _VOTES * len(leaves)
    levels = [
        np.diff((total * each.cumsum(1)).round(), prepend=0).astype(np.int32) for each in leaves
    ]
    common = np.gcd.reduce([np.gcd.reduce(each, None) for each in levels])
    return [each // common for each in levels], np.full(
        leaves[0].shape[1], common / total, np.float32
    )
