"""From a chain of modules to a Model."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from treeattn.hardening.linear import fold
from treeattn.hardening.trees import hard_forest, rescaled, settled, to_numpy
from treeattn.model import Conditions, Linear, Model
from treeattn.model.evaluate import truths
from treeattn.model.forest import above
from treeattn.nn.ranges import quartiles
from treeattn.nn.schedule import chain, is_linear
from treeattn.nn.thresholds import Thresholds
from treeattn.nn.tree_attention import TreeAttention


def harden(module: nn.Module, sample: Any = None) -> Model:
    """One Model from a TreeAttention, or a Sequential of [Linear,] Thresholds and TreeAttention.

    The Linear becomes an integer projection, whose inputs are clamped to the ranges that `fit` or
    `anneal` saw in training, or to those of the rows of `sample`.
    """
    return _model(*_split(chain(module), sample))


class _Front(NamedTuple):
    """The hardened Thresholds, with any Linear: condition i is input i of the tree layer."""

    n_columns: int
    conditions: Conditions
    projection: Linear | None = None

    def bits(self, x: Tensor) -> Tensor:
        rows = x.float().reshape(-1, self.n_columns).cpu().numpy()
        bits = truths(self.conditions, self.projection, rows)
        return torch.from_numpy(bits).reshape(*x.shape[:-1], -1)


def _model(front: _Front | None, tree: TreeAttention) -> Model:
    forest = settled(hard_forest(tree, *(front or ())))
    if tree.leaf_kind == "values":
        forest = rescaled(forest, to_numpy(tree.origin).sum(0), to_numpy(tree.unit))
    return Model(forest, replace(Model(forest).schema, beliefs=front is None))


def _split(parts: list[nn.Module], sample: Any = None) -> tuple[_Front | None, TreeAttention]:
    match parts:
        case [TreeAttention() as tree]:
            return None, tree
        case [Thresholds() as thresholds, TreeAttention() as tree]:
            cuts = _rounded_down(_cuts(thresholds, tree))
            conditions = above(np.arange(len(cuts)).repeat(thresholds.count), cuts.ravel())
            return _Front(len(cuts), conditions), tree
        case [linear, Thresholds() as thresholds, TreeAttention() as tree] if is_linear(linear):
            return _projected(linear, thresholds, tree, sample), tree
        case _:
            names = ", ".join(type(part).__name__ for part in parts)
            raise ValueError(
                f"harden takes [[Linear,] Thresholds,] TreeAttention, but got {names}; pass that "
                "part of the network, or use harden_network"
            )


def _has_seen(thresholds: Thresholds, linear: nn.Linear) -> bool:
    seen = thresholds.linear_inputs.seen
    return seen.shape[1] == linear.in_features and not seen.isnan().any()


def _cuts(thresholds: Thresholds, tree: TreeAttention) -> NDArray[np.float64]:
    if thresholds.out_features != tree.in_features:
        raise ValueError(
            f"the Thresholds give {thresholds.out_features} beliefs, "
            f"but the TreeAttention takes {tree.in_features}"
        )
    return _finite(thresholds.values(), "thresholds")


def _rounded_down(cuts: NDArray[np.float64]) -> NDArray[np.float32]:
    """The float32 thresholds that the same float32 values pass."""
    nearest = cuts.astype(np.float32)
    return np.where(nearest > cuts, np.nextafter(nearest, np.float32(-np.inf)), nearest)


def _finite(tensor: Tensor, name: str) -> NDArray[np.float64]:
    if not tensor.isfinite().all():
        raise ValueError(f"the {name} are not all finite, so they cannot be hardened")
    return to_numpy(tensor)


def _projected(
    linear: nn.Linear, thresholds: Thresholds, tree: TreeAttention, sample: Any
) -> _Front:
    width, cuts = linear.in_features, _cuts(thresholds, tree)
    if linear.out_features != len(cuts):
        raise ValueError(
            f"the Linear gives {linear.out_features} features, but the Thresholds take {len(cuts)}"
        )
    if linear.bias is not None:
        cuts = cuts - _finite(linear.bias, "Linear's biases")[:, None]
    weight, spread = _finite(linear.weight, "Linear's weights"), to_numpy(thresholds.spread)[:, 0]
    projection, whole = fold(weight, cuts, spread, _ranges(linear, thresholds, sample))
    conditions = above(width + np.arange(len(cuts)).repeat(thresholds.count), whole.ravel())
    return _Front(width, conditions, projection)


def _ranges(linear: nn.Linear, thresholds: Thresholds, sample: Any) -> NDArray[np.float64]:
    if sample is None:
        if not _has_seen(thresholds, linear):
            raise ValueError(
                "the ranges of the Linear's inputs are unknown, since it was not trained in a "
                "Sequential with fit or anneal; pass some rows as harden(module, sample)"
            )
        return to_numpy(thresholds.linear_inputs.seen)
    rows = sample if isinstance(sample, Tensor) else torch.from_numpy(np.array(sample, np.float64))
    if rows.shape[-1:] != (linear.in_features,) or not rows.numel():
        raise ValueError(
            f"sample must hold rows [..., {linear.in_features}], but is {list(rows.shape)}"
        )
    return _finite(quartiles(rows.reshape(-1, linear.in_features)), "sample's values")
