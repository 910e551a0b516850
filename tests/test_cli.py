"""Every command but `fit`, on models that are built by hand."""

import csv
import io
import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

from forests import random_forest, random_rows
from readable import AWKWARD, FRUIT, RED, fruit_model, tree
from treeattn.cli import main
from treeattn.io import csv_file, table_file
from treeattn.model import Column, Model, Schema, Task

FRUITS = """\
id,weight (g),width,colour,fruit
a1,150,7,red,apple
a2,8,2,red,cherry
a3,2000,,green,melon
a4,15,3,green,apple
"""
PREDICTIONS = "prediction\napple\ncherry\nmelon\ncherry\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fruit_model().save("m.tam")
    (tmp_path / "fruits.csv").write_text(FRUITS)
    return tmp_path


@pytest.fixture
def on(cli, folder):
    """Runs a command with m.tam on a table that is given as text."""

    def run(command, content, options=""):
        (folder / "t.csv").write_text(content, encoding="utf-8")
        return cli(f"{command} m.tam t.csv {options}")

    return run


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(table_file, "BATCH_ROWS", 1)
    monkeypatch.setattr(csv_file, "_CHUNK", 2000)


@pytest.mark.parametrize("command", ["", "fit", "predict", "eval", "show", "export", "info"])
def test_help_has_examples(cli, command):
    assert f"Examples:\n    treeattn {command}" in cli(f"{command} --help").out


