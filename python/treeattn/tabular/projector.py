"""The learned projection: whole-number mixes of the columns, cut at equal steps."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from treeattn.hardening.linear import reading, with_weights
from treeattn.hardening.trees import to_numpy
from treeattn.model import Linear
from treeattn.nn.rounding import ROUND_FROM, Scheduled, best_step

MAX_INPUTS = 1024
_REACH = 2.0  # the cuts span this many deviations on either side
_MIN_DEVIATION = 40.0  # in levels
_MEDIANS_SHARE = 0.03  # of the budget, from which their bytes are worth saving
_TAILS = 0.005  # of the rows on either side may be clamped


def projection_inputs(
    rows: NDArray[np.float32], offered: list[int], max_bytes: int | None = None
) -> Linear:
    """A projection without outputs yet, on the first of the `offered` columns that vary."""
    columns: list[int] = []
    ranges = []
    for column in offered:
        cells = rows[:, column].astype(np.float64)
        if len(cells := cells[np.isfinite(cells)]) and len(columns) < MAX_INPUTS:
            low, median, high = np.quantile(cells, [_TAILS, 0.5, 1 - _TAILS], method="nearest")
            if low < high:
                columns.append(column)
                ranges.append((low, median, high))
    order = np.argsort(columns).astype(np.intp)
    low, median, high = np.reshape(ranges, (-1, 3))[order].T
    if max_bytes is not None and len(columns) > _MEDIANS_SHARE * max_bytes:
        # A window around the median may cost a bit of precision, and saves the median's byte.
        reach = np.maximum(high - median, median - low)
        low, high = median - reach, median + reach
    return reading(np.array(columns, int)[order], low, median, high)


class Projector(Scheduled):
    """The levels of `inputs` to `count` positions. Each has unit variance, in the scale of `cuts`.

    Position p is above cut k where it reaches k + 1, exactly as the hardened projection says.
    """

    mean: Tensor
    basis: Tensor
    covariance: Tensor
    unit: Tensor  # of each output's weights, a power of two; zero until they are rounded

    def __init__(
        self,
        inputs: Linear,
        sample: Tensor,
        count: int,
        cuts: int,
        bits: int,
        generator: torch.Generator,
    ) -> None:
        super().__init__()
        self.inputs, self.cuts, self.bits, self.rounding = inputs, cuts, bits, False
        x = sample.cpu().double()
        like: dict[str, Any] = {"device": "cpu", "dtype": torch.float32}
        covariance = torch.atleast_2d(x.T.cov(correction=0)) + 0.1 * torch.eye(x.shape[1], **like)
        self.register_buffer("mean", x.mean(0).float())
        self.register_buffer("covariance", covariance.float())
        self.register_buffer("basis", _basis(covariance).float())
        self.register_buffer("unit", torch.zeros(count, 1, **like))
        self.directions = nn.Parameter(torch.randn(count, x.shape[1], generator=generator, **like))

    @torch.no_grad()
    def set_progress(self, progress: float) -> None:
        if progress >= ROUND_FROM and not self.rounding:
            self.unit.copy_(self._best_unit())
            self.rounding = True

    def _best_unit(self) -> Tensor:
        return best_step(self.weights(), self.bits).log2().round().exp2()[:, None].clamp(2**-20, 1)

    def weights(self) -> Tensor:
        weights = self.directions @ self.basis
        variance = (weights @ self.covariance * weights).sum(1, keepdim=True)
        weights = weights * (variance.rsqrt() * ((self.cuts + 1) / (2 * _REACH)))
        if not self.rounding:
            return weights
        half, exact = 2 ** (self.bits - 1), weights.detach()
        return weights + ((exact / self.unit).round().clamp(-half, half - 1) * self.unit - exact)

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x - self.mean, self.weights()) + (self.cuts + 1) / 2

    def harden(self) -> Linear:
        unit, half = (
            to_numpy(self.unit if self.rounding else self._best_unit())[:, 0],
            2 ** (self.bits - 1),
        )
        weights = (to_numpy(self.weights()) / unit[:, None]).round().clip(-half, half - 1)
        bias = (self.cuts + 1) / 2 / unit - weights @ to_numpy(self.mean)
        return with_weights(self.inputs, weights, bias, -np.log2(unit))


def _basis(covariance: Tensor) -> Tensor:
    """Standardises the inputs, without blowing up rare ones, and evens out their correlations."""
    scale = covariance.diagonal().sqrt().clamp_min(_MIN_DEVIATION).reciprocal()
    values, vectors = torch.linalg.eigh(covariance * scale * scale[:, None])
    damping = len(values) ** 2 / 200  # among many inputs, the weak directions are noise
    return vectors * (values + damping).rsqrt() @ vectors.T * scale
