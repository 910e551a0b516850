"""Times whole hardened networks, beside the float network in torch and in onnxruntime.

Random weights cost what trained ones do. onnxruntime cannot run tree layers.
"""

import argparse
from itertools import pairwise
from pathlib import Path

import pandas as pd
import torch
from torch import nn

import treeattn
from inference.cnn import to_onnx
from inference.mlp import onnx_session
from inference.timing import batch_ns, call_us
from record import record
from treeattn import Thresholds, TreeAttention

ROWS = 2048


def mlp(*widths: int) -> nn.Sequential:
    pairs = pairwise(widths)
    return nn.Sequential(*(part for pair in pairs for part in (nn.Linear(*pair), nn.ReLU())))[:-1]


def trees(inputs: int, outputs: int, leaves: str) -> nn.Sequential:
    layer = TreeAttention(3 * inputs, outputs, depth=3, trees=24, leaves=leaves)
    return nn.Sequential(Thresholds(inputs, 3), layer)


def images(head: nn.Module) -> nn.Sequential:
    first, second = nn.Conv2d(1, 8, 3, 2, 1), nn.Conv2d(8, 16, 3, 1, 1)
    pool = nn.AdaptiveMaxPool2d(2)
    return nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), pool, nn.Flatten(), head)


def signals() -> nn.Sequential:
    first, second = nn.Conv1d(6, 16, 5, 2), nn.Conv1d(16, 24, 5)
    layers = (first, nn.BatchNorm1d(16), nn.ReLU(), nn.MaxPool1d(2), second, nn.ReLU())
    return nn.Sequential(*layers, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(24, 6))


CASES = {
    "MLP 16-64-26": ((16,), lambda: mlp(16, 64, 26)),
    "MLP 784-128-64-10": ((784,), lambda: mlp(784, 128, 64, 10)),
    "Conv1d on 6 x 128": ((6, 128), signals),
    "Conv2d on 28 x 28": ((1, 28, 28), lambda: images(nn.Linear(64, 10))),
    "Conv2d and trees": ((1, 28, 28), lambda: images(trees(64, 10, "classes"))),
    "Two tree layers": ((24,), lambda: trees(24, 16, "values") + trees(16, 26, "classes")),
}


def measure(network: nn.Module, x: torch.Tensor) -> dict[str, float]:
    model, rows = treeattn.harden(network.eval(), x, task="classes"), x.numpy()
    ways = {
        "model": (lambda rows: model.scores(rows, threads=1), rows),
        "operator": (model.to_torch(), x),
        "torch": (network, x),
    }
    if not any(isinstance(part, TreeAttention) for part in network.modules()):
        session = onnx_session(to_onnx(network, x))
        ways["onnxruntime"] = (lambda rows: session.run(None, {"x": rows}), rows)
    with torch.no_grad():
        times = {f"{way}_ns": batch_ns(*call) for way, call in ways.items()}
        return times | {f"{way}_one_us": call_us(*call) for way, call in ways.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default = Path("benchmarks/results/network_prediction.json")
    parser.add_argument("--out", type=Path, default=default)
    out = parser.parse_args().out
    torch.set_num_threads(1)
    torch.manual_seed(0)
    results = [
        {"case": name} | measure(make(), torch.randn(ROWS, *shape))
        for name, (shape, make) in CASES.items()
    ]
    record(out, results)
    print(pd.DataFrame(results).to_string(index=False))


if __name__ == "__main__":
    main()
