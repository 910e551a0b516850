import copy
import math
import signal

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from treeattn.hard_trees import HardTrees, Leaves
from treeattn.model import Task
from treeattn.training.polish import Evidence, polish

# Classes on and past the edges of a vector, and more outputs than the native code takes at once.
KINDS = [(Task.CLASSES, v) for v in (1, 3, 8, 9, 26)] + [
    (task, v) for task in (Task.BITS, Task.VALUES) for v in (1, 3, 300)
]


def problem(kind, seed=0, rows=300, trees=3, depth=3, slots=3, inputs=70):
    """Random trees, and targets that follow other random trees."""
    (task, outputs), random = kind, np.random.default_rng(seed)
    draw, shape = random.integers, (trees, 2**depth - 1, slots)

    def random_trees():
        levels = draw(-8, 8, (trees, 2**depth, outputs), np.int32)
        unit, origin = np.full(outputs, 0.1, np.float32), random.normal(size=outputs)
        leaves = Leaves(levels, draw(2, 6, trees, np.int32), unit, origin, -8, 7)
        signs = random.random((2, *shape)) < 0.5
        return HardTrees(task, draw(inputs, size=shape, dtype=np.int32), *signs, leaves)

    low = draw(0, 8, inputs)
    high = np.where(random.random(inputs) < 0.7, 255, low + draw(-1, 4, inputs))
    ranges = np.stack([draw(6, size=inputs), low, high], 1).astype(np.int32)
    weight = (2 * random.random(rows) * (random.random(rows) < 0.9)).astype(np.float32)
    evidence = Evidence(draw(8, size=(rows, 6), dtype=np.uint8), ranges, np.zeros(0), weight)
    teacher = random_trees()
    target = scores(teacher, evidence)
    if task == Task.CLASSES:
        target = target.argmax(1) if outputs > 1 else (target[:, 0] > 0).astype(int)
    elif task == Task.BITS:
        target = np.where(random.random(target.shape) < 0.2, np.nan, target > 0)
    return random_trees(), Evidence(evidence.codes, ranges, target, weight), teacher


def scores(trees, evidence):
    column, low, high = evidence.ranges.T
    bits = (evidence.codes[:, column] >= low) & (evidence.codes[:, column] <= high)
    rows, (count, nodes, slots) = np.arange(len(bits)), trees.inputs.shape
    total = np.tile(trees.leaves.origin, (len(bits), 1))
    for t in range(count):
        node = np.zeros(len(bits), int)
        for _ in range(nodes.bit_length()):
            right = True
            for k in reversed(range(slots)):
                z = bits[rows, trees.inputs[t, node, k]] ^ trees.negate[t, node, k]
                right = np.where(trees.boundary[t, node, k], z & right, z | right)
            node = 2 * node + 1 + right
        total += trees.leaves.levels[t, node - nodes] * trees.leaves.steps[t].astype(float)
    return total


def loss(trees, evidence):
    out, target = scores(trees, evidence), evidence.target
    if trees.task == Task.VALUES:
        costs = np.square(out - target).sum(1) / 2
    elif trees.task == Task.CLASSES and out.shape[1] > 1:
        costs = np.logaddexp.reduce(out, 1) - out[np.arange(len(out)), target]
    else:
        costs = np.nansum(np.logaddexp(0, out) - target.reshape(out.shape) * out, 1)
    return costs @ evidence.weight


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
    price=st.sampled_from([0, 0.3, 2.5, math.inf]),
)
def test_no_sweep_without_rent_raises_the_loss(isa, kind, price, **shape):
    trees, evidence, _ = problem(kind, **shape)
    for seed in range(3):
        before = loss(trees, evidence)
        polish(trees, evidence, price=price, seed=seed)
        assert loss(trees, evidence) <= before * (1 + 1e-5) + 1e-4
        assert -8 <= trees.leaves.levels.min() <= trees.leaves.levels.max() <= 7


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_sweeps_learn_from_random_trees_and_follow_the_seed(isa, kind):
    trees, evidence, _ = problem(kind, rows=600)
    twin, before = copy.deepcopy(trees), loss(trees, evidence)
    for seed in range(6):
        polish(trees, evidence, seed=seed)
        polish(twin, evidence, seed=seed)
    assert loss(trees, evidence) < 0.5 * before
    np.testing.assert_array_equal(scores(trees, evidence), scores(twin, evidence))


