"""What every step of one fit shares."""

from dataclasses import dataclass

import numpy as np
from tqdm import tqdm

from treeattn.boolean.budget import Budget


@dataclass(frozen=True)
class Context:
    budget: Budget
    effort: float  # multiplies the work of each search
    random: np.random.Generator
    bar: tqdm

    def announce(self, step: str) -> None:
        self.bar.set_description_str(step)

    def seed(self) -> int:
        return int(self.random.integers(2**31))
