"""`treeattn.fit`: the whole recipe, for any network with tree layers."""

import copy
import math
import os
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from itertools import count
from numbers import Integral
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from treeattn import ops
from treeattn.nn.ranges import record
from treeattn.nn.schedule import anneal, calibrate
from treeattn.nn.tree_attention import TreeAttention
from treeattn.nn.with_loss import Loss, WithLoss
from treeattn.train import checkpoint as checkpoints
from treeattn.train.batches import Batch, Batches, as_batches
from treeattn.train.capture import CapturedStep, can_capture
from treeattn.train.history import History
from treeattn.train.polish_head import can_polish, polish_head
from treeattn.train.process_group import ProcessGroup, launched_together, own_device
from treeattn.train.seeds import derive, private_random_state, reseed
from treeattn.train.trainer import Trainer, avoid_lost_threads, progress_bar
from treeattn.train.validation import hard_score, metric

PAUSES = 10  # for validation and checkpoints, unless `every` is given

_RANGE_ROWS, _RANGE_NUMBERS = 2**17, 2**24  # of the inputs whose ranges are recorded for `harden`


def fit(
    module: nn.Module,
    x: Any,
    y: Any = None,
    *,
    sample_weight: Any = None,
    valid: Any = None,
    loss: Loss | None = None,
    steps: int | None = None,
    batch_size: int = 256,
    polish: bool = True,
    every: int | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    device: torch.device | str | None = None,
    distributed: bool | None = None,
    seed: int = 0,
    progress: bool = True,
) -> History:
    """Trains `module` in place so that it hardens well, and leaves it in evaluation mode.

    Args:
        module: a TreeAttention, a network whose output comes from one, or with `loss` any network.
        x, y: tensors or arrays. Or x is a DataLoader of `(x, y)` or `(x, y, weight)`.
        sample_weight: one number for each row; only their ratios matter.
        valid: `(x, y)`, `(x, y, weight)` or a DataLoader. The hardened network is scored on it,
            and the module ends in the state that scored best.
        loss: `loss(output, target)`, in place of the last layer's own. With weights it must give
            each row's loss.
        steps: by default from 400 to 20,000, growing with the rows, and at least two passes.
        batch_size: the most rows of a tensor that one process takes in a step.
        polish: whether to end with exact steps on the last layer's hard trees, which change what
            lowers the training loss and prune what does not. With `valid` they are undone if the
            score falls. With `loss`, or a frozen last layer, there are none.
        every: the steps between validations and checkpoints; by default a tenth of the run.
        checkpoint: a file for the run's state. If it exists, the run goes on from it.
        device: where to move the module and the batches; by default where the module is.
        distributed: whether all processes train together; by default, whether there is a process
            group or torchrun started this process.
        seed: decides the batches, noise and dropout. The global random state is left alone.
        progress: whether to show a bar on standard error.
    """
    _check_counts(steps=steps, batch_size=batch_size, every=every, seed=seed)
    avoid_lost_threads()
    device, dtype = _placement(module, device)
    group = ProcessGroup(launched_together() if distributed is None else distributed, device)
    with private_random_state(device), torch.enable_grad():
        settings = (int(batch_size), device, dtype, int(seed), group)
        data = as_batches(x, y, sample_weight, *settings)
        held_out = None if valid is None else as_batches(*_unpack_valid(valid), *settings)
        steps = group.leaders(int(steps or _default_steps(data)))
        every = int(every or math.ceil(steps / PAUSES))
        run = _Fit(module.to(device).train(), loss, data, held_out, steps, every)
        if checkpoint is not None:
            run.resume(Path(checkpoint))
        run.finish(progress, polish)
        if isinstance(x := data.sample.x, Tensor):
            rows, y = min(_RANGE_ROWS, _RANGE_NUMBERS // x[0].numel() + 1), data.sample.y
            is_index = y.dim() == 1 and not y.is_floating_point() and y.dtype != torch.bool
            batches = (batch.inputs for batch in data.some(rows))
            record(module, batches, int(y.max()) + 1 if is_index else 0)
    module.eval()
    return run.history


class _Fit:
    """One fit: the module, its data and how far it has come."""

    def __init__(
        self,
        module: nn.Module,
        loss: Loss | None,
        data: Batches,
        valid: Batches | None,
        steps: int,
        every: int,
    ) -> None:
        self.module, self.data, self.valid, self.group = module, data, valid, data.group
        self.steps, self.every = steps, every
        self.objective = WithLoss(module, loss)
        self.noise_seed = derive(data.seed, self.group.rank)
        reseed(self.noise_seed, data.device)
        self.criterion: TreeAttention | Loss = self._checked_head() if loss is None else loss
        self._prepare_module()
        self.trainer = Trainer(module, steps)
        self.history = self.trainer.history
        self.history.metric = metric(self.criterion)
        self.best: dict[str, Tensor] | None = None
        self.path: Path | None = None

    def resume(self, path: Path) -> None:
        """Goes on from the checkpoint if there is one, and keeps it up to date from now on."""
        self.path, self.settings = path, self._settings()
        saved = self.group.leaders(
            checkpoints.load(path, self.settings) if self.group.leads else None
        )
        if saved is None:
            self._save()  # so that a bad path fails before any time is spent
            return
        self.module.load_state_dict(saved["module"])
        self.trainer.optimizer.load_state_dict(saved["optimizer"])
        self.history = self.trainer.history = History(**saved["history"])
        self.best = saved["best"]

    def finish(self, progress: bool, polish: bool) -> None:
        start = len(self.history.loss)
        device = self.data.device

        def batches() -> Iterator[Batch]:
            for seed, batch in zip(count(self.noise_seed + start + 1), self.data.training(start)):
                reseed(seed, device)
                yield batch

        def loss_of(batch: Batch) -> Tensor:
            torch.clear_autocast_cache()  # under autocast, it holds the last step's weights
            return self.objective(*self._for_loss(batch))

        captures = device.type == "cuda" and self.group.size == 1 and can_capture(self.objective)
        with progress_bar(self.steps, progress and self.group.leads, done=start) as bar:
            self.trainer.run(
                loss_of,
                batches(),
                bar=bar,
                every=self.every,
                callback=self._pause,
                combine=partial(self.group.combine, self.module) if self.group.size > 1 else None,
                wrap=partial(CapturedStep, self.trainer, device) if captures else None,
            )
        if self.best is not None:
            self.module.load_state_dict(self.best)
        for part in self.module.modules():
            if isinstance(part, TreeAttention):
                part.widen()
        if polish and isinstance(self.criterion, TreeAttention) and can_polish(self.criterion):
            self._polish(self.criterion)

    def _polish(self, head: TreeAttention) -> None:
        """No checkpoint holds the result: a resumed run polishes again, to the same end."""
        unpolished = copy.deepcopy(head.state_dict())
        polish_head(self.module, head, self.data, math.ceil(self.steps * self.data.rows_per_batch))
        if self.valid is None:
            return
        score = self._score(self.valid)
        if self.history.unbeaten(score):
            self.history.polished_score = score
        else:
            head.load_state_dict(unpolished)

    def _score(self, rows: Batches) -> float:
        return hard_score(self.module, self.criterion, map(self._for_loss, rows.once()), self.group)

    def _checked_head(self) -> TreeAttention:
        head = self.objective.head(self.data.sample.map(lambda tensor: tensor[:2]).x)
        for rows in filter(None, (self.data, self.valid)):
            rows.expect(head)
        return head

    def _prepare_module(self) -> None:
        """Fits what is untrained to the data's scale, and tries the data before time is spent."""
        calibrate(self.module, self.data.sample.x)
        with torch.no_grad():
            self.module.eval()
            for rows in filter(None, (self.data, self.valid)):
                self.objective(*self._for_loss(rows.sample.map(lambda tensor: tensor[:2])))
            self.module.train()
        head = self.criterion
        if isinstance(head, TreeAttention) and head.leaf_kind == "values" and head.progress == 0:
            head.scale_to(self.data.targets)
        anneal(self.module, 0)
        self.group.follow([*self.module.parameters(), *self.module.buffers()])

    def _for_loss(self, batch: Batch) -> Batch:
        """A layer's own loss takes float64 targets, which keep their digits; torch's may not."""
        if self.objective.loss is None or not batch.y.is_floating_point():
            return batch
        return batch._replace(y=batch.y.to(self.data.dtype))

    def _pause(self, done: int) -> None:
        if self.valid is not None and self.history.validated(done, self._score(self.valid)):
            self.best = copy.deepcopy(self.module.state_dict())
        self._save()

    def _save(self) -> None:
        if self.path is not None and self.group.leads:
            state = {
                "module": self.module.state_dict(),
                "optimizer": self.trainer.optimizer.state_dict(),
                "history": asdict(self.history),
                "best": self.best,
            }
            checkpoints.save(self.path, self.settings, state)

    def _settings(self) -> dict[str, Any]:
        """What must stay the same for a resumed run to be the same run."""
        parameters = self.module.named_parameters()
        return {
            "module": [(name, list(p.shape), str(p.dtype)) for name, p in parameters],
            "loss": self.history.metric,
            "data": self.data.identity(),
            "valid": self.valid and (self.valid.identity(), self.every),
            "steps": self.steps,
            "batch_size": self.data.per_pass,
            "seed": self.data.seed,
            "processes": self.group.size,
        }


def _default_steps(data: Batches) -> int:
    if data.per_pass is None:
        raise ValueError("the DataLoader has no length, so steps must be given")
    steps = round(30 * math.sqrt(data.per_pass * data.rows_per_batch))
    return max(400, min(steps, 20_000), 2 * data.per_pass)


def _check_counts(**counts: int | None) -> None:
    for name, value in counts.items():
        least, optional = int(name != "seed"), name in ("steps", "every")
        if not ((value is None and optional) or (isinstance(value, Integral) and value >= least)):
            raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}")


def _placement(module: nn.Module, device: Any) -> tuple[torch.device, torch.dtype]:
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be a torch.nn.Module, but is a {type(module).__name__}")
    if isinstance(module, nn.parallel.DistributedDataParallel):
        raise ValueError(
            "fit shares the work itself: pass the module without DistributedDataParallel"
        )
    first = next((p for p in module.parameters() if p.requires_grad), None)
    if first is None:
        raise ValueError("module has no parameters to train")
    return own_device(ops.require_device(first.device if device is None else device)), first.dtype


def _unpack_valid(valid: Any) -> tuple[Any, ...]:
    """`(x, y, weight)`, where x alone stands for a DataLoader or a list of batches."""
    if hasattr(valid, "__array__") or (isinstance(valid, tuple) and len(valid) not in (2, 3)):
        raise ValueError("valid must be (x, y), (x, y, weight) or a DataLoader")
    pair = isinstance(valid, list) and len(valid) in (2, 3) and hasattr(valid[1], "__array__")
    return (*valid, None)[:3] if pair or isinstance(valid, tuple) else (valid, None, None)
