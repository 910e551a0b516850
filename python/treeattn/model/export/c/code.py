"""The tables and functions of a C file. In them, `@` stands for the prefix of all names."""

import textwrap
from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import ArrayLike

Read = Callable[[object], str]  # from an index to the expression for that element


class Code:
    def __init__(self) -> None:
        self.parts: dict[str, str] = {}
        self.data_bytes = 0
        self.stack_bytes = 0  # of the arrays between stages

    def __str__(self) -> str:
        return "\n\n".join(self.parts.values())

    def define(self, name: str, text: str) -> str:
        """Adds a definition, unless it is there already."""
        if self.parts.setdefault(name, text) != text:
            raise AssertionError(f"two definitions in C have the name {name}")
        return f"@{name}"

    def function(
        self, name: str, parameters: str, body: Iterable[str], kind: str = "INLINE"
    ) -> str:
        """One that is "APART" has the registers to itself, and a "SMALL" one also spares flash."""
        return self.define(name, block(f"TREEATTN_{kind} void @{name}({parameters})", body))

    def array(self, name: str, values: ArrayLike, kind: str) -> str:
        """Constants in flash. Read an element through `stored`."""
        self.data_bytes += np.size(values) * np.dtype(kind).itemsize * (name not in self.parts)
        numbers = ", ".join(literal(v, kind) for v in np.ravel(values).tolist() or [0])
        lines = textwrap.fill(numbers, 100, initial_indent="  ", subsequent_indent="  ")
        return self.define(name, f"static const {kind}_t @{name}[] TREEATTN_FLASH = {{\n{lines}}};")

    def table(self, name: str, values: ArrayLike, cast: str = "int") -> Read:
        """An array of the narrowest type, or none at all if its values are equal or count up."""
        numbers = np.ravel(values).astype(np.int64)
        if len(np.unique(numbers)) <= 1:
            return lambda _: literal(
                int(numbers[0]) if len(numbers) else 0, cast.removesuffix("_t")
            )
        if (numbers == np.arange(len(numbers))).all():
            return lambda index: f"({cast})({index})"
        kind = narrowest(numbers)
        array = self.array(name, numbers, kind)
        return lambda index: f"({cast}){stored(kind, f'{array}[{index}]')}"


def narrowest(values: ArrayLike) -> str:
    low, high = np.asarray(values).min(), np.asarray(values).max()
    kinds = ("uint8", "int8", "uint16", "int16", "int32", "uint32")
    return next(kind for kind in kinds if np.iinfo(kind).min <= low and high <= np.iinfo(kind).max)


def stored(kind: str, element: str) -> str:
    return f"TREEATTN_READ{np.iinfo(kind).bits}({kind}_t, {element})"


def literal(value: int, kind: str = "int32") -> str:
    if kind == "uint32":
        return f"{int(value) % 2**32:#x}u"
    return "INT32_MIN" if value == -(2**31) else str(int(value))


def block(head: str, body: Iterable[str]) -> str:
    lines = textwrap.indent("\n".join(body), "  ")
    return f"{head} {{\n{lines}\n}}"


def loop(variable: str, count: object, body: Iterable[str]) -> str:
    return block(f"for (int {variable} = 0; {variable} < {count}; ++{variable})", body)
