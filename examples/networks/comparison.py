"""What the examples share: the digits, and the comparison with an MLP of the same size."""

from typing import NamedTuple

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torch.nn.functional import cross_entropy

import treeattn


class Result(NamedTuple):
    soft: float  # accuracies on the held-out rows, in percent
    hard: float
    mlp: float
    nbytes: int  # of the whole hardened network
    mlp_nbytes: int

    def __str__(self):
        return (
            f"trees, soft      {self.soft:.1f}%\n"
            f"trees, hardened  {self.hard:.1f}%  {self.nbytes:,} bytes\n"
            f"MLP, hardened    {self.mlp:.1f}%  {self.mlp_nbytes:,} bytes"
        )


def digits():
    """Training images and labels, and held-out ones."""
    bundled = load_digits()
    images = torch.tensor(bundled.images[:, None] / 16, dtype=torch.float32)
    x, x_test, y, y_test = train_test_split(
        images, torch.tensor(bundled.target), test_size=0.4, random_state=0
    )
    return x, y, x_test, y_test


def compare(around, block, data, path=None, loss=None, **options):
    """Trains `around(block)` and the same network around an MLP. Each hardens into one Model."""
    x, y, x_test, y_test = data

    def accuracy(classes):
        return 100 * (torch.as_tensor(classes) == y_test).double().mean().item()

    network = around(block)
    treeattn.fit(network, x, y, loss=loss, **options)
    with torch.no_grad():
        soft = accuracy(torch.cat([network(rows).argmax(-1) for rows in x_test.split(1000)]))
    model = treeattn.harden(network)  # every layer, in integers
    if path:
        model.save(path)
        model = treeattn.Model.load(path)

    inputs, outputs = block[0].in_features, block[-1].out_features
    width = -(-treeattn.harden(block).nbytes // (inputs + outputs + 1))  # a byte for each weight
    rival = around(nn.Sequential(nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, outputs)))
    treeattn.fit(rival, x, y, loss=cross_entropy, **options)
    mlp = treeattn.harden(rival)
    hard, mlp_hard = (accuracy(each.predict(x_test.numpy())) for each in (model, mlp))
    return Result(soft, hard, mlp_hard, model.nbytes, mlp.nbytes)
