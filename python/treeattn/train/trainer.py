"""The one trainer, which `fit`, the estimators and the Boolean learner share."""

import math
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from treeattn.nn.schedule import anneal
from treeattn.nn.tree_attention import TreeAttention
from treeattn.train.adamw import AdamW
from treeattn.train.compact import CompactShortlists
from treeattn.train.history import History

Step = Callable[[Any], Tensor]

READ_EVERY = 64  # steps; reading the losses waits for the device
_FORKED_WITHOUT_EXEC = 0x40  # a flag of a Linux process
SETTLING = 0.8  # from this progress on, choices are pushed to certainty and the rest slows down


@dataclass(frozen=True)
class Rates:
    """Learning rates and weight decays."""

    choices: float = 0.15
    choice_decay: float = 0.002
    leaves: float = 0.03
    leaf_decay: float = 0.1
    others: float = 0.003
    other_decay: float = 0.01
    others_slow_from: float = SETTLING  # a deep network gains from a long, slow descent


class Trainer:
    """A run of AdamW, with one setting for the nodes' choices, one for the leaves and one for all
    else. Leaves decay towards `leaf_centre`, or else zero."""

    def __init__(
        self,
        module: nn.Module,
        steps: int,
        rates: Rates | None = None,
        leaf_centre: Tensor | None = None,
    ) -> None:
        self.module, self.steps, self.rates = module, steps, rates or Rates()
        self.leaf_centre, self.history, self._progress = leaf_centre, History(), -1.0
        layers = [part for part in module.modules() if isinstance(part, TreeAttention)]
        choices = [p for t in layers for p in (t.select, t.negate, t.boundary)]
        leaves = [t.leaves for t in layers]
        taken = {id(p) for p in (*choices, *leaves)}
        others = [p for p in module.parameters() if id(p) not in taken]
        groups = [{"params": parameters} for parameters in (choices, leaves, others)]
        self.optimizer = AdamW(groups, betas=(0.9, 0.99))
        self.shortlists = CompactShortlists(module, self.optimizer)

    def set_progress(self, progress: float) -> None:
        self._progress = progress
        with self.shortlists.dense(self.shortlists.are_due(progress)):
            anneal(self.module, progress)
        rates, slowing = self.rates, min(1, (1 - progress) / (1 - SETTLING))
        choices, leaves, others = self.optimizer.param_groups
        decay = rates.choice_decay if progress < SETTLING else -0.002
        choices.update(lr=rates.choices, weight_decay=decay)
        leaves.update(lr=rates.leaves * slowing, weight_decay=rates.leaf_decay)
        slowing = min(1, (1 - progress) / (1 - rates.others_slow_from))
        others.update(lr=rates.others * slowing, weight_decay=rates.other_decay)
        for values in leaves["params"] if self.leaf_centre is not None else ():
            values.detach().add_(self.leaf_centre, alpha=leaves["lr"] * leaves["weight_decay"])

    def run[Batch](
        self,
        loss_of: Callable[[Batch], Tensor],
        batches: Iterable[Batch],
        stop: int | None = None,
        *,
        bar: tqdm | None = None,
        every: int = 0,
        callback: Callable[[int], None] | None = None,
        combine: Callable[[Tensor], Tensor] | None = None,
        wrap: Callable[[Step], Step] | None = None,
    ) -> None:
        """Goes on from where `history` ends, to the step `stop` or else to the end.

        Each step takes one batch. `callback` gets the number of steps done, at each multiple of
        `every` and at `stop`. `combine` may change the gradients before they are used; it takes the
        step's loss and returns the one to record. `wrap` may replace the step from a batch
        to its loss. A loss that is not finite is an error.
        """
        start, stop = len(self.history.loss), self.steps if stop is None else stop
        batches, losses = iter(batches), []
        if self._progress != start / self.steps:  # a pause must leave no trace
            self.set_progress(start / self.steps)

        def step(batch: Batch) -> Tensor:
            self.optimizer.zero_grad()
            loss = loss_of(batch)
            loss.backward()
            if combine is not None:
                loss = combine(loss)
            self.optimizer.step()
            return loss.detach()

        take = step if wrap is None else wrap(step)
        with self.shortlists.compact():
            for done in range(start + 1, stop + 1):
                losses.append(take(next(batches)))
                self.set_progress(done / self.steps)
                if bar is not None:
                    bar.update()
                pause = done == stop or (every > 0 and done % every == 0)
                if pause or len(losses) == READ_EVERY:
                    _record(torch.stack(losses).tolist(), done, self.history, bar)
                    losses.clear()
                if pause and callback is not None:
                    with self.shortlists.dense():
                        callback(done)
        self.optimizer.zero_grad()


@contextmanager
def plain_modes(device_type: str) -> Iterator[None]:
    """Gradients, no autocast and NumPy's usual errors, whatever the caller has set."""
    avoid_lost_threads()
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device_type, enabled=False),
        np.errstate(all="warn", under="ignore"),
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
