"""The default form of a forest: a few bytes for each branch, and a short loop that follows them.

Each ladder is cut into blocks of a few rungs. A block has two gates in RAM: how many of its rungs
hold, and the complement. A branch is a gate's number and a test, with a rung in its high bits and
the target in its low ones. It is taken where `gate > test`, whichever truth it waits for.
"""

from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from treeattn.model.export.c import linear
from treeattn.model.export.c.code import Code, Read, block, literal, loop, narrowest, stored
from treeattn.model.export.c.leaves import Leaves, LoneLeaves
from treeattn.model.export.c.lowering import Group, Ladder, Lowered

_BRANCHES_PER_STEP = 4  # of the loop; more gain next to nothing
_MOST_SCANNED = 12  # rungs; halving is faster on longer ladders


@dataclass(frozen=True)
class Layout:
    direct: bool  # whether a target is a leaf's value, and not its number
    skips: int  # targets below this skip so many branches, and the others end the tree
    target_bits: int
    test_bytes: int
    gates: list[int]  # each ladder's first, and then their count. Gate 0 always passes.

    @property
    def rungs(self) -> int:
        """In a block."""
        return 1 << (8 * self.test_bytes - self.target_bits)

    @property
    def gate_bytes(self) -> int:
        return max(((self.gates[-1] - 1).bit_length() + 7) // 8, 1)

    @property
    def kind(self) -> str:
        return f"uint{8 * self.test_bytes}_t"

    @property
    def opened(self) -> str:
        """A gate whose first rung holds."""
        return f"(({self.kind})1 << {self.target_bits})" if self.rungs > 1 else "-1"


def forest_function(code: Code, name: str, lowered: Lowered) -> str:
    """A function from a row to the forest's scores."""
    layout, leaves = plan(lowered)
    forest, mixes = lowered.forest, "0"
    body = ["(void)row;"]
    if forest.projection is not None:
        project = linear.projection(code, name, forest.projection, lowered.values, lowered.columns)
        body += [f"int32_t mixes[{len(forest.projection.bias)}];", f"{project}(row, mixes);"]
        mixes = "mixes"
    if lowered.trees:
        body += [f"{layout.kind} gates[{layout.gates[-1]}];", leaves.zeros()]
        body.append(f"{_gates(code, name, lowered, layout)}(row, {mixes}, gates);")
        body.append(f"{_walk(code, name, lowered, layout, leaves)}(gates, sums);")
    least = leaves.base.min()
    base = code.table(f"{name}_base", leaves.base - least, "uint32_t")

    def score(v: object, total: str) -> str:
        return f"scores[{v}] = (int32_t)({total} + {base(v)} + {literal(int(least), 'uint32')});"

    body += (
        leaves.each_sum(score)
        if lowered.trees
        else [loop("v", len(leaves.base), [score("v", "0")])]
    )
    body += linear.ramps(code, name, forest, mixes)
    parameters = f"const {lowered.values.kind}* row, int32_t* scores"
    return code.function(f"{name}_forest", parameters, body, "APART")


def plan(lowered: Lowered) -> tuple[Layout, Leaves]:
    """The layout of the fewest bytes."""
    trees = lowered.forest.trees
    leaves = (LoneLeaves if LoneLeaves.suit(lowered.forest) else Leaves)(lowered)
    skips = [b.target - at - 1 for tree in lowered.trees for at, b in enumerate(tree)]
    longest = max([0, *skips])
    choices = {False: max((len(tree.leaves) for tree in trees), default=1)}
    if len(leaves.base) == 1:
        choices[True] = leaves.highest + 1
    layouts = []
    for direct, ends in choices.items():
        bits = (longest + 1 + ends).bit_length()  # no target is all ones
        for size in (size for size in (1, 2, 4) if 8 * size >= bits):
            bits = max(bits, 8 * size - 14)  # a 16-bit int holds a count of rungs
            rungs = 1 << (8 * size - bits)
            blocks = (
                len(d.keys) if d.equals else -(-len(d.keys) // rungs) for d in lowered.ladders
            )
            gates = list(accumulate((2 * count for count in blocks), initial=1))
            layouts.append(Layout(direct, longest + 1, bits, size, gates))

    def size_of(layout: Layout) -> int:
        table = 0 if layout.direct else len(leaves.values)
        program = len(skips) * (layout.gate_bytes + layout.test_bytes)
        return program + table + layout.gates[-1] * layout.test_bytes

    return min(layouts, key=size_of), leaves


def _gates(code: Code, name: str, lowered: Lowered, layout: Layout) -> str:
    forest, values, kind = lowered.forest, lowered.values, layout.kind
    body = [f"{kind}* gate = gates;", "(void)row, (void)mixes;", f"*gate++ = ({kind})-1;"]
    for group, ladders in lowered.groups().items():
        features, word = np.array([d.feature for d in ladders]), f"{name}_{group.name.lower()}"
        if group is Group.MIX:
            key = f"mixes[{code.table(word, features - forest.n_columns)('l')}]"
            body.append(_climb(code, word, ladders, key, layout))
            continue
        element = f"row[{code.table(f'{word}_column', lowered.columns[features])('l')}]"
        if group is Group.SINGLE:
            key, keys = values.quick_key(code, element, np.concatenate([d.keys for d in ladders]))
            rung = _keys(code, word, keys)
            is_open = f"const {kind} open = ({kind})({key} > {rung('l')} ? {layout.opened} : 0);"
            body.append(loop("l", len(ladders), [is_open, *_write(kind)]))
        else:
            body.append(_climb(code, word, ladders, values.key(code, element), layout))
    parameters = f"const {values.kind}* row, const int32_t* mixes, {kind}* gates"
    return code.function(f"{name}_gates", parameters, body, "APART")


def halves(lengths: list[int]) -> bool:
    """Whether ladders of these lengths are searched by halving."""
    return sum(lengths) > _MOST_SCANNED * len(lengths)


def _write(kind: str) -> list[str]:
    return ["gate[0] = open;", f"gate[1] = ({kind})~open;", "gate += 2;"]


def _numbered(code: Code, name: str, keys: np.ndarray) -> tuple[np.ndarray, Read]:
    """Where many columns share thresholds, a rung is the one-byte number of its key."""
    distinct, numbers = np.unique(keys, return_inverse=True)
    if 1 < len(distinct) <= min(256, len(keys) // 3) and narrowest(keys) == "int32":
        return numbers, code.table(f"{name}_keys", distinct, "int32_t")
    return keys, "(int32_t){}".format


def _keys(code: Code, name: str, keys: np.ndarray) -> Read:
    numbers, key_of = _numbered(code, name, keys)
    rung = code.table(f"{name}_rungs", numbers, "int32_t")
    return lambda index: key_of(rung(index))


def _climb(code: Code, name: str, ladders: list[Ladder], key: str, layout: Layout) -> str:
    """Writes the gates of ladders of one group. `key` is the value for ladder `l`."""
    shared = all(np.array_equal(ladder.keys, ladders[0].keys) for ladder in ladders)
    keys = np.concatenate([ladder.keys for ladder in ladders[: 1 if shared else None]])
    keys, key_of = _numbered(code, name, keys)
    kind, gate, rungs = narrowest(keys), layout.kind, layout.rungs
    count = code.table(f"{name}_count", [len(ladder.keys) for ladder in ladders])
    body, write = [f"const int32_t key = {key};", f"const int count = {count('l')};"], _write(gate)

    def rung(index: str) -> str:
        return key_of(stored(kind, f"rungs[{index}]"))

    if ladders[0].equals:
        is_open = f"const {gate} open = ({gate})(key == {rung('r')} ? {layout.opened} : 0);"
        body.append(loop("r", "count", [is_open, *write]))
    else:
        body.append("int rank = 0;")
        if halves([len(ladder.keys) for ladder in ladders]):
            halve = f"if (key > {rung('half')}) rank = half + 1; else top = half;"
            middle = "const int half = (int)((unsigned)(rank + top) >> 1);"
            body.append(block("for (int top = count; rank < top;)", [middle, halve]))
        else:
            scan = f"if (key <= {rung('rank')}) break;"
            body.append(block("do", [scan]) + " while (++rank != count);")
        if any(routes := [ladder.route for ladder in ladders]):
            body.append(f"if (key == INT32_MIN) rank = {code.table(f'{name}_route', routes)('l')};")
        size = 8 * layout.test_bytes
        wide = "int32_t" if len(keys) << size < 2**31 else "int64_t"
        body.append(f"{wide} rest = ({wide})rank << {layout.target_bits};")
        full = 2**size - 1
        is_open = f"const {gate} open = ({gate})(rest < 0 ? 0 : rest > {full} ? {full} : rest);"
        if max(len(ladder.keys) for ladder in ladders) <= rungs:
            body += [is_open, *write]
        else:
            more = [f"if ((left -= {rungs}) <= 0) break;", f"rest -= {2**size};"]
            body.append(block("for (int left = count;;)", [is_open, *write, *more]))
    start = f"const {kind}_t* rungs = {code.array(f'{name}_rungs', keys, kind)};"
    ladder_loop = loop("l", len(ladders), body if shared else [*body, "rungs += count;"])
    return block("", [start, ladder_loop]).lstrip()


def _program(lowered: Lowered, layout: Layout, leaves: Leaves) -> bytes:
    program, first = bytearray(), 0
    for tree, branches in zip(lowered.forest.trees, lowered.trees, strict=True):
        for at, (rung, when, target) in enumerate(branches):
            gate = place = 0
            if rung is not None:
                each = 1 if lowered.ladders[rung[0]].equals else layout.rungs
                number, place = divmod(rung[1], each)
                gate = layout.gates[rung[0]] + 2 * number + (not when)
                place = place if when else layout.rungs - 1 - place
            if target >= 0:
                target -= at + 1
            else:
                target = int(leaves.values[first + ~target, 0]) if layout.direct else ~target
                target += layout.skips
            program += gate.to_bytes(layout.gate_bytes, "little")
            program += (place << layout.target_bits | target).to_bytes(layout.test_bytes, "little")
        first += len(tree.leaves)
    return bytes(program)


def _walk(code: Code, name: str, lowered: Lowered, layout: Layout, leaves: Leaves) -> str:
    trees, size = lowered.forest.trees, layout.gate_bytes + layout.test_bytes
    word = "uint32_t" if max(layout.gate_bytes, layout.test_bytes) > 2 else "unsigned"

    def field(start: int, count: int) -> str:
        parts = (f"({word}){stored('uint8', f'at[{start + k}]')}" for k in range(count))
        return " | ".join(f"{part} << {8 * k}" if k else part for k, part in enumerate(parts))

    step = []
    for start in range(0, _BRANCHES_PER_STEP * size, size):
        jump = [
            f"target &= {2**layout.target_bits - 1}u;",
            f"if (target >= {layout.skips}) break;",
            f"at += target * {size} + {start + size};",
            "continue;",
        ]
        step.append(f"target = {field(start + layout.gate_bytes, layout.test_bytes)};")
        step.append(block(f"if (gates[{field(start, layout.gate_bytes)}] > target)", jump))
    step.append(f"at += {_BRANCHES_PER_STEP * size};")
    scale = code.table(f"{name}_scale", [tree.scale for tree in trees], "uint32_t")
    length = code.table(f"{name}_length", [size * len(tree) for tree in lowered.trees])
    each = ["const uint8_t* at = tree;", f"{word} target;", block("for (;;)", step)]
    each += [f"tree += {length('t')};", f"const uint32_t scale = {scale('t')};"]
    program = np.frombuffer(_program(lowered, layout, leaves), np.uint8)
    body = [f"const uint8_t* tree = {code.array(f'{name}_branches', program, 'uint8')};"]
    if layout.direct:
        bias = literal(-layout.skips * sum(tree.scale for tree in trees), "uint32")
        body += [
            f"uint32_t sum = {bias};",
            loop("t", len(trees), [*each, "sum += target * scale;"]),
        ]
        body.append("sums[0] = sum;")
    else:
        count = code.table(f"{name}_leaf_count", [len(tree.leaves) for tree in trees])
        each += ["const int leaf = first + (int)target;", f"first += {count('t')};"]
        body += [
            f"int first = {-layout.skips};",
            loop("t", len(trees), [*each, *leaves.addition(code, name)]),
        ]
    parameters = f"const {layout.kind}* gates, uint32_t* sums"
    return code.function(f"{name}_walk", parameters, body, "APART")