@pytest.mark.parametrize("command", ["--help", "predict m.tam fruits.csv", "show m.tam"])
def test_a_quick_command_imports_nothing_heavy(command):
    line = [sys.executable, "-X", "importtime", "-m", "treeattn", *command.split()]
    done = subprocess.run(line, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "click" in imported
    assert not imported & {"torch", "pandas", "sklearn", "matplotlib"}


def test_predict_writes_a_column_to_standard_output_or_a_file(cli, folder):
    assert cli("predict m.tam fruits.csv")[:] == (0, PREDICTIONS, "")
    assert cli("predict m.tam fruits.csv -o out.csv")[:] == (0, "", "")
    assert (folder / "out.csv").read_text() == PREDICTIONS


def test_predict_finds_columns_by_name(on):
    frame = pd.read_csv(io.StringIO(FRUITS)).drop(columns="fruit").iloc[:, ::-1]
    content = "Fruit;2026;May;all\n" + frame.rename(columns=str.upper).to_csv(sep=";")
    assert on("predict", content)[:] == (0, PREDICTIONS, "")


def test_predict_takes_columns_in_order_without_a_header(on):
    content = "150,7,red\n8,2,red\n2000,,green\n15,3,green\n"
    assert "--no-header" in on("predict", content).error
    assert on("predict", content, "--no-header").out == PREDICTIONS
    assert "has 2 columns, but the model takes 3" in on("predict", "1,2\n", "--no-header").error


def test_predict_keeps_a_row_for_each_row_even_an_empty_one(on, small_batches):
    rows = ["2000,9,green"] * 1000 + [",,"] * 2500 + ["", "150,7,red", "NA,NA,NA"] + [",,"] * 1500
    done = on("predict", "\n".join(["weight (g),width,colour", *rows]))
    assert "skipped 1,500 empty rows at the end" in done.err
    assert done.out.split()[1:] == ["melon"] * 1000 + ["cherry"] * 2500 + ["apple", "cherry"]
    assert on("predict", "weight (g),width,colour\n").out == "prediction\n"


def test_a_blank_line_is_a_missing_value_where_there_is_one_column(on):
    model = Model(random_forest(columns=1), Schema((Column("x"),), ("y",), named=True))
    model.save("m.tam")
    expected = model.predict([[1], [np.nan], [90]])
    assert on("predict", "x\n1\n\n90\n").out.split()[1:] == list(map(str, expected))


def test_predict_adds_probabilities_and_kept_columns(cli):
    frame = pd.read_csv(io.StringIO(cli("predict m.tam fruits.csv --proba --keep id").out))
    assert list(frame) == ["id", "prediction", "p(apple)", "p(cherry)", "p(melon)"]
    assert frame["id"].tolist() == ["a1", "a2", "a3", "a4"]
    expected = fruit_model().predict_proba(pd.read_csv("fruits.csv"))
    np.testing.assert_allclose(frame.iloc[:, 2:], expected, rtol=1e-6)


def test_an_unknown_category_is_reported(on):
    done = on("predict", FRUITS.replace("2,red", "2,blue"))
    assert (done.status, done.out) == (0, PREDICTIONS)
    assert "such as 'blue' in 'colour'" in done.err


@pytest.mark.parametrize(
    ("categories", "cell"),
    [((0, 7), "7.0"), ((False, True), "TRUE"), (("7", "007"), "007"), (("EU", "NA"), "NA")],
)
def test_a_category_is_found_however_its_type_is_written(on, categories, cell):
    columns = (*FRUIT.columns[:2], Column("colour", categories))
    stump = tree([[(RED, 0, 1)]], [[~0, ~1]], np.eye(3)[:2])
    fruit_model(stump, schema=replace(FRUIT, columns=columns)).save("m.tam")
    content = f"weight (g),width,colour\n1,1,{cell}\n1,1,{categories[0]}\n"
    assert on("predict", content)[:] == (0, "prediction\ncherry\napple\n", "")


@pytest.mark.parametrize("label", [*AWKWARD, "007", "-1", "+", "a,b", "@x", "-2+3"])
def test_a_label_stays_text(cli, label):
    fruit_model(schema=replace(FRUIT, labels=(label, "cherry", "melon"))).save("m.tam")
    guarded = "'" + label if label in ("=1+1", "@x", "-2+3") else label
    for option, expected in (("", guarded), ("--raw", label)):
        rows = list(csv.reader(io.StringIO(cli(f"predict m.tam fruits.csv {option}").out)))
        assert rows[1] == [expected]


@pytest.mark.parametrize("name", ["t.csv", "t.csv.gz", "t.parquet"])
@pytest.mark.parametrize(("task", "outputs"), [(Task.CLASSES, 5), (Task.VALUES, 1), (Task.BITS, 3)])
def test_predict_agrees_with_python_on_and_beside_thresholds(cli, name, task, outputs):
    model = Model(random_forest(task=task, outputs=outputs, projections=2, style="wild"))
    model.save("m.tam")
    rows = random_rows(model.forest, 300)
    frame = pd.DataFrame(rows, columns=list("abcdef"))
    frame.to_parquet(name) if name.endswith("parquet") else frame.to_csv(name, index=False)
    printed = np.loadtxt(io.StringIO(cli(f"predict m.tam {name}").out), delimiter=",", skiprows=1)
    np.testing.assert_array_equal(printed, model.predict(rows))


@pytest.mark.parametrize(
    "command",
    [
        "predict m.tam fruits.csv -o fruits.csv",
        "predict m.tam fruits.csv -o ./link.csv",
        "predict m.tam fruits.csv -o m.tam",
        "export m.tam -o m.tam",
        "show m.tam --plot m.tam",
    ],
)
def test_an_input_is_never_overwritten(cli, folder, command):
    (folder / "link.csv").symlink_to("fruits.csv")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    assert "also an input" in cli(command).error
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_predictions_are_not_appended_to_the_input(folder, monkeypatch):
    with open("fruits.csv", "a") as file, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", file)
        assert main(["predict", "m.tam", "fruits.csv"]) == 1
    assert (folder / "fruits.csv").read_text() == FRUITS


def test_a_bad_row_leaves_the_earlier_output_intact(on, folder, small_batches):
    (folder / "out.csv").write_text("earlier")
    content = FRUITS + "b,1,1,red,apple\n" * 3000 + "b,heavy,1,red,apple\n"
    assert (
        "row 3005: column 'weight (g)' holds 'heavy'" in on("predict", content, "-o out.csv").error
    )
    assert (folder / "out.csv").read_text() == "earlier"


def test_a_reader_that_stops_early_causes_no_noise(folder):
    (folder / "t.csv").write_text(FRUITS + "b,1,1,red,apple\n" * 200_000)
    line = [sys.executable, "-m", "treeattn", "predict", "m.tam", "t.csv"]
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"prediction\n"
        process.stdout.close()
        assert process.stderr.read() == b""


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("predict m.tam", "Missing argument 'DATA'"),
        ("predict m.tam absent.csv", "'absent.csv' does not exist"),
        ("predict fruits.csv m.tam", "fruits.csv"),
        ("predict m.tam m.tam", "m.tam"),
        ("predict m.tam fruits.csv -o no/out.csv", "there is no folder no"),
        ("predict m.tam fruits.csv -o out.parquet", "written as CSV"),
        ("predict m.tam fruits.csv --keep name", "no column 'name'"),
        ("eval m.tam fruits.csv --target kind", "no column 'kind'"),
        ("show m.tam --plot m.txt", "must end in .png"),
        ("show m.tam --row 2", "--row needs --explain"),
        ("show m.tam --explain fruits.csv --row 5", "has 4 rows"),
        ("export m.tam -o m.onnx", ".bin"),
        ("export m.tam -o m.aig", "bits"),
        ("train", "No such command"),
    ],
)
def test_an_error_is_one_line_that_names_the_cause(cli, command, cause):
    assert cause in cli(command).error


def test_eval_gives_each_classs_recall(cli):
    assert json.loads(cli("eval m.tam fruits.csv --json").out) == {
        "rows": 4,
        "accuracy": 0.75,
        "mean_recall": pytest.approx(2.5 / 3),
        "recall": {"apple": 0.5, "cherry": 1, "melon": 1},
        "class_rows": {"apple": 2, "cherry": 1, "melon": 1},
    }
    assert ["apple", "2", "0.5000"] in [
        line.split() for line in cli("eval m.tam fruits.csv").out.splitlines()
    ]


