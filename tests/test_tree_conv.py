"""Trees as convolutions and the fixed filter banks: in torch, and hardened."""

import copy
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from torch import nn
from torch.func import functional_call
from torch.testing import assert_close

import treeattn
from treeattn import BandFilters, BoxFilters, Codes, TreeConv1d, TreeConv2d, functional, reference
from treeattn.model.filters import Filter
from treeattn.nn import sliding

axes = st.tuples(st.integers(1, 4), st.integers(1, 3), st.integers(1, 2), st.integers(0, 2))


def layer_and_input(shape, seed=0, **options):
    torch.manual_seed(seed)
    sizes, stride, dilation, padding = zip(*shape, strict=True)
    kind = TreeConv1d if len(shape) == 1 else TreeConv2d
    window = {"stride": stride, "dilation": dilation, "padding": padding}
    conv = kind(2, 3, sizes, **window, depth=2, trees=3, cuts=3, **options)
    return conv, torch.randn(5, 2, *(9, 8)[: len(shape)], **options)


def plain(conv, x):
    x = nn.functional.pad(x, [side for n in reversed(conv.padding) for side in (n, n)])
    trees = (conv.layer.select, conv.layer.negate, conv.layer.boundary, conv.layer.leaves)
    return reference.tree_conv(x, conv.cuts, *trees, conv.kernel_size, conv.stride, conv.dilation)


def gradients(out, *tensors):
    weights = torch.linspace(-1, 2, out.numel()).to(out).view(out.shape)
    return out, *torch.autograd.grad((out * weights).sum(), tensors)


@settings(max_examples=25, deadline=None)
@given(shape=st.lists(axes, min_size=1, max_size=2), piece=st.sampled_from([1, 300, 2**22]))
def test_it_is_the_reference_in_pieces_of_any_size(device, shape, piece):
    conv, x = layer_and_input(shape, dtype=torch.float64, device=device)
    tensors = (x.requires_grad_(), *conv.parameters())
    whole = gradients(conv(x), *tensors)
    with patch.object(sliding, "PIECE", piece):
        assert_close(gradients(conv(x), *tensors), whole)
    assert_close((whole[0], *whole[2:]), gradients(plain(conv, x), *tensors[1:]))


def test_the_parameters_pass_gradcheck(device):
    conv, x = layer_and_input([(2, 2, 1, 0)], dtype=torch.float64, device=device)
    names, values = zip(*conv.named_parameters(), strict=True)
    assert torch.autograd.gradcheck(
        lambda *p: functional_call(conv, dict(zip(names, p, strict=True)), x),
        values,
        nondet_tol=1e-9,
    )


def test_the_inputs_gradient_is_that_of_codes_on_each_window(device):
    conv, x = layer_and_input([(3, 2, 2, 0)], dtype=torch.float64, device=device)
    values, layer = x.requires_grad_().movedim(1, -1), conv.layer

    def windows(each):
        return each.unfold(1, 5, 2)[..., ::2].transpose(2, 3).flatten(2)

    codes = Codes(windows(conv.codes(values)), conv.ranges, windows(values / conv.gap))
    trees = (layer.select, layer.negate, layer.boundary, layer.leaves)
    out = functional.tree(codes, *trees, mean=True).sum(-2).movedim(-1, 1)
    found = gradients(conv(x), x)
    assert_close(found, gradients(out, x))
    assert found[1].abs().sum() > 0


@pytest.mark.parametrize("piece", [200, 2**22])
def test_a_stack_compiles_whole(device, piece):
    torch.manual_seed(0)
    network = nn.Sequential(
        BoxFilters(2, 2), TreeConv1d(6, 4, 2, trees=2), TreeConv1d(4, 2, 2, trees=2)
    )
    network, x = network.to(device), torch.randn(2, 2, 12, device=device, requires_grad=True)
    torch.compiler.reset()
    with patch.object(sliding, "PIECE", piece):
        compiled = torch.compile(network, fullgraph=True, backend="aot_eager")
        tensors = (x, *network.parameters())
        assert_close(gradients(compiled(x), *tensors), gradients(network(x), *tensors))
        treeattn.anneal(network, 0.2)
        assert gradients(compiled(x), *tensors)[1].isfinite().all()


def test_backward_keeps_no_copy_of_the_windows():
    def kept(size):
        sizes = {}

        def note(tensor):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        x = torch.randn(8, 2, 3000, requires_grad=True)
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            TreeConv1d(2, 1, size, depth=1, trees=1, slots=1, cuts=1)(x)
        return sum(sizes.values())

    with patch.object(sliding, "PIECE", 2**15):
        assert kept(64) < 1.1 * kept(2)


