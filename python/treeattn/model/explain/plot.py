"""Draws a model's trees, with a row's path or a layer's soft attention over them."""

from collections.abc import Iterator, Sequence
from itertools import groupby, islice
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import FancyBboxPatch, PathPatch
from matplotlib.path import Path
from numpy.typing import NDArray

from treeattn.model.evaluate import heights, truths
from treeattn.model.explain import layout
from treeattn.model.explain.explanation import explain
from treeattn.model.explain.layout import Box
from treeattn.model.explain.simplify import Node, exit_taken
from treeattn.model.explain.wording import Wording, name
from treeattn.model.forest import RAMP_TOP, Task
from treeattn.text import count

FONT_SIZE = 9  # points; the layout's unit
MAX_TREES = 4
MAX_LEAVES = 64
LONGEST_LINE = 60
MAX_LINES = 4  # of one list of categories

_ACCENT, _GREY, _INK = "#d95f02", "#9a9a9a", "#1a1a1a"
_TEXT: dict[str, Any] = {
    "family": "monospace",
    "size": FONT_SIZE,
    "va": "center",
    "parse_math": False,
    "usetex": False,
}


def plot(
    wording: Wording,
    rows: NDArray[np.float32] | None,
    attention: Any,
    trees: Sequence[int] | None,
    depth: int,
) -> Figure:
    if depth < 1:
        raise ValueError(f"depth must be at least 1, not {depth}")
    weights = None if attention is None else _probabilities(attention, wording)
    notes, heading = _ranking(wording, rows)
    forest = wording.forest
    held = None if rows is None else truths(forest.conditions, forest.projection, rows)[0].tolist()
    drawn: list[tuple[str, Box]] = []
    leaves, features = 0, set()
    for t in _chosen(trees, notes):
        sketch = _Sketch(wording)
        if (r := wording.ramp(t)) is None:
            sketch.tree(t, held, None if weights is None else weights[t], depth)
        else:
            sketch.ramp(r, None if rows is None else bool(heights(forest, rows)[0, r]))
        leaves += sketch.leaves
        if trees is None and drawn and leaves > MAX_LEAVES:
            break
        title = f"tree {t}" + ", a ramp" * (r is not None)
        drawn.append(
            (title + (f": {notes[t]}" if len(notes) > 1 and notes[t] else ""), sketch.root)
        )
        features |= sketch.features
    if len(drawn) < len(notes):
        which = "" if trees is not None else ", the most important first"
        heading.append(f"{len(drawn)} of {count(len(notes), 'tree')}{which}")
    return _draw(heading, drawn, list(_footnotes(wording, sorted(features))))


def _chosen(trees: Sequence[int] | None, notes: dict[int, str]) -> list[int]:
    if trees is None:
        return list(notes)[:MAX_TREES]
    if unknown := [t for t in trees if t not in notes]:
        raise ValueError(f"there is no tree {unknown[0]}: the trees are 0 to {len(notes) - 1}")
    return list(trees)


def _ranking(wording: Wording, rows: NDArray | None) -> tuple[dict[int, str], list[str]]:
    """A note for each tree, the most important first, and the lines of the heading."""
    if rows is not None:
        why = explain(wording, rows)
        notes = {s.tree: f"effect {s.effect:+.4g}, share {s.share:+.0%}" for s in why.trees}
        notes |= {t: "no effect" for t in wording.ranking() if t not in notes}
        return notes, [why.headline] + [f"effects count towards: {why.measure}"] * (len(notes) > 1)
    outputs = ", ".join(map(name, wording.schema.outputs))
    notes = wording.ranking()
    return notes, [outputs if wording.decides else f"{outputs}: {_leaf_key(wording)}"]


def _leaf_key(wording: Wording) -> str:
    if wording.forest.task is Task.VALUES:
        return "the leaves add up to it"
    if wording.forest.task is Task.CLASSES and len(wording.forest.bias) == 1:
        return f"the leaves add to the log-odds of {wording.labels[1]!r}"
    kind = "probabilities" if wording.forest.votes else "logits"
    return f"the leaves add to the {kind}, and show those that they move most"


