"""Tree layers inside larger modules: their schedule, and the bridge to a Model."""

import copy
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from typing import Any, NamedTuple, TypeGuard

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from treeattn import logic
from treeattn.codes import Codes
from treeattn.folding import fold, quartiles
from treeattn.functional import Input
from treeattn.hard_trees import above, to_numpy
from treeattn.layer import TreeAttention
from treeattn.model import Conditions, Model, Projection, project
from treeattn.thresholds import FOLLOW_UNTIL, Thresholds


def anneal(module: nn.Module, progress: float) -> None:
    """Moves every TreeAttention and Thresholds in `module` along its schedule, from 0 to 1.

    From then on, Thresholds that follow a Linear in a Sequential keep the ranges of that Linear's
    inputs in training, which `harden` needs.
    """
    if not 0 <= progress <= 1:
        raise ValueError(f"progress must be from 0 to 1, but is {progress}")
    for part in module.modules():
        if isinstance(part, TreeAttention | Thresholds):
            part.progress.fill_(progress)
        if isinstance(part, TreeAttention):
            part.noisy = True
            if part.grid is not None:
                part.grid.follow(part.leaves, progress)
        if isinstance(part, Thresholds):
            part.following = progress < FOLLOW_UNTIL
        for first, second in pairwise(_chain(part)):
            if isinstance(second, Thresholds) and _is_linear(first):
                second.linear_inputs.watch(first)


@torch.no_grad()
def calibrate(module: nn.Module, x: Any) -> None:
    """Runs `module` on sample rows, to calibrate its Thresholds that are new and untrained."""

    def before(part: Any, inputs: tuple[Tensor, ...]) -> None:
        if not part.calibrated and part.progress == 0:
            part.calibrate(*inputs)

    parts = [part for part in module.modules() if isinstance(part, Thresholds)]
    with ExitStack() as hooks:
        for part in parts:
            hooks.enter_context(part.register_forward_pre_hook(before))
        if parts:
            module(x)


def harden(module: nn.Module, sample: Any = None) -> Model:
    """One Model from a TreeAttention, or a Sequential of [Linear,] Thresholds and TreeAttention.

    The Linear becomes an integer projection, whose inputs are clamped to the ranges that `fit` or
    `anneal` saw in training, or to those of the rows of `sample`.
    """
    return _model(*_split(_chain(module), sample))


class _Front(NamedTuple):
    """The hardened Thresholds, with any Linear: condition i is input i of the tree layer."""

    n_columns: int
    conditions: Conditions
    projection: Projection | None = None

    def bits(self, x: Tensor) -> Tensor:
        rows = x.float().reshape(-1, self.n_columns).cpu().numpy()
        features = np.hstack([rows, project(self.projection, rows)])
        bits = features[:, self.conditions.feature] > self.conditions.value
        return torch.from_numpy(bits).reshape(*x.shape[:-1], -1)


def _model(front: _Front | None, tree: TreeAttention) -> Model:
    return tree.harden() if front is None else Model(tree.hard_forest(*front))


def _split(chain: list[nn.Module], sample: Any = None) -> tuple[_Front | None, TreeAttention]:
    match chain:
        case [TreeAttention() as tree]:
            return None, tree
        case [Thresholds() as thresholds, TreeAttention() as tree]:
            cuts = _rounded_down(_cuts(thresholds, tree))
            conditions = above(np.arange(len(cuts)).repeat(thresholds.count), cuts.ravel())
            return _Front(len(cuts), conditions), tree
        case [linear, Thresholds() as thresholds, TreeAttention() as tree] if _is_linear(linear):
            return _projected(linear, thresholds, tree, sample), tree
        case parts:
            names = ", ".join(type(part).__name__ for part in parts)
            raise ValueError(
                f"harden takes [[Linear,] Thresholds,] TreeAttention, but got {names}; pass that "
                "part of the network, or use harden_network"
            )


def harden_network(module: nn.Module) -> nn.Module:
    """A copy of any network for inference, in which each TreeAttention is a `HardLayer`.

    A HardLayer takes in the Thresholds before it in a Sequential, and the Linear before those if
    training has seen its inputs. What it took in becomes an Identity.
    """
    uses = Counter(id(part) for _, part in module.named_modules(remove_duplicate=False))
    stand_ins: dict[int, Any] = {}
    for container in module.modules():  # the outermost, and so the longest, chain comes first
        chain = _chain(container)
        for end, tree in enumerate(chain):
            if isinstance(tree, TreeAttention) and id(tree) not in stand_ins:
                front = _front(chain[:end], uses) if uses[id(tree)] == 1 else []
                stand_ins[id(tree)] = HardLayer(*_split([*front, tree]))
                stand_ins |= {id(part): nn.Identity() for part in front}
    return copy.deepcopy(module, stand_ins).eval()


class HardLayer(nn.Module):
    """Gives the hardened `model`'s scores in the form of the layer's: see `TreeAttention`."""

    def __init__(self, front: _Front | None, layer: TreeAttention) -> None:
        super().__init__()
        self.front, self.model, self.leaf_kind = front, _model(front, layer), layer.leaf_kind
        self.scores = self.model.to_torch().to(layer.leaves.device)
        self.register_buffer("like", layer.leaves.detach().new_empty(0), persistent=False)

    def forward(self, x: Input) -> Tensor:
        scores = self.scores(x.bits() if isinstance(x, Codes) else x).to(self.get_buffer("like"))
        if self.leaf_kind == "values":
            return scores
        if self.leaf_kind == "bits":
            return logic.belief(scores)
        return scores.log_softmax(-1)

    def bits(self, x: Input) -> Tensor:
        """What the trees read of `x`: bool `[..., in_features]`."""
        if isinstance(x, Codes):
            return x.bits()
        if self.front is not None:
            return self.front.bits(x)
        return x if x.dtype == torch.bool else x[..., 1] > x[..., 0]


def hard_inputs(network: nn.Module, layer: TreeAttention) -> Callable[[Any], Tensor]:
    """From an input of the hardened network to the bits that `layer`, run once, then reads."""
    hard, seen = harden_network(network), []
    name = next(name for name, part in network.named_modules() if part is layer)
    stand_in: Any = hard.get_submodule(name)
    stand_in.register_forward_pre_hook(
        lambda _, inputs, named: seen.append(stand_in.bits(*inputs, **named)), with_kwargs=True
    )

    def read(x: Any) -> Tensor:
        hard(x)
        return seen.pop()

    return read


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Evaluation mode without gradients, after which each part has its own mode again."""
    modes = {part: part.training for part in module.modules()}
    try:
        module.eval()
        with torch.no_grad():
            yield
    finally:
        for part, mode in modes.items():
            part.training = mode


def _chain(module: nn.Module) -> list[nn.Module]:
    """The parts that run one after the other, through nested Sequentials."""
    if isinstance(module, nn.Sequential) and type(module).forward is nn.Sequential.forward:
        return [part for child in module for part in _chain(child)]
    return [module]


def _is_linear(part: nn.Module) -> TypeGuard[nn.Linear]:
    return type(part).forward is nn.Linear.forward


def _front(parts: list[nn.Module], uses: Counter[int]) -> list[nn.Module]:
    """The last of `parts` that can go into a Model, because nothing else uses them."""
    match [part if uses[id(part)] == 1 else None for part in parts]:
        case [*_, nn.Module() as linear, Thresholds() as thresholds] if _is_linear(
            linear
        ) and _has_seen(thresholds, linear):
            return [linear, thresholds]
        case [*_, Thresholds() as thresholds]:
            return [thresholds]
    return []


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
