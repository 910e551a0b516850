"""`treeattn fit`, and the other commands on what it writes."""

import errno
import io
import json
import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from treeattn import Model, TreeAttentionClassifier

QUICK = "-o m.tam --effort 0.15 -q"


@pytest.fixture(autouse=True)
def frame(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    width, town = rng.integers(100, size=300) / 4, rng.choice(["Bern", "Oslo", "São Paulo"], 300)
    frame = pd.DataFrame({"id": [f"r{i}" for i in range(300)], "größe": width, "town": town})
    frame = frame.assign(gaps=np.where(rng.random(300) < 0.2, np.nan, 1.5), empty=np.nan)
    frame["kind"] = np.where((width > 12) | (town == "Oslo"), "large", "=1+1")
    frame.to_csv("t.csv", index=False)
    return frame


def test_from_a_table_to_predictions_rules_pictures_and_a_header(cli, frame, tool):
    done = cli("fit t.csv -o m.tam --effort 0.3 --max-bytes 200 --history h.png")
    model = Model.load("m.tam")
    task, score, design, wrote, costs, following = done.out.splitlines()
    assert design.startswith("chose ")
    assert costs == f"as a header: {model.costs()}"
    assert task == "classification of 'kind' into 2 classes"
    assert score.startswith("validation accuracy ")
    assert "random rows" in score
    assert wrote.startswith(f"wrote m.tam: {model.nbytes} bytes")
    assert model.nbytes <= 200
    assert done.err.count("%|") <= 2 * done.err.count("100%|") > 0  # a log gets no redrawn bars
    assert "größe" in cli(following.removeprefix("next: treeattn")).out

    predicted = cli("predict m.tam t.csv --raw")
    assert (predicted.out.split()[1:], predicted.err) == (model.predict(frame).tolist(), "")
    assert json.loads(cli("eval m.tam t.csv --json").out)["accuracy"] > 0.97
    assert cli("show m.tam --explain t.csv --plot p.svg").out.startswith("kind = ")
    assert os.path.getsize("h.png") > 0 < os.path.getsize("p.svg")
    cli("export m.tam -o m.h")
    subprocess.run([tool("c++"), "-std=c++17", "-fsyntax-only", "-xc++", "m.h"], check=True)


def test_the_command_fits_what_python_fits(cli, frame):
    cli(f"fit t.csv {QUICK} --seed 3 --projections 0 --ignore id")
    estimator = TreeAttentionClassifier(effort=0.15, random_state=3, projections=0)
    estimator.fit(frame.drop(columns=["id", "kind"]), frame.kind)
    assert Model.load("m.tam").to_bytes() == estimator.model_.to_bytes()


def test_a_messy_file_gives_the_clean_files_model(cli, frame, tmp_path):
    cli(f"fit t.csv {QUICK}")
    clean = Model.load("m.tam").to_bytes()
    text = frame.to_csv(index=False, sep=";", decimal=",", na_rep="?", lineterminator="\r\n")
    (tmp_path / "u.csv").write_bytes(f"Survey of 2026\r\n\r\n{text}\r\n".encode("utf-8-sig"))
    assert "--decimal ','" in cli(f"fit u.csv {QUICK}").err
    cli(f"fit u.csv {QUICK} --decimal ,")
    assert Model.load("m.tam").to_bytes() == clean
    expected = Model.load("m.tam").predict(frame).tolist()
    for name in ("u.csv", "t.csv"):
        assert cli(f"predict m.tam {name} --raw").out.split()[1:] == expected


def test_a_regression_on_parquet_with_a_validation_table(cli, frame):
    frame = frame.assign(price=1e9 + 100 * frame["größe"])
    frame[:200].to_parquet("t.parquet")
    frame[200:].to_csv("v.csv.gz", index=False)
    report = cli(f"fit t.parquet {QUICK} --valid v.csv.gz").out
    r2 = json.loads(cli("eval m.tam v.csv.gz --json").out)["r2"]
    assert r2 > 0.9
    assert report.startswith("regression on 'price'")
    assert f"validation R2 {r2:.4f}, on the validation table" in report
    printed = np.loadtxt(io.StringIO(cli("predict m.tam t.parquet").out), skiprows=1)
    np.testing.assert_array_equal(printed, Model.load("m.tam").predict(frame[:200]))


def test_groups_and_weights_are_used_and_are_no_inputs(cli, frame):
    opposed = pd.concat([frame.assign(w=1), frame.assign(w=20, kind=frame.kind == "large")])
    opposed.to_csv("w.csv", index=False)
    report = cli(f"fit w.csv {QUICK} --target kind --weight w --group id").out
    model = Model.load("m.tam")
    assert "45 of 300 whole groups" in report
    assert [column.name for column in model.schema.columns] == ["größe", "town", "gaps", "empty"]
    assert set(model.predict(frame)) == {"True", "False"}


def test_a_boolean_function_is_fitted_exactly(cli, tmp_path):
    (tmp_path / "f.truth").write_text("11101000\n10010110\n")
    assert cli(f"fit f.truth {QUICK}").status == 0
    assert json.loads(cli("eval m.tam f.truth --json").out)["rows_wrong"] == 0


def test_a_model_without_trees_is_shown_and_used(cli, tmp_path):
    (tmp_path / "c.csv").write_text("x,y\n1,a\n1,b\n1,b\n")
    assert "0 trees" in cli(f"fit c.csv {QUICK}").out
    assert cli("predict m.tam c.csv").out == "prediction\nb\nb\nb\n"
    for command in ("show m.tam", "show m.tam --plot p.png", "show m.tam --explain c.csv"):
        assert cli(command)[::2] == (0, "")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--max-bytes 3", "the smallest model of this table takes"),
        ("--effort 0", "--effort"),
        ("--effort nan", "effort must be"),
        ("--target price", "no column 'price'"),
        ("--task regress", "which is not a number"),
        ("--valid t.csv --group town", "give one of them"),
        ("--weight gaps", "missing"),
        ("--exact", "does not apply to a table"),
        ("--device abacus", "abacus"),
        ("-o t.csv", "also an input"),
    ],
)
def test_a_refused_fit_says_why_and_writes_nothing(cli, options, cause):
    assert cause in cli(f"fit t.csv {QUICK} {options}").error
    assert os.listdir() == ["t.csv"]


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left")])
def test_ctrl_c_or_a_full_disk_leaves_the_earlier_model(cli, tmp_path, monkeypatch, failure):
    def fail(_):
        raise failure

    (tmp_path / "m.tam").write_text("earlier")
    monkeypatch.setattr(os, "fsync", fail)
    last = cli(f"fit t.csv {QUICK}").err.splitlines()[-1]
    assert last.endswith(("error: interrupted", "error: m.tam: no space left"))
    assert (tmp_path / "m.tam").read_text() == "earlier"
    assert sorted(os.listdir()) == ["m.tam", "t.csv"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_predict_does_not_keep_what_it_has_read(cli, tmp_path):
    cli(f"fit t.csv {QUICK}")
    script = (
        "from treeattn.cli import main; main('predict m.tam big.csv -o out.csv'.split());"
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    peaks = []
    with open("big.csv", "w", encoding="utf-8") as file:
        file.write("id,größe,town,gaps,empty,note\n")
        for _ in range(2):  # 120 MB at a time
            file.writelines([f"r,1,Oslo,,,{'x' * 500}\n" * 1000] * 240)
            file.flush()
            peaks.append(int(subprocess.check_output([sys.executable, "-c", script])) // 1024)
    os.remove("big.csv")
    assert (tmp_path / "out.csv").read_text().count("\n") == 480_001
    assert peaks[1] - peaks[0] < 40


def test_info(cli):
    assert all(fact in cli("info").out for fact in ("version", "instruction set", "CUDA usable"))
