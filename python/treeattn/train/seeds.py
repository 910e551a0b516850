"""Random state that depends only on where a run stands, so that a resumed run needs none saved."""

from contextlib import AbstractContextManager

import numpy as np
import torch


def derive(seed: int, *purpose: int) -> int:
    """A seed that is unrelated to those for other purposes."""
    return int(np.random.SeedSequence([seed, *purpose]).generate_state(1)[0])


def reseed(seed: int, device: torch.device | None = None) -> None:
    """`torch.manual_seed` for the CPU and one GPU, and cheap enough for every step."""
    torch.default_generator.manual_seed(seed)
    if device is not None and device.type == "cuda":
        index = torch.cuda.current_device() if device.index is None else device.index
        torch.cuda.default_generators[index].manual_seed(seed)


def private_random_state(device: torch.device) -> AbstractContextManager[None]:
    """Puts back what `reseed` changes."""
    return torch.random.fork_rng([device] if device.type == "cuda" else [], device_type="cuda")
