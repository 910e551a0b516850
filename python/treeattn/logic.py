"""Logic on beliefs. A belief is `(log P(not A), log P(A))`, in a last dimension of size 2.

The connectives take their arguments to be independent, and broadcast.
"""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid


def belief(logit: Tensor) -> Tensor:
    """Logits `[...]` to beliefs `[..., 2]`."""
    return logsigmoid(torch.stack([-logit, logit], -1))


def from_bits(bits: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Bits `[...]` to certain beliefs `[..., 2]`, which hold 0 and -inf."""
    true = bits.bool()
    return torch.stack([~true, true], -1).to(dtype or torch.get_default_dtype()).log()


def logsum(x: Tensor, dim: int = -1) -> Tensor:
    """Log-sum-exp. Of nothing but -inf it is -inf, with zero gradient."""
    impossible = (x == -torch.inf).all(dim, keepdim=True)
    total = x.masked_fill(impossible, 0).logsumexp(dim, keepdim=True)
    return total.masked_fill(impossible, -torch.inf).squeeze(dim)


def not_(a: Tensor) -> Tensor:
    return _pair(*reversed(_halves(a)))


def and_(a: Tensor, b: Tensor) -> Tensor:
    (a0, a1), (b0, b1) = _halves(a), _halves(b)
    return _pair(_either(a0 + b0, a0 + b1, a1 + b0), a1 + b1)


def or_(a: Tensor, b: Tensor) -> Tensor:
    return not_(and_(not_(a), not_(b)))


def xor(a: Tensor, b: Tensor) -> Tensor:
    (a0, a1), (b0, b1) = _halves(a), _halves(b)
    return _pair(_either(a0 + b0, a1 + b1), _either(a0 + b1, a1 + b0))


def categorical(bits: Tensor) -> Tensor:
    """Beliefs `[..., n, 2]`, most significant first, to each value's log-probability."""
    _halves(bits)
    values = bits.new_zeros((*bits.shape[:-2], 1))
    for bit in bits.unbind(-2):
        values = (values.unsqueeze(-1) + bit.unsqueeze(-2)).flatten(-2)
    return values


def at_least(a: Tensor, b: Tensor) -> Tensor:
    """The belief in `a >= b`, for numbers `[..., K, 2]` with the most significant bit first."""
    a, b = torch.broadcast_tensors(a, b)
    at_or_above = a.new_zeros(a.shape[:-2])
    below = torch.full_like(at_or_above, -torch.inf)
    for k in reversed(range(a.shape[-2])):
        (a0, a1), (b0, b1) = _halves(a[..., k, :]), _halves(b[..., k, :])
        equal = _either(a0 + b0, a1 + b1)
        at_or_above = _either(a1 + b0, equal + at_or_above)
        below = _either(a0 + b1, equal + below)
    return _pair(below, at_or_above)


def _halves(a: Tensor) -> tuple[Tensor, Tensor]:
    if a.shape[-1:] != (2,):
        raise ValueError(f"a belief has a last dimension of size 2, but got shape {list(a.shape)}")
    return a[..., 0], a[..., 1]


def _pair(false: Tensor, true: Tensor) -> Tensor:
    return torch.stack([false, true], -1)


def _either(*cases: Tensor) -> Tensor:
    return logsum(torch.stack(cases, -1))
