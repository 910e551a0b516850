"""The training loop."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from tqdm.auto import trange

from treeattn.layer import TreeAttention
from treeattn.networks import anneal
from treeattn.thresholds import Thresholds
from treeattn.training.history import History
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
    for step, rows in zip(trange(steps, disable=not progress), batches, strict=False):
        recipe.move_to(step / steps)
        weight = None if sample_weight is None else sample_weight[rows]
        loss = head.loss(body(x[rows]), y[rows], weight)
        recipe.optimizer.zero_grad()
        loss.backward()
        recipe.optimizer.step()
        history.loss.append(loss.item())
    anneal(module, 1)
    return history


def shuffled(rows: int, batch_size: int, generator: torch.Generator) -> Iterator[Tensor]:
    """Endless batches of nearly equal size, in which each row comes once in each pass."""
    while True:
        yield from torch.randperm(rows, generator=generator).tensor_split(-(-rows // batch_size))


@torch.no_grad()
def _calibrate(front: list[nn.Module], x: Tensor) -> None:
    for part in front:
        if isinstance(part, Thresholds) and not part.calibrated:
            part.calibrate(x)
        x = part(x)
