"""The optimiser of a module with tree layers, and its settings over a run."""

from torch import nn

from treeattn.layer import TreeAttention
from treeattn.networks import anneal
from treeattn.training.adamw import AdamW

SETTLING = 0.8  # from this progress on, choices are pushed to certainty and the rest slows down


class Recipe:
    """AdamW with one setting for the nodes' choices, one for the leaves and one for all else."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        layers = [part for part in module.modules() if isinstance(part, TreeAttention)]
        choices = [p for t in layers for p in (t.select, t.negate, t.boundary)]
        leaves = [t.leaves for t in layers]
        taken = {id(p) for p in (*choices, *leaves)}
        others = [p for p in module.parameters() if id(p) not in taken]
        groups = [{"params": parameters} for parameters in (choices, leaves, others)]
        self.optimizer = AdamW(groups, betas=(0.9, 0.99))

    def move_to(self, progress: float) -> None:
        anneal(self.module, progress)
        slowing = min(1, (1 - progress) / (1 - SETTLING))
        choices, leaves, others = self.optimizer.param_groups
        choices.update(lr=0.15, weight_decay=0.002 if progress < SETTLING else -0.002)
        leaves.update(lr=0.03 * slowing, weight_decay=0.1)
        others.update(lr=0.003 * slowing, weight_decay=0.01)
