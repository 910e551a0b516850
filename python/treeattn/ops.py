"""Importing this registers `torch.ops.treeattn`, with fake kernels, gradients, autocast and vmap.

The operators take flat batches. `treeattn.functional` is the friendlier way in, and the one that
works under `torch.func`.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NoReturn

import torch
from torch import Tensor

from treeattn import _C, _engine

native = torch.ops.treeattn

_BAD_ARGUMENT = "treeattn got a bad argument: "


@cache
def keep_freed_memory() -> None:
    """glibc returns freed memory to the system, and then pays for each page again on the next
    training step, until it has seen a block as large as the step's buffers."""
    torch.empty(31 << 20, dtype=torch.uint8, device="cpu")  # never touched


def library_path() -> str:
    """The shared library that a C++ program loads to run these operators without Python."""
    return _C.library_path()


def instruction_set() -> str:
    """What the CPU kernels run on: "baseline", "avx2" or "avx512". TREEATTN_ISA forces one."""
    return _engine.instruction_set()


def cuda_built() -> bool:
    return _C.cuda_built()


def missing_for_cuda() -> str | None:
    """What keeps the operators from running on CUDA here, if anything does."""
    if torch.version.cuda is None:
        return "this torch is built for the CPU only"
    if not cuda_built():
        return "this build has no CUDA kernels; install again with nvcc 12 or newer on the PATH"
    if not torch.cuda.is_available():
        return "torch finds no GPU or no driver"
    if problem := _C.cuda_problem():  # the kernels have their own runtime, which may be newer
        return f"the CUDA runtime that treeattn was built with says: {problem}"
    return None


def call(operator: Callable[..., Any], *arguments: Any) -> Any:
    """Runs native code. An error's type cannot cross torch's stable ABI, so it is made here."""
    try:
        return operator(*arguments)
    except (RuntimeError, ValueError) as error:
        if str(error).startswith(_BAD_ARGUMENT):
            raise ValueError(str(error).removeprefix(_BAD_ARGUMENT)) from None
        if "out of memory: treeattn" in str(error):
            raise torch.OutOfMemoryError(str(error)) from None
        raise


def require_device(device: torch.device | str) -> torch.device:
    """The device that a user asked for, or an error that says what it lacks."""
    device = torch.device(device)
    if device.type == "cuda" and (missing := missing_for_cuda()):
        raise ValueError(f"cannot run on {device}: {missing}")
    return device


