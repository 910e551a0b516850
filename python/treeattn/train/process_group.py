"""The processes that share a fit, which may be just this one."""

import atexit
import os
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch import distributed as dist


def launched_together() -> bool:
    return dist.is_available() and (dist.is_initialized() or dist.is_torchelastic_launched())


def own_device(device: torch.device) -> torch.device:
    """A CUDA device without a number is the GPU that torchrun meant for this process."""
    if device.type != "cuda" or device.index is not None:
        return device
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())))


class ProcessGroup:
    """Rank 0 leads. Every process must make the same calls, in the same order."""

    def __init__(self, distributed: bool, device: torch.device) -> None:
        if distributed and not dist.is_initialized():
            gpu = device if device.type == "cuda" else None
            dist.init_process_group(dist.get_default_backend_for_device(device), device_id=gpu)
            atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if distributed else (0, 1)
        self.leads, self.device = self.rank == 0, device

    def leaders[T](self, value: T) -> T:
        """The leader's `value`."""
        values = [value]
        if self.size > 1:
            dist.broadcast_object_list(values, 0, device=self.device)
        return values[0]

    def gathered[T](self, value: T) -> list[T]:
        """Every process's `value`, by rank."""
        values = [value] * self.size
        if self.size > 1:
            with torch.cuda.device(self.device if self.device.type == "cuda" else -1):
                dist.all_gather_object(values, value)
        return values

    @torch.no_grad()
    def follow(self, tensors: Iterable[Tensor]) -> None:
        """Overwrites the tensors with the leader's."""
        kinds = defaultdict(list)
        for tensor in tensors if self.size > 1 else ():
            kinds[tensor.dtype].append(tensor)
        for group in kinds.values():
            message = _joined(group)
            dist.broadcast(message, 0)
            _spread(message, group)

    def total(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            tensor = tensor.to(self.device)
            dist.all_reduce(tensor)
        return tensor

    @torch.no_grad()
    def combine(self, module: nn.Module, loss: Tensor) -> Tensor:
        """Gives all the mean gradients and the leader's buffers, and returns the mean loss.

        DistributedDataParallel regroups its messages after its first step, which would change the
        rounding of a resumed run. These messages are the same in every step.
        """
        tensors = [loss.clone()]
        for parameter in module.parameters():
            if parameter.requires_grad:
                if parameter.grad is None:  # another process may have used it
                    parameter.grad = torch.zeros_like(parameter)
                tensors.append(parameter.grad)
        _spread(self.total(_joined(tensors)).div_(self.size), tensors)
        self.follow(module.buffers())
        return tensors[0]


def _joined(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


def _spread(message: Tensor, tensors: list[Tensor]) -> None:
    for tensor, part in zip(tensors, message.split([t.numel() for t in tensors]), strict=True):
        tensor.copy_(part.view(tensor.shape))
