"""A forest as straight-line code, which spends flash to save a microcontroller's instructions.

Sums of several outputs or projections share 32-bit words, each in a lane that cannot overflow.
"""

from collections import Counter
from collections.abc import Callable

import numpy as np

from treeattn.model.export.c import linear
from treeattn.model.export.c.code import Code, block, literal, loop, narrowest, stored
from treeattn.model.export.c.lowering import Branch, Ladder, Lowered
from treeattn.model.forest import Linear

_TREES_PER_FUNCTION = 6  # as many leaves as stay in registers until they are added
_BRANCHES_PER_FUNCTION = 200  # for one output; longer functions are slow to compile
_WORDS_PER_PASS = 6  # the projections' sums that stay in registers
_BRANCHES_FOR_RANK = 12  # a column that fewer read is not worth ranking first


def forest_function(code: Code, name: str, lowered: Lowered) -> str:
    """A function from a row to the forest's scores."""
    forest = lowered.forest
    scaled = [tree.scale * tree.leaves.astype(np.int64) for tree in forest.trees]
    lows = [leaves.min(axis=0) for leaves in scaled]
    lanes = _Lanes(sum(int(np.ptp(leaves, axis=0).max()) for leaves in scaled))
    packed = [lanes.pack(leaves - low) for leaves, low in zip(scaled, lows, strict=True)]
    bias = forest.bias + sum(lows, np.int64(0))
    n_words = lanes.words(len(bias))

    facts = _Facts(code, name, lowered)
    body = [f"uint32_t sums[{n_words}];", *facts.preparation]
    body += [f"sums[{w}] = 0;" for w in range(n_words)]  # an initialiser would call memset
    most = max(map(len, lowered.trees), default=1)
    size = _TREES_PER_FUNCTION if n_words > 1 else max(1, _BRANCHES_PER_FUNCTION // most)
    for first in range(0, len(packed), size):
        group = range(first, min(first + size, len(packed)))
        body.append(f"{_trees(code, name, group, facts, packed)}(row, &facts, sums);")
    body += [
        f"scores[{v}] = (int32_t)({lanes.lane('sums', v)} + {literal(low, 'uint32')});"
        for v, low in enumerate(bias)
    ]
    body += linear.ramps(code, name, forest, "facts.mixes")
    parameters = f"const {lowered.values.kind}* row, int32_t* scores"
    return code.function(f"{name}_forest", parameters, [*body, "(void)row, (void)facts;"], "APART")


class _Lanes:
    """The division of 32-bit words among sums from 0 to `largest`."""

    def __init__(self, largest: int) -> None:
        self.count = 32 // min(max(largest.bit_length(), 1), 32)
        self.bits = 32 // self.count

    def words(self, sums: int) -> int:
        return -(-sums // self.count)

    def pack(self, values: np.ndarray) -> np.ndarray:
        padded = np.pad(values.astype(np.int64), [(0, 0), (0, -values.shape[1] % self.count)])
        lanes = padded.reshape(len(values), self.words(values.shape[1]), self.count)
        return (lanes << np.arange(self.count) * self.bits).sum(axis=2)

    def lane(self, array: str, index: int) -> str:
        word, lane = divmod(index, self.count)
        return f"({array}[{word}] >> {lane * self.bits} & {literal(2**self.bits - 1, 'uint32')})"


class _Facts:
    """What is worked out once for a row: the projections, and the ranks of much-read columns."""

    def __init__(self, code: Code, name: str, lowered: Lowered) -> None:
        self.code, self.lowered, self.type = code, lowered, f"@{name}_facts"
        reads = Counter(b.rung[0] for tree in lowered.trees for b in tree if b.rung is not None)
        ranked = [
            index
            for index, ladder in enumerate(lowered.ladders)
            if lowered.on_column(ladder)
            and (reads[index] >= _BRANCHES_FOR_RANK or not self._is_plain(ladder))
        ]
        self.places = {index: place for place, index in enumerate(ranked)}
        kind = narrowest([0, *(len(lowered.ladders[index].keys) for index in ranked)])
        projection = lowered.forest.projection
        fields = [f"{kind}_t ranks[{max(len(ranked), 1)}];"]
        self.preparation = [f"{self.type} facts;", "facts.ranks[0] = 0;"]
        for place, index in enumerate(ranked):
            ladder = lowered.ladders[index]
            rank = _rank(ladder, 0, len(ladder.keys))
            rank = f"key == INT32_MIN ? {ladder.route} : {rank}" if ladder.route else rank
            lines = [f"const int32_t key = {lowered.values.key(code, self._element(ladder))};"]
            lines.append(f"facts.ranks[{place}] = ({kind}_t)({rank});")
            self.preparation.append(block("", lines).lstrip())
        if projection is not None:
            fields.append(f"int32_t mixes[{len(projection.bias)}];")
            self.preparation.append(
                f"{_projection(code, name, lowered, projection)}(row, facts.mixes);"
            )
        code.define(f"{name}_facts", f"{block('typedef struct', fields)} {self.type};")

    def test(self, index: int, rung: int, when: bool) -> str:
        ladder, values = self.lowered.ladders[index], self.lowered.values
        bound = int(ladder.keys[rung])
        if index in self.places:
            value, bound = f"facts->ranks[{self.places[index]}]", rung
            if ladder.equals:  # of equal keys, the rank is the first one's
                bound = int(np.searchsorted(ladder.keys, ladder.keys[rung]))
        elif not self.lowered.on_column(ladder):
            value = f"facts->mixes[{ladder.feature - self.lowered.forest.n_columns}]"
        else:
            value, keys = values.quick_key(self.code, self._element(ladder), ladder.keys)
            bound = int(keys[rung])
        relation = (("<=", ">"), ("!=", "=="))[ladder.equals][when]
        return f"{value} {relation} {literal(bound)}"

    def _is_plain(self, ladder: Ladder) -> bool:
        """Whether one comparison of the value itself will do."""
        kind = self.lowered.values.kind
        limits = np.iinfo("int32" if kind == "float" else kind.removesuffix("_t"))
        low = 0 if kind == "float" else limits.min
        inside = low <= ladder.keys[0] and ladder.keys[-1] < limits.max
        return bool(inside) and not (ladder.equals or ladder.route)

    def _element(self, ladder: Ladder) -> str:
        return f"row[{self.lowered.columns[ladder.feature]}]"


def _rank(ladder: Ladder, low: int, high: int) -> str:
    """A search by halving. For equalities it gives the rung that holds, or else their count."""
    if low == high:
        if not ladder.equals or low == len(ladder.keys):
            return str(low)
        return f"key == {literal(ladder.keys[low])} ? {low} : {len(ladder.keys)}"
    half = (low + high) // 2
    upper, lower = _rank(ladder, half + 1, high), _rank(ladder, low, half)
    return f"key > {literal(ladder.keys[half])} ? ({upper}) : ({lower})"


def _projection(code: Code, name: str, lowered: Lowered, p: Linear) -> str:
    reach = p.reach
    lanes, values, n_inputs = _Lanes(2 * int(reach.max())), lowered.values, len(p.columns)
    weights, starts = lanes.pack(p.weights.T), lanes.pack(reach[None])[0]
    body = [f"int8_t levels[{max(n_inputs, 1)}];", f"uint32_t sums[{len(starts)}];"]
    body.append(f"{linear.levels(code, name, p, values, lowered.columns)}(row, levels);")
    for first in range(0, len(starts), _WORDS_PER_PASS):
        words = range(first, min(first + _WORDS_PER_PASS, len(starts)))
        array = code.array(f"{name}_weights{first}", weights[:, words], "uint32")
        elements = (stored("uint32", f"{array}[i * {len(words)} + {w - first}]") for w in words)
        steps = [
            f"sum{w} += (uint32_t)levels[i] * {e};" for w, e in zip(words, elements, strict=True)
        ]
        body += [f"uint32_t sum{w} = {literal(starts[w], 'uint32')};" for w in words]
        body += [loop("i", n_inputs, steps), *(f"sums[{w}] = sum{w};" for w in words)]
    body += [
        f"out[{j}] = (int32_t)({lanes.lane('sums', j)} + {literal(bias, 'uint32')}) >> {shift};"
        for j, (bias, shift) in enumerate(zip(p.bias - reach, p.shift, strict=True))
    ]
    parameters = f"const {values.kind}* row, int32_t* out"
    return code.function(f"{name}_project", parameters, body, "APART")


def _trees(code: Code, name: str, group: range, facts: _Facts, packed: list[np.ndarray]) -> str:
    n_words = packed[0].shape[1]
    if n_words == 1:
        body, ending = ["uint32_t sum = sums[0];"], ["sums[0] = sum;"]
    else:
        body = [f"const uint32_t* leaf{t};" for t in group]
        ending = [
            f"sums[{w}] += {' + '.join(stored('uint32', f'leaf{t}[{w}]') for t in group)};"
            for w in range(n_words)
        ]
    for t in group:
        if n_words == 1:
            at_leaf = [f"sum += {literal(word, 'uint32')};" for word in packed[t][:, 0]]
        else:
            array = code.array(f"{name}_leaves{t}", packed[t], "uint32")
            at_leaf = [f"leaf{t} = {array} + {at * n_words};" for at in range(len(packed[t]))]
        body += _walk(f"tree{t}", facts.lowered.trees[t], facts.test, at_leaf)
    parameters = (
        f"const {facts.lowered.values.kind}* row, const {facts.type}* facts, uint32_t* sums"
    )
    body += [*ending, "(void)row, (void)facts;"]
    return code.function(f"{name}_trees{group[0]}", parameters, body, "SMALL")


def _walk(
    name: str, branches: list[Branch], test: Callable[..., str], at_leaf: list[str]
) -> list[str]:
    """Jumps, not nested blocks, since compilers limit how deep those may go."""
    lines, targets = [], {branch.target for branch in branches}
    for at, (rung, when, target) in enumerate(branches):
        turn = (
            f"goto {name}_{target};"
            if target >= 0
            else f"{{ {at_leaf[~target]} goto {name}_end; }}"
        )
        condition = "" if rung is None else f"if ({test(*rung, when)}) "
        lines.append(f"{name}_{at}: " * (at in targets) + condition + turn)
    return [*lines, f"{name}_end:;"]
