"""The user's names for a model's columns, categories and outputs."""

from dataclasses import dataclass, field
from functools import cached_property

from treeattn.model.forest import Task
from treeattn.table.columns import Column
from treeattn.table.values import Label, Reading


def plain_outputs(task: Task, scores: int) -> tuple[str, ...]:
    """The names of outputs that the user has not named."""
    one = task == Task.CLASSES or scores == 1
    return ("y",) if one else tuple(f"y{at}" for at in range(scores))


@dataclass(frozen=True)
class Sensor:
    """What a signal or an image is made of. Its channels are its last axis."""

    channels: tuple[str, ...]
    is_image: bool = False
    kind: str = "float"  # of the samples in C
    hop: int | None = None  # samples from one window of a recording to the next
    group: str | None = None  # the column of a recording's file that tells its parts apart
    clock: str | None = None  # and the one that shows its gaps

    def pace(self, window: int) -> int:
        return self.hop or max(window // 2, 1)


def plain_columns(count: int) -> tuple[Column, ...]:
    return tuple(Column(f"x{at}") for at in range(count))


@dataclass(frozen=True)
class Schema:
    columns: tuple[Column, ...]
    outputs: tuple[str, ...]  # the target's name, or one name for each bit or value
    labels: tuple[Label, ...] | None = None  # the classes, in score order
    named: bool = False  # whether the columns' names are the user's, and so matched at prediction
    beliefs: bool = False  # whether the hardened module took beliefs, as `to_torch()` then does
    reading: Reading = field(default_factory=Reading)  # what `fit` was told about its files
    shape: tuple[int, ...] | None = None  # of a signal or an image; (-1,) if any will do
    sensor: Sensor | None = None  # if an estimator was fitted on those

    @cached_property
    def plain(self) -> bool:
        """Whether a matrix of numbers goes to the trees as it is."""
        return all(column.plain for column in self.columns) and not self.reading.missing_numbers
