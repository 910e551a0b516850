"""A model as a list of integer stages. docs/format.md and `evaluate` say what they compute."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from treeattn.model.filters import Filter, Filters
from treeattn.model.forest import Conditions, Forest, Linear, Ramps, Task, Tree


class Shape(NamedTuple):
    """Of the values that a stage reads or gives. A table's row is one place with many channels."""

    height: int
    width: int
    channels: int

    @property
    def size(self) -> int:
        return self.height * self.width * self.channels


class Axis(NamedTuple):
    """A window's positions along one dimension.

    Tap k of position p lies at `p * stride - padding + k * dilation`. A stride of 0 spreads the
    positions over the whole length, as adaptive pooling does.
    """

    positions: int
    size: int
    stride: int = 1
    dilation: int = 1
    padding: int = 0

    def places(self, length: int) -> NDArray[np.int64]:
        """Where each tap of each position lies, [positions, size]; -1 in the padding."""
        p, taps = np.arange(self.positions)[:, None], np.arange(self.size) * self.dilation
        first = p * self.stride - self.padding if self.stride else p * length // self.positions
        end = length if self.stride else -(-(p + 1) * length // self.positions)
        return np.where((first + taps >= 0) & (first + taps < end), first + taps, -1)


Window = tuple[Axis, Axis]  # down and across


class Pool(IntEnum):
    """Of each channel over a window, without its padding. Of nothing, each gives 0."""

    SUM = 2
    MAX = 3
    MEAN = 4  # rounded towards zero


@dataclass(frozen=True)
class Stage:
    """An operation at each position of a window, whose values go tap by tap.

    A forest's columns are all those values, and a Linear's are the channels of each tap. Padding
    is a missing value.
    """

    operation: Linear | Forest | Pool | Filters
    window: Window | None = None  # or else all of the source, at one position
    reads_input: bool = False  # and not the latest stage that passes its values on
    adds: bool = False  # to the scores, channel by channel, and passes nothing on

    def axes(self, source: Shape) -> Window:
        return self.window or (Axis(1, source.height), Axis(1, source.width))

    def target(self, source: Shape) -> Shape:
        down, across = self.axes(source)
        operation = self.operation
        if isinstance(operation, Filters):
            channels = source.channels * len(operation.bank)
        else:
            channels = source.channels if isinstance(operation, Pool) else len(operation.bias)
        return Shape(down.positions, across.positions, channels)


@dataclass(frozen=True)
class Network:
    """Stages, of which the last adds to the scores. `origin + unit * scores` is as for a Forest."""

    task: Task
    shape: Shape  # of a row, which lies place by place, or channel by channel if `planar`
    stages: tuple[Stage, ...]
    unit: NDArray[np.float32]
    origin: NDArray[np.float64]
    planar: bool = False
    votes: bool = False

    @classmethod
    def of(cls, parts: "Network | Forest") -> "Network":
        if isinstance(parts, Network):
            return parts
        stage = Stage(parts, reads_input=True, adds=True)
        shape = Shape(1, 1, parts.n_columns)
        return cls(parts.task, shape, (stage,), parts.unit, parts.origin, votes=parts.votes)

    @classmethod
    def from_fields(cls, fields: dict) -> "Network":
        """From what the native decoder gives."""
        task, shape, stages = Task(fields["task"]), Shape(*fields["shape"]), fields["stages"]
        unit, origin, planar = fields["unit"], fields["origin"], fields["planar"]
        return cls(task, shape, tuple(map(_stage, stages)), unit, origin, planar, fields["votes"])

    @property
    def forest(self) -> Forest | None:
        """The whole network, if that is one forest on a plain row."""
        [stage, *others], forest = self.stages, self.stages[0].operation
        if others or stage.window or self.shape[:2] != (1, 1) or not isinstance(forest, Forest):
            return None
        return replace(forest, task=self.task, unit=self.unit, origin=self.origin, votes=self.votes)

    @property
    def trees(self) -> list[Tree]:
        forests = (stage.operation for stage in self.stages if isinstance(stage.operation, Forest))
        return [tree for forest in forests for tree in forest.trees]

    def sources(self) -> Iterator[tuple[Stage, int | None, Shape]]:
        """Each stage, the stage that it reads or None for the input, and that one's shape."""
        latest, passed = None, self.shape
        for index, stage in enumerate(self.stages):
            source = (None, self.shape) if stage.reads_input else (latest, passed)
            yield stage, *source
            if not stage.adds:
                latest, passed = index, stage.target(source[1])


Parts = Network | Forest


def _stage(fields: dict) -> Stage:
    operation = fields["operation"]
    if isinstance(operation, int):
        operation = Pool(operation)
    elif "bank" in operation:
        operation = Filters(**operation | {"bank": tuple(Filter(*f) for f in operation["bank"])})
    elif "trees" in operation:
        outputs, projection = len(operation["bias"]), operation["projection"]
        operation = Forest(
            Task.VALUES,
            operation["n_columns"],
            Conditions(**operation["conditions"]),
            tuple(Tree(**tree) for tree in operation["trees"]),
            operation["bias"],
            np.ones(outputs, np.float32),
            np.zeros(outputs),
            projection and Linear(**projection),
            operation["ramps"] and Ramps(**operation["ramps"]),
        )
    else:
        operation = Linear(**operation)
    window = fields["window"] and tuple(Axis(*axis) for axis in fields["window"])
    return Stage(operation, window, fields["reads_input"], fields["adds"])
