"""The score of a network's hardened form on rows that it is not trained on."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from treeattn.hardening.modules import harden_network
from treeattn.hardening.trees import to_numpy
from treeattn.metrics import Metrics
from treeattn.nn.tree_attention import TreeAttention
from treeattn.nn.with_loss import Loss, weighted_mean
from treeattn.train.batches import Batch
from treeattn.train.process_group import ProcessGroup


def metric(criterion: TreeAttention | Loss) -> str:
    if not isinstance(criterion, TreeAttention):
        return "loss"
    return "R2" if criterion.leaf_kind == "values" else "accuracy"


@torch.no_grad()
def hard_score(
    network: nn.Module,
    criterion: TreeAttention | Loss,
    batches: Iterable[Batch],
    group: ProcessGroup,
) -> float:
    """The `metric` over all processes' batches. `criterion` is the last layer, or the loss."""
    if not isinstance(criterion, TreeAttention):
        hard, sums = harden_network(network), np.zeros(2)
        for x, y, weight in batches:
            share = 1 if weight is None else weight.mean().item()
            sums += len(y) * np.array([weighted_mean(criterion(hard(x), y), weight).item(), share])
        return float(np.divide(*np.sum(group.gathered(sums), 0)))
    values, metrics = criterion.leaf_kind == "values", Metrics()
    hard, origin = _hardened(network, criterion) if values else (harden_network(network), 0)
    for x, y, weight in batches:
        out = hard(x) if values else hard(x).argmax(-1)
        y = y.reshape(out.shape).double() - origin
        y = y.where(y.isnan(), y > 0.5) if criterion.leaf_kind == "bits" else y
        width = out.shape[-1] if values else 1  # a row may be a sequence
        weights = 1 if weight is None else to_numpy(weight).repeat(out[0].numel() // width)
        metrics.add(to_numpy(out).reshape(-1, width), to_numpy(y).reshape(-1, width), weights)
    metrics = sum(group.gathered(metrics), Metrics())
    return metrics.r2(to_numpy(criterion.unit)) if values else metrics.accuracy


def _hardened(network: nn.Module, head: Any) -> tuple[nn.Module, Tensor]:
    """Without the last layer's origin, which float32 outputs would round; and that origin."""
    origin = head.origin.clone()
    try:
        head.origin.zero_()
        return harden_network(network), origin.double().sum(0)
    finally:
        head.origin.copy_(origin)
