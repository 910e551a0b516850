"""The batch engine against the plain walk."""

import dataclasses
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from numpy.testing import assert_array_equal

from forests import (
    any_forest,
    assorted_forests,
    plain_leaves,
    plain_projected,
    plain_scores,
    random_forest,
    random_rows,
    rows_and_scores,
)
from treeattn.model import Model, Tree, project


@settings(max_examples=80)
@given(any_forest)
def test_blocks_and_single_rows_match_the_plain_walk(forest):
    model, (rows, scores) = Model(forest), rows_and_scores(forest, 1024, distinct=32)
    assert_array_equal(model.scores(rows), scores)
    assert_array_equal(np.vstack([model.scores(row[None]) for row in rows[:64]]), scores[:64])


@given(any_forest)
def test_leaves_and_projections_are_those_of_the_stored_forest(forest):
    model, rows = Model(forest), random_rows(forest, 20)
    assert_array_equal(model.leaves(rows), plain_leaves(model.forest, rows))
    features = [plain_projected(model.forest.projection, row) for row in rows.tolist()]
    assert project(model.forest.projection, rows).tolist() == features


@pytest.mark.parametrize("forest", assorted_forests())
def test_a_row_scores_the_same_in_any_batch_on_each_instruction_set(forest, each_isa):
    rows, scores = rows_and_scores(forest, 4200)
    classes = scores.argmax(axis=1) if scores.shape[1] > 1 else scores[:, 0] > 0
    for _ in each_isa():
        model = Model(forest)
        for count in (0, 1, 7, 63, 64, 65, 511, 512, 513, 1000, 4097):
            assert_array_equal(model.scores(rows[4200 - count :]), scores[4200 - count :])
            assert_array_equal(model.predict(rows[:count]), classes[:count])


def test_an_unknown_instruction_set_is_named(monkeypatch):
    monkeypatch.setenv("TREEATTN_ISA", "sse9")
    with pytest.raises(ValueError, match="'sse9'; expected baseline, avx2 or avx512"):
        Model(random_forest())


@pytest.mark.parametrize(
    "shape",
    [
        {"columns": 300, "conditions": 900, "trees": 60, "projections": 70},
        {"columns": 5000, "conditions": 3000, "trees": 60, "projections": 3, "style": "wild"},
        {"trees": 1, "depth": 17, "slots": 2, "outputs": 1, "conditions": 300},
        {"outputs": 300, "trees": 12, "bits": 8},
        {"slots": 64, "depth": 2},
    ],
    ids=["300 columns", "5000 columns", "131071 nodes", "300 classes", "64 slots"],
)
def test_large_shapes(shape):
    forest = random_forest(**shape)
    rows, scores = rows_and_scores(forest, 512, distinct=8)
    model = Model(forest)
    assert_array_equal(model.scores(rows), scores)
    assert_array_equal(model.scores(rows[:2]), scores[:2])


def test_a_tree_that_is_one_long_path():
    n = 20_000
    forest = random_forest(trees=0, outputs=1, style="grid")
    children = np.stack([~np.arange(n), np.append(np.arange(1, n), ~n)], axis=1)
    slot = np.zeros((n, 1), np.int32)
    vine = Tree(children, slot, slot == 1, slot == 0, np.arange(n + 1)[:, None])
    forest = dataclasses.replace(forest, trees=(vine,))
    rows = np.repeat(np.float32([[-np.inf], [np.inf]]), 6, axis=1)
    scores = plain_scores(forest, rows)
    assert np.ptp(scores) == n
    assert_array_equal(Model(forest).scores(np.tile(rows, (256, 1))), np.tile(scores, (256, 1)))


def test_extreme_scores_are_exact_or_refused():
    forest = random_forest(trees=1000, depth=1, outputs=2)

    def scaled(scale):
        leaves = np.array([[-32768, 32767], [-32768, 32000]])
        trees = [dataclasses.replace(t, leaves=leaves, scale=scale) for t in forest.trees]
        return dataclasses.replace(forest, trees=tuple(trees))

    rows, scores = rows_and_scores(scaled(65), 512, distinct=4)
    assert scores.min() < -2.1e9
    assert_array_equal(Model(scaled(65)).scores(rows), scores)
    with pytest.raises(ValueError, match="overflow"):
        Model(scaled(66))


