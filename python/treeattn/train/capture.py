"""A training step as a CUDA graph, which spares it the time of Python and of each launch."""

from collections import Counter
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from treeattn.codes import Codes
from treeattn.nn.with_loss import WithLoss
from treeattn.train.batches import Batch
from treeattn.train.trainer import Step, Trainer

_WARM_UP = 2  # steps of a kind that run as they are

# A graph replays the device's work and none of Python's, so it takes only code that is known to do
# the same in each step, and never to wait for the device.
_KINDS: tuple[str, ...] = (
    "activation",
    "batchnorm",
    "container",
    "conv",
    "dropout",
    "flatten",
    "linear",
)
_KINDS += ("loss", "normalization", "padding", "pooling")
_KNOWN: tuple[str, ...] = ("treeattn.", "torch.nn.functional", "torch.nn.utils.parametrize")
_KNOWN += tuple(f"torch.nn.modules.{kind}" for kind in _KINDS)


def can_capture(objective: WithLoss) -> bool:
    everywhere = vars(torch.nn.modules.module)
    code: list[Any] = [objective.loss] if objective.loss else []
    for name in ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"):
        code += everywhere[f"_global{name}"].values()
        code += (hook for part in objective.modules() for hook in getattr(part, name).values())
    code += (hook for p in objective.parameters() for hook in (p._backward_hooks or {}).values())
    parts = list(objective.modules())
    code += (part.forward for part in parts if type(part).forward is not nn.Module.forward)
    return (
        all((getattr(each, "__module__", None) or "").startswith(_KNOWN) for each in code)
        and all(getattr(part, "momentum", 0) is not None for part in parts)
        and not torch.is_anomaly_enabled()
    )


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    loss: Tensor


class CapturedStep:
    """One graph for each shape of batch, while the schedule's switches stay as they are."""

    def __init__(self, trainer: Trainer, device: torch.device, step: Step) -> None:
        self._trainer, self._device, self._step = trainer, device, step
        self._parts, self._stream = list(trainer.module.modules()), torch.cuda.Stream(device)
        self._phase: object = None
        self._graphs: dict[Hashable, _Graph] = {}
        self._seen: Counter[Hashable] = Counter()
        groups = trainer.optimizer.param_groups
        self._rates = [torch.zeros((), device=device, dtype=torch.float32) for _ in groups]
        self._sent = [0.0] * len(groups)

    def __call__(self, batch: Batch) -> Tensor:
        self._send_rates()
        if (phase := self._switches()) != self._phase:
            self._phase, self._graphs, self._seen = phase, {}, Counter()
        tensors = _tensors(batch)
        kind = tuple((tensor.shape, tensor.dtype) for tensor in tensors)
        self._seen[kind] += 1
        # Where the shapes keep changing, each graph would hold memory and save nothing.
        if kind not in self._graphs and (self._seen[kind] <= _WARM_UP or len(self._graphs) == 3):
            return self._step(batch)
        with torch.cuda.device(self._device):
            if kind not in self._graphs:
                self._graphs[kind] = self._capture(batch)
            graph, inputs, loss = self._graphs[kind]
            for own, given in zip(inputs, tensors, strict=True):
                own.copy_(given)
            graph.replay()
        return loss.clone()

    def _send_rates(self) -> None:
        """A graph reads the learning rates from the device."""
        for at, group in enumerate(self._trainer.optimizer.param_groups):
            if (rate := group["lr"]) is not self._rates[at]:
                if rate != self._sent[at]:
                    self._rates[at].fill_(rate)
                self._sent[at], group["lr"] = rate, self._rates[at]

    def _switches(self) -> object:
        trainer = self._trainer
        return (
            trainer.shortlists.changes,
            [group["weight_decay"] for group in trainer.optimizer.param_groups],
            [getattr(part, name, None) for part in self._parts for name in ("following", "noisy")],
            [(id(held := getattr(part, "shortlist", None)), held) for part in self._parts],
        )

    def _capture(self, batch: Batch) -> _Graph:
        own, graph = batch.map(torch.clone), torch.cuda.CUDAGraph()
        if isinstance(own.x, Codes):
            own = own._replace(x=own.x._replace(ranges=own.x.ranges.clone()))
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            graph.capture_begin(capture_error_mode="thread_local")  # a DataLoader has threads
            try:
                loss = self._step(own)
            finally:
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(self._stream)
        return _Graph(graph, _tensors(own), loss)


def _tensors(batch: Batch) -> list[Tensor]:
    x = batch.x[:2] if isinstance(batch.x, Codes) else [batch.x]
    return [tensor for tensor in (*x, batch.y, batch.weight) if tensor is not None]
