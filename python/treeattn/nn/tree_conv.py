"""Trees that slide along a signal or over an image."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from treeattn.codes import Codes
from treeattn.nn import losses
from treeattn.nn.rounding import Scheduled
from treeattn.nn.sliding import sliding_forest
from treeattn.nn.thresholds import FOLLOW_RATE, FOLLOW_UNTIL
from treeattn.nn.tree_attention import TreeAttention, check_sizes

_MAX_CUTS = 255  # a code is a byte
_CALIBRATED = 2**16  # values of a channel that are sorted
_FINENESS = 4  # a cut may move by one part in this many of a gap, to become a short number


class TreeConv(Scheduled):
    """The same trees read every window of the input, and their real leaves are summed.

    Each channel is compared with `cuts` thresholds. They start at the quantiles of a standard
    normal; for other activations, call `treeattn.calibrate`, as `fit` does. Early in an annealed
    run, they follow activations that require a gradient. That gradient passes straight through the
    comparisons, as for `Codes`.

    Args:
        kernel_size, stride, dilation, padding: as for torch's convolutions. Padding is zeros.
        depth, trees, slots, leaf_bits, generator: as for `TreeAttention`.
        noise: in training, the deviation of a value's place among its cuts.
    """

    dimensions: int
    cuts: Tensor  # [in_channels, cuts], ascending
    gap: Tensor  # [in_channels], from one cut to the next on average
    calibrated: Tensor
    ranges: Tensor

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | Sequence[int],
        *,
        stride: int | Sequence[int] = 1,
        dilation: int | Sequence[int] = 1,
        padding: int | Sequence[int] | str = 0,
        depth: int = 3,
        trees: int = 16,
        slots: int = 3,
        cuts: int = 7,
        leaf_bits: int | None = None,
        noise: float = 0.0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        generator: torch.Generator | None = None,
    ) -> None:
        super().__init__()
        check_sizes(in_channels=in_channels, out_channels=out_channels)
        if cuts not in range(1, _MAX_CUTS + 1):
            raise ValueError(f"cuts must be a whole number from 1 to {_MAX_CUTS}, but is {cuts!r}")
        self.in_channels, self.out_channels, self.noise = in_channels, out_channels, noise
        self.kernel_size = self._each_axis("kernel_size", kernel_size)
        self.stride = self._each_axis("stride", stride)
        self.dilation = self._each_axis("dilation", dilation)
        if padding == "same" and max(self.stride) > 1:
            raise ValueError("padding='same' needs a stride of 1")
        padding = 0 if padding == "valid" else padding
        self.padding = "same" if padding == "same" else self._each_axis("padding", padding, least=0)
        self.following = False  # the statistics of the batches; set by `anneal`

        columns = math.prod(self.kernel_size) * in_channels
        shape: dict[str, Any] = {"depth": depth, "trees": trees, "slots": slots}
        shape |= {"leaf_bits": leaf_bits, "device": device, "dtype": dtype, "generator": generator}
        self.layer = TreeAttention(columns * cuts, out_channels, leaves="values", **shape)
        like = self.layer.progress
        ranges = [(column, k + 1, 255) for column in range(columns) for k in range(cuts)]
        self.register_buffer("ranges", like.new_tensor(ranges, dtype=torch.int32), persistent=False)
        self.register_buffer("cuts", like.new_empty((in_channels, cuts)))
        self.register_buffer("gap", like.new_full((in_channels,), _normal_gap(cuts)))
        self.register_buffer("calibrated", like.new_zeros((), dtype=torch.bool))
        self.cuts.copy_(self._normal_cuts())

    @property
    def progress(self) -> Tensor:
        return self.layer.progress

    def set_progress(self, progress: float) -> None:
        self.following = progress < FOLLOW_UNTIL

    @torch.no_grad()
    def calibrate(self, x: Tensor) -> None:
        """Puts the thresholds at the quantiles of sample activations."""
        values = self._channels_last(x).flatten(0, -2)
        if not len(values) or not values.isfinite().all():
            raise ValueError(
                "the activations that calibrate a TreeConv must be finite, and not empty"
            )
        drawn = torch.randperm(
            len(values), generator=torch.Generator().manual_seed(0), device="cpu"
        )
        for c, channel in enumerate(values[drawn[:_CALIBRATED]].cpu().double().T):
            self.cuts[c], self.gap[c] = _quantile_cuts(channel, self.cuts.shape[1])
        self.calibrated.fill_(True)

    def forward(self, x: Tensor) -> Tensor:
        values, layer = self._channels_last(x), self.layer
        if self.following and self.training and values.requires_grad and values.numel():
            self._follow(values.detach().flatten(0, -2))
        values = nn.functional.pad(values, self._sides())
        position = values / self.gap.clone() if values.requires_grad else None
        nodes = (layer.choices(), layer.negate, layer.boundary)
        window = (self.kernel_size, self.stride, self.dilation)
        inputs = Codes(self.codes(values.detach()), self.ranges, position)
        read = partial(sliding_forest, inputs, window, *nodes)
        if self.training and layer.noisy:
            out, variance = losses.moments(read, layer.rounded_leaves())[:2]
            # One drawn tree serves all positions, so pooling does not shrink its noise.
            deviation = (variance.mean(tuple(range(1, out.dim() - 1)), keepdim=True) + 1e-8).sqrt()
            out = out + layer.progress * deviation * torch.randn_like(deviation)
        else:
            out = read(layer.rounded_leaves(), mean=True, join=True)[0]
        out = out.movedim(-1, 1)
        return out if x.dim() == out.dim() else out[0]

    def codes(self, values: Tensor) -> Tensor:
        """How many cuts each of the values `[..., in_channels]` is above."""
        codes = torch.zeros_like(values, dtype=torch.uint8)
        for cut in self.cuts.T.contiguous():
            codes += (values > cut).view(torch.uint8)
        if self.training and self.noise:
            moved = codes + torch.randn_like(values).mul_(self.noise).add_(0.5)
            codes = moved.clamp_(0, self.cuts.shape[1]).byte()
        return codes

    def extra_repr(self) -> str:
        names = ("kernel_size", "stride", "dilation", "padding")
        settings = ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
        return f"{self.in_channels}, {self.out_channels}, {settings}, cuts={self.cuts.shape[1]}"

    def _each_axis(self, name: str, value: Any, least: int = 1) -> tuple[int, ...]:
        sizes = tuple(value) if isinstance(value, tuple | list) else (value,) * self.dimensions
        if len(sizes) != self.dimensions or any(n not in range(least, 2**20) for n in sizes):
            raise ValueError(
                f"{name} must be a whole number of at least {least}, or one for each of "
                f"{self.dimensions} axes, but is {value!r}"
            )
        return tuple(map(int, sizes))

    def _sides(self) -> list[int]:
        """The padding, as `pad` takes it for values with their channels last."""
        sides = [0, 0]
        for axis in reversed(range(self.dimensions)):
            reach = self.dilation[axis] * (self.kernel_size[axis] - 1)
            both = reach if isinstance(self.padding, str) else 2 * self.padding[axis]
            sides += [both // 2, both - both // 2]
        return sides

    def _channels_last(self, x: Tensor) -> Tensor:
        rows = x[None] if x.dim() == self.dimensions + 1 else x
        if rows.dim() != self.dimensions + 2 or rows.shape[1] != self.in_channels:
            axes = "time" if self.dimensions == 1 else "height, width"
            raise ValueError(
                f"x must have the shape [rows, {self.in_channels}, {axes}], but has {list(x.shape)}"
            )
        return rows.movedim(1, -1).to(self.cuts.dtype).contiguous()

    def _normal_cuts(self) -> Tensor:
        ranks = torch.arange(1, self.cuts.shape[1] + 1, device=self.cuts.device).to(self.cuts)
        return torch.special.ndtri(ranks / (len(ranks) + 1))

    def _follow(self, values: Tensor) -> None:
        deviation, mean = torch.std_mean(values, 0, correction=0)
        usable = (deviation > 0) & deviation.isfinite()
        cuts = mean[:, None] + deviation[:, None] * self._normal_cuts()
        gap = deviation * _normal_gap(self.cuts.shape[1])
        self.cuts.lerp_(cuts.where(usable[:, None], self.cuts), FOLLOW_RATE)
        self.gap.lerp_(gap.where(usable, self.gap), FOLLOW_RATE)


class TreeConv1d(TreeConv):
    __doc__ = f"""`[rows, in_channels, time]` to `[rows, out_channels, positions]`.

    {TreeConv.__doc__}"""
    dimensions = 1


class TreeConv2d(TreeConv):
    __doc__ = f"""`[rows, in_channels, height, width]` to `[rows, out_channels, down, across]`.

    {TreeConv.__doc__}"""
    dimensions = 2


def _normal_gap(count: int) -> float:
    """About the distance between neighbouring quantiles of a standard normal."""
    return 3 / (count + 1)


def _quantile_cuts(values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Short numbers, and their gap. A value that many share gets one bin, and not several."""
    distinct, mass = values.unique(return_counts=True)
    capped = mass.double()
    for _ in range(count):
        capped = capped.clamp(max=capped.sum() / (count + 1))
    shares = torch.arange(1, count + 1, device="cpu") / (count + 1)
    at = torch.searchsorted(capped.cumsum(0), shares * capped.sum() * (1 - 1e-9))
    at = at.clamp(max=max(len(distinct) - 2, 0))
    cuts = (distinct[at] + distinct[(at + 1).clamp(max=len(distinct) - 1)]) / 2
    gaps = torch.cat([distinct[:1], cuts, distinct[-1:]]).diff()
    if not gaps.any():
        return cuts, torch.ones(())
    step = (gaps[gaps > 0].min() / _FINENESS).log2().floor().exp2()
    return (cuts / step).round() * step, values.std(correction=0) * _normal_gap(count)
