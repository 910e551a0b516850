"""The meaning of a PLA file: from its cubes to rows of the truth table."""

import warnings

import numpy as np

from treeattn.io.function import Bits, BooleanFunction, all_rows, row_keys
from treeattn.io.pla import EITHER, ONE, ZERO, Cubes

MAX_ENUMERATED_INPUTS = 20
MAX_BITS = 2**27  # rows times the inputs and outputs, of a table that is enumerated or sampled
SAMPLED_ROWS = 2**15


def to_function(cubes: Cubes) -> BooleanFunction:
    """The whole table where it can be enumerated and is defined; otherwise samples of it."""
    marks = _marks(cubes)
    partial = cubes.type in ("fr", "fdr")  # rows that no cube covers are unknown
    listed = partial and not (cubes.inputs == EITHER).any()
    if listed:
        rows, marks = _as_written(cubes, marks)
    elif _can_enumerate(cubes):
        rows, marks = all_rows(cubes.inputs.shape[1]), _unite_over_table(cubes, marks)
    else:
        rows = _sample(cubes)
        marks = _unite_over_rows(cubes, marks, rows)
        warnings.warn(
            f"a function of {rows.shape[1]} inputs is too wide to enumerate, so {len(rows):,} rows "
            "were sampled from its cubes; a model of them may be wrong on other rows",
            stacklevel=2,
        )
    on, off, free = marks.transpose(1, 0, 2)
    on = on if "f" in cubes.type else ~off
    if len(clashes := np.argwhere(on & off & ~free)):
        row, output = clashes[0]
        bits = "".join(map(str, rows[row].astype(int)))
        raise ValueError(f"{cubes.output_names[output]} is both on and off for the inputs {bits}")
    care = ~free & (on | off) if partial else ~free
    names, specified = (cubes.input_names, cubes.output_names), not listed and _can_enumerate(cubes)
    function = BooleanFunction(rows, on & care, care, *names, specified)
    return (
        function.take(np.flatnonzero(marks.any(axis=(1, 2))))
        if partial and not listed
        else function
    )


def _marks(cubes: Cubes) -> Bits:
    """[C, 3, V]: whether each cube puts each output in the on, off and don't-care set."""
    sets = (("f", ONE), ("r", ZERO), ("d", EITHER))
    return np.stack([(cubes.outputs == code) & (name in cubes.type) for name, code in sets], 1)


def _row_limit(cubes: Cubes) -> int:
    return MAX_BITS // (cubes.inputs.shape[1] + cubes.outputs.shape[1])


def _can_enumerate(cubes: Cubes) -> bool:
    n_inputs = cubes.inputs.shape[1]
    return n_inputs <= MAX_ENUMERATED_INPUTS and 2**n_inputs <= _row_limit(cubes)


def _as_written(cubes: Cubes, marks: Bits) -> tuple[Bits, Bits]:
    """Single rows are samples: they keep their order, their repeats and their noise."""
    rows = cubes.inputs == ONE
    _, group = np.unique(row_keys(rows), return_inverse=True)
    free = np.zeros_like(marks[:, 2])
    np.logical_or.at(free, group, marks[:, 2])
    marks[:, 2] = free[group]
    return rows, marks


def _unite_over_table(cubes: Cubes, marks: Bits) -> Bits:
    table = np.zeros((2,) * cubes.inputs.shape[1] + marks.shape[1:], bool)
    for cube, mark in zip(cubes.inputs[:, ::-1], marks, strict=True):
        table[tuple(slice(None) if code == EITHER else code for code in cube.tolist())] |= mark
    return table.reshape(-1, *marks.shape[1:])


def _unite_over_rows(cubes: Cubes, marks: Bits, rows: Bits) -> Bits:
    united = np.zeros((len(rows), *marks.shape[1:]), bool)
    columns = np.packbits(rows.T, axis=1)
    literals = np.stack([~columns, columns])
    for cube, mark in zip(cubes.inputs, marks, strict=True):
        fixed = np.flatnonzero(cube != EITHER)
        inside = np.bitwise_and.reduce(literals[cube[fixed], fixed])
        united[np.flatnonzero(np.unpackbits(inside, count=len(rows)))] |= mark
    return united


def _sample(cubes: Cubes) -> Bits:
    """Rows inside the cubes (a half), one bit away from those (a quarter), and anywhere."""
    random = np.random.default_rng(0)
    count = min(max(SAMPLED_ROWS, 4 * len(cubes.inputs)), _row_limit(cubes))
    rows = random.integers(2, size=(count, cubes.inputs.shape[1]), dtype=bool)
    if len(cubes.inputs):
        near = count * 3 // 4
        drawn = cubes.inputs[np.resize(random.permutation(len(cubes.inputs)), near)]
        np.copyto(rows[:near], drawn == ONE, where=drawn != EITHER)
        moved = np.arange(count // 2, near)
        rows[moved, random.integers(rows.shape[1], size=len(moved))] ^= True
    return rows[np.unique(row_keys(rows), return_index=True)[1]]
