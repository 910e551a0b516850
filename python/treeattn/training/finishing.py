"""Polishes the tree layer that gives a network's output, on its hardened inputs."""

import numpy as np
import torch
from torch import nn

from treeattn.layer import TreeAttention, for_each_target
from treeattn.networks import hard_inputs
from treeattn.softening import adopt
from treeattn.training.feeds import Feed
from treeattn.training.polish import Evidence, polish

SWEEPS = 2
MOST_ROWS = 2**16
MOST_BYTES = 2**27  # about, for the rows' inputs, scores and branches


def can_polish(head: TreeAttention) -> bool:
    one_class = head.leaf_kind == "classes" and head.out_features == 1
    return not one_class and all(parameter.requires_grad for parameter in head.parameters())


@torch.no_grad()
def polish_head(network: nn.Module, head: TreeAttention, data: Feed, rows: int) -> None:
    """On at most `rows` rows of the team's data. Every process ends with the same layer."""
    row_bytes = head.in_features + 12 * head.out_features + 2**head.depth // 8
    most = min(MOST_ROWS, max(MOST_BYTES // row_bytes, 1024))
    shares = data.team.gathered(_examples(network, head, data, rows, most // data.team.size))
    if data.team.leads:
        parts = zip(*(part for share in shares for part in share), strict=True)
        bits, target, weight = map(np.concatenate, parts)
        if weight.any():
            ranges = np.ones((head.in_features, 3), np.int32)
            ranges[:, 0] = np.arange(head.in_features)
            evidence = Evidence(bits.view(np.uint8), ranges, target, weight / weight.mean())
            trees = head.hard_trees()
            for sweep in range(SWEEPS):
                polish(trees, evidence, seed=sweep)
            adopt(head, trees)
    data.team.follow([*head.parameters(), *head.buffers()])


def _examples(
    network: nn.Module, head: TreeAttention, data: Feed, rows: int, most: int
) -> list[tuple[np.ndarray, ...]]:
    """Inputs, targets and weights, batch by batch. A row may be a sequence of examples."""
    read, parts = hard_inputs(network, head), []
    for x, y, weight in data.some(min(rows, MOST_ROWS)):
        bits = read(x)
        leading = bits.shape[:-1]
        weight = (
            torch.ones(leading, device="cpu") if weight is None else for_each_target(weight, bits)
        )
        arrays = (bits, head.checked_target(leading, y).float(), weight.float())
        parts.append(tuple(a.flatten(0, len(leading) - 1)[:most].cpu().numpy() for a in arrays))
        if (most := most - leading.numel()) <= 0:
            break
    return parts
