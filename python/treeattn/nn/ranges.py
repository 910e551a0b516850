"""What a layer's inputs were like in training, which hardening needs."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from treeattn.nn.rounding import Scheduled

WATCHED_ROWS = 13  # of each batch give the quartiles; all of them give the extremes
WATCH_RATE = 0.02
_BATCH_NUMBERS = 2**18  # of a sample that go through a network at once
_SORTED = 2**16  # values of a channel, for its quartiles


def quartiles(x: Tensor) -> Tensor:
    """The least value, three quartiles and greatest value of each column, `[5, columns]`."""
    return x.sort(0).values[[round((len(x) - 1) * k / 4) for k in range(5)]]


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
    """What went into and came out of one module: `quartiles` by channel, for each batch."""

    shape: tuple[int, ...]  # of one row
    fingerprint: float  # of its parameters then
    batches: tuple[list[Tensor], list[Tensor]] = field(default_factory=lambda: ([], []))
    gives_classes: bool = False

    def ranges(self, after: bool, channels: int) -> Tensor:
        """A module that runs twice may have seen other widths too."""
        parts = torch.stack([q for q in self.batches[after] if q.shape[1] == channels])
        return torch.cat([parts[:, :1].amin(0), parts[:, 1:4].mean(0), parts[:, 4:].amax(0)])


def observe(module: nn.Module, x: Tensor) -> dict[nn.Module, Observed]:
    """Runs rows through a module in evaluation mode, and watches each part that has no parts."""
    seen: dict[nn.Module, Observed] = {}

    def note(part: nn.Module, tensor: Any, after: bool) -> None:
        if isinstance(tensor, Tensor) and tensor.is_floating_point() and tensor.dim() > 1:
            observed = seen.setdefault(part, Observed(tuple(tensor.shape[1:]), _fingerprint(part)))
            values = tensor if hasattr(part, "in_features") else tensor.movedim(1, -1)
            values = values.reshape(-1, values.shape[-1])
            middle = quartiles(values[:: 1 + len(values) // _SORTED])[1:4]
            ranges = torch.cat([values.amin(0, True), middle, values.amax(0, True)])
            observed.batches[after].append(ranges.cpu().double())

    with evaluating(module), ExitStack() as hooks:
        for name, part in module.named_modules():
            if (
                "parametrizations" not in name
                and not isinstance(part, (Scheduled, nn.Identity, nn.Dropout))
                and all(own == "parametrizations" for own, _ in part.named_children())
            ):
                hooks.enter_context(
                    part.register_forward_pre_hook(lambda p, x: note(p, x and x[0], False))
                )
                hooks.enter_context(part.register_forward_hook(lambda p, _, y: note(p, y, True)))
        for batch in x.split(max(1, _BATCH_NUMBERS // x[0].numel())):
            module(batch.clone())  # a first layer may work in place
    return seen


def record(module: nn.Module, x: Tensor, gives_classes: bool) -> None:
    """Leaves each part's `Observed` with it, where copies keep it but a `state_dict` does not."""
    for part, observed in observe(module, x).items():
        vars(part)["_observed"] = observed
    if last := [part for part in module.modules() if "_observed" in vars(part)][-1:]:
        vars(last[0])["_observed"].gives_classes = gives_classes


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
