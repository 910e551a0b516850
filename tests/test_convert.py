"""Other libraries' trees predict the same once converted."""

import joblib
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import ensemble, tree
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

from treeattn import Model, convert

lightgbm, xgboost = pytest.importorskip("lightgbm"), pytest.importorskip("xgboost")
FEW = {"n_estimators": 12, "n_jobs": 1}
QUIET = FEW | {"verbose": -1, "min_data_per_group": 5, "min_child_samples": 5}


def table(seed, rows=600, words=True, gaps=True):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"top speed": rng.normal(size=rows), "load": rng.integers(60, size=rows) / 10})
    kinds = rng.integers(12, size=rows)
    value = X["top speed"] + np.sin(X["load"]) + kinds % 3 + rng.normal(0, 0.2, rows)
    X["kind"] = pd.Categorical(np.array(list("zyxwvutsrqpo"))[kinds]) if words else kinds
    if gaps:
        X = X.mask(rng.random(X.shape) < 0.1)
    return X, value


def targets(value, classes):
    names = np.array(["low", "mid", "top"])[pd.qcut(value, classes or 1, labels=False)]
    return names if classes else 1000 + value


def assert_same(model, fitted, X):
    if hasattr(fitted, "classes_"):
        assert_allclose(model.predict_proba(X), fitted.predict_proba(X), atol=1e-3)
        assert np.mean(model.predict(X) == fitted.predict(X)) > 0.995
    else:
        assert_allclose(model.predict(X), fitted.predict(X), atol=2e-3, rtol=0)


WITH_WORDS = {
    "lightgbm": (lightgbm.LGBMClassifier, lightgbm.LGBMRegressor, QUIET),
    "its forest": (
        *(lightgbm.LGBMClassifier, lightgbm.LGBMRegressor),
        QUIET | {"boosting_type": "rf", "subsample": 0.7, "subsample_freq": 1},
    ),
    "xgboost": (xgboost.XGBClassifier, xgboost.XGBRegressor, FEW | {"enable_categorical": True}),
    "dart": (
        *(xgboost.XGBClassifier, xgboost.XGBRegressor),
        FEW | {"enable_categorical": True, "booster": "dart", "rate_drop": 0.3},
    ),
    "histograms": (
        *(ensemble.HistGradientBoostingClassifier, ensemble.HistGradientBoostingRegressor),
        {"max_iter": 12},
    ),
}
WITH_NUMBERS = {
    "tree": (tree.DecisionTreeClassifier, tree.DecisionTreeRegressor, {"min_samples_leaf": 3}),
    "forest": (ensemble.RandomForestClassifier, ensemble.RandomForestRegressor, FEW),
    "extra": (ensemble.ExtraTreesClassifier, ensemble.ExtraTreesRegressor, FEW | {"max_depth": 5}),
    "boosting": (
        *(ensemble.GradientBoostingClassifier, ensemble.GradientBoostingRegressor),
        {"n_estimators": 12},
    ),
}


@pytest.mark.parametrize("classes", [0, 2, 3])
@pytest.mark.parametrize("name", [*WITH_WORDS, *WITH_NUMBERS])
def test_each_kind_predicts_the_same_on_new_rows(name, classes, tmp_path):
    classifier, regressor, options = (WITH_WORDS | WITH_NUMBERS)[name]
    (X, value), (new, _) = (table(n, 600, name in WITH_WORDS, name != "boosting") for n in (0, 1))
    y = targets(value, classes)
    if classes and "xgboost" in classifier.__module__:
        y = np.unique(y, return_inverse=True)[1]
    fitted = (classifier if classes else regressor)(random_state=0, **options).fit(X, y)
    convert(fitted).save(tmp_path / "m.tam")
    model = Model.load(tmp_path / "m.tam")
    assert_same(model, fitted, new)
    assert_array_equal(model.scores(new[new.columns[::-1]]), model.scores(new))


@settings(max_examples=12)
@given(st.integers(0, 100), st.sampled_from(["lightgbm", "xgboost", "histograms", "forest"]))
def test_floats_on_and_beside_each_threshold_go_the_same_way(seed, name):
    rng, (_, regressor, options) = np.random.default_rng(seed), (WITH_WORDS | WITH_NUMBERS)[name]
    X = (rng.normal(size=(200, 1)) * 10.0 ** (seed % 9 - 4)).astype(np.float32)
    fitted = regressor(**options).fit(X, rng.normal(size=200))
    model = convert(fitted)
    on = model.forest.conditions.value
    on = on[abs(on) > 1e-30]  # LightGBM takes smaller values for 0
    rows = np.concatenate([np.nextafter(on, -np.inf), on, np.nextafter(on, np.inf), [0, np.nan]])
    assert_same(model, fitted, rows[:, None].astype(np.float32))


@pytest.mark.parametrize("start", [0, 1.7e9])
@pytest.mark.parametrize("name", ["lightgbm", "histograms"])
def test_decimals_halfway_between_training_values_go_the_same_way(name, start):
    _, regressor, options = WITH_WORDS[name]
    X = start + np.arange(0, 100, 2).repeat(30)[:, None] / (1 if start else 10)
    fitted = regressor(**options).fit(X, np.random.default_rng(0).normal(size=50).repeat(30))
    assert_same(convert(fitted), fitted, start + np.arange(100)[:, None] / (1 if start else 10))


def test_large_sets_of_numbered_categories_and_unknown_ones():
    rng = np.random.default_rng(0)
    X, effect = rng.integers(240, size=(5000, 1)), rng.normal(size=240)
    options = QUIET | {"max_cat_threshold": 200, "cat_smooth": 1}
    fitted = lightgbm.LGBMRegressor(**options).fit(X, effect[X[:, 0]], categorical_feature=[0])
    model = convert(fitted)
    assert max(t.condition.shape[1] for t in model.forest.trees) > 64
    assert_same(model, fitted, np.r_[-1:250, np.nan][:, None])


