"""A forest's leaves as packed words, and the C that adds them up."""

from collections.abc import Callable

import numpy as np

from treeattn.model.export.c.code import Code, block, literal, loop, narrowest, stored
from treeattn.model.export.c.lowering import Lowered
from treeattn.model.forest import Forest

_MOST_UNROLLED = 16  # words of sums, beyond which adding a leaf is a loop
_MOST_IN_REGISTERS = 3  # words of sums, beside what the loop needs


class Leaves:
    """Less their lowest value, as fields of words. Small sums share a word, in two lanes."""

    def __init__(self, lowered: Lowered, most: int | None = None) -> None:
        """A sum takes at most `most` times a leaf; by default, each tree's `scale` times."""
        forest = lowered.forest
        none = np.zeros((0, len(forest.bias)), np.int64)
        values = np.concatenate([none, *(tree.leaves for tree in forest.trees)])
        lowest, scales = values.min() if len(values) else 0, sum(t.scale for t in forest.trees)
        self.values, self.base = values - lowest, forest.bias + np.int64(lowest * scales)
        self.highest, outputs = int(self.values.max(initial=0)), len(forest.bias)
        self.bits = max(self.highest.bit_length(), 1)
        self.lanes = 2 if outputs > 1 and self.highest * (most or scales) < 2**16 else 1
        self.per_word = 32 // self.lanes // self.bits  # sums that a word adds to
        used = -(-outputs // self.lanes)
        self.words = -(-used // self.per_word)
        self.n_sums = used if used <= _MOST_UNROLLED else self.words * self.per_word
        self.in_registers = self.n_sums <= _MOST_IN_REGISTERS

    def zeros(self) -> str:
        """Declares the sums. An initialiser would call a slow memset."""
        if self.n_sums > _MOST_UNROLLED:
            return f"uint32_t sums[{self.n_sums}] = {{0}};"
        return f"uint32_t sums[{self.n_sums}];" + "".join(
            f"\nsums[{w}] = 0;" for w in range(self.n_sums)
        )

    def each_sum(self, statement: Callable[[object, str], str]) -> list[str]:
        """The statement for each output's number and sum."""
        count = len(self.base)
        if self.lanes == 1:
            return [loop("v", count, [statement("v", "sums[v]")])]
        pair = [statement("2 * w", "(sums[w] & 0xffff)"), statement("2 * w + 1", "(sums[w] >> 16)")]
        odd = [statement(count - 1, f"sums[{count // 2}]")] * (count % 2)
        return [loop("w", count // 2, pair), *odd]

    def addition(self, code: Code, name: str) -> list[str]:
        """Adds `scale` times leaf number `leaf` to the sums."""
        width = self.words * self.per_word * self.lanes
        fields = np.pad(self.values, [(0, 0), (0, width - self.values.shape[1])])
        shifts = self.bits * np.arange(self.per_word)[:, None] + 16 * np.arange(self.lanes)
        words = (fields.reshape(-1, self.per_word, self.lanes) << shifts).sum((1, 2))
        kind = narrowest(words)
        array = code.array(f"{name}_leaves", words, kind)
        mask = literal((2**self.bits - 1) * (0x10001 if self.lanes == 2 else 1), "uint32")

        def add(word: object, count: int) -> list[str]:
            element = stored(kind, f"{array}[leaf * {self.words} + {word}]")
            return [f"const uint32_t word = (uint32_t){element};"] + [
                f"sums[{word} * {self.per_word} + {k}] += (word >> {k * self.bits} & mask) * scale;"
                for k in range(count)
            ]

        if self.n_sums > _MOST_UNROLLED:
            adds = [loop("w", self.words, add("w", self.per_word))]
        else:
            counts = (
                min(self.per_word, self.n_sums - w * self.per_word) for w in range(self.words)
            )
            adds = [block("", add(w, count)).lstrip() for w, count in enumerate(counts)]
        if self.in_registers:
            return [f"const uint32_t mask = {mask};", *adds]
        # A mask that the compiler cannot see stays in a register, which saves the shifts.
        body = [f"const volatile uint32_t hidden = {mask};", "const uint32_t mask = hidden;", *adds]
        parameters = "int leaf, uint32_t scale, uint32_t* sums"
        return [f"{code.function(f'{name}_add', parameters, body, 'APART')}(leaf, scale, sums);"]


class LoneLeaves(Leaves):
    """Of trees that each add to one output, as boosters make them. A leaf is one number."""

    def __init__(self, lowered: Lowered) -> None:
        trees, bias = lowered.forest.trees, lowered.forest.bias
        self.outputs = [int(tree.leaves.any(0).argmax()) for tree in trees]
        self.values = np.concatenate([tree.leaves.sum(1, keepdims=True) for tree in trees])
        self.base, self.lanes, self.n_sums = bias.astype(np.int64), 1, len(bias)
        self.in_registers = True

    @staticmethod
    def suit(forest: Forest) -> bool:
        lone = all(tree.leaves.any(0).sum() <= 1 for tree in forest.trees)
        return lone and len(forest.trees) >= len(forest.bias) > 1

    def addition(self, code: Code, name: str) -> list[str]:
        output = code.table(f"{name}_output", self.outputs)("t")
        value = code.table(f"{name}_leaves", self.values, "uint32_t")("leaf")
        return [f"sums[{output}] += {value} * scale;", "(void)leaf;"]
