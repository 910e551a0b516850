from dataclasses import replace

import numpy as np
import pytest

from circuits import abc_proves, write_pla
from forests import random_forest
from treeattn.io.function import all_rows
from treeattn.model import Column, Conditions, Model, Schema, Task, project
from treeattn.model.export.aiger import count_gates

ROWS = all_rows(7)
COLUMNS = tuple(Column(f"in {k}\n") for k in range(7))


def bit_model(seed=0, task=Task.BITS, outputs=3, beliefs=True, **shape):
    """A random model, with its thresholds and scores centred on `ROWS`."""
    forest = random_forest(seed, task=task, columns=7, outputs=outputs, **shape)
    feature = forest.conditions.feature
    value = np.full(len(feature), 0.5, "f4")
    if forest.projection is not None:
        projected = project(forest.projection, ROWS.astype("f4"))
        for index in np.flatnonzero(feature >= 7):
            value[index] = projected[index, feature[index] - 7]
    zeros = np.zeros(len(feature), "u1")
    forest = replace(forest, conditions=Conditions(feature, zeros, value, zeros == 1))
    middle = np.floor(Model(forest).scores(ROWS).mean(axis=0)).astype(np.int32)
    names = ("y",) if task is Task.CLASSES else tuple(f"y{j}" for j in range(outputs))
    schema = Schema(COLUMNS, names, beliefs=beliefs)
    return Model(replace(forest, bias=forest.bias - middle), schema)


@pytest.mark.parametrize(
    "shape",
    [
        {"trees": 1, "depth": 6, "bits": 1, "prune": 0.2, "ragged": True},
        {"trees": 1, "depth": 4, "bits": 5},
        {"trees": 9, "ragged": True},
        {"trees": 3, "bits": 16},
        {"trees": 2, "depth": 0},
        {"projections": 3, "style": "grid"},
        {"projections": 3, "style": "wild"},
        {"task": Task.CLASSES, "outputs": 1},
        {"task": Task.CLASSES, "outputs": 2},
    ],
    ids=str,
)
def test_the_circuit_is_the_model(tool, tmp_path, shape):
    model = bit_model(**shape)
    table = write_pla(tmp_path / "f.pla", ROWS, model.predict(ROWS).reshape(len(ROWS), -1))
    assert abc_proves(tool("berkeley-abc"), model, table, tmp_path)


def test_one_wrong_bit_fails_the_proof(tool, tmp_path):
    model = bit_model()
    outputs = model.predict(ROWS)
    outputs[77, 1] ^= True
    table = write_pla(tmp_path / "f.pla", ROWS, outputs)
    assert not abc_proves(tool("berkeley-abc"), model, table, tmp_path)


def test_the_file_counts_its_gates_and_names_its_wires(tmp_path):
    model = bit_model()
    model.export(tmp_path / "m.aig")
    data = (tmp_path / "m.aig").read_bytes()
    gates = count_gates(model.forest)
    assert data.startswith(f"aig {7 + gates} 7 0 3 {gates}\n".encode())
    assert data.endswith(b"i5 in_5\ni6 in_6\no0 y0\no1 y1\no2 y2\n")


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: Model(random_forest(task=Task.BITS)), r"column 'x\d' is not read as a bit"),
        (lambda: bit_model(task=Task.VALUES), "real values"),
        (lambda: bit_model(task=Task.CLASSES), "3 classes"),
        (lambda: bit_model(projections=2, beliefs=False), "projects its columns as numbers"),
    ],
)
def test_other_models_are_refused(tmp_path, build, cause):
    with pytest.raises(ValueError, match=cause):
        build().export(tmp_path / "m.aig")
    assert not list(tmp_path.iterdir())
