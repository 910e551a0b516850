"""From real activations to beliefs."""

import torch
from torch import Tensor, nn

from treeattn import logic

SHARPENING = 6.0  # over a whole run


class Thresholds(nn.Module):
    """Real activations `[..., in_features]` to beliefs `[..., in_features * count, 2]`.

    Each feature is compared with `count` learnable thresholds. They start at the quantiles of a
    standard normal; for other activations, call `calibrate`, as `fit` does. `anneal` sharpens the
    comparisons.
    """

    progress: Tensor
    spread: Tensor
    calibrated: Tensor

    def __init__(
        self,
        in_features: int,
        count: int = 4,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if min(in_features, count) < 1:
            raise ValueError(f"in_features and count must be positive, not {in_features}, {count}")
        self.in_features, self.count, self.out_features = in_features, count, in_features * count
        self.register_buffer("progress", torch.empty((), device=device, dtype=dtype))
        self.register_buffer("spread", self.progress.new_empty((in_features, 1)))
        self.register_buffer("calibrated", torch.empty((), device=device, dtype=torch.bool))
        self.cuts = nn.Parameter(self.progress.new_empty((in_features, count)))  # in spreads
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        self.cuts.copy_(torch.special.ndtri(self._levels()))
        self.spread.fill_(1)
        self.progress.zero_()
        self.calibrated.fill_(False)

    @torch.no_grad()
    def calibrate(self, x: Tensor) -> None:
        """Puts the thresholds at the quantiles of sample activations, and matches their spread."""
        x = self._checked(x).reshape(-1, self.in_features).to(self.cuts)
        spread = x.std(0, correction=0).unsqueeze(1)
        self.spread.copy_(spread.where(spread > 0, 1))
        # A quantile may fall on a value that many rows share; a cut belongs between the values.
        ordered = x.T.sort().values.contiguous()
        below = ordered[:, (self._levels() * (len(x) - 1)).long()].contiguous()
        after = torch.searchsorted(ordered, below, right=True)
        before = torch.searchsorted(ordered, below) - 1
        neighbour = ordered.gather(1, after.where(after < len(x), before.clamp_min(0)))
        self.cuts.copy_((below + neighbour) / 2 / self.spread)
        self.calibrated.fill_(True)

    def values(self) -> Tensor:
        """The thresholds in the units of the activations, `[in_features, count]`."""
        return self.cuts * self.spread

    def forward(self, x: Tensor) -> Tensor:
        sharpness = (2 + self.count / 2) * SHARPENING**self.progress
        margins = self._checked(x).unsqueeze(-1) / self.spread - self.cuts
        return logic.belief(sharpness * margins.flatten(-2))

    def extra_repr(self) -> str:
        return f"{self.in_features}, count={self.count}"

    def _levels(self) -> Tensor:
        return torch.arange(1, self.count + 1).to(self.cuts) / (self.count + 1)

    def _checked(self, x: Tensor) -> Tensor:
        if x.shape[-1:] != (self.in_features,):
            raise ValueError(
                f"x must have the shape [..., {self.in_features}], but has {list(x.shape)}"
            )
        return x
