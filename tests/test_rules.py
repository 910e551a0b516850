import itertools
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from forests import random_forest, random_rows, random_tree
from readable import (
    FRUIT,
    HEAVY,
    HUGE,
    NO_WIDTH,
    RED,
    WIDE,
    Interpreter,
    fruit_model,
    tree,
    user_rows,
    with_awkward_names,
)
from treeattn.model import Column, Conditions, Model, Schema, Task
from treeattn.model.explain.simplify import exit_taken
from treeattn.model.explain.wording import Wording

STUMP = [[~0, ~1]], [[1, 0, 0], [0, 1, 0]]


def evaluate(model, rows):
    interpreter = Interpreter(model.schema)
    code = interpreter.compile(model.rules(), "exec")
    return [interpreter.run(code, row)[1] for row in rows]


def questions(model):
    lines = [line.strip() for line in model.rules().splitlines()]
    return [line.split(" ", 1)[1][:-1] for line in lines if line.startswith(("if ", "elif "))]


def bit_model(seed, inputs, depth, slots):
    forest = random_forest(seed, task=Task.BITS, columns=inputs, outputs=2, trees=1)
    bits = Conditions(
        np.arange(inputs, dtype=np.int32),
        np.zeros(inputs, np.uint8),
        np.full(inputs, 0.5, np.float32),
        np.zeros(inputs, bool),
    )
    trees = (random_tree(np.random.default_rng(seed), inputs, 2, depth, slots, 8),)
    return Model(replace(forest, conditions=bits, trees=trees))


def test_rules_use_the_users_names():
    assert fruit_model().rules().split("\n\n")[1:] == [
        "# Each tree adds points to the score. A point is 0.5 in a logit.\n"
        "score = {'apple': 0, 'cherry': 0, 'melon': 0}",
        """\
# tree 0: 74% of the trees' spread
if `weight (g)` > 20:
    if `weight (g)` > 900 or (width > 7.1 and colour != 'red'):
        score += {'melon': 5}
    else:
        score += {'apple': 4, 'melon': 1}
else:
    score += {'cherry': 6}""",
        """\
# tree 1: 26% of the trees' spread
if colour == 'red':
    score += {'apple': 1, 'cherry': 1}
else:
    score += {'melon': 1, 'cherry': -2}""",
        "fruit = highest(score)  # the first, in a tie\n",
    ]


@settings(max_examples=120)
@given(
    seed=st.integers(0, 10**6),
    task=st.sampled_from(Task),
    outputs=st.sampled_from([1, 3]),
    trees=st.sampled_from([1, 3]),
    projections=st.sampled_from([0, 2]),
    ramps=st.sampled_from([0, 2]),
    style=st.sampled_from(["grid", "short", "wild"]),
    slots=st.integers(1, 6),
    columns=st.sampled_from([2, 10]),
)
def test_the_printed_rules_give_the_models_predictions(seed, **shape):
    forest = random_forest(seed, depth=4, conditions=20, prune=0.2, ragged=seed % 2, **shape)
    model = with_awkward_names(forest)
    rows = user_rows(random_rows(forest, 60, seed), model.schema)
    assert evaluate(model, rows) == model.predict(rows).reshape(len(rows), -1).tolist()


@pytest.mark.parametrize("depth", [0, 9])
def test_the_rules_of_a_boolean_function_name_bare_inputs(depth):
    model = bit_model(0, inputs=9, depth=depth, slots=6)
    rows = list(itertools.product([0.0, 1.0], repeat=9))
    assert ">" not in model.rules()
    assert evaluate(model, rows) == model.predict(rows).tolist()


@pytest.mark.parametrize(
    ("chain", "question"),
    [
        ([(HEAVY, 0, 1), (HUGE, 0, 1)], "`weight (g)` > 900"),
        ([(HUGE, 0, 0), (HEAVY, 0, 1)], "`weight (g)` > 20"),
        ([(RED, 0, 1), (WIDE, 0, 0), (RED, 1, 1)], "colour == 'red' and width > 7.1"),
        ([(RED, 0, 1), (WIDE, 0, 0), (WIDE, 1, 1)], "colour == 'red'"),
        ([(NO_WIDTH, 1, 1), (WIDE, 0, 1)], "width > 7.1"),
    ],
)
def test_a_chain_loses_its_redundant_literals(chain, question):
    assert questions(fruit_model(tree([chain], *STUMP))) == [question]


def test_what_the_path_has_settled_is_not_asked_again():
    chains = [[(HUGE, 0, 1)], [(HUGE, 0, 1)], [(HEAVY, 0, 1), (RED, 0, 1)]]
    model = fruit_model(tree(chains, [[1, 2], [~0, ~1], [~2, ~3]], np.eye(3)[[0, 1, 1, 2]]))
    assert questions(model) == ["`weight (g)` > 900", "colour == 'red'"]


def test_a_question_that_changes_nothing_is_left_out():
    model = fruit_model(tree([[(RED, 0, 1)]], [[~0, ~1]], [[3, 0, 0], [5, 1, 0]]))
    assert model.rules().endswith("# tree 0\nfruit = 'apple'\n")


@given(st.integers(0, 10**6))
def test_every_literal_that_is_left_matters_to_some_row(seed):
    model = bit_model(seed, inputs=5, depth=3, slots=4)
    every_row = itertools.product([False, True], repeat=len(model.forest.conditions.feature))
    stack = [(Wording(model.forest, model.schema).root(0), list(every_row))]
    while stack:
        node, rows = stack.pop()
        assert rows
        ways = [exit_taken(node.exits, node.default, row)[1] for row in rows]
        for k in range(len(node.exits)):
            without = node.exits[:k] + node.exits[k + 1 :]
            assert ways != [exit_taken(without, node.default, row)[1] for row in rows]
        for right, child in enumerate(node.children):
            stack.append((child, [row for row, w in zip(rows, ways, strict=True) if w == right]))


def test_the_route_of_a_missing_number_is_stated_once():
    forest = fruit_model().forest
    routes = replace(forest.conditions, if_missing=forest.conditions.value == 20)
    text = Model(replace(forest, conditions=routes), FRUIT).rules()
    assert "missing `weight (g)` counts as 900\n" in text
    assert "is missing" not in text


def test_a_regression_shows_its_leaves_in_the_targets_units():
    schema = Schema(FRUIT.columns, ("price",))
    stump = tree([[(RED, 0, 1)]], [[~0, ~1]], [[-3], [7]])
    text = fruit_model(stump, schema=schema, task=Task.VALUES).rules()
    assert "score -= 3  # price -1.5" in text
    assert text.endswith("price = 0.0 + 0.5 * score\n")


def test_a_tree_deeper_than_the_call_stack_is_printed():
    n = 1500
    forest = random_forest(columns=1, outputs=2, trees=1)
    steps = np.zeros(n, np.int32), np.zeros(n, np.uint8), np.arange(n, dtype="f4"), np.zeros(n, "?")
    children = [[i + 1 if i + 1 < n else ~n, ~i] for i in range(n)]
    leaves = [[999 * (i % 2), 500] for i in range(n + 1)]
    ladder = tree([[(i, 1, 1)] for i in range(n)], children, leaves)
    forest = replace(forest, conditions=Conditions(*steps), trees=(ladder,))
    model = Model(forest, Schema((Column("x"),), ("y",)))
    assert questions(model) == [f"x <= {i}" for i in range(n)]
