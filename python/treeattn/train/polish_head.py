"""Polishes the tree layer that gives a network's output, on its hardened inputs."""

import numpy as np
import torch
from torch import nn

from treeattn.hardening.modules import hard_inputs
from treeattn.hardening.trees import hard_forest, leaf_range
from treeattn.nn.tree_attention import TreeAttention, for_each_target
from treeattn.refine.polish import PolishRows, polish
from treeattn.refine.soften import adopt
from treeattn.train.batches import Batches

SWEEPS = 2
MAX_ROWS = 2**16
MAX_BYTES = 2**27  # about, for the rows' inputs, scores and branches


def can_polish(head: TreeAttention) -> bool:
    one_class = head.leaf_kind == "classes" and head.out_features == 1
    return not one_class and all(parameter.requires_grad for parameter in head.parameters())


@torch.no_grad()
def polish_head(network: nn.Module, head: TreeAttention, data: Batches, rows: int) -> None:
    """On at most `rows` rows of the processes' data. Every process ends with the same layer."""
    row_bytes = head.in_features + 12 * head.out_features + 2**head.depth // 8
    most = min(MAX_ROWS, max(MAX_BYTES // row_bytes, 1024))
    shares = data.group.gathered(_examples(network, head, data, rows, most // data.group.size))
    if data.group.leads:
        parts = zip(*(part for share in shares for part in share), strict=True)
        bits, target, weight = map(np.concatenate, parts)
        if weight.any():
            ranges = np.ones((head.in_features, 3), np.int32)
            ranges[:, 0] = np.arange(head.in_features)
            seen = PolishRows(bits.view(np.uint8), ranges, target, weight / weight.mean())
            forest = hard_forest(head)
            for sweep in range(SWEEPS):
                forest = polish(forest, seen, leaf_range(head), seed=sweep)
            adopt(head, forest)
    data.group.follow([*head.parameters(), *head.buffers()])


def _examples(
    network: nn.Module, head: TreeAttention, data: Batches, rows: int, most: int
) -> list[tuple[np.ndarray, ...]]:
    """Inputs, targets and weights, batch by batch. A row may be a sequence of examples."""
    read, parts = hard_inputs(network, head), []
    for x, y, weight in data.some(min(rows, MAX_ROWS)):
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
