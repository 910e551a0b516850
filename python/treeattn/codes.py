"""Compact forms: of certain inputs, one byte for each column; of selections, a few inputs each."""

from typing import NamedTuple

import torch
from torch import Tensor


class Codes(NamedTuple):
    """Input i is true where `low_i <= codes[..., column_i] <= high_i`.

    A threshold has `high = 255`, and a category `low = high`. The kernels do one table lookup for
    each column whose inputs are adjacent and ascending, however many there are.

    `position`, `[..., P]`, holds the real numbers that were rounded to the first P codes. It does
    not affect the output, and receives a straight-through gradient: the mean of those of the truth
    of the two thresholds on either side of the code.
    """

    codes: Tensor  # uint8 [..., C]
    ranges: Tensor  # int32 [X, 3]: column, low, high
    position: Tensor | None = None

    def bits(self) -> Tensor:
        """The same inputs as bool `[..., X]`."""
        column, low, high = self.ranges.unbind(-1)
        codes = self.codes.to(torch.int32)[..., column]
        return (low <= codes) & (codes <= high)


class Shortlist(NamedTuple):
    """Stands for `select`, where each slot weighs only S inputs."""

    logits: Tensor  # [T, N, K, S]
    inputs: Tensor  # int32 [T, N, K, S], distinct within a slot

    def dense(self, count: int) -> Tensor:
        """The same selections as logits `[T, N, K, count]`."""
        never = self.logits.new_full((*self.logits.shape[:-1], count), -torch.inf)
        return never.scatter(-1, self.inputs.long(), self.logits)
