"""A forest as ladders, which rank each value once, and as plain branches on those ranks."""

from dataclasses import dataclass
from enum import IntEnum
from itertools import groupby
from typing import NamedTuple

import numpy as np

from treeattn.model.export.c.values import MISSING, PASSED, Values
from treeattn.model.forest import Forest, Kind, Tree

_MIN_SINGLES = 8  # fewer do not repay the flash of a loop of their own


class Group(IntEnum):
    """Ladders that one loop can rank."""

    SINGLE = 0  # of a column, with one rung that a missing value is below
    ABOVE = 1  # the columns' other thresholds
    EQUAL = 2
    MIX = 3  # of a projection


@dataclass(frozen=True)
class Ladder:
    """Ascending keys. Rung r holds where the feature is above key r, or else where it equals it."""

    feature: int
    keys: np.ndarray
    group: Group
    route: int = 0  # the rungs that a missing value is above

    @property
    def equals(self) -> bool:
        return self.group is Group.EQUAL


class Branch(NamedTuple):
    """Goes to `target` if the rung's truth is `when`, and else on to the next branch."""

    rung: tuple[int, int] | None  # a ladder and a place on it; None always goes
    when: bool
    target: int  # a later branch of the tree, or `~leaf`


@dataclass(frozen=True)
class Lowered:
    forest: Forest
    values: Values
    columns: np.ndarray  # the place of each of the forest's columns in the C array
    ladders: list[Ladder]  # in order of their `group`
    rungs: dict[int, tuple[int, int]]  # of each condition
    trees: list[list[Branch]]

    def on_column(self, ladder: Ladder) -> bool:
        return ladder.feature < self.forest.n_columns

    def groups(self) -> dict[Group, list[Ladder]]:
        return {kind: list(ladders) for kind, ladders in groupby(self.ladders, lambda d: d.group)}


def lower(forest: Forest, values: Values, columns: np.ndarray) -> Lowered:
    c = forest.conditions
    projected, equals = c.feature >= forest.n_columns, c.kind != Kind.ABOVE
    keys = np.where(equals, values.keys_of(c.value, exactly=True), values.keys_of(c.value))
    keys = np.where(c.kind == Kind.MISSING, MISSING, keys)
    keys = np.where(projected, PASSED.keys_of(c.value), keys)
    routed = c.if_missing & ~equals & ~projected & values.may_miss

    groups = np.select([projected, equals], [Group.MIX, Group.EQUAL], Group.ABOVE)
    alone = np.bincount(c.feature, groups == Group.ABOVE)[c.feature] == 1
    if (single := alone & (groups == Group.ABOVE) & ~routed).sum() >= _MIN_SINGLES:
        groups[single] = Group.SINGLE
    order = np.lexsort((~routed, keys, c.feature, groups))
    starts = np.flatnonzero(np.diff(len(Group) * c.feature[order] + groups[order])) + 1
    ladders: list[Ladder] = []
    rungs: dict[int, tuple[int, int]] = {}
    for run in np.split(order, starts) if len(order) else []:
        # A missing value must have one rank, or else each route needs a ladder.
        mixed = (np.diff(routed[run].astype(int)) > 0).any()
        for part in (run[routed[run]], run[~routed[run]]) if mixed else (run,):
            rungs |= {int(index): (len(ladders), at) for at, index in enumerate(part)}
            feature, route = int(c.feature[part[0]]), int(routed[part].sum())
            ladders.append(Ladder(feature, keys[part], Group(groups[part[0]]), route))
    return Lowered(
        forest, values, columns, ladders, rungs, [_branches(t, rungs) for t in forest.trees]
    )


def _branches(tree: Tree, rungs: dict[int, tuple[int, int]]) -> list[Branch]:
    """Each node falls through to its smaller subtree, so that jumps are short."""
    children = tree.children.tolist()
    sizes = [0] * len(children)
    for node in reversed(range(len(children))):
        sizes[node] = 1 + sum(sizes[child] for child in children[node] if child >= 0)
    branches: list[Branch] = []
    starts, waiting = {}, [0 if children else ~0]
    while waiting:
        if (node := waiting.pop()) < 0:
            branches.append(Branch(None, True, node))
            continue
        starts[node], (left, right) = len(branches), children[node]
        for k in np.flatnonzero(tree.condition[node] >= 0):
            negate, rung = bool(tree.negate[node, k]), rungs[int(tree.condition[node, k])]
            is_and = tree.boundary[node, k]
            branches.append(
                Branch(rung, negate, left) if is_and else Branch(rung, not negate, right)
            )
        near, far = right, left
        can_turn = len(branches) > starts[node] and branches[-1].target == left
        if can_turn and left >= 0 and (right < 0 or sizes[left] < sizes[right]):
            branches[-1] = Branch(branches[-1].rung, not branches[-1].when, right)
            near, far = left, right
        waiting += [far, near] if far >= 0 else [near]
    return [branch._replace(target=starts.get(branch.target, branch.target)) for branch in branches]
