"""The ceilings on a model's bytes and instructions."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from treeattn.model import Model, Schema, nbytes
from treeattn.model.stages import Parts


@dataclass(frozen=True)
class Budget:
    max_bytes: int | None
    max_instructions: int | None
    restore: Callable[[Any], Any]  # to the user's units, in which it is stored
    schema: Schema | None = None  # if that says what type the rows are

    @property
    def is_open(self) -> bool:
        return self.max_bytes is None and self.max_instructions is None

    def size(self, parts: Parts) -> int:
        return nbytes(self.restore(parts))

    def instructions(self, parts: Parts) -> int:
        return Model(self.restore(parts), self.schema).costs().instructions

    def excess(self, parts: Parts) -> float:
        """By what share of a ceiling the model is too costly; not positive if it fits."""
        ceilings = ((self.max_bytes, self.size), (self.max_instructions, self.instructions))
        shares = (cost(parts) / max(most, 1) - 1 for most, cost in ceilings if most is not None)
        return max(shares, default=0)

    def scaled(self, share: float) -> "Budget":
        size, time = (n and int(share * n) for n in (self.max_bytes, self.max_instructions))
        return replace(self, max_bytes=size, max_instructions=time)

    def check(self, smallest: Parts, subject: str = "this table") -> None:
        for name, cost in (("bytes", self.size), ("instructions", self.instructions)):
            if (most := getattr(self, f"max_{name}")) is not None and cost(smallest) > most:
                raise ValueError(
                    f"max_{name} is {most}, but the smallest model of {subject} takes "
                    f"{cost(smallest)} {name}"
                )
