"""The manners of the operators on a real GPU. `make gpu-check` runs these."""

from dataclasses import replace

import pytest
import torch
from torch import nn

import treeattn
from forests import random_forest, rows_and_scores
from samples import KINDS, LISTED, LOSSES, Sample, assert_within_contract, with_gradients
from stages import assorted_networks, case
from treeattn import functional
from treeattn.model import Model
from treeattn.train import capture


@pytest.fixture
def gpu(device):
    if not device.startswith("cuda"):
        pytest.skip("needs TREEATTN_TEST_DEVICE=cuda")
    return device


def check(sample, gpu):
    exact = with_gradients(sample.plain, sample.tensors(torch.float64))
    assert_within_contract(with_gradients(sample.native, sample.tensors(device=gpu)), exact)


def step(sample, t):
    """Forward and backward, with nothing that comes from the host."""
    out = sample.native(t)[0]
    leaves = [v for v in t.values() if v.requires_grad]
    return out.detach(), *torch.autograd.grad(out.square().sum(), leaves)


@pytest.mark.parametrize("kind", KINDS + LISTED[::4] + LOSSES, ids=str)
@pytest.mark.parametrize(("depth", "slots", "scale"), [(4, 5, 1), (3, 9, 40), (7, 2, 1)])
def test_small_shapes_reach_every_kernel(gpu, kind, depth, slots, scale):
    """These also run under compute-sanitizer."""
    leaf_scale = 1 if kind.read in ("mean", "values") else scale
    sizes = {"rows": 33, "depth": depth, "slots": slots, "trees": 1 if depth > 6 else 2}
    check(replace(kind, scale=scale, leaf_scale=leaf_scale, **sizes), gpu)


@pytest.mark.parametrize("outputs", [3, 200])
def test_small_models_reach_every_kernel_of_predict(gpu, outputs):
    forest = random_forest(trees=20, outputs=outputs, projections=3)
    rows, scores = map(torch.from_numpy, rows_and_scores(forest, 161))
    assert torch.equal(Model(forest).to_torch().scores(rows.to(gpu)).cpu(), scores.int())


@pytest.mark.parametrize("network", assorted_networks())
def test_small_models_reach_every_stage(gpu, network):
    rows, scores = map(torch.from_numpy, case(network, 33))
    assert torch.equal(Model(network).to_torch().scores(rows.to(gpu)).cpu(), scores.int())


@pytest.mark.parametrize("kind", KINDS + LISTED[::4] + LOSSES, ids=str)
def test_a_graph_captures_a_step(gpu, kind):
    """Capture fails on any wait for the device, and misses work on another stream."""
    sample = replace(kind, rows=100, depth=4)
    step(sample, sample.tensors(device=gpu))
    t, fresh = sample.tensors(device=gpu), replace(sample, seed=1).tensors(device=gpu)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step(sample, t)
    with torch.no_grad():
        for name, tensor in t.items():
            tensor.copy_(fresh[name])
    graph.replay()
    torch.testing.assert_close(captured, step(sample, fresh), rtol=0, atol=0)


def test_a_graph_captures_predict(gpu):
    forest = random_forest(trees=90, outputs=30)
    rows, scores = map(torch.from_numpy, rows_and_scores(forest, 100))
    module, x = Model(forest).to_torch().to(gpu), torch.zeros_like(rows, device=gpu)
    module.scores(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = module.scores(x)
    del module
    x.copy_(rows)
    graph.replay()
    assert torch.equal(captured.cpu(), scores.int())


def test_the_last_device_on_a_stream_of_its_own(gpu):
    last, current = torch.device("cuda", torch.cuda.device_count() - 1), torch.cuda.current_device()
    with torch.cuda.stream(torch.cuda.Stream(last)), torch.cuda.device(current):
        check(Sample(rows=100), last)
        assert torch.cuda.current_device() == current


def test_tf32_does_not_touch_the_precision(gpu):
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        check(Sample(rows=200, inputs=300, depth=4, scale=8), gpu)
    finally:
        torch.set_float32_matmul_precision(before)


def test_an_output_of_more_than_2_to_the_31_numbers(gpu):
    sample = Sample("bits", "attention", rows=8, trees=4, depth=10, slots=1)
    t = {name: v.detach() for name, v in sample.tensors(device=gpu).items()}
    nodes = t["select"], t["negate"], t["boundary"]
    out = functional.attention(t["x"].repeat(2**16 + 1, 1), *nodes)
    assert out.numel() > 2**31
    assert torch.equal(out[-8:], functional.attention(t["x"], *nodes))


def test_a_label_out_of_range_gives_nan(gpu):
    sample = Sample("codes", "label")
    t = sample.tensors(device=gpu)
    t["label"][2] = 1 << 40
    assert sample.native(t)[0].isnan().all(-1).all(-1).nonzero().tolist() == [[2]]


def test_fit_learns_a_function_on_the_device(device):
    torch.manual_seed(0)
    x = torch.rand(512, 6) < 0.5
    y = ((x[:, 0] & x[:, 1]) | x[:, 4]).long()
    layer = treeattn.TreeAttention(6, 2, depth=4, leaves="classes")
    treeattn.fit(layer, x, y, steps=300, device=device, progress=False)
    assert layer.leaves.device.type == torch.device(device).type
    assert (layer.harden().predict(x.float().numpy()) == y.numpy()).all()


def network(kind):
    torch.manual_seed(0)
    if kind == "table":
        head = treeattn.TreeAttention(48, 2, depth=3, trees=4, leaves="classes", leaf_bits=4)
        return nn.Sequential(nn.Flatten(), nn.Linear(32, 12), treeattn.Thresholds(12), head), None
    boxes = treeattn.BoxFilters(2, 2)
    trees = treeattn.TreeConv1d(boxes.out_channels, 4, 2, noise=0.3)
    last = treeattn.round_weights(nn.Linear(4, 2), 4)
    parts = (boxes, trees, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Dropout(0.1), last)
    return nn.Sequential(nn.BatchNorm1d(2), *parts), nn.functional.cross_entropy


@pytest.mark.parametrize("kind", ["table", "signal"])
def test_fit_replays_graphs_that_do_what_the_steps_would(gpu, kind, monkeypatch):
    monkeypatch.setattr("treeattn.nn.narrowing.MIN_LOGITS", 0)
    x = torch.randn(301, 2, 16, generator=torch.manual_seed(1))
    y, replay, replays = (x[:, 0].sum(1) > 0).long(), torch.cuda.CUDAGraph.replay, []
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: replays.append(replay(g)))

    def fitted():
        module, loss = network(kind)
        settings = {"steps": 300, "every": 100, "device": gpu, "progress": False, "polish": False}
        return treeattn.fit(module, x, y, loss=loss, valid=(x, y), **settings).loss

    captured = fitted()
    assert len(replays) > 250
    monkeypatch.setattr(capture, "_WARM_UP", 300)
    plain = fitted()
    assert captured[:40] == pytest.approx(plain[:40], abs=2e-3)
    assert sum(captured[-20:]) / 20 == pytest.approx(sum(plain[-20:]) / 20, abs=0.05)
