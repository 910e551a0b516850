"""Why a model predicts what it does for one row."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treeattn.model.evaluate import features, heights, truths
from treeattn.model.explain.simplify import reasons
from treeattn.model.explain.wording import Wording, name
from treeattn.model.forest import Task
from treeattn.model.rows import to_rows
from treeattn.model.schema import Schema
from treeattn.table.frames import has_columns


@dataclass(frozen=True)
class TreeShare:
    tree: int  # ramp r is a tree of one node, with the number len(forest.trees) + r
    leaf: int
    conditions: tuple[str, ...]  # any row that meets them all reaches this leaf
    scores: NDArray[np.int64]  # what the leaf adds to the model's integer scores
    effect: float  # see `Explanation.measure`
    share: float  # `effect` over the sum of all the trees' effects without their signs


@dataclass(frozen=True, repr=False)
class Explanation:
    prediction: Any
    scores: NDArray[np.int64]  # the model's bias plus every tree's scores
    measure: str  # what the effects count
    start: float  # the measure before any tree; with the effects, it adds up to the row's
    trees: tuple[TreeShare, ...]  # the largest effect first
    values: dict[str, str]  # the row's value for each feature that the conditions name
    headline: str

    def __repr__(self) -> str:
        """The explanation as text, for `print` and the prompt alike."""
        total = self.start + sum(tree.effect for tree in self.trees)
        lines = [self.headline, f"{self.measure}: {total:.6g}, from a start of {self.start:.6g}"]
        lines += ["", "tree     effect  share  conditions met"]
        for tree in self.trees:
            met = " and ".join(tree.conditions) or "(always)"
            lines.append(f"{tree.tree:4} {tree.effect:+10.4g} {tree.share:+6.0%}  {met}")
        if self.values:
            lines += ["", *(f"{subject} = {value}" for subject, value in self.values.items())]
        return "\n".join(lines)


def one_row(row: Any, schema: Schema) -> NDArray[np.float32]:
    """The [1, columns] matrix of a sequence, a dict, a Series or a table of one row."""
    if hasattr(row, "iloc") and row.ndim == 1:
        row = row.to_dict()
    row = row._asdict() if hasattr(row, "_asdict") else row
    if isinstance(row, Mapping):
        row = {key: [value] if np.ndim(value) == 0 else value for key, value in row.items()}
    elif not has_columns(row) and np.ndim(row) == 1:
        row = [row] if isinstance(row, list | tuple) else row[None]
    rows = to_rows(row, schema)
    if len(rows) != 1:
        raise ValueError(f"one row is explained at a time, but {len(rows)} were given")
    return rows


def explain(wording: Wording, rows: NDArray[np.float32]) -> Explanation:
    forest = wording.forest
    held = truths(forest.conditions, forest.projection, rows)[0].tolist()
    paths = [reasons(tree, wording.literals, held) for tree in forest.trees]
    added = [wording.points(t)[leaf] for t, (leaf, _) in enumerate(paths)]
    ways = [(leaf, tuple(map(wording.literal, met))) for leaf, met in paths]
    for r, height in enumerate(heights(forest, rows)[0].tolist()):
        added.append(height * forest.slopes[r])
        ways.append((int(height > 0), (f"ramp(mix[{r}]) == {height}",)))
    scores = sum(added, forest.bias.astype(np.int64))
    prediction, headline, measure, weights, origin = outcome(wording, scores)
    effects = [float(points @ weights) for points in added]
    total = sum(map(abs, effects)) or 1.0
    trees = [
        TreeShare(t, *way, added[t], effects[t], effects[t] / total)
        for t, way in enumerate(ways)
        if t < len(paths) or way[0]
    ]
    trees.sort(key=lambda tree: -abs(tree.effect))
    x = features(forest.projection, rows)[0]
    risen = {forest.n_columns + tree.tree - len(paths) for tree in trees if tree.tree >= len(paths)}
    used = sorted({literal.feature for _, met in paths for literal in met} | risen)
    values = {wording.feature(feature): _value(wording, feature, x[feature]) for feature in used}
    start = origin + float(forest.bias @ weights)
    return Explanation(prediction, scores, measure, start, tuple(trees), values, headline)


def outcome(wording: Wording, scores: NDArray) -> tuple[Any, str, str, NDArray, float]:
    """The prediction, its wording, and the measure: `origin + scores @ weights`."""
    forest, outputs = wording.forest, [name(output) for output in wording.schema.outputs]
    unit = forest.unit.astype(np.float64)
    if forest.task is Task.VALUES:
        values = forest.origin + unit * scores
        headline = ", ".join(f"{o} = {v:.7g}" for o, v in zip(outputs, values, strict=True))
        prediction = values if len(values) > 1 else float(values[0])
        return prediction, headline, " + ".join(outputs), unit, float(forest.origin.sum())
    signs = np.where(scores > 0, 1, -1)
    if forest.task is Task.BITS:
        headline = ", ".join(f"{o} = {int(s > 0)}" for o, s in zip(outputs, scores, strict=True))
        return scores > 0, headline, "log-odds of these outputs", unit * signs, 0.0
    if len(scores) == 1:
        best = int(scores[0] > 0)
        second = 1 - best
    else:
        best, second = np.argsort(-scores, kind="stable")[:2]
        signs = np.zeros(len(scores))
        signs[[best, second]] = 1, -1
    label, rival = wording.labels[best], wording.labels[second]
    measure = f"{'lead in votes' if forest.votes else 'log-odds'} of {label!r} against {rival!r}"
    return label, f"{outputs[0]} = {label!r}", measure, unit * signs, 0.0


def _value(wording: Wording, feature: int, x: float) -> str:
    if feature >= wording.forest.n_columns:
        return f"{x:.0f} ({wording.mix_summary(feature - wording.forest.n_columns)})"
    if np.isnan(x):
        stand_in = wording.stand_ins.get(feature)
        return "missing" + (
            "" if stand_in is None else f" (counts as {wording.value(feature, stand_in)})"
        )
    categories = wording.categories(feature)
    return wording.value(feature, x) if categories is None else repr(categories[int(x)])
