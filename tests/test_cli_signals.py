"""The command line on recordings and .npz arrays."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from signals import recording, windows
from treeattn import Model, SignalClassifier
from treeattn.io.recordings import Windows

QUICK = "-o m.tam --effort 0.3 --max-bytes 500 -q"


def frame(kinds, seed=0):
    samples, labels = recording(kinds, seed=seed)
    table = pd.DataFrame(samples, columns=["mic", "tilt"]).assign(kind=np.array(["a", "b"])[labels])
    return table.assign(time=1.7e9 + np.arange(len(table)) / 50)[["time", "mic", "tilt", "kind"]]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def given_to_fit(cli, monkeypatch):
    """Runs a command as far as the estimator, and returns what that is given."""

    def run(arguments):
        seen = {}

        def fit(self, X, y, **options):
            seen.update(X=X, y=y, **options)
            raise ValueError("far enough")

        monkeypatch.setattr(SignalClassifier, "fit", fit)
        assert "far enough" in cli(f"fit {arguments} {QUICK}").err
        return seen

    return run


def test_from_recordings_to_predictions_pictures_and_a_header(cli):
    frame([0, 1] * 4).to_csv("day.csv", index=False)
    done = cli(f"fit day.csv --window 32 --hop 8 {QUICK}")
    assert "took 'time' for a clock" in done.err
    assert "whole stretches" in done.out
    model, test = Model.load("m.tam"), frame([1, 0], seed=1)
    test.loc[500:, "time"] += 60
    test[["kind", "tilt", "time", "mic"]].to_parquet("test.parquet")
    starts = np.r_[0:469:8, 500:769:8]
    X = test[["mic", "tilt"]].to_numpy()[starts[:, None] + np.arange(32)]
    cli("predict m.tam test.parquet -o out.csv --keep kind --proba")
    out = pd.read_csv("out.csv")
    assert_array_equal(out.first_row, starts + 1)
    assert_array_equal(out.kind, test.kind[starts + 31])
    assert_array_equal(out.prediction, model.predict(X))
    scores = json.loads(cli("eval m.tam test.parquet --json").out)
    assert scores["rows"] == len(starts)
    assert scores["accuracy"] > 0.95
    assert "kind = 'b'" in cli("show m.tam --explain test.parquet --row 2 --plot w.png").out
    cli("export m.tam -o m.h")
    assert all(
        text in Path("m.h").read_text() for text in ("#define M_HOP 8", "const int16_t* row")
    )


def numbered(count, kinds):
    """Its samples tell their own place, and yet do not look like a clock."""
    places = np.arange(count)
    return pd.DataFrame(
        {"v": places * (-1) ** places, "kind": np.resize(np.repeat(kinds, 100), count)}
    )


def test_windows_span_no_file_group_or_unlabelled_row(given_to_fit):
    table = numbered(1000, ["a", "b"]).assign(who=np.arange(1000) // 130 % 2)
    table.loc[333, "kind"] = None
    table[:555].to_csv("a.csv", index=False)
    table[555:].to_csv("b.csv", index=False)
    seen = given_to_fit("a.csv b.csv --window 16 --hop 3 --group who --target kind")
    places = abs(seen["X"][..., 0])
    assert (np.diff(places) == 1).all()
    assert_array_equal(places[:, 0] // 130, places[:, -1] // 130)
    assert_array_equal(places[:, 0] < 555, places[:, -1] < 555)
    assert_array_equal(seen["groups"], places[:, 0] // 130 % 2)


@pytest.mark.parametrize("files", [1, 2, 4])
def test_by_default_no_two_groups_share_a_sample(given_to_fit, files):
    table = numbered(4000, ["a", "b"])
    for at in range(files):
        table[at * 4000 // files :][: 4000 // files].to_csv(f"{at}.csv", index=False)
    seen = given_to_fit(" ".join(f"{at}.csv" for at in range(files)) + " --window 16 --hop 1")
    owners = pd.Series(seen["groups"].repeat(16)).groupby(abs(seen["X"]).ravel())
    assert owners.nunique().max() == 1
    assert len(owners) == 4000
    assert len(set(seen["groups"])) == (4 if files == 4 else 40)


def test_an_identifier_is_no_channel(given_to_fit):
    frame([0, 1, 0]).assign(trial=np.repeat([7, 3, 5], 400)).to_csv("t.csv", index=False)
    assert given_to_fit("t.csv --window 16 --target kind")["channel_names"] == ["mic", "tilt"]
    assert "trial" in given_to_fit("t.csv --window 16 --target kind --keep trial")["channel_names"]


def test_arrays_of_windows_and_of_a_recording(cli):
    (X, y), (X_test, y_test) = windows(), windows(seed=1)
    np.savez("w.npz", x_train=X, y_train=y, x_test=X_test, y_test=y_test)
    cli(f"fit w.npz {QUICK}")
    predicted = Model.load("m.tam").predict(X_test)
    assert (
        json.loads(cli("eval m.tam w.npz --json").out)["accuracy"]
        == np.mean(predicted == y_test)
        > 0.9
    )
    np.savez("r.npz", X=X_test.reshape(-1, 2))
    assert cli("predict m.tam r.npz").out.splitlines()[1::2] == [
        f"{32 * at + 1},{label}" for at, label in enumerate(predicted)
    ]


def test_a_regression_learns_each_windows_mean(cli):
    samples, labels = recording([0, 1, 2] * 3)
    np.savez("r.npz", x=samples, y=labels * 1.5 + 0.25)
    assert "regression" in cli(f"fit r.npz --window 32 {QUICK}").out
    assert json.loads(cli("eval m.tam r.npz --json").out)["r2"] > 0.9


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("t.csv --window 900 --keep time", "a window needs 900 samples"),
        ("t.csv --window 4", "too short"),
        ("t.csv --hop 4", "without --window"),
        ("gap.csv --window 16", "gap.csv: data row 6: 'mic' has a gap"),
        ("t.csv --window 16 --target mic", "--ignore 'kind'"),
        ("t.csv w.npz", "cannot be mixed"),
        ("w.npz --window 16", "in windows already"),
        ("w.npz --group who", "does not apply"),
        ("other.npz", "needs an array 'x' or 'x_train', but has 'data'"),
        ("text.npz", "not a whole .npz file"),
    ],
)
def test_mistakes_are_named(cli, arguments, cause):
    table = frame([0, 1])
    table.to_csv("t.csv", index=False)
    table.assign(mic=table.mic.where(table.index != 5)).to_csv("gap.csv", index=False)
    np.savez("w.npz", **dict(zip("xy", windows(), strict=True)))
    np.savez("other.npz", data=[1])
    Path("text.npz").write_text("1,2")
    assert cause in cli(f"fit {arguments} {QUICK}").err


@given(st.lists(st.integers(0, 3), min_size=5, max_size=30), st.integers(1, 5))
def test_a_windows_label_is_its_commonest(codes, length):
    codes = np.array(codes)
    cut = Windows.within(0 * codes, length, 1, "")
    for own, label in zip(cut.of(codes), codes[cut.commonest(codes)], strict=True):
        assert (own == label).sum() == np.bincount(own).max()
