"""Fixed filter banks along a signal. They learn nothing, and harden to a few bytes."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from treeattn.model.filters import FIRST_BAND, MAX_SCALE, RISE, SUM, Filter
from treeattn.nn.tree_attention import check_sizes

_BAND_UNIT = 1 / 16  # which makes a band about two thirds of a tone's amplitude


class FilterBank(nn.Module):
    """Signals `[rows, in_channels, time]` to `[rows, in_channels * len(bank), positions]`.

    Each channel's filters lie together. All are centred on a window of `kernel_size` samples.
    """

    weight: Tensor

    def __init__(self, in_channels: int, bank: Sequence[Filter], stride: int) -> None:
        super().__init__()
        check_sizes(in_channels=in_channels, stride=stride)
        self.in_channels, self.out_channels = in_channels, in_channels * len(bank)
        self.bank, self.stride = tuple(bank), stride
        self.kernel_size = 2 * max(each.half for each in bank)
        whole = np.stack([each.weights(self.kernel_size) / 2**each.shift for each in bank])
        weight = torch.tensor(whole * self.units()[:, None], dtype=torch.get_default_dtype())
        self.register_buffer("weight", weight[:, None], persistent=False)

    def units(self) -> np.ndarray:
        """What a step of each hardened filter is worth here."""
        return np.array(
            [_BAND_UNIT if f.is_band else 1 / (f.half * (1 + (f.kind == SUM))) for f in self.bank]
        )

    def forward(self, x: Tensor) -> Tensor:
        if (
            x.dim() not in (2, 3)
            or x.shape[-2] != self.in_channels
            or x.shape[-1] < self.kernel_size
        ):
            raise ValueError(
                f"x must have the shape [rows, {self.in_channels}, at least {self.kernel_size}], "
                f"but has {list(x.shape)}"
            )
        signals = x.to(self.weight.dtype).reshape(-1, 1, x.shape[-1])
        sums = nn.functional.conv1d(signals, self.weight, stride=self.stride)
        sums = sums.reshape(*x.shape[:-2], self.out_channels, sums.shape[-1])
        return sums.abs() if self.bank[0].is_band else sums

    def extra_repr(self) -> str:
        return f"{self.in_channels}, {self.out_channels}, stride={self.stride}"


class BoxFilters(FilterBank):
    """Local means and slopes, which take only additions.

    For each of `scales` lengths 1, 2, 4, ..., it gives the mean of that many samples less the mean
    of as many before them; and for every other length, the mean of both together.
    """

    def __init__(self, in_channels: int, scales: int = 5, *, stride: int = 1) -> None:
        if scales not in range(1, MAX_SCALE + 2):
            raise ValueError(f"scales must be from 1 to {MAX_SCALE + 1}, but is {scales!r}")
        bank = [Filter(s, kind) for s in range(scales) for kind in (RISE, SUM)[: 2 - s % 2]]
        super().__init__(in_channels, bank, stride)


class BandFilters(FilterBank):
    """The size of the signal in bands of frequency. Its mean over time is a spectrum.

    Each of `sizes`, a power of two, gives `size / 2` bands of that many samples. Band b lies at
    `(b + 0.5) / size` cycles a sample.
    """

    def __init__(
        self, in_channels: int, sizes: Sequence[int] = (16, 64), *, stride: int = 1
    ) -> None:
        allowed = [2 << scale for scale in range(MAX_SCALE + 1)]
        if not sizes or any(size not in allowed for size in sizes):
            raise ValueError(f"sizes must be some of {allowed}, but is {sizes!r}")
        bank = [Filter(allowed.index(n), FIRST_BAND + b) for n in sizes for b in range(n // 2)]
        super().__init__(in_channels, bank, stride)
