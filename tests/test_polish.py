import math
import signal
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from treeattn.model import Forest, Task
from treeattn.model.forest import above, complete_trees
from treeattn.refine.polish import PolishRows, polish

# Classes on and past the edges of a vector, and more outputs than the native code takes at once.
KINDS = [(Task.CLASSES, v) for v in (1, 3, 8, 9, 26)] + [
    (task, v) for task in (Task.BITS, Task.VALUES) for v in (1, 3, 300)
]


LEVELS = (-8, 7)


def forest_of(task, trees, unit, origin):
    """Polish takes the conditions for the rows' inputs, and never looks at them."""
    nothing = above(np.zeros(0), np.zeros(0))
    return Forest(task, 1, nothing, trees, np.zeros(len(unit), np.int32), unit, origin)


def problem(kind, seed=0, rows=300, trees=3, depth=3, slots=3, inputs=70):
    """Random trees, and targets that follow other random trees."""
    (task, outputs), random = kind, np.random.default_rng(seed)
    draw, shape = random.integers, (trees, 2**depth - 1, slots)

    def random_trees():
        levels = draw(-8, 8, (trees, 2**depth, outputs), np.int32)
        unit, origin = np.full(outputs, 0.1, np.float32), random.normal(size=outputs)
        scales, signs = draw(2, 6, trees, np.int32), random.random((2, *shape)) < 0.5
        condition = draw(inputs, size=shape, dtype=np.int32)
        return forest_of(task, complete_trees(condition, *signs, levels, scales), unit, origin)

    low = draw(0, 8, inputs)
    high = np.where(random.random(inputs) < 0.7, 255, low + draw(-1, 4, inputs))
    ranges = np.stack([draw(6, size=inputs), low, high], 1).astype(np.int32)
    weight = (2 * random.random(rows) * (random.random(rows) < 0.9)).astype(np.float32)
    seen = PolishRows(draw(8, size=(rows, 6), dtype=np.uint8), ranges, np.zeros(0), weight)
    teacher = random_trees()
    target = scores(teacher, seen)
    if task == Task.CLASSES:
        target = target.argmax(1) if outputs > 1 else (target[:, 0] > 0).astype(int)
    elif task == Task.BITS:
        target = np.where(random.random(target.shape) < 0.2, np.nan, target > 0)
    return random_trees(), PolishRows(seen.codes, ranges, target, weight), teacher


def scores(trees, seen):
    column, low, high = seen.ranges.T
    bits = (seen.codes[:, column] >= low) & (seen.codes[:, column] <= high)
    rows, (_, nodes, slots) = np.arange(len(bits)), trees.stacked("condition").shape
    total = np.tile(trees.origin, (len(bits), 1))
    for tree in trees.trees:
        node = np.zeros(len(bits), int)
        for _ in range(nodes.bit_length()):
            right = True
            for k in reversed(range(slots)):
                z = bits[rows, tree.condition[node, k]] ^ tree.negate[node, k]
                right = np.where(tree.boundary[node, k], z & right, z | right)
            node = 2 * node + 1 + right
        total += tree.leaves[node - nodes] * tree.scale * trees.unit.astype(float)
    return total


def loss(trees, seen):
    out, target = scores(trees, seen), seen.target
    if trees.task == Task.VALUES:
        costs = np.square(out - target).sum(1) / 2
    elif trees.task == Task.CLASSES and out.shape[1] > 1:
        costs = np.logaddexp.reduce(out, 1) - out[np.arange(len(out)), target]
    else:
        costs = np.nansum(np.logaddexp(0, out) - target.reshape(out.shape) * out, 1)
    return costs @ seen.weight