@pytest.mark.parametrize("dtype", ["f4", "f8", "u1", "i4", "i8", "i2", "f2", "?"])
@pytest.mark.parametrize("columns", [1, 3, 6, 300])
def test_any_type_and_layout_scores_like_its_float32_copy(columns, dtype):
    model = Model(random_forest(columns=columns, trees=20, conditions=20, style="grid"))
    table = np.random.default_rng(0).integers(16, size=(1203, columns + 2)).astype(dtype)
    X = table[:, 1:-1]
    windows = np.lib.stride_tricks.sliding_window_view(table.ravel()[:1500], columns)
    repeated = np.broadcast_to(X[0], X.shape)
    for view in (X, X.copy(), np.asfortranarray(X), X[::-2, ::-1], windows, repeated):
        expected = model.scores(np.array(view, np.float32, order="C"))
        assert_array_equal(model.scores(view), expected)
        assert_array_equal(model.scores(view[:3]), expected[:3])
        assert_array_equal(model.scores(pd.DataFrame(view, copy=False)), expected)


@pytest.mark.parametrize("bits", [2, 5, 7, 8])
@pytest.mark.parametrize("columns", [2, 9, 300])
def test_projections_at_their_largest_sums(columns, bits, each_isa):
    forest = random_forest(columns=columns, projections=3 * columns % 37, style="grid", trees=9)
    p, half = forest.projection, 2 ** (bits - 1)
    weights = np.where(p.weights < 0, -half, half - 1).astype(np.int8)
    shift = np.full_like(p.shift, (columns * half * 16).bit_length())
    fill = np.full_like(p.fill, -128)
    p = dataclasses.replace(p, weights=weights, shift=shift, bias=7 << np.int32(shift), fill=fill)
    forest = dataclasses.replace(forest, projection=p)
    signs = np.sign(weights[:4], dtype=np.float32) * 1e9
    rows = np.vstack([signs, -signs, np.where(signs > 0, np.nan, 1e9), random_rows(forest, 20)])
    rows, scores = np.tile(np.float32(rows), (32, 1)), plain_scores(forest, np.float32(rows))
    for _ in each_isa():
        assert_array_equal(Model(forest).scores(rows), np.tile(scores, (32, 1)))


def test_float64_is_rounded_to_float32_first():
    forest = random_forest(style="wild")
    rows = random_rows(forest, 600)
    nudged = rows.astype(np.float64) * (1 + 1e-12)
    assert_array_equal(Model(forest).scores(nudged), plain_scores(forest, rows))


def test_threads_give_the_same_scores():
    forest = assorted_forests()[0]
    model, (rows, scores) = Model(forest), rows_and_scores(forest, 30_000)
    with ThreadPoolExecutor(4) as pool:
        for result in pool.map(lambda threads: model.scores(rows, threads=threads), [0, 1, 2, 5]):
            assert_array_equal(result, scores)
    assert_array_equal(model.leaves(rows, threads=3), model.leaves(rows, threads=1))
    with pytest.raises(ValueError, match="threads"):
        model.scores(rows, threads=-1)


def test_other_threads_run_during_a_prediction():
    model = Model(random_forest(trees=200))
    rows, started, order = np.zeros((30_000, 6), np.float32), threading.Event(), []

    def predict():
        started.set()
        model.leaves(rows, threads=1)
        order.append("predicted")

    interval = sys.getswitchinterval()
    sys.setswitchinterval(100)  # so that only a released GIL lets this thread run first
    try:
        worker = threading.Thread(target=predict)
        worker.start()
        started.wait()
        order.append("ran")
        worker.join()
    finally:
        sys.setswitchinterval(interval)
    assert order == ["ran", "predicted"]
