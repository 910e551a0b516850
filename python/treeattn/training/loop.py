"""The one training loop, which `fit`, the estimators and the Boolean learner share."""

import math
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor
from tqdm.auto import tqdm

from treeattn.training.history import History
from treeattn.training.recipe import Recipe

Batch = TypeVar("Batch")

READ_EVERY = 64  # steps; reading the losses waits for the device
_FORKED_WITHOUT_EXEC = 0x40  # a flag of a Linux process


def train(
    loss_of: Callable[[Batch], Tensor],
    batches: Iterable[Batch],
    recipe: Recipe,
    steps: int,
    history: History | None = None,
    *,
    start: int = 0,
    stop: int | None = None,
    bar: tqdm | None = None,
    every: int = 0,
    callback: Callable[[int], bool | None] | None = None,
    combine: Callable[[Tensor], Tensor] | None = None,
) -> int:
    """Takes the steps from `start` to `stop` of a run of `steps`, and returns the step reached.

    Each step takes one batch, and adds its loss to `history` and one to `bar`. `callback` gets the
    number of steps done, at each multiple of `every` and at `stop`; if it returns true, the run
    ends there. `combine` may change the gradients before they are used; it takes the step's loss
    and returns the one to record. A loss that is not finite raises FloatingPointError.
    """
    stop = steps if stop is None else stop
    history = History() if history is None else history
    batches, optimizer = iter(batches), recipe.optimizer
    losses: list[Tensor] = []
    if recipe.progress != start / steps:  # a pause must leave no trace
        recipe.move_to(start / steps)
    for done in range(start + 1, stop + 1):
        optimizer.zero_grad()
        loss = loss_of(next(batches))
        loss.backward()
        if combine is not None:
            loss = combine(loss)
        optimizer.step()
        recipe.move_to(done / steps)
        losses.append(loss.detach())
        if bar is not None:
            bar.update()
        pause = done == stop or (every > 0 and done % every == 0)
        if pause or len(losses) == READ_EVERY:
            _record(torch.stack(losses).tolist(), done, history, bar)
            losses.clear()
        if pause and callback is not None and callback(done):
            stop = done
            break
    optimizer.zero_grad()
    return stop


@contextmanager
def plain_modes(device_type: str) -> Iterator[None]:
    """Gradients and no autocast, whatever the caller has set: for a learner of its own modules."""
    avoid_lost_threads()
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device_type, enabled=False),
    ):
        yield


def avoid_lost_threads() -> None:
    """A forked child lacks its parent's OpenMP threads and would wait for them, so it uses none."""
    with suppress(OSError):  # only Linux has this file
        flags = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[6])
        if flags & _FORKED_WITHOUT_EXEC:
            torch.set_num_threads(1)


def progress_bar(steps: int, shown: bool = True, label: str = "fitting", done: int = 0) -> tqdm:
    """A bar on standard error. Close it, or use it in a `with`."""
    seconds = 0.1 if sys.stderr and sys.stderr.isatty() else 60  # a log keeps every redrawn bar
    pace = {"mininterval": seconds, "maxinterval": 10 * seconds}
    return tqdm(total=steps, initial=done, desc=label, unit="step", disable=not shown, **pace)


def shuffled(
    rows: int, batch_size: int, generator: torch.Generator, device: torch.device | None = None
) -> Iterator[Tensor]:
    """Endless batches of row numbers, of nearly equal size; each row comes once in each pass."""
    while True:
        order = torch.randperm(rows, generator=generator, device="cpu")
        order = order.to(device, non_blocking=True)
        yield from order.tensor_split(-(-rows // batch_size))


def _record(losses: list[float], done: int, history: History, bar: tqdm | None) -> None:
    for step, loss in enumerate(losses, done - len(losses) + 1):
        if not math.isfinite(loss):
            raise FloatingPointError(
                f"the loss is {loss} at step {step}: the inputs, targets or weights hold NaN or "
                "an infinity, or the network has diverged"
            )
    history.loss += losses
    if bar is not None:
        score = f", {history.metric} {history.valid_scores[-1]:.4f}" if history.valid_scores else ""
        bar.set_postfix_str(f"loss {sum(losses) / len(losses):.4g}{score}", refresh=False)
