"""A Linear in C: from keys to levels, and from levels to sums."""

import numpy as np

from treeattn.model.export.c.code import Code, loop, stored
from treeattn.model.export.c.values import Values
from treeattn.model.forest import Activation, Linear

_MOST_SUMS = 6  # that stay in a Cortex-M's registers
_ACTIVATIONS = {Activation.RELU: "sum < 0 ? 0 : sum", Activation.ABSOLUTE: "sum < 0 ? -sum : sum"}
_CLAMP = """\
TREEATTN_INLINE int32_t @clamp(int32_t x, int32_t size) {
  return x > size ? size : x < -size ? -size : x;
}"""


def levels(code: Code, name: str, linear: Linear, values: Values, columns: np.ndarray) -> str:
    """A function that writes one place's levels. `columns` are the channels' places from there."""
    column = code.table(f"{name}_column", columns[linear.columns])("i")
    exponent = code.table(f"{name}_exponent", linear.exponent)
    offset = code.table(f"{name}_offset", linear.offset, "int32_t")
    clamp = code.define("clamp", _CLAMP)
    steps = f"{values.steps(code)}(key, {exponent('i')}) - ({offset('i')})"
    if linear.gain is not None:
        steps = f"{clamp}({steps}, 32767) * {code.table(f'{name}_gain', linear.gain)('i')} >> 8"
    level = f"{clamp}({steps}, 127)"
    if values.may_miss:
        level = f"key == INT32_MIN ? {code.table(f'{name}_fill', linear.fill)('i')} : {level}"
    key = values.key(code, f"from[{column}]")
    body = [f"const int32_t key = {key};", f"levels[i] = (int8_t)({level});"]
    parameters = f"const {values.kind}* from, int8_t* levels"
    return code.function(f"{name}_levels", parameters, [loop("i", len(linear.columns), body)])


def packing(linear: Linear) -> tuple[int, int, int]:
    """A weight's bits, the passes over the levels, and the outputs of each pass."""
    outputs, weights = len(linear.weights), linear.weights.astype(np.int64)
    bits = int(max(weights.max(initial=0), ~weights.min(initial=0))).bit_length() + 1
    passes = -(-outputs // (4 if bits <= 4 else min(32 // bits, _MOST_SUMS)))
    return bits, passes, -(-outputs // passes)


def sums(code: Code, name: str, linear: Linear) -> str:
    """A function from all levels to the outputs. A word has a term's weights for one pass."""
    (outputs, terms), (bits, passes, count) = linear.weights.shape, packing(linear)
    weights = linear.weights.astype(np.int64)
    kind = next(f"uint{size}" for size in (8, 16, 32) if size >= count * bits)
    fields = np.pad(weights % 2**bits, [(0, passes * count - outputs), (0, 0)])
    words = (fields.reshape(passes, count, terms) << bits * np.arange(count)[:, None]).sum(1)
    array = code.array(f"{name}_weights", words, kind)

    inner = [f"const uint32_t word = {stored(kind, '*next')};", "const int32_t x = levels[i];"]
    inner += [
        f"sum{j} += x * ((int32_t)(word << {32 - bits * (j + 1)}) >> {32 - bits});"
        for j in range(count)
    ]
    one_pass = [f"int32_t {', '.join(f'sum{j} = 0' for j in range(count))};"]
    one_pass.append(loop("i", terms, [*inner, "++next;"]))
    one_pass += [
        f"if (pass < {passes - 1}) " * ((passes - 1) * count + j >= outputs)
        + f"out[pass * {count} + {j}] = sum{j};"
        for j in range(count)
    ]
    bias = code.table(f"{name}_bias", linear.bias, "int32_t")
    shift = code.table(f"{name}_shift", linear.shift)
    finish = [
        f"const int32_t sum = (out[p] + {bias('p')}) >> {shift('p')};",
        f"out[p] = {_ACTIVATIONS.get(linear.activation, 'sum')};",
    ]
    body = [f"const {kind}_t* next = {array};", loop("pass", passes, one_pass)]
    body.append(loop("p", outputs, finish))
    return code.function(f"{name}_sums", "const int8_t* levels, int32_t* out", body, "APART")


def projection(code: Code, name: str, linear: Linear, values: Values, columns: np.ndarray) -> str:
    body = [
        f"int8_t levels[{max(len(linear.columns), 1)}];",
        f"{levels(code, name, linear, values, columns)}(row, levels);",
        f"{sums(code, name, linear)}(levels, out);",
    ]
    return code.function(f"{name}_project", f"const {values.kind}* row, int32_t* out", body)
