"""The mean step of a whole annealed run, with AdamW and the schedule, beside plain PyTorch's.

On a GPU, both sides replay their steps as CUDA graphs.
"""

import itertools
import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from unittest import mock

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

import treeattn
from training.measure import microseconds
from training.plain import Plain, compiled
from training.shapes import Shape
from treeattn import Codes, TreeAttention
from treeattn.train import capture
from treeattn.train.batches import Batch
from treeattn.train.trainer import Step, Trainer

STEPS = {"cpu": 2000, "cuda": 500}
POOL_ROWS = 4096  # that the batches of a run go round
FIT_ROWS = 16_000


def batches(shape: Shape, inputs: str, rows: int, device: str) -> list[Batch]:
    x, y = shape.data(max(rows, POOL_ROWS), inputs, device)
    whole, starts = Batch(x, y, None), range(0, len(y), rows)
    return [whole.map(lambda t, at=at: t[at : at + rows].detach()) for at in starts]


def loss_of(call: Callable[..., Tensor], beliefs: bool, batch: Batch) -> Tensor:
    return call(batch.x.detach().requires_grad_() if beliefs else batch.x, batch.y)


def wrapper(trainer: Trainer, device: str) -> Callable[[Step], Step]:
    on_gpu = partial(capture.CapturedStep, trainer, torch.device(device))
    return on_gpu if device == "cuda" else lambda step: step


def own_run(layer: TreeAttention, pool: list[Batch], beliefs: bool, device: str) -> tuple:
    """The mean microseconds of a step, and how many steps each size of shortlist had."""
    trainer, sizes = Trainer(layer, STEPS[device]), Counter()

    def counted() -> Iterator[Batch]:
        for batch in itertools.cycle(pool):
            sizes[0 if layer.shortlist is None else layer.shortlist.shape[-1]] += 1
            yield batch

    clock = time.process_time if device == "cpu" else time.perf_counter
    start = clock()
    trainer.run(partial(loss_of, layer.loss, beliefs), counted(), wrap=wrapper(trainer, device))
    return round((clock() - start) / trainer.steps * 1e6, 1), sizes


def plain_step(plain: Plain, batch: Batch, beliefs: bool, device: str, compiles: bool) -> float:
    """Its time does not depend on the values, since it flushes subnormal numbers."""
    trainer, batch = Trainer(plain, 1), batch._replace(x=Plain.prepared(batch.x))
    call = compiled(plain.loss) if compiles else plain.loss

    def step(batch: Batch) -> Tensor:
        trainer.optimizer.zero_grad()
        x = batch.x if beliefs else batch.x[..., :1].expand(-1, -1, 2)
        (loss := loss_of(call, beliefs, batch._replace(x=x))).backward()
        trainer.optimizer.step()
        return loss.detach()

    batch = batch if beliefs else batch._replace(x=batch.x[..., :1])
    take, repeats = wrapper(trainer, device)(step), 1 if device == "cpu" else 8

    def run() -> None:
        for _ in range(repeats):
            trainer.set_progress(0.5)
            take(batch)

    torch.set_flush_denormal(True)
    try:
        return round(microseconds(run, device) / repeats, 1)
    finally:
        torch.set_flush_denormal(False)


def launches(layer: TreeAttention, batch: Batch, beliefs: bool, size: int) -> int:
    """Of the loss and its backward pass, on a GPU."""
    layer.shortlist = layer.select.topk(size).indices.int() if size else None
    with Trainer(layer, 1).shortlists.compact(), profile(activities=[ProfilerActivity.CUDA]) as p:
        layer.zero_grad()
        loss_of(layer.loss, beliefs, batch).backward()
        torch.cuda.synchronize()
    return sum(event.device_type == torch.autograd.DeviceType.CUDA for event in p.events())


def compare(shape: Shape, inputs: str, rows: int, device: str) -> dict:
    """`listed` is the rival with shortlists of the same sizes, for as many steps each."""
    pool, beliefs = batches(shape, inputs, rows, device), inputs == "beliefs"
    fresh, layer = shape.layer(device), shape.layer(device)
    ours, sizes = own_run(layer, pool, beliefs, device)

    def rival(size: int) -> float:
        forms = itertools.product((False, True)[: 1 + (size > 0)], (False, True))
        return min(
            plain_step(Plain.like(fresh, size, bagged), pool[0], beliefs, device, compiles)
            for bagged, compiles in forms
        )

    dense = rival(0)
    case = {"inputs": inputs, "rows": rows, "steps": dict(sizes), "ours": ours, "dense": dense}
    case["ratio"] = round(dense / ours, 2)
    if device == "cuda":
        return case | {"launches": {n: launches(layer, pool[0], beliefs, n) for n in sizes}}
    listed = sum(n * (rival(size) if size else dense) for size, n in sizes.items()) / sizes.total()
    return case | {"listed": round(listed, 1), "listed_ratio": round(listed / ours, 2)}


def whole_fit(shape: Shape, device: str) -> dict:
    """Seconds of `treeattn.fit` with its defaults; on a GPU, also without its graphs."""
    x, y = shape.data(FIT_ROWS, "certain", device)

    def seconds() -> float:
        layer, start = shape.layer(device), time.perf_counter()
        treeattn.fit(layer, x, y, progress=False)
        return round(time.perf_counter() - start, 2)

    case = {"inputs": "codes" if isinstance(x, Codes) else "bits", "seconds": seconds()}
    if device == "cuda":
        with mock.patch("treeattn.train.fit.can_capture", return_value=False):
            case["without_graphs"] = seconds()
    return case
