"""The rival: the same layer in plain PyTorch, on probabilities, with nothing spent on underflow."""

import copy

import torch
from torch import Tensor, nn

from treeattn import Codes, TreeAttention
from treeattn.nn import losses


class Plain(TreeAttention):
    """Slots come first and rows last, so that every step works on long, contiguous runs."""

    @classmethod
    def like(cls, layer: TreeAttention) -> "Plain":
        plain = copy.deepcopy(layer)
        plain.__class__ = cls
        for name in ("select", "negate", "boundary"):
            values = getattr(layer, name).detach().movedim(2, 0)
            shape = (layer.slots, layer.trees * (2**layer.depth - 1), -1)
            setattr(plain, name, nn.Parameter(values.reshape(shape).contiguous().clone()))
        return plain

    @staticmethod
    def prepared(x: Tensor | Codes) -> Tensor:
        """Certain inputs become floats once, outside the timing. They pose as beliefs."""
        bits = x.bits() if isinstance(x, Codes) else x
        return bits if bits.is_floating_point() else bits.float().unsqueeze(-1).expand(-1, -1, 2)

    def mass(self, x: Tensor) -> Tensor:
        """The probability of each leaf, `[T, L, B]`."""
        truth = x[..., 0] if x.stride(-1) == 0 else x[..., 1].exp()
        negate, boundary = self.negate.sigmoid(), self.boundary.sigmoid()
        slots = torch.addcmul(negate, self.select.softmax(-1) @ truth.T, 1 - 2 * negate)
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