def _probabilities(attention: Any, wording: Wording) -> NDArray[np.float64]:
    if hasattr(attention, "detach"):
        attention = attention.detach().cpu().double().numpy()
    attention = np.asarray(attention, np.float64)
    if attention.ndim == 3 and len(attention) == 1:
        attention = attention[0]
    trees = wording.forest.trees
    if attention.ndim != 2 or [len(tree.leaves) for tree in trees] != [*map(len, attention)]:
        raise ValueError(
            f"attention must be one row's [trees, leaves] from the layer that was hardened into "
            f"this model, unpruned; its shape is {list(attention.shape)}, and the model has "
            f"{count(len(trees), 'tree')} with {sum(len(t.leaves) for t in trees)} leaves in all"
        )
    if not (attention <= 1e-3).all():
        raise ValueError("attention must hold log-probabilities, as `layer.attention(x)` gives")
    return np.exp(attention)


class _Sketch:
    """One tree as boxes. Below `depth` a subtree becomes one box, unless the row passes it."""

    def __init__(self, wording: Wording) -> None:
        self._wording, self.leaves = wording, 0
        self.features: set[int] = set()

    def ramp(self, r: int, risen: bool | None) -> None:
        self._points, self.leaves = self._wording.forest.slopes, 2
        self.features.add(self._wording.forest.n_columns + r)
        self.root = Box([f"mix[{r}] > 0"], on_path=risen is not None)
        text, colour = self._leaf(self._points[r])
        up = Box([_fitted(text), f"times mix[{r}], up to {RAMP_TOP}"], on_path=risen is True)
        up.colour, self.root.children = colour, [up, Box(["+0"], on_path=risen is False)]

    def tree(self, t: int, held: list[bool] | None, weights: NDArray | None, depth: int) -> None:
        wording, self._points = self._wording, self._wording.points(t)
        root = wording.root(t, prune=weights is None)
        attention = {} if weights is None else _attention_by_node(root, weights)
        self.root = Box([], on_path=held is not None)
        stack = [(root, self.root, 0)]
        while stack:
            node, box, level = stack.pop()
            box.attention = attention.get(node)
            if node.children and (level < depth or box.on_path):
                way = exit_taken(node.exits, node.default, held)[1] if held is not None else None
                box.lines = [line for part in wording.question(node) for line in _wrapped(part)]
                box.children = [Box([], on_path=box.on_path and way == r) for r in (True, False)]
                stack += zip(reversed(node.children), box.children, [level + 1] * 2, strict=True)
                self.features |= {literal.feature for literal, _ in node.exits}
            else:
                self._fill_end(box, node)
                self.leaves += 1

    def _fill_end(self, box: Box, node: Node) -> None:
        if node.children:
            text = count(sum(bool(below.children) for below, _ in node.walk()), "more node")
            box.colour = "#eeeeee"
        else:
            text, box.colour = self._leaf(self._points[node.leaf])
        box.lines = [_fitted(text)]

    def _leaf(self, points: NDArray) -> tuple[str, tuple[float, ...]]:
        wording, forest = self._wording, self._wording.forest
        if wording.decides:
            decision = wording.decisions(forest.bias + points).tolist()
            if forest.task is Task.CLASSES:
                return repr(wording.labels[decision[0]]), _class_colour(decision[0])
            return "".join(map(str, decision)), _tint("C0", 0.1 + 0.4 * np.mean(decision))
        values = points * forest.unit.astype(np.float64)
        if len(points) == 1:
            strength = abs(points[0]) / max(1, np.abs(self._points).max())
            return f"{values[0]:+.4g}", _tint("C0" if points[0] > 0 else "C3", 0.5 * strength)
        if forest.task is Task.CLASSES:  # only differences count, so the usual class gets none
            values = values - np.sort(values)[(len(values) - 1) // 2]
        order = np.argsort(-values if forest.task is Task.CLASSES else -abs(values), kind="stable")
        parts = []
        for value, tied in islice(groupby(order, values.__getitem__), 2):
            names = [repr(wording.score_names[j]) for j in tied]
            rest = f" and {len(names) - 3} more" if len(names) > 3 else ""
            parts += [f"{', '.join(names[:3])}{rest}: {value:+.3g}"] if value else []
        text = "; ".join(parts)
        text = text if len(text) <= LONGEST_LINE else parts[0]
        return text or "+0", _class_colour(order[0])


def _attention_by_node(root: Node, weights: NDArray) -> dict[Node, float]:
    nodes = [node for node, _ in root.walk()][::-1]  # children first, and leaves from the left
    attention = dict(zip([n for n in nodes if not n.children], weights.tolist(), strict=True))
    for node in nodes:
        if node.children:
            attention[node] = sum(attention[child] for child in node.children)
    return attention


def _footnotes(wording: Wording, features: list[int]) -> Iterator[str]:
    for feature in features:
        if (p := feature - wording.forest.n_columns) >= 0:
            yield f"{wording.feature(feature)} {wording.mix_summary(p)}"


def _fitted(text: str, longest: int = LONGEST_LINE) -> str:
    half = longest // 2
    return text if len(text) <= longest else f"{text[: half - 1]}\u2026{text[-half:]}"


def _wrapped(literal: str) -> list[str]:
    """Breaks a long list between its categories, and counts those that do not fit."""
    first, *others = literal.split(", ")
    lines = [first]
    for done, item in enumerate(others):
        if len(lines[-1]) + len(item) < LONGEST_LINE - 15:
            lines[-1] += f", {item}"
        elif len(lines) < MAX_LINES:
            lines[-1:] = [f"{lines[-1]},", f"  {item}"]
        else:
            lines[-1] += f", {len(others) - done} more]" + ")" * (
                len(literal) - len(literal.rstrip(")"))
            )
            break
    return list(map(_fitted, lines))


def _tint(colour: Any, strength: float) -> tuple[float, ...]:
    return tuple(1 - strength * (1 - channel) for channel in to_rgb(colour))


def _class_colour(index: int) -> tuple[float, ...]:
    return _tint(f"C{index % 10}", 0.3)


def _draw(heading: list[str], trees: list[tuple[str, Box]], footnotes: list[str]) -> Figure:
    figure = plt.figure(layout="none")
    axes = figure.add_axes((0, 0, 1, 1))
    axes.set_axis_off()
    width, y = 0.0, 0.0

    def write(lines: list[str], **style: Any) -> None:
        nonlocal width, y
        for line in (_fitted(line, 2 * LONGEST_LINE) for line in lines):
            axes.text(0, y + layout.LINE / 2, line, **_TEXT, **style)
            width, y = max(width, layout.CHARACTER * len(line)), y + 1.2 * layout.LINE

    write(heading[:1], weight="bold")
    write(heading[1:])
    for title, root in trees:
        y += layout.LINE
        write([title], weight="bold")
        tree_width, height = layout.place(root, y)
        width, y = max(width, tree_width), y + height
        for level in layout.levels(root):
            for box in level:
                _draw_box(axes, box)
    y += layout.LINE * bool(footnotes)
    write(footnotes, color="#555555")
    axes.set(xlim=(-1, width + 1), ylim=(y + 1, -1))
    figure.set_size_inches((width + 2) * FONT_SIZE / 72, (y + 2) * FONT_SIZE / 72)
    return figure


def _draw_box(axes: Axes, box: Box) -> None:
    corner = (box.x, box.y - box.height / 2)
    colour, thickness = (_ACCENT, 2.0) if box.on_path else (_GREY, 0.7)
    style: dict[str, Any] = {
        "facecolor": box.colour,
        "edgecolor": colour,
        "linewidth": thickness,
        "zorder": 2,
    }
    axes.add_artist(
        FancyBboxPatch(
            corner, box.width, box.height, boxstyle="round,pad=0,rounding_size=0.3", **style
        )
    )
    for i, line in enumerate(box.lines):
        y = box.y + layout.LINE * (i - (len(box.lines) - 1) / 2)
        axes.text(box.x + layout.PADDING / 2, y, line, color=_INK, **_TEXT)
    for child, answer in zip(box.children, ("yes", "no"), strict=False):
        _draw_edge(axes, box, child, answer)


def _draw_edge(axes: Axes, parent: Box, child: Box, answer: str) -> None:
    start, bend = parent.x + parent.width, child.x - layout.EDGE + 0.6
    points = [(start, parent.y), (bend, parent.y), (bend, child.y), (child.x, child.y)]
    colour, thickness = (_ACCENT, 2.0) if child.on_path else (_GREY, 0.7)
    line = {"fill": False, "joinstyle": "round"}
    if child.attention is not None and child.attention >= 0.005:
        answer += f" {child.attention:.0%}"
        glow = {"color": _tint("C0", 0.6), "linewidth": 1 + 4 * child.attention, "zorder": 1.2}
        axes.add_artist(PathPatch(Path(points), **line, **glow))
    order = 1.5 if child.on_path else 1
    axes.add_artist(
        PathPatch(Path(points), color=colour, linewidth=thickness, zorder=order, **line)
    )
    axes.text(
        bend + 0.4, child.y - 0.65, answer, fontdict=_TEXT | {"size": 6.5, "color": "#555555"}
    )