def test_categories_that_xgboost_stores_cut_short_come_from_the_sample():
    X, value = table(0)
    X["kind"] = X["kind"].cat.rename_categories({"o": "öl"})
    fitted = xgboost.XGBRegressor(enable_categorical=True, **FEW).fit(X, value)
    with pytest.raises(ValueError, match="not ASCII"):
        convert(fitted)
    assert_same(convert(fitted, X), fitted, X)


def test_early_stopping_several_targets_and_other_links():
    X, value = table(0, words=False, gaps=False)
    noise = np.random.default_rng(0).normal(size=len(X))
    stopped = xgboost.XGBRegressor(early_stopping_rounds=3, n_jobs=1)
    assert stopped.fit(X, value, eval_set=[(X, value / 2)], verbose=False).best_iteration < 9
    for fitted in (
        stopped,
        xgboost.XGBRegressor(**FEW).fit(X, np.c_[value, noise]),
        xgboost.XGBClassifier(**FEW).fit(X, np.c_[value > 1, noise > 0]),
        ensemble.RandomForestRegressor(**FEW).fit(X, np.c_[value, noise]),
        ensemble.GradientBoostingClassifier(loss="exponential").fit(X, value > 1),
        lightgbm.LGBMClassifier(sigmoid=0.5, **QUIET).fit(X, value > 1),
        lightgbm.LGBMRegressor(**QUIET).fit(X, 0 * value + 3),
    ):
        assert_same(convert(fitted), fitted, X)


def test_votes_are_probabilities_in_torch_and_in_words():
    X, value = table(0, words=False)
    fitted = ensemble.RandomForestClassifier(max_depth=3, **FEW).fit(X, targets(value, 3))
    model = convert(fitted)
    logits = model.to_torch()(torch.tensor(X.to_numpy()))
    assert_allclose(logits.softmax(1), fitted.predict_proba(X), atol=1e-3)
    assert "in a probability" in model.rules()


@pytest.mark.parametrize(
    ("estimator", "cause"),
    [
        (lightgbm.LGBMRegressor(objective="poisson", **QUIET), "objective 'poisson'"),
        (lightgbm.LGBMRegressor(reg_sqrt=True, **QUIET), "sqrt"),
        (lightgbm.LGBMRegressor(linear_tree=True, **QUIET), "linear_tree"),
        (lightgbm.LGBMRegressor(zero_as_missing=True, **QUIET), "zero_as_missing"),
        (lightgbm.LGBMClassifier(objective="multiclassova", **QUIET), "multiclassova"),
        (xgboost.XGBRegressor(booster="gblinear"), "gblinear"),
        (xgboost.XGBRegressor(missing=-1, **FEW), "missing=-1"),
        (xgboost.XGBRegressor(objective="reg:tweedie", **FEW), "reg:tweedie"),
        (ensemble.HistGradientBoostingRegressor(loss="poisson", max_iter=2), "poisson"),
        (ensemble.AdaBoostClassifier(n_estimators=2), "AdaBoostClassifier"),
        (LogisticRegression(), "LogisticRegression"),
        (make_pipeline(tree.DecisionTreeClassifier()), "the trees inside it"),
    ],
)
def test_what_cannot_be_converted_is_refused_by_name(estimator, cause):
    X, value = table(0, words=False, gaps=False)
    with pytest.raises(ValueError, match=f"cannot convert.*{cause}"):
        convert(estimator.fit(X, pd.qcut(value, 3, labels=False)))


@pytest.mark.parametrize("classes", [0, 2, 3])
def test_a_budget_keeps_most_of_the_score(classes):
    (X, value), (new, truth) = table(0, 2000), table(1, 2000)
    kind = lightgbm.LGBMClassifier if classes else lightgbm.LGBMRegressor
    fitted = kind(**QUIET | {"n_estimators": 60}).fit(X, targets(value, classes))
    with pytest.raises(ValueError, match="needs a sample"):
        convert(fitted, max_bytes=800)
    small, truth = convert(fitted, X[:300], 800), targets(truth, classes)
    assert small.nbytes <= 800 < convert(fitted).nbytes / 5
    predicted = small.predict(new)
    score = np.mean(predicted == truth) if classes else 1 - np.var(predicted - truth) / truth.var()
    assert score > fitted.score(new, truth) - 0.03


def test_the_command_line_reads_each_librarys_file(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    X, value = table(0)
    X.assign(y=value).to_csv("t.csv", index=False)
    light = lightgbm.LGBMRegressor(**QUIET).fit(X, value)
    extreme = xgboost.XGBRegressor(enable_categorical=True, **FEW).fit(X, value)
    light.booster_.save_model("m.txt")
    extreme.save_model("m.json")
    extreme.save_model("m.ubj")
    joblib.dump(light, "m.joblib")
    files = {"m.txt": light, "m.json": extreme, "m.ubj": extreme, "m.joblib --trust": light}
    for name, fitted in files.items():
        assert "12 trees" in cli(f"convert {name} -o m.tam").out
        cli("predict m.tam t.csv -o out.csv")
        assert_allclose(pd.read_csv("out.csv").prediction, fitted.predict(X), atol=2e-3)
    cli("convert m.txt -o m.tam --max-bytes 300 --sample t.csv")
    assert Model.load("m.tam").nbytes <= 300
    assert "--trust" in cli("convert m.joblib -o m.tam").err
    assert "save_model" in cli("convert t.csv -o m.tam").err
