"""The scikit-learn estimators. Where accuracy is not the point, they train for a few steps."""

import pickle
import random
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.datasets import load_digits
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import (
    check_dataframe_column_names_consistency,
    parametrize_with_checks,
)

from readable import Interpreter, user_rows
from treeattn import Model
from treeattn import TreeAttentionClassifier as Classifier
from treeattn import TreeAttentionRegressor as Regressor
from treeattn.model import to_rows
from treeattn.tabular.ensemble import Ensemble
from treeattn.tabular.holdout import hold_out

X = np.random.default_rng(0).normal(size=(400, 3))
Y = (X[:, 0] > 0).astype(int)
FRAME = pd.DataFrame(X, columns=list("abc"))
TARGETS = {
    "two classes": (Classifier, Y),
    "five classes": (Classifier, np.digitize(X[:, 0] + X[:, 1], [-1, -0.3, 0.3, 1])),
    "labels": (Classifier, X > 0),
    "value": (Regressor, 1e4 + X[:, 0] * X[:, 1]),
    "values": (Regressor, X[:, :2] * [1e-3, 1e5]),
}


def quick(kind=Classifier, **settings):
    return kind(**{"effort": 0.1, "random_state": 0} | settings)


@pytest.fixture(scope="module")
def mixed():
    """A table of every kind of column, and a model of it with projections."""
    rng = np.random.default_rng(1)
    frame = FRAME.assign(
        town=rng.choice([*"pqrstuv", None], 400),
        size=pd.qcut(rng.random(400), 3),
        day=pd.to_datetime(rng.integers(0, 9999, 400), unit="D"),
        flag=pd.array(rng.choice([True, False, None], 400), "boolean"),
        c=FRAME.c.mask(FRAME.c > 1),
    )
    points = X[:, 0] + X[:, 1] + 2 * frame.town.isin([*"pqr"]) - 2 * frame.c.isna()
    y = pd.Series(np.where(points > 0.5, "yes", "no"), name="answer")
    return frame, y, quick(effort=0.5, projections=2).fit(frame, y)


@parametrize_with_checks(
    [quick(Classifier), quick(Regressor)],
    expected_failed_checks=lambda _: {
        "check_sample_weight_equivalence_on_dense_data": "repeated rows make other batches"
    },
)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("kind", [Classifier, Regressor])
def test_column_names_are_checked(kind):
    check_dataframe_column_names_consistency(kind.__name__, quick(kind))


def test_a_pipeline_is_searched_and_passes_weights_on():
    pipeline = make_pipeline(StandardScaler(), quick())
    grid = GridSearchCV(pipeline, {"treeattentionclassifier__max_bytes": [36, 400]}, cv=2)
    grid.fit(X, TARGETS["five classes"][1], treeattentionclassifier__sample_weight=1 + Y)
    assert grid.best_params_ == {"treeattentionclassifier__max_bytes": 400}
    assert grid.best_score_ > 0.6


def test_digits_are_learned_within_two_kilobytes():
    pixels, digits = load_digits(return_X_y=True)
    fitted = quick(max_bytes=2048, effort=0.3).fit(pixels[::2], digits[::2])
    assert fitted.model_.nbytes <= 2048
    assert fitted.score(pixels[1::2], digits[1::2]) > 0.9


def test_a_pickle_a_file_and_the_printed_rules_predict_alike(mixed, tmp_path):
    frame, y, fitted = mixed
    expected = fitted.predict(frame).tolist()
    assert fitted.score(frame, y) > 0.95
    assert pickle.loads(pickle.dumps(fitted)).predict(frame).tolist() == expected
    fitted.model_.save(tmp_path / "m.tam")
    model = Model.load(tmp_path / "m.tam")
    assert model.predict(frame.iloc[:, ::-1]).tolist() == expected
    assert "mix[0]" in model.rules()
    reader = Interpreter(model.schema)
    code = reader.compile(model.rules(), "exec")
    rows = user_rows(to_rows(frame, model.schema), model.schema)
    assert [reader.run(code, row)[1][0] for row in rows] == expected


def test_a_row_gets_one_answer_in_a_table_of_any_size_or_kind(mixed):
    frame, _, fitted = mixed
    expected = fitted.decision_function(frame)
    for rows in (1, 7, 129):
        np.testing.assert_array_equal(fitted.decision_function(frame[:rows]), expected[:rows])
    worded = frame.astype({"size": str})
    for table in (worded.astype({"town": "category"}), worded.astype(object), pa.table(worded)):
        np.testing.assert_array_equal(fitted.decision_function(table), expected)
    assert fitted.model_.explain(frame.iloc[3]).prediction == fitted.predict(frame)[3]


