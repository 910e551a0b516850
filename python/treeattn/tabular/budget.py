"""The ceiling on a model's bytes."""

from collections.abc import Callable
from dataclasses import dataclass

from treeattn.model import Forest, nbytes


@dataclass(frozen=True)
class Budget:
    max_bytes: int | None
    restore: Callable[[Forest], Forest]  # to the user's units, in which it is stored

    def size(self, forest: Forest) -> int:
        return nbytes(self.restore(forest))

    def excess(self, forest: Forest) -> float:
        """By what share of the budget the forest is too large; not positive if it fits."""
        return 0 if self.max_bytes is None else self.size(forest) / max(self.max_bytes, 1) - 1
