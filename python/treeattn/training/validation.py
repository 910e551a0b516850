"""The score of a network's hardened form on rows that it is not trained on."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from treeattn.layer import TreeAttention
from treeattn.networks import harden_network
from treeattn.training.feeds import Batch
from treeattn.training.team import Team
from treeattn.with_loss import Loss, weighted_mean


def metric(judge: TreeAttention | Loss) -> str:
    if not isinstance(judge, TreeAttention):
        return "loss"
    return "R2" if judge.leaf_kind == "values" else "accuracy"


@torch.no_grad()
def hard_score(
    network: nn.Module, judge: TreeAttention | Loss, batches: Iterable[Batch], team: Team
) -> float:
    """The `metric` over the team's batches. `judge` is the network's last layer, or its loss."""
    if isinstance(judge, TreeAttention) and judge.leaf_kind == "values":
        return _r2(network, judge, batches, team)
    hard = harden_network(network)
    sums = [_sums(judge, hard(x), y, weight) for x, y, weight in batches]
    total, count = team.total(torch.stack(sums).double().sum(0))
    return (total / count).item()


def _sums(judge: TreeAttention | Loss, out: Tensor, y: Tensor, weight: Tensor | None) -> Tensor:
    if not isinstance(judge, TreeAttention):
        mean = weighted_mean(judge(out, y), weight)
        counts = mean.new_ones(()) if weight is None else weight.mean()
        return torch.stack([mean, counts]) * len(y)
    predicted = out.argmax(-1)
    y = y.reshape(predicted.shape)
    right = predicted == (y if judge.leaf_kind == "classes" else y > 0.5)
    counts = _weights(y, weight) * ~y.isnan()
    return torch.stack([(counts * right).sum(), counts.sum()])


def _r2(network: nn.Module, head: TreeAttention, batches: Iterable[Batch], team: Team) -> float:
    """The mean over the outputs. It leaves the origin out, which float32 outputs would round."""
    origin = head.origin.clone()
    try:
        head.origin.zero_()
        hard = harden_network(network)
    finally:
        head.origin.copy_(origin)
    sums = []
    for x, y, weight in batches:
        out = hard(x)
        y = y.reshape(out.shape).double() - origin.double().sum(0)
        terms = _weights(y, weight) * torch.stack([torch.ones_like(y), y, y**2, (y - out) ** 2])
        sums.append(terms.flatten(1, -2).sum(1))
    count, first, second, error = team.total(torch.stack(sums).sum(0))
    variation = second - first**2 / count
    constant = variation <= 1e-12 * second  # then errors are measured in the layer's unit
    return (1 - error / variation.where(~constant, count * head.unit.double() ** 2)).mean().item()


def _weights(y: Tensor, weight: Tensor | None) -> Tensor:
    """Each row's weight, for each of its targets."""
    if weight is None:
        return y.new_ones(y.shape, dtype=torch.float32)
    return weight.reshape(-1, *[1] * (y.dim() - 1)).expand(y.shape)
