"""Trees as the head of a small convolutional network, shipped whole as conv_head.tam."""

import torch
from comparison import compare, digits
from torch import nn

from treeattn import Thresholds, TreeAttention


def network(head):
    return nn.Sequential(
        nn.Conv2d(1, 8, 3, stride=2, padding=1),
        nn.ReLU(),
        nn.Conv2d(8, 16, 3, padding=1),
        nn.ReLU(),
        nn.AdaptiveMaxPool2d(4),
        nn.Flatten(),
        head,
    )


def run(data, **options):
    head = nn.Sequential(
        nn.Linear(256, 16),
        Thresholds(16, 3),
        TreeAttention(16 * 3, 10, depth=3, trees=12, leaves="classes"),
    )
    return compare(network, head, data, **options)


if __name__ == "__main__":
    torch.manual_seed(0)
    result = run(digits(), path="conv_head.tam", steps=800, batch_size=64)
    print(result)
