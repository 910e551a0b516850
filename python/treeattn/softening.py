"""Changed hard trees, back into the parameters of the layer that they came from."""

import numpy as np
import torch
from torch import Tensor

from treeattn.grid import scores
from treeattn.hard_trees import HardTrees
from treeattn.layer import TreeAttention

LEAST_MARGIN = 1.0  # of a changed choice, in logits


@torch.no_grad()
def adopt(layer: TreeAttention, trees: HardTrees) -> None:
    """Makes `layer` harden to `trees`, a changed `layer.hard_trees()`.

    Each choice stays as certain as it was, so the layer is still soft. Leaves without a grid are
    rounded anew when they harden.
    """
    before, device = layer.hard_trees(), layer.leaves.device

    def tensor(array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(device)

    old, new = (tensor(t.inputs).long().unsqueeze(-1) for t in (before, trees))
    if layer.select_kind == "softmax":
        select = layer.select.scatter(-1, old, layer.select.gather(-1, new))
        rival = select.scatter(-1, new, -torch.inf).amax(-1, keepdim=True)
        select.scatter_(-1, new, layer.select.gather(-1, old).maximum(rival + LEAST_MARGIN))
    else:
        places = torch.arange(layer.select.shape[-1], device=device).flip(0)
        select = _signed(layer.select, (new >> places) % 2 == 1)
    layer.select.copy_(select.where(old != new, layer.select))
    layer.negate.copy_(_signed(layer.negate, tensor(trees.negate)))
    layer.boundary.copy_(_signed(layer.boundary, tensor(trees.boundary)))

    leaves, steps = layer.leaves, trees.leaves.steps[:, None]
    if layer.grid is None:
        moves = tensor((trees.leaves.levels - before.leaves.levels).astype(np.float32) * steps)
    else:
        layer.grid.follow(leaves, 1)
        wanted = layer.grid.origin + tensor(trees.leaves.levels.astype(np.float32) * steps)
        moves = wanted - scores(leaves, layer.leaf_kind == "classes")
    leaves[..., -moves.shape[-1] :] += moves


def _signed(logits: Tensor, positive: Tensor) -> Tensor:
    size = logits.abs().clamp_min(LEAST_MARGIN)
    return logits.where((logits > 0) == positive, size.where(positive, -size))
