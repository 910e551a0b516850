"""Test accuracy against bytes for treeattn and its rivals, what trees reach alone, and scaling.

Each part has a JSON file, which is rewritten after every fit. A result replaces only the one of the
same table, budget and seed, so the benchmark can be run piece by piece. figures.py draws it.
"""

import argparse
import json
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from itertools import product
from pathlib import Path
from unittest import mock

import numpy as np
import torch

import treeattn
from inference.cases import REGRESSIONS, Table, load_table
from record import add
from training.measure import status_bytes
from treeattn.model import Forest, nbytes
from treeattn.tabular.descent import DescentLearner
from treeattn.tabular.search import Search

TABLES = (
    *("letter", "pendigits", "optdigits", "segment", "crop", "shuttle", "connect4", "nursery"),
    *("magic", "adult", "phoneme", "spambase", "mushroom", *REGRESSIONS, "mnist"),
)
BUDGETS = (1024, 4096, 16384, 0)  # 0 is none
SCALING_ROWS, SCALING_COLUMNS = (200, 100_000, 1_000_000), 50
KEYS = ("table", "rival", "variant", "rows", "max_bytes", "seed")


# The estimator's options, and whether trees by descent are the only learner.
VARIANTS = {
    "trees alone": ({"projections": 0}, False),
    "descent alone": ({}, True),
    "descent without projections": ({"projections": 0}, True),
}


def descent_alone(search: Search) -> None:
    search.trials.append(DescentLearner(search.bench).best())


def timed_fit(estimator: treeattn.TreeAttentionClassifier, x: object, y: np.ndarray) -> dict:
    wall, cpu = time.perf_counter(), time.process_time()
    estimator.fit(x, y)
    return {
        "bytes": estimator.model_.nbytes,
        "seconds": round(time.perf_counter() - wall, 1),
        "cpu_seconds": round(time.process_time() - cpu, 1),
        "threads": torch.get_num_threads(),
    }


def fitted(table: Table, max_bytes: int, seed: int, **options) -> dict:
    kind = treeattn.TreeAttentionRegressor if table.regression else treeattn.TreeAttentionClassifier
    estimator = kind(max_bytes or None, random_state=seed, **options)
    costs = timed_fit(estimator, table.frames[0], table.targets[0])
    points = table.points(estimator.predict(table.frames[1]), table.targets[1])
    design = {"design": estimator.design_, "ramp_share": ramp_share(estimator.model_.forest)}
    return {"max_bytes": max_bytes, "seed": seed, "points": points} | design | costs


def ramp_share(forest: Forest) -> float:
    """Of the bytes, what leaving the ramps out would save."""
    return round(1 - nbytes(replace(forest, ramps=None)) / nbytes(forest), 2)


def own(table: Table, options: argparse.Namespace) -> Iterator[dict]:
    for max_bytes, seed in product(options.bytes or BUDGETS, options.seeds):
        yield fitted(table, max_bytes, seed)


def ablation(table: Table, options: argparse.Namespace) -> Iterator[dict]:
    for max_bytes, seed, variant in product(options.bytes or [4096], options.seeds, VARIANTS):
        settings, alone = VARIANTS[variant]
        learners = descent_alone if alone else Search._try_learners
        with mock.patch.object(Search, "_try_learners", learners):
            result = fitted(table, max_bytes, seed, **settings)
        yield {"variant": variant} | result


def others(table: Table, _: argparse.Namespace) -> Iterator[dict]:
    import rivals  # only this part needs their packages

    for name, contender in rivals.contenders(table).items():
        start = time.process_time()
        results = rivals.tuned(table, *contender)
        seconds = round(time.process_time() - start, 1)
        yield from ({"rival": name} | entry | {"tuning_cpu_seconds": seconds} for entry in results)
    yield {"rival": "default LightGBM", "max_bytes": 0} | rivals.default_lightgbm(table)


def synthetic_fit(rows: int) -> dict:
    """A fit with no budget. The peak is the whole process's, with the table and torch."""
    random = np.random.default_rng(0)
    x = random.standard_normal((10_000 + rows, SCALING_COLUMNS), np.float32)
    signal = x[:, 0] * x[:, 1] + np.sin(2 * x[:, 2]) + x[:, 3:8].sum(1) / 2
    y = signal + random.normal(0, 0.3, len(x)) > 0
    estimator = treeattn.TreeAttentionClassifier(random_state=0)
    costs = timed_fit(estimator, x[10_000:], y[10_000:])
    points = round(100 * estimator.score(x[:10_000], y[:10_000]), 2)
    return {"rows": rows, "points": points, "peak_bytes": status_bytes("VmHWM")} | costs


def scaling(options: argparse.Namespace) -> Iterator[dict]:
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as fresh:
        for rows in options.rows:
            yield fresh.submit(synthetic_fit, rows).result()


PARTS = {"treeattn": own, "rivals": others, "ablation": ablation}


def results_of(part: str, options: argparse.Namespace) -> Iterator[dict]:
    if part == "scaling":
        yield from scaling(options)
        return
    for name in options.tables:
        table = load_table(options.data, name, options.cache)
        yield from ({"table": name} | result for result in PARTS[part](table, options))


def main() -> None:
    parts = [*PARTS, "scaling"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="has tables/NAME.{train,test}.csv.gz and mnist.npz")
    parser.add_argument("--out", type=Path, default=Path(__file__).with_name("results"))
    parser.add_argument("--cache", type=Path, default=Path("build/benchmarks"))
    parser.add_argument("--parts", nargs="+", default=parts, choices=parts)
    parser.add_argument("--tables", nargs="+", default=TABLES, choices=TABLES)
    parser.add_argument("--bytes", nargs="+", type=int, help="treeattn's budgets; 0 is none")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--rows", nargs="+", type=int, default=SCALING_ROWS, help="for scaling")
    options = parser.parse_args()
    for part in options.parts:
        for result in results_of(part, options):
            print(json.dumps(result), flush=True)
            add(options.out / f"accuracy_{part}.json", result, KEYS)


if __name__ == "__main__":
    main()
