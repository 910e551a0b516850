"""A network's training loss as a module's forward."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from treeattn.nn.ranges import evaluating
from treeattn.nn.tree_attention import LossRequest, TreeAttention

Loss = Callable[[Any, Tensor], Tensor]


class WithLoss(nn.Module):
    """`forward(x, target, weight=None)` is the mean loss of `network`.

    That is `TreeAttention.loss` of the layer that gives the network's output, or else
    `loss(network(x), target)`, which may be one number or have the rows as its first dimension.
    Dropout after that layer has no part in its loss. DistributedDataParallel only sees what goes
    through `forward`, so wrap this in it.
    """

    def __init__(self, network: nn.Module, loss: Loss | None = None) -> None:
        super().__init__()
        self.network, self.loss = network, loss
        self._head: str | None = None

    def head(self, x: Any) -> TreeAttention:
        """The layer that gives the network's output. The first call runs `x` to find it."""
        if self._head is None:
            self._head = _find_head(self.network, x)
        return self.network.get_submodule(self._head)  # type: ignore[return-value]

    def forward(self, x: Any, target: Tensor, weight: Tensor | None = None) -> Tensor:
        if self.loss is not None:
            return weighted_mean(self.loss(self.network(x), target), weight)
        head = self.head(x)
        head.request = request = LossRequest(target, weight)
        try:
            self.network(x)
        finally:
            head.request = None
        if request.loss is None:
            raise ValueError(
                "the network did not run the TreeAttention that gave its output before"
            )
        return request.loss


def weighted_mean(losses: Tensor, weight: Tensor | None) -> Tensor:
    if weight is None:
        return losses.mean()
    if losses.shape[: weight.dim()] != weight.shape:
        raise ValueError(
            f"with weights, loss must give a number for each of the {len(weight)} rows, as with "
            f"reduction='none', but it gave the shape {list(losses.shape)}"
        )
    return (losses.reshape(*weight.shape, -1).mean(-1) * weight).mean()


def _find_head(network: nn.Module, x: Any) -> str:
    names = {
        part: name for name, part in network.named_modules() if isinstance(part, TreeAttention)
    }
    calls: list[tuple[TreeAttention, Tensor, int]] = []  # a change in place raises the version
    with torch.inference_mode(False), evaluating(network), ExitStack() as hooks:
        for layer in names:
            hook = layer.register_forward_hook(
                lambda part, _, out: calls.append((part, out, out._version))
            )
            hooks.enter_context(hook)
        output = network(x)
    for layer, out, version in calls:
        if out is output and out._version == version and [c[0] for c in calls].count(layer) == 1:
            return names[layer]
    raise ValueError(
        "the network's output does not come straight from a TreeAttention that it runs once, so "
        "it needs a loss, such as loss=torch.nn.functional.cross_entropy"
    )
