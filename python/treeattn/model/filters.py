"""Fixed filters along a signal. Their weights follow from a scale and a kind."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

SUM, RISE, FIRST_BAND = 0, 1, 2
MAX_SCALE = 8
SAMPLES = np.iinfo(np.int16)


class Filter(NamedTuple):
    """Weighs `2**scale` samples on either side of the window's middle.

    It is their sum, the rise from the earlier half to the later, or else the size of band
    `kind - FIRST_BAND`, of which there are as many as a half has samples.
    """

    scale: int
    kind: int

    @property
    def half(self) -> int:
        return 1 << self.scale

    @property
    def is_band(self) -> bool:
        return self.kind >= FIRST_BAND

    @property
    def shift(self) -> int:
        return (self.scale + 2) * self.is_band

    @property
    def bound(self) -> int:
        """No value is larger in size."""
        return 2**20 if self.is_band else 2**16 * self.half

    @property
    def name(self) -> str:
        kind = ("sum", "rise", "band")[min(self.kind, FIRST_BAND)]
        return f"{kind}{2 * self.half}" + f"_{self.kind - FIRST_BAND}" * self.is_band

    @property
    def frequency(self) -> float:
        """A band's, in cycles a sample."""
        return (self.kind - FIRST_BAND + 0.5) / (2 * self.half)

    def later_weights(self) -> NDArray[np.int64]:
        """A band is a tapered wave, both made of parabolas so that all machines agree on it."""
        if not self.is_band:
            return np.ones(self.half, np.int64)
        u, arch = 2 * np.arange(self.half) + 1, 4 * self.half
        arches, r = np.divmod((2 * (self.kind - FIRST_BAND) + 1) * u, arch)
        wave, taper = r * (arch - r) * 64 // self.half**2, 256 - u * u * 64 // self.half**2
        return (-1) ** arches * ((wave * taper + 512) // 1024)

    def weights(self, taps: int) -> NDArray[np.int64]:
        later, before = self.later_weights(), taps // 2 - self.half
        both = np.append(later[::-1] * (1 if self.kind == SUM else -1), later)
        return np.pad(both, (before, taps - before - len(both)))


@dataclass(frozen=True)
class Filters:
    """Every filter on every channel: output `c * len(bank) + f`.

    A sample is `clamp(floor(value * 2**exponent) - offset, -32768, 32767)`, or 0 if it is missing.
    """

    exponent: NDArray[np.int8]  # [channels]
    offset: NDArray[np.int32]  # [channels]
    bank: tuple[Filter, ...]

    @property
    def bound(self) -> int:
        return max(each.bound for each in self.bank)