def test_eval_counts_an_unknown_class_as_wrong_and_leaves_out_a_missing_one(on):
    done = on("eval", FRUITS.replace("melon", "fig").replace("cherry", ""), "--json")
    scores = json.loads(done.out)
    assert scores["recall"] == {"apple": 0.5, "cherry": None, "melon": None, "fig": 0}
    assert scores["accuracy"] == pytest.approx(1 / 3)
    assert "'fig'" in done.err
    assert "left out 1 of 4 rows" in done.err


def test_eval_of_a_regression_agrees_with_scikit_learn(on, small_batches):
    model = Model(random_forest(task=Task.VALUES, outputs=1))
    model.save("m.tam")
    rows = random_rows(model.forest, 2500)
    predicted = model.predict(rows)
    truth = predicted + np.random.default_rng(0).normal(0, 100, len(rows))
    content = pd.DataFrame(rows, columns=list("abcdef")).assign(t=truth).to_csv(index=False)
    assert json.loads(on("eval", content, "--json").out) == pytest.approx(
        {
            "rows": 2500,
            "r2": metrics.r2_score(truth, predicted),
            "rmse": metrics.root_mean_squared_error(truth, predicted),
            "mae": metrics.mean_absolute_error(truth, predicted),
        }
    )


def test_a_boolean_function_is_predicted_and_scored(cli, folder):
    forest = random_forest(task=Task.BITS, columns=2, outputs=1)
    always = Model(replace(forest, bias=np.int32([10**6])))
    always.save("m.tam")
    (folder / "f.pla").write_text(".i 2\n.o 1\n11 1\n01 -\n")
    assert cli("predict m.tam f.pla --keep x0").out == "x0,prediction\n0,1\n1,1\n0,1\n1,1\n"
    scores = json.loads(cli("eval m.tam f.pla --json").out)
    assert scores == {"rows": 4, "accuracy": pytest.approx(1 / 3), "rows_wrong": 2}
    (folder / "g.truth").write_text("10000000\n")
    assert "3 inputs" in cli("eval m.tam g.truth").error


def test_show_prints_the_rules_or_explains_a_row(cli):
    model = fruit_model()
    heading = f"# {model.nbytes} bytes, 2 trees, 3 nodes\n"
    assert cli("show m.tam").out == heading + model.rules()
    explanation = model.explain([2000, None, "green"])
    assert cli("show m.tam --explain fruits.csv --row 3").out == f"{explanation}\n"


def test_show_draws_the_trees(cli, folder):
    assert cli("show m.tam --plot m.png").out == "wrote m.png\n"
    assert (folder / "m.png").read_bytes().startswith(b"\x89PNG")
    cli("show m.tam --plot m.svg --tree 1 --explain fruits.csv")
    assert "tree 1: effect" in (folder / "m.svg").read_text()


def test_export_writes_the_models_bytes(cli, folder):
    cli("export m.tam -o m.bin")
    assert (folder / "m.bin").read_bytes() == fruit_model().to_bytes()


def test_standard_input_is_read():
    line = [sys.executable, "-m", "treeattn", "predict", "m.tam", "-"]
    assert subprocess.check_output(line, input=FRUITS, text=True) == PREDICTIONS


def test_eval_and_predict_leave_out_a_row_of_totals(on, small_batches):
    content = FRUITS + "b,1,1,red,cherry\n" * 500 + "Total,2673,512,,apple\n"
    done = on("eval", content, "--json")
    assert (json.loads(done.out)["rows"], "holds totals" in done.err) == (504, True)
    assert json.loads(on("eval", content, "--json --keep-totals").out)["rows"] == 505
    assert on("predict", content).out.count("\n") == 1 + 504


def test_the_order_of_dates_holds_for_the_whole_file(on, small_batches):
    column = Column("day", unit="date")
    Model(random_forest(columns=1), Schema((column,), ("y",), named=True)).save("m.tam")
    unclear = "04/03/2021\n" * 900
    assert on("predict", "day\n13/03/2021\n" + unclear).status == 0
    assert "could swap" in on("predict", "day\n" + unclear).error
    late = on("predict", f"day\n{unclear}03/13/2021\n", "--date-order dmy -o out.csv")
    assert "row 901" in late.error


def test_a_model_without_names_never_reads_the_target_as_an_input(on):
    model = Model(random_forest(columns=2))
    model.save("m.tam")
    rows = np.arange(-10.0, 10).reshape(10, 2)
    lines = (f"{label},{a},{b}\n" for label, (a, b) in zip(model.predict(rows), rows, strict=True))
    table = "label,a,b\n" + "".join(lines)
    assert "1.000" in on("eval", table, "--target label").out.splitlines()[1]
    kept = on("predict", table, "--keep label").out.splitlines()[1:]
    assert [len(set(line.split(","))) for line in kept] == [1] * 10
    assert "--keep or --target" in on("predict", table).err


def test_export_takes_the_form_and_the_input_and_reports_the_costs(cli, folder):
    assert str(Model.load("m.tam").costs()) in cli("export m.tam -o m.h").out
    assert cli("export m.tam -o m.h --unroll --input int16").status == 0
    written = (folder / "m.h").read_text("utf-8")
    Model.load("m.tam").export("m.h", unroll=True, input="int16")
    assert written == (folder / "m.h").read_text("utf-8")
