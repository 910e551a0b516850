"""The bytes: what they cost, that they keep their meaning, and what is refused."""

import dataclasses
import json
import zlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from numpy.testing import assert_array_equal

from forests import any_forest, plain_scores, random_forest, random_rows
from treeattn.model import Model, nbytes

FIXTURES = Path(__file__).parent / "fixtures"


def with_trees(forest, **fields):
    trees = tuple(dataclasses.replace(tree, **fields) for tree in forest.trees)
    return dataclasses.replace(forest, trees=trees)


def with_conditions(forest, **fields):
    return dataclasses.replace(forest, conditions=dataclasses.replace(forest.conditions, **fields))


def test_a_version_1_file_keeps_its_predictions():
    model = Model.load(FIXTURES / "version1.model")
    expected = json.loads((FIXTURES / "version1.json").read_text())
    assert model.scores(expected["rows"]).tolist() == expected["scores"]
    assert model.predict(expected["rows"]).tolist() == expected["labels"]


@given(any_forest)
def test_the_decoded_forest_scores_like_the_original(forest):
    model, rows = Model(forest), random_rows(forest, 20)
    assert_array_equal(plain_scores(model.forest, rows), plain_scores(forest, rows))
    assert_array_equal(model.forest.unit, forest.unit)
    assert_array_equal(model.forest.origin, forest.origin)
    assert model.n_nodes == sum(len(tree.children) for tree in model.forest.trees)
    assert nbytes(forest) == model.nbytes == len(model.to_bytes())
    assert model.to_bytes()[-4:] == zlib.crc32(model.to_bytes()[:-4]).to_bytes(4, "little")


def test_complete_trees_keep_their_order_and_cost_only_slots_and_leaves():
    shape = {"columns": 16, "outputs": 26, "trees": 20, "depth": 4, "slots": 4, "bits": 3}
    forest = with_trees(random_forest(**shape, conditions=2000, style="grid"), scale=1)
    slots, leaves = 20 * 15 * 4 * (8 + 2), 20 * 16 * 26 * 3
    assert 0 < nbytes(forest) - (slots + leaves + 26 * 8) / 8 < 64
    for stored, tree in zip(Model(forest).forest.trees, forest.trees, strict=True):
        assert_array_equal(stored.children, tree.children)
        assert_array_equal(stored.leaves, tree.leaves)


def test_pruned_trees_and_short_chains_cost_about_a_bit_each():
    shape = {"columns": 16, "outputs": 1, "trees": 1, "depth": 14, "slots": 4, "bits": 1}
    model = Model(random_forest(**shape, conditions=2000, style="grid", prune=0.1, ragged=True))
    slots = (model.forest.trees[0].condition >= 0).sum()
    assert model.n_nodes > 500
    assert model.nbytes * 8 < slots * (8 + 2 + 1.2) + model.n_nodes * (1 + 2.4)


def test_what_is_unused_is_not_stored():
    few = random_forest(trees=1, depth=1, slots=1, conditions=5000, projections=40)
    stored = Model(few).forest
    assert len(stored.conditions.kind) == 1
    assert stored.projection is None or len(stored.projection.bias) == 1
    always_right = with_trees(few, boundary=np.zeros((1, 1), bool))
    assert Model(always_right).n_nodes == 0
    assert_array_equal(Model(always_right).forest.trees[0].leaves, few.trees[0].leaves[1:])


FOREST = random_forest(depth=2, slots=1)


@pytest.mark.parametrize(
    ("forest", "cause"),
    [
        (with_trees(FOREST, scale=0), "scale"),
        (with_trees(FOREST, leaves=np.zeros((3, 3))), "leaves of shape"),
        (with_trees(FOREST, children=np.array([[1, 2], [0, -1], [-2, -3]])), "later node"),
        (with_trees(FOREST, children=np.array([[1, 1], [-1, -2], [-3, -4]])), "two parents"),
        (with_trees(FOREST, condition=np.full((3, 1), 60)), "condition does not exist"),
        (with_trees(FOREST, negate=np.zeros((3, 2), bool)), "disagree in shape"),
        (with_conditions(FOREST, value=np.full(60, np.nan)), "NaN"),
        (with_conditions(FOREST, feature=np.full(60, 6), kind=np.zeros(60)), "feature does not"),
        (dataclasses.replace(FOREST, unit=np.array([1, 2, 3])), "equal units"),
        (dataclasses.replace(FOREST, unit=np.zeros(3)), "positive"),
    ],
)
def test_an_invalid_forest_is_refused_with_its_cause(forest, cause):
    with pytest.raises(ValueError, match=cause):
        Model(forest)


@pytest.mark.parametrize("name", ["m.model", "m.bin"])
def test_a_truncated_altered_or_newer_file_is_refused_with_its_cause(name, tmp_path):
    model, path = Model(FOREST), tmp_path / name
    model.export(path) if name == "m.bin" else model.save(path)
    content = path.read_bytes()

    def refusal(changed):
        path.write_bytes(changed)
        with pytest.raises(ValueError, match=name) as error:
            Model.load(path)
        return str(error.value)

    assert all("truncated" in refusal(content[:size]) for size in range(4, len(content)))
    for at in range(4, len(content)):
        flipped = content[:at] + bytes([content[at] ^ 16]) + content[at + 1 :]
        assert "altered" in refusal(flipped) or "malformed" in refusal(flipped)
    assert "altered" in refusal(content + b"\0")
    assert "newer" in refusal(content[:3] + b"\3" + content[4:])
    assert "not a treeattn model" in refusal(b"a,b\n1,2\n")
    assert "not a treeattn model" in refusal(b"")
