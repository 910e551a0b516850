"""Signals and images: test accuracy, time to fit, and costs beside a small CNN's.

A result replaces only the one of the same data, contender, budget and seed.
"""

import argparse
import gzip
import json
import time
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import NamedTuple

import lightgbm
import numpy as np
import torch

from inference import cnn, firmware
from inference.mlp import onnx_session
from inference.timing import batch_ns, call_us
from record import add
from treeattn import ImageClassifier, Model, SignalClassifier

SIGNALS = ("har", "bearings", "engine", "spoken", "devices", "ecg")
IMAGES = ("mnist", "fashion")
FASHION = Path("/usr/share/datasets/fashion-mnist")  # Debian's dataset-fashion-mnist
CONTENDERS = {"treeattn": "auto", "trees alone": 0}  # their `projections`
CNN_SETTINGS = ((1, 0.0), (1, 0.1), (4, 0.0), (4, 0.1))  # segments and jitter
BANDS = 8
KEYS = ("data", "contender", "setting", "max_bytes", "seed")


class Data(NamedTuple):
    name: str
    x_train: np.ndarray
    y_train: np.ndarray
    x_test: np.ndarray
    y_test: np.ndarray
    groups_train: np.ndarray | None = None

    def points(self, predicted: np.ndarray) -> float:
        return round(100 * float(np.mean(predicted == self.y_test)), 2)


def load(folder: Path, name: str) -> Data:
    if name in SIGNALS:
        file = np.load(folder / f"series/{name}.npz")
        return Data(name, *map(file.get, Data._fields[1:]))
    if name == "mnist":
        arrays = [np.load(folder / "mnist.npz")[field] for field in Data._fields[1:5]]
    else:
        kinds = (("images-idx3", 16), ("labels-idx1", 8))  # and the bytes of their headers
        arrays = [
            np.frombuffer(
                gzip.decompress((FASHION / f"{part}-{kind}-ubyte.gz").read_bytes()),
                np.uint8,
                -1,
                skip,
            )
            for part, (kind, skip) in product(("train", "t10k"), kinds)
        ]
    return Data(name, *(a if at % 2 else a.reshape(-1, 28, 28) for at, a in enumerate(arrays)))


def model_path(options: argparse.Namespace, *case: object) -> Path:
    options.cache.mkdir(parents=True, exist_ok=True)
    return options.cache / f"{'-'.join(map(str, case))}.tam"


def own(data: Data, options: argparse.Namespace) -> Iterator[dict]:
    kind = ImageClassifier if data.name in IMAGES else SignalClassifier
    budgets = options.bytes or (4096, 16384)[: 1 + (data.name in IMAGES)]
    for contender, max_bytes, seed in product(options.contenders, budgets, options.seeds):
        estimator = kind(max_bytes, projections=CONTENDERS[contender], random_state=seed)
        start = time.perf_counter()
        model = estimator.fit(data.x_train, data.y_train, groups=data.groups_train).model_
        seconds = round(time.perf_counter() - start)
        model.save(model_path(options, data.name, contender, max_bytes, seed))
        yield {
            "contender": contender,
            "max_bytes": max_bytes,
            "seed": seed,
            "points": data.points(model.predict(data.x_test)),
            "design": estimator.design_,
            "bytes": model.nbytes,
            "seconds": seconds,
            "threads": torch.get_num_threads(),
            **firmware.measure_export(model, data.x_test),
            "estimate": model.costs()._asdict(),
        }


def features(X: np.ndarray) -> np.ndarray:
    """Six statistics and the power in some bands, of each channel."""
    X = X.astype(np.float32)
    power = np.abs(np.fft.rfft(X, axis=1)[:, 1:]) ** 2
    bands = [band.mean(1) for band in np.array_split(power, BANDS, 1)]
    changes = np.abs(np.diff(X, axis=1)).mean(1)
    return np.hstack([X.mean(1), X.std(1), *np.quantile(X, [0, 0.5, 1], 1), changes, *bands])


def rivals(data: Data, options: argparse.Namespace) -> Iterator[dict]:
    if data.name in IMAGES:
        return
    boosted = lightgbm.LGBMClassifier(n_jobs=1, verbose=-1).fit(features(data.x_train), data[2])
    yield {"contender": "features", "points": data.points(boosted.predict(features(data.x_test)))}
    for setting, seed in product(CNN_SETTINGS, options.seeds):
        network = cnn.train(data.x_train, data.y_train, *setting, seed)
        predicted = network(torch.tensor(data.x_test).float().transpose(1, 2)).argmax(1).numpy()
        points = data.points(predicted)
        yield {"contender": "CNN", "setting": list(setting), "seed": seed, "points": points}


def speed(data: Data, options: argparse.Namespace) -> Iterator[dict]:
    """Of the models that the part `treeattn` has kept. The CNN's windows come as it likes them."""
    if data.name in IMAGES:
        return
    network, rows = cnn.train(data.x_train, data.y_train, 1, 0.0, 0), data.x_test[:2048]
    x = np.ascontiguousarray(rows.transpose(0, 2, 1), np.float32)
    session = onnx_session(cnn.to_onnx(network, torch.tensor(x)))
    source = cnn.int8_source(network, rows.shape[1])
    costs = firmware.measure_source(source, rows.reshape(len(rows), -1))
    ways = [({"contender": "CNN's speed"} | costs, lambda x: session.run(None, {"x": x}), x)]
    for seed in options.seeds:
        model = Model.load(model_path(options, data.name, "treeattn", 4096, seed))
        case = {"contender": "treeattn's speed", "seed": seed}
        ways.append((case, lambda X, model=model: model.predict(X, threads=1), rows))
    for case, predict, given in ways:
        # Batches of 64 keep a CNN's maps in the cache, which one large batch does not.
        fastest = min(batch_ns(predict, given), round(call_us(predict, given, 64) * 1e3 / 64, 1))
        yield case | {"batch_ns": fastest, "one_us": call_us(predict, given)}


PARTS = {"treeattn": own, "rivals": rivals, "speed": speed}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="has series/NAME.npz and mnist.npz")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--cache", type=Path, default=Path("build/benchmarks"))
    parser.add_argument("--parts", nargs="+", default=list(PARTS), choices=PARTS)
    parser.add_argument("--names", nargs="+", default=SIGNALS + IMAGES, choices=SIGNALS + IMAGES)
    parser.add_argument("--contenders", nargs="+", default=list(CONTENDERS), choices=CONTENDERS)
    parser.add_argument("--bytes", nargs="+", type=int)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    options = parser.parse_args()
    for name, part in product(options.names, options.parts):
        for result in PARTS[part](load(options.data, name), options):
            print(json.dumps({"data": name} | result), flush=True)
            add(options.out, {"data": name} | result, KEYS)


if __name__ == "__main__":
    main()
