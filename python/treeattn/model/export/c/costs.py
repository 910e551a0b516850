"""What the default export takes on a Cortex-M3, at GCC's -O2, without a compiler.

The tables' bytes are counted. The other constants come from the disassembly of each loop, and
benchmarks/costs.py compares the result with measurements.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from treeattn.model.export.c import compact, filters, linear, sliced
from treeattn.model.export.c.code import Code
from treeattn.model.export.c.leaves import Leaves, LoneLeaves
from treeattn.model.export.c.lowering import Branch, Group, Ladder, Lowered, lower
from treeattn.model.export.c.stages import Writer, scores_body
from treeattn.model.export.c.values import PASSED, Values
from treeattn.model.export.c.windows import Taps
from treeattn.model.filters import Filters
from treeattn.model.forest import Linear, Task
from treeattn.model.stages import Network, Pool, Shape, Stage

_REACHED = 0.6  # the share of a sliding tree's leaves that some position of a word reaches
_SOFT_DOUBLE = 1700  # bytes of the library, which a regression's `predict` links


class Costs(NamedTuple):
    flash: int  # bytes of code and constants
    ram: int  # bytes, all on the stack
    instructions: int  # the mean of a prediction

    def __str__(self) -> str:
        return (
            f"about {self.flash:,} bytes of flash, {self.ram:,} of RAM and "
            f"{self.instructions:,} instructions on a Cortex-M3"
        )


def costs(network: Network, values: Values) -> Costs:
    code, outputs, parts = Code(), len(network.unit), []
    if (forest := network.forest) is not None:
        scores_body(code, network, values, compact.forest_function)
        parts.append(_forest(lower(forest, values, np.arange(forest.n_columns))))
    else:
        writer = Writer(code, network, values, compact.forest_function)
        writer.body()
        parts += _stages(writer, values)
    total, regression = np.array(parts), network.task is Task.VALUES
    flash = code.data_bytes + total[:, 0].sum() + 40 + _SOFT_DOUBLE * regression
    ram = total[:, 1].max() + code.stack_bytes + 4 * outputs + 12
    instructions = total[:, 2].sum() + outputs * (200 if regression else 7) + 10
    return Costs(round(flash), round(ram), round(instructions))


def _cost(flash: float = 0, ram: float = 0, instructions: float = 0) -> np.ndarray:
    return np.array([flash, ram, instructions], float)


def _stages(writer: Writer, given: Values) -> Iterator[np.ndarray]:
    within = {index for index, source in enumerate(writer.sources) if source in writer.slices}
    within |= {writer.sources[trees] for trees, slices in writer.slices.items() if slices.boxes}
    for index, (stage, source, shape) in enumerate(writer.network.sources()):
        values, operation = given if source is None else PASSED, stage.operation
        if isinstance(operation, Filters) and values.kind in ("float", "int32_t"):
            yield _cost(150, 0, (28 if values.of_floats else 14) * shape.size)
        if index in writer.slices:
            yield _sliced(writer.slices[index])
        elif index not in within:
            yield _stage(stage, shape, values)


def _stage(stage: Stage, shape: Shape, values: Values) -> np.ndarray:
    operation, target = stage.operation, stage.target(shape)
    taps, once = Taps(stage.axes(shape), shape), _cost()
    finding = 14 if taps.padded else 4  # a tap's place
    if isinstance(operation, Pool):
        each = _cost(40, 0, taps.count * (finding + 8 * shape.channels))
    elif isinstance(operation, Filters):
        sizes = filters.lengths(operation)
        work = taps.count * finding + 8 * max(sizes) + 3.9 * sum(sizes) + 14 * len(sizes)
        each = _cost(170, 0, shape.channels * work)
    elif isinstance(operation, Linear):
        once = _levels(operation, values) * [1, 0, taps.places]
        each = _sums(operation)
        if stage.window is not None:
            each += _cost(80, 0, taps.count * (finding + min(2 * len(operation.columns), 20)))
    else:
        each = _forest(lower(operation, values, np.arange(operation.n_columns)))
        if stage.window is not None:
            each += _cost(80, 0, taps.count * (finding + 4 * shape.channels))
    each += _cost(50, 100, 20)
    return once + each * [1, 1, target.height * target.width]


def _sliced(slices: sliced.Slices) -> np.ndarray:
    trees, pool, leaves = (
        slices.lowered.forest.trees,
        slices.pool,
        Leaves(slices.lowered, sliced.WORD),
    )
    blocks, segments = len(sliced.blocks(slices)), pool.window[1].positions
    words = segments * math.ceil(pool.reads / segments / sliced.WORD)
    slots = sum(int((tree.condition >= 0).sum()) for tree in trees)
    reached = _REACHED * (25 + 4 * leaves.n_sums)
    each = 75 * blocks + 11 * slots + (22 + reached) * len(leaves.values)
    each += len(trees) * (10 + 4 * len(leaves.base))
    ranking = blocks * pool.reads * (14 if slices.boxes is None else 18)
    if slices.boxes is not None:
        ranking += 5 * slices.boxes[1].shape.size
    return _cost(800, 180, words * each + ranking)


def _levels(weighed: Linear, values: Values) -> np.ndarray:
    inputs = len(weighed.columns)
    return _cost(190, inputs, 33 * inputs) if values.of_floats else _cost(90, inputs, 19 * inputs)


def _sums(weighed: Linear) -> np.ndarray:
    return _products(weighed.weights, True) + _cost(40, 36, 7 * len(weighed.bias))


def _products(weights: np.ndarray, signed: bool) -> np.ndarray:
    terms, (_, lanes, passes, registers, stretch) = (
        weights.shape[1],
        linear.Packing.of(weights, signed),
    )
    if lanes == 1:
        return _cost(50 + 16 * registers, 0, passes * (terms * (4 + 2 * registers) + 14))
    pieces = -(-terms // stretch)
    apart = 8 + registers * (7 + 4 * (pieces > 1))
    instructions = terms * (4 + passes * (4 + 2 * registers)) + pieces * (12 + passes * apart)
    return _cost(90 + 36 * registers + 70 * (pieces > 1), 0, instructions)


def _ramps(weights: np.ndarray) -> np.ndarray:
    count, outputs = weights.shape
    if outputs == 1:
        return _cost(50, 0, 6 * count + 10)
    return _products(weights.T, False) + _cost(70, count + 4 * outputs, 5 * count + 6 * outputs)


def _forest(lowered: Lowered) -> np.ndarray:
    layout, leaves, forest = *compact.plan(lowered), lowered.forest
    total = _cost(40, 50, 20 + 4 * len(leaves.base))
    if forest.projection is not None:
        total += _levels(forest.projection, lowered.values) + _sums(forest.projection)
        total += _cost(0, 4 * len(forest.projection.bias))
    if forest.ramps is not None:
        total += _ramps(forest.ramps.weights)
    if not forest.trees:
        return total
    gates = layout.gates[-1] * layout.test_bytes
    total += _cost(190, gates + 4 * leaves.n_sums, 20 + 4 * len(leaves.base))
    for group, ladders in lowered.groups().items():
        lengths = [len(ladder.keys) for ladder in ladders]
        counts, key = np.array(lengths), 6 * (group is not Group.MIX and lowered.values.of_floats)
        if group is Group.SINGLE:
            total += _cost(60, 0, 15 * len(ladders))
            continue
        if group is Group.EQUAL:
            total += _cost(100, 0, int((12 + key + 9 * counts).sum()))
            continue
        search = 8 * np.log2(counts + 1) if compact.halves(lengths) else 2.5 * counts + 4
        blocks = np.ceil(counts / layout.rungs)
        writing = 5 + 10 * blocks if blocks.max() > 1 else 6
        total += _cost(140, 0, (9 + key + search + writing).sum())
    adding = 14 + 3 * leaves.n_sums if leaves.in_registers else 20 + 4.5 * leaves.n_sums
    at_leaf = 10 if layout.direct else 20 if isinstance(leaves, LoneLeaves) else adding
    if not layout.direct:
        total += _cost(90 + 14 * min(leaves.n_sums, 16), 20)
    each = 6.5 + (layout.gate_bytes + layout.test_bytes > 2)
    walks = sum(_walk(tree, lowered.ladders, each) + at_leaf for tree in lowered.trees)
    return total + _cost(0, 0, walks)


def _walk(branches: list[Branch], ladders: list[Ladder], each: float) -> float:
    """A model holds no rows, so each rank of a ladder is taken to be equally likely."""
    reach, instructions = [1.0] + [0.0] * len(branches), 0.0
    for at, (rung, when, target) in enumerate(branches):
        taken = 1.0
        if rung is not None:
            count = len(ladders[rung[0]].keys)
            holds = (1 if ladders[rung[0]].equals else count - rung[1]) / (count + 1)
            taken = holds if when else 1 - holds
        instructions += reach[at] * (each + taken * (6 if target >= 0 else 3) + (1 - taken) * 0.5)
        reach[at + 1] += reach[at] * (1 - taken)
        if target >= 0:
            reach[target] += reach[at] * taken
    return instructions
