"""AdamW on torch's functional form.

`torch.optim.AdamW` gives the same bits, but its first use imports the compiler, which takes longer
than a small fit does, and its bookkeeping costs as much as a small step's arithmetic.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

DEFAULTS: dict[str, Any] = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01}


class AdamW:
    """Takes groups as `torch.optim` does. One group's parameters share a device and a dtype."""

    def __init__(self, groups: Iterable[dict[str, Any]], **defaults: Any) -> None:
        self.param_groups = [DEFAULTS | defaults | group for group in groups]
        self._parameters = [p for group in self.param_groups for p in group["params"]]
        self._state = {
            p: (torch.zeros_like(p), torch.zeros_like(p), p.new_zeros((), dtype=torch.float32))
            for p in self._parameters
        }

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
        for group in self.param_groups:
            parameters = [p for p in group["params"] if p.grad is not None]
            if not parameters:
                continue
            means, squares, steps = map(
                list, zip(*(self._state[p] for p in parameters), strict=True)
            )
            settings = {name: group[name] for name in ("lr", "weight_decay", "eps")}
            settings |= dict(zip(("beta1", "beta2"), group["betas"], strict=True))
            grads: Any = [p.grad for p in parameters]
            adamw(
                parameters,
                grads,
                means,
                squares,
                [],
                steps,
                fused=True,
                capturable=parameters[0].is_cuda,
                amsgrad=False,
                maximize=False,
                **settings,
            )

    def state_dict(self) -> dict[str, list[Tensor]]:
        """The running averages and step counts. The groups' settings are not part of it."""
        return {"tensors": [tensor for p in self._parameters for tensor in self._state[p]]}

    def load_state_dict(self, state: dict[str, list[Tensor]]) -> None:
        for own, saved in zip(self.state_dict()["tensors"], state["tensors"], strict=True):
            own.copy_(saved)
