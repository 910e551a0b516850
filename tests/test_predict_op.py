"""torch.ops.treeattn.predict, and the module that Model.to_torch makes of it."""

import copy
import dataclasses
import io

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from torch import nn
from torch.testing import assert_close

import treeattn
from forests import assorted_forests, random_forest, rows_and_scores
from treeattn import ops
from treeattn.model import Model, Task
from treeattn.ops import native

FOREST = random_forest(task=Task.VALUES, projections=3)


def bytes_of(forest):
    return Model(forest).to_torch().model


@pytest.mark.parametrize("forest", assorted_forests())
def test_the_operator_matches_the_plain_walk(forest, device):
    rows, scores = rows_and_scores(forest, 5000)
    x, model = torch.from_numpy(rows).to(device), bytes_of(forest)
    for count in (0, 1, 65, 5000):
        for given in (x[:count], x[:count].double(), x[:count].T.contiguous().T):
            assert_array_equal(native.predict(given, model, len(forest.bias)).cpu(), scores[:count])
    assert_array_equal(native.predict(x, model.to(device), len(forest.bias)).cpu(), scores)


def test_opcheck(device):
    x = torch.ones(5, 6, device=device)
    torch.library.opcheck(native.predict.default, (x, bytes_of(FOREST), 3))


def test_bad_arguments_and_altered_bytes_are_refused(device):
    x, model = torch.zeros(2, 6, device=device), bytes_of(FOREST)
    native.predict(x, model, 3)
    for arguments, cause in [
        ((x[:, 1:], model, 3), r"x must have the shape \[B, 6\]"),
        ((x, model, 2), "outputs must be 3"),
        ((x, model.float(), 3), "uint8"),
        ((x, model[:-1], 3), "truncated"),
        ((x, model[:0], 3), "not a treeattn model"),
    ]:
        with pytest.raises(ValueError, match=cause):
            ops.call(native.predict, *arguments)
    model[-6] ^= 1
    with pytest.raises(ValueError, match="checksum"):
        ops.call(native.predict, x, model, 3)


def test_the_module_takes_any_leading_dimensions_and_dtype(device):
    model, (rows, _) = Model(FOREST), rows_and_scores(FOREST, 10)
    module, x = model.to_torch().to(device).half(), torch.from_numpy(rows).to(device)
    expected = torch.from_numpy(model.predict(rows)).to(device)
    assert_close(module(x.double().view(2, 5, 6)), expected.view(2, 5, 3), rtol=0, atol=0)
    assert_close(module(x[0].requires_grad_()), expected[0].float(), rtol=0, atol=0)
    assert_close(torch.vmap(module.scores)(x.view(2, 5, 6)), module.scores(x).view(2, 5, 3))
    assert module(x[:0]).shape == (0, 3)
    assert module(x.bfloat16()).dtype == module(x > 0).dtype == torch.float32
    with pytest.raises(ValueError, match=r"shape \[\.\.\., 6\]"):
        module(x[:, :5])


def test_the_module_survives_copying_compiling_and_export(device):
    forest = dataclasses.replace(FOREST, origin=np.zeros(3))
    module = Model(forest).to_torch().to(device)
    x = torch.from_numpy(rows_and_scores(forest, 9)[0]).to(device)
    saved = io.BytesIO()
    batch = [{0: torch.export.Dim.DYNAMIC}]
    torch.export.save(torch.export.export(module, (x[:4],), dynamic_shapes=batch), saved)
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    for other in (copy.deepcopy(module), compiled, torch.export.load(saved).module()):
        assert_close(other(x), module(x), rtol=0, atol=0)


def certain_layer(leaves):
    torch.manual_seed(0)
    layer = treeattn.TreeAttention(12, 3, depth=3, trees=4, leaves=leaves)
    with torch.no_grad():
        for name, parameter in layer.named_parameters():
            parameter.normal_().mul_(1 if "lea" in name else 1e5)
    return layer


@pytest.mark.parametrize("leaves", ["values", "classes", "bits"])
def test_a_certain_layer_and_its_model_agree_up_to_leaf_rounding(leaves):
    layer = certain_layer(leaves).eval()
    model, bits = layer.harden(), torch.rand(2, 50, 12) < 0.5
    hard, soft = model.to_torch()(bits), layer(bits).detach()
    if leaves == "classes":
        hard = hard.log_softmax(-1)
    elif leaves == "bits":
        soft = soft[..., 1] - soft[..., 0]
    rounding = float(model.forest.unit.max()) * sum(tree.scale for tree in model.forest.trees)
    assert rounding < soft.std() / 4
    assert_close(hard, soft, rtol=0, atol=rounding)

    beliefs = treeattn.logic.belief((bits.float() - 0.5) * torch.rand(bits.shape))
    assert_close(model.to_torch()(beliefs), model.to_torch()(bits), rtol=0, atol=0)
    with pytest.raises(ValueError, match=r"beliefs of shape \[\.\.\., 12, 2\]"):
        model.to_torch()(bits.float())


def test_two_classes_have_a_logit_each():
    torch.manual_seed(0)
    layer = treeattn.TreeAttention(6, 2, depth=3, trees=2, leaves="classes")
    torch.nn.init.normal_(layer.leaves)
    model, bits = layer.harden(), torch.rand(50, 6) < 0.5
    logits, classes = model.to_torch()(bits), model.predict(bits.numpy())
    assert set(classes) == {0, 1}
    assert logits.argmax(-1).tolist() == classes.tolist()
    assert_close(logits.softmax(-1), torch.from_numpy(model.predict_proba(bits.numpy())).float())


def test_a_hardened_sequence_takes_real_activations():
    model = treeattn.harden(nn.Sequential(treeattn.Thresholds(4, 3), certain_layer("values")))
    x = torch.randn(20, 4)
    assert_close(model.to_torch()(x), torch.from_numpy(model.predict(x)).float(), rtol=0, atol=0)
