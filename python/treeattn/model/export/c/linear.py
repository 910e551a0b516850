"""A Linear in C: from keys to levels, and from levels to sums."""

from typing import NamedTuple

import numpy as np

from treeattn.model.export.c.code import Code, block, literal, loop, stored
from treeattn.model.export.c.values import Values
from treeattn.model.forest import RAMP_TOP, Activation, Forest, Linear

_NARROW = ("int8_t", "uint8_t", "int16_t")
_MOST_SUMS = 6  # that stay in a Cortex-M's registers
_MIN_STRETCH = 10  # terms; shorter ones do not repay taking two lanes apart
_ACTIVATIONS = {Activation.RELU: "sum < 0 ? 0 : sum", Activation.ABSOLUTE: "sum < 0 ? -sum : sum"}
_CLAMP = """\
TREEATTN_INLINE int32_t @clamp(int32_t x, int32_t size) {
  return x > size ? size : x < -size ? -size : x;
}"""


def levels(code: Code, name: str, linear: Linear, values: Values, columns: np.ndarray) -> str:
    """A function that writes one place's levels. `columns` are the channels' places from there."""
    column = code.table(f"{name}_column", columns[linear.columns])("i")
    offset = code.table(f"{name}_offset", linear.offset, "int32_t")
    clamp = code.define("clamp", _CLAMP)
    if values.kind in _NARROW and np.isin(linear.exponent, range(15)).all():  # cannot overflow
        scale = code.table(f"{name}_factor", 1 << linear.exponent.astype(np.int64))
        steps = f"key * {scale('i')}"
    else:
        steps = f"{values.steps(code)}(key, {code.table(f'{name}_exponent', linear.exponent)('i')})"
    steps += f" - ({offset('i')})"
    if linear.gain is not None:
        steps = f"{clamp}({steps}, 32767) * {code.table(f'{name}_gain', linear.gain)('i')} >> 8"
    level = f"{clamp}({steps}, 127)"
    if values.may_miss:
        level = f"key == INT32_MIN ? {code.table(f'{name}_fill', linear.fill)('i')} : {level}"
    key = values.key(code, f"from[{column}]")
    body = [f"const int32_t key = {key};", f"levels[i] = (int8_t)({level});"]
    parameters = f"const {values.kind}* from, int8_t* levels"
    return code.function(f"{name}_levels", parameters, [loop("i", len(linear.columns), body)])


