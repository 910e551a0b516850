"""Trees that slide along a signal and are then summed, with 32 positions in the bits of a word.

A condition is then a mask, a node is ANDs and ORs of masks, and a leaf counts as often as its mask
has bits. Sums and rises come straight from a running sum of each channel.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from treeattn.model.export.c.code import Code, block, loop, narrowest, stored
from treeattn.model.export.c.leaves import Leaves
from treeattn.model.export.c.lowering import Lowered, lower
from treeattn.model.export.c.values import Values
from treeattn.model.export.c.windows import Taps, ends
from treeattn.model.filters import RISE, Filters
from treeattn.model.forest import Forest, Tree
from treeattn.model.stages import Axis

WORD = 32
RUNGS = 7  # that stay in registers, and that three comparisons tell apart
_FEWEST_POSITIONS = 10  # in a sum; fewer are faster one by one
_LONGEST_SPAN = 2**10  # samples of a running sum
_NEGATE, _AND, _LAST, _FLAG_BITS = 1, 2, 4, 3  # of a slot, below the number of its mask

_ONES = """\
TREEATTN_INLINE uint32_t @ones(uint32_t x) {
  x -= x >> 1 & 0x55555555u;
  x = (x & 0x33333333u) + (x >> 2 & 0x33333333u);
  return ((x + (x >> 4)) & 0x0f0f0f0fu) * 0x01010101u >> 24;
}"""


class Slices(NamedTuple):
    lowered: Lowered
    axis: Axis  # of the trees
    channels: int  # that the trees read
    pool: Taps
    boxes: tuple[Filters, Taps] | None = None


class Block(NamedTuple):
    """Some rungs of a ladder."""

    channel: int
    tap: int
    ladder: int
    first: int
    keys: np.ndarray


def plan(forest: Forest, values: Values, trees: Taps, pool: Taps) -> Slices | None:
    """None unless the trees compare plain thresholds, and a sum has enough positions in a row."""
    axis, pooled = trees.along, pool.along
    if axis is None or pooled is None or trees.padded or not axis.stride or forest.projection:
        return None
    if pooled.dilation != 1 or pool.reads < _FEWEST_POSITIONS * pooled.positions:
        return None
    lowered = lower(forest, values, np.arange(forest.n_columns))
    if not lowered.ladders or any(ladder.equals or ladder.route for ladder in lowered.ladders):
        return None
    return Slices(lowered, axis, trees.shape.channels, pool)


def takes(filters: Filters, taps: Taps) -> bool:
    """Whether a running sum gives these filters."""
    axis, boxes = taps.along, not any(each.is_band for each in filters.bank)
    plain = axis is not None and axis.stride > 0 and axis.dilation == 1 and not taps.padded
    return boxes and plain and min(taps.places, WORD * taps.window[1].stride) <= _LONGEST_SPAN


def blocks(slices: Slices) -> list[Block]:
    """In order of their channels."""
    found = (
        Block(
            *divmod(ladder.feature, slices.channels)[::-1], at, first, ladder.keys[first:][:RUNGS]
        )
        for at, ladder in enumerate(slices.lowered.ladders)
        for first in range(0, len(ladder.keys), RUNGS)
    )
    return sorted(found, key=lambda each: each[:4])


def body(
    code: Code, name: str, slices: Slices, values: Values, steps: tuple[int, int]
) -> list[str]:
    """Writes the sums at `px` to `out`, and leaves the number of their positions in `count`."""
    pooled, leaves = slices.pool.window[1], Leaves(slices.lowered, WORD)
    first, end = ends(pooled, "x", slices.pool.places)
    n_masks = 1 + sum(len(ladder.keys) for ladder in slices.lowered.ladders)
    code.stack_bytes += 4 * n_masks
    each_word = [
        f"const int n = (int)(last - at < {WORD} ? last - at : {WORD});",
        f"uint32_t masks[{n_masks}];",
        f"{_masks(code, name, slices, values, steps)}(from, (int)at, n, masks + 1);",
        f"{_trees(code, name, slices, leaves)}(masks, 0xffffffffu >> ({WORD} - n), sums);",
    ]
    base = code.table(f"{name}_base", leaves.base, "uint32_t")("v")
    return [
        f"const int32_t start = {first}, end = {end}, first = start < 0 ? 0 : start;",
        f"const int32_t last = start + {pooled.size} < end ? start + {pooled.size} : end;",
        "const int32_t count = last > first ? last - first : 0;",
        "uint32_t* const sums = (uint32_t*)out;",
        loop("v", len(leaves.base), [f"sums[v] = {base} * (uint32_t)count;"]),
        block(f"for (int32_t at = first; at < last; at += {WORD})", each_word),
    ]


def _sorting(low: int, high: int) -> str:
    """Sets `bit` in the mask of the value's rank, which is from `low` to `high`."""
    if low == high:
        return f"seen[{low - 1}] |= bit;" if low else ""
    half = (low + high) // 2
    return f"if (v > k{half}) {{ {_sorting(half + 1, high)} }} else {{ {_sorting(low, half)} }}"


