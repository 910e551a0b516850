"""The shape and schedule of a run."""

from dataclasses import dataclass, field

import numpy as np

from treeattn.model import Conditions, Linear
from treeattn.model.forest import above
from treeattn.tabular.encoder import Encoder
from treeattn.train.trainer import Rates


@dataclass(frozen=True)
class TrainingPlan:
    encoder: Encoder
    inputs: Linear  # without outputs
    projections: int
    cuts: int  # of each projection
    weight_bits: int
    trees: int
    depth: int
    slots: int
    leaf_bits: int
    noise: float = 0  # on a column of numbers in training, as a share of its bins
    oversample: bool = False  # rare classes
    narrows: bool = True  # to shortlists
    members: int = 1  # layers of this shape, which train apart
    steps: int = 0
    batch: int = 256
    rates: Rates = field(default_factory=Rates)
    polish_rows: int = 0
    sweeps: int = 2

    @property
    def nodes(self) -> int:
        return self.trees * (2**self.depth - 1)

    def ranges(self) -> np.ndarray:
        """The layer's inputs: the cuts of the projections, and then the encoder's conditions."""
        cuts = [(p, k + 1, 255) for p in range(self.projections) for k in range(self.cuts)]
        own = self.encoder.ranges() + np.array([self.projections, 0, 0])
        return np.concatenate([np.reshape(cuts, (-1, 3)), own]).astype(np.int32)

    def conditions(self, columns: int) -> Conditions:
        features = columns + np.arange(self.projections).repeat(self.cuts)
        cuts = vars(above(features, np.tile(np.arange(self.cuts), self.projections)))
        own = vars(self.encoder.conditions)
        return Conditions(**{name: np.append(cuts[name], own[name]) for name in own})