@pytest.fixture(params=["baseline", ""], ids=["baseline", "widest"], scope="module")
def isa(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TREEATTN_ISA", request.param)
        yield


@pytest.mark.parametrize("kind", KINDS, ids=str)
@settings(max_examples=8)
@given(
    seed=st.integers(0, 999),
    rows=st.sampled_from([1, 5, 63, 64, 65, 600]),
    trees=st.integers(1, 4),
    depth=st.integers(1, 5),
    slots=st.sampled_from([1, 2, 3, 4, 16]),
    inputs=st.sampled_from([1, 9, 64, 65, 130]),
    min_gain=st.sampled_from([0, 0.3, 2.5, math.inf]),
)
def test_no_sweep_without_a_penalty_raises_the_loss(isa, kind, min_gain, **shape):
    trees, seen, _ = problem(kind, **shape)
    for seed in range(3):
        before = loss(trees, seen)
        trees = polish(trees, seen, LEVELS, min_gain=min_gain, seed=seed)
        assert loss(trees, seen) <= before * (1 + 1e-5) + 1e-4
        assert -8 <= trees.stacked("leaves").min() <= trees.stacked("leaves").max() <= 7


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_sweeps_learn_from_random_trees_and_follow_the_seed(isa, kind):
    trees, seen, _ = problem(kind, rows=600)
    twin, before = trees, loss(trees, seen)
    for seed in range(6):
        trees = polish(trees, seen, LEVELS, seed=seed)
        twin = polish(twin, seen, LEVELS, seed=seed)
    assert loss(trees, seen) < 0.5 * before
    np.testing.assert_array_equal(scores(trees, seen), scores(twin, seen))


@given(seed=st.integers(0, 999), slot=st.integers(0, 2), inputs=st.sampled_from([20, 130]))
def test_a_planted_wrong_slot_is_found(isa, seed, slot, inputs):
    _, seen, trees = problem((Task.VALUES, 3), seed, trees=1, slots=slot + 1, inputs=inputs)
    trees.trees[0].condition[0, 0] = (trees.trees[0].condition[0, 0] + 1) % inputs
    trees.trees[0].negate[0, 0] ^= True
    trees = polish(trees, seen, LEVELS, min_gain=0.01)
    assert loss(trees, seen) < 1e-6


@pytest.mark.parametrize("slot", range(4))
def test_each_slot_of_a_chain_is_searched(isa, slot):
    codes = (np.arange(256)[:, None] >> np.arange(8) & 1).astype(np.uint8)
    ranges = np.array([(column, 1, 1) for column in range(8)], np.int32)
    levels, one = np.array([[[-3], [3]]], np.int32), np.ones(1, np.float32)
    inputs, boundary = np.array([[[0, 1, 2, 3]]], np.int32), np.array([[[1, 0, 0, 1]]], bool)
    trees = complete_trees(inputs, np.zeros_like(boundary), boundary, levels, np.ones(1, int))
    trees = forest_of(Task.BITS, trees, one, np.zeros(1))
    target = codes[:, :1] & codes[:, 1:4].any(1, keepdims=True)
    trees.trees[0].condition[0, slot], trees.trees[0].negate[0, slot] = 7, True
    seen = PolishRows(codes, ranges, target, np.ones(256, np.float32))
    for _ in range(2):
        trees = polish(trees, seen, LEVELS)
    np.testing.assert_array_equal(scores(trees, seen) > 0, target)


@given(
    kind=st.sampled_from(KINDS), seed=st.integers(0, 999), min_gain=st.sampled_from([2, math.inf])
)
def test_an_infinite_penalty_prunes_everything(kind, seed, min_gain):
    trees, seen, _ = problem(kind, seed)
    trees = polish(trees, seen, LEVELS, min_gain=min_gain, slot_penalty=math.inf)
    assert not trees.stacked("boundary").any()


@given(kind=st.sampled_from(KINDS[:7]), seed=st.integers(0, 999), slot_penalty=st.floats(0.1, 30))
def test_pruning_costs_at_most_the_penalty_of_each_slot(kind, seed, slot_penalty):
    _, seen, trees = problem(kind, seed)
    before, slots = loss(trees, seen), trees.stacked("boundary").size
    trees = polish(trees, seen, LEVELS, min_gain=math.inf, slot_penalty=slot_penalty)
    assert loss(trees, seen) <= before + slot_penalty * slots


def test_a_signal_ends_a_long_sweep():
    trees, seen, _ = problem((Task.BITS, 1), rows=20_000, trees=1)
    trees = replace(trees, trees=trees.trees * 5000)
    handler = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.1)
        with pytest.raises(KeyboardInterrupt):
            trees = polish(trees, seen, LEVELS, slot_penalty=math.inf)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, handler)


def test_rows_that_do_not_suit_the_trees_is_refused():
    trees, seen, _ = problem((Task.CLASSES, 3))
    for change, message in (
        ({"target": seen.target + 3}, "a class is not from 0 to 2"),
        ({"target": seen.target[1:]}, "do not suit 300 rows"),
        ({"ranges": seen.ranges[:5]}, "a slot's input"),
        ({"codes": seen.codes[:, :2]}, "a range's column"),
    ):
        with pytest.raises(ValueError, match=message):
            polish(trees, PolishRows(**vars(seen) | change), LEVELS)
