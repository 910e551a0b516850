"""Training reads the encoder's codes and a model reads conditions, so the two must agree."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from treeattn.model import Forest, Kind, Model, Schema, Task, Tree, to_rows
from treeattn.table.frames import as_table
from treeattn.table.inference import infer_columns
from treeattn.tabular.cuts import thresholds, with_quantiles
from treeattn.tabular.encoder import BinMapper

LIMIT = float(np.finfo(np.float32).max)
EDGES = [np.nan, np.inf, -np.inf, 0.0, -0.0, LIMIT, -LIMIT, 2.0**-149, 1.0, 1 + 2.0**-23]
NUMBERS = st.sampled_from(EDGES) | st.floats(width=32) | st.integers(-3, 3).map(float)


def encoded(encoder, rows):
    place, low, high = encoder.ranges().T
    codes = encoder.codes(rows)[:, place]
    return (low <= codes) & (codes <= high)


def stored(encoder, rows):
    """Each condition as a model answers it, once it has been through the byte format."""
    no, yes, n = np.zeros((1, 1), bool), np.ones((1, 1), bool), encoder.size
    stumps = tuple(
        Tree(np.int32([[~0, ~1]]), np.int32([[c]]), no, yes, np.int32([[0] * n, np.arange(n) == c]))
        for c in range(n)
    )
    scales = np.zeros(n, np.int32), np.ones(n, np.float32), np.zeros(n)
    model = Model(Forest(Task.BITS, rows.shape[1], encoder.conditions, stumps, *scales))
    return model.predict(rows)


def bins(rows, target, categorical=False):
    rows = np.float32(rows).reshape(len(rows), -1)
    return BinMapper(rows, np.full(rows.shape[1], categorical), np.asarray(target), None, 64)


@settings(max_examples=80)
@given(st.data(), st.integers(1, 40), st.integers(1, 60))
@pytest.mark.filterwarnings("error")
def test_codes_agree_with_the_models_conditions_on_any_numbers(data, rows, size):
    known = data.draw(arrays(np.float32, (rows, 2), elements=NUMBERS, fill=st.nothing()))
    encoder = bins(known, np.arange(rows) % 3).encoder(size)
    seen = np.concatenate([known.ravel(), encoder.conditions.value, np.float32(EDGES)])
    with np.errstate(over="ignore"):
        beside = [np.nextafter(seen, np.float32(way)) for way in (-np.inf, np.inf)]
    probes = np.concatenate([seen, *beside])[:, None].repeat(2, 1)
    np.testing.assert_array_equal(encoded(encoder, probes), stored(encoder, probes))


@given(st.lists(st.sampled_from([*"abcdefgh", None]), min_size=2, max_size=60), st.integers(1, 30))
def test_codes_agree_on_categories_and_an_unknown_one_is_missing(cells, size):
    frame, target = pd.DataFrame({"c": cells}, dtype=object), np.arange(len(cells)) % 2
    schema = Schema(
        infer_columns(as_table(frame), target, np.arange(len(cells))), ("y",), named=True
    )
    encoder = bins(to_rows(frame, schema), target, categorical=True).encoder(size)
    probes = to_rows({"c": [*"abcdefgh", "new", None]}, schema)
    truth = encoded(encoder, probes)
    np.testing.assert_array_equal(truth, stored(encoder, probes))
    np.testing.assert_array_equal(truth[-2], truth[-1])


@settings(max_examples=100)
@given(st.sets(NUMBERS.filter(lambda x: x == x), min_size=2, max_size=12))
def test_with_room_for_all_cuts_any_two_values_are_told_apart(values):
    rows = np.float32(sorted(values))[:, None]
    encoder = bins(rows, np.arange(len(rows)) % 2).encoder(64)
    assert len(np.unique(stored(encoder, rows), axis=0)) == len(rows)


def test_a_threshold_goes_where_the_target_changes_and_others_at_quantiles():
    x = np.arange(1000)
    values = bins(x, (x > 987).astype(int)).encoder(8).conditions.value
    assert len(values) == 8
    assert ((values > 985) & (values < 990)).any()
    assert np.diff(values, prepend=0).max() < 300


def test_a_missing_value_goes_with_the_median_and_can_be_asked_for():
    x = np.append(np.arange(101.0), [np.nan] * 20)
    encoder = bins(x, np.arange(121) % 2).encoder(16)
    gap, median = stored(encoder, np.float32([[np.nan], [50]]))
    assert encoder.conditions.kind[gap != median].tolist() == [Kind.MISSING]


@given(st.lists(st.integers(1, 50), min_size=2, max_size=40), st.integers(1, 45))
def test_quantiles_are_distinct_and_as_many_as_asked(counts, total):
    counts = np.array(counts)
    ranks = with_quantiles(np.array([0]), counts, total)
    assert len(set(ranks)) == len(ranks) == min(total, len(counts) - 1)
    assert ranks[0] == 0
    assert (np.diff(thresholds(np.arange(len(counts), dtype=np.float32), counts, ranks)) > 0).all()