def test_new_gaps_categories_and_infinities_take_the_documented_route(mixed):
    frame, _, fitted = mixed

    def scores(**columns):
        return fitted.decision_function(frame.assign(**columns)).tolist()

    assert scores(town="new") == scores(town=None) == scores(town=np.nan) != scores(town="p")
    assert scores(a=np.inf) == scores(a=1e300) == scores(a=99) != scores(a=-np.inf)
    plain = quick(projections=0).fit(np.arange(39)[:, None], np.arange(39) // 13)
    np.testing.assert_array_equal(plain.predict_proba([[np.nan]]), plain.predict_proba([[19]]))


def test_several_labels():
    wanted = (FRAME > 0).add_prefix("is_")
    fitted = quick().fit(FRAME, wanted)
    assert fitted.score(FRAME, wanted) > 0.95
    assert fitted.predict(FRAME).dtype == bool
    np.testing.assert_array_equal(fitted.predict_proba(FRAME) > 0.5, fitted.predict(FRAME))
    assert fitted.model_.schema.outputs == ("is_a", "is_b", "is_c")


def test_several_values_in_their_own_units():
    wanted = X * [1e-30, 1, 0] + [0, 1e9, 0.1]
    predicted = quick(Regressor, effort=0.4).fit(X, wanted).predict(X)
    assert ((predicted - wanted)[:, :2].std(0) < [0.3e-30, 0.3]).all()
    assert (predicted[:, 2] == 0.1).all()


def test_a_constant_target_needs_no_tree():
    fitted = quick(Regressor).fit(X, np.full(400, 0.1))
    assert (fitted.model_.n_nodes, fitted.predict(X[:1])[0]) == (0, 0.1)
    assert "0.1" in fitted.model_.rules()
    assert fitted.model_.explain(X[0]).prediction == 0.1


@settings(max_examples=40)
@given(
    st.sampled_from(sorted(TARGETS)),
    st.integers(0, 12) | st.integers(0, 600),
    st.sampled_from(["auto", 0, 3]),
    st.integers(0, 99),
)
def test_max_bytes_is_honoured_from_the_smallest_size_up(target, spare, projections, seed):
    kind, y = TARGETS[target]
    estimator = quick(kind, max_bytes=0, effort=0.03, projections=projections, random_state=seed)
    with pytest.raises(ValueError, match=r"smallest model of this table takes \d+") as refusal:
        estimator.fit(X, y)
    smallest = int(re.findall(r"\d+", str(refusal.value))[-1])
    with pytest.raises(ValueError, match=f"takes {smallest} bytes"):
        estimator.set_params(max_bytes=smallest - 1).fit(X, y)
    estimator.set_params(max_bytes=smallest + spare).fit(X, y)
    assert estimator.model_.nbytes <= smallest + spare
    assert np.isfinite(estimator.predict(X)).all()


def test_the_smallest_model_spends_a_few_bits_on_a_class():
    uneven = np.digitize(X[:, 0], np.linspace(-2, 2, 9))
    assert quick(max_bytes=32).fit(X, uneven).model_.nbytes <= 32


def test_a_projection_is_kept_where_it_helps_and_never_with_projections_0():
    wide = np.random.default_rng(0).normal(size=(1500, 8))
    slanted = wide.sum(1) > 0
    mixing, raw = (quick(effort=0.3, projections=p).fit(wide, slanted) for p in ("auto", 0))
    assert mixing.validation_score_ > raw.validation_score_
    assert "mix[" in mixing.model_.rules()
    assert raw.model_.forest.projection is None
    assert mixing.feature_importances_.min() > 0.05


def test_no_more_projections_are_learned_than_were_asked_for(monkeypatch):
    monkeypatch.setattr("treeattn.tabular.planner.step_work", lambda *_: 1)  # time for an ensemble
    slanted = X.sum(1) ** 2 > 1
    assert len(quick(projections=2).fit(X, slanted).model_.forest.projection.bias) <= 2


def test_importances_name_the_columns_that_matter():
    shares = quick(Regressor, projections=0).fit(X, 2 * X[:, 2] + X[:, 0]).feature_importances_
    assert shares.sum() == pytest.approx(1)
    assert shares[2] > shares[0] > shares[1]
    assert not quick().fit(0 * X, Y).feature_importances_.any()


def test_weights_decide_between_rows_that_disagree():
    twice, opposed = np.vstack([X, X]), np.append(Y, 1 - Y)
    assert quick().fit(twice, opposed, np.repeat([9, 1], 400)).score(X, Y) > 0.9
    assert quick().fit(twice, opposed, np.repeat([1e300, 9e300], 400)).score(X, Y) < 0.1


def test_rows_of_weight_zero_are_left_out():
    wild, weights = np.append(X[:, 0], [1e35] * 50), np.repeat([1, 0], [400, 50])
    weighted = quick(Regressor).fit(np.vstack([X, X[:50]]), wild, weights)
    assert weighted.model_.to_bytes() == quick(Regressor).fit(X, X[:, 0]).model_.to_bytes()


@pytest.mark.parametrize("target", ["five classes", "labels", "value"])
def test_the_score_on_eval_set_is_the_final_models(target):
    kind, y = TARGETS[target]
    valid = FRAME[300:], y[300:]
    fitted = quick(kind, max_bytes=150).fit(FRAME[:300], y[:300], eval_set=[valid])
    assert fitted.validation_score_ == pytest.approx(fitted.score(*valid), abs=1e-5)
    assert fitted.validation_ == "the validation table"
    assert fitted.history_.valid_scores[-1] == fitted.validation_score_


def test_eval_set_is_not_trained_on():
    fitted = quick().fit(X[:50], Y[:50], eval_set=(X, 1 - Y))
    assert fitted.validation_score_ < 0.6


def test_whole_groups_show_that_runs_of_alike_rows_were_only_memorised():
    rng, runs = np.random.default_rng(0), np.arange(60).repeat(10)
    rows, noise = rng.normal(size=(60, 4))[runs], rng.normal(size=60)[runs]
    by_row = quick(Regressor, effort=0.3).fit(rows, noise)
    by_run = quick(Regressor, effort=0.3).fit(rows, noise, groups=[f"run {r}" for r in runs])
    assert by_row.validation_score_ > 0.6 > 0.3 > by_run.validation_score_
    assert "random rows" in by_row.validation_
    assert "9 of 60 whole groups (90 rows)" in by_run.validation_


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 2)), min_size=2), st.integers(0, 9))
def test_no_group_is_on_both_sides(rows, seed):
    groups, classes = np.array([*rows, (10, 0), (11, 0)]).T
    split = hold_out(np.arange(len(groups)), classes, groups, np.random.default_rng(seed))
    assert sorted([*split.train, *split.valid]) == list(range(len(groups)))
    assert min(len(split.train), len(split.valid)) > 0
    assert not set(groups[split.train]) & set(groups[split.valid])


