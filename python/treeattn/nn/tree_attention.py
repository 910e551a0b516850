"""The soft tree as a torch module."""

import math
import os
from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn

import treeattn
from treeattn import functional, logic
from treeattn.functional import Input
from treeattn.nn import losses
from treeattn.nn.decisive import Deciding, decided
from treeattn.nn.narrowing import Narrowing
from treeattn.nn.rounding import LeafGrid

LIMITS = {"depth": 20, "slots": 16, "leaf_bits": 8}
BALANCE = 0.1


class LossRequest:
    """While a layer holds one, its `forward` leaves its loss here, and gives zeros."""

    def __init__(self, target: Tensor, weight: Tensor | None) -> None:
        self.target, self.weight = target, weight
        self.loss: Tensor | None = None


class TreeAttention(Deciding, Narrowing):
    """Complete binary trees whose every choice is a learnable proposition.

    The input is beliefs `[..., in_features, 2]`, bool `[..., in_features]` or `Codes`.

    Args:
        depth: each tree has `2**depth` leaves.
        trees: their log-outputs add and are renormalised; values just add.
        slots: how many inputs a node can combine.
        select: how a slot chooses its input: by a "softmax" of one logit for each input, or by
            the bits of an "address".
        leaves: "bits" gives beliefs `[..., out_features, 2]`, "classes" log-probabilities
            `[..., out_features]`, and "values" real numbers `[..., out_features]`.
        leaf_bits: the bits of each hardened leaf value. With this, `anneal` rounds the leaves from
            a progress of 0.3 on, so that training makes up for it. Without, they harden to 8 bits.
        generator: draws the first parameters, in place of the global random state.
    """

    request: LossRequest | None = None  # see `WithLoss`
    progress: Tensor
    origin: Tensor  # [2, out_features], whose rows add, so that float32 can hold 1e9 + 0.5
    unit: Tensor  # [out_features]; a layer of values gives `origin + unit * sum of leaves`

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        depth: int,
        trees: int = 1,
        slots: int = 4,
        select: Literal["softmax", "address"] = "softmax",
        leaves: Literal["bits", "classes", "values"] = "bits",
        leaf_bits: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        generator: torch.Generator | None = None,
    ) -> None:
        super().__init__()
        check_sizes(
            in_features=in_features,
            out_features=out_features,
            depth=depth,
            trees=trees,
            slots=slots,
            leaf_bits=8 if leaf_bits is None else leaf_bits,
        )
        _check_choice("select", select, "softmax", "address")
        _check_choice("leaves", leaves, "bits", "classes", "values")
        self.in_features, self.out_features = in_features, out_features
        self.depth, self.trees, self.slots = depth, trees, slots
        self.select_kind, self.leaf_kind = select, leaves
        self.noisy = False  # `anneal` switches on the noise of real-valued leaves

        nodes, count = (trees, 2**depth - 1, slots), (trees, 2**depth, out_features)
        width = in_features if select == "softmax" else (in_features - 1).bit_length()
        self.register_buffer("progress", torch.empty((), device=device, dtype=dtype))
        numbers = trees * 2**depth * (slots * (in_features + 2) + out_features)
        _check_memory(numbers * self.progress.element_size(), self.progress.device)
        self.select = nn.Parameter(self.progress.new_empty((*nodes, width)))
        self.negate = nn.Parameter(self.progress.new_empty(nodes))
        self.boundary = nn.Parameter(self.progress.new_empty(nodes))
        self.leaves = nn.Parameter(self.progress.new_empty(count))
        self.grid = LeafGrid(self.leaves, leaf_bits, leaves == "classes") if leaf_bits else None
        if leaves == "values":
            self.register_buffer("origin", self.progress.new_empty((2, out_features)))
            self.register_buffer("unit", self.progress.new_empty(out_features))
        self.reset_parameters(generator)

    def reset_parameters(self, generator: torch.Generator | None = None) -> None:
        deviations = {self.select: 1, self.negate: 2, self.boundary: 0.5, self.leaves: 0.1}
        for parameter, deviation in deviations.items():
            nn.init.normal_(parameter, std=deviation, generator=generator)
        self.progress.zero_()
        self.widen()
        if self.grid is not None:
            self.grid.reset_parameters()
        if self.leaf_kind == "values":
            self.origin.zero_()
            self.unit.fill_(1)

    @torch.no_grad()
    def scale_to(self, target: Tensor) -> None:
        """Makes the leaves of a layer of values count in deviations from the targets' mean."""
        if self.leaf_kind != "values":
            raise ValueError(f"only a layer of values has a scale, not one of {self.leaf_kind}")
        target = target.cpu().double().reshape(-1, self.out_features)
        deviation, mean = torch.std_mean(target, 0, correction=0)
        rounded = mean.to(self.origin.dtype)
        self.origin.copy_(torch.stack([rounded, mean - rounded]))
        self.unit.copy_(deviation.where(deviation > 0, 1))

    def forward(self, x: Input) -> Tensor:
        if (request := self.request) is not None:
            weight = None if request.weight is None else for_each_target(request.weight, x)
            request.loss = self.loss(x, request.target, weight)
            shape = (self.out_features, 2) if self.leaf_kind == "bits" else (self.out_features,)
            return self.leaves.new_zeros((*functional.leading_shape(x), *shape))
        read, leaves = self._reader(x), self.rounded_leaves()
        if self.leaf_kind == "values" or self.decisive:
            if self.training and self.noisy:
                mean, variance, _ = losses.moments(read, leaves)
                out = mean + self.progress * (variance + 1e-8).sqrt() * torch.randn_like(mean)
            else:
                out = read(leaves, mean=True, join=True)[0]
            if self.decisive:
                return decided(out)
            return torch.addcmul(self.origin[1], self.unit, out) + self.origin[0]
        classes = self.leaf_kind == "classes"
        leaves = leaves.log_softmax(-1) if classes else logic.belief(leaves).flatten(-2)
        if self.trees > 1:  # renormalising removes this, which keeps a long sum small and precise
            leaves = leaves + math.log(self.out_features if classes else 2)
        out = read(leaves, join=True)[0]
        if classes:
            return out if self.trees == 1 else out.log_softmax(-1)
        out = out.unflatten(-1, (-1, 2))
        return out if self.trees == 1 else logic.belief(out[..., 1] - out[..., 0])

    def attention(self, x: Input) -> Tensor:
        """Each leaf's log-attention, `[..., trees, 2**depth]`."""
        return functional.attention(x, self.selection(), self.negate, self.boundary)

    def loss(self, x: Input, target: Tensor, weight: Tensor | None = None) -> Tensor:
        """The mean loss that makes the hardened tree good, at the progress set by `anneal`.

        `target` holds class indices `[...]`, or bits or values `[..., out_features]`; a NaN bit
        does not matter. `weight` `[...]` multiplies each row's loss. A penalty on uneven use of the
        leaves, which fades with the progress, is included.
        """
        functional.check_input(x, self.in_features, self.leaves.device)
        leading = functional.leading_shape(x)
        target = self.checked_target(leading, target)
        if weight is not None and weight.shape != leading:
            raise ValueError(
                f"weight must have the shape {list(leading)}, but has {list(weight.shape)}"
            )
        kind, leaves = self.leaf_kind, self.rounded_leaves()
        if self._fuses_loss(target, weight):
            trees, values = (self.choices(), self.negate, self.boundary, leaves), kind == "values"
            return functional.fused_loss(x, trees, target, weight, self.progress, values, BALANCE)
        sharpness = losses.sharpness(kind, self.trees, self.progress)
        costs, share = getattr(losses, kind)(
            self._reader(x, coarse=True), leaves, target, sharpness
        )
        cost = (costs if weight is None else costs * weight.reshape(costs.shape)).mean()
        return cost.addcmul(1 - self.progress, losses.imbalance(share), value=BALANCE)

    def selection(self) -> Tensor:
        """The logits of each slot's choice of input, `[T, N, K, in_features]`."""
        if self.select_kind == "address":
            return logic.categorical(logic.belief(self.select))[..., : self.in_features]
        listed = self.listed() if self.compact else None
        return self.select if listed is None else listed.dense(self.in_features)

    def choices(self) -> functional.Select:
        """What the kernels select by: the shortlists while there are some, or else `selection`."""
        return self.listed() or self.selection()

    def set_progress(self, progress: float) -> None:
        self.review(progress)
        self.progress.fill_(progress)
        self.noisy = True
        if self.grid is not None:
            self.grid.follow(self.leaves, progress)

    def harden(self) -> "treeattn.Model":
        """The model that makes each choice the likelier way. Its columns are the input bits."""
        return treeattn.harden(self)

    def extra_repr(self) -> str:
        return (
            f"{self.in_features}, {self.out_features}, depth={self.depth}, trees={self.trees}, "
            f"slots={self.slots}, select={self.select_kind!r}, leaves={self.leaf_kind!r}"
            + ("" if self.grid is None else f", leaf_bits={self.grid.bits}")
        )

    def rounded_leaves(self) -> Tensor:
        return self.leaves if self.grid is None else self.grid(self.leaves)

    def _fuses_loss(self, target: Tensor, weight: Tensor | None) -> bool:
        progress = self.progress
        return (
            functional.is_eager(progress)
            and progress.dtype in (torch.float32, torch.float64)
            and not any(given is not None and given.requires_grad for given in (target, weight))
        )

    def _reader(self, x: Input, coarse: bool = False) -> losses.Read:
        functional.check_input(x, self.in_features, self.leaves.device)
        nodes = (self.choices(), self.negate, self.boundary)
        return partial(functional.forest, x, *nodes, coarse=coarse)

    def checked_target(self, leading: torch.Size, target: Tensor) -> Tensor:
        """The target as the leaves see it: values are in the layer's units."""
        if self.leaf_kind == "classes":
            if target.shape != leading or target.is_floating_point():
                raise ValueError(
                    f"target must be class indices of shape {list(leading)}, "
                    f"but is {target.dtype} {list(target.shape)}"
                )
            return target.long()
        if self.out_features == 1 and target.shape == leading:
            target = target.unsqueeze(-1)
        if target.shape != (shape := (*leading, self.out_features)):
            raise ValueError(
                f"target must have the shape {list(shape)}, but has {list(target.shape)}"
            )
        if self.leaf_kind == "values":
            target = (target - self.origin[0] - self.origin[1]) / self.unit
        return target.to(self.leaves.dtype)


def for_each_target(weight: Tensor, x: Input) -> Tensor:
    """A row may be a sequence, whose steps all take its weight."""
    leading = functional.leading_shape(x)
    return weight.reshape(*weight.shape, *[1] * (len(leading) - weight.dim())).expand(leading)


def check_sizes(**sizes: int) -> None:
    for name, size in sizes.items():
        if size != int(size) or not 1 <= size <= LIMITS.get(name, size):
            limit = f"from 1 to {LIMITS[name]}" if name in LIMITS else "of at least 1"
            raise ValueError(f"{name} must be a whole number {limit}, but is {size}")


def _check_choice(name: str, choice: str, *choices: str) -> None:
    if choice not in choices:
        raise ValueError(f"{name} must be one of {choices}, but is {choice!r}")


def _check_memory(size: int, device: torch.device) -> None:
    """A host grants more memory than it has, and kills the process later; other devices refuse."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if device.type == "cpu" and 2 * size > memory:
        raise MemoryError(
            f"this shape needs {size / 2**30:,.1f} GiB for its selections and leaves, and as much "
            f"for their gradients, but the machine has {memory / 2**30:,.1f} GiB; "
            "lower depth, trees, slots or in_features"
        )