def test_shapes_are_those_of_a_convolution():
    x = torch.randn(3, 2, 11, 9)
    for options in ({"padding": "same", "dilation": 2}, {"stride": (2, 3), "padding": 1}):
        conv, like = TreeConv2d(2, 4, (3, 2), **options), nn.Conv2d(2, 4, (3, 2), **options)
        assert [conv(each).shape for each in (x, x[0], x[:0])] == [
            like(e).shape for e in (x, x[0], x[:0])
        ]


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: TreeConv1d(2, 3, 0), "kernel_size must"),
        (lambda: TreeConv2d(2, 3, (1, 2, 3)), "each of 2 axes"),
        (lambda: TreeConv1d(2, 3, 3, cuts=256), "cuts must"),
        (lambda: TreeConv1d(2, 3, 3)(torch.zeros(4, 9, 2)), r"\[rows, 2, time\]"),
        (lambda: TreeConv1d(2, 3, 9)(torch.zeros(4, 2, 8)), "a window spans"),
        (lambda: BoxFilters(2)(torch.zeros(4, 2, 31)), "at least 32"),
        (lambda: BandFilters(2, (24,)), "sizes must"),
    ],
)
def test_bad_arguments_are_named(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()


def test_a_value_that_most_share_does_not_use_up_the_cuts():
    conv, x = TreeConv1d(2, 1, 1), torch.rand(100, 2, 50) * (torch.rand(100, 2, 50) < 0.1)
    x[:, 1] = 5
    treeattn.calibrate(conv, x)
    assert len(conv.cuts[0].unique()) == 7
    assert len(conv.codes(x.movedim(1, -1))[..., 0].unique()) == 8
    assert conv.gap.min() > 0


def test_boxes_are_means_and_slopes():
    out = BoxFilters(1, 3)(torch.arange(8.0)[None, None] * 3)
    assert out.flatten().tolist() == [3, 10.5, 6, 12, 10.5]


@pytest.mark.parametrize("band", [0, 5, 31])
def test_a_band_answers_to_its_own_tone_and_not_to_an_offset(band):
    tone = 100 * torch.sin(2 * np.pi * Filter(5, 2 + band).frequency * torch.arange(2000))
    spectrum = BandFilters(1, [64])(tone[None, None] + 900)[0].mean(1)
    assert abs(spectrum.argmax() - band) <= (band in (0, 31))
    assert 25 < spectrum[band] < 60
    assert spectrum[abs(torch.arange(32) - band) > 2].max() < 0.1 * spectrum[band]


NETWORKS = {
    "raw": lambda: [TreeConv1d(3, 4, 3, padding=2, dilation=2, leaf_bits=4)],
    "boxes": lambda: [BoxFilters(3, 3, stride=2), TreeConv1d(15, 4, 2, leaf_bits=4)],
    "negative gain": lambda: [
        nn.BatchNorm1d(3),
        BoxFilters(3, 2),
        TreeConv1d(9, 4, 2, padding="same"),
    ],
    "bands": lambda: [BandFilters(3, [8]), nn.AdaptiveAvgPool1d(2), TreeConv1d(12, 4, 2)],
    "learned": lambda: [nn.Conv1d(3, 5, 3), TreeConv1d(5, 4, 3, stride=2)],
    "stacked": lambda: [TreeConv1d(3, 5, 2, leaf_bits=4), TreeConv1d(5, 4, 2, trees=40)],
}


@pytest.mark.parametrize("scale", [None, 1e-3, 1e6])
@pytest.mark.parametrize("name", NETWORKS)
def test_hardening_gives_the_networks_hard_answers(name, scale):
    torch.manual_seed(0)
    network = nn.Sequential(*NETWORKS[name](), nn.AdaptiveAvgPool1d(1), nn.Flatten()).eval()
    if name == "negative gain":
        nn.init.constant_(network[0].weight, -2)
    x = (torch.randn(200, 3, 40) + torch.randn(200, 3, 1)) * (scale or 300)
    x = x + 7 * scale if scale else x.round()
    treeattn.calibrate(network, x)
    hard = treeattn.harden_network(network)(x).detach().numpy()
    values = treeattn.harden(network, x).values(x.numpy())
    exact = scale is None and name in ("raw", "boxes")
    assert np.std(values - hard) < (0.01 if exact else 0.3) * hard.std(0).mean()
    assert_allclose(values.mean(0), hard.mean(0), atol=0.2 * hard.std(0).mean())


def test_a_stack_on_images_learns_through_fit_and_hardens():
    torch.manual_seed(0)
    y, x = torch.arange(400) % 2, torch.randn(400, 1, 8, 8)
    x[y == 0, :, ::2] += 1.5  # stripes one way or the other
    x[y == 1, :, :, ::2] += 1.5
    first, second = (
        TreeConv2d(1, 4, 2, trees=4, depth=2, cuts=3),
        TreeConv2d(4, 2, 2, trees=4, stride=2),
    )
    network = nn.Sequential(first, second, nn.AdaptiveAvgPool2d(1), nn.Flatten())
    before = copy.deepcopy(first.layer.select)
    loss = nn.functional.cross_entropy
    treeattn.fit(network, x[:300], y[:300], loss=loss, steps=200, batch_size=32, progress=False)
    assert not torch.equal(first.layer.select.argmax(-1), before.argmax(-1))
    assert (treeattn.harden(network).predict(x[300:].numpy()) == y[300:].numpy()).mean() > 0.9
