"""What each learner of a table is there for, and how their models combine."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from treeattn import Model
from treeattn import TreeAttentionClassifier as Classifier
from treeattn import TreeAttentionRegressor as Regressor
from treeattn.tabular.blend import blend


def fitted(kind, X, y, effort=0.3, **settings):
    return kind(effort=effort, random_state=0, **settings).fit(X, y)


def normal(rows, columns, seed=0):
    return np.random.default_rng(seed).normal(size=(2, rows, columns))


@pytest.mark.parametrize(("categories", "classes"), [(150, 4), (400, 7)])
def test_hundreds_of_categories_go_to_several_classes(categories, classes):
    rng = np.random.default_rng(classes)
    shop = rng.integers(categories, size=25 * categories)
    X, y = pd.DataFrame({"shop": shop.astype(str) + "s"}), rng.integers(classes, size=categories)
    assert fitted(Classifier, X, y[shop]).score(X, y[shop]) >= 0.98


def test_an_interaction_is_found_among_many_columns():
    X, fresh = normal(3000, 60)
    y, answers = ((z[:, 41] > 0) ^ (z[:, 8] > 0) for z in (X, fresh))
    assert fitted(Classifier, X, y).score(fresh, answers) >= 0.95


@pytest.mark.parametrize("sign", [1, -1])
def test_the_bulk_of_a_long_tailed_target_is_still_learned(sign):
    X, fresh = normal(2000, 4, seed=3)
    y, answers = (sign * np.exp(2.5 * z[:, 2]) for z in (X, fresh))
    predicted = fitted(Regressor, X, y).predict(fresh)
    assert np.median(abs(predicted / answers - 1)) <= 0.1


def test_a_noisy_long_tail_is_not_memorised():
    X, fresh = normal(5000, 6)
    mean, answers = (np.exp(1.5 * z[:, 0] + (z[:, 1] > 0)) for z in (X, fresh))
    y = mean * np.random.default_rng(1).lognormal(-0.5, 1, 5000)
    assert fitted(Regressor, X, y).score(fresh, answers) > 0.4


def test_a_smooth_target_gets_ramps_and_steps_get_trees():
    X, fresh = normal(2000, 6)
    smooth = fitted(Regressor, X, np.abs(X.sum(1)), max_bytes=300)
    steps = fitted(Regressor, X, (X[:, 0] > 0.3) + 2.0 * (X[:, 1] > -1), max_bytes=300)
    assert (smooth.design_, steps.model_.n_ramps) == ("ramps", 0)
    assert smooth.score(fresh, np.abs(fresh.sum(1))) > 0.99
    assert fitted(Regressor, X, np.abs(X.sum(1)), projections=0).model_.n_ramps == 0


@settings(max_examples=5)
@given(st.integers(0, 9), st.floats(0.1, 0.9))
def test_a_blend_gives_the_weighted_sum(seed, share):
    X, fresh = normal(300, 3, seed)
    first = fitted(Regressor, X, np.abs(X.sum(1)), 0.1, max_bytes=150).model_
    second = fitted(Regressor, X, np.sign(X[:, 0]), 0.1, projections=0).model_
    expected = share * first.values(fresh) + (1 - share) * second.values(fresh)
    both = Model(blend([first.forest, second.forest], [share, 1 - share]))
    np.testing.assert_allclose(both.values(fresh), expected, atol=0.07)


def test_verbose_shows_every_learner(capsys):
    X, _ = normal(300, 3)
    fitted(Classifier, X, X.sum(1) > X[:, 0] ** 2, 0.1, verbose=True)
    shown = capsys.readouterr().err
    assert all(words in shown for words in ("greedy trees", "ramps", "projections"))
