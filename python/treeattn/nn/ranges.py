"""What a layer's inputs were like in training, which hardening needs."""

import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from treeattn.nn.rounding import Scheduled

WATCHED_ROWS = 13  # of each batch give the quartiles; all of them give the extremes
WATCH_RATE = 0.02
_BATCH_NUMBERS = 2**18  # of a sample that go through a network at once
_KEPT_NUMBERS, _KEPT_ROWS = 2**21, (2**9, 2**14)  # of a tensor, for its quantiles

# The quantiles that are kept: the extremes, the median and each tail in halving steps.
_TAIL = 2.0 ** -np.arange(14, 1.9, -0.5)
SHARES = np.concatenate([[0], _TAIL, [0.5], 1 - _TAIL[::-1], [1]])


def quartiles(x: Tensor) -> Tensor:
    """The least value, three quartiles and greatest value of each column, `[5, columns]`."""
    ordered = x.sort(0).values  # a list as its index would keep a CUDA graph from capturing this
    return torch.stack([ordered[round((len(x) - 1) * k / 4)] for k in range(5)])


class InputRanges(nn.Module):
    """The `quartiles` of what a Linear was given in training. Empty until it watches one."""

    seen: Tensor

    def __init__(self, like: Tensor) -> None:
        super().__init__()
        self.register_buffer("seen", like.new_empty((5, 0)))

    def watch(self, linear: nn.Linear) -> None:
        if self.seen.shape[1] != linear.in_features:
            self.seen = self.seen.new_full((5, linear.in_features), torch.nan)
        if self._observe not in linear._forward_pre_hooks.values():
            linear.register_forward_pre_hook(self._observe)

    def of(self, linear: nn.Linear) -> Tensor | None:
        known = self.seen.shape[1] == linear.in_features and not self.seen.isnan().any()
        return self.seen if known else None

    def _observe(self, linear: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if not (linear.training and inputs and inputs[0].numel()):
            return
        x, seen = inputs[0].detach().reshape(-1, self.seen.shape[1]).to(self.seen), self.seen
        new, old = quartiles(x[:WATCHED_ROWS])[1:4], seen[1:4]
        moved = old.lerp(new, WATCH_RATE).where(old.isfinite(), new)
        seen[1:4] = moved.where(new.isfinite(), old)
        seen[0], seen[4] = seen[0].fmin(x.amin(0)), seen[4].fmax(x.amax(0))

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *others: Any) -> None:
        if f"{prefix}seen" in state:
            self.seen = self.seen.new_empty(state[f"{prefix}seen"].shape)
        super()._load_from_state_dict(state, prefix, *others)


@dataclass
class Observed:
    """What went into and came out of one module."""

    shape: tuple[int, ...]  # of one row
    fingerprint: float  # of its parameters then
    # [SHARES, channels], by `after` and the channels: a module that runs twice may see two widths.
    quantiles: dict[tuple[bool, int], np.ndarray]
    labels: int = 0  # one more than the highest target, if those were class indices


class _Values:
    """The extremes of each channel, and an even random draw of its values."""

    def __init__(self, channels: int) -> None:
        self.most = int(np.clip(_KEPT_NUMBERS // channels, *_KEPT_ROWS))
        self.kept, self.share = [np.zeros((0, channels))], 1.0
        self.low, self.high = np.full(channels, np.inf), np.full(channels, -np.inf)
        self.random = np.random.default_rng(0)

    def add(self, values: Tensor) -> None:
        self.low = np.minimum(self.low, values.amin(0).cpu().double().numpy())
        self.high = np.maximum(self.high, values.amax(0).cpu().double().numpy())
        drawn = np.flatnonzero(self.random.random(len(values)) < self.share)
        self.kept.append(values[torch.from_numpy(drawn)].cpu().double().numpy())
        while (count := sum(map(len, self.kept))) > 2 * self.most:
            self.kept = [np.concatenate(self.kept)[self.random.random(count) < 0.5]]
            self.share /= 2

    def quantiles(self) -> np.ndarray:
        ordered = np.sort(np.concatenate(self.kept).T.copy())
        inner = ordered[:, (SHARES[1:-1] * ordered.shape[1]).astype(int)].T
        return np.vstack([self.low, inner, self.high])


def observe(module: nn.Module, batches: Iterable[Tensor]) -> dict[nn.Module, Observed]:
    """Runs rows through a module in evaluation mode, and watches each part that has no parts."""
    seen: dict[nn.Module, Observed] = {}
    drawn: dict[tuple[nn.Module, bool, int], _Values] = {}

    def note(part: nn.Module, tensor: Any, after: bool) -> None:
        if not (isinstance(tensor, Tensor) and tensor.is_floating_point() and tensor.dim() > 1):
            return
        if part not in seen:
            seen[part] = Observed(tuple(tensor.shape[1:]), _fingerprint(part), {})
        values = tensor if hasattr(part, "in_features") else tensor.movedim(1, -1)
        if tensor.numel():
            if (key := (part, after, values.shape[-1])) not in drawn:
                drawn[key] = _Values(values.shape[-1])
            drawn[key].add(values.reshape(-1, values.shape[-1]))

    watching = False
    with evaluating(module), ExitStack() as hooks:
        for name, part in module.named_modules():
            if hasattr(part, "kernel_size") or (
                "parametrizations" not in name
                and not isinstance(part, (Scheduled, nn.Identity, nn.Dropout))
                and all(own == "parametrizations" for own, _ in part.named_children())
            ):
                hooks.enter_context(
                    part.register_forward_pre_hook(lambda p, x: note(p, x and x[0], False))
                )
                hooks.enter_context(part.register_forward_hook(lambda p, _, y: note(p, y, True)))
                watching = True
        for x in batches if watching else ():
            for batch in x.split(max(1, _BATCH_NUMBERS // x[0].numel())):
                module(batch.clone())  # a first layer may work in place
    for (part, after, channels), values in drawn.items():
        seen[part].quantiles[after, channels] = values.quantiles()
    return seen


def record(module: nn.Module, batches: Iterable[Tensor], labels: int) -> None:
    """Leaves each part's `Observed` with it, where copies keep it but a `state_dict` does not."""
    for part, observed in observe(module, batches).items():
        observed.labels = labels
        vars(part)["_observed"] = observed


def recorded(part: nn.Module) -> Observed | None:
    """None if the part has been trained since."""
    observed = vars(part).get("_observed")
    fresh = observed is not None and math.isclose(
        observed.fingerprint, _fingerprint(part), rel_tol=1e-6
    )
    return observed if fresh else None


def _fingerprint(part: nn.Module) -> float:
    return sum(p.detach().cpu().double().abs().sum().item() for p in part.parameters())


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Evaluation mode without gradients, after which each part has its own mode again."""
    modes = {part: part.training for part in module.modules()}
    try:
        module.eval()
        with torch.no_grad():
            yield
    finally:
        for part, mode in modes.items():
            part.training = mode
