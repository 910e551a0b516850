"""What a layer's inputs were like in training, which hardening needs."""

from typing import Any

import torch
from torch import Tensor, nn

WATCHED_ROWS = 13  # of each batch give the quartiles; all of them give the extremes
WATCH_RATE = 0.02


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
