"""The soft tree on native kernels. `treeattn.reference` defines what these compute.

`x` is beliefs `[..., X, 2]`, bool `[..., X]` or `Codes`. `select` is `[T, N, K, X]`, and `negate`
and `boundary` are logits `[T, N, K]`. Beliefs and selections are renormalised, so logits serve as
well as log-probabilities. `tree` and `forest` also take a `Shortlist` as `select`.
"""

from typing import Any

import torch
from torch import Tensor

from treeattn import ops, reference
from treeattn.codes import Codes, Shortlist

Input = Tensor | Codes
Select = Tensor | Shortlist


def tree(
    x: Input,
    select: Select,
    negate: Tensor,
    boundary: Tensor,
    leaves: Tensor,
    *,
    mean: bool = False,
) -> Tensor:
    """Each tree's output, `[..., T, V]`. Leaves `[T, L, V]` are log-values, or reals if `mean`."""
    return forest(x, select, negate, boundary, leaves, mean=mean)[0]


def forest(
    x: Input,
    select: Select,
    negate: Tensor,
    boundary: Tensor,
    leaves: Tensor,
    *,
    label: Tensor | None = None,
    mean: bool = False,
    join: bool = False,
    variance: bool = False,
    coarse: bool = False,
) -> tuple[Tensor, Tensor]:
    """`tree` with all that a training step needs: the output, and each leaf's share of the rows.

    `label` `[...]` makes each row read `leaves - leaves[..., label]`. `join` sums over the trees.
    With `mean` and `join`, `variance` says that the leaves hold values and then their squares, and
    turns the second half of the output into the variance of the sum of drawn hard trees.
    `coarse` says that the output will be averaged over rows, which allows cheaper arithmetic: an
    output e^-10 below its highest leaf may then be off by 0.01.
    """
    carrier, rows, ranges, leading = _flatten(x, select)
    logits, shortlist = _parts(select)
    label = label if label is None or label.dim() == 1 else label.reshape(-1)
    if variance and not (mean and join and leaves.shape[-1] % 2 == 0):
        raise ValueError("variance needs mean, join, and leaves of values and then their squares")
    arguments = (carrier, rows, logits, negate, boundary, leaves, ranges)
    if is_eager(logits):
        switches = (mean, join, coarse, variance, torch.is_grad_enabled())
        out, share = _apply("eager_tree", *arguments, shortlist, label, *switches)
    elif _is_native(logits):
        joined = join and not variance
        out, share = _apply("tree", *arguments, label, mean, joined, coarse, shortlist)
        out = reference.join(out, variance=True) if variance else out
    else:
        dense = select.dense(_count(x)) if isinstance(select, Shortlist) else select
        weights = attention(x, dense, negate, boundary).reshape(-1, *leaves.shape[:2])
        out = reference.read(weights, leaves, label=label, mean=mean)
        out, share = reference.join(out, variance=variance) if join else out, weights.exp().mean(0)
    return _unflatten(out, leading), share


def attention(x: Input, select: Tensor, negate: Tensor, boundary: Tensor) -> Tensor:
    """Each leaf's log-attention, `[..., T, L]`."""
    carrier, rows, ranges, leading = _flatten(x, select)
    if not _is_native(select):
        bits = x.bits() if isinstance(x, Codes) else x
        return reference.attention(bits, select, negate, boundary)
    out = _apply("attention", carrier, rows, select, negate, boundary, ranges)
    return _unflatten(out, leading)


def traverse(branches: Tensor, leaves: Tensor, *, mean: bool = False) -> Tensor:
    """`tree` for your own gates: `branches` `[..., T, N, 2]` are log P(left) and log P(right)."""
    if branches.dim() < 3:
        raise ValueError(f"branches must have the shape [..., T, N, 2], but has {_shape(branches)}")
    if not _is_native(leaves):
        return reference.traverse(branches, leaves, mean=mean)
    leading = branches.shape[:-3]
    rows = _rows(branches, leading)
    return _unflatten(_apply("traverse", rows, rows, leaves, mean), leading)


def fused_loss(
    x: Input,
    trees: tuple[Select, Tensor, Tensor, Tensor],
    target: Tensor,
    weight: Tensor | None,
    progress: Tensor,
    values: bool,
    balance: float,
) -> Tensor:
    """The mean of one of `nn.losses`, plus the fading imbalance times `balance`, in one eager call.

    `trees` is select, negate, boundary and leaves. Labels as the target mean classes.
    """
    carrier, rows, ranges, leading = _flatten(x, trees[0])
    logits, shortlist = _parts(trees[0])
    weight = None if weight is None else _rows(weight.to(progress.dtype), leading)
    arguments = (carrier, rows, logits, *trees[1:], ranges, shortlist, _rows(target, leading))
    return _apply(
        "eager_loss", *arguments, weight, progress, values, balance, torch.is_grad_enabled()
    )


