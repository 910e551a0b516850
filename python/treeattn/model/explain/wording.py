"""A model's conditions and scores in the user's words, for rules, explanations and plots."""

import keyword
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from treeattn.model.explain.simplify import Literal, Node, literals, simplify
from treeattn.model.forest import Forest, Kind, Task
from treeattn.model.schema import Schema
from treeattn.table.values import Label

_RESERVED = {
    "clamp",
    "floor",
    "highest",
    "inf",
    "level",
    "missing",
    "mix",
    "outputs",
    "ramp",
    "score",
}


def name(text: str) -> str:
    """A name that cannot be taken for anything else: in backquotes, unless it is a plain word."""
    if text.isidentifier() and not keyword.iskeyword(text) and text not in _RESERVED:
        return text
    return "`" + repr(text)[1:-1].replace("`", r"\x60") + "`"


def number(value: float | np.floating) -> str:
    """The shortest decimal that rounds to the same float32."""
    value = np.float32(value)
    if value == 0 or 1e-5 <= abs(value) < 1e12:
        return np.format_float_positional(value + 0, trim="-")
    return np.format_float_scientific(value, trim="-")


class Wording:
    def __init__(self, forest: Forest, schema: Schema) -> None:
        self.forest = forest
        self.schema = schema
        self.literals = literals(forest.conditions, forest.n_columns)
        self.labels = schema.labels or tuple(range(max(2, len(forest.bias))))
        self.score_names: tuple[Label, ...] = (
            self.labels[-len(forest.bias) :] if forest.task is Task.CLASSES else schema.outputs
        )
        # One tree's leaf is the prediction itself, so its points need not be shown.
        self.decides = (
            len(forest.trees) == 1 and not forest.ramps and forest.task is not Task.VALUES
        )
        self.on_bits = forest.task is Task.BITS and self._reads_only_bits()
        self.stand_ins = self._stand_ins()

    def root(self, t: int, prune: bool = True) -> Node:
        tree = self.forest.trees[t]
        if self.decides:
            tree = replace(tree, leaves=self.decisions(self.forest.bias + self.points(t)))
        return simplify(tree, self.literals, prune)

    def points(self, t: int) -> NDArray[np.int64]:
        """What each leaf of a tree adds to the scores."""
        tree = self.forest.trees[t]
        return tree.scale * tree.leaves.astype(np.int64)

    def ranking(self) -> dict[int, str]:
        """A note on each tree's importance, the most important first. Ramps follow the trees."""
        spreads = np.array([self._spread(t) for t in range(len(self.forest.trees))])
        shares = spreads / (spreads.sum() or 1)
        order = np.argsort(-shares, kind="stable").tolist()
        notes = {t: f"{shares[t]:.0%} of the trees' spread" for t in order}
        slopes = np.square(self.forest.slopes).sum(1)
        return notes | {len(order) + r: "" for r in np.argsort(-slopes, kind="stable").tolist()}

    def ramp(self, t: int) -> int | None:
        """A ramp is a tree of one node, and is numbered after the others."""
        return t - len(self.forest.trees) if t >= len(self.forest.trees) else None

    def _spread(self, t: int) -> float:
        """The deviation of a tree's scores, were every branch as likely as its sibling."""
        tree = self.forest.trees[t]
        chances = np.ones(2 * len(tree.leaves) - 1)  # nodes from the front, leaves from the back
        for node, children in enumerate(tree.children):
            chances[children] = chances[node] / 2
        chances = chances[::-1][: len(tree.leaves)]
        scores = self.points(t) * self.forest.unit.astype(np.float64)
        if self.forest.task is Task.CLASSES and scores.shape[1] > 1:
            scores -= scores.mean(axis=1, keepdims=True)
        return float(np.sqrt(chances @ np.square(scores - chances @ scores).sum(axis=1)))

    def decisions(self, scores: NDArray) -> NDArray[np.int32]:
        """The class [..., 1] or the bits [..., V] that scores [..., V] stand for."""
        if self.forest.task is Task.CLASSES and scores.shape[-1] > 1:
            return scores.argmax(-1, keepdims=True).astype(np.int32)
        return (scores > 0).astype(np.int32)

    def feature(self, feature: int) -> str:
        if feature < self.forest.n_columns:
            return name(self.schema.columns[feature].name)
        return f"mix[{feature - self.forest.n_columns}]"

    def offset(self, feature: int) -> float:
        return self.schema.columns[feature].offset if feature < self.forest.n_columns else 0

    def shifted(self, feature: int) -> str:
        """The feature less its offset, which is what is rounded to float32."""
        offset = self.offset(feature)
        return self.feature(feature) + f" {'-' if offset > 0 else '+'} {abs(offset):.15g}" * bool(
            offset
        )

    def value(self, feature: int, x: float) -> str:
        """A number of a row, as the user gave it."""
        offset = self.offset(feature)
        return f"{float(number(x)) + offset:.15g}" if offset else number(x)

    def question(self, node: Node) -> list[str]:
        """What sends a row to the right, in one part for each literal."""
        if not node.exits:
            return [str(node.default)]
        parts, opened = [], 0
        for k, (literal, right) in enumerate(node.exits):
            text = self.literal(literal if right else ~literal)
            if k:
                before = node.exits[k - 1].right
                opens = right != before and k + 1 < len(node.exits)
                text = ("or " if before else "and ") + "(" * opens + text
                opened += opens
            parts.append(text)
        parts[-1] += ")" * opened
        return parts

    def literal(self, literal: Literal) -> str:
        conditions, c, holds = self.forest.conditions, literal.condition, literal.holds
        subject, value = self.feature(literal.feature), conditions.value[c]
        if self.on_bits:
            return subject if holds else f"not {subject}"
        if conditions.kind[c] == Kind.MISSING:
            return f"{subject} is {'' if holds else 'not '}missing"
        if self.categories(literal.feature) is not None:
            return f"{subject} {self._membership(literal)}"
        shifted = self.shifted(literal.feature)
        if conditions.kind[c] == Kind.EQUALS:
            return f"{shifted} {'==' if holds else '!='} {number(value)}"
        text = f"{shifted} {'>' if holds else '<='} {number(value)}"
        stand_in = self.stand_ins.get(literal.feature)
        if stand_in is None or (stand_in > value) == conditions.if_missing[c]:
            return text
        if literal.cells & 1:
            return f"({text} or {subject} is missing)"
        return f"({text} and {subject} is not missing)"

    def categories(self, feature: int) -> tuple[Label, ...] | None:
        return self.schema.columns[feature].categories if feature < self.forest.n_columns else None

    def mix_terms(self, p: int) -> list[tuple[int, int]]:
        """The weight and the column of each input to a projection, heaviest first."""
        projection = self.forest.projection
        assert projection is not None
        terms = zip(projection.weights[p].tolist(), projection.columns.tolist(), strict=True)
        return sorted((term for term in terms if term[0]), key=lambda term: -abs(term[0]))

    def mix_summary(self, p: int, most: int = 4) -> str:
        """The columns that a projection rises and falls with, and their shares of its weight."""
        terms = self.mix_terms(p)
        total = sum(abs(weight) for weight, _ in terms)
        shown = [f"{self.feature(column)} {weight / total:+.0%}" for weight, column in terms[:most]]
        rest = f" and {len(terms) - most} more" if len(terms) > most else ""
        return f"weighs {', '.join(shown) or 'nothing'}{rest}"

    def _membership(self, literal: Literal) -> str:
        """Lists the categories that part from a missing value, which equals none of them."""
        conditions, c = self.forest.conditions, literal.condition
        categories = self.categories(literal.feature) or ()
        codes, value = np.arange(len(categories)), conditions.value[c]
        if conditions.kind[c] == Kind.EQUALS:
            apart = codes == value
        else:
            apart = (codes > value) != conditions.if_missing[c]
        listed = [categories[code] for code in np.flatnonzero(apart)]
        if len(listed) == 1:
            return f"{'!=' if literal.cells & 1 else '=='} {listed[0]!r}"
        return f"{'not in' if literal.cells & 1 else 'in'} {listed!r}"

    def _reads_only_bits(self) -> bool:
        conditions = self.forest.conditions
        plain = (conditions.kind == Kind.ABOVE) & (conditions.value == 0.5) & ~conditions.if_missing
        numbers = all(column.categories is None for column in self.schema.columns)
        return bool(plain.all()) and numbers and self.forest.projection is None

    def _stand_ins(self) -> dict[int, float]:
        """Each column's median, or else a number that most often goes where a missing one goes."""
        conditions = self.forest.conditions
        compared = (conditions.kind == Kind.ABOVE) & (conditions.feature < self.forest.n_columns)
        stand_ins = {}
        for column in np.unique(conditions.feature[compared]).tolist():
            if (median := self.schema.columns[column].median) is not None:
                stand_ins[column] = median
            elif self.categories(column) is None:
                own = compared & (conditions.feature == column)
                passed = np.sort(conditions.value[own & conditions.if_missing])
                failed = np.sort(conditions.value[own & ~conditions.if_missing])
                highest = conditions.value[own].max().astype(np.float64)
                beyond = (
                    np.floor(highest + 1 + abs(highest) * 1e-6) if abs(highest) < 1e38 else np.inf
                )
                candidates = np.concatenate([[-np.inf], failed, [beyond]])
                wrong = np.searchsorted(failed, candidates) - np.searchsorted(passed, candidates)
                stand_ins[column] = float(candidates[wrong.argmin()])
        return stand_ins