@torch.library.register_fake("treeattn::tree")
def _tree_fake(
    x: Tensor,
    select: Tensor,
    negate: Tensor,
    boundary: Tensor,
    leaves: Tensor,
    ranges: Tensor | None = None,
    label: Tensor | None = None,
    mean: bool = False,
    join: bool = False,
    coarse: bool = False,
    shortlist: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    trees, count, outputs = leaves.shape
    shape = (x.shape[0], outputs) if join else (x.shape[0], trees, outputs)
    return select.new_empty(shape), select.new_empty((trees, count))


@torch.library.register_fake("treeattn::attention")
def _attention_fake(x: Tensor, select: Tensor, *_: Any) -> Tensor:
    return select.new_empty((x.shape[0], select.shape[0], select.shape[1] + 1))


@torch.library.register_fake("treeattn::traverse")
def _traverse_fake(branches: Tensor, leaves: Tensor, mean: bool = False) -> Tensor:
    return leaves.new_empty((*branches.shape[:2], leaves.shape[2]))


@torch.library.register_fake("treeattn::predict")
def _predict_fake(x: Tensor, model: Tensor, outputs: int) -> Tensor:
    return x.new_empty((x.shape[0], outputs), dtype=torch.int32)


def _gradients_fake(x_columns: int, x: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    parameters = [a for a in arguments[:4] if isinstance(a, Tensor) and a.is_floating_point()]
    shapes = [(x.shape[0], x_columns, *x.shape[2:]), *(p.shape for p in parameters)]
    return tuple(parameters[0].new_empty(shape) for shape in shapes)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    _keep(ctx, *inputs)


def _keep(ctx: Any, *arguments: Any) -> None:
    """Those of the backward operator that follow `x_columns`."""
    ctx.switches = {at: a for at, a in enumerate(arguments) if isinstance(a, bool)}
    ctx.save_for_backward(*(None if isinstance(a, bool) else a for a in arguments))


def _no_second_gradient(*_: Any) -> NoReturn:
    raise NotImplementedError(
        "treeattn's kernels have no second derivative; treeattn.reference has the same functions"
    )


def _no_forward_mode(*_: Any) -> NoReturn:
    raise NotImplementedError(
        "treeattn's kernels have no forward-mode derivative; treeattn.reference has the same "
        "functions"
    )


class _Gradients(torch.autograd.Function):
    """A backward operator, as `torch.func` needs it."""

    generate_vmap_rule = True
    backward = jvp = staticmethod(_no_second_gradient)  # type: ignore[assignment]

    @staticmethod
    def forward(operator: Callable[..., Any], *arguments: Any) -> Any:
        return operator(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass


def _backward(name: str) -> Callable[..., tuple[Tensor | None, ...]]:
    operator = getattr(native, f"{name}_backward").default

    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, *others = (ctx.switches.get(at, a) for at, a in enumerate(ctx.saved_tensors))
        columns = getattr(ctx, "x_columns", x.shape[1]) if ctx.needs_input_grad[0] else 0
        arguments = (*grads, int(columns), x, *others)
        recorded = torch.is_grad_enabled()
        grad_x, *rest = (
            call(_Gradients.apply, operator, *arguments) if recorded else call(operator, *arguments)
        )
        unused = [None] * (len(ctx.needs_input_grad) - 1 - len(rest))
        return (grad_x if ctx.needs_input_grad[0] else None, *rest, *unused)

    return backward


def _with_carrier(backward: Callable[..., Any]) -> Callable[..., tuple[Tensor | None, ...]]:
    """For a Function that takes what gets the gradient of x, and then the operator's arguments."""

    def shifted(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        grad_x, *rest = backward(ctx, *grads)
        return (grad_x, None, *rest[:-1])

    return shifted


def _function(name: str) -> Any:
    """The operator as an autograd.Function, whose first argument takes the gradient of x.

    That is x itself, or the positions behind codes. An operator that only has `register_autograd`
    fails under `torch.func.grad` and gives silent zeros under `torch.func.jvp`.
    """
    operator, gradients = getattr(native, name).default, _with_carrier(_backward(name))

    class Function(torch.autograd.Function):
        generate_vmap_rule = True

        @staticmethod
        def forward(carrier: Tensor | None, *arguments: Any) -> Any:
            return operator(*arguments)

        @staticmethod
        def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
            _save(ctx, inputs[1:], output)
            ctx.x_columns = 0 if inputs[0] is None else inputs[0].shape[1]

        @staticmethod
        def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
            return gradients(ctx, *grads)

    return Function


class _EagerTree(torch.autograd.Function):
    """`tree` for calls that are not traced, where it takes less work.

    Forward leaves a memo of the select stage for backward. Its size depends on the machine, so it
    cannot be part of a traced graph.
    """

    jvp = staticmethod(_no_forward_mode)  # type: ignore[assignment]
    backward = staticmethod(_with_carrier(_backward("_eager_tree")))

    @staticmethod
    def forward(ctx: Any, carrier: Tensor | None, *arguments: Any) -> Any:
        *tensors, mean, join, coarse, variance, keep = arguments
        switches = (mean, join, coarse, variance)
        ctx.x_columns = 0 if carrier is None else carrier.shape[1]
        if keep := keep and any(ctx.needs_input_grad):
            keep_freed_memory()
        out, share, memo = native._eager_tree.default(*tensors, *switches, keep)
        _keep(ctx, *tensors, memo, *switches)
        return out, share


class _EagerLoss(torch.autograd.Function):
    """The same with a layer's whole loss around it."""

    jvp = staticmethod(_no_forward_mode)  # type: ignore[assignment]
    backward = staticmethod(_with_carrier(_backward("_eager_loss")))

    @staticmethod
    def forward(ctx: Any, carrier: Tensor | None, *arguments: Any) -> Tensor:
        *tensors, _weight, _progress, values, _balance, keep = arguments
        ctx.x_columns = 0 if carrier is None else carrier.shape[1]
        if keep := keep and any(ctx.needs_input_grad):
            keep_freed_memory()
        loss, *kept = native._eager_loss.default(*arguments[:-1], keep)
        _keep(ctx, *tensors, *kept, values)
        return loss


def _batching(name: str, folds: bool) -> Callable[..., Any]:
    """Where only x is batched its rows are folded into one call; otherwise each has its own."""
    operator = getattr(native, name).default

    def rule(info: Any, dims: tuple[int | None, ...], *arguments: Any) -> Any:
        if folds and all(dim is None for dim in dims[1:]):
            x = arguments[0].movedim(dims[0], 0)
            return operator(x.flatten(0, 1), *arguments[1:]).unflatten(0, x.shape[:2]), 0
        pairs = list(zip(arguments, dims, strict=True))
        results = [
            operator(*(a if dim is None else a.select(dim, i) for a, dim in pairs))
            for i in range(info.batch_size)
        ]
        if isinstance(results[0], Tensor):
            return torch.stack(results), 0
        return tuple(map(torch.stack, zip(*results, strict=True))), (0,) * len(results[0])

    return rule


def _register_backward(name: str, outputs: int) -> None:
    backward = f"treeattn::{name}_backward"
    torch.library.register_fake(backward, lambda *a: _gradients_fake(*a[outputs:]))
    torch.library.register_vmap(backward, _batching(f"{name}_backward", folds=False))


def _register(name: str, outputs: int) -> None:
    forward = f"treeattn::{name}"
    _register_backward(name, outputs)
    torch.library.register_autograd(forward, _backward(name), setup_context=_save)
    torch.library.register_autograd(f"{forward}_backward", _no_second_gradient)
    torch.library.register_vmap(forward, _batching(name, folds=outputs == 1))
    for device in ("cpu", "cuda"):
        torch.library.register_autocast(forward, device, torch.float32)


_register("tree", outputs=2)
_register("attention", outputs=1)
_register("traverse", outputs=1)
torch.library.register_vmap("treeattn::predict", _batching("predict", folds=True))

_register_backward("_eager_tree", outputs=2)
_register_backward("_eager_loss", outputs=1)

# The compiler refuses a Function that has a jvp, even one that only explains its absence.
TRACEABLE = {name: _function(name) for name in ("tree", "attention", "traverse")}
FUNCTIONS: dict[str, Any] = {"eager_tree": _EagerTree, "eager_loss": _EagerLoss} | {
    name: type(name.title(), (function,), {"jvp": staticmethod(_no_forward_mode)})
    for name, function in TRACEABLE.items()
}
