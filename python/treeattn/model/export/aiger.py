"""A model from bits to bits as a circuit, in the binary AIGER format."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from treeattn.model.export.gates import FALSE, TRUE, Circuit, Wire
from treeattn.model.forest import Forest, Kind, Linear, Task, Tree
from treeattn.model.schema import Schema


def to_aiger(forest: Forest, schema: Schema) -> bytes:
    """The circuit has one input for each column, and one output for each bit or pair of classes."""
    _check(forest, schema)
    gates, outputs = synthesise(forest)
    n_inputs = forest.n_columns
    head = f"aig {n_inputs + len(gates)} {n_inputs} 0 {len(outputs)} {len(gates)}\n"
    body = bytearray()
    for index, (high, low) in enumerate(gates, 1 + n_inputs):
        body.extend(_varint(2 * index - high))
        body.extend(_varint(high - low))
    symbols = _symbols("i", [column.name for column in schema.columns])
    symbols += _symbols("o", schema.outputs)
    return (head + "".join(f"{wire}\n" for wire in outputs)).encode() + body + symbols.encode()


def count_gates(forest: Forest) -> int:
    """The AND gates of the exported circuit."""
    return len(synthesise(forest)[0])


def synthesise(forest: Forest) -> tuple[list[tuple[Wire, Wire]], list[Wire]]:
    """The gates and the outputs of a forest whose columns are all bits."""
    circuit = Circuit(forest.n_columns)
    conditions = _conditions(circuit, forest)
    branches = [_branches(circuit, tree, conditions) for tree in forest.trees]
    leaves = [tree.scale * tree.leaves.astype(np.int64) for tree in forest.trees]
    bias = forest.bias.astype(np.int64)
    if forest.task is Task.CLASSES and len(bias) == 2:
        leaves, bias = [np.diff(scores) for scores in leaves], np.diff(bias)
    outputs = [
        _is_positive(circuit, forest.trees, branches, [scores[:, j] for scores in leaves], start)
        for j, start in enumerate(bias.tolist())
    ]
    return circuit.extract(outputs)


def _check(forest: Forest, schema: Schema) -> None:
    refusal = "AIGER holds only functions from bits to bits, but"
    if forest.task is Task.VALUES:
        raise ValueError(f"{refusal} this model predicts real values")
    if forest.task is Task.CLASSES and len(forest.bias) > 2:
        raise ValueError(f"{refusal} this model has {len(forest.bias)} classes")
    if forest.projection is not None and (forest.ramps or not schema.beliefs):
        raise ValueError(f"{refusal} this model projects its columns as numbers")
    conditions = forest.conditions
    for feature, kind, value in zip(
        conditions.feature, conditions.kind, conditions.value, strict=True
    ):
        if feature >= forest.n_columns:
            continue
        column = schema.columns[feature]
        if kind != Kind.ABOVE or value != 0.5 or column.categories is not None:
            raise ValueError(f"{refusal} the column {column.name!r} is not read as a bit")


def _conditions(circuit: Circuit, forest: Forest) -> list[Wire]:
    sums = list(_projections(circuit, forest.projection)) if forest.projection else []
    wires = []
    features, values = forest.conditions.feature.tolist(), forest.conditions.value.tolist()
    for feature, value in zip(features, values, strict=True):
        if feature < forest.n_columns:
            wires.append(circuit.input(feature))
        else:
            number, lowest, shift = sums[feature - forest.n_columns]
            wires.append(circuit.at_least(number, (int(value) + 1 << shift) - lowest))
    return wires


def _projections(circuit: Circuit, projection: Linear) -> Iterator[tuple[list[Wire], int, int]]:
    """For each one: the bits of its sum above the lowest it can be, that lowest, and its shift."""
    steps = np.floor(np.ldexp([[0.0], [1.0]], projection.exponent))
    off, on = np.clip(steps - projection.offset, -127, 127).astype(np.int64)
    columns = projection.columns.tolist()
    for weights, bias, shift in zip(
        projection.weights, projection.bias, projection.shift, strict=True
    ):
        lowest = int(bias) + int(np.minimum(weights * off, weights * on).sum())
        terms = [
            (place, circuit.input(column) ^ (rise < 0))
            for column, rise in zip(columns, (weights * (on - off)).tolist(), strict=True)
            for place in range(abs(rise).bit_length())
            if abs(rise) >> place & 1
        ]
        yield circuit.add(terms), lowest, int(shift)


def _branches(circuit: Circuit, tree: Tree, conditions: list[Wire]) -> list[Wire]:
    """Whether each node goes right."""
    branches = []
    chains = np.stack([tree.condition, tree.negate, tree.boundary], axis=-1)
    for chain in chains.tolist():
        right = TRUE
        for condition, negate, boundary in reversed(chain):
            if condition >= 0:
                join = circuit.and_ if boundary else circuit.or_
                right = join(conditions[condition] ^ negate, right)
        branches.append(right)
    return branches


def _reaches(circuit: Circuit, tree: Tree, branches: list[Wire], marked: NDArray) -> Wire:
    """Whether the leaf that a row reaches is a marked one."""
    # Children index this list as they are: nodes from its start, and ~leaf from its end.
    wires = [FALSE] * len(branches) + np.where(marked[::-1], TRUE, FALSE).tolist()
    for node, (left, right) in reversed(list(enumerate(tree.children.tolist()))):
        wires[node] = circuit.choose(branches[node], wires[left], wires[right])
    return wires[0]


def _is_positive(
    circuit: Circuit,
    trees: Sequence[Tree],
    branches: list[list[Wire]],
    leaves: list[NDArray[np.int64]],
    bias: int,
) -> Wire:
    """Whether the bias and the trees' scores for one output add up to more than zero."""
    lowest = bias + sum(int(scores.min()) for scores in leaves)
    rises = {t: scores - scores.min() for t, scores in enumerate(leaves) if np.ptp(scores)}
    if len(rises) == 1:
        [(t, rise)] = rises.items()
        return _reaches(circuit, trees[t], branches[t], lowest + rise > 0)
    terms = [
        (place, _reaches(circuit, trees[t], branches[t], rise >> place & 1))
        for t, rise in rises.items()
        for place in range(int(rise.max()).bit_length())
    ]
    return circuit.at_least(circuit.add(terms), 1 - lowest)


def _varint(number: int) -> Iterator[int]:
    while number >= 0x80:
        yield number & 0x7F | 0x80
        number >>= 7
    yield number


def _symbols(kind: str, names: Sequence[str]) -> str:
    """A name ends with its line, so its white space becomes underscores."""
    return "".join(f"{kind}{k} {'_'.join(name.split()) or '_'}\n" for k, name in enumerate(names))
