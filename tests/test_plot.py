import io
import itertools
import re
from dataclasses import replace

import matplotlib.pyplot as plt
import numpy as np
import pytest
from matplotlib.patches import FancyBboxPatch

from forests import random_forest, random_rows
from readable import AWKWARD, FRUIT, HEAVY, RED, WIDE, fruit_model, tree, with_awkward_names
from treeattn.model import Column, Model
from treeattn.train.history import History


@pytest.fixture(autouse=True)
def _close_figures():
    plt.switch_backend("agg")
    yield
    plt.close("all")


def texts(figure):
    return [text.get_text() for text in figure.axes[0].texts]


def boxes(figure):
    return [patch for patch in figure.axes[0].patches if isinstance(patch, FancyBboxPatch)]


def marked(figure):
    """The texts in the boxes that have a heavy outline."""
    heavy = [box.get_bbox() for box in boxes(figure) if box.get_linewidth() > 1]
    inside = (t for t in figure.axes[0].texts if any(b.contains(*t.get_position()) for b in heavy))
    return [text.get_text() for text in inside]


def test_at_depth_six_no_texts_overlap_or_leave_the_page():
    model = Model(random_forest(columns=40, outputs=9, trees=1, depth=6, slots=4, conditions=400))
    figure = model.plot()
    extents = [text.get_window_extent() for text in figure.axes[0].texts]
    corners = np.array([extent.extents for extent in extents])
    apart = (corners[:, None, :2] + 0.5 > corners[None, :, 2:]).any(axis=2)
    assert len(boxes(figure)) > 90
    assert (apart | apart.T | np.eye(len(corners), dtype=bool)).all()
    assert (corners[:, :2] >= 0).all()
    assert (corners[:, 2:] <= figure.bbox.size).all()


def test_a_rows_path_is_marked():
    figure = fruit_model().plot([150, 3, "red"], trees=[0])
    assert marked(figure) == [
        "`weight (g)` > 20",
        "`weight (g)` > 900",
        "or (width > 7.1",
        "and colour != 'red')",
        "'apple': +1.5",
    ]


def test_a_large_forest_shows_its_most_important_trees():
    forest = random_forest(trees=50, depth=2, slots=1, style="grid")
    scales = {7: 250, 31: 60}
    trees = tuple(replace(t, scale=scales.get(i, 1)) for i, t in enumerate(forest.trees))
    shown = texts(Model(replace(forest, trees=trees)).plot())
    assert [text.split(":")[0] for text in shown if text.startswith("tree ")][:2] == [
        "tree 7",
        "tree 31",
    ]
    assert "4 of 50 trees, the most important first" in shown


def test_a_deep_tree_is_folded_except_along_the_rows_path():
    model = Model(random_forest(columns=60, outputs=40, trees=1, depth=8, slots=1, conditions=900))
    assert len(boxes(model.plot(depth=2))) == 7
    row = random_rows(model.forest, 1)
    figure = model.plot(row, depth=2)
    assert any(text.endswith("more nodes") for text in texts(figure))
    assert marked(figure)[-1] == str(model.predict(row)[0])


def test_attention_is_summed_up_the_tree_even_where_the_hard_tree_never_goes():
    chains = [[(RED, 0, 1)], [(HEAVY, 0, 0)], [(WIDE, 0, 1)]]
    model = fruit_model(tree(chains, [[1, 2], [~0, ~1], [~2, ~3]], np.eye(3)[[0, 1, 1, 2]]))
    shown = texts(model.plot(attention=np.log([[0.1, 0.2, 0.3, 0.4]])))
    assert [text for text in shown if "%" in text] == [
        *("yes 70%", "no 30%"),
        *("yes 40%", "no 30%"),
        *("yes 20%", "no 10%"),
    ]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"attention": np.zeros((2, 4))}, r"shape is \[2, 4\]"),
        ({"trees": [2]}, "no tree 2"),
        ({"depth": 0}, "at least 1"),
    ],
)
def test_bad_options_are_named(options, cause):
    with pytest.raises(ValueError, match=cause):
        fruit_model().plot(**options)


def test_probabilities_are_not_taken_for_log_attention():
    model = fruit_model(fruit_model().forest.trees[1], schema=FRUIT)
    with pytest.raises(ValueError, match="log-probabilities"):
        model.plot(attention=[[0.5, 0.5]])


def test_names_stay_text():
    forest = random_forest(columns=10, outputs=10, trees=1, depth=5, projections=1)
    page = io.StringIO()
    with plt.rc_context({"svg.fonttype": "none"}):
        with_awkward_names(forest).plot().savefig(page, format="svg")
    for name in ("$x$", "&lt;b&gt;", AWKWARD[3]):
        assert name in page.getvalue()


def test_the_history_shows_the_loss_and_the_validation_score():
    history = History([3.0, 2.0, 1.5], [1, 3], [0.5, 0.9], "R2")
    loss, score = history.plot().axes
    lines = itertools.chain(loss.lines, score.lines)
    assert [list(line.get_ydata()) for line in lines] == [history.loss, history.valid_scores]
    assert "R2" in score.get_ylabel()
    assert len(History([1.0]).plot().axes) == 1


def test_a_long_list_of_categories_is_wrapped_and_never_cut_inside_a_name():
    towns = tuple(f"town number {i}" for i in range(60))
    schema = replace(FRUIT, columns=(Column("town", towns), *FRUIT.columns[1:]))
    stump = tree([[(HEAVY, 0, 1)]], [[~0, ~1]], np.eye(3)[:2])  # the towns from 21 on
    figure = fruit_model(stump, schema=schema).plot()
    lines = [text for text in texts(figure) if "town" in text]
    named = re.findall(r"'(.*?)'", " ".join(lines))
    assert named == list(towns[21 : 21 + len(named)])
    assert lines[-1].endswith(f", {39 - len(named)} more]")
