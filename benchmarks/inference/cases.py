"""The tables, treeattn's models of them, and the rule for a rival of equal accuracy."""

import argparse
import pickle
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import r2_score

from treeattn import TreeAttentionClassifier, TreeAttentionRegressor
from treeattn.model import Model, to_rows, write_atomically

REGRESSIONS = ("california", "abalone", "winequality", "elevators", "kin8nm", "pol")
MAX_BYTES = {"letter": 4096, "magic": 4096, "adult": 4096, "mnist": 16384, "california": 4096}
TOLERANCE = 0.3  # points of accuracy, or hundredths of R2


@dataclass
class Table:
    name: str
    cache: Path
    frames: tuple[pd.DataFrame, pd.DataFrame]  # the training and test columns as they were read
    targets: tuple[np.ndarray, np.ndarray]

    def __post_init__(self) -> None:
        """Prepares what the rivals read: float32 rows with categories and classes as codes."""
        both = pd.concat(self.frames)
        self.categorical = [i for i, dtype in enumerate(both.dtypes) if dtype.kind not in "fiu"]
        for name in both.columns[self.categorical]:
            both[name] = pd.factorize(both[name], sort=True, use_na_sentinel=False)[0]
        rows = np.ascontiguousarray(both.to_numpy(np.float32))
        self.regression = self.name in REGRESSIONS
        y = np.concatenate(self.targets)
        y = y if self.regression else np.unique(y, return_inverse=True)[1]
        self.n_classes = 0 if self.regression else int(y.max()) + 1
        self.x_train, self.x_test = np.split(rows, [len(self.frames[0])])
        self.y_train, self.y_test = np.split(y, [len(self.frames[0])])

    def points(self, predicted: np.ndarray, truth: np.ndarray | None = None) -> float:
        truth = self.y_test if truth is None else truth
        score = r2_score(truth, predicted) if self.regression else np.mean(truth == predicted)
        return round(100 * float(score), 2)

    def decide(self, raw: np.ndarray) -> np.ndarray:
        """From a rival's raw scores to its classes or values."""
        raw = raw.reshape(len(raw), -1)
        if self.regression:
            return raw[:, 0]
        return raw[:, 0] > 0 if raw.shape[1] == 1 else raw.argmax(axis=1)

    def cached(self, name: str, make: Callable[[], Any]) -> Any:
        path = self.cache / f"{name}.pickle"
        if not path.exists():
            write_atomically(path, pickle.dumps(make()))
        return pickle.loads(path.read_bytes())


@dataclass
class Case:
    table: Table
    named: Model
    model: Model  # without its schema, so that like the rivals it takes codes and gives codes
    rows: np.ndarray
    points: float

    def describe(self) -> dict:
        return {
            "table": self.table.name,
            "bytes": self.model.nbytes,
            "trees": len(self.model.forest.trees),
            "nodes": self.model.n_nodes,
            "points": self.points,
        }

    def needed(self, curves: Sequence[Sequence[float]]) -> list[tuple[int, int]]:
        """For each curve that gets within the tolerance, its index and the first place where it
        does. If none does, the curve and place of the best score."""
        target = min(self.points - TOLERANCE, max(map(max, curves)))
        reached = [np.flatnonzero(np.array(curve) >= target) for curve in curves]
        return [(index, int(at[0])) for index, at in enumerate(reached) if len(at)]


def summary(ratios: list[float]) -> dict:
    mean = statistics.geometric_mean(ratios)
    return {"geometric_mean": round(mean, 2), "worst": round(min(ratios), 2)}


def parse_arguments(
    description: str, tables: Sequence[str] = (*MAX_BYTES,)
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help="has tables/NAME.{train,test}.csv.gz and mnist.npz")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument(
        "--cache", type=Path, default=Path("build/benchmarks"), help="keeps all trained models"
    )
    parser.add_argument("--tables", nargs="+", default=tables)
    return parser


def load_table(data: Path, name: str, cache: Path) -> Table:
    (cache / name).mkdir(parents=True, exist_ok=True)
    if name == "mnist":
        arrays = np.load(data / "mnist.npz")
        frames = [pd.DataFrame(arrays[f"x_{part}"].reshape(-1, 784)) for part in ("train", "test")]
        targets = [arrays["y_train"], arrays["y_test"]]
    else:
        frames = [pd.read_csv(data / f"tables/{name}.{part}.csv.gz") for part in ("train", "test")]
        targets = [frame.pop("target").to_numpy() for frame in frames]
    return Table(name, cache / name, (frames[0], frames[1]), (targets[0], targets[1]))


def cases(options: argparse.Namespace) -> Iterator[Case]:
    for name in options.tables:
        table = load_table(options.data, name, options.cache)
        yield fitted(table, max_bytes=MAX_BYTES[name])


def fitted(table: Table, **settings: int) -> Case:
    path = table.cache / f"treeattn-{'-'.join(f'{k}={v}' for k, v in settings.items())}.tam"
    if not path.exists():
        kind = TreeAttentionRegressor if table.regression else TreeAttentionClassifier
        kind(random_state=0, **settings).fit(table.frames[0], table.targets[0]).model_.save(path)
    model = Model.load(path)
    rows = np.ascontiguousarray(to_rows(table.frames[1], model.schema))
    points = table.points(model.predict(table.frames[1]), table.targets[1])
    return Case(table, model, Model(model.forest), rows, points)