@given(seed=st.integers(0, 999), slot=st.integers(0, 2), inputs=st.sampled_from([20, 130]))
def test_a_planted_wrong_slot_is_found(isa, seed, slot, inputs):
    _, evidence, trees = problem((Task.VALUES, 3), seed, trees=1, slots=slot + 1, inputs=inputs)
    trees.inputs[0, 0, 0] = (trees.inputs[0, 0, 0] + 1) % inputs
    trees.negate[0, 0, 0] ^= True
    polish(trees, evidence, price=0.01)
    assert loss(trees, evidence) < 1e-6


@pytest.mark.parametrize("slot", range(4))
def test_each_slot_of_a_chain_is_searched(isa, slot):
    codes = (np.arange(256)[:, None] >> np.arange(8) & 1).astype(np.uint8)
    ranges = np.array([(column, 1, 1) for column in range(8)], np.int32)
    levels, one = np.array([[[-3], [3]]], np.int32), np.ones(1, np.float32)
    leaves = Leaves(levels, np.ones(1, np.int32), one, np.zeros(1), -3, 3)
    inputs, boundary = np.array([[[0, 1, 2, 3]]], np.int32), np.array([[[1, 0, 0, 1]]], bool)
    trees = HardTrees(Task.BITS, inputs, np.zeros_like(boundary), boundary, leaves)
    target = codes[:, :1] & codes[:, 1:4].any(1, keepdims=True)
    trees.inputs[0, 0, slot], trees.negate[0, 0, slot] = 7, True
    evidence = Evidence(codes, ranges, target, np.ones(256, np.float32))
    for _ in range(2):
        polish(trees, evidence)
    np.testing.assert_array_equal(scores(trees, evidence) > 0, target)


@given(kind=st.sampled_from(KINDS), seed=st.integers(0, 999), price=st.sampled_from([2, math.inf]))
def test_an_infinite_rent_prunes_everything(kind, seed, price):
    trees, evidence, _ = problem(kind, seed)
    polish(trees, evidence, price=price, rent=math.inf)
    assert not trees.boundary.any()


@given(kind=st.sampled_from(KINDS[:7]), seed=st.integers(0, 999), rent=st.floats(0.1, 30))
def test_pruning_costs_at_most_the_rent_of_each_slot(kind, seed, rent):
    _, evidence, trees = problem(kind, seed)
    before, slots = loss(trees, evidence), trees.boundary.size
    polish(trees, evidence, price=math.inf, rent=rent)
    assert loss(trees, evidence) <= before + rent * slots


def test_a_signal_ends_a_long_sweep():
    trees, evidence, _ = problem((Task.BITS, 1), rows=20_000, trees=1)
    leaves, copies = trees.leaves, 5000
    trees.inputs, trees.negate, trees.boundary, leaves.levels, leaves.scales = (
        array.repeat(copies, 0)
        for array in (trees.inputs, trees.negate, trees.boundary, leaves.levels, leaves.scales)
    )
    last = trees.boundary[-1].copy()
    handler = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.1)
        with pytest.raises(KeyboardInterrupt):
            polish(trees, evidence, rent=math.inf)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, handler)
    assert last.any()
    np.testing.assert_array_equal(trees.boundary[-1], last)


def test_evidence_that_does_not_suit_the_trees_is_refused():
    trees, evidence, _ = problem((Task.CLASSES, 3))
    for change, message in (
        ({"target": evidence.target + 3}, "a class is not from 0 to 2"),
        ({"target": evidence.target[1:]}, "do not suit 300 rows"),
        ({"ranges": evidence.ranges[:5]}, "a slot's input"),
        ({"codes": evidence.codes[:, :2]}, "a range's column"),
    ):
        with pytest.raises(ValueError, match=message):
            polish(trees, Evidence(**vars(evidence) | change))
