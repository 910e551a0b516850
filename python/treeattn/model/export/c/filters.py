"""Fixed filters in C: from keys to samples, and from samples to one position's values."""

import numpy as np

from treeattn.model.export.c.code import Code, block, loop, stored
from treeattn.model.export.c.values import Values
from treeattn.model.export.c.windows import Taps
from treeattn.model.filters import SUM, Filters

UNROLLED = 4  # products in a step of the loop


def samples(code: Code, name: str, filters: Filters, values: Values, columns: np.ndarray) -> str:
    """A function that writes one place's samples. `columns` are the channels' places from there."""
    column = code.table(f"{name}_column", columns)("i")
    exponent = code.table(f"{name}_exponent", filters.exponent)("i")
    offset = code.table(f"{name}_offset", filters.offset, "int32_t")("i")
    steps = f"{values.steps(code)}(key, {exponent}) - ({offset})"
    body = [
        f"const int32_t key = {values.key(code, f'from[{column}]')};",
        f"const int32_t x = {'key == INT32_MIN ? 0 : ' * values.may_miss}{steps};",
        "samples[i] = (int16_t)(x < -32768 ? -32768 : x > 32767 ? 32767 : x);",
    ]
    parameters = f"const {values.kind}* from, int16_t* samples"
    return code.function(f"{name}_samples", parameters, [loop("i", len(columns), body)])


def lengths(filters: Filters) -> list[int]:
    """The weights that are stored for each filter."""
    return [max(each.half, UNROLLED) for each in filters.bank]


def body(code: Code, name: str, filters: Filters, taps: Taps, steps: tuple[int, int]) -> list[str]:
    """The two halves of the window are folded together first, which halves the products."""
    bank, sizes, middle = filters.bank, lengths(filters), taps.count // 2
    longest, half = max(sizes), max(each.half for each in bank)
    padded = [np.pad(f.later_weights(), (0, n - f.half)) for f, n in zip(bank, sizes, strict=True)]
    weights = code.array(f"{name}_weights", np.concatenate(padded), "int8")
    start = code.table(f"{name}_start", [longest * (each.kind == SUM) for each in bank])("f")
    shift = code.table(f"{name}_shift", [each.shift for each in bank])("f")
    sample = f"from[place * {steps[0]} + c * {steps[1]}]"
    sample = f"place == {taps.places} ? 0 : {sample}" if taps.padded else sample
    later, earlier = f"(int32_t)window[{middle} + t]", f"window[{middle - 1} - t]"
    within = f"t >= {half} ? 0 : " * (half < longest)
    fold = [f"folded[t] = {within}{later} - {earlier};"]
    has_sums = any(each.kind == SUM for each in bank)
    fold += [f"folded[{longest} + t] = {within}{later} + {earlier};"] * has_sums
    products = [f"sum += x[{k}] * {stored('int8', f'weight[{k}]')};" for k in range(UNROLLED)]
    each_filter = [
        f"const int32_t* x = folded + {start};",
        f"const int32_t* const end = x + {code.table(f'{name}_length', sizes)('f')};",
        f"const int shift = {shift};",
        "int32_t sum = 0;",
        block(f"for (; x != end; x += {UNROLLED}, weight += {UNROLLED})", products),
        "*out++ = shift ? (sum < 0 ? -sum : sum) >> shift : sum;",
    ]
    code.stack_bytes += 2 * taps.count + 4 * longest * (1 + has_sums)
    each_channel = [
        f"int16_t window[{taps.count}], *next = window;",
        f"int32_t folded[{longest * (1 + has_sums)}];",
        f"const int8_t* weight = {weights};",
        taps.each([f"*next++ = (int16_t)({sample});"]),
        loop("t", longest, fold),
        loop("f", len(bank), each_filter),
    ]
    return [loop("c", taps.shape.channels, each_channel)]
