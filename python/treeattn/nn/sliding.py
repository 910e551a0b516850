"""A forest on every window of a map of codes, a bounded number of windows at a time."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from treeattn import functional
from treeattn.codes import Codes

Window = tuple[Sequence[int], Sequence[int], Sequence[int]]  # sizes, strides and dilations

PIECE = 2**22  # numbers in the windows that exist at once


def sliding_forest(
    x: Codes,
    window: Window,
    select: functional.Select,
    negate: Tensor,
    boundary: Tensor,
    leaves: Tensor,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """`functional.forest` with `join`, on the windows of codes `[rows, *places, channels]`.

    A window's columns go tap by tap. Where there are several pieces, backward cuts each one out
    again. The shares are those of the last piece.
    """
    axes = list(zip(*window, strict=True))
    reaches = [dilation * (size - 1) + 1 for size, _, dilation in axes]
    places, stride = x.codes.shape[1:-1], window[1][0]
    if any(length < reach for length, reach in zip(places, reaches, strict=True)):
        raise ValueError(f"the input has {list(places)} places, but a window spans {reaches}")
    counts = [(n - reach) // s + 1 for n, reach, s in zip(places, reaches, window[1], strict=True)]
    each = math.prod(window[0]) * x.codes.shape[-1] + leaves.shape[0] * leaves.shape[-1] // 8
    lines = max(PIECE // (each * math.prod(counts[1:])), 1)  # positions along the first axis
    rows = max(lines // counts[0], 1)

    def read(codes: Tensor, position: Tensor | None, *trees: Any) -> tuple[Tensor, Tensor]:
        windows = _unfolded(codes, axes).flatten(1 + len(axes)).contiguous()
        if position is not None:
            position = _Carrier.apply(position, axes, windows.shape)
        return functional.forest(Codes(windows, x.ranges, position), *trees, **options)

    trees = (select, negate, boundary, leaves)
    if rows >= x.codes.shape[0] and lines >= counts[0]:
        return read(x.codes, x.position, *trees)
    piece = partial(checkpoint, read, use_reentrant=False, preserve_rng_state=False)
    groups, codes = [], x.codes.split(rows)
    positions = [None] * len(codes) if x.position is None else x.position.split(rows)
    for own, position in zip(codes, positions, strict=True):
        parts = []
        for first in range(0, counts[0], lines):
            span = slice(first * stride, (first + lines - 1) * stride + reaches[0])
            out, share = piece(
                own[:, span], None if position is None else position[:, span], *trees
            )
            parts.append(out)
        groups.append(torch.cat(parts, 1))
    return torch.cat(groups), share


def _unfolded(x: Tensor, axes: list[tuple[int, int, int]]) -> Tensor:
    """A view `[rows, *positions, *taps, channels]`."""
    for axis, (size, stride, dilation) in enumerate(axes, 1):
        x = x.unfold(axis, dilation * (size - 1) + 1, stride)[..., ::dilation]
    return x.movedim(1 + len(axes), -1)


class _Carrier(torch.autograd.Function):
    """Stands for the windows of positions, which no kernel reads, and folds their gradient."""

    generate_vmap_rule = True

    @staticmethod
    def forward(position: Tensor, axes: list[tuple[int, int, int]], shape: torch.Size) -> Tensor:
        return position.new_zeros(()).expand(shape)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.shape, ctx.axes = inputs[0].shape, inputs[1]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        total, taps = grad.new_zeros(ctx.shape), grad.unflatten(-1, (-1, ctx.shape[-1]))
        spans = [
            [slice(k * dilation, k * dilation + (n - 1) * stride + 1, stride) for k in range(size)]
            for n, (size, stride, dilation) in zip(grad.shape[1:], ctx.axes, strict=False)
        ]
        for tap, places in enumerate(product(*spans)):
            total[(slice(None), *places)] += taps[..., tap, :]
        return total, None, None
