"""The estimators for signals and images, and what their models can do."""

import pickle
import subprocess

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.datasets import load_digits

from signals import recording, windows
from treeattn import ImageClassifier, Model, SignalClassifier, SignalRegressor
from treeattn.model import Forest, evaluate
from treeattn.model.explain.evidence import evidence
from treeattn.sensing.designs import Problem, designs_for
from treeattn.sensing.overlap import hold_out_stretches, overlaps

QUICK = {"effort": 0.3, "random_state": 0, "max_bytes": 700}
LABELS = np.array(["hum", "$buzz$", "whine"])


@pytest.fixture(scope="module")
def fitted():
    X, y = windows(length=64)
    return SignalClassifier(projections=0, **QUICK).fit(
        X, LABELS[y], channel_names=["mic", "tilt x"]
    )


def test_it_learns_within_its_bytes_and_keeps_integers(fitted, tmp_path):
    X, y = windows(length=64, seed=1)
    assert fitted.score(X, LABELS[y]) > 0.95
    assert fitted.model_.nbytes <= 700
    assert "long stretches" in fitted.validation_
    fitted.model_.save(tmp_path / "m.tam")
    model = Model.load(tmp_path / "m.tam")
    assert model.schema == fitted.model_.schema
    assert model.schema.sensor.kind == "int16"
    assert any(isinstance(stage.operation, Forest) for stage in model.network.stages)
    expected = evaluate.scores(model.network, X.reshape(len(X), -1).astype(np.float32))
    for same in (X, X.tolist(), X.astype(float), np.asfortranarray(X), X.reshape(len(X), -1)):
        assert_array_equal(model.scores(same), expected)
    assert_array_equal(model.to_torch().scores(torch.from_numpy(X).float()), expected)
    assert_array_equal(pickle.loads(pickle.dumps(fitted)).predict_proba(X), model.predict_proba(X))


@pytest.mark.parametrize("hop", [None, 1, 7, 64, 90])
def test_a_stream_gives_each_windows_scores(fitted, tool, hop, tmp_path):
    fitted.model_.export(tmp_path / "m.h")
    (tmp_path / "main.c").write_text(
        f"#define M_HOP {hop}\n" * bool(hop)
        + """#include <stdio.h>
        #include "m.h"
        int main(void) {
          static m_state state;
          int16_t sample[M_N_CHANNELS] = {M_CHANNEL_MIC, M_CHANNEL_TILT_X};
          int32_t scores[M_N_OUTPUTS];
          m_push(&state, sample, scores);
          m_reset(&state);
          while (fread(sample, sizeof sample, 1, stdin) == 1)
            if (m_push(&state, sample, scores)) fwrite(scores, sizeof scores, 1, stdout);
          return m_class(scores) != m_predict(state.window) && state.count == M_N_SAMPLES;
        }"""
    )
    flags = "-std=c99 -Wall -Wextra -Wconversion -Werror -fsanitize=address,undefined"
    subprocess.run([tool("gcc"), *flags.split(), "main.c"], cwd=tmp_path, check=True)
    samples = recording([0, 1, 2], 150)[0]
    printed = subprocess.check_output(tmp_path / "a.out", input=samples.tobytes())
    X = np.stack([samples[at : at + 64] for at in range(0, len(samples) - 63, hop or 32)])
    assert_array_equal(np.frombuffer(printed, np.int32), fitted.model_.scores(X).ravel())


def test_rules_and_plots_speak_of_channels_filters_and_classes(fitted):
    model, row = fitted.model_, windows(length=64)[0][1]
    assert any(f"if {start}" in model.rules() for start in ("mic_rise", "mean_mic_band"))
    assert "mic_" in str(model.explain(row))
    figure = model.plot(row)
    figure.canvas.draw()
    assert figure.axes[1].get_yticklabels()[0].get_text() == "$buzz$"
    assert figure.axes[0].get_yticklabels()[1].get_text().startswith("tilt x")
    plt.close(figure)


def test_the_evidence_follows_the_signal(fitted):
    samples = recording([0, 2], 32)[0].reshape(1, -1).astype(np.float32)
    found = evidence(fitted.model_.network, samples)
    assert fitted.classes_[found.values[0, [0, -1]].argmax(1)].tolist() == ["hum", "whine"]
    assert found.across[0] < 16 < 48 < found.across[-1]


def test_instructions_and_groups_are_honoured():
    X, y = windows(classes=2)
    estimator = SignalClassifier(max_instructions=5000, **QUICK).fit(
        X, y, groups=np.arange(150) // 25
    )
    assert estimator.model_.costs().instructions <= 5000
    assert estimator.validation_.startswith("1 of 6 whole groups")
    assert estimator.score(*windows(seed=1, classes=2)) > 0.9
    with pytest.raises(ValueError, match="max_bytes is 20, but the smallest model"):
        clone(estimator).set_params(max_bytes=20).fit(X, y)


