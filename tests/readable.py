"""Small models built by hand, and an interpreter that knows only the text of printed rules."""

import ast
import math
import re
from dataclasses import replace

import numpy as np

from treeattn.model import Column, Conditions, Forest, Kind, Model, Schema, Task, Tree

AWKWARD = ("a*/b", '"q"', "class", "größe", "<b>", "$x$", "=1+1", "a`b\n# c", "score", r"$\x$")
FRUIT = Schema(
    (Column("weight (g)"), Column("width"), Column("colour", ("green", "red", "yellow"))),
    ("fruit",),
    ("apple", "cherry", "melon"),
    named=True,
)
HEAVY, HUGE, WIDE, RED, NO_WIDTH = range(5)
_CONDITIONS = Conditions(
    np.array([0, 0, 1, 2, 1], np.int32),
    np.array([Kind.ABOVE] * 3 + [Kind.EQUALS, Kind.MISSING], np.uint8),
    np.array([20, 900, 7.1, 1, 0], np.float32),
    np.zeros(5, bool),
)


def tree(chains, children, leaves):
    """A chain is a list of (condition, negated, joined to the rest by "and")."""
    slots = np.zeros((len(chains), max(map(len, chains)), 3), np.int32)
    slots[..., 0] = -1
    for n, chain in enumerate(chains):
        slots[n, : len(chain)] = chain
    flags = slots[..., 1] > 0, slots[..., 2] > 0
    return Tree(np.int32(children), slots[..., 0].copy(), *flags, np.int32(leaves))


def fruit_model(*trees, schema=FRUIT, task=Task.CLASSES):
    trees = trees or (
        tree(
            [[(HEAVY, 0, 1)], [(HUGE, 0, 0), (WIDE, 0, 1), (RED, 1, 1)]],
            [[~0, 1], [~1, ~2]],
            [[0, 6, 0], [4, 0, 1], [0, 0, 5]],
        ),
        tree([[(RED, 0, 1)]], [[~0, ~1]], [[0, -2, 1], [1, 1, 0]]),
    )
    n = trees[0].leaves.shape[1]
    scales = np.zeros(n, np.int32), np.full(n, 0.5, np.float32), np.zeros(n)
    return Model(Forest(task, 3, _CONDITIONS, trees, *scales), schema)


def with_awkward_names(forest):
    """The forest with names and labels that look like code, and categories in its last column."""
    columns = [Column(name) for name in AWKWARD[: forest.n_columns]]
    columns[-1] = replace(columns[-1], categories=(*AWKWARD, 3, 4.5, "it's"))
    n = len(forest.bias)
    if forest.task is Task.CLASSES:
        return Model(forest, Schema(tuple(columns), ("the end",), AWKWARD[::-1][: max(n, 2)]))
    return Model(forest, Schema(tuple(columns), tuple(f"out {j}" for j in range(n))))


class _Missing:
    def __init__(self, counts_as=-math.inf):
        self.counts_as = counts_as

    def __gt__(self, threshold):
        return self.counts_as > np.float32(threshold)

    def __le__(self, threshold):
        return not self > threshold


class _Number(float):
    """Compares in float32, and is exact in arithmetic."""

    def __gt__(self, other):
        return float(self) > float(np.float32(other))

    def __le__(self, other):
        return not self > other

    def __eq__(self, other):
        return float(self) == float(np.float32(other))

    def __ne__(self, other):
        return not self == other


class _Height(int):
    def __mul__(self, points):
        if isinstance(points, dict):
            return {key: int(self) * value for key, value in points.items()}
        return int(self) * points


class _Scores(dict):
    def __iadd__(self, points):
        return _Scores({key: value + points.get(key, 0) for key, value in self.items()})


_TOKEN = re.compile(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|`[^`]*`|#.*""")
_NAME = r"(\w+|row\[\d+\])"


class Interpreter:
    """Turns the rules' few words that are not Python into Python."""

    def __init__(self, schema):
        self.schema = schema
        self.names = [column.name for column in schema.columns] + list(schema.outputs)

    def compile(self, text, mode):
        text = _TOKEN.sub(self._token, text)
        text = re.sub(rf"level\[{_NAME}\]", r"level['\1']", text)
        text = re.sub(rf"{_NAME} is (not )?missing", r"(\2isinstance(\1, Missing))", text)
        stand_in = r"if isinstance(\1, Missing): \1 = Missing(np.float32(\2))"
        text = re.sub(rf"(?m)^missing {_NAME} counts as (\S+)", stand_in, text)
        text = re.sub(r"(?m)^score = (\{.*)", r"score = Scores(\1)", text)
        return compile(text, "rules", mode)

    def _token(self, match):
        if match[0][0] != "`":
            return "" if match[0][0] == "#" else match[0]
        inner = match[0][1:-1].replace("\\'", "'").replace("'", "\\'")
        return f"row[{self.names.index(ast.literal_eval(chr(39) + inner + chr(39)))}]"

    def run(self, code, row):
        """The variables after running on a row of the user's values, and the outputs."""
        cells = [
            _Missing() if x is None else x if column.categories else _Number(x)
            for x, column in zip(row, self.schema.columns, strict=True)
        ]
        scope = {
            "row": cells + [None] * len(self.schema.outputs),
            "level": {},
            "mix": {},
            "clamp": lambda level: max(-127, min(127, level)),
            "ramp": lambda mix: _Height(max(0, min(127, mix))),
            "floor": lambda x: math.floor(x) if math.isfinite(x) else x,
            "highest": lambda score: max(score, key=score.get),
            "Missing": _Missing,
            "Scores": _Scores,
            "inf": math.inf,
            "np": np,
        }
        scope |= {n: x for n, x in zip(self.names, cells, strict=False) if n not in scope}
        exec(code, scope)
        outputs = zip(self.schema.outputs, scope["row"][len(cells) :], strict=True)
        return scope, [scope.get(name, value) for name, value in outputs]


def user_rows(rows, schema):
    """Float32 rows as a user would give them: categories by label, and None where missing."""

    def value(x, column):
        if column.categories is None:
            return None if math.isnan(x) else x
        return column.categories[int(x)] if x in range(len(column.categories)) else None

    return [list(map(value, row, schema.columns)) for row in rows.tolist()]
