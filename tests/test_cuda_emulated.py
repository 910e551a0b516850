"""The CUDA kernels and their launch code, run on the CPU against the reference."""

import functools
import itertools
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from emulator import KERNELS, Emulator, build
from forests import assorted_forests, random_forest
from samples import (
    KINDS,
    LISTED,
    LOSSES,
    Sample,
    assert_within_contract,
    resized,
    shapes,
    with_gradients,
)
from stages import assorted_networks, case
from treeattn import functional, logic
from treeattn.codes import Codes
from treeattn.model import Model

# On and past the edges of tiles (32 rows), groups (16 nodes), steps (8 inputs), a warp's spans of
# inputs (32, 64), subtrees (depth 6), and the chains' kernels (4 and 8 slots).
SHAPES = [
    {"rows": 0},
    {"rows": 1, "inputs": 1, "trees": 1, "depth": 1, "slots": 1, "outputs": 1},
    {"rows": 32, "inputs": 8, "trees": 16, "depth": 1, "slots": 4, "outputs": 8, "join": True},
    {"rows": 33, "inputs": 65, "trees": 3, "depth": 3, "slots": 5, "outputs": 17},
    {"rows": 161, "inputs": 9, "trees": 1, "depth": 6, "slots": 1, "outputs": 5},
    {"rows": 9, "inputs": 3, "trees": 2, "depth": 7, "slots": 2, "outputs": 9},
    {"rows": 17, "slots": 16, "outputs": 133},
]
DEEP = {"rows": 37, "trees": 2, "depth": 5, "slots": 2}
LABELLED = Sample("beliefs", "label", join=True)


@pytest.fixture(scope="module")
def gpu(tool, tmp_path_factory):
    folder = tmp_path_factory.mktemp("emulator")
    build(tool("g++"), folder)
    return Emulator(folder / "train")


@functools.cache
def exact(sample):
    results = with_gradients(sample.plain, sample.tensors(torch.float64))
    return {name: value.detach() for name, value in results.items()}


def check(gpu, sample, dtype=torch.float32):
    actual = with_gradients(functools.partial(gpu.native, sample), sample.tensors(dtype))
    assert_within_contract(actual, exact(sample), 1e-4 if dtype == torch.float32 else 1e-9)
    return actual


def saturated(sample, scale):
    """At 40 some rows need the wide range, and at 3,000 all do."""
    return replace(
        sample, scale=scale, leaf_scale=1 if sample.read in ("mean", "values") else scale
    )


@pytest.mark.parametrize("kind", [*KINDS, *LISTED[::4], *LOSSES], ids=str)
@pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: str(shape["rows"]))
def test_odd_shapes(gpu, kind, shape):
    check(gpu, resized(kind, **shape))


@pytest.mark.parametrize("kind", KINDS, ids=str)
@pytest.mark.parametrize(("scale", "shape"), [(1, SHAPES[3]), (3000, DEEP)], ids=["odd", "wide"])
def test_float64_in_one_allocation(gpu, kind, scale, shape):
    """Its products are also those of float32 before sm_80."""
    sample = saturated(replace(kind, **shape), scale)
    check(replace(gpu, sanitized=False), sample, torch.float64)


@pytest.mark.parametrize("kind", KINDS, ids=str)
@pytest.mark.parametrize(("scale", "shared_bytes"), [(1, 4096), (40, 4096), (40, 48 << 10)])
def test_tiled_or_whole_every_order_of_threads_gives_the_same_bits(gpu, kind, scale, shared_bytes):
    sample = saturated(replace(kind, **DEEP), scale)
    first, second = (
        check(replace(gpu, order=order, shared_bytes=shared_bytes), sample)
        for order in ("forward", "backward")
    )
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@given(
    kind=st.sampled_from(KINDS + LISTED),
    shape=shapes(rows=140, trees=5, slots=9, scales=[0.1, 3, 20, 300, 3000]),
    hardware=st.fixed_dictionaries(
        {
            "multiprocessors": st.sampled_from([1, 132]),
            "shared_bytes": st.sampled_from([4096, 8192, 48 << 10]),
            "chunk_bytes": st.sampled_from([1, 1 << 17, 1 << 28]),
            "keeps": st.booleans(),
        }
    ),
)
def test_generated_shapes_and_devices(gpu, kind, shape, hardware):
    check(replace(gpu, **hardware), resized(kind, **shape))


@pytest.mark.parametrize("kind", LISTED + LOSSES, ids=str)
@pytest.mark.parametrize("scale", [1, 40])
def test_a_memo_and_the_order_of_threads_change_no_bit(gpu, kind, scale):
    sample = saturated(replace(kind, rows=70, depth=3, inputs=20, listed=3 * kind.listed), scale)
    first = check(replace(gpu, order="forward"), sample)
    second = check(replace(gpu, order="backward", keeps=True), sample)
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_many_slots_read_one_input(gpu):
    check(gpu, Sample(rows=5, inputs=9, trees=20, depth=4, slots=4, listed=4))


@pytest.mark.parametrize("leaf_scale", [0.3, 30])
@pytest.mark.parametrize("kind", KINDS[:2], ids=str)
def test_a_coarse_caller_gets_both_halves_where_leaves_are_far_apart(gpu, kind, leaf_scale):
    check(gpu, replace(kind, coarse=True, rows=40, trees=9, scale=8, leaf_scale=leaf_scale))


@pytest.mark.parametrize("kind", KINDS + LISTED[::4] + LOSSES, ids=str)
def test_a_batch_beyond_the_workspace_runs_in_chunks(gpu, kind):
    check(replace(gpu, chunk_bytes=1), saturated(replace(kind, rows=70, depth=3), 40))


