"""The training loop."""

import torch
from torch import Tensor, nn

from treeattn.layer import TreeAttention
from treeattn.thresholds import Thresholds
from treeattn.training.history import History
from treeattn.training.loop import progress_bar, shuffled, train
from treeattn.training.recipe import Recipe


def fit(
    module: nn.Module,
    x: Tensor,
    y: Tensor,
    *,
    steps: int = 2000,
    batch_size: int = 256,
    sample_weight: Tensor | None = None,
    seed: int = 0,
    progress: bool = True,
) -> History:
    """Trains a TreeAttention, or a Sequential that ends in one, so that it hardens well."""
    *front, head = module if isinstance(module, nn.Sequential) else [module]
    if not isinstance(head, TreeAttention):
        raise ValueError("module must be a TreeAttention, or a Sequential that ends in one")
    x, y = torch.as_tensor(x), torch.as_tensor(y)
    _calibrate(front, x[:4096])
    body, recipe, history = nn.Sequential(*front), Recipe(module), History()
    batches = shuffled(len(x), batch_size, torch.Generator().manual_seed(seed))

    def loss_of(rows: Tensor) -> Tensor:
        weight = None if sample_weight is None else sample_weight[rows]
        return head.loss(body(x[rows]), y[rows], weight)

    with progress_bar(steps, progress) as bar:
        train(loss_of, batches, recipe, steps, history, bar=bar)
    return history


@torch.no_grad()
def _calibrate(front: list[nn.Module], x: Tensor) -> None:
    for part in front:
        if isinstance(part, Thresholds) and not part.calibrated:
            part.calibrate(x)
        x = part(x)
