"""The C functions that turn scores into answers."""

import math
from typing import NamedTuple

import numpy as np

from treeattn.model.export.c.code import Code, loop
from treeattn.model.forest import Linear, Task
from treeattn.model.stages import Network, Pool, Stage

CERTAIN = 10_000  # a probability of 1

_ODDS = """\
// 2^15 * exp(-logit), for a score that is so far behind. A cubic gives the fraction of a halving.
TREEATTN_INLINE uint32_t @odds(uint32_t behind) {{
  const uint64_t halvings = (uint64_t)behind * {factor}u >> {shift};
  const uint32_t f = (uint32_t)halvings & 0xffff;
  if (halvings >> 20) return 0;
  const uint32_t drop = f * (22662u - (f * (7576u - (f * 1298u >> 16)) >> 16)) >> 16;
  return (32768u - drop) >> (halvings >> 16);
}}"""


class Function(NamedTuple):
    note: str
    signature: str
    body: list[str]


def answers(code: Code, network: Network, kind: str) -> list[Function]:
    """For rows of the C type `kind`."""
    count, functions = len(network.unit), [_value(network)]
    scored = [f"int32_t scores[{count}];", "@scores(row, scores);"]
    if network.task is Task.CLASSES:
        best = ["int best = 0;", loop("v", count, ["if (scores[v] > scores[best]) best = v;"])]
        body = [*best, "return best;"] if count > 1 else ["return scores[0] > 0;"]
        functions.append(
            Function("The class of some scores.", "int @class(const int32_t* scores)", body)
        )
        body = ["return @class(scores);"]
        predict = "The row's class, as a _CLASS_ constant.", f"int @predict(const {kind}* row)"
    elif network.task is Task.BITS:
        body = [loop("v", count, ["bits[v] = scores[v] > 0;"])]
        predict = "Writes the row's bits.", f"void @predict(const {kind}* row, uint8_t* bits)"
    else:
        body = [loop("v", count, ["values[v] = @value(scores, v);"])]
        predict = "Writes the row's values.", f"void @predict(const {kind}* row, double* values)"
    whole = _fixed if network.task is Task.VALUES else _probability
    return [*functions, Function(*predict, scored + body), whole(code, network)]


def decimals(network: Network) -> int:
    """The most decimal places with which any value fits in 32 bits; negative for larger values."""
    reach = sum(_reach(stage) for stage in network.stages if stage.adds)
    largest = np.max(np.abs(network.origin) + network.unit.astype(np.float64) * reach)
    return math.floor(math.log10(2e9 / max(largest, 1e-30)))


def _reach(stage: Stage) -> float:
    """No score that the stage adds is larger in size."""
    operation = stage.operation
    if isinstance(operation, Pool):
        return 2**31
    if isinstance(operation, Linear):
        sums = operation.reach + np.abs(operation.bias)
        return np.max(sums / np.exp2(operation.shift.astype(float))) + 1
    return operation.bound


def _value(network: Network) -> Function:
    body, terms = [], []
    for name, numbers in (("origin", network.origin), ("unit", network.unit)):
        texts = [f"(double){number!r}" for number in numbers.tolist()]
        if len(set(texts)) > 1:
            body.append(f"static const double {name}[] = {{{', '.join(texts)}}};")
        terms.append(f"{name}[output]" if len(set(texts)) > 1 else texts[0])
    note = "One score as a real number: a regression's value, or the logit of a class or bit."
    note = "One score as its class's share of the votes." if network.votes else note
    body.append(f"return {terms[0]} + {terms[1]} * (double)scores[output];")
    return Function(note, "double @value(const int32_t* scores, int output)", body)


def _ratio(number: float) -> tuple[int, int]:
    """A factor of 31 bits and a right shift that stand for a positive number below 2^31."""
    shift = int(np.clip(30 - math.frexp(number)[1], 0, 62))
    return min(round(number * 2**shift), 2**31 - 1), shift


def _fixed(code: Code, network: Network) -> Function:
    scale = 10.0 ** decimals(network)
    note = "A value times 10 to the power of _DECIMALS, without floating point."
    origins = np.round(network.origin * scale)
    factors, shifts = zip(*(_ratio(unit * scale) for unit in network.unit.tolist()), strict=True)
    origin = code.table("fixed_origin", origins, "int32_t")("output")
    factor = code.table("fixed_factor", factors, "int32_t")("output")
    shift = code.table("fixed_shift", shifts)("output")
    body = [
        f"const int64_t twice = (int64_t)scores[output] * 2 * {factor} >> {shift};",
        f"return (int32_t)({origin} + ((twice + 1) >> 1));",
    ]
    return Function(note, "int32_t @fixed(const int32_t* scores, int output)", body)


def _probability(code: Code, network: Network) -> Function:
    note = f"The probability of a class or bit, from 0 to {CERTAIN}, without floating point."
    signature = "int @probability(const int32_t* scores, int index)"
    if network.votes:
        factor, shift = _ratio(float(network.unit[0]) * 2 * CERTAIN)
        body = [f"return (int)((((int64_t)scores[index] * {factor} >> {shift}) + 1) >> 1);"]
        return Function(note, signature, body)
    factor, shift = _ratio(float(network.unit[0]) * 2**16 / math.log(2))
    odds, count = code.define("odds", _ODDS.format(factor=factor, shift=shift)), len(network.unit)
    if network.task is Task.CLASSES and count > 1:
        body = [
            "int32_t best = scores[0];",
            "uint32_t total = 0;",
            loop("v", count, ["if (scores[v] > best) best = scores[v];"]),
            loop("v", count, [f"total += {odds}((uint32_t)best - (uint32_t)scores[v]);"]),
            f"const uint32_t own = {odds}((uint32_t)best - (uint32_t)scores[index]);",
        ]
    else:
        score = "scores[index]" if network.task is Task.BITS else "index ? scores[0] : -scores[0]"
        body = [
            f"const int32_t score = {score};",
            f"const uint32_t other = {odds}((uint32_t)(score < 0 ? -score : score));",
            "const uint32_t own = score < 0 ? other : 32768u, total = other + 32768u;",
        ]
    body.append(f"return (int)((own * {CERTAIN} + total / 2) / total);")
    return Function(note, signature, body)
