import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from forests import random_forest, random_rows
from readable import Interpreter, fruit_model, user_rows, with_awkward_names
from treeattn.model import Model, Task

MELON = {"weight (g)": 1200, "width": None, "colour": "green"}


def test_an_explanation_gives_the_conditions_met_and_each_trees_share():
    assert (
        str(fruit_model().explain(MELON))
        == """\
fruit = 'melon'
log-odds of 'melon' against 'apple': 3, from a start of 0

tree     effect  share  conditions met
   0       +2.5   +83%  `weight (g)` > 900
   1       +0.5   +17%  colour != 'red'

`weight (g)` = 1200
colour = 'green'"""
    )


@pytest.mark.parametrize(
    "row",
    [
        list(MELON.values()),
        [list(MELON.values())],
        np.array(list(MELON.values()), object),
        pd.Series(MELON)[::-1],
        pd.DataFrame([MELON]),
    ],
)
def test_a_row_may_come_in_any_form(row):
    assert str(fruit_model().explain(row)) == str(fruit_model().explain(MELON))


def test_several_rows_are_refused():
    with pytest.raises(ValueError, match=r"one row .* 2 were given"):
        fruit_model().explain(pd.DataFrame([MELON, MELON]))


@settings(max_examples=40)
@given(
    seed=st.integers(0, 10**6),
    task=st.sampled_from(Task),
    outputs=st.sampled_from([1, 3]),
    projections=st.sampled_from([0, 2]),
    style=st.sampled_from(["grid", "short", "wild"]),
)
def test_the_conditions_hold_for_the_row_and_lead_any_row_to_its_leaf(seed, **shape):
    forest = random_forest(seed, columns=4, trees=3, slots=4, conditions=20, **shape)
    model = with_awkward_names(forest)
    rows = user_rows(random_rows(forest, 40, seed), model.schema)
    why = model.explain(rows[0])
    assert np.array_equal(why.prediction, model.predict(rows)[0])
    assert np.array_equal(why.scores, model.scores(rows)[0])
    assert np.array_equal(why.scores, model.forest.bias + sum(t.scores for t in why.trees))

    interpreter = Interpreter(model.schema)
    rules = interpreter.compile(model.rules(), "exec")
    scopes = [interpreter.run(rules, row)[0] for row in rows]
    for share in why.trees:
        met = interpreter.compile(" and ".join(share.conditions) or "True", "eval")
        meeting = [bool(eval(met, scope)) for scope in scopes]
        assert meeting[0]
        assert (model.leaves(rows)[meeting, share.tree] == share.leaf).all()


@pytest.mark.parametrize("outputs", [1, 4])
def test_the_effects_add_up_to_the_log_odds(outputs):
    model = Model(random_forest(outputs=outputs))
    for row in random_rows(model.forest, 10):
        why = model.explain(row)
        second, best = np.sort(model.predict_proba([row])[0])[-2:]
        assert why.start + sum(t.effect for t in why.trees) == pytest.approx(np.log(best / second))
        assert sum(abs(t.share) for t in why.trees) == pytest.approx(1)


def test_the_effects_of_a_regression_add_up_to_its_value():
    model = Model(random_forest(task=Task.VALUES, outputs=1))
    row = random_rows(model.forest, 1)
    why = model.explain(row)
    assert why.start + sum(t.effect for t in why.trees) == pytest.approx(why.prediction, rel=1e-12)