def _masks(code: Code, name: str, slices: Slices, values: Values, steps: tuple[int, int]) -> str:
    """A function that writes the masks of `n` positions from `at` on. The first is the top bit."""
    parts, axis = blocks(slices), slices.axis
    highest = int(max(part.keys[-1] for part in parts))
    kind = narrowest([highest, *(part.keys[0] for part in parts)])
    # A value above a repeated last key is above that key itself.
    keys = [np.pad(part.keys, (0, RUNGS - len(part.keys)), "edge") for part in parts]
    table = code.array(f"{name}_keys", np.concatenate(keys), kind)
    count = code.table(f"{name}_count", [len(part.keys) for part in parts])("b")
    if slices.boxes is None:
        element, step, value = values.kind, axis.stride * steps[0], values.key(code, "s[0]")
        starts = [p.tap * axis.dilation * steps[0] + p.channel * steps[1] for p in parts]
        extra, given, start = "", "", f"from + at * {step}"
    else:
        bank, along = slices.boxes[0].bank, slices.boxes[1].window[1]
        element, step, start = "int32_t", axis.stride * along.stride, "running"
        boxes = [bank[part.channel % len(bank)] for part in parts]
        starts = [
            part.tap * axis.dilation * along.stride + along.size // 2 - box.half
            for part, box in zip(parts, boxes, strict=True)
        ]
        middle = code.table(f"{name}_middle", [box.half * (box.kind == RISE) for box in boxes])
        last = code.table(f"{name}_last", [2 * box.half for box in boxes])
        extra, given = "int middle, int last, ", f"{middle('b')}, {last('b')}, "
        value = "s[0] + s[last] - 2 * s[middle]"
    ranking = [
        *(f"const int32_t k{r} = {stored(kind, f'keys[{r}]')};" for r in range(RUNGS)),
        f"uint32_t seen[{RUNGS}], above = 0;",
        *(f"seen[{r}] = 0;" for r in range(RUNGS)),
        block(
            "for (;;)",
            [
                f"const int32_t v = {value};",
                _sorting(0, RUNGS),
                "if (!(bit >>= 1)) break;",
                f"s += {step};",
            ],
        ),
        *(f"above |= seen[{r}]; if (count > {r}) masks[{r}] = above;" for r in range(RUNGS)[::-1]),
    ]
    parameters = f"const {element}* s, {extra}const {kind}_t* keys, int count, uint32_t bit"
    rank = code.function(f"{name}_rank", f"{parameters}, uint32_t* masks", ranking, "APART")
    each = [
        f"const int count = {count};",
        f"{rank}({start} + {code.table(f'{name}_start', starts)('b')}, {given}"
        f"{table} + b * {RUNGS}, count, (uint32_t)1 << (n - 1), masks);",
        "masks += count;",
    ]
    lines = [loop("b", len(parts), each)]
    if slices.boxes is not None:
        reach = (axis.size - 1) * axis.dilation * along.stride + along.size
        longest = (min(slices.pool.window[1].size, axis.positions, WORD) - 1) * step + reach
        channels = [part.channel // len(bank) for part in parts]
        channel = code.table(f"{name}_channel", channels)("b")
        running = [
            f"const {values.kind}* x = from + at * {step * steps[0]} + {channel} * {steps[1]};",
            "int32_t sum = running[0] = 0;",
            loop(
                "i",
                f"(n - 1) * {step} + {reach}",
                [f"running[i + 1] = sum += x[i * {steps[0]}];"],
            ),
            f"summed = {channel};",
        ]
        code.stack_bytes += 4 * (longest + 1)
        lines = [f"int32_t running[{longest + 1}];", "int summed = -1;"]
        lines.append(loop("b", len(parts), [block(f"if ({channel} != summed)", running), *each]))
    parameters = f"const {values.kind}* from, int at, int n, uint32_t* masks"
    return code.function(f"{name}_masks", parameters, lines, "APART")


def _slots(tree: Tree, masks: dict[int, int]) -> Iterator[int]:
    """Level by level, as a stored tree is: 0 for a leaf, and a node's chain from its end."""
    for place in [0 if len(tree.children) else -1, *tree.children.ravel().tolist()]:
        if place < 0:
            yield 0
            continue
        for k in np.flatnonzero(tree.condition[place] >= 0)[::-1]:
            flags = (
                _NEGATE * tree.negate[place, k] | _AND * tree.boundary[place, k] | _LAST * (k == 0)
            )
            yield masks[int(tree.condition[place, k])] << _FLAG_BITS | int(flags)


def _trees(code: Code, name: str, slices: Slices, leaves: Leaves) -> str:
    """A function that adds the leaves that the positions in `all` reach to `out`."""
    trees = slices.lowered.forest.trees
    rungs = ((p.ladder, p.first + r) for p in blocks(slices) for r in range(len(p.keys)))
    numbers = {rung: number for number, rung in enumerate(rungs, 1)}
    masks = {condition: numbers[rung] for condition, rung in slices.lowered.rungs.items()}
    slots = [slot for tree in trees for slot in _slots(tree, masks)]
    kind = narrowest(slots)
    read = f"slot = (uint32_t){stored(kind, '*slots')}, ++slots;"
    step = [
        f"const uint32_t z = masks[slot >> {_FLAG_BITS}] ^ (0 - (slot & {_NEGATE}));",
        f"right = slot & {_AND} ? right & z : right | z;",
        f"if (slot & {_LAST}) break;",
        read,
    ]
    at_node = ["uint32_t right = here;", block("for (;;)", step)]
    at_node += ["next[0] = here & ~right, next[1] = here & right;", "next += 2;"]
    counted = [f"const uint32_t scale = {code.define('ones', _ONES)}(here);"]
    at_leaf = [block("if (here)", [*counted, *leaves.addition(code, name)]), "++leaf;"]
    each_place = ["const uint32_t here = *at;", "uint32_t slot;", read]
    each_place.append(f"{block('if (slot)', at_node)} {block('else', at_leaf)}")
    places = 2 * max(len(tree.children) for tree in trees) + 1
    scale = code.table(f"{name}_scale", [tree.scale for tree in trees], "uint32_t")("t")
    each_tree = [
        f"uint32_t reach[{places}], *next = reach + 1;",
        leaves.zeros(),
        "reach[0] = all;",
        block("for (const uint32_t* at = reach; at != next; ++at)", each_place),
        *leaves.each_sum(lambda v, total: f"out[{v}] += {total} * {scale};"),
    ]
    lines = [
        f"const {kind}_t* slots = {code.array(f'{name}_slots', slots, kind)};",
        "int leaf = 0;",
    ]
    lines.append(loop("t", len(trees), each_tree))
    parameters = "const uint32_t* masks, uint32_t all, uint32_t* out"
    return code.function(f"{name}_trees", parameters, lines, "APART")
