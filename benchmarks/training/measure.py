"""Time and peak memory of a call, on the CPU or a GPU."""

import ctypes
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch

Context = Callable[[], object]


def microseconds(context: Context, device: str, clock: Callable[[], float] | None = None) -> float:
    """The median of at least 3 calls and 0.15 s, after a first call.

    On the CPU the clock is the process's own time, which other programs disturb less.
    """
    clock = clock or (time.process_time if device == "cpu" else time.perf_counter)
    finish = getattr(torch, device).synchronize
    context()
    times: list[float] = []
    while len(times) < 3 or sum(times) < 0.15:
        finish()
        start = clock()
        context()
        finish()
        times.append(clock() - start)
    return round(statistics.median(times) * 1e6, 1)


def peak_bytes(context: Context, device: str) -> int:
    """How far a second call raises the allocated memory of a GPU, or Linux's resident size."""
    context()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        context()
        return torch.cuda.max_memory_allocated() - before
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = status_bytes("VmRSS")
    context()
    return status_bytes("VmHWM") - before


def status_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])
