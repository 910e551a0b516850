"""Tree layers inside larger modules: their schedule, and the bridge to a Model."""

import numpy as np
from torch import nn

from treeattn.hard_trees import above, to_numpy
from treeattn.layer import TreeAttention
from treeattn.model import Model
from treeattn.thresholds import Thresholds


def anneal(module: nn.Module, progress: float) -> None:
    """Moves every TreeAttention and Thresholds in `module` along its schedule, from 0 to 1."""
    if not 0 <= progress <= 1:
        raise ValueError(f"progress must be from 0 to 1, but is {progress}")
    for part in module.modules():
        if isinstance(part, TreeAttention | Thresholds):
            part.progress.fill_(progress)
        if isinstance(part, TreeAttention):
            part.noisy = True


def harden(module: nn.Module) -> Model:
    """One Model from a TreeAttention, or from a Sequential of Thresholds and TreeAttention."""
    match list(module) if isinstance(module, nn.Sequential) else [module]:
        case [TreeAttention() as tree]:
            return tree.harden()
        case [Thresholds() as thresholds, TreeAttention() as tree]:
            features = np.arange(thresholds.in_features).repeat(thresholds.count)
            conditions = above(features, to_numpy(thresholds.values()).ravel())
            return Model(tree.hard_forest(thresholds.in_features, conditions))
        case parts:
            names = ", ".join(type(part).__name__ for part in parts)
            raise ValueError(f"harden takes [Thresholds,] TreeAttention, but got {names}")