@pytest.mark.parametrize("kind", [LABELLED, Sample("branches")], ids=str)
def test_many_parts_on_a_large_device(gpu, kind):
    check(replace(gpu, multiprocessors=132), saturated(replace(kind, rows=400, trees=5), 40))


def test_depth_13_has_three_bands_of_subtrees(gpu):
    check(gpu, Sample("bits", rows=2, inputs=3, trees=1, depth=13, slots=1, scale=60))


def barriers():
    return [
        pytest.param(f"{path}:{number}", id=f"{path.name}:{number}")
        for path in sorted(KERNELS.glob("*.cuh"))
        for number, line in enumerate(path.read_text().splitlines(), 1)
        if "__syncthreads()" in line
    ]


@pytest.mark.parametrize("barrier", barriers())
def test_dropping_any_barrier_is_noticed(gpu, barrier):
    sample = replace(LABELLED, rows=130, trees=1, depth=5, slots=1, outputs=9)
    samples = (sample, saturated(sample, 40), replace(LOSSES[2], rows=130, depth=4))
    with pytest.raises(AssertionError, match="not close"):
        for each, order in itertools.product(samples, ("forward", "backward")):
            check(replace(gpu, order=order, dropped_barrier=barrier), each)


@pytest.mark.parametrize("kind", [KINDS[i] for i in (0, 3, 12)], ids=str)
def test_certainty_in_inputs_leaves_and_selections(gpu, kind):
    def tensors(dtype):
        t = kind.tensors(dtype)
        with torch.no_grad():
            t["x"].copy_(logic.from_bits(t["x"][..., 1] > -0.7))
            if "leaves" in t:
                t["leaves"][t["leaves"] < 0] = t["leaves"][:, :, 0] = -torch.inf
            if "select" in t:
                t["select"][t["select"] < t["select"].amax(-1, keepdim=True)] = -torch.inf
                t["negate"] *= 1e4
        return t

    actual = with_gradients(functools.partial(gpu.native, kind), tensors(torch.float32))
    assert_within_contract(actual, with_gradients(kind.plain, tensors(torch.float64)))


@pytest.mark.parametrize("kind", KINDS[12:], ids=str)
@pytest.mark.parametrize("shared_bytes", [4096, 48 << 10])
def test_given_branches_may_be_far_above_one(gpu, kind, shared_bytes):
    sample = replace(kind, depth=3)

    def tensors(dtype):
        t = sample.tensors(dtype)
        with torch.no_grad():
            t["x"].copy_((t["x"] * 16).round() / 16)
            t["x"][::2, :, 0] -= 200
            t["x"][::2, :, 3:] += 200
        return t

    native = functools.partial(replace(gpu, shared_bytes=shared_bytes).native, sample)
    actual = with_gradients(native, tensors(torch.float32))
    assert_within_contract(actual, with_gradients(sample.plain, tensors(torch.float64)))


@pytest.mark.parametrize("kind", [KINDS[i] for i in (0, 1, 2, 3, 12, 13)], ids=str)
@pytest.mark.parametrize("scale", [1, 300])
def test_nan_stays_in_its_row(gpu, kind, scale):
    sample = saturated(kind, scale)
    t = sample.tensors()
    clean = gpu.native(sample, t)[0]
    with torch.no_grad():
        t["x"][2, ..., 1, 0] = torch.nan
    out = gpu.native(sample, t)[0]
    assert out[2].isnan().all()
    assert torch.equal(out[3:], clean[3:])


@pytest.mark.parametrize("scale", [1, 300])
@pytest.mark.parametrize(
    ("name", "rows"), [("label", slice(2, 3)), ("ranges", slice(None)), ("shortlist", slice(None))]
)
@pytest.mark.parametrize("offset", [-300, 1 << 30])
def test_an_index_out_of_range_gives_nan_and_is_not_followed(gpu, scale, name, rows, offset):
    sample = saturated(
        Sample("codes", "label", join=True, trees=3, listed=3 * (name == "shortlist")), scale
    )
    t = sample.tensors()
    t[name][2] += offset
    out = with_gradients(functools.partial(gpu.native, sample), t)["out"]
    assert out[rows].isnan().all()
    assert out.isnan().sum() == out[rows].numel()


@pytest.mark.parametrize("columns", [2, 9])
@pytest.mark.parametrize("listed", [0, 6])
def test_the_slope_behind_codes_is_that_of_the_cpu(gpu, columns, listed):
    sample = Sample("codes", rows=70, inputs=42, trees=3, depth=3, listed=listed)
    t = sample.tensors() | {"position": torch.zeros(70, columns, requires_grad=True)}
    parameters = [sample.select(t)] + [t[name] for name in ("negate", "boundary", "leaves")]
    x = Codes(t["x"], t["ranges"], t["position"])
    expected = with_gradients(lambda _: functional.forest(x, *parameters), t)
    native = functools.partial(replace(gpu, chunk_bytes=1).native, sample)
    assert expected["position"].abs().max() > 0.01
    torch.testing.assert_close(with_gradients(native, t), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "forest", [*assorted_forests(), random_forest(trees=90, outputs=30), *assorted_networks()]
)
@pytest.mark.parametrize("hardware", [{}, {"shared_bytes": 0, "chunk_bytes": 400}], ids=str)
def test_predict_matches_the_plain_walk(gpu, forest, hardware):
    gpu = replace(gpu, program=gpu.program.with_name("predict"), **hardware)
    rows, scores = map(torch.from_numpy, case(forest, 161))
    model = torch.frombuffer(bytearray(Model(forest).to_bytes()), dtype=torch.uint8)
    for count in (0, 1, 161):
        assert torch.equal(gpu.predict(rows[:count], model, len(forest.unit)), scores[:count].int())
