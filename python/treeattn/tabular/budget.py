"""The ceilings on a model's bytes and instructions."""

from collections.abc import Callable
from dataclasses import dataclass

from treeattn.model import Forest, Model, nbytes


@dataclass(frozen=True)
class Budget:
    max_bytes: int | None
    max_instructions: int | None
    restore: Callable[[Forest], Forest]  # to the user's units, in which it is stored

    def size(self, forest: Forest) -> int:
        return nbytes(self.restore(forest))

    def instructions(self, forest: Forest) -> int:
        return Model(self.restore(forest)).costs().instructions

    def excess(self, forest: Forest) -> float:
        """By what share of a ceiling the forest is too costly; not positive if it fits."""
        ceilings = ((self.max_bytes, self.size), (self.max_instructions, self.instructions))
        shares = (cost(forest) / max(most, 1) - 1 for most, cost in ceilings if most is not None)
        return max(shares, default=0)

    def check(self, smallest: Forest) -> None:
        for name, cost in (("bytes", self.size), ("instructions", self.instructions)):
            if (most := getattr(self, f"max_{name}")) is not None and cost(smallest) > most:
                raise ValueError(
                    f"max_{name} is {most}, but the smallest model of this table takes "
                    f"{cost(smallest)} {name}"
                )
