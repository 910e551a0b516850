import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from treeattn import TreeAttention, anneal

KINDS = st.sampled_from([("classes", 2), ("classes", 5), ("bits", 3), ("values", 1), ("values", 3)])
ROWS = (torch.arange(64)[:, None] >> torch.arange(6)) % 2 == 1


def make(kind=("classes", 3), bits=3, seed=0, trees=3, **options):
    generator = torch.Generator().manual_seed(seed)
    sizes = {"depth": 3, "trees": trees, "slots": 2, "leaf_bits": bits, "generator": generator}
    layer = TreeAttention(6, kind[1], leaves=kind[0], **sizes | options)
    layer.leaves.data *= 10
    return layer.eval()


@settings(max_examples=60)
@given(KINDS, st.integers(1, 8), st.integers(0, 999), st.integers(1, 4), st.sampled_from([0.5, 1]))
def test_a_certain_layer_equals_its_model(kind, bits, seed, trees, progress):
    layer = make(kind, bits, seed, trees)
    anneal(layer, progress)
    with torch.no_grad():
        layer.select.copy_(60 * (layer.select == layer.select.amax(-1, keepdim=True)))
        for logits in (layer.negate, layer.boundary):
            logits.copy_(60 * logits.sign())
        soft, model = layer(ROWS).numpy(), layer.harden()
    hard = model.values(ROWS.numpy()).reshape(64, -1)
    if kind[0] == "bits" or kind == ("classes", 2):
        soft = (soft[..., 1] - soft[..., 0]).reshape(64, -1)
    elif kind[0] == "classes":
        soft, hard = soft - soft[:, :1], hard - hard[:, :1]
    # Only the bias, which all rows share, is rounded: to the model's unit.
    error = hard - soft
    assert np.abs(error - error[0]).max() < 1e-4
    assert np.abs(error).max() < model.forest.unit.max() + 1e-4
    for tree in model.forest.trees:
        assert np.ptp(tree.leaves, axis=0).max() < 2**bits


def test_fewer_bits_make_a_smaller_model():
    sizes = [make(("classes", 16), bits, trees=8).harden().nbytes for bits in (1, 2, 4, 8)]
    assert (np.diff(sizes) > 0).all()
    assert sizes[0] < sizes[-1] / 3


def test_the_grid_starts_late_is_fixed_in_the_end_and_lets_gradients_through():
    layer, plain = make(), make(bits=None)
    anneal(layer, 0.2)
    torch.testing.assert_close(layer(ROWS), plain(ROWS))
    anneal(layer, 0.5)
    assert not torch.allclose(layer(ROWS), plain(ROWS))
    layer.grid(layer.leaves).sum().backward()
    assert (layer.leaves.grad == 1).all()
    step = layer.grid.step.clone()
    layer.leaves.data *= 2
    anneal(layer, 0.95)
    assert torch.equal(layer.grid.step, step)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("value", [0.0, 3.0])
def test_equal_leaves_harden_to_a_constant(dtype, value):
    layer = make(("values", 2), dtype=dtype)
    layer.leaves.data.fill_(value)
    anneal(layer, 1)
    assert layer.grid(layer.leaves).isfinite().all()
    np.testing.assert_allclose(layer.harden().predict(ROWS.numpy()), 3 * value, atol=1e-2)


def test_hardening_leaves_the_layer_alone_and_a_state_dict_holds_the_grid():
    layer, other = make(), make(seed=1)
    state = {name: tensor.clone() for name, tensor in layer.state_dict().items()}
    layer.harden()
    torch.testing.assert_close(layer.state_dict(), state, rtol=0, atol=0)
    anneal(layer, 0.6)
    other.load_state_dict(layer.state_dict())
    assert torch.equal(other(ROWS), layer(ROWS))
    assert other.harden().to_bytes() == layer.harden().to_bytes()


def test_a_layer_made_on_the_meta_device_can_be_initialised():
    layer = make(("classes", 2), device="meta", generator=None)
    assert layer(ROWS.to("meta")).shape == (64, 2)
    layer.to_empty(device="cpu").reset_parameters(torch.Generator().manual_seed(0))
    layer.leaves.data *= 10
    assert torch.equal(layer(ROWS), make(("classes", 2))(ROWS))


def test_one_compiled_graph_serves_the_whole_run():
    layer = make()
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    compiled(ROWS)
    with torch.compiler.set_stance("fail_on_recompile"):
        for progress in (0.1, 0.5, 1):
            anneal(layer, progress)
            outs = [compiled(ROWS), layer(ROWS)]
            torch.testing.assert_close(*outs)
            torch.testing.assert_close(*(torch.autograd.grad(o.sum(), layer.leaves) for o in outs))


@pytest.mark.parametrize("bits", [0, 9, 2.5])
def test_impossible_bits_are_refused(bits):
    with pytest.raises(ValueError, match="leaf_bits must be a whole number from 1 to 8"):
        make(bits=bits)
