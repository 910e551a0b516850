import _thread
import signal
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from forests import random_tree
from treeattn.boolean.bit_trees import EXACT, BitTrees
from treeattn.boolean.budget import Budget
from treeattn.boolean.features import Features, telling_inputs
from treeattn.io.function import BooleanFunction, all_rows
from treeattn.model import Model, Tree


def start(x, y, price=EXACT, depth=0, seed=0):
    """A draft from a random tree."""
    function = BooleanFunction.from_arrays(x, y)
    random = np.random.default_rng(seed)
    tree = random_tree(random, *function.shape, depth, slots=3, bits=1, ragged=True)
    return BitTrees.start(function, Features.of_inputs(x.shape[1]), tree, price, random)


def random_table(n_inputs, n_outputs, seed=0, free=0.0):
    random = np.random.default_rng(seed)
    y = random.integers(2, size=(2**n_inputs, n_outputs)).astype(float)
    return all_rows(n_inputs), np.where(random.random(y.shape) < free, np.nan, y)


def wrong(draft):
    function = draft.function
    predicted = Model(draft.forest).predict(function.inputs)
    return int(((predicted != function.outputs) & function.care).sum())


def size(draft):
    trees = draft.forest.trees
    return sum(4 * len(tree.children) + int((tree.condition >= 0).sum()) for tree in trees)


tables = st.builds(
    random_table,
    st.integers(1, 8),
    st.integers(1, 5),
    st.integers(0, 99),
    st.sampled_from([0, 0.6]),
)


@given(tables, st.integers(0, 5))
def test_growing_from_any_tree_leaves_no_bit_wrong(table, depth):
    assert {wrong(draft) for draft in start(*table, depth=depth).grow_both_ways()} == {0}


def test_unrelated_outputs_can_have_a_tree_each():
    x = all_rows(6)
    together, apart = start(x, x).grow_both_ways()
    assert (together.n_leaves, apart.n_leaves, wrong(apart)) == (64, 12, 0)


@given(tables, st.sampled_from([EXACT, 0.125, 0.5]))
def test_no_step_raises_the_cost(table, price):
    drafts = [start(*table, price, depth=4)]
    for step in (
        BitTrees.polish,
        BitTrees.grow,
        BitTrees.polish,
        lambda d: d.rebuild(3e6),
        BitTrees.prune,
    ):
        drafts.append(step(drafts[-1]))
    costs = [wrong(draft) + price * size(draft) for draft in drafts]
    assert costs == sorted(costs, reverse=True)


@pytest.mark.parametrize("rows", [63, 64, 65, 129, 1000])
def test_rows_on_and_past_a_word_edge_all_count(rows):
    x, y = random_table(10, 2)
    assert wrong(start(x[:rows], y[:rows]).grow()) == 0


def test_one_chain_is_found_as_one_node():
    x = all_rows(8)
    y = x[:, 5] | (~x[:, 2] & (x[:, 7] | (x[:, 0] & x[:, 3])))
    assert size(start(x, y).grow()) == 4 + 5


def test_polish_mends_a_slot_and_drops_a_needless_one():
    x = all_rows(5)
    function = BooleanFunction.from_arrays(x, x[:, 0] & x[:, 1] & x[:, 2])
    slots = np.array([[0, 4, 2, 1, 0]])
    tree = Tree(np.array([[~0, ~1]]), slots, slots < 0, slots >= 0, np.zeros((2, 1)))
    random = np.random.default_rng(0)
    draft = BitTrees.start(function, Features.of_inputs(5), tree, EXACT, random).polish()
    assert (wrong(draft), size(draft)) == (0, 4 + 3)


def test_dont_cares_make_the_tree_smaller():
    x, y = random_table(8, 1, free=0.7)
    assert size(start(x, y).grow()) < size(start(x, np.nan_to_num(y)).grow())


def test_rebuilding_beats_growing():
    grown = start(*random_table(8, 1)).grow()
    assert size(grown.rebuild(5e7)) < size(grown)


def test_contradicting_rows_get_their_majority():
    draft = start(np.array([[0], [0], [0], [1]]), [1, 1, 0, 0]).grow().rebuild(1e6)
    assert wrong(draft) == 1


def test_a_larger_budget_is_filled_and_leaves_fewer_bits_wrong():
    exact = start(*random_table(9, 2)).grow()
    errors = []
    for limit in (100, 200, 400):
        draft = Budget(max_bytes=limit).shrink(exact, 1e7)
        assert 0.85 * limit <= Model(draft.forest).nbytes <= limit
        errors.append(wrong(draft))
    assert errors[0] > errors[1] > errors[2] > 0


def test_inputs_that_tell_only_together_are_found():
    random = np.random.default_rng(0)
    x = random.integers(2, size=(3000, 20))
    function = BooleanFunction.from_arrays(x, x[:, [3, 11, 17]].sum(1) % 2)
    assert {3, 11, 17} <= set(telling_inputs(function, 10, random).feature)


def test_a_long_search_lets_other_threads_run_and_can_be_interrupted():
    draft = start(*random_table(13, 4)).grow()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background context ignores it
    threading.Timer(0.2, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        draft.rebuild(1e13)
