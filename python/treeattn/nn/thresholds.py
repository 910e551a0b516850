"""From real activations to beliefs."""

import torch
from torch import Tensor, nn

from treeattn import logic
from treeattn.nn.decisive import Deciding, decided
from treeattn.nn.ranges import InputRanges

SHARPENING = 16.0  # over a whole run
DECISIVE_SHARPENING = 2.0  # where only the gradient is soft, a wide slope learns better
FOLLOW_UNTIL = 0.5  # the progress at which the centre and spread stop following the batches
FOLLOW_RATE = 0.1
MIN_ROWS = 8  # that give usable statistics


class Thresholds(Deciding):
    """Real activations `[..., in_features]` to beliefs `[..., in_features * count, 2]`.

    Each feature is compared with `count` learnable thresholds. They start at the quantiles of a
    standard normal; for other activations, call `treeattn.calibrate`, as `fit` does. `anneal`
    sharpens the comparisons.

    Activations that are being learned change their scale, and would undo that schedule. So early in
    an annealed run, those that require a gradient are batch-normalised.
    """

    progress: Tensor
    centre: Tensor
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
        self.following = False  # the statistics of the batches; set by `anneal`
        self.register_buffer("progress", torch.empty((), device=device, dtype=dtype))
        self.register_buffer("centre", self.progress.new_empty((in_features, 1)))
        self.register_buffer("spread", self.progress.new_empty((in_features, 1)))
        self.register_buffer("calibrated", torch.empty((), device=device, dtype=torch.bool))
        self.cuts = nn.Parameter(self.progress.new_empty((in_features, count)))  # in spreads
        self.linear_inputs = InputRanges(self.progress)  # of a Linear in front, for `harden`
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        self.cuts.copy_(torch.special.ndtri(self._levels()))
        self.centre.zero_()
        self.spread.fill_(1)
        self.linear_inputs.seen.fill_(torch.nan)
        self.progress.zero_()
        self.calibrated.fill_(False)

    @torch.no_grad()
    def calibrate(self, x: Tensor) -> None:
        """Puts the thresholds at the quantiles of sample activations, and matches their spread."""
        x = self._checked(x).reshape(-1, self.in_features).to(self.cuts)
        if not len(x) or not x.isfinite().all():
            raise ValueError(
                "the activations that calibrate Thresholds must be finite, and not empty"
            )
        ordered, rows = x.T.sort().values.contiguous(), len(x)
        bulk = ordered[:, rows // 100 : rows - rows // 100]  # without outliers, unless constant
        centre = bulk.mean(1, keepdim=True).clamp(bulk[:, :1], bulk[:, -1:])
        spread = _deviation(bulk - centre)
        spread = spread.where(spread > 0, _deviation(ordered - centre))
        self.centre.copy_(centre)
        self.spread.copy_(spread.where(spread > 0, 1))
        # A quantile may fall on a value that many rows share; a cut belongs between the values.
        below = ordered[:, (self._levels() * (rows - 1)).long()].contiguous()
        after = torch.searchsorted(ordered, below, right=True)
        before = torch.searchsorted(ordered, below) - 1
        neighbour = ordered.gather(1, after.where(after < rows, before.clamp_min(0)))
        self.cuts.copy_(((below - centre) + (neighbour - centre)) / 2 / self.spread)
        self.calibrated.fill_(True)

    def set_progress(self, progress: float) -> None:
        self.progress.fill_(progress)
        self.following = progress < FOLLOW_UNTIL

    def values(self) -> Tensor:
        """The thresholds in the units of the activations, float64 `[in_features, count]`."""
        return self.centre + self.cuts.double() * self.spread

    def forward(self, x: Tensor) -> Tensor:
        growth = DECISIVE_SHARPENING if self.decisive else SHARPENING
        sharpness = (2 + self.count / 2) * growth**self.progress
        centre, spread = self._statistics(self._checked(x))
        margins = (x.unsqueeze(-1) - centre) / spread - self.cuts
        return (decided if self.decisive else logic.belief)(sharpness * margins.flatten(-2))

    def extra_repr(self) -> str:
        return f"{self.in_features}, count={self.count}"

    def _statistics(self, x: Tensor) -> tuple[Tensor, Tensor]:
        learned = self.following and self.training and x.requires_grad
        if not learned or x.numel() < MIN_ROWS * self.in_features:
            return self.centre, self.spread
        rows = x.reshape(-1, self.in_features, 1).to(self.cuts.dtype)
        centre = rows.mean(0)
        spread = ((rows - centre).square().mean(0) + 1e-6).sqrt()
        for running, batch in ((self.centre, centre), (self.spread, spread)):
            running.lerp_(batch.detach().where(batch.isfinite(), running), FOLLOW_RATE)
        return centre, spread

    def _levels(self) -> Tensor:
        return torch.arange(1, self.count + 1, device=self.cuts.device).to(self.cuts) / (
            self.count + 1
        )

    def _checked(self, x: Tensor) -> Tensor:
        if x.shape[-1:] != (self.in_features,):
            raise ValueError(
                f"x must have the shape [..., {self.in_features}], but has {list(x.shape)}"
            )
        return x


def _deviation(x: Tensor) -> Tensor:
    """Of each row, without squaring numbers that would underflow or overflow."""
    size = x.abs().amax(1, keepdim=True)
    return size * (x / size.where(size > 0, 1)).std(1, correction=0, keepdim=True)
