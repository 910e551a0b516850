"""AdamW on torch's fused kernel.

`torch.optim.AdamW` gives the same bits, but its first use imports the compiler, which takes longer
than a small fit does, and its bookkeeping costs as much as a small step's arithmetic.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

DEFAULTS: dict[str, Any] = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01}


class AdamW:
    """Takes groups as `torch.optim` does. One group's parameters share a device and a dtype."""

    def __init__(self, groups: Iterable[dict[str, Any]], **defaults: Any) -> None:
        self.param_groups = [DEFAULTS | defaults | group for group in groups]
        self._parameters = [p for group in self.param_groups for p in group["params"]]
        self._state: dict[Tensor, tuple[Tensor, Tensor, Tensor]] = {}
        self._counts = []  # of each group's steps, so that one addition advances them all
        for group in self.param_groups:
            device = group["params"][0].device if group["params"] else "cpu"
            counts = torch.zeros(len(group["params"]), dtype=torch.float32, device=device)
            self._counts.append((counts, torch.ones_like(counts)))
            for p, count in zip(group["params"], counts, strict=True):
                self._state[p] = (torch.zeros_like(p), torch.zeros_like(p), count)

    def replace(self, old: Tensor, new: Tensor, change: Callable[[Tensor], Tensor]) -> None:
        """`new` takes the place of a parameter, and its running averages after a `change`."""
        mean, square, steps = self._state.pop(old)
        self._state[new] = (change(mean), change(square), steps)
        for parameters in (self._parameters, *(group["params"] for group in self.param_groups)):
            parameters[:] = [new if p is old else p for p in parameters]

    def zero_grad(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    @torch.no_grad()
    def step(self) -> None:
        for group, (counts, ones) in zip(self.param_groups, self._counts, strict=True):
            if not (parameters := [p for p in group["params"] if p.grad is not None]):
                continue
            means, squares, steps = zip(*(self._state[p] for p in parameters), strict=True)
            if len(steps) == len(group["params"]):
                counts.add_(ones)
            else:
                torch._foreach_add_(steps, 1)
            torch._fused_adamw_(
                *(parameters, [p.grad for p in parameters], means, squares, (), steps),
                lr=group["lr"],
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                weight_decay=group["weight_decay"],
                eps=group["eps"],
                amsgrad=False,
                maximize=False,
            )

    def state_dict(self) -> dict[str, list[Tensor]]:
        """The running averages and step counts. The groups' settings are not part of it."""
        return {"tensors": [tensor for p in self._parameters for tensor in self._state[p]]}

    def load_state_dict(self, state: dict[str, list[Tensor]]) -> None:
        for own, saved in zip(self.state_dict()["tensors"], state["tensors"], strict=True):
            own.copy_(saved)