def test_a_regression_on_small_floats_with_an_offset(unusual_torch):
    rng = np.random.default_rng(0)
    size = rng.uniform(1, 3, 400)
    X = 0.5 + 1e-4 * size[:, None] * np.sin(0.7 * np.arange(40) + rng.uniform(0, 6, (400, 1)))
    state = torch.get_rng_state()
    estimator = SignalRegressor(projections=4, **QUICK)
    with unusual_torch:
        estimator.fit(X[:200], 1e6 + size[:200], eval_set=(X[200:300], 1e6 + size[200:300]))
    assert torch.equal(torch.get_rng_state(), state)
    assert_allclose(
        estimator.validation_score_, estimator.score(X[200:300], 1e6 + size[200:300]), 1e-4
    )
    assert estimator.score(X[300:], 1e6 + size[300:]) > 0.9


@pytest.mark.parametrize("projections", [0, "auto"])
def test_images(projections):
    X, y = load_digits(n_class=3, return_X_y=True)
    X = X.reshape(-1, 8, 8).astype(np.uint8)
    estimator = ImageClassifier(projections=projections, **QUICK).fit(X[::2], y[::2])
    assert estimator.score(X[1::2], y[1::2]) > 0.9
    assert estimator.model_.schema.sensor.kind == "uint8"
    assert clone(estimator).fit(X[::2], y[::2]).model_.to_bytes() == estimator.model_.to_bytes()
    figure = estimator.model_.plot(X[1])
    assert figure.axes[1].get_title() == "1"
    plt.close(figure)


@settings(max_examples=60, deadline=None)
@given(
    places=st.tuples(st.integers(8, 40) | st.integers(8, 3000))
    | st.tuples(*[st.integers(4, 70)] * 2),
    channels=st.sampled_from([1, 3, 40]),
    width=st.integers(2, 9),
    pace=st.sampled_from([1, 2, 4]),
)
def test_every_design_suits_every_shape(places, channels, width, pace):
    problem = Problem(places, channels, 3, None)
    for design in designs_for(problem):
        network = torch.nn.Sequential(*design.layers(problem, width, pace)).eval()
        assert network(torch.zeros(1, channels, *places)).shape == (1, 3)


@pytest.mark.parametrize(
    ("kind", "X", "cause"),
    [
        (SignalClassifier, np.zeros((60, 3, 50)), "axes look swapped"),
        (SignalClassifier, np.arange(60 * 20 * 49).reshape(60, 20, 49), "axes look swapped"),
        (SignalClassifier, np.zeros((60, 5, 2)), "5 samples is too short"),
        (SignalClassifier, np.zeros(60), r"\[rows, time, channels\]"),
        (
            SignalClassifier,
            np.where(np.eye(60, 20, -3), np.nan, 0),
            r"gap, since X\[3, 0, 0\] is nan",
        ),
        (SignalClassifier, np.ma.masked_equal(np.eye(60, 20), 1), "gap"),
        (SignalClassifier, [[0] * (20 + n) for n in range(60)], "equal length"),
        (SignalClassifier, np.full((60, 20), "a"), "real numbers"),
        (ImageClassifier, np.zeros((60, 3, 9, 9)), "axes look swapped"),
        (ImageClassifier, np.zeros((60, 64)), "reshape flat images"),
        (ImageClassifier, np.zeros((60, 3, 9)), "too small"),
    ],
)
def test_bad_arrays_are_named(kind, X, cause):
    with pytest.raises(ValueError, match=cause):
        kind().fit(X, np.arange(60) % 2)


def test_prediction_refuses_other_shapes_and_gaps(fitted):
    X = windows(length=64)[0].astype(float)
    for wrong, cause in (
        (X.transpose(0, 2, 1), "channels go last"),
        (X[0], r"X\[None\]"),
        (X[:, 1:], r"\[rows, 64, 2\]"),
        (X + np.where(np.arange(2), np.inf, 0), "gap"),
    ):
        with pytest.raises(ValueError, match=cause):
            fitted.predict(wrong)


@settings(max_examples=15, deadline=None)
@given(hop=st.integers(1, 28), shuffle=st.booleans(), seed=st.integers(0, 99))
def test_held_out_windows_share_no_samples_with_training(hop, shuffle, seed):
    rng, (samples, labels) = np.random.default_rng(seed), recording([0, 1, 0, 1], 1500, seed)
    starts = np.arange(0, len(samples) - 32, hop)
    starts = np.append(starts, starts[::9])  # and some copies
    starts = rng.permutation(starts) if shuffle else starts
    X = samples[starts[:, None] + np.arange(32)]
    split = hold_out_stretches(X, np.arange(len(X)), labels[starts], rng)
    assert abs(starts[split.valid, None] - starts[split.train]).min() >= 29
    assert set(labels[starts[split.valid]]) == {0, 1}
    assert len(split.train) > 0.65 * len(X)
    assert sorted([*split.train, *split.valid, *split.beside]) == list(range(len(X)))


def test_silence_is_no_overlap():
    X = np.pad(windows()[0], [(0, 0), (10, 10), (0, 0)])
    X[::3] = 0
    kinds, graph = overlaps(X)
    assert len(set(kinds)) == graph.nnz == len(X)
