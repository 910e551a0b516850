"""Model as its user meets it: labels, probabilities, tables and files."""

import copy
import dataclasses
import os
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.special import expit, softmax

from forests import plain_scores, random_forest, random_rows
from treeattn.model import Column, Model, Schema, Task, to_rows

NAN = np.nan
FOREST = random_forest(columns=3, trees=20)
ROWS = random_rows(FOREST, 50)
COLUMNS = (Column("age"), Column("colour", ("red", "007", "größe")), Column("code", (3, 7, 42)))
SCHEMA = Schema(COLUMNS, ("y",), ("a", "b", "c"), named=True)
TABLE = {"age": [1.5, None, 3, 4], "colour": ["007", "red", None, "new"], "code": [42, 3, 8, None]}
ENCODED = np.array([[1.5, 1, 2], [NAN, 0, 0], [3, NAN, NAN], [4, NAN, NAN]], np.float32)


@pytest.mark.parametrize("labels", [(3, 7, 42), ("007", "7", "=1+1"), (0.5, "a", True)])
def test_labels_come_back_as_they_were_given(labels, tmp_path):
    schema = Schema(tuple(map(Column, "abc")), ("y",), labels)
    Model(FOREST, schema).save(tmp_path / "m")
    predicted = Model.load(tmp_path / "m").predict(ROWS).tolist()
    expected = [labels[best] for best in plain_scores(FOREST, ROWS).argmax(axis=1)]
    assert list(map(repr, predicted)) == list(map(repr, expected))


@pytest.mark.parametrize("outputs", [1, 4])
@pytest.mark.parametrize("task", Task)
def test_scores_become_predictions_and_probabilities(task, outputs):
    forest = random_forest(task=task, columns=3, outputs=outputs)
    model, scores = Model(forest), plain_scores(forest, ROWS)
    real = forest.origin + forest.unit.astype(np.float64) * scores
    if task is Task.VALUES:
        assert_array_equal(model.predict(ROWS), real.squeeze())
        with pytest.raises(ValueError, match="no probabilities"):
            model.predict_proba(ROWS)
    elif task is Task.BITS:
        assert_array_equal(model.predict(ROWS), scores > 0, strict=True)
        assert_allclose(model.predict_proba(ROWS), expit(real))
    else:
        expected = softmax(real, axis=1) if outputs > 1 else expit(real * [-1, 1])
        assert_allclose(model.predict_proba(ROWS), expected)
        assert_array_equal(model.predict(ROWS), expected.argmax(axis=1))
    assert len(model.predict(ROWS[:0])) == 0


def test_the_layout_of_an_array_does_not_matter():
    model, frozen = Model(FOREST), ROWS.copy()
    frozen.flags.writeable = False
    unaligned = np.frombuffer(b"\0" + ROWS.tobytes(), np.float32, offset=1).reshape(ROWS.shape)
    strided = np.repeat(ROWS, 2, axis=1)[:, ::2]
    for X in (
        np.asfortranarray(ROWS),
        strided,
        frozen,
        unaligned,
        ROWS.astype(">f8"),
        ROWS.tolist(),
    ):
        assert_array_equal(model.scores(X), plain_scores(FOREST, ROWS))


@pytest.mark.parametrize(
    "table",
    [
        TABLE,
        pd.DataFrame(TABLE),
        pd.DataFrame(TABLE).convert_dtypes(),
        pd.DataFrame(TABLE).astype({"colour": "category", "code": "category"}),
        pd.DataFrame(TABLE)[["code", "age", "colour"]].assign(extra="x"),
        pd.DataFrame(TABLE).set_axis(range(3), axis=1),
        pd.DataFrame(TABLE).to_numpy(),
        [list(row) for row in zip(*TABLE.values(), strict=True)],
        TABLE | {"code": ["42", "3", "8", None], "age": np.ma.masked_equal([1.5, 0, 3, 4], 0)},
    ],
)
def test_tables_of_every_kind_become_the_same_rows(table):
    assert_array_equal(to_rows(table, SCHEMA), ENCODED, strict=True)
    assert_array_equal(Model(FOREST, SCHEMA).scores(table), plain_scores(FOREST, ENCODED))


