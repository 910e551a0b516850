"""The discrete steps after gradient descent: polish, grow and prune, on the training loss."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from treeattn import _polish
from treeattn.hard_trees import HardTrees
from treeattn.model import Task

# What a change must gain, in nats over all rows. Among hundreds of choices, chance gains less.
PRICE = 2.5


@dataclass(frozen=True)
class Evidence:
    """The rows that hard trees are polished on."""

    codes: NDArray[np.uint8]  # [rows, columns]
    ranges: NDArray[np.int32]  # [inputs, 3], as in `Codes`
    target: np.ndarray  # class indices [rows], or bits or values [rows, V]
    weight: NDArray[np.float32]  # [rows], with a mean of 1


def polish(
    trees: HardTrees, evidence: Evidence, *, price: float = PRICE, rent: float = 0, seed: int = 0
) -> None:
    """One sweep of exact coordinate descent over every slot and leaf value, in place.

    A change is made where it gains more than `price`, and a slot stays switched on where it is
    worth more than `rent`. A node without slots is offered a new branch. Squared errors count as
    the log-likelihood of normal noise, as large as the errors before the sweep.
    """
    leaves = trees.leaves
    binary = trees.task == Task.CLASSES and len(leaves.unit) == 1
    _check(trees, evidence)
    _polish.sweep(
        evidence.codes,
        evidence.ranges,
        Task.BITS if binary else trees.task,
        evidence.target.astype(np.float32),
        evidence.weight,
        trees.inputs,
        trees.negate,
        trees.boundary,
        leaves.levels,
        leaves.steps,
        leaves.origin.astype(np.float32),
        leaves.lowest,
        leaves.highest,
        price,
        rent,
        seed,
    )


def _check(trees: HardTrees, evidence: Evidence) -> None:
    """The native code takes shapes and indices on trust."""
    (rows, columns), outputs = evidence.codes.shape, len(trees.leaves.unit)
    classes = trees.task == Task.CLASSES
    if evidence.weight.size != rows or evidence.target.size != rows * (1 if classes else outputs):
        raise ValueError(f"the targets and weights do not suit {rows} rows of {outputs} outputs")
    limits = {
        "slot's input": (trees.inputs, len(evidence.ranges)),
        "range's column": (evidence.ranges[:, 0], columns),
        "class": (evidence.target if classes else np.zeros(0), max(outputs, 2)),
    }
    for name, (indices, limit) in limits.items():
        if not ((indices >= 0) & (indices < limit)).all():
            raise ValueError(f"a {name} is not from 0 to {limit - 1}")
