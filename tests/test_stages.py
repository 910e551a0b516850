"""Models of several stages: every engine gives the scores of the one evaluator."""

from dataclasses import replace

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from numpy.testing import assert_array_equal

from forests import any_forest, plain_scores, random_forest, random_rows
from stages import any_network, assorted_networks, network_rows, random_network
from treeattn.model import Forest, Linear, Model, Task, evaluate
from treeattn.model.filters import Filters
from treeattn.model.stages import Axis, Network, Pool, Shape, Stage


def linear(weights, columns=1, **changes):
    """On whole numbers, as they are."""
    zeros, weights = np.zeros(columns), np.array(weights, np.int8)
    plain = Linear.reading(np.arange(columns), zeros, zeros, zeros)
    outputs = np.zeros(len(weights), np.int32)
    return replace(plain, weights=weights, bias=outputs, shift=outputs.astype("u1"), **changes)


def chained(shape, outputs, *stages):
    first, *others = stages
    stages = [replace(first, reads_input=True), *others]
    stages[-1] = replace(stages[-1], adds=True)
    return Network(
        Task.VALUES, Shape(*shape), tuple(stages), np.ones(outputs, "f4"), np.zeros(outputs)
    )


def along(*axis):
    return Axis(1, 1), Axis(*axis)


@pytest.mark.parametrize(
    ("stage", "expected"),
    [
        (Stage(linear([[1, 10]]), along(3, 2, 2, 1, 1)), [30, 8, -51]),
        (Stage(linear([[1, -1]], activation=1), along(3, 2, 1, 2)), [2, 0, 6]),
        (Stage(linear([[1, -1]], activation=2), along(3, 2, 1, 2)), [2, 1, 6]),
        (Stage(linear([[1]], gain=np.array([128])), along(5, 1)), [1, -1, 0, -1, -3]),
        (Stage(Pool.MAX, along(3, 2, 2, 1, 1)), [3, 1, -1]),
        (Stage(Pool.SUM, along(2, 3, 0)), [2, -5]),
        (Stage(Pool.MEAN, along(3, 2, 2, 1, 1)), [3, 0, -3]),
    ],
)
def test_each_stage_computes_what_the_manual_says(stage, expected):
    network = chained((1, 5, 1), len(expected), Stage(linear([[1]]), along(5, 1)), stage)
    rows = np.float32([[3, -2, 1, -1, -5]])
    assert (
        evaluate.scores(network, rows).tolist()
        == Model(network).scores(rows).tolist()
        == [expected]
    )


@given(any_forest)
def test_the_evaluator_agrees_with_the_plain_walk(forest):
    rows = random_rows(forest, 12)
    assert_array_equal(evaluate.scores(Network.of(forest), rows), plain_scores(forest, rows))


@settings(max_examples=150)
@given(any_network)
def test_the_engine_and_the_stored_stages_agree_with_the_evaluator(network):
    model, rows = Model(network), network_rows(network, 70, 1)
    expected = evaluate.scores(network, rows)
    assert_array_equal(evaluate.scores(model.network, rows), expected)
    assert Model(model.network).nbytes <= model.nbytes + 8
    for count in (0, 1, 17, 70):
        assert_array_equal(model.scores(rows[:count]), expected[:count])


def test_the_assorted_networks_have_every_stage():
    networks = assorted_networks()
    operations = [stage.operation for network in networks for stage in network.stages]
    assert {op if isinstance(op, Pool) else type(op) for op in operations} == {
        *Pool,
        Linear,
        Forest,
        Filters,
    }


@pytest.mark.parametrize("network", assorted_networks())
def test_any_batch_instruction_set_and_device_gives_the_same_scores(network, each_isa, device):
    rows = network_rows(network, 1100)
    expected = evaluate.scores(network, rows)
    for _ in each_isa():
        model = Model(network)
        assert_array_equal(model.scores(np.asfortranarray(rows, np.float64), threads=2), expected)
        for count in (1, 3, 49):
            assert_array_equal(model.scores(rows[:count]), expected[:count])
    assert_array_equal(model.class_indices(rows), expected.argmax(1))
    assert_array_equal(
        model.to_torch().to(device).scores(torch.tensor(rows, device=device)).cpu(), expected
    )


def test_long_sums_are_exact(each_isa):
    weights = np.full((2, 3000), -128)
    weights[1, ::7] = 127
    stage = replace(linear(weights, 3000), shift=np.uint8([0, 0]))
    network, rows = chained((1, 1, 3000), 2, Stage(stage)), np.full((20, 3000), -127, "f4")
    for _ in each_isa():
        assert_array_equal(Model(network).scores(rows), evaluate.scores(network, rows))


def test_a_depthwise_stage_stores_no_zeros():
    depthwise = (np.eye(32)[:, None] * np.arange(-4, 5)[:, None]).reshape(32, -1)
    sizes = [
        Model(chained((1, 9, 32), 32, Stage(linear(w, 32)))).nbytes
        for w in (depthwise, depthwise - 1)
    ]
    assert sizes[0] < 200 < 4000 < sizes[1]


LARGE = Stage(linear(np.full((1, 200), 127), 200))


@pytest.mark.parametrize(
    ("network", "cause"),
    [
        (
            chained((1, 1, 200), 1, LARGE, Stage(Pool.SUM, along(1, 6)), Stage(linear([[1]]))),
            "overflow",
        ),
        (chained((1, 1, 200), 1, LARGE, Stage(Pool.MEAN, along(1, 999))), "overflow"),
        (chained((1, 1, 200), 2, LARGE), "a value for each score"),
        (chained((1, 2, 200), 1, LARGE), "disagree in shape, or with its window"),
        (chained((1, 2, 1), 1, Stage(Pool.MAX)), "malformed"),
        (chained((1, 2, 3), 3, Stage(random_forest(columns=5))), "not those of its window"),
        (
            replace(chained((1, 1, 200), 1, LARGE), stages=(replace(LARGE, reads_input=True),)),
            "must add",
        ),
    ],
)
def test_unsound_stages_are_refused(network, cause):
    with pytest.raises(ValueError, match=cause):
        Model(network)


@settings(max_examples=10)
@given(any_network)
def test_every_stage_is_worded_explained_and_drawn(network):
    model, row = Model(network), network_rows(network, 1)
    if model.network.forest is not None:
        return
    why = model.explain(row[0])
    assert_array_equal(why.scores, model.scores(row)[0])
    assert_array_equal(why.prediction, model.predict(row)[0])
    for text in (model.rules(), str(why)):
        assert all(f"stage {at}: " in text for at in range(len(network.stages)))
    assert len(model.plot().axes) + 1 == len(model.plot(row[0]).axes) == len(network.stages) + 1
    plt.close("all")


def test_a_channels_effect_is_what_is_lost_without_it():
    hidden = Stage(linear([[1, 0], [0, 1]], 2, activation=1))
    model = Model(chained((1, 1, 2), 1, hidden, Stage(linear([[3, -2]], 2))))
    why = model.explain([5, 4])
    assert (why.prediction, why.effects[0].tolist()) == (7, [15, -8])
    assert "s0_0 is 5; effect +15" in str(why)
    assert "s0_1 = max(0, 0 + dot(level, [0, 1]))" in model.rules()


def test_what_needs_one_forest_says_so():
    model = Model(random_network())
    for use in (lambda: model.forest, lambda: model.leaves(network_rows(model.network, 1))):
        with pytest.raises(ValueError, match="one forest"):
            use()
