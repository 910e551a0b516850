"""Random forests of complete trees, each far from the usual shape in one way."""

from dataclasses import asdict, dataclass
from functools import partial

import numpy as np

from inference.timing import ROWS, batch_ns, call_us, repeated
from treeattn.model import Conditions, Forest, Model, Task, Tree

CONDITIONS = 256


@dataclass(frozen=True)
class Shape:
    columns: int = 16
    classes: int = 10
    trees: int = 48
    depth: int = 4
    slots: int = 3
    rows: int = ROWS


SHAPES = (
    Shape(),
    Shape(columns=3),
    Shape(columns=5000, rows=10_000),
    Shape(classes=2),
    Shape(classes=300),
    Shape(depth=1),
    Shape(depth=14, trees=4),
    Shape(slots=1),
    Shape(slots=16),
    Shape(rows=10_000_000),
)


def random_model(shape: Shape) -> Model:
    rng = np.random.default_rng(0)
    outputs, nodes = shape.classes if shape.classes > 2 else 1, 2**shape.depth - 1
    places = np.arange(1, 2 * nodes + 1).reshape(-1, 2)
    children, slots = np.where(places < nodes, places, ~(places - nodes)), (nodes, shape.slots)
    last = np.arange(shape.slots) == shape.slots - 1
    trees = [
        Tree(
            children,
            rng.integers(CONDITIONS, size=slots),
            rng.random(slots) < 0.5,
            (rng.random(slots) < 0.5) | last,
            rng.integers(-8, 8, (nodes + 1, outputs)),
            int(rng.integers(32, 64)),
        )
        for _ in range(shape.trees)
    ]
    kind = np.zeros(CONDITIONS, np.uint8)
    values = np.float32(rng.integers(1, 256, CONDITIONS) / 256)
    conditions = Conditions(rng.integers(shape.columns, size=CONDITIONS), kind, values, kind > 0)
    calibration = np.zeros(outputs, np.int32), np.ones(outputs, np.float32), np.zeros(outputs)
    return Model(Forest(Task.CLASSES, shape.columns, conditions, tuple(trees), *calibration))


def measure(shape: Shape) -> dict:
    predict = partial(random_model(shape).predict, threads=1)
    distinct = np.random.default_rng(1).random((10_000, shape.columns), np.float32)
    rows = repeated(distinct, shape.rows)
    return asdict(shape) | {"ns": batch_ns(predict, rows), "row_us": call_us(predict, rows)}
