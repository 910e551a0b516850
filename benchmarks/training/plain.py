"""The rival: the same layer in plain PyTorch, on probabilities, with nothing spent on underflow."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn

from treeattn import Codes, TreeAttention
from treeattn.nn import losses


def compiled(call: Callable) -> Callable:
    """Each shape gets code of its own, which later calls reuse."""
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 10**4
    return torch.compile(call, fullgraph=True, dynamic=False)


class Plain(TreeAttention):
    """Slots come first and rows last, so that every step works on long, contiguous runs."""

    places: Tensor | None = None  # [slots, nodes, S], if it is given shortlists
    bagged = False  # whether it reads them by `embedding_bag`, or else by indexing

    @classmethod
    def like(cls, layer: TreeAttention, listed: int = 0, bagged: bool = False) -> "Plain":
        plain = copy.deepcopy(layer)
        plain.__class__, plain.bagged = cls, bagged
        for name in ("select", "negate", "boundary"):
            values = getattr(layer, name).detach().movedim(2, 0)
            shape = (layer.slots, layer.trees * (2**layer.depth - 1), -1)
            setattr(plain, name, nn.Parameter(values.reshape(shape).contiguous().clone()))
        if listed:
            logits, plain.places = plain.select.detach().topk(listed)
            plain.select = nn.Parameter(logits)
        return plain

    def _size(self, progress: float) -> int:
        return 0

    @staticmethod
    def prepared(x: Tensor | Codes) -> Tensor:
        """Certain inputs become floats once, outside the timing. They pose as beliefs."""
        bits = x.bits() if isinstance(x, Codes) else x
        return bits if bits.is_floating_point() else bits.float().unsqueeze(-1).expand(-1, -1, 2)

    def selected(self, truth: Tensor) -> Tensor:
        weights, places = self.select.softmax(-1), self.places
        if places is None:
            return weights @ truth.T
        if not self.bagged:
            return (weights.unsqueeze(-1) * truth.T.contiguous()[places]).sum(-2)
        given = {"mode": "sum", "per_sample_weights": weights.flatten(0, 1)}
        sums = nn.functional.embedding_bag(places.flatten(0, 1), truth.T.contiguous(), **given)
        return sums.unflatten(0, places.shape[:2])

    def mass(self, x: Tensor) -> Tensor:
        """The probability of each leaf, `[T, L, B]`."""
        truth = x[..., 0] if x.stride(-1) == 0 else x[..., 1].exp()
        negate, boundary = self.negate.sigmoid(), self.boundary.sigmoid()
        slots = torch.addcmul(negate, self.selected(truth), 1 - 2 * negate)
        *others, (z, b) = zip(slots.unbind(), boundary.unbind(), strict=True)
        right = torch.addcmul(1 - b, z, b)
        for z, b in reversed(others):
            right = torch.addcmul(z * (1 - b), right, torch.addcmul(1 - b, z, 2 * b - 1))
        widths = [2**level for level in range(self.depth)]
        root, *levels = right.view(self.trees, -1, len(x)).split(widths, 1)
        mass = torch.cat([1 - root, root], 1)
        for level in levels:
            moved = mass * level
            mass = torch.stack([mass - moved, moved], 2).flatten(1, 2)
        return mass

    def _fuses_loss(self, target: Tensor, weight: Tensor | None) -> bool:
        return False

    def _reader(self, x: Tensor, coarse: bool = False) -> losses.Read:
        mass = self.mass(x)

        def read(leaves, *, label=None, mean=False, join=False, variance=False):
            share = mass.mean(2) if coarse else None
            if mean and join and not variance:
                return mass.flatten(0, 1).T @ leaves.flatten(0, 1), share
            weights = leaves if mean else leaves.exp()
            scaled = mass if label is None else mass * (1 / weights)[:, :, label]
            out = weights.transpose(1, 2) @ scaled
            if variance:
                means, squares = out.chunk(2, 1)
                return torch.cat([means.sum(0), (squares - means.square()).sum(0)]).T, share
            out = out if mean else (out.clamp_min(0) + 1e-20).log()
            return out.sum(0).T if join else out.permute(2, 0, 1), share

        return read
