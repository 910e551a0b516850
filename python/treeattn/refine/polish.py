"""Polishes, grows and prunes a forest on the training loss."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from treeattn import _refine
from treeattn.model import Forest, Task, Tree

# What a change must gain, in nats over all rows. Among hundreds of choices, chance gains less.
MIN_GAIN = 2.5


@dataclass(frozen=True)
class PolishRows:
    """The rows that hard trees are polished on."""

    codes: NDArray[np.uint8]  # [rows, columns]
    ranges: NDArray[np.int32]  # [inputs, 3], as in `Codes`
    target: np.ndarray  # class indices [rows], or bits or values [rows, V]
    weight: NDArray[np.float32]  # [rows], with a mean of 1


def polish(
    forest: Forest,
    rows: PolishRows,
    leaf_range: tuple[int, int],
    *,
    min_gain: float = MIN_GAIN,
    slot_penalty: float = 0,
    seed: int = 0,
) -> Forest:
    """One sweep of exact coordinate descent over every slot and leaf value of complete trees.

    A change is made where it gains more than `min_gain`, and a slot stays switched on where it is
    worth more than `slot_penalty`. A node without slots is offered a new branch. Squared errors
    count as the log-likelihood of normal noise, as large as the errors before the sweep.
    """
    _check(forest, rows)
    arrays = rows.codes, rows.ranges, rows.target, rows.weight
    trees = _refine.polish(forest, *arrays, *leaf_range, min_gain, slot_penalty, seed)
    return replace(forest, trees=tuple(Tree(**tree) for tree in trees))


def _check(forest: Forest, rows: PolishRows) -> None:
    """The native code takes shapes and indices on trust."""
    (count, columns), outputs = rows.codes.shape, len(forest.unit)
    classes = forest.task == Task.CLASSES
    if rows.weight.size != count or rows.target.size != count * (1 if classes else outputs):
        raise ValueError(f"the targets and weights do not suit {count} rows of {outputs} outputs")
    limits = {
        "slot's input": (forest.stacked("condition"), len(rows.ranges)),
        "range's column": (rows.ranges[:, 0], columns),
        "class": (rows.target if classes else np.zeros(0), max(outputs, 2)),
    }
    for name, (indices, limit) in limits.items():
        if not ((indices >= 0) & (indices < limit)).all():
            raise ValueError(f"a {name} is not from 0 to {limit - 1}")
