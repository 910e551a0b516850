"""A model as pseudo-code from which its predictions can be worked out exactly."""

import math
from collections.abc import Iterator

from numpy.typing import NDArray

from treeattn.model.explain.simplify import Node
from treeattn.model.explain.wording import Wording, name
from treeattn.model.forest import RAMP_TOP, Task

_INDENT = "    "


def rules(wording: Wording) -> str:
    trees = [_tree(wording, t, note) for t, note in wording.ranking().items() if note]
    start = [] if wording.decides else [_worth(wording), f"score = {_start(wording)}"]
    parts = [
        _inputs(wording),
        _projection(wording),
        start,
        _ramps(wording),
        *trees,
        outcome(wording),
    ]
    return "\n\n".join(text for part in parts if (text := "\n".join(part))) + "\n"


def _inputs(wording: Wording) -> Iterator[str]:
    if wording.on_bits:
        yield "# An input is true where it is above 0.5."
        return
    if wording.stand_ins:
        yield "# Numbers are float32. In > and <=, a missing one counts as -inf unless stated here."
    if marks := wording.schema.reading.missing:
        yield f"# These are missing values: {', '.join(map(repr, marks))}."
    if any(column.categories is not None for column in wording.schema.columns):
        yield "# An unknown category counts as missing, and a missing value equals nothing."
    for column, stand_in in wording.stand_ins.items():
        if stand_in > -math.inf:
            yield f"missing {wording.feature(column)} counts as {wording.value(column, stand_in)}"


def _projection(wording: Wording) -> Iterator[str]:
    projection = wording.forest.projection
    if projection is None:
        return
    yield "# A mix is a learned sum of columns. clamp keeps a level within -127 to 127."
    inputs = (projection.columns, projection.exponent, projection.offset, projection.fill)
    for column, exponent, offset, fill in zip(*(part.tolist() for part in inputs), strict=True):
        subject = wording.feature(column)
        value = f"({wording.shifted(column)})" if wording.offset(column) else subject
        if (categories := wording.categories(column)) is not None:
            value = f"{list(categories)!r}.index({subject})"
        level = f"clamp({steps(value, exponent, offset)})"
        yield f"level[{subject}] = {fill} if {subject} is missing else {level}"
    for p, (bias, shift) in enumerate(zip(projection.bias, projection.shift, strict=True)):
        terms = "".join(
            f"{_plus(w)} * level[{wording.feature(c)}]" for w, c in wording.mix_terms(p)
        )
        total = f"{bias}{terms}"
        yield f"# mix[{p}] {wording.mix_summary(p)}"
        yield f"mix[{p}] = " + (f"floor(({total}) / {1 << int(shift)})" if shift else total)


def steps(value: str, exponent: int, offset: int) -> str:
    return f"floor({value}{_times_two_to(exponent)}){_plus(-offset)}"


def _times_two_to(exponent: int) -> str:
    size = abs(exponent)
    factor = f"{1 << size}" if size <= 20 else f"2**{size}"
    return f" {'*' if exponent > 0 else '/'} {factor}" if exponent else ""


def _plus(value: int) -> str:
    return f" {'+' if value > 0 else '-'} {abs(value)}" if value else ""


def _start(wording: Wording) -> str:
    bias = wording.forest.bias.tolist()
    return repr(bias[0] if len(bias) == 1 else dict(zip(wording.score_names, bias, strict=True)))


def _worth(wording: Wording) -> str:
    forest = wording.forest
    text = f"# Each {'ramp and ' * bool(forest.ramps)}tree adds points to the score"
    if forest.task is Task.VALUES:
        return f"{text}, which becomes the prediction at the end."
    if forest.task is Task.CLASSES and len(forest.bias) == 1:
        return f"{text}. A point is {forest.unit[0]:.4g} in the log-odds of {wording.labels[1]!r}."
    kind = "probability" if forest.votes else "logit"
    return f"{text}. A point is {forest.unit[0]:.4g} in a {kind}."


def _ramps(wording: Wording) -> Iterator[str]:
    if wording.forest.ramps is not None:
        yield f"# A ramp is 0 while its mix is below 0, and then rises with it up to {RAMP_TOP}."
    for r, slopes in enumerate(wording.forest.slopes):
        points = slopes[0] if len(slopes) == 1 else _named(wording, slopes)
        yield f"score += ramp(mix[{r}]) * {points}"


def _named(wording: Wording, points: NDArray) -> str:
    pairs = sorted(zip(wording.score_names, points.tolist(), strict=True), key=lambda p: -p[1])
    return repr({key: value for key, value in pairs if value})


def _tree(wording: Wording, t: int, note: str) -> Iterator[str]:
    yield f"# tree {t}" + (f": {note}" if len(wording.forest.trees) > 1 else "")
    points = wording.points(t)
    stack: list[tuple[Node, int, bool]] = [(wording.root(t), 0, False)]
    while stack:
        node, depth, otherwise = stack.pop()
        indent = _INDENT * depth
        if node.children:
            yield f"{indent}{'elif' if otherwise else 'if'} {' '.join(wording.question(node))}:"
            stack += [(node.children[0], depth, True), (node.children[1], depth + 1, False)]
        elif otherwise:
            yield f"{indent}else:"
            stack.append((node, depth + 1, False))
        else:
            yield indent + _leaf(wording, points[node.leaf])


def _leaf(wording: Wording, points: NDArray) -> str:
    forest = wording.forest
    if wording.decides:
        decision = wording.decisions(forest.bias + points).tolist()
        if forest.task is Task.CLASSES:
            return f"{name(wording.schema.outputs[0])} = {wording.labels[decision[0]]!r}"
        subject = "outputs" if len(decision) > 1 else name(wording.schema.outputs[0])
        return f"{subject} = {', '.join(map(str, decision))}"
    if len(points) > 1:
        return f"score += {_named(wording, points)}"
    line = f"score {'-=' if points[0] < 0 else '+='} {abs(points[0])}"
    if forest.task is Task.VALUES and points[0]:
        line += f"  # {name(wording.schema.outputs[0])} {forest.unit[0] * points[0]:+.4g}"
    return line


def outcome(wording: Wording) -> Iterator[str]:
    forest, outputs = wording.forest, wording.schema.outputs
    if wording.decides:
        if forest.task is Task.BITS and len(outputs) > 1:
            yield f"{', '.join(map(name, outputs))} = outputs"
    elif forest.task is Task.CLASSES and len(forest.bias) > 1:
        yield f"{name(outputs[0])} = highest(score)  # the first, in a tie"
    elif forest.task is Task.CLASSES:
        yield f"{name(outputs[0])} = {wording.labels[1]!r} if score > 0 else {wording.labels[0]!r}"
    else:
        scales = zip(outputs, forest.origin.tolist(), forest.unit.tolist(), strict=True)
        for output, origin, unit in scales:
            score = "score" if len(outputs) == 1 else f"score[{output!r}]"
            value = f"{score} > 0" if forest.task is Task.BITS else f"{origin} + {unit} * {score}"
            yield f"{name(output)} = {value}"
