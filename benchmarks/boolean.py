"""Learns Boolean functions with default settings, beside CART, LightGBM and ABC's own synthesis.

DATA holds the folders truth/ (*.truth), pla/ (*.pla) and iwls2020/ (*.{train,valid,test}.pla.gz).
"""

import argparse
import re
import subprocess
import time
import warnings
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from lightgbm import LGBMClassifier
from sklearn.tree import DecisionTreeClassifier

from record import record
from treeattn import Model, fit_function, read_function
from treeattn.io.function import BooleanFunction, all_rows
from treeattn.model import Forest, Task, Tree
from treeattn.model.export.aiger import count_gates
from treeattn.model.forest import above

MAX_GATES = 5000  # the limit of the IWLS 2020 contest
OPTIMISE = "strash; ifraig; dc2; dc2; resub -K 8 -N 2; dc2; resub -K 10 -N 2; dc2"
ABC_STARTS = ("sop; fx", "muxes", "strash")  # from a table's BDD; the best of them counts


def abc(script: str, model: Model | None = None) -> str:
    """What ABC says. The model is the file m.aig."""
    with TemporaryDirectory() as folder:
        if model is not None:
            model.export(Path(folder) / "m.aig")
        command = ["berkeley-abc", "-q", script]
        return subprocess.check_output(command, cwd=folder, text=True)


def optimised_gates(start: str = "read m.aig", model: Model | None = None) -> int:
    said = abc(f"{start}; {OPTIMISE}; print_stats", model)
    if not (found := re.search(r"and =\s*(\d+)", said)):
        raise RuntimeError(f"ABC failed: {said}")
    return int(found[1])


def cart(function: BooleanFunction) -> Model:
    """scikit-learn's unpruned tree for all the outputs, as a Model."""
    x, y = function.inputs, function.outputs
    fitted = DecisionTreeClassifier(random_state=0).fit(x, y)
    tree = fitted.tree_
    inner = tree.children_left >= 0
    index = np.where(inner, inner.cumsum() - 1, -(~inner).cumsum()).astype(np.int32)
    children = index[np.stack([tree.children_left, tree.children_right], 1)[inner]]
    slots = tree.feature[inner, None].astype(np.int32)
    leaves = np.zeros((tree.n_leaves, y.shape[1]), np.int32)
    leaves[~index[fitted.apply(x)]] = fitted.predict(x).reshape(y.shape)
    trees = (Tree(children, slots, slots < 0, slots >= 0, leaves),)
    conditions = above(np.arange(x.shape[1]), np.full(x.shape[1], 0.5))
    zeros = np.zeros(y.shape[1])
    scoring = zeros.astype(np.int32), zeros.astype(np.float32) + 1, zeros
    return Model(Forest(Task.BITS, x.shape[1], conditions, trees, *scoring))


def learn(name: str, function: BooleanFunction, **settings: int) -> tuple[Model, dict]:
    start = time.process_time()
    fitted = fit_function(function, **settings)
    seconds, model = time.process_time() - start, fitted.model
    return model, {
        "name": name,
        "inputs": function.shape[0],
        "outputs": function.shape[1],
        "cpu_seconds": round(seconds, 1),
        "descent_accuracy": fitted.stages[0].accuracy,
        "rows_wrong": function.rows_wrong(model.predict(function.inputs)),
        "nodes": model.n_nodes,
        "literals": fitted.stages[-1].literals,
        "bytes": model.nbytes,
        "gates": count_gates(model.forest),
        "method": fitted.method,
        "stages": [asdict(stage) for stage in fitted.stages],
    }


def truth(data: Path) -> Iterator[dict]:
    for path in files(data, "truth/*.truth"):
        function, table = read_function(path), f'read_truth -xf "{path.resolve()}"'
        model, entry = learn(path.stem, function)
        rival = cart(function)
        yield entry | {
            "proved": "Networks are equivalent" in abc(f"{table}; cec -n m.aig", model),
            "optimised_gates": optimised_gates(model=model),
            "cart_rows_wrong": function.rows_wrong(rival.predict(function.inputs)),
            "cart_nodes": rival.n_nodes,
            "cart_optimised_gates": optimised_gates(model=rival),
            "abc_gates": min(optimised_gates(f"{table}; collapse; {way}") for way in ABC_STARTS),
        }


def pla(data: Path) -> Iterator[dict]:
    for path in files(data, "pla/*.pla"):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            function = read_function(path)
        if function.shape[0] <= 16:
            yield learn(path.stem, function)[1]


def random(_: Path) -> Iterator[dict]:
    for n_inputs in range(4, 11):
        for seed in range(10):
            y = np.random.default_rng([n_inputs, seed]).integers(2, size=(2**n_inputs, 4))
            function = BooleanFunction.from_arrays(all_rows(n_inputs), y)
            yield learn(f"seed {seed}", function, seed=seed)[1]


def iwls2020(data: Path) -> Iterator[dict]:
    for path in files(data, "iwls2020/*.train.pla.gz"):
        name = path.name.split(".")[0]
        given = read_function([path, path.with_name(f"{name}.valid.pla.gz")])
        model, entry = learn(name, given, max_gates=MAX_GATES)
        rival = cart(given)
        boosted = LGBMClassifier(n_jobs=1, verbose=-1).fit(given.inputs, given.outputs[:, 0])
        test = read_function(path.with_name(f"{name}.test.pla.gz"))
        yield entry | {
            "test_accuracy": test.accuracy(model.predict(test.inputs)),
            "optimised_gates": optimised_gates(model=model),
            "cart_accuracy": test.accuracy(rival.predict(test.inputs)),
            "cart_optimised_gates": optimised_gates(model=rival),
            "lightgbm_accuracy": test.accuracy(boosted.predict(test.inputs)),
        }


def files(data: Path, pattern: str) -> list[Path]:
    if not (found := sorted(data.glob(pattern))):
        raise SystemExit(f"{data} holds no {pattern}")
    return found


def main() -> None:
    parts = {part.__name__: part for part in (truth, pla, random, iwls2020)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--out", type=Path, default=Path("benchmarks/results"), help="a folder")
    arguments = parser.parse_args()
    for name in arguments.parts:
        entries = list(parts[name](arguments.data))
        record(arguments.out / f"boolean_{name}.json", entries)
        table = pd.DataFrame(entries).drop(columns="stages").set_index("name")
        totals = table.drop(columns="method").agg(["sum", "mean", "max"])
        print(name, table.round(4).to_string(), totals.round(4).to_string(), sep="\n\n", flush=True)


if __name__ == "__main__":
    main()
