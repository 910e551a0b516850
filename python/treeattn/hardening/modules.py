"""A network for inference in torch, with its tree layers hardened."""

import copy
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from treeattn import logic
from treeattn.codes import Codes
from treeattn.functional import Input
from treeattn.hardening.network import hard_layer
from treeattn.hardening.trees import certain
from treeattn.model import Model
from treeattn.model.evaluate import truths
from treeattn.nn.schedule import chain, is_linear
from treeattn.nn.thresholds import Thresholds
from treeattn.nn.tree_attention import TreeAttention
from treeattn.nn.tree_conv import TreeConv


def harden_network(module: nn.Module) -> nn.Module:
    """A copy of any network for inference, in which each TreeAttention is a `HardLayer`.

    A HardLayer takes in the Thresholds before it in a Sequential, and the Linear before those if
    training has seen its inputs. What it took in becomes an Identity. A TreeConv stays one, with
    all its choices made.
    """
    uses = Counter(id(part) for _, part in module.named_modules(remove_duplicate=False))
    stand_ins: dict[int, Any] = {}
    for conv in (part for part in module.modules() if isinstance(part, TreeConv)):
        stand_ins[id(conv)] = hard = certain(conv)
        stand_ins[id(conv.layer)] = hard.layer
    for container in module.modules():  # the outermost, and so the longest, chain comes first
        parts = chain(container)
        for end, tree in enumerate(parts):
            if isinstance(tree, TreeAttention) and id(tree) not in stand_ins:
                front = _front(parts[:end], uses) if uses[id(tree)] == 1 else []
                stand_ins[id(tree)] = HardLayer(front, tree)
                stand_ins |= {id(part): nn.Identity() for part in front}
    return copy.deepcopy(module, stand_ins).eval()


class HardLayer(nn.Module):
    """Gives the hardened `model`'s scores in the form of the layer's: see `TreeAttention`."""

    def __init__(self, front: list[nn.Module], layer: TreeAttention) -> None:
        super().__init__()
        self.forest, self.leaf_kind = hard_layer([*front, layer]), layer.leaf_kind
        self.model = Model(self.forest, replace(Model(self.forest).schema, beliefs=not front))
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
        if self.model.schema.beliefs:
            return x if x.dtype == torch.bool else x[..., 1] > x[..., 0]
        rows = x.float().reshape(-1, self.forest.n_columns).cpu().numpy()
        bits = truths(self.forest.conditions, self.forest.projection, rows)
        return torch.from_numpy(bits).reshape(*x.shape[:-1], -1)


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


def _front(parts: list[nn.Module], uses: Counter[int]) -> list[nn.Module]:
    """The last of `parts` that can go into a Model, because nothing else uses them."""
    match [part if uses[id(part)] == 1 else None for part in parts]:
        case [*_, nn.Module() as linear, Thresholds() as thresholds] if is_linear(linear):
            seen = thresholds.linear_inputs.of(linear) is not None
            return [linear, thresholds] if seen else [thresholds]
        case [*_, Thresholds() as thresholds]:
            return [thresholds]
    return []
