"""The user's names for a model's columns, categories and outputs."""

from dataclasses import dataclass
from functools import cached_property

from treeattn.model.forest import Task

Label = str | int | float | bool


def written(value: object) -> str:
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def plain_outputs(task: Task, scores: int) -> tuple[str, ...]:
    """The names of outputs that the user has not named."""
    one = task == Task.CLASSES or scores == 1
    return ("y",) if one else tuple(f"y{at}" for at in range(scores))


@dataclass(frozen=True)
class Column:
    name: str
    categories: tuple[Label, ...] | None = None  # None for a column of numbers

    @cached_property
    def index(self) -> dict[object, int]:
        """Each category's place, by its value and by how it is written."""
        places = list(enumerate(self.categories or ()))
        return {written(label): at for at, label in places} | {label: at for at, label in places}


@dataclass(frozen=True)
class Schema:
    columns: tuple[Column, ...]
    outputs: tuple[str, ...]  # the target's name, or one name for each bit or value
    labels: tuple[Label, ...] | None = None  # the classes, in score order
    named: bool = False  # whether the columns' names are the user's, and so matched at prediction
    beliefs: bool = False  # whether the hardened module took beliefs, as `to_torch()` then does
