"""TreeAttention as a torch module: shapes, layouts, copies, transforms, limits and hardening."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad

from samples import assert_within_contract
from treeattn import Codes, TreeAttention, anneal, fit, logic, reference

LEAVES = ["bits", "classes", "values"]


def make(leaves="classes", seed=0, device="cpu", **options):
    layer = TreeAttention(6, 3, leaves=leaves, **({"depth": 3, "trees": 2} | options))
    layer.reset_parameters(torch.Generator().manual_seed(seed))
    return layer.to(device)


def normal(*shape, device="cpu"):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1)).to(device)


def beliefs(*rows, device="cpu"):
    return logic.belief(2 * normal(*rows, 6, device=device))


def targets(layer, *rows):
    scores = normal(*rows, 3, device=layer.leaves.device)
    return {"bits": scores > 0, "classes": scores.argmax(-1), "values": scores}[layer.leaf_kind]


def gradients(out, *inputs):
    return torch.autograd.grad(out, inputs, normal(*out.shape, device=out.device))


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("leaves", LEAVES)
@pytest.mark.parametrize("certain", [False, True])
def test_a_row_gives_the_same_in_any_batch(leaves, certain, device):
    layer, x = make(leaves, device=device), beliefs(1000, device=device)
    x = x[..., 1] > -0.7 if certain else x
    whole = layer(x)
    for rows in (0, 1, 7, 63, 64, 65):
        close(layer(x[5 : 5 + rows]), whole[5 : 5 + rows])
    close(layer(x[5]), whole[5])
    assert all(not g.any() for g in gradients(layer(x[:0]), *layer.parameters()))


@pytest.mark.parametrize("leaves", LEAVES)
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[:2, :5],
        lambda x: x[:5, :2].transpose(0, 1),
        lambda x: x[:4:2, 1::2],
        lambda x: x[:1, :1].expand(2, 5, -1, -1),
        lambda x: x[:2, :5].transpose(2, 3).contiguous().transpose(2, 3),
    ],
    ids=["sliced", "transposed", "strided", "expanded", "halves apart"],
)
def test_any_layout_gives_what_its_flat_copy_does(leaves, view, device):
    layer = make(leaves, device=device)
    x, target = view(beliefs(6, 10, device=device)).requires_grad_(), targets(layer, 2, 5)
    flat = x.detach().flatten(0, 1).contiguous().requires_grad_()
    close(layer(x).flatten(0, 1), layer(flat))
    close(layer.attention(x).flatten(0, 1), layer.attention(flat))
    close(layer.loss(x, target), layer.loss(flat, target.flatten(0, 1)))
    close(layer.loss(x[0, 0], target[0, 0]), layer.loss(flat[:1], target[0, :1]))
    zero_strides = torch.autograd.grad(layer(x).sum(), x)[0]
    ones = torch.ones_like(layer(flat))
    close(zero_strides.flatten(0, 1), torch.autograd.grad(layer(flat), flat, ones)[0])


@pytest.mark.parametrize("trees", [1, 11])
@pytest.mark.parametrize(
    ("leaves", "outputs"),
    [("bits", 1), ("bits", 5), ("classes", 2), ("classes", 9), ("values", 1), ("values", 3)],
)
@pytest.mark.parametrize(("progress", "scale"), [(0, 1), (0.5, 10), (1, 300)])
def test_the_loss_in_float32_is_that_of_float64(leaves, outputs, trees, progress, scale, device):
    """On the CPU the first is one native call, and the second is `treeattn.nn.losses`."""
    layer = TreeAttention(6, outputs, depth=3, trees=trees, leaves=leaves)
    layer.reset_parameters(torch.Generator().manual_seed(0))
    anneal(layer, progress)
    layer.leaves.data *= min(scale, 10) if leaves == "values" else scale
    scores, x, weight = normal(70, outputs), beliefs(70), normal(70).abs()
    bits = scores.clamp(0, 1).where(scores > -1, torch.nan)
    target = {"bits": bits, "classes": scores.argmax(-1), "values": scores}[leaves]

    def results(device, dtype):
        own, rows = copy.deepcopy(layer).to(device, dtype), x.to(device, dtype, copy=True)
        loss = own.loss(rows.requires_grad_(), target.to(device), weight.to(device, dtype))
        inputs = (rows, *own.parameters())
        return dict(enumerate((loss, *torch.autograd.grad(-3 * loss, inputs))))

    assert_within_contract(results(device, torch.float32), results("cpu", torch.float64))


def test_targets_and_weights_can_have_gradients():
    layer, x = make("values"), beliefs(9)
    target, weight = normal(9, 3).requires_grad_(), torch.ones(9, requires_grad=True)
    anneal(layer.eval(), 0)
    layer.loss(x, target, weight).backward()
    close(target.grad, 2 * (target - layer(x)) / 27)
    close(weight.grad, (target - layer(x)).square().mean(1) / 9)


def test_codes_and_bits_and_certain_beliefs_agree(device):
    layer = make(device=device)
    ranges = [(0, 1, 255), (0, 3, 255), (1, 0, 0), (1, 2, 3), (2, 2, 255), (0, 2, 2)]
    codes = (normal(2, 40, 3).abs() * 2).byte().to(device)
    x = Codes(codes, torch.tensor(ranges, dtype=torch.int32, device=device))
    results = [layer(form) for form in (x, x.bits(), logic.from_bits(x.bits()))]
    for other in results[1:]:
        close(other, results[0])
    close(*(gradients(out, *layer.parameters()) for out in results[::2]))


@pytest.mark.parametrize("leaves", LEAVES)
def test_a_deep_saturated_layer_stays_finite(leaves, device):
    layer = make(leaves, depth=14, trees=1, slots=2, device=device)
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter *= 1000
    x = logic.from_bits(normal(3, 6, device=device) > 0).requires_grad_()
    for out in (layer(x), layer.loss(x, targets(layer, 3))):
        assert all(t.isfinite().all() for t in (out, *gradients(out, x, *layer.parameters())))


@pytest.mark.parametrize("leaves", LEAVES)
@pytest.mark.parametrize("trees", [1, 20])
def test_nan_reaches_its_own_row_and_the_loss(leaves, trees, device):
    layer, x = make(leaves, trees=trees, device=device), beliefs(40, device=device)
    clean = layer(x)
    x[7, 2] = torch.nan
    assert layer(x)[7].isnan().all()
    close(layer(x)[8:], clean[8:])
    close(layer(x)[:7], clean[:7])
    assert layer.loss(x, targets(layer, 40)).isnan()


@pytest.mark.parametrize(
    ("x", "error", "message"),
    [
        (torch.zeros(4, 6), ValueError, r"x must be float beliefs \[\.\.\., 6, 2\].*Thresholds"),
        (torch.zeros(4, 5, 2), ValueError, r"x must be .* but is torch.float32 \[4, 5, 2\]"),
        (torch.zeros(4, 5).bool(), ValueError, r"bool bits \[\.\.\., 6\], but is torch.bool"),
        (torch.zeros(4, 6).long(), ValueError, "x must be .* but is torch.int64"),
        (torch.zeros(4, 6, 2).double(), ValueError, "x, as beliefs, must have the dtype Float"),
        (torch.zeros(4, 6, 2, device="meta"), ValueError, "x must be on cpu .* but is on meta"),
        (
            Codes(torch.zeros(4, 2).byte(), torch.zeros(6, 3).int(), torch.zeros(3, 2)),
            ValueError,
            "position must have a row for each row of the codes",
        ),
        (np.zeros((4, 6), bool), TypeError, "x must be a tensor or Codes, but is a ndarray"),
    ],
)
def test_a_wrong_input_is_named(x, error, message):
    layer = make()
    for call in (layer, layer.attention, lambda x: layer.loss(x, torch.zeros(4).long())):
        with pytest.raises(error, match=message):
            call(x)


@pytest.mark.parametrize(("classes", "trees"), [(2, 1), (2, 2), (3, 1), (3, 2)])
@pytest.mark.parametrize("label", [-1, -100, 3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_label_out_of_range_is_named(classes, trees, label, dtype):
    layer = TreeAttention(6, classes, depth=2, trees=trees, leaves="classes", dtype=dtype)
    with pytest.raises(ValueError, match=f"must be from 0 to {classes - 1}, but .* {label}"):
        layer.loss(beliefs(2).to(dtype), torch.tensor([0, label]))


@pytest.mark.parametrize(
    ("leaves", "target", "weight", "message"),
    [
        ("classes", torch.zeros(4), None, r"target must be class indices of shape \[4\]"),
        ("bits", torch.zeros(4, 2), None, r"target must have the shape \[4, 3\]"),
        ("values", torch.zeros(4, 3), torch.ones(5), r"weight must have the shape \[4\]"),
    ],
)
def test_a_wrong_target_or_weight_is_named(leaves, target, weight, message):
    with pytest.raises(ValueError, match=message):
        make(leaves).loss(beliefs(4), target, weight)


@pytest.mark.parametrize("leaves", LEAVES)
@pytest.mark.parametrize("select", ["softmax", "address"])
def test_copies_give_identical_outputs(leaves, select, tmp_path):
    layer, x = make(leaves, select=select).eval(), beliefs(9)
    anneal(layer, 0.7)
    torch.save(layer.state_dict(), tmp_path / "state")
    other = make(leaves, seed=5, select=select).eval()
    other.load_state_dict(torch.load(tmp_path / "state"))
    for same in (other, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert torch.equal(same(x), layer(x))
        assert torch.equal(same.loss(x, targets(layer, 9)), layer.loss(x, targets(layer, 9)))
    close(copy.deepcopy(layer).double()(x.double()).float(), layer(x))


@pytest.mark.parametrize("leaves", LEAVES)
def test_a_layer_can_start_on_the_meta_device(leaves):
    layer = TreeAttention(6, 3, depth=3, trees=2, leaves=leaves, device="meta")
    expected = make(leaves)(beliefs(9))
    assert layer(beliefs(9).to("meta")).shape == expected.shape
    layer.to_empty(device="cpu").reset_parameters(torch.Generator().manual_seed(0))
    assert torch.equal(layer(beliefs(9)), expected)


@pytest.mark.parametrize("leaves", LEAVES)
def test_a_compiled_layer_gives_the_same(leaves, device):
    layer, x = make(leaves, device=device), beliefs(9, device=device).requires_grad_()
    target = targets(layer, 9)

    def step(x):
        return layer(x), layer.loss(x, target)

    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    for actual, expected in zip(compiled(x), step(x), strict=True):
        close(actual, expected)
    inputs = (x, *layer.parameters())
    close(gradients(compiled(x)[1], *inputs), gradients(step(x)[1], *inputs))
    with torch.no_grad():
        close(compiled(x), step(x))


def test_a_compiled_layer_passes_the_gradient_to_positions():
    layer, position = make(), torch.zeros(9, 2, requires_grad=True)
    ranges = torch.tensor([(i // 3, i % 3 + 1, 255) for i in range(6)], dtype=torch.int32)
    x = Codes(normal(9, 2).abs().mul(2).byte(), ranges, position)
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    close(gradients(compiled(x), position), gradients(layer(x), position))


def test_an_exported_layer_takes_any_batch_in_a_fresh_process(tmp_path):
    layer, x = make().eval(), beliefs(70)
    batch = {"x": {0: torch.export.Dim("batch")}}
    program = torch.export.export(layer, (beliefs(5),), dynamic_shapes=batch)
    close(program.module()(x), layer(x))
    torch.export.save(program, tmp_path / "layer.pt2")
    torch.save(x, tmp_path / "x")
    script = (
        "import torch, treeattn.ops\n"
        "torch.save(torch.export.load('layer.pt2').module()(torch.load('x')), 'out')"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    close(torch.load(tmp_path / "out"), layer(x))


@pytest.mark.parametrize("leaves", LEAVES)
def test_autocast_runs_the_trees_in_float32(leaves, device):
    layer, x = make(leaves, device=device), beliefs(9, device=device).bfloat16().requires_grad_()
    target = targets(layer, 9)
    with torch.autocast(torch.device(device).type, torch.bfloat16):
        out, loss = layer(x), layer.loss(x, target)
    close(out, layer(x.float()))
    close(
        gradients(loss, x, layer.select), gradients(layer.loss(x.float(), target), x, layer.select)
    )


@pytest.mark.parametrize("leaves", LEAVES)
def test_vmap_and_grad_give_each_rows_own_gradient(leaves, device):
    layer, x = make(leaves, device=device), beliefs(4, 5, device=device)
    close(torch.vmap(layer, in_dims=1, out_dims=1)(x), layer(x))

    def total(parameters, rows):
        return torch.func.functional_call(layer, parameters, rows).sum()

    parameters = dict(layer.named_parameters())
    each = torch.vmap(torch.func.grad(total), in_dims=(None, 0))(parameters, x)
    for i, rows in enumerate(x):
        expected = torch.autograd.grad(layer(rows).sum(), list(parameters.values()))
        close(tuple(g[i] for g in each.values()), expected)


def test_jacobians_match_the_reference(device):
    layer, x = make("values", device=device), beliefs(2, device=device)

    def plain(x):
        return reference.tree(x, *layer.parameters(), mean=True).sum(1)

    expected = torch.func.jacrev(plain)(x)
    close(torch.func.jacrev(layer)(x), expected)
    close(torch.autograd.functional.jacobian(layer, x), expected)
    close(torch.autograd.functional.jacobian(layer, x, vectorize=True), expected)


def test_forward_mode_and_second_derivatives_are_refused():
    layer, x = make("values"), beliefs(3).requires_grad_()
    with pytest.raises(NotImplementedError, match=r"treeattn\.reference"):
        torch.func.jvp(layer, (x,), (torch.ones_like(x),))
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match=r"treeattn\.reference"):
        layer(forward_ad.make_dual(x, torch.ones_like(x)))
    for out in (layer(x).sum(), layer.loss(x, targets(layer, 3))):
        [gradient] = torch.autograd.grad(out, x, create_graph=True)
        with pytest.raises(NotImplementedError, match="no second derivative"):
            gradient.square().sum().backward()


def test_checkpointing_and_inference_mode_change_nothing():
    layer, x = make(), beliefs(40).requires_grad_()
    saved = torch.utils.checkpoint.checkpoint(layer, x, use_reentrant=False)
    close(gradients(saved, x, layer.select), gradients(layer(x), x, layer.select))
    with torch.inference_mode():
        assert torch.equal(layer(x), saved)


def test_eval_only_takes_the_noise_away():
    layer, x = make("values"), beliefs(9)
    soft = layer(x)
    anneal(layer, 0.9)
    assert not torch.equal(layer(x), soft)
    assert torch.equal(layer.eval()(x), soft)


@pytest.mark.parametrize(
    "shape",
    [{"depth": 16}, {"slots": 16}, {"trees": 4096}, {"in_features": 65536}],
    ids=lambda shape: next(iter(shape)),
)
def test_the_largest_shapes_match_the_reference(shape, device):
    options = {"in_features": 2, "out_features": 2, "depth": 1, "slots": 1} | shape
    layer = TreeAttention(**options, leaves="classes", device=device)
    layer.reset_parameters(torch.Generator(device).manual_seed(0))
    x = normal(3, layer.in_features, device=device) > 0
    exact = [p.detach().cpu().double().requires_grad_() for p in layer.parameters()]
    expected = reference.tree(x.cpu(), *exact[:3], exact[3].log_softmax(-1)).sum(1).log_softmax(-1)
    seed = normal(3, 2)
    actual = layer(x), *torch.autograd.grad(layer(x), [*layer.parameters()], seed.to(device))
    expected = expected, *torch.autograd.grad(expected, exact, seed.double())
    assert_within_contract(dict(enumerate(actual)), dict(enumerate(expected)))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"depth": 21}, ValueError, "depth must be a whole number from 1 to 20, but is 21"),
        ({"slots": 17}, ValueError, "slots must be a whole number from 1 to 16"),
        ({"trees": 0}, ValueError, "trees must be a whole number of at least 1"),
        ({"trees": 2.5}, ValueError, "trees must be a whole number"),
        ({"select": "sparse"}, ValueError, "select must be one of"),
        ({"depth": 16, "trees": 4096, "slots": 16}, MemoryError, r"needs 1,048,611\.0 GiB"),
    ],
)
def test_an_impossible_shape_is_refused(options, error, message):
    with pytest.raises(error, match=message):
        TreeAttention(65536, 3, **({"depth": 1} | options))


@pytest.mark.parametrize("leaves", LEAVES)
@pytest.mark.parametrize("select", ["softmax", "address"])
@pytest.mark.parametrize("trees", [1, 5])
def test_hardening_makes_each_choice_the_likelier_way(leaves, select, trees):
    layer, x = make(leaves, select=select, trees=trees), normal(200, 6) > 0
    model = layer.harden()
    with torch.no_grad():
        for choice in (layer.select, layer.negate, layer.boundary):
            choice *= 1e5
        out = layer(x)
    predicted, tolerance = torch.as_tensor(model.predict(x.numpy())), 0.01
    if leaves == "values":
        torch.testing.assert_close(predicted.float(), out, rtol=0, atol=tolerance)
    else:
        chosen = out.gather(-1, predicted.long().unsqueeze(-1)).squeeze(-1)
        assert (chosen >= out.amax(-1) - tolerance).all()


def test_gradient_descent_alone_learns_a_random_truth_table():
    x = (torch.arange(16).unsqueeze(1) >> torch.arange(4) & 1).bool()
    y, layer = normal(16, 4) > 0, TreeAttention(4, 4, depth=6)
    layer.reset_parameters(torch.Generator().manual_seed(0))
    fit(layer, x, y, steps=400, progress=False)
    assert np.array_equal(layer.harden().predict(x.numpy()), y.numpy())


@pytest.mark.parametrize("label", [-100, -1, 7])
@pytest.mark.parametrize(("trees", "classes"), [(1, 3), (2, 2), (2, 3)])
def test_a_bad_label_is_an_error_or_a_nan_loss_on_every_path(trees, classes, label):
    layer = TreeAttention(4, classes, depth=2, trees=trees, leaves="classes")
    x, y = torch.eye(4, dtype=torch.bool), torch.tensor([0, 1, label, 0])
    assert torch.func.vmap(lambda y: layer.loss(x, y))(y[None]).isnan().all()
    for precision in (torch.float32, torch.float64):
        with pytest.raises(ValueError, match=f"a label must be from 0 to {classes - 1}.*{label}"):
            layer.to(precision).loss(x, y)


def test_running_out_of_memory_is_torchs_error():
    layer = TreeAttention(1, 1, depth=20, slots=1, trees=2)
    with pytest.raises(torch.OutOfMemoryError, match=r"out of memory.*\[33554432, 2, 1048576\]"):
        layer.attention(torch.zeros(2**25, 1, dtype=torch.bool))
