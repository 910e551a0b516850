from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import treeattn
from test_fit import accuracy, assert_same_state, fit, network, quadrants
from treeattn import Thresholds, TreeAttention, harden_network
from treeattn.hardening.modules import hard_inputs
from treeattn.hardening.trees import hard_forest
from treeattn.model.forest import complete_trees
from treeattn.refine.soften import adopt


def test_a_default_device_changes_nothing():
    x, y = torch.eye(8).repeat(4, 1).bool(), torch.arange(32) % 2
    first, second = (
        TreeAttention(8, 1, depth=2, generator=torch.Generator().manual_seed(0)) for _ in range(2)
    )
    treeattn.fit(first, x, y, steps=10, progress=False)
    with torch.device("meta"):
        treeattn.fit(second, x, y, steps=10, progress=False)
    assert_same_state(first, second)


@settings(max_examples=60)
@given(
    kind=st.sampled_from([("classes", 2), ("classes", 4), ("bits", 2), ("values", 2)]),
    select=st.sampled_from(["softmax", "address"]),
    bits=st.sampled_from([None, 1, 4]),
    inputs=st.sampled_from([1, 2, 5, 8]),
    progress=st.sampled_from([0, 0.5, 1]),
    seed=st.integers(0, 999),
)
def test_a_layer_hardens_to_the_trees_it_adopted(kind, select, bits, inputs, progress, seed):
    options = {"select": select, "leaves": kind[0], "leaf_bits": bits, "depth": 2, "trees": 3}
    layer = TreeAttention(inputs, kind[1], generator=torch.Generator().manual_seed(seed), **options)
    layer.select.data[0] = layer.negate.data[0] = 0  # ties
    treeattn.anneal(layer, progress)
    forest, random, sizes = hard_forest(layer), np.random.default_rng(seed), layer.boundary.abs()
    condition = random.integers(inputs, size=sizes.shape)
    signs, leaves = random.random((2, *sizes.shape)) < 0.5, forest.stacked("leaves")[:, ::-1]
    forest = replace(
        forest, trees=complete_trees(condition, *signs, leaves, forest.stacked("scale"))
    )
    adopt(layer, forest)
    after = hard_forest(layer)
    for name in ("condition", "negate", "boundary"):
        np.testing.assert_array_equal(after.stacked(name), forest.stacked(name))
    assert torch.equal(layer.boundary.abs().clamp_min(1), sizes.clamp_min(1))
    steps = [f.stacked("scale")[:, None, None] * f.unit for f in (after, forest)]
    values = [f.stacked("leaves") * step for f, step in zip((after, forest), steps, strict=True)]
    if bits:
        np.testing.assert_array_equal(*values)
        torch.testing.assert_close(layer.grid(layer.leaves), layer.leaves)
    else:
        np.testing.assert_allclose(*values, atol=3 * steps[1].max())


@pytest.mark.parametrize("front", ["thresholds", "linear", "trees"])
def test_the_hardened_inputs_are_what_the_hard_layer_reads(front):
    x, y = quadrants(200)
    module = network(4, "classes", *[nn.Linear(3, 3)] * (front == "linear"))
    if front == "trees":
        module.insert(1, TreeAttention(9, 9, depth=3))
    fit(module, x, y, steps=5, polish=False)
    head, x = module[-1], x.view(10, 20, 3)
    bits = hard_inputs(module, head)(x)
    assert bits.shape == (10, 20, 9)
    assert torch.equal(harden_network(head)(bits), harden_network(module)(x))


@pytest.mark.parametrize("select", ["softmax", "address"])
@pytest.mark.parametrize("bits", [None, 3])
def test_polish_mends_a_short_run_and_the_layer_stays_trainable(select, bits):
    (x, y), scores = quadrants(1000), []
    for polish in (False, True):
        torch.manual_seed(0)
        options = {"depth": 2, "trees": 3, "leaves": "classes", "select": select, "leaf_bits": bits}
        module = nn.Sequential(Thresholds(3, 3), TreeAttention(9, 4, **options))
        fit(module, x, y, steps=8, polish=polish)
        scores.append(accuracy(module, x, y))
    assert scores[0] + 0.1 < scores[1] > 0.9
    treeattn.WithLoss(module)(x, y).backward()
    assert all(p.grad.isfinite().all() and p.grad.any() for p in module.parameters())


def test_values_are_polished_in_the_layers_units_with_weights_and_sequences():
    x = quadrants(1200)[0].view(300, 4, 3)
    y, weight = 1e6 + 50 * (x[..., 0] > 0).double(), (torch.arange(300) % 2).float()
    spoiled, errors = y.where(weight[:, None] > 0, 2e6 + 50 - y), []
    for polish in (False, True):
        module = network(1, "values")
        fit(module, x, spoiled, sample_weight=weight, steps=8, polish=polish)
        errors.append((harden_network(module)(x)[..., 0] - y).square().mean())
    assert errors[1] < errors[0] / 3


def test_polish_is_undone_where_validation_falls():
    x, y = quadrants(1000)
    plain, undone, kept = network(), network(), network()
    wrong = (x, 3 - y)
    fit(plain, x, y, valid=wrong, steps=8, polish=False)
    assert fit(undone, x, y, valid=wrong, steps=8).polished_score is None
    assert_same_state(plain, undone)
    history = fit(kept, x, y, valid=(x, y), steps=8)
    assert max(history.valid_scores) < history.polished_score
    assert history.polished_score == pytest.approx(accuracy(kept, x, y))


def test_a_finished_checkpoint_is_polished_to_the_same_end(tmp_path):
    modules = [network(), network()]
    for module in modules:
        fit(module, *quadrants(500), steps=8, checkpoint=tmp_path / "run.pt")
    assert_same_state(*modules)


def test_frozen_parameters_are_not_polished():
    module = network()
    select = module[1].select.requires_grad_(False).clone()
    fit(module, *quadrants(500), steps=8)
    assert torch.equal(module[1].select, select)
