"""The connectives against sums over every truth assignment."""

import itertools
import operator

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from treeattn import logic

LOGITS = st.floats(-30, 30)


def beliefs(*logits):
    return logic.belief(torch.tensor(logits, dtype=torch.float64))


def enumerated(bits, value_of, values):
    """The log-probability of each value of a function of independent `bits` [n, 2]."""
    totals = torch.zeros(values, dtype=torch.float64)
    for case in itertools.product((0, 1), repeat=len(bits)):
        totals[int(value_of(*case))] += bits[range(len(bits)), case].sum().exp()
    return totals.log()


def number(bits):
    return int("".join(map(str, bits)), 2)


@pytest.mark.parametrize("name", ["and_", "or_", "xor"])
@given(a=LOGITS, b=LOGITS)
def test_a_connective_sums_its_cases(name, a, b):
    pair = beliefs(a, b)
    expected = enumerated(pair, getattr(operator, name), 2)
    torch.testing.assert_close(getattr(logic, name)(*pair), expected)


@given(logits=st.lists(LOGITS, min_size=1, max_size=4))
def test_categorical_reads_the_most_significant_bit_first(logits):
    bits = beliefs(*logits)
    expected = enumerated(bits, lambda *case: number(case), 2 ** len(logits))
    torch.testing.assert_close(logic.categorical(bits), expected)


@given(pairs=st.lists(st.tuples(LOGITS, LOGITS), min_size=1, max_size=3))
def test_at_least_compares_two_numbers(pairs):
    a, b = (beliefs(*logits) for logits in zip(*pairs, strict=True))
    width = len(pairs)
    expected = enumerated(torch.cat([a, b]), lambda *c: number(c[:width]) >= number(c[width:]), 2)
    torch.testing.assert_close(logic.at_least(a, b), expected)


def test_certain_beliefs_follow_the_truth_tables():
    a, b = torch.tensor([0, 0, 1, 1]).bool(), torch.tensor([0, 1, 0, 1]).bool()
    x, y = logic.from_bits(a), logic.from_bits(b)
    assert torch.equal(logic.not_(x), logic.from_bits(~a))
    assert torch.equal(logic.and_(x, y), logic.from_bits(a & b))
    assert torch.equal(logic.or_(x, y), logic.from_bits(a | b))
    assert torch.equal(logic.xor(x, y), logic.from_bits(a ^ b))


def test_nearly_certain_beliefs_stay_distinct():
    near, nearer = logic.belief(torch.tensor([-100.0, -10000.0]))
    assert logic.and_(near, nearer).tolist() == pytest.approx([0, -10100])
    assert logic.or_(logic.not_(near), logic.not_(nearer)).tolist() == pytest.approx([-10100, 0])


def test_the_logsum_of_impossible_cases_has_no_gradient():
    x = torch.tensor([[-torch.inf, -torch.inf], [-torch.inf, 3.0]], requires_grad=True)
    total = logic.logsum(x)
    total.backward(torch.ones(2))
    assert total.tolist() == [-torch.inf, 3]
    assert x.grad.tolist() == [[0, 0], [0, 1]]


def test_what_is_not_a_belief_is_refused():
    with pytest.raises(ValueError, match=r"last dimension of size 2, but got shape \[4, 3\]"):
        logic.not_(torch.zeros(4, 3))
