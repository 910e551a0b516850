"""What each layer sees of the sample that `harden` is given."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from treeattn.hardening.windows import CONVOLUTIONS
from treeattn.nn.filters import FilterBank
from treeattn.nn.ranges import Observed, observe
from treeattn.nn.tree_attention import TreeAttention

_FEWEST_ROWS = 8  # of a sample; the ranges of fewer clamp most real inputs


def observe_sample(
    module: nn.Module, parts: list[nn.Module], sample: Any, hard: dict[nn.Module, nn.Module]
) -> dict[nn.Module, Observed]:
    if isinstance(sample, DataLoader) or (
        isinstance(sample, tuple)
        and hasattr(sample[0], "ndim")
        and len(sample) == 2
        and sample[0].ndim != sample[1].ndim
    ):
        raise ValueError("sample must be one tensor or array of inputs, without their targets")
    x = sample if isinstance(sample, Tensor) else torch.from_numpy(np.array(sample, np.float64))
    like = next(module.parameters(), x)
    x = (
        x.to(like.device)
        if x.dtype == torch.bool and isinstance(parts[0], TreeAttention)
        else x.to(like)
    )
    x, width = x[None] if x.dim() == 1 else x, getattr(parts[0], "in_features", None)
    if not x.numel() or (
        width and not isinstance(parts[0], TreeAttention) and x.shape[-1] != width
    ):
        raise ValueError(
            f"sample must hold rows [..., {width or 'inputs'}], but is {list(x.shape)}"
        )
    if not x.isfinite().all() and not isinstance(parts[0], TreeAttention):
        raise ValueError("the sample's values are not all finite")
    if any(isinstance(part, (nn.Linear, FilterBank, *CONVOLUTIONS)) for part in parts):
        _check_telling(x, parts)
    # Later layers will get the hard values, which reach further than soft ones.
    hooks = [part.register_forward_hook(partial(_hard_values, own)) for part, own in hard.items()]
    try:
        return observe(module, [x])
    except RuntimeError as error:
        raise ValueError(
            f"the module cannot run on a sample of shape {list(x.shape)}: {error}"
        ) from None
    finally:
        for hook in hooks:
            hook.remove()


def _check_telling(x: Tensor, parts: list[nn.Module]) -> None:
    """A dummy input, as tracing takes, would give a model that ignores its input."""
    rows = x.reshape(-1, x.shape[-1]) if hasattr(parts[0], "in_features") else x.flatten(1)
    low, high = rows.double().aminmax(dim=0)
    if len(rows) < _FEWEST_ROWS or (low == high).all():
        raise ValueError(
            f"sample must hold at least {_FEWEST_ROWS} real, different inputs, since all later "
            "ones are clamped to their ranges"
        )


def _hard_values(hard: nn.Module, _: nn.Module, inputs: tuple[Tensor], soft: Tensor) -> Tensor:
    return hard.to(soft.device)(inputs[0]).to(soft)


def check_float32(first: Observed) -> None:
    for (after, _), ranges in first.quantiles.items():
        spans, steps = ranges[-1] - ranges[0], np.spacing(np.abs(ranges).max(0).astype(np.float32))
        if not after and ((spans > 0) & (spans < 4 * steps)).any():
            raise ValueError(
                "a model reads float32, which would merge the values of an input that are large "
                "and lie close; subtract their mean before the network"
            )
