"""What the two examples share: the digits, and the comparison with an MLP of the same size."""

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
    nbytes: int  # of the hardened block
    mlp_weights: int

    def __str__(self):
        return (
            f"trees, soft      {self.soft:.1f}%\n"
            f"trees, hardened  {self.hard:.1f}%  {self.nbytes:,} bytes\n"
            f"MLP              {self.mlp:.1f}%  {self.mlp_weights:,} weights"
        )


def digits():
    """Training images and labels, and held-out ones."""
    bundled = load_digits()
    images = torch.tensor(bundled.images[:, None] / 16, dtype=torch.float32)
    x, x_test, y, y_test = train_test_split(
        images, torch.tensor(bundled.target), test_size=0.4, random_state=0
    )
    return x, y, x_test, y_test


def compare(around, block, data, loss=None, **options):
    """Trains `around(block)`, hardens it, and trains the same network around an MLP."""
    x, y, x_test, y_test = data

    @torch.no_grad()
    def accuracy(network):
        classes = torch.cat([network(rows).argmax(-1) for rows in x_test.split(1000)])
        return 100 * (classes == y_test).double().mean().item()

    network = around(block)
    treeattn.fit(network, x, y, loss=loss, **options)
    model = treeattn.harden(block)  # Linear, Thresholds and trees, in integers
    soft, hard = accuracy(network), accuracy(treeattn.harden_network(network))

    inputs, outputs = block[0].in_features, block[-1].out_features
    width = -(-model.nbytes // (inputs + outputs + 1))  # at one byte for each weight
    mlp = nn.Sequential(nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, outputs))
    rival = around(mlp)
    treeattn.fit(rival, x, y, loss=cross_entropy, **options)
    weights = sum(parameter.numel() for parameter in mlp.parameters())
    return Result(soft, hard, accuracy(rival), model.nbytes, weights)
