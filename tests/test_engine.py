"""The batch engine against the plain walk."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from forests import plain_leaves, plain_projected, plain_scores, random_forest, random_rows
from treeattn.model import Model, Task

forests = st.builds(
    random_forest,
    st.integers(0, 1000),
    task=st.sampled_from(Task),
    columns=st.sampled_from([1, 3, 8, 17, 40]),
    outputs=st.sampled_from([1, 2, 3, 10, 26]),
    trees=st.integers(0, 9),
    depth=st.integers(0, 7),
    slots=st.integers(1, 6),
    bits=st.sampled_from([1, 2, 4, 8, 16]),
    conditions=st.sampled_from([1, 20, 700]),
    projections=st.sampled_from([0, 0, 1, 5, 19]),
    style=st.sampled_from(["grid", "short", "wild"]),
    prune=st.sampled_from([0.0, 0.1, 0.4]),
    ragged=st.booleans(),
)


@settings(max_examples=150)
@given(forests)
def test_scores_leaves_and_features_match_the_plain_walk(forest):
    model, rows = Model(forest), random_rows(forest, 40)
    np.testing.assert_array_equal(model.scores(rows), plain_scores(forest, rows))
    np.testing.assert_array_equal(model.scores(rows), plain_scores(model.forest, rows))
    np.testing.assert_array_equal(model.leaves(rows), plain_leaves(model.forest, rows))
    features = [plain_projected(model.forest.projection, row) for row in rows.tolist()]
    assert model.projected(rows).tolist() == features
    many = random_rows(forest, 1024)
    np.testing.assert_array_equal(
        model.scores(many), np.vstack([model.scores(r[None]) for r in many])
    )