class Packing(NamedTuple):
    """A word has one term's weights for the outputs of one pass.

    With two lanes a register holds two sums of 16 bits, so one product serves both. Those weights
    are stored plus half their range, and the sums are taken apart after each stretch of terms.
    """

    bits: int
    lanes: int
    passes: int
    registers: int
    stretch: int

    @classmethod
    def of(cls, weights: np.ndarray, signed: bool = True) -> "Packing":
        """`signed` says whether the levels can be negative."""
        (outputs, terms), weights = weights.shape, weights.astype(np.int64)
        bits = int(max(weights.max(initial=0), ~weights.min(initial=0))).bit_length() + 1
        parts = (
            [128 * abs(weights)] if signed else [RAMP_TOP * (s * weights).clip(0) for s in (1, -1)]
        )
        pieces = 1
        while outputs > 2 and terms and (pieces == 1 or terms >= pieces * _MIN_STRETCH):
            stretch, pieces = -(-terms // pieces), pieces + 1 + pieces // 4
            starts = np.arange(0, terms, stretch)
            if all(np.add.reduceat(part, starts, 1).max() < 2**15 for part in parts):
                passes = -(-outputs // (2 * min(16 // bits, _MOST_SUMS - 1)))
                return cls(bits, 2, passes, -(-outputs // (2 * passes)), stretch)
        passes = -(-outputs // (4 if bits <= 4 else min(32 // bits, _MOST_SUMS)))
        return cls(bits, 1, passes, -(-outputs // passes), terms)


def sums(code: Code, name: str, linear: Linear) -> str:
    """A function from all levels to the outputs."""
    bias = code.table(f"{name}_bias", linear.bias, "int32_t")
    shift = code.table(f"{name}_shift", linear.shift)
    body = [f"const int32_t sum = (out[p] + {bias('p')}) >> {shift('p')};"]
    body.append(f"out[p] = {_ACTIVATIONS.get(linear.activation, 'sum')};")
    body = [*_products(code, name, linear.weights, True), loop("p", len(linear.bias), body)]
    return code.function(f"{name}_sums", "const int8_t* levels, int32_t* out", body, "APART")


def ramps(code: Code, name: str, forest: Forest, mixes: str) -> list[str]:
    """Adds the ramps to `scores`, from the projections in the array `mixes`."""
    if forest.ramps is None:
        return []
    (count, outputs), name = forest.ramps.weights.shape, f"{name}_ramps"
    height = f"mixes[r] < 0 ? 0 : mixes[r] > {RAMP_TOP} ? {RAMP_TOP} : mixes[r]"
    if outputs == 1:
        weight = code.table(f"{name}_weights", forest.ramps.weights, "int32_t")
        body = [
            "int32_t out[1] = {0};",
            loop("r", count, [f"out[0] += {weight('r')} * ({height});"]),
        ]
    else:
        body = [f"int8_t levels[{count}];", f"int32_t out[{outputs}];"]
        body.append(loop("r", count, [f"levels[r] = (int8_t)({height});"]))
        body += _products(code, name, forest.ramps.weights.T, False)
    body.append(loop("v", outputs, [f"scores[v] += out[v] * {forest.ramps.scale};"]))
    function = code.function(name, "const int32_t* mixes, int32_t* scores", body, "APART")
    return [f"{function}({mixes}, scores);"]


def _products(code: Code, name: str, weights: np.ndarray, signed: bool) -> list[str]:
    """Sets `out` to the weights [outputs, terms] times `levels`."""
    (outputs, terms), packing = weights.shape, Packing.of(weights, signed)
    bits, lanes, passes, registers, stretch = packing
    count, half, whole = lanes * registers, 2 ** (bits - 1), stretch == terms
    fields = (weights.astype(np.int64) + half * (lanes - 1)) % 2**bits
    fields = np.pad(fields, [(0, passes * count - outputs), (0, 0)], constant_values=half)
    shifts = (bits * np.arange(registers)[:, None] + 16 * np.arange(lanes)).reshape(-1, 1)
    words = (fields.reshape(passes, count, terms) << shifts).sum(1)
    words = np.concatenate(
        [part.ravel() for part in np.split(words, range(stretch, terms, max(stretch, 1)), 1)]
    )
    kind = next(f"uint{size}" for size in (8, 16, 32) if size >= shifts.max() + bits)
    body = [f"const {kind}_t* next = {code.array(f'{name}_weights', words, kind)};"]

    inner = [f"const uint32_t word = {stored(kind, '*next')};", "++next;"]
    if lanes == 1:
        inner.append("const int32_t x = levels[i];")
        start, ends = "int32_t", [f"sum{j}" for j in range(registers)]
        terms_of = [
            f"((int32_t)(word << {32 - bits * (j + 1)}) >> {32 - bits})" for j in range(registers)
        ]
    else:
        inner.append(f"const uint32_t x = (uint32_t)levels[{'i' if whole else 'first + i'}];")
        terms_of = [f"(word >> {bits * j} & mask)" for j in range(registers)]
        halves = ("(int32_t)(sum{} & 0xffff) - 0x8000", "(int32_t)(sum{} >> 16) - 0x8000")
        start, ends = "uint32_t", [each.format(j) for j in range(registers) for each in halves]
    inner += [f"sum{j} += x * {term};" for j, term in enumerate(terms_of)]
    length = terms if whole else "length"
    firsts = ", ".join(f"sum{j} = {'0' if lanes == 1 else 'start'}" for j in range(registers))
    one_pass = [f"{start} {firsts};", loop("i", length, inner)]
    for j, end in enumerate(ends):
        last = (outputs - 1 - j) // count  # the last pass that has this output
        line = f"out[pass * {count} + {j}] {'=' if whole else '+='} {end};"
        one_pass += [
            f"if (pass <= {last}) " * (last < passes - 1) + line
            if last >= 0
            else f"(void)sum{j // lanes};"
        ]
    if lanes == 1:
        return [*body, loop("pass", passes, one_pass)]
    # A mask that the compiler cannot see stays in a register, which saves the shifts.
    body.append(f"const volatile uint32_t hidden = {literal((2**bits - 1) * 0x10001, 'uint32')};")
    body.append("const uint32_t mask = hidden;")
    excess = literal(half * 0x10001, "uint32")
    each = [
        "int32_t total = 0;",
        loop("i", length, [f"total += levels[{'i' if whole else 'first + i'}];"]),
    ]
    each += [
        f"const uint32_t start = 0x80008000u - (uint32_t)total * {excess};",
        loop("pass", passes, one_pass),
    ]
    if whole:
        return body + each
    each.insert(0, f"const int length = {terms} - first < {stretch} ? {terms} - first : {stretch};")
    head = f"for (int first = 0; first < {terms}; first += {stretch})"
    return [*body, loop("p", outputs, ["out[p] = 0;"]), block(head, each)]


def projection(code: Code, name: str, linear: Linear, values: Values, columns: np.ndarray) -> str:
    body = [
        f"int8_t levels[{max(len(linear.columns), 1)}];",
        f"{levels(code, name, linear, values, columns)}(row, levels);",
        f"{sums(code, name, linear)}(levels, out);",
    ]
    return code.function(f"{name}_project", f"const {values.kind}* row, int32_t* out", body)
