"""Trees as a hidden layer, trained on the network's own loss and shipped as hidden_layer.tam."""

import torch
from comparison import compare, digits
from torch import nn
from torch.nn.functional import cross_entropy

from treeattn import Thresholds, TreeAttention


def run(data, classes, **options):
    def network(hidden):
        return nn.Sequential(nn.Flatten(), hidden, nn.BatchNorm1d(16), nn.Linear(16, classes))

    hidden = nn.Sequential(
        nn.Linear(data[0][0].numel(), 24),
        Thresholds(24, 3),
        TreeAttention(24 * 3, 16, depth=3, trees=24, leaves="values"),
    )
    return compare(network, hidden, data, loss=cross_entropy, **options)


if __name__ == "__main__":
    torch.manual_seed(0)
    result = run(digits(), classes=10, path="hidden_layer.tam", steps=800, batch_size=64)
    print(result)
