"""A forest as straight-line C++, which spends flash to save a microcontroller's instructions.

Sums of several outputs or projections share 32-bit words, each in a lane that cannot overflow.
"""

import textwrap
from collections.abc import Iterator, Sequence

import numpy as np

from treeattn.model.forest import Forest, Kind, Linear, Tree

_TREES_PER_FUNCTION = 6  # as many leaves as stay in registers until they are added
_NODES_PER_FUNCTION = 64  # for one output; longer functions are slow to compile
_WORDS_PER_PASS = 6  # the projections' sums that stay in registers
_SLOTS_FOR_KEY = 12  # a column that fewer slots read is not worth converting first

_HELPERS = """\
// Ordered like the floats, with NaN lowest.
inline int32_t key_of(float x) {
  const uint32_t bits = treeattn::float_bits(x);
  const int32_t size = static_cast<int32_t>(bits & 0x7fffffff);
  return treeattn::is_nan(bits) ? INT32_MIN : bits >> 31 ? -size : size;
}

// Ordered like the floats from zero up, with NaN and negative numbers below those.
inline int32_t rough_key_of(float x) {
  return static_cast<int32_t>(treeattn::float_bits(x) + 0x7fffff);
}

// A key less one, which makes NaN highest.
inline int32_t before(int32_t key) {
  return static_cast<int32_t>(static_cast<uint32_t>(key) - 1);
}
"""
_PARAMETERS = "[[maybe_unused]] const float* row, [[maybe_unused]] const int32_t* keys"


def to_code(forest: Forest) -> str:
    """Definitions that end with `score(row, scores)`. The forest is a Model's own."""
    keyed = _keyed_features(forest)
    conditions = [_condition(forest, index, keyed) for index in range(len(forest.conditions.kind))]
    scaled = [tree.scale * tree.leaves.astype(np.int64) for tree in forest.trees]
    lows = [leaves.min(axis=0) for leaves in scaled]
    lanes = _Lanes(sum(int(np.ptp(leaves, axis=0).max()) for leaves in scaled))
    packed = [lanes.pack(leaves - low) for leaves, low in zip(scaled, lows, strict=True)]
    bias = forest.bias + sum(lows, np.int64(0))
    n_words = lanes.words(len(bias))

    parts = [_HELPERS]
    body = [f"int32_t keys[{len(keyed)}];" if keyed else "[[maybe_unused]] int32_t keys[1] = {};"]
    body += [f"keys[{at}] = key_of(row[{f}]);" for f, at in keyed.items() if f < forest.n_columns]
    if forest.projection is not None:
        parts.append(_projection(forest.projection))
        body.append(f"project(row, keys + {keyed[forest.n_columns]});")
    body.append(f"uint32_t sums[{n_words}] = {{}};")
    for group in _groups(forest.trees, n_words):
        parts.append(_trees(group, forest, conditions, packed))
        body.append(f"add_trees_{group[0]}(row, keys, sums);")
    body += [
        f"scores[{v}] = static_cast<int32_t>({lanes.lane('sums', v)} + {_word(low)});"
        for v, low in enumerate(bias)
    ]
    parts.append(
        _function("inline void score([[maybe_unused]] const float* row, int32_t* scores)", body)
    )
    return "\n".join(parts)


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
        return f"({array}[{word}] >> {lane * self.bits} & {_word(2**self.bits - 1)})"


def _word(value: int) -> str:
    return f"{int(value) % 2**32:#x}u"


def _function(signature: str, lines: Sequence[str]) -> str:
    body = textwrap.indent("\n".join(lines), "  ")
    return f"{signature} {{\n{body}\n}}\n"


def _table(name: str, words: np.ndarray) -> str:
    rows = "".join(f"    {{{', '.join(map(_word, row))}}},\n" for row in words)
    return f"static constexpr uint32_t {name}[][{words.shape[1]}] = {{\n{rows}}};"


def _keyed_features(forest: Forest) -> dict[int, int]:
    """The place in `keys` of each projection, and of each column that is converted first."""
    c = forest.conditions
    slots = np.concatenate([np.zeros(0, np.int32), *(t.condition.ravel() for t in forest.trees)])
    reads = np.bincount(c.feature[slots[slots >= 0]], minlength=1)
    rough = (c.kind == Kind.ABOVE) & ~c.if_missing & (c.value >= 0)
    wanted = ~rough | (reads[c.feature] >= _SLOTS_FOR_KEY) | (c.feature >= forest.n_columns)
    return {int(feature): at for at, feature in enumerate(np.unique(c.feature[wanted]))}