@pytest.mark.parametrize("seed", range(5))
def test_held_out_groups_cover_the_classes_but_leave_each_in_training(seed):
    groups = np.arange(21).repeat(10)
    classes = np.minimum(groups // 10, 2)  # the last class has one group
    split = hold_out(np.arange(210), classes, groups, np.random.default_rng(seed))
    assert (set(classes[split.train]), set(classes[split.valid])) == ({0, 1, 2}, {0, 1})


@pytest.mark.parametrize("rows", [12, 257])
def test_every_row_is_learned_from(rows):
    """The last row alone has its class."""
    table = np.vstack([X[: rows - 1], [[9, 9, 9]]])
    y = np.append(Y[: rows - 1], 2)
    assert quick(effort=1).fit(table, y).predict(table).tolist() == y.tolist()


@pytest.mark.parametrize(
    "labels", [[3, 7, 42], ["007", "7", "a b"], [False, True], [2**60, 2**60 + 1], [-1.0, 1.0]]
)
@pytest.mark.parametrize(
    "form", [list, np.array, pd.Categorical, lambda y: pd.Series(y, dtype="O")]
)
def test_labels_come_back_as_they_were_given(labels, form):
    index = np.arange(30) % len(labels)
    y = [labels[i] for i in index]
    fitted = quick(projections=0).fit(index[:, None], form(y))
    for predictor in (fitted, fitted.model_):
        assert repr(predictor.predict(index[:, None]).tolist()) == repr(y)


def test_one_class_in_a_thousand_is_learned_and_stays_calibrated():
    rng = np.random.default_rng(0)
    table, fresh = rng.random((2, 20_000, 3))
    rare = (table[:, 0] > 0.9985) & (rng.random(20_000) < 0.7)
    chance = quick(projections=0).fit(table, rare).predict_proba(fresh)[:, 1]
    assert 0.5 < chance.mean() / rare.mean() < 2
    assert 0.45 < chance[fresh[:, 0] > 0.9987].mean() < 0.95


def test_useless_columns_and_thousands_of_categories_do_no_harm():
    rng = np.random.default_rng(0)
    shop = rng.integers(5000, size=30_000)
    frame = pd.DataFrame({"x": rng.normal(size=30_000), "shop": [f"s{s}" for s in shop]})
    frame = frame.assign(
        same=frame.x, one=1, gap=np.nan, none=None, id=frame.index.map("r{}".format)
    )
    with pytest.warns(UserWarning) as notes:
        fitted = quick(effort=0.05).fit(frame, frame.x > 0)
    named = [str(note.message).partition(":")[0] for note in notes]
    assert named == ["ignored 'one', 'gap'", "ignored 'none', 'id'"]
    assert fitted.score(frame.assign(none="new", id="r"), frame.x > 0) > 0.97
    assert not fitted.feature_importances_[3:].any()
    assert fitted.model_.schema.columns[-1].categories == ()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_values_of_any_scale_are_fitted(scale):
    assert quick(projections=2).fit(X * scale, Y).score(X * scale, Y) > 0.97


def test_a_column_that_no_offset_saves_from_float32_is_named():
    frame = FRAME.assign(code=np.arange(400) // 2 + np.tile([10**11, 9 * 10**11], 200))
    with pytest.warns(UserWarning, match="column 'code' has 400 distinct values"):
        assert quick().fit(frame, Y).score(frame, Y) > 0.97


def test_a_masked_value_is_missing():
    masked = np.ma.masked_array(np.ones((400, 1), int), Y[:, None])
    assert quick().fit(masked, Y).predict([[np.nan], [1]]).tolist() == [1, 0]


def test_a_seed_gives_the_same_bytes_and_global_random_states_are_left_alone():
    def states():
        return pickle.dumps(
            (random.getstate(), np.random.get_state(), torch.get_rng_state().numpy())
        )

    before, y = states(), TARGETS["value"][1]
    fits = [quick(Regressor, random_state=seed).fit(X, y) for seed in (5, 5, 6, None)]
    first, again, other, _ = (fitted.model_.to_bytes() for fitted in fits)
    assert first == again != other
    assert states() == before


def fit_with_projections(_=None):
    return quick(projections=2).fit(X, Y).model_.to_bytes()


def test_the_callers_torch_settings_change_nothing(unusual_torch):
    expected = fit_with_projections()
    with unusual_torch:
        assert fit_with_projections() == expected


def test_numpy_may_be_set_to_raise():
    y = TARGETS["five classes"][1]
    with np.errstate(all="raise"):
        assert quick().fit(X, y).predict_proba(X * 1e3).sum() == pytest.approx(400)


def test_fits_in_threads_do_not_disturb_each_other():
    with ThreadPoolExecutor(3) as pool:
        assert set(pool.map(fit_with_projections, range(3))) == {fit_with_projections()}


@pytest.mark.parametrize(
    "setting",
    [
        {"max_bytes": -1},
        {"max_bytes": "4K"},
        {"max_bytes": 4e3},
        {"projections": 257},
        {"projections": True},
        {"effort": 0},
        {"effort": np.nan},
    ],
    ids=str,
)
def test_a_bad_setting_is_named(setting):
    with pytest.raises(ValueError, match=f"{next(iter(setting))} must be"):
        quick(**setting).fit(X, Y)


@pytest.mark.parametrize(
    ("kind", "given", "cause"),
    [
        (Classifier, {"y": ["a", np.nan] * 200}, "missing value, first in row 1"),
        (Classifier, {"y": ["a", 1] * 200}, "only strings or only numbers"),
        (Classifier, {"y": X[:, 0]}, "TreeAttentionRegressor"),
        (Classifier, {"y": np.zeros(400)}, "one class"),
        (Classifier, {"y": np.where(X > 0, "a", "b")}, "only 0 and 1"),
        (Classifier, {"X": np.zeros((5000, 1)), "y": np.arange(5000)}, "limit is 4,096"),
        (Regressor, {"y": ["a", "b"] * 200}, "y must hold finite numbers"),
        (Regressor, {"y": Y.astype("datetime64[s]")}, "dates or durations"),
        (Regressor, {"y": Y * 1e-60}, "rescale"),
        (Regressor, {"y": Y * 1e60}, "rescale"),
        (Classifier, {"X": FRAME.assign(b=[*Y[1:], "oops"])}, "row 399: column 'b' holds 'oops'"),
        (Classifier, {"X": FRAME.assign(b=["1,5", "2,5"] * 200)}, "'b' holds '1,5'.*to_numeric"),
        (Classifier, {"sample_weight": Y - 1}, "negative"),
        (Classifier, {"sample_weight": Y[1:]}, "400 rows"),
        (Classifier, {"groups": 0 * Y}, "one value only"),
        (Classifier, {"groups": X}, "one label a row"),
        (Classifier, {"groups": Y, "eval_set": (X, Y)}, "give one of them"),
        (Classifier, {"eval_set": [(X, Y), (X, Y)]}, "one pair"),
        (Classifier, {"eval_set": (X[:, :2], Y)}, "eval_set: X has 2 columns"),
        (Classifier, {"eval_set": (X, np.where(Y, "a", "b"))}, "eval_set: it has no row"),
    ],
)
def test_bad_data_is_refused_with_its_cause(kind, given, cause):
    with pytest.raises(ValueError, match=cause):
        quick(kind).fit(**{"X": X, "y": Y} | given)


def test_a_failed_fit_leaves_no_old_model_under_new_names():
    fitted = quick().fit(X, Y)
    with pytest.raises(ValueError, match="one class"):
        fitted.fit(FRAME, 0 * Y)
    with pytest.raises(NotFittedError):
        fitted.predict(FRAME)


def rare_flag(rows, seed=0):
    rng = np.random.default_rng(seed)
    table = np.c_[rng.normal(size=(rows, 3)), np.zeros(rows)]
    table[rng.choice(rows, rows // 1000, replace=False), 3] = 1
    return table, table[:, 3] == 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("max_bytes", [None, 48])
def test_a_rare_class_that_one_column_gives_away_is_predicted(max_bytes):
    table, rare = rare_flag(30_000)
    fitted = quick(max_bytes=max_bytes, effort=1, projections=0).fit(table, rare)
    assert (fitted.predict(table) == rare).all()
    assert fitted.predict_proba(table[rare])[:, 1].min() > 0.8


def test_a_class_that_is_never_predicted_is_reported():
    table, rare = rare_flag(3000)
    with pytest.warns(UserWarning, match="never predicts 'rare'"):
        quick().fit(table[:, :1], np.where(rare, "rare", "usual"))


def test_last_steps_that_spoil_the_model_are_undone(monkeypatch):
    train = Ensemble.train

    def spoil(self, rows, until, bar=None):
        train(self, rows, until, bar)
        for run in self.members if rows == len(X) else []:
            run.layer.leaves.data.neg_()
            run.layer.grid.origin.neg_()

    monkeypatch.setattr(Ensemble, "train", spoil)
    monkeypatch.setattr("treeattn.tabular.ensemble.polish", lambda forest, *_, **__: forest)
    assert quick(effort=0.3).fit(X, Y).score(X, Y) > 0.95


def test_recording_the_history_changes_no_model(monkeypatch):
    expected = fit_with_projections()
    monkeypatch.setattr("treeattn.tabular.descent._CHECKS", ())
    assert fit_with_projections() == expected


def test_too_many_columns_are_refused():
    with pytest.raises(ValueError, match="1,048,577 columns, and the limit is 1,048,576"):
        quick().fit(np.zeros((2, 2**20 + 1), np.uint8), [0, 1])


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_forked_child_fits_after_its_parent_used_threads():
    program = """
import os, signal, numpy as np, torch, treeattn
torch.set_num_threads(2)
torch.ones(10**6).exp()
if os.fork() == 0:
    signal.alarm(100)
    X = np.random.default_rng(0).normal(size=(3000, 9))
    print(treeattn.TreeAttentionClassifier(effort=0.05).fit(X, X[:, 0] > 0).n_features_in_)
else:
    os.wait()
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "9\n"


@pytest.mark.parametrize(("size", "time"), [(None, 700), (150, 5000), (2000, 1200)])
def test_a_model_keeps_to_both_budgets(size, time):
    rows = np.random.default_rng(0).normal(size=(600, 5))
    y = (rows[:, 0] + rows[:, 1] * rows[:, 2] > 0).astype(int)
    fitted = Classifier(size, max_instructions=time, effort=0.2, random_state=0).fit(rows, y)
    assert fitted.model_.costs().instructions <= time
    assert fitted.model_.nbytes <= (size or np.inf)
    assert fitted.score(rows, y) > 0.75
    with pytest.raises(ValueError, match="max_instructions is 5, but the smallest"):
        fitted.set_params(max_instructions=5).fit(rows, y)