def test_dates_count_in_seconds_whatever_their_unit():
    schema = Schema((Column("when"),), ("y",))
    days = np.array(["1970-01-02", "NaT"], "datetime64[D]")
    zoned = pd.Series(days).dt.tz_localize("UTC")
    for values in (days, days.astype("datetime64[ns]"), zoned, days.tolist()):
        assert_array_equal(to_rows({"when": values}, schema), [[86400], [NAN]])


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        (pd.DataFrame(TABLE).drop(columns="age"), "has no column 'age'"),
        (pd.DataFrame(TABLE)[["age", "age", "colour", "code"]], "more than one column named 'age'"),
        (TABLE | {"age": [1, "old", 3, 4]}, "row 1: column 'age' holds 'old'"),
        (TABLE | {"age": [1]}, "differ in length"),
        (ENCODED, "'colour' holds numbers.*'red'"),
        (np.zeros((2, 4)), "4 columns, but the model takes 3"),
        (np.zeros(3), r"one row as \[row\]"),
        (sparse.csr_array(np.eye(3)), "dense"),
        (np.ones((2, 3), complex), "'age' holds .*not a number"),
    ],
)
def test_a_table_that_does_not_fit_is_refused_with_its_cause(table, cause):
    schema = dataclasses.replace(
        SCHEMA, columns=(COLUMNS[0], Column("colour", ("red",)), COLUMNS[2])
    )
    with pytest.raises(ValueError, match=cause):
        Model(FOREST, schema).predict(table)


def test_a_schema_must_fit_the_forest():
    with pytest.raises(ValueError, match="2 columns, not 3"):
        Model(FOREST, dataclasses.replace(SCHEMA, columns=COLUMNS[:2]))
    with pytest.raises(ValueError, match="2 labels, not 3"):
        Model(FOREST, dataclasses.replace(SCHEMA, labels=("a", "b")))


def test_copies_are_equal(tmp_path):
    model = Model(FOREST, dataclasses.replace(SCHEMA, labels=tuple(np.arange(3)), beliefs=True))
    model.save(tmp_path / "m")
    for other in (
        pickle.loads(pickle.dumps(model)),
        copy.deepcopy(model),
        Model.load(tmp_path / "m"),
    ):
        assert (other.to_bytes(), other.schema) == (model.to_bytes(), model.schema)
    model.export(tmp_path / "m.bin")
    assert (tmp_path / "m.bin").stat().st_size == model.nbytes
    assert_array_equal(Model.load(tmp_path / "m.bin").scores(ENCODED), model.scores(TABLE))


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(28, "No space left on device")])
def test_a_failed_save_leaves_the_earlier_file(failure, tmp_path, monkeypatch):
    def fail(descriptor):
        raise failure

    (tmp_path / "m").write_bytes(b"earlier")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(type(failure)):
        Model(FOREST).save(tmp_path / "m")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"earlier"]


def test_saving_keeps_a_link_and_the_files_mode(tmp_path):
    (tmp_path / "m").touch(mode=0o600)
    (tmp_path / "link").symlink_to("m")
    Model(FOREST).save(tmp_path / "link")
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "m").stat().st_mode & 0o777 == 0o600
    assert Model.load(tmp_path / "m").nbytes > 0
    with pytest.raises(FileNotFoundError, match="absent/m'"):
        Model(FOREST).save(tmp_path / "absent" / "m")


def test_loading_and_predicting_import_neither_torch_nor_pandas(tmp_path):
    Model(FOREST, SCHEMA).save(tmp_path / "m")
    program = (
        "import sys, treeattn; treeattn.Model.load(sys.argv[1]).predict([[1, 'red', 3]]);"
        "assert not {'torch', 'pandas', 'sklearn'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path / "m"], check=True)
