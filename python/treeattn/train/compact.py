"""While a trainer runs, a layer's `select` and its running averages hold only the shortlists."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from treeattn.nn.tree_attention import TreeAttention
from treeattn.train.adamw import AdamW


class CompactShortlists:
    def __init__(self, module: nn.Module, optimizer: AdamW) -> None:
        uses = Counter(id(p) for part in module.modules() for p in part.parameters(recurse=False))
        layers = (part for part in module.modules() if isinstance(part, TreeAttention))
        self._layers = [layer for layer in layers if uses[id(layer.select)] == 1]
        self._optimizer, self._wanted = optimizer, False
        self._dense: dict[TreeAttention, nn.Parameter] = {}
        self.changes = 0  # of the parameters' identity

    def are_due(self, progress: float) -> bool:
        return any(layer.is_due(progress) for layer in self._layers)

    @contextmanager
    def compact(self) -> Iterator[None]:
        try:
            self._wanted = True
            self._shrink()
            yield
        finally:
            self._wanted = False
            self._restore()

    @contextmanager
    def dense(self, needed: bool = True) -> Iterator[None]:
        if needed:
            self._restore()
        yield
        if needed and self._wanted:
            self._shrink()

    @torch.no_grad()
    def _shrink(self) -> None:
        for layer in self._layers:
            if layer.shortlist is not None:
                take = partial(torch.gather, dim=-1, index=layer.shortlist)
                dense = self._dense[layer] = layer.select
                layer.select, dense.grad = nn.Parameter(take(dense), dense.requires_grad), None
                self._optimizer.replace(dense, layer.select, take)
                self.changes += 1

    @torch.no_grad()
    def _restore(self) -> None:
        while self._dense:
            layer, dense = self._dense.popitem()
            logits, layer.select = layer.select, dense
            layer.write(logits)
            self._optimizer.replace(logits, dense, partial(_spread, layer))
            self.changes += 1


def _spread(layer: TreeAttention, average: Tensor) -> Tensor:
    assert layer.shortlist is not None
    return torch.zeros_like(layer.select).scatter_(-1, layer.shortlist, average)
