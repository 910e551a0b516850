"""A tree as the questions that matter: no literal, branch or node that the others make redundant.

A feature's thresholds cut its values into cells, so a literal is a set of one feature's cells,
held as the bits of an integer. A chain is a list of exits: the first literal that holds sends the
row its way, and a default takes the rest. What the path to a node has shown is a union of boxes.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import reduce
from operator import and_
from typing import NamedTuple

import numpy as np

from treeattn.model.forest import Conditions, Kind, Tree

MAX_BOXES = 32  # beyond this a path is known only by its hull, and a redundant literal may stay

Box = dict[int, int]  # the cells that each feature may be in; an absent feature may be in any


class Literal(NamedTuple):
    condition: int
    holds: bool  # False for the condition's negation
    feature: int
    cells: int
    other_cells: int

    def __invert__(self) -> "Literal":
        return Literal(self.condition, not self.holds, self.feature, self.other_cells, self.cells)


class Exit(NamedTuple):
    literal: Literal
    right: bool


@dataclass(eq=False)
class Node:
    """A leaf, or a question whose last exit leads the other way than its default."""

    leaf: int = -1
    exits: list[Exit] = field(default_factory=list)
    default: bool = True
    children: list["Node"] = field(default_factory=list)  # left and right

    def walk(self) -> Iterator[tuple["Node", int]]:
        """Every node from this one down, with its depth: parents first, and right before left."""
        stack = [(self, 0)]
        while stack:
            node, depth = stack.pop()
            yield node, depth
            stack += [(child, depth + 1) for child in node.children]


def literals(conditions: Conditions, n_columns: int) -> list[Literal]:
    """Bit 0 is a missing value, bit 2i + 2 the feature's value i, and odd bits the gaps."""
    values: dict[int, set[float]] = {}
    for feature, value in zip(conditions.feature.tolist(), conditions.value.tolist(), strict=True):
        values.setdefault(feature, set()).add(value)
    ranks = {f: {value: i for i, value in enumerate(sorted(values[f]))} for f in values}
    result = []
    for c, feature in enumerate(conditions.feature.tolist()):
        every = (4 << 2 * len(ranks[feature])) - 1 - (feature >= n_columns)
        at = 4 << 2 * ranks[feature][float(conditions.value[c])]
        above = -2 * at | int(conditions.if_missing[c])
        cells = {Kind.ABOVE: above, Kind.EQUALS: at, Kind.MISSING: 1}[conditions.kind[c]] & every
        result.append(Literal(c, True, feature, cells, every & ~cells))
    return result


def simplify(tree: Tree, literals: Sequence[Literal], prune: bool = True) -> Node:
    """With `prune` off every node stays, and one that always goes the same way has no exits."""
    root = Node()
    stack: list[tuple[Node, int, list[Box]]] = [(root, 0 if len(tree.children) else ~0, [{}])]
    while stack:
        node, index, boxes = stack.pop()
        if index < 0:
            node.leaf = ~index
            continue
        exits, default = _shortest(_chain(tree, index, literals), boxes)
        children = tree.children[index].tolist()
        if prune and not exits:
            stack.append((node, children[default], boxes))
            continue
        node.exits, node.default, node.children = exits, default, [Node(), Node()]
        for right in (False, True):
            within = _within(node, right, boxes) if prune and children[right] >= 0 else [{}]
            stack.append((node.children[right], children[right], within))
    if prune:
        _merge_equal_leaves(root, tree)
    return root


def reasons(
    tree: Tree, literals: Sequence[Literal], truths: Sequence[bool]
) -> tuple[int, list[Literal]]:
    """A row's leaf, given each condition's truth, and literals it meets that alone lead there."""
    box: Box = {}
    met: list[Literal] = []
    index = 0 if len(tree.children) else ~0
    while index >= 0:
        exits, default = _shortest(_chain(tree, index, literals), [box])
        k, right = exit_taken(exits, default, truths)
        passed = [~literal for literal, way in exits[:k] if way != right]
        for literal in passed + [taken.literal for taken in exits[k : k + 1]]:
            met.append(literal)
            box = _narrowed(box, literal) or box
        index = int(tree.children[index, int(right)])
    return ~index, _without_implied(met)


def exit_taken(exits: Sequence[Exit], default: bool, truths: Sequence[bool]) -> tuple[int, bool]:
    """The place of the first exit that holds for a row, and the way that the row goes."""
    holding = (k for k, e in enumerate(exits) if truths[e.literal.condition] == e.literal.holds)
    k = next(holding, len(exits))
    return k, exits[k].right if k < len(exits) else default


def _without_implied(met: list[Literal]) -> list[Literal]:
    for k in reversed(range(len(met))):
        others = [o.cells for o in met[:k] + met[k + 1 :] if o.feature == met[k].feature]
        if others and not reduce(and_, others) & met[k].other_cells:
            del met[k]
    return met


def _chain(tree: Tree, index: int, literals: Sequence[Literal]) -> list[Exit]:
    """`z or rest` leaves to the right where z holds, and `z and rest` to the left where not."""
    slots = zip(tree.condition[index], tree.negate[index], tree.boundary[index], strict=True)
    return [
        Exit(literals[c] if negate == conjoined else ~literals[c], not conjoined)
        for c, negate, conjoined in slots
        if c >= 0
    ]


def _narrowed(box: Box, literal: Literal) -> Box | None:
    cells = box.get(literal.feature, -1) & literal.cells
    return {**box, literal.feature: cells} if cells else None


def _pieces(exits: Sequence[Exit], default: bool, box: Box) -> Iterator[tuple[Box, int, bool]]:
    """The parts of a box that take each exit: the part, the exit's place and its direction."""
    for k, (literal, right) in enumerate(exits):
        if (taken := _narrowed(box, literal)) is not None:
            yield taken, k, right
        if (rest := _narrowed(box, ~literal)) is None:
            return
        box = rest
    yield box, len(exits), default


def _shortest(exits: list[Exit], boxes: list[Box]) -> tuple[list[Exit], bool]:
    """Drops each exit whose rows would go the same way without it."""
    takers: dict[int, list[Box]] = {}
    for box in boxes:
        for piece, k, _ in _pieces(exits, True, box):
            takers.setdefault(k, []).append(piece)
    last = max(takers)
    default = exits[last].right if last < len(exits) else True
    kept: list[Exit] = []
    for k in reversed(range(last)):
        ways = (way for box in takers.get(k, []) for *_, way in _pieces(kept, default, box))
        if any(way != exits[k].right for way in ways):
            kept.insert(0, exits[k])
    return kept, default


def _within(node: Node, right: bool, boxes: list[Box]) -> list[Box]:
    pieces = (piece for box in boxes for piece in _pieces(node.exits, node.default, box))
    boxes = [box for box, _, way in pieces if way == right]
    if len(boxes) <= MAX_BOXES:
        return boxes
    hull = boxes[0]
    for box in boxes[1:]:
        hull = {feature: cells | box[feature] for feature, cells in hull.items() if feature in box}
    return [hull]


def _merge_equal_leaves(root: Node, tree: Tree) -> None:
    for node, _ in reversed(list(root.walk())):
        leaves = [child.leaf for child in node.children]
        if leaves and min(leaves) >= 0 and np.array_equal(*tree.leaves[leaves]):
            node.leaf, node.exits, node.children = leaves[0], [], []
