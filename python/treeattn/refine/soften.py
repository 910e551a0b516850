"""Changed hard trees, back into the parameters of the layer that they came from."""

import numpy as np
import torch
from torch import Tensor

from treeattn.hardening.trees import hard_forest
from treeattn.model import Forest
from treeattn.nn.rounding import scores
from treeattn.nn.tree_attention import TreeAttention

MIN_MARGIN = 1.0  # of a changed choice, in logits


@torch.no_grad()
def adopt(layer: TreeAttention, forest: Forest) -> None:
    """Makes `layer` harden to `forest`, a changed `hard_forest(layer)`.

    Each choice stays as certain as it was, so the layer is still soft. Leaves without a grid are
    rounded anew when they harden.
    """
    before, device = hard_forest(layer), layer.leaves.device

    def tensor(array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(device)

    old, new = (tensor(f.stacked("condition")).long().unsqueeze(-1) for f in (before, forest))
    if layer.select_kind == "softmax":
        select = layer.select.scatter(-1, old, layer.select.gather(-1, new))
        rival = select.scatter(-1, new, -torch.inf).amax(-1, keepdim=True)
        select.scatter_(-1, new, layer.select.gather(-1, old).maximum(rival + MIN_MARGIN))
    else:
        places = torch.arange(layer.select.shape[-1], device=device).flip(0)
        select = _signed(layer.select, (new >> places) % 2 == 1)
    layer.widen()
    layer.select.copy_(select.where(old != new, layer.select))
    layer.negate.copy_(_signed(layer.negate, tensor(forest.stacked("negate"))))
    layer.boundary.copy_(_signed(layer.boundary, tensor(forest.stacked("boundary"))))

    leaves, levels = layer.leaves, forest.stacked("leaves")
    steps = (forest.stacked("scale")[:, None, None] * forest.unit).astype(np.float32)
    if layer.grid is None:
        moves = tensor((levels - before.stacked("leaves")).astype(np.float32) * steps)
    else:
        layer.grid.follow(leaves, 1)
        wanted = layer.grid.origin + tensor(levels.astype(np.float32) * steps)
        moves = wanted - scores(leaves, layer.leaf_kind == "classes")
    leaves[..., -moves.shape[-1] :] += moves


def _signed(logits: Tensor, positive: Tensor) -> Tensor:
    size = logits.abs().clamp_min(MIN_MARGIN)
    return logits.where((logits > 0) == positive, size.where(positive, -size))
