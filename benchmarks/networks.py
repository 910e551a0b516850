"""Trees inside a network, soft and hardened, beside an MLP of the same size.

It runs examples/networks on the bundled digits, and with --data on letter and MNIST.
"""

import argparse
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from record import record

sys.path.insert(0, str(Path(__file__).parents[1] / "examples" / "networks"))

import conv_head
import hidden_layer
import stacked
from comparison import digits


def mnist(folder):
    arrays = np.load(folder / "mnist.npz")
    for part in ("train", "test"):
        yield torch.tensor(arrays[f"x_{part}"]).reshape(-1, 1, 28, 28) / 255
        yield torch.tensor(arrays[f"y_{part}"]).long()


def letter(folder):
    train, test = (pd.read_csv(folder / f"tables/letter.{p}.csv.gz") for p in ("train", "test"))
    columns = train.drop(columns="target")
    for table in (train, test):
        x = (table[columns.columns] - columns.mean()) / columns.std()
        yield torch.tensor(x.to_numpy(np.float32))
        yield torch.tensor(np.searchsorted(np.unique(train["target"]), table["target"]))


def cases(folder):
    short = {"steps": 800, "batch_size": 64}
    yield "head, digits", partial(conv_head.run, digits(), **short)
    yield "hidden layer, digits", partial(hidden_layer.run, digits(), 10, **short)
    yield "stacked, digits", partial(stacked.run, digits(), 10, **short)
    if folder:
        yield "head, MNIST", partial(conv_head.run, [*mnist(folder)], steps=4000, batch_size=64)
        yield "hidden layer, letter", partial(hidden_layer.run, [*letter(folder)], 26)
        for between in ("values", "bits"):
            run = partial(stacked.run, [*letter(folder)], 26, between)
            yield f"stacked on {between}, letter", run


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="holds mnist.npz and tables/letter.*.csv.gz")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("benchmarks/results/networks.json"))
    arguments = parser.parse_args()
    results = []
    for name, run in cases(arguments.data):
        for seed in range(arguments.seeds):
            torch.manual_seed(seed)
            results.append({"case": name, "seed": seed, **run(seed=seed, progress=False)._asdict()})
    record(arguments.out, results)
    print(pd.DataFrame(results).drop(columns="seed").groupby("case", sort=False).mean().round(1))


if __name__ == "__main__":
    main()
