"""Run by torchrun for test_distributed.py: each process saves what it computed."""

import os
import sys
from contextlib import suppress
from pathlib import Path

import torch
from torch import nn
from torch.nn.functional import cross_entropy, nll_loss
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import treeattn


def data():
    x = torch.randn(200, 3, generator=torch.Generator().manual_seed(0))
    return x, (x[:, 0] > 0) + 2 * (x[:, 1] > 0)


def network(seed):
    torch.manual_seed(seed)
    tree = treeattn.TreeAttention(12, 4, depth=2, trees=3, leaves="classes")
    return nn.Sequential(nn.Linear(3, 4), treeattn.Thresholds(4, 3), tree)


def gradients(x, y, progress, own_loss, seed=0, wrap=lambda module: module):
    module = network(seed)
    treeattn.anneal(module, progress)
    wrapped = wrap(treeattn.WithLoss(module) if own_loss else module)
    for _ in range(2):  # DistributedDataParallel regroups after its first step
        module.zero_grad()
        (wrapped(x, y) if own_loss else nll_loss(wrapped(x), y)).backward()
    return [parameter.grad for parameter in module.parameters()]


def plain_fit(seed, **options):
    """On a loss that is a mean over the rows, so that the number of processes cannot matter."""
    torch.manual_seed(seed)
    layer, (x, y) = treeattn.TreeAttention(3, 4, depth=2, leaves="classes").double(), data()
    history = treeattn.fit(layer, x > 0, y, loss=nll_loss, steps=10, progress=False, **options)
    return layer.state_dict(), history.loss


def resumed(seed, path):
    calls = []

    def loss(out, y):
        calls.append(out.requires_grad)
        if out.requires_grad and sum(calls) == 8:
            raise KeyboardInterrupt
        return cross_entropy(out, y)

    histories, states = [], []
    for checkpoint in (path, path, None):
        module = network(seed).insert(0, nn.Dropout())
        with suppress(KeyboardInterrupt):
            options = {"steps": 12, "every": 5, "batch_size": 32, "checkpoint": checkpoint}
            histories.append(treeattn.fit(module, *data(), loss=loss, **options).loss)
            states.append(module.state_dict())
    return histories, states


def main(folder):
    rank, (x, y), results = int(os.environ["RANK"]), data(), {}
    results["plain"] = plain_fit(rank, batch_size=20)
    results["alone"] = plain_fit(0, batch_size=40, distributed=False) if rank else None
    rows = TensorDataset(x, y)
    loader = DataLoader(rows, 50, sampler=DistributedSampler(rows))
    for name, source, valid in (("tensors", (x, y), (x, y)), ("loader", (loader,), loader)):
        module = network(rank)
        history = treeattn.fit(module, *source, valid=valid, steps=120, progress=False)
        model = treeattn.harden(module)
        accuracy = float((model.predict(x.numpy()) == y.numpy()).mean())
        score = history.polished_score or max(history.valid_scores)
        results[name] = (model.to_bytes(), history.loss, score, accuracy)
    results["resumed"] = resumed(rank, folder / "run.pt")
    for case in ((1, False), (1, True), (0.6, True)):
        results[case] = gradients(x[rank::2], y[rank::2], *case, rank, DistributedDataParallel)
    torch.save(results, folder / f"{rank}.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