def _condition(forest: Forest, index: int, keyed: dict[int, int]) -> str:
    c = forest.conditions
    feature, value = int(c.feature[index]), c.value[index]
    size = int(np.abs(value).view(np.int32))
    if feature not in keyed:
        return f"rough_key_of(row[{feature}]) > {size + 0x7FFFFF}"
    key, bound = f"keys[{keyed[feature]}]", -size if value < 0 else size
    if feature >= forest.n_columns:
        return f"{key} > {int(value)}"
    if c.kind[index] != Kind.ABOVE:
        return f"{key} == {bound if c.kind[index] == Kind.EQUALS else 'INT32_MIN'}"
    return f"before({key}) >= {bound}" if c.if_missing[index] else f"{key} > {bound}"


def _projection(p: Linear) -> str:
    reach = 128 * np.abs(p.weights.astype(np.int64)).sum(axis=1)
    lanes = _Lanes(2 * int(reach.max()))
    weights, starts = lanes.pack(p.weights.T), lanes.pack(reach[None])[0]
    n_inputs = len(p.columns)
    body = [f"[[maybe_unused]] int8_t levels[{n_inputs + 1}];", f"uint32_t sums[{len(starts)}];"]
    body += [
        f"levels[{i}] = static_cast<int8_t>(treeattn::quantize("
        f"treeattn::float_bits(row[{column}]), {exponent}, {offset}, {fill}));"
        for i, (column, exponent, offset, fill) in enumerate(
            zip(p.columns, p.exponent, p.offset, p.fill, strict=True)
        )
    ]
    for first in range(0, len(starts), _WORDS_PER_PASS):
        words = range(first, min(first + _WORDS_PER_PASS, len(starts)))
        body += [f"uint32_t sum{w} = {_word(starts[w])};" for w in words]
        if n_inputs:
            steps = [
                f"sum{w} += static_cast<uint32_t>(levels[i]) * weights{first}[i][{w - first}];"
                for w in words
            ]
            body.append(_table(f"weights{first}", weights[:, words]))
            body.append(_function(f"for (int i = 0; i < {n_inputs}; ++i)", steps).rstrip())
        body += [f"sums[{w}] = sum{w};" for w in words]
    body += [
        f"keys[{j}] = static_cast<int32_t>({lanes.lane('sums', j)} + {_word(bias)}) >> {shift};"
        for j, (bias, shift) in enumerate(zip(p.bias - reach, p.shift, strict=True))
    ]
    return _function("inline void project([[maybe_unused]] const float* row, int32_t* keys)", body)


def _groups(trees: Sequence[Tree], n_words: int) -> Iterator[range]:
    largest = max((len(tree.children) for tree in trees), default=0)
    size = _TREES_PER_FUNCTION if n_words > 1 else max(1, _NODES_PER_FUNCTION // (largest + 1))
    return (range(first, min(first + size, len(trees))) for first in range(0, len(trees), size))


def _trees(group: range, forest: Forest, conditions: list[str], packed: list[np.ndarray]) -> str:
    n_words = packed[0].shape[1]
    if n_words == 1:
        body, ending = ["uint32_t sum = sums[0];"], ["sums[0] = sum;"]
    else:
        body = [f"{_table(f'leaves{t}', packed[t])}\nconst uint32_t* leaf{t};" for t in group]
        ending = [
            f"sums[{w}] += {' + '.join(f'leaf{t}[{w}]' for t in group)};" for w in range(n_words)
        ]
    for t in group:
        at_leaf = [
            f"sum += {_word(words[0])};" if n_words == 1 else f"leaf{t} = leaves{t}[{leaf}];"
            for leaf, words in enumerate(packed[t])
        ]
        body += _walk(f"tree{t}", forest.trees[t], conditions, at_leaf)
    signature = f"inline void add_trees_{group[0]}({_PARAMETERS}, uint32_t* sums)"
    return _function(f"__attribute__((noinline, flatten)) {signature}", body + ending)


def _walk(name: str, tree: Tree, conditions: list[str], at_leaf: list[str]) -> list[str]:
    """Jumps, not nested blocks, since compilers limit how deep those may go."""
    if len(tree.children) == 0:
        return at_leaf

    def turn(child: int) -> str:
        return f"{{ {at_leaf[~child]} goto {name}_end; }}" if child < 0 else f"goto {name}_{child};"

    lines = []
    for node, (left, right) in enumerate(tree.children):
        label = f"{name}_{node}: " if node else ""
        lines.append(
            f"{label}if ({_chain(tree, node, conditions)}) {turn(right)} else {turn(left)}"
        )
    return [*lines, f"{name}_end:;"]


def _chain(tree: Tree, node: int, conditions: list[str]) -> str:
    chain = "true"
    for k in np.flatnonzero(tree.condition[node] >= 0)[::-1]:
        z = conditions[tree.condition[node, k]]
        z = f"!({z})" if tree.negate[node, k] else z
        op = "&&" if tree.boundary[node, k] else "||"
        chain = z if chain == "true" and op == "&&" else f"{z} {op} ({chain})"
    return chain
