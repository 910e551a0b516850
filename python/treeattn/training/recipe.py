"""The optimiser of a module with tree layers, and its settings over a run."""

from dataclasses import dataclass

from torch import nn

from treeattn.layer import TreeAttention
from treeattn.networks import anneal
from treeattn.training.adamw import AdamW

SETTLING = 0.8  # from this progress on, choices are pushed to certainty and the rest slows down


@dataclass(frozen=True)
class Rates:
    """Learning rates and weight decays."""

    choices: float = 0.15
    choice_decay: float = 0.002
    leaves: float = 0.03
    leaf_decay: float = 0.1
    others: float = 0.003
    other_decay: float = 0.01


class Recipe:
    """AdamW with one setting for the nodes' choices, one for the leaves and one for all else."""

    progress = -1.0

    def __init__(self, module: nn.Module, rates: Rates | None = None) -> None:
        self.module, self.rates = module, rates or Rates()
        layers = [part for part in module.modules() if isinstance(part, TreeAttention)]
        choices = [p for t in layers for p in (t.select, t.negate, t.boundary)]
        leaves = [t.leaves for t in layers]
        taken = {id(p) for p in (*choices, *leaves)}
        others = [p for p in module.parameters() if id(p) not in taken]
        groups = [{"params": parameters} for parameters in (choices, leaves, others)]
        self.optimizer = AdamW(groups, betas=(0.9, 0.99))

    def move_to(self, progress: float) -> None:
        self.progress = progress
        anneal(self.module, progress)
        rates, slowing = self.rates, min(1, (1 - progress) / (1 - SETTLING))
        choices, leaves, others = self.optimizer.param_groups
        decay = rates.choice_decay if progress < SETTLING else -0.002
        choices.update(lr=rates.choices, weight_decay=decay)
        leaves.update(lr=rates.leaves * slowing, weight_decay=rates.leaf_decay)
        others.update(lr=rates.others * slowing, weight_decay=rates.other_decay)
