"""Hardened trees under the discrete steps, which csrc/refine implements."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from treeattn import _refine
from treeattn.boolean.features import Features
from treeattn.boolean.report import Result, Stage
from treeattn.io.function import BooleanFunction
from treeattn.model import Forest, Task, Tree

SLOTS = 8
CERTAIN = 20.0  # the logit of a score of 1, until a fit calibrates it
EXACT = 2.0**-24  # a slot_penalty at which no saving in size is worth one wrong bit


@dataclass(frozen=True)
class Part:
    """A tree, and the rows of the outputs that it answers for."""

    tree: Tree
    outputs: slice
    rows: _refine.TruthTable


@dataclass(frozen=True)
class BitTrees:
    """Trees that share the outputs between them. Each leaf says what most of its rows want.

    A step returns new trees with no higher `wrong bits + slot_penalty * size`, where size counts
    the slots and four more for each node.
    """

    function: BooleanFunction
    features: Features
    parts: tuple[Part, ...]
    slot_penalty: float
    random: np.random.Generator

    @classmethod
    def start(
        cls,
        function: BooleanFunction,
        features: Features,
        tree: Tree,
        slot_penalty: float,
        random: np.random.Generator,
    ) -> "BitTrees":
        """From one tree for all the outputs, whose conditions are the features."""
        return cls(function, features, (), slot_penalty, random)._with([(tree, slice(None))])

    @classmethod
    def constant(cls, function: BooleanFunction, random: np.random.Generator) -> "BitTrees":
        """One leaf: the smallest model there is."""
        slots = np.zeros((0, 1), np.int32)
        leaf = Tree(slots.reshape(0, 2), slots, slots > 0, slots > 0, np.zeros((1, 1), np.int32))
        return cls.start(function, Features.of_inputs(function.shape[0]), leaf, EXACT, random)

    def on(self, function: BooleanFunction) -> "BitTrees":
        """The same trees, judged by other rows."""
        return replace(self, function=function)._with([(p.tree, p.outputs) for p in self.parts])

    def at(self, slot_penalty: float) -> "BitTrees":
        return replace(self, slot_penalty=slot_penalty)

    def grow_both_ways(self) -> list["BitTrees"]:
        """The tree grown for all the outputs, and, where that can compete, for each alone."""
        together = self.grow()
        parts: list[Part] = []
        n_outputs, room = self.function.shape[1], 2 * together.n_leaves
        while n_outputs > 1 and room >= n_outputs - len(parts):
            if len(parts) == n_outputs:
                return [together, replace(self, parts=tuple(parts))]
            own = slice(len(parts), len(parts) + 1)
            parts += self._with([(self.parts[0].tree, own)]).polish().grow().parts
            room -= len(parts[-1].tree.leaves)
        return [together]

    def prune(self) -> "BitTrees":
        return self._step(lambda part: part.rows.prune(part.tree, *self._settings()))

    def polish(self) -> "BitTrees":
        return self._step(lambda part: part.rows.polish(part.tree, *self._settings()))

    def grow(self) -> "BitTrees":
        return self._step(lambda part: part.rows.grow(part.tree, *self._settings()))

    def rebuild(self, steps: float) -> "BitTrees":
        """About 1e9 `steps` take a second. Larger trees get more of them."""
        share = steps / self.n_leaves
        return self._step(
            lambda p: p.rows.rebuild(p.tree, *self._settings(), share * len(p.tree.leaves))
        )

    def trim(self, share: float) -> "BitTrees":
        """Keeps that share of each tree's nodes, whatever the slot_penalty."""
        return self._step(lambda p: p.rows.trim(p.tree, int(share * len(p.tree.children))))

    def stage(self, name: str) -> Stage:
        return Stage.of(name, self.forest, self.function)

    def after(self, before: Result, name: str) -> Result:
        """These trees as the last stage of `before`."""
        return replace(before.then(self.stage(name)), forest=self.forest, method=self.method)

    @property
    def method(self) -> str:
        trees = "one tree" if len(self.parts) == 1 else "a tree for each output"
        return f"{trees} on {self.features.name}"

    @property
    def n_leaves(self) -> int:
        return sum(len(part.tree.leaves) for part in self.parts)

    @cached_property
    def forest(self) -> Forest:
        """Scores are 1 and -1, and stand for near certainty."""
        n_outputs = self.function.shape[1]
        return Forest(
            Task.BITS,
            self.features.n_inputs,
            self.features.conditions,
            tuple(part.tree for part in self.parts),
            bias=np.full(n_outputs, -1, np.int32),
            unit=np.full(n_outputs, CERTAIN, np.float32),
            origin=np.zeros(n_outputs),
            projection=self.features.projection,
        )

    def _with(self, trees: list[tuple[Tree, slice]]) -> "BitTrees":
        function = self.function
        bits = self.features.read(function.inputs)
        parts = tuple(
            Part(
                tree, own, _refine.TruthTable(bits, function.outputs[:, own], function.care[:, own])
            )
            for tree, own in trees
        )
        return replace(self, parts=parts).prune()

    def _settings(self) -> tuple[int, float, int]:
        return SLOTS, self.slot_penalty, int(self.random.integers(2**63))

    def _step(self, step: Callable[[Part], dict]) -> "BitTrees":
        parts = []
        for part in self.parts:
            tree = Tree(**step(part))
            leaves = np.zeros((len(tree.leaves), self.function.shape[1]), np.int32)
            leaves[:, part.outputs] = tree.leaves
            parts.append(replace(part, tree=replace(tree, leaves=leaves, scale=2)))
        return replace(self, parts=tuple(parts))


def vote(voters: Sequence[BitTrees]) -> Forest:
    """The majority of voters that have the same features."""
    forests = [trees.forest for trees in voters]
    trees = tuple(tree for forest in forests for tree in forest.trees)
    return replace(forests[0], trees=trees, bias=forests[0].bias * len(forests))
