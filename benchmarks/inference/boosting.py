"""LightGBM models of a given accuracy, and the three runtimes that compile them."""

import os
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import lightgbm
import numpy as np
import onnxmltools
import tl2cgen
import treelite
from onnxmltools.convert.common.data_types import FloatTensorType

from inference import lleaves_compiler
from inference.cases import Case, Table
from inference.mlp import onnx_session
from inference.timing import Predict

# Leaves and learning rate. A high rate needs fewer trees, and a low one reaches further.
SETTINGS = ((4, 0.5), (8, 0.3), (16, 0.3), (31, 0.2), (31, 0.1), (63, 0.1), (127, 0.1))
WIDE_SETTINGS = ((16, 0.3), (31, 0.2), (63, 0.2))
SMALL = 6000  # nodes; beyond this, only the model with the shortest walks is compiled


@dataclass
class Boosted:
    name: str
    text: str
    curve: list[float]  # test points after each round
    steps: np.ndarray  # the nodes that a row visits, up to each round
    nodes: np.ndarray


def ladder(table: Table) -> list[Boosted]:
    settings = WIDE_SETTINGS if table.x_train.shape[1] > 100 else SETTINGS
    models = []
    for categories in (False, True) if table.categorical else (False,):
        for leaves, rate in settings:
            name = f"lightgbm-{leaves}-{rate}{'-categories' * categories}"
            models.append(table.cached(name, partial(train, table, name, leaves, rate, categories)))
    return models


def train(
    table: Table, name: str, leaves: int, rate: float, categories: bool, rounds: int | None = None
) -> Boosted:
    many, wide = table.n_classes > 2, table.x_train.shape[1] > 100
    parameters = {
        "objective": "l2" if table.regression else "multiclass" if many else "binary",
        "num_class": table.n_classes if many else 1,
        "num_leaves": leaves,
        "learning_rate": rate,
        "lambda_l2": 0.1,
        "max_delta_step": 0 if table.regression else 4,  # high rates diverge without it
        "metric": "None",
        "verbose": -1,
    } | ({"max_bin": 15, "feature_fraction": 0.3} if wide else {})
    rows = lightgbm.Dataset(
        table.x_train, table.y_train, categorical_feature=table.categorical if categories else []
    )
    curve = []

    def measure(output: np.ndarray, _: object) -> tuple[str, float, bool]:
        curve.append(table.points(table.decide(output - 0.5 * (table.n_classes == 2))))
        return "points", curve[-1], True

    booster = lightgbm.train(
        parameters,
        rows,
        rounds or (100 if wide else 150 if many else 600),
        valid_sets=[rows.create_valid(table.x_test, table.y_test)],
        feval=measure,
    )
    trees = [_counts(tree) for tree in booster.model_to_string().split("\nTree=")[1:]]
    totals = np.cumsum(np.reshape(trees, (booster.current_iteration(), -1, 2)).sum(axis=1), axis=0)
    steps, nodes = totals[:, 0] / len(table.x_train), totals[:, 1]
    return Boosted(name, booster.model_to_string(), curve[: len(totals)], steps, nodes)


def _counts(tree: str) -> tuple[int, int]:
    counts = tree.split("internal_count=")[1].split("\n")[0].split()
    return sum(map(int, counts)), len(counts)


def contenders(case: Case) -> list[tuple[Boosted, int]]:
    """The models of equal accuracy with the shortest walks, each with the rounds it needs."""
    models = ladder(case.table)
    needed = [(models[index], at + 1) for index, at in case.needed([m.curve for m in models])]
    needed.sort(key=lambda pair: pair[0].steps[pair[1] - 1])
    return [needed[0], *(pair for pair in needed[1:3] if pair[0].nodes[pair[1] - 1] < SMALL)]


def runtimes(table: Table, model: Boosted, rounds: int) -> dict[str, Predict]:
    folder = table.cache / model.name / str(rounds)
    if not (folder / "onnx").exists():
        folder.mkdir(parents=True, exist_ok=True)
        _build(table, lightgbm.Booster(model_str=model.text), rounds, folder)
    compiled, session = (
        lleaves_compiler.compiled(folder / "model.txt"),
        onnx_session((folder / "onnx").read_bytes()),
    )
    library, output = load_tl2cgen(folder / "tl2cgen.so"), [session.get_outputs()[0].name]
    return {
        "lleaves": lambda rows: table.decide(compiled.predict(rows, n_jobs=1)),
        "tl2cgen": lambda rows: table.decide(library(rows)),
        "onnxruntime": lambda rows: session.run(output, {"rows": rows})[0],
    }


def _build(table: Table, booster: lightgbm.Booster, rounds: int, folder: Path) -> None:
    booster.save_model(folder / "model.txt", num_iteration=rounds)
    lleaves_compiler.compiled(folder / "model.txt")
    trees = treelite.frontend.load_lightgbm_model(folder / "model.txt")
    build_tl2cgen(trees, table.x_train, folder / "tl2cgen.so")
    graph = onnxmltools.convert_lightgbm(
        lightgbm.Booster(model_file=folder / "model.txt"),
        initial_types=[("rows", FloatTensorType([None, table.x_train.shape[1]]))],
        zipmap=False,
    )
    graph.graph.output[0].type.tensor_type.shape.dim[0].dim_param = "rows"
    (folder / "onnx").write_bytes(graph.SerializeToString())


def build_tl2cgen(trees: treelite.Model, rows: np.ndarray, path: Path) -> None:
    """Compiles for this CPU, with each branch's likelihood taken from the rows."""
    notes = path.with_suffix(".json")
    tl2cgen.annotate_branch(trees, tl2cgen.DMatrix(rows[:5000]), notes, nthread=1)
    parameters = {"annotate_in": os.fspath(notes), "parallel_comp": trees.num_tree // 100}
    tl2cgen.export_lib(trees, "gcc", path, parameters, nthread=1, options=["-march=native"])


def load_tl2cgen(path: Path) -> Predict:
    predictor = tl2cgen.Predictor(path, nthread=1)
    return lambda rows: predictor.predict(tl2cgen.DMatrix(rows), pred_margin=True)
