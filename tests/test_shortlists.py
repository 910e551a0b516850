"""Selection over shortlists: the operators, the schedule, and the trainer's compact form."""

import copy
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import treeattn
from samples import (
    LISTED,
    LOSSES,
    SCALES,
    SHAPES,
    Sample,
    assert_within_contract,
    resized,
    shapes,
    with_gradients,
)
from treeattn import Codes, TreeAttention, WithLoss, anneal, functional
from treeattn.train.capture import can_capture
from treeattn.train.trainer import Trainer

X = torch.rand(256, 40, generator=torch.manual_seed(0)) < 0.5
Y = ((X[:, 3] & X[:, 17]) | X[:, 31]).long()


def check(sample, device):
    exact = with_gradients(sample.plain, sample.tensors(torch.float64))
    assert_within_contract(with_gradients(sample.native, sample.tensors(device=device)), exact)


@pytest.mark.parametrize("kind", LISTED + LOSSES, ids=str)
def test_odd_shapes_and_saturated_logits(device, each_isa, kind):
    cases = [resized(kind, **shape) for shape in SHAPES]
    for scale, leaves in SCALES[: 2 if kind.has_loss else None]:
        leaves = 1 if kind.read in ("mean", "values") else leaves
        cases.append(replace(kind, rows=40, depth=3, scale=scale, leaf_scale=leaves))
    for sample in cases:
        exact = with_gradients(sample.plain, sample.tensors(torch.float64))
        for _ in each_isa():
            actual = with_gradients(sample.native, sample.tensors(device=device))
            assert_within_contract(actual, exact)


@given(st.sampled_from(LISTED), shapes(300, 6, 6, [0.1, 3, 300]), st.integers(1, 20))
def test_generated_shapes(device, kind, shape, listed):
    check(resized(kind, **shape, listed=listed), device)


@pytest.mark.parametrize("kind", LISTED, ids=str)
def test_gradients_match_finite_differences(device, kind):
    t = replace(kind, rows=3).tensors(torch.float64, device)
    names = [name for name, v in t.items() if v.requires_grad]
    assert torch.autograd.gradcheck(
        lambda *values: kind.native(t | dict(zip(names, values, strict=True))),
        [t[name] for name in names],
        fast_mode=True,
    )


def test_the_operator_traces(device):
    sample = LISTED[0]
    torch.library.opcheck(*sample.operator(sample.tensors(device=device)))


def test_positions_get_the_slopes_of_the_dense_layer(device):
    sample = Sample("codes", rows=70, inputs=42, trees=3, depth=3, listed=6)
    t = sample.tensors(device=device)
    t["position"] = torch.zeros(70, 5, device=device, requires_grad=True)
    x, rest = Codes(t["x"], t["ranges"], t["position"]), (t["negate"], t["boundary"], t["leaves"])
    listed, dense = (
        with_gradients(lambda _, s=select: functional.forest(x, s, *rest), t)
        for select in (sample.select(t), sample.select(t).dense(42))
    )
    assert dense["position"].abs().max() > 0.01
    torch.testing.assert_close(listed, dense, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("wrong", [-1, 5])
def test_an_input_that_does_not_exist_is_named(wrong):
    t = LISTED[0].tensors()
    t["shortlist"][1, 1, 1, 1] = wrong
    with pytest.raises(ValueError, match=f"inputs from 0 to 4, but has {wrong}"):
        LISTED[0].native(t)


@pytest.fixture(autouse=True)
def small_layers_narrow_too(monkeypatch):
    monkeypatch.setattr("treeattn.nn.narrowing.MIN_LOGITS", 0)


def test_a_small_layer_stays_dense(monkeypatch):
    monkeypatch.undo()
    assert own_loop(new_layer(), 250).shortlist is None


def new_layer():
    return TreeAttention(40, 2, depth=2, trees=3, leaves="classes", generator=torch.manual_seed(0))


def own_loop(layer, stop, decay=0.0):
    optimizer = torch.optim.AdamW(layer.parameters(), 0.15, (0.9, 0.99), weight_decay=decay)
    for step in range(stop):
        anneal(layer, step / 400)
        optimizer.zero_grad()
        layer.loss(X, Y).backward()
        optimizer.step()
    return layer


@pytest.mark.parametrize("decay", [0, 0.05])
def test_a_users_own_loop_narrows_and_the_dense_layer_agrees(decay):
    layer = own_loop(new_layer(), 300, decay)
    assert layer.shortlist.shape == (3, 3, 4, 2)
    assert layer.select.shape == (3, 3, 4, 40)
    listed = layer.loss(X, Y)
    torch.testing.assert_close(listed, layer.eval().loss(X, Y), rtol=1e-3, atol=1e-4)
    assert (layer.harden().predict(X.float().numpy()) == Y.numpy()).all()


def test_a_saved_layer_keeps_its_shortlists_and_a_finished_one_has_none():
    layer, other = own_loop(new_layer(), 250), new_layer()
    other.load_state_dict(layer.state_dict())
    assert torch.equal(other.loss(X, Y), layer.loss(X, Y))
    anneal(layer, 1)
    assert layer.state_dict().keys() == new_layer().state_dict().keys()
    other.load_state_dict(layer.state_dict())
    assert other.shortlist is None


def test_an_untrained_or_frozen_layer_is_left_alone():
    for layer in (new_layer(), own_loop(new_layer(), 20).requires_grad_(False)):
        before = layer.select.clone()
        anneal(layer, 0.7)
        assert layer.shortlist is None
        assert torch.equal(layer.select, before)


def test_a_forbidden_input_stays_forbidden():
    layer = new_layer()
    layer.select.data[..., 31] = -torch.inf
    assert own_loop(layer, 250).select[..., 31].isneginf().all()


def test_the_optimiser_holds_only_the_shortlists_and_an_error_restores_the_layer():
    layer, widths = new_layer(), set()
    trainer, select = Trainer(layer, 400), layer.select

    def loss(step):
        widths.add(trainer.optimizer.state_dict()["tensors"][0].shape[-1])
        if step == 300:
            raise KeyboardInterrupt
        return layer.loss(X, Y)

    with pytest.raises(KeyboardInterrupt):
        trainer.run(loss, range(400))
    assert {40, 4} <= widths
    assert layer.select is select
    assert (layer.harden().predict(X.float().numpy()) == Y.numpy()).all()


def test_pauses_leave_no_trace():
    first, second = new_layer(), new_layer()
    for layer, every in ((first, 7), (second, 400)):
        treeattn.fit(layer, X, Y, steps=400, every=every, progress=False)
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


def test_a_graph_captures_only_code_that_is_known():
    class Counting(nn.Identity):
        def forward(self, x):
            self.calls = getattr(self, "calls", 0) + 1
            return x

    known = nn.Sequential(nn.Linear(3, 10), treeattn.Thresholds(10), new_layer())
    anneal(treeattn.round_weights(known, 4), 0)
    hooked = copy.deepcopy(known)
    hooked[0].register_forward_hook(lambda *_: None)
    assert can_capture(WithLoss(known))
    assert can_capture(WithLoss(known, nn.functional.nll_loss))
    assert not can_capture(WithLoss(known, lambda out, y: out.sum()))
    assert not can_capture(WithLoss(hooked))
    assert not can_capture(WithLoss(nn.Sequential(Counting(), known)))
    assert not can_capture(WithLoss(nn.Sequential(nn.BatchNorm1d(3, momentum=None), known)))
