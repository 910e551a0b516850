"""The native operators against the reference."""

import functools
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from samples import KINDS, SAMPLES, SCALES, Sample, assert_within_contract, shapes, with_gradients
from treeattn import functional, logic, reference
from treeattn.codes import Codes


@functools.cache
def exact(sample):
    results = with_gradients(sample.plain, sample.tensors(torch.float64))
    return {name: value.detach() for name, value in results.items()}


def check(sample, device, dtype=torch.float32):
    actual = with_gradients(sample.native, sample.tensors(dtype, device))
    assert_within_contract(actual, exact(sample), 1e-4 if dtype == torch.float32 else 1e-9)


@pytest.mark.parametrize("sample", SAMPLES, ids=str)
def test_every_instruction_set_matches_the_reference(sample, device, each_isa):
    for _ in each_isa():
        check(sample, device)
        check(sample, device, torch.float64)


@given(
    kind=st.sampled_from(KINDS),
    shape=shapes(rows=70, trees=9, slots=6, scales=[0.1, 3, 20, 300]),
)
def test_generated_shapes_match_the_reference(device, kind, shape):
    check(replace(kind, **shape), device)


@pytest.mark.parametrize("kind", KINDS, ids=str)
@pytest.mark.parametrize("shape", [{"trees": 1, "depth": 4}, {"trees": 23, "depth": 2}], ids=str)
def test_threads_split_trees_or_rows_and_repeat_their_bits(kind, shape, device):
    sample = replace(kind, rows=700, scale=10, leaf_scale=10, **shape)
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    torch.use_deterministic_algorithms(True)
    try:
        runs = [with_gradients(sample.native, sample.tensors(device=device)) for _ in range(2)]
    finally:
        torch.use_deterministic_algorithms(False)
        torch.set_num_threads(before)
    assert_within_contract(runs[0], exact(sample))
    torch.testing.assert_close(runs[0], runs[1], rtol=0, atol=0)


@pytest.mark.parametrize("kind", [KINDS[i] for i in (1, 4, 9)], ids=str)
@pytest.mark.parametrize("scales", SCALES[:2], ids=str)
def test_long_tiles_with_and_without_a_memo(kind, scales, device, each_isa):
    """Long tiles put several columns in one table; the operator itself keeps no memo."""
    sample = replace(kind, rows=1100, inputs=31, trees=3, scale=scales[0], leaf_scale=scales[1])

    def operator(t):
        function, arguments = sample.operator(t)
        return function(*arguments)

    for _ in each_isa():
        check(sample, device)
        actual = with_gradients(operator, sample.tensors(device=device))
        assert_within_contract(actual, exact(sample))


@pytest.mark.parametrize("kind", [KINDS[i] for i in (0, 1, 3)], ids=str)
@pytest.mark.parametrize(("lead", "leaf_scale"), [(8, 1.8), (12, 2.5), (22, 3), (300, 30)])
@pytest.mark.parametrize("heads", [1, 3])
def test_wide_beliefs_into_nearly_certain_selections(
    kind, lead, leaf_scale, heads, device, each_isa
):
    """Up to `heads` inputs of each slot lead the rest, so one product gives both halves."""
    shape = {"rows": 550, "inputs": 70, "trees": 3, "slots": 2}
    sample = replace(kind, scale=12, leaf_scale=leaf_scale, **shape)

    def tensors(dtype, device):
        t = {name: v.detach() for name, v in sample.tensors().items()}
        ranks = t["select"].argsort(-1, descending=True).argsort(-1)
        leading = ranks < torch.arange(18).view(3, 3, 2, 1) % heads + 1
        t["select"] = t["select"] / 12 + lead * leading
        t["x"][:9] = logic.from_bits(t["x"][:9, :, 1] > -0.7)
        t["x"][9:40] = logic.belief(t["x"][9:40, :, 0].abs() + 9)  # every tail is nearly true
        label = {"label": t.pop("label").to(device)} if "label" in t else {}
        return {name: v.to(device, dtype).requires_grad_() for name, v in t.items()} | label

    def operator(t):
        function, arguments = sample.operator(t)
        results = function(*arguments)
        return results if isinstance(results, tuple) else (results,)

    expected = with_gradients(sample.plain, tensors(torch.float64, "cpu"))
    for _ in each_isa():
        for call in (sample.native, operator):
            assert_within_contract(with_gradients(call, tensors(torch.float32, device)), expected)
        actual = with_gradients(sample.native, tensors(torch.float64, device))
        assert_within_contract(actual, expected, 1e-9)


