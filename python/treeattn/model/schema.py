"""The user's names for a model's columns, categories and outputs."""

from dataclasses import dataclass

Label = str | int | float | bool


@dataclass(frozen=True)
class Column:
    name: str
    categories: tuple[Label, ...] | None = None  # None for a column of numbers


@dataclass(frozen=True)
class Schema:
    columns: tuple[Column, ...]
    outputs: tuple[str, ...]  # the target's name, or one name for each bit or value
    labels: tuple[Label, ...] | None = None  # the classes, in score order
    named: bool = False  # whether the columns' names are the user's, and so matched at prediction
    beliefs: bool = False  # whether the hardened module took beliefs, as `to_torch()` then does