def is_eager(tensor: Tensor) -> bool:
    """Whether a call on this tensor is simply run by the kernels, and not traced or transformed."""
    return (
        not torch.compiler.is_compiling()
        and type(tensor) in (Tensor, torch.nn.Parameter)
        and (tensor.is_cpu or tensor.is_cuda)
        and not torch._C._are_functorch_transforms_active()
    )


def check_input(x: Input, inputs: int, device: torch.device) -> None:
    """Raises an error unless x has a form that trees over that many inputs can read."""
    if not isinstance(x, (Tensor, Codes)):
        raise TypeError(f"x must be a tensor or Codes, but is a {type(x).__name__}")
    values = x.codes if isinstance(x, Codes) else x
    if values.device != device:
        raise ValueError(f"x must be on {device} like the tree, but is on {values.device}")
    if isinstance(x, Codes):
        position = x.position
        if position is not None and position.shape[:-1] != values.shape[:-1]:
            raise ValueError(
                f"position must have a row for each row of the codes {_shape(values)}, "
                f"but has the shape {_shape(position)}"
            )
        return
    is_bits = x.dtype == torch.bool and x.shape[-1:] == (inputs,)
    if not is_bits and not (x.is_floating_point() and x.shape[-2:] == (inputs, 2)):
        raise ValueError(
            f"x must be float beliefs [..., {inputs}, 2] or bool bits [..., {inputs}], but is "
            f"{x.dtype} {_shape(x)}; Thresholds turns real numbers into beliefs"
        )


def leading_shape(x: Input) -> torch.Size:
    """The dimensions of x that count rows."""
    if isinstance(x, Codes):
        return x.codes.shape[:-1]
    return x.shape[:-2] if x.is_floating_point() else x.shape[:-1]


def _count(x: Input) -> int:
    """Of its inputs."""
    if isinstance(x, Codes):
        return len(x.ranges)
    return x.shape[-2] if x.is_floating_point() else x.shape[-1]


def _parts(select: Select) -> tuple[Tensor, Tensor | None]:
    return select if isinstance(select, Shortlist) else (select, None)


def _is_native(parameter: Tensor) -> bool:
    return parameter.device.type in ("cpu", "cuda", "meta")


def _apply(name: str, *arguments: Any) -> Any:
    """Under autocast the kernels run in float32, and their backward must see what they saw."""
    if torch.is_autocast_enabled("cuda" if arguments[1].is_cuda else "cpu"):
        halves = (torch.float16, torch.bfloat16)
        arguments = tuple(
            a.float() if getattr(a, "dtype", None) in halves else a for a in arguments
        )
    carrier, x, *others = arguments
    compiling = torch.compiler.is_compiling()
    function = (ops.TRACEABLE if compiling else ops.FUNCTIONS)[name]
    # Where it needs no gradient, the compiler inlines a Function and mistakes its arguments.
    if compiling and not _needs_gradient(arguments):
        return function.forward(*arguments)
    return ops.call(function.apply, carrier, x.detach() if x is carrier else x, *others)


def _needs_gradient(arguments: tuple[Any, ...]) -> bool:
    tensors = (a for a in arguments if isinstance(a, Tensor))
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def _flatten(x: Input, select: Select) -> tuple[Tensor | None, Tensor, Tensor | None, torch.Size]:
    """What takes x's gradient, x with one leading dimension, its ranges, and its leading shape."""
    logits, shortlist = _parts(select)
    check_input(x, logits.shape[-1] if shortlist is None else _count(x), logits.device)
    leading = leading_shape(x)
    if isinstance(x, Codes):
        position = None if x.position is None else _rows(x.position, leading)
        return position, _rows(x.codes, leading), x.ranges, leading
    rows = _rows(x, leading)
    return None if x.dtype == torch.bool else rows, rows, None, leading


def _rows(x: Tensor, leading: torch.Size) -> Tensor:
    if len(leading) == 1:
        return x
    return x.flatten(0, len(leading) - 1) if leading else x.unsqueeze(0)


def _unflatten(out: Tensor, leading: torch.Size) -> Tensor:
    return out if len(leading) == 1 else out.reshape(*leading, *out.shape[1:])


def _shape(x: Tensor) -> list[int]:
    return list(x.shape)
