"""Two tree layers in a row, trained together and shipped as stacked.tam."""

import torch
from comparison import compare, digits
from torch import nn

from treeattn import Thresholds, TreeAttention


def run(data, classes, between="values", **options):
    """The second layer compares the first one's values with thresholds, or reads its bits."""
    hidden, cuts = (16, 3) if between == "values" else (48, 1)
    layers = nn.Sequential(
        nn.Linear(data[0][0].numel(), 24),
        Thresholds(24, 3),
        TreeAttention(24 * 3, hidden, depth=3, trees=24, leaves=between),
        *([Thresholds(hidden, cuts)] if between == "values" else []),
        TreeAttention(hidden * cuts, classes, depth=3, trees=24, leaves="classes"),
    )
    return compare(lambda block: nn.Sequential(nn.Flatten(), block), layers, data, **options)


if __name__ == "__main__":
    torch.manual_seed(0)
    result = run(digits(), classes=10, path="stacked.tam", steps=800, batch_size=64)
    print(result)