@pytest.mark.parametrize("change", ["threads", "instruction set"])
def test_a_memo_from_another_plan_is_not_used(change, monkeypatch):
    sample = Sample("codes", "label", rows=1500, inputs=30, trees=5, depth=2)
    threads = torch.get_num_threads()

    def native(t):
        outputs = sample.native(t)
        if change == "threads":
            torch.set_num_threads(threads + 2)
        else:
            monkeypatch.setenv("TREEATTN_ISA", "baseline")
        return outputs

    try:
        assert_within_contract(with_gradients(native, sample.tensors()), exact(sample))
    finally:
        torch.set_num_threads(threads)


def test_a_column_may_have_a_threshold_at_every_code(device):
    t = Sample("bits", rows=300, inputs=256, slots=2).tensors(device=device)
    ranges = torch.tensor([(0, low, 255) for low in range(256)], dtype=torch.int32, device=device)
    x = Codes(torch.arange(300, device=device).byte().unsqueeze(1), ranges)
    parameters = [t[name] for name in ("select", "negate", "boundary", "leaves")]
    actual, expected = functional.tree(x, *parameters), reference.tree(x.bits(), *parameters)
    torch.testing.assert_close(actual, expected)
    gradients = [torch.autograd.grad(out.mean(), parameters) for out in (actual, expected)]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("outputs", [2, 6, 34])
def test_the_variance_is_joined_over_the_trees(outputs, device, each_isa):
    sample = Sample("bits", "mean", rows=70, trees=11, depth=3, outputs=outputs)

    def native(t):
        return functional.forest(*t.values(), mean=True, join=True, variance=True)

    def plain(t):
        out, share = sample.plain(t)
        return reference.join(out, variance=True), share

    expected = with_gradients(plain, sample.tensors(torch.float64))
    for _ in each_isa():
        assert_within_contract(with_gradients(native, sample.tensors(device=device)), expected)


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_gradcheck(kind, device):
    sample = replace(kind, rows=3, slots=2, outputs=2)
    t = sample.tensors(torch.float64, device)
    names = [name for name, v in t.items() if v.requires_grad]

    def call(*values):
        operator, arguments = sample.operator(t | dict(zip(names, values, strict=True)))
        return operator(*arguments)

    assert torch.autograd.gradcheck(call, [t[name] for name in names], nondet_tol=1e-12)


@pytest.mark.parametrize("kind", [KINDS[i] for i in (0, 3, 6, 9, 11, 12)], ids=str)
def test_opcheck(kind, device):
    results = torch.library.opcheck(*kind.operator(kind.tensors(device=device)))
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("kind", [KINDS[i] for i in (0, 3, 4, 12)], ids=str)
def test_depth_14_with_saturated_logits(kind, device):
    shape = {"rows": 2, "inputs": 3, "trees": 1, "depth": 14, "slots": 2, "outputs": 2}
    check(replace(kind, scale=60, leaf_scale=60, **shape), device)


