"""The definition of the soft tree, in plain log-domain PyTorch. It runs on any device.

B rows, X inputs, T trees of N nodes and L = N + 1 leaves, K slots to a node, V outputs.
`treeattn.functional` has the same functions on native kernels.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from treeattn import logic


def gate(x: Tensor, select: Tensor, negate: Tensor, boundary: Tensor) -> Tensor:
    """Each node's belief in going right, `[B, T, N, 2]`: select, negate, compare."""
    x = logic.from_bits(x, select.dtype) if x.dtype == torch.bool else x.log_softmax(-1)
    joint = select.log_softmax(-1).unsqueeze(-1) + x[..., None, None, None, :, :]
    slots = logic.xor(logic.logsum(joint, -2), logic.belief(negate))
    return logic.at_least(slots, logic.belief(boundary))


def split(branches: Tensor) -> Tensor:
    """Branches `[B, T, N, 2]` in heap order to each leaf's log-attention, `[B, T, L]`."""
    level = torch.zeros_like(branches[..., :1, 0])
    while (width := level.shape[-1]) <= branches.shape[-2]:
        level = (level.unsqueeze(-1) + branches[..., width - 1 : 2 * width - 1, :]).flatten(-2)
    return level


def attention(x: Tensor, select: Tensor, negate: Tensor, boundary: Tensor) -> Tensor:
    """Each leaf's log-attention, `[B, T, L]`."""
    return split(gate(x, select, negate, boundary))


def read(
    attention: Tensor, leaves: Tensor, *, label: Tensor | None = None, mean: bool = False
) -> Tensor:
    """Each tree's output, `[B, T, V]`. Leaves `[T, L, V]` are log-values, or reals if `mean`.

    With a `label` `[B]`, each row reads the leaves less their value for its label.
    """
    if label is not None:
        attention = attention - leaves.permute(2, 0, 1)[label]
    weights = attention.unsqueeze(-1)
    return (weights.exp() * leaves).sum(-2) if mean else logic.logsum(weights + leaves, -2)


def join(out: Tensor, *, variance: bool = False) -> Tensor:
    """The sum of the trees' outputs `[..., T, V]`.

    With `variance`, the outputs are means and then mean squares, which become variances.
    """
    if not variance:
        return out.sum(-2)
    means, squares = out.chunk(2, -1)
    return torch.cat([means.sum(-2), (squares - means.square()).sum(-2)], -1)


def traverse(branches: Tensor, leaves: Tensor, *, mean: bool = False) -> Tensor:
    """Each tree's output, `[B, T, V]`, from its branches."""
    return read(split(branches), leaves, mean=mean)


def tree(
    x: Tensor,
    select: Tensor,
    negate: Tensor,
    boundary: Tensor,
    leaves: Tensor,
    *,
    mean: bool = False,
) -> Tensor:
    """Each tree's output, `[B, T, V]`."""
    return traverse(gate(x, select, negate, boundary), leaves, mean=mean)


def tree_conv(
    x: Tensor,
    cuts: Tensor,
    select: Tensor,
    negate: Tensor,
    boundary: Tensor,
    leaves: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int],
    dilation: Sequence[int],
) -> Tensor:
    """`TreeConv` without padding: `[B, C, *places]` and cuts `[C, count]` to `[B, V, *positions]`.

    The trees' inputs go tap by tap, then channel by channel, then cut by cut.
    """
    bits = x.movedim(1, -1).unsqueeze(-1) > cuts
    for axis, (size, step, apart) in enumerate(zip(kernel_size, stride, dilation, strict=True), 1):
        bits = bits.unfold(axis, apart * (size - 1) + 1, step)[..., ::apart]
    bits = bits.movedim((x.dim() - 1, x.dim()), (-2, -1)).flatten(x.dim() - 1)
    out = join(tree(bits.flatten(0, -2), select, negate, boundary, leaves, mean=True))
    return out.unflatten(0, bits.shape[:-1]).movedim(-1, 1)
