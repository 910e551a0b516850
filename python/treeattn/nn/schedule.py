"""Tree layers inside larger modules: their schedule, and their first sight of the data."""

from contextlib import ExitStack
from itertools import pairwise
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from treeattn.nn.rounding import Scheduled
from treeattn.nn.thresholds import Thresholds
from treeattn.nn.tree_attention import TreeAttention
from treeattn.nn.tree_conv import TreeConv


def anneal(module: nn.Module, progress: float) -> None:
    """Moves every tree layer and Thresholds in `module` along its schedule, from 0 to 1.

    From then on, Thresholds that follow a Linear in a Sequential keep the ranges of that Linear's
    inputs in training, which `harden` needs. Where a tree layer feeds further layers, the
    Sequential's inner beliefs become all but certain: see `decisive`.
    """
    if not 0 <= progress <= 1:
        raise ValueError(f"progress must be from 0 to 1, but is {progress}")
    for part in module.modules():
        if isinstance(part, Scheduled):
            part.set_progress(progress)
        parts = chain(part)
        if len(parts) > 1:
            _make_decisive(parts)
        for first, second in pairwise(parts):
            if isinstance(second, Thresholds) and is_linear(first):
                second.linear_inputs.watch(first)


@torch.no_grad()
def calibrate(module: nn.Module, x: Any) -> None:
    """Runs `module` on sample rows, to calibrate its new, untrained Thresholds and TreeConvs."""

    def before(part: Any, inputs: tuple[Tensor, ...]) -> None:
        if not part.calibrated and part.progress == 0:
            part.calibrate(*inputs)

    parts = [part for part in module.modules() if isinstance(part, Thresholds | TreeConv)]
    with ExitStack() as hooks:
        for part in parts:
            hooks.enter_context(part.register_forward_pre_hook(before))
        if parts:
            module(x)


def _make_decisive(parts: list[nn.Module]) -> None:
    learning = [part for part in parts if next(part.parameters(), None) is not None][:-1]
    if any(isinstance(part, TreeAttention) for part in learning):
        for part in learning:
            if isinstance(part, Thresholds | TreeAttention):
                part.decisive = isinstance(part, Thresholds) or part.leaf_kind == "bits"


def chain(module: nn.Module) -> list[nn.Module]:
    """The parts that run one after the other, through nested Sequentials."""
    if isinstance(module, nn.Sequential) and type(module).forward is nn.Sequential.forward:
        return [part for child in module for part in chain(child)]
    return [module]


def is_linear(part: nn.Module) -> TypeGuard[nn.Linear]:
    return type(part).forward is nn.Linear.forward