@pytest.mark.parametrize("kind", [KINDS[i] for i in (0, 3, 12)], ids=str)
@pytest.mark.parametrize("certain_nodes", [False, True])
def test_certainty_in_inputs_leaves_and_nodes(kind, certain_nodes, device):
    def tensors(dtype, device):
        t = kind.tensors(dtype, device)
        with torch.no_grad():
            t["x"].copy_(logic.from_bits(t["x"][..., 1] > -0.7))
            if "leaves" in t:
                t["leaves"][t["leaves"] < 0] = t["leaves"][:, :, 0] = -torch.inf
            if certain_nodes and "select" in t:
                t["select"][t["select"] < t["select"].amax(-1, keepdim=True)] = -torch.inf
                t["negate"] *= 1e4
        return t

    actual = with_gradients(kind.native, tensors(torch.float32, device))
    expected = with_gradients(kind.plain, tensors(torch.float64, "cpu"))
    assert_within_contract(actual, expected)


@pytest.mark.parametrize("kind", [KINDS[i] for i in (0, 1, 2, 3, 12, 13)], ids=str)
@pytest.mark.parametrize("scale", [1, 300])
def test_nan_stays_in_its_row(kind, scale, device):
    sample = replace(kind, scale=scale, leaf_scale=scale)
    t = sample.tensors(device=device)
    clean = sample.native(t)[0]
    with torch.no_grad():
        t["x"][2, ..., 1, 0] = torch.nan
    out = sample.native(t)[0]
    assert out[2].isnan().all()
    torch.testing.assert_close(out[3:], clean[3:], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("rows", "columns"), [(37, 3), (600, 7)])
def test_the_position_behind_codes_gets_the_slope_of_its_thresholds(
    rows, columns, device, each_isa
):
    sample = Sample("bits", rows=rows, inputs=4 * columns, trees=5, depth=3)
    t = sample.tensors(torch.float64, device)
    parameters = [t[name] for name in ("select", "negate", "boundary", "leaves")]
    ranges = [(column, low, 255) for column in range(columns) for low in range(1, 5)]
    codes = torch.randint(5, (rows, columns), generator=torch.Generator().manual_seed(0))
    x = Codes(codes.byte().to(device), torch.tensor(ranges, dtype=torch.int32, device=device))

    truth = x.bits().double().clamp(1e-9, 1 - 1e-9).requires_grad_()
    reference.tree(torch.stack([1 - truth, truth], -1).log(), *parameters).sum().backward()
    padded = torch.nn.functional.pad(truth.grad.view(rows, columns, 4).cpu(), (1, 1))
    slopes = (padded[..., 1:] + padded[..., :-1]).gather(2, codes.unsqueeze(2))[:, :-1, 0] / 2

    for dtype in (d for _ in each_isa() for d in (torch.float32, torch.float64)):
        position = torch.zeros(slopes.shape, dtype=dtype, device=device, requires_grad=True)
        out = functional.tree(x._replace(position=position), *(p.to(dtype) for p in parameters))
        out.sum().backward()
        torch.testing.assert_close(position.grad.cpu().double(), slopes, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("negate", lambda v: v[:, :, :2], r"negate must have the shape \[T, N, K\] = \[2, 3, 3\]"),
        ("boundary", lambda v: v.double(), "boundary must have the dtype Float, but has Double"),
        ("select", lambda v: v[:, :2], r"select must have N = 2\^depth - 1 nodes"),
        ("select", lambda v: v.half(), "select must have the dtype Float or Double"),
        ("leaves", lambda v: v[:, :3], r"leaves must have the shape \[T, L, V\]"),
        ("x", lambda v: v.long(), "x, as codes, must have the dtype Byte"),
        ("label", lambda v: v[:2], r"label must have the shape \[B\]"),
    ],
)
def test_a_bad_argument_is_named(name, change, message, device):
    sample = Sample("codes", "label")
    t = sample.tensors(device=device)
    with pytest.raises(ValueError, match=message):
        sample.native(t | {name: change(t[name])})


@pytest.mark.parametrize(("name", "message"), [("label", "a label must"), ("ranges", r"ranges\[0")])
def test_an_index_out_of_range_is_refused_on_the_cpu(name, message):
    sample = Sample("codes", "label")
    t = sample.tensors()
    with pytest.raises(ValueError, match=message):
        sample.native(t | {name: t[name] + 300})
