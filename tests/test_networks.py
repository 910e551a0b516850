import copy
import pickle
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from treeattn import (
    Model,
    Thresholds,
    TreeAttention,
    WithLoss,
    anneal,
    calibrate,
    fit,
    harden,
    harden_network,
)
from treeattn.hardening.builder import Builder, Weighing
from treeattn.model import evaluate
from treeattn.model.stages import Shape
from treeattn.nn.ranges import quartiles


def projected(inputs=5, outputs=3, leaves="classes", **options):
    torch.manual_seed(0)
    tree = TreeAttention(12, outputs, depth=3, trees=4, leaves=leaves)
    return nn.Sequential(nn.Linear(inputs, 4, **options), Thresholds(4, 3), tree)


def truths(thresholds, x):
    return thresholds(x).argmax(-1).bool()


@pytest.mark.parametrize(("centre", "scale"), [(0, 1), (1.7e9, 1e4), (0, 1e-30), (0, 1e30)])
def test_calibrated_thresholds_split_the_rows_evenly(centre, scale):
    thresholds = Thresholds(2, 3)
    x = centre + scale * torch.randn(1000, 2, generator=torch.Generator().manual_seed(0))
    x[0] += 1e5 * scale
    thresholds.calibrate(x)
    shares = truths(thresholds, x).float().mean(0)
    assert_close(shares, torch.tensor([0.75, 0.5, 0.25] * 2), atol=0.01, rtol=0)
    assert_close(thresholds.spread / scale, torch.ones(2, 1), atol=0.15, rtol=0)
    assert torch.equal(truths(thresholds, x), (x[..., None] > thresholds.values()).flatten(1))


def test_thresholds_fall_between_repeated_values():
    x = torch.stack([torch.arange(500) == 7, torch.arange(500) != 7, torch.ones(500) > 0], 1)
    thresholds = Thresholds(3, 1)
    thresholds.calibrate(x)
    assert_close(thresholds.values().float(), torch.tensor([[0.5], [0.5], [1]]))


def test_annealing_sharpens_thresholds_without_moving_them():
    thresholds, x, logits = Thresholds(2), torch.randn(3, 7, 2), []
    for progress in (0, 0.5, 1):
        anneal(thresholds, progress)
        logits.append(thresholds(x).diff().squeeze(-1))
    assert logits[0].shape == (3, 7, 8)
    assert (logits[1] / logits[0] > 2).all()
    assert (logits[2] / logits[0] > 6).all()
    with pytest.raises(ValueError, match="from 0 to 1"):
        anneal(thresholds, 1.5)


def test_thresholds_follow_learned_activations_early_in_a_run_only():
    thresholds, x = Thresholds(2), 50 + 9 * torch.randn(64, 2)
    learned = x.clone().requires_grad_()
    thresholds(learned)
    anneal(thresholds, 0)
    thresholds(x), thresholds(learned[:1]), thresholds.eval()(learned)
    anneal(thresholds.train(), 0.9)
    thresholds(learned)
    assert not thresholds.centre.any()
    anneal(thresholds, 0.1)
    for _ in range(150):
        in_training = thresholds(learned)
    assert_close(thresholds.eval()(x), in_training, atol=1e-3, rtol=1e-3)


def test_calibration_goes_through_a_network_once():
    module, x = projected(), 100 * torch.randn(200, 5)
    calibrate(module, x)
    values = module[1].values()
    assert_close(values[:, 1].float(), module[0](x).quantile(0.5, 0))
    calibrate(module, x + 1000)
    assert torch.equal(module[1].values(), values)


COLUMNS = {
    "normal": lambda z: z,
    "tiny": lambda z: 1e-30 * z,
    "timestamp": lambda z: 1.7e9 + 1e3 * z,
    "pixel": lambda z: (100 * z).clip(0, 255).round(),
    "rare": lambda z: 1.0 * (z > 2.3),
    "outlier": lambda z: np.where(z == z.max(), 1e6, z),
    "constant": lambda z: 0 * z + 3,
}


@given(st.lists(st.sampled_from(list(COLUMNS)), min_size=1, max_size=12), st.integers(0, 99))
def test_a_folded_linear_differs_only_near_its_thresholds(kinds, seed):
    random = np.random.default_rng(seed)
    x = np.stack([COLUMNS[kind](random.normal(size=500)) for kind in kinds], 1).astype(np.float32)
    scales = [{"tiny": 1e-30, "timestamp": 1e3, "pixel": 60}.get(kind, 1) for kind in kinds]
    weight = random.normal(size=(3, len(kinds))) / scales
    features, spread = x @ weight.T, np.linalg.norm(weight * scales, axis=1)
    cuts = np.median(features, 0)[:, None] + spread[:, None] * [-1, -0.3, 0.2, 1e9]
    builder, ranges = Builder(Shape(1, 1, len(kinds))), quartiles(torch.tensor(x)).double().numpy()
    builder.weigh(Weighing(weight[..., None, None], np.zeros(3), None, ranges))
    conditions, projection, _ = builder.compare(cuts, spread)
    margins = (features[..., None] - cuts) / spread[:, None]
    wrong = evaluate.truths(conditions, projection, x).reshape(margins.shape) != (margins > 0)
    usual = ~(x == 1e6).any(1)
    assert np.abs(margins[usual][wrong[usual]]).max(initial=0) < (
        0.5 if "outlier" in kinds else 0.1
    )


@pytest.mark.parametrize("bias", [True, False])
def test_a_linear_hardens_with_the_ranges_that_an_own_loop_saw(bias):
    module = projected(bias=bias)
    scale = torch.tensor([1, 0.01, 30, 1, 1])
    x = torch.randn(600, 5) * scale
    y = (x[:, 0] + x[:, 2] / 30 > 0).long()
    objective, optimizer = WithLoss(module), torch.optim.SGD(module.parameters(), 0.1)
    with pytest.raises(ValueError, match=r"pass some rows as harden\(module, sample\)"):
        harden(module)
    for step, rows in enumerate(torch.arange(600).split(30)):
        anneal(module, step / 19)
        optimizer.zero_grad()
        objective(x[rows], y[rows]).backward()
        optimizer.step()
    module.eval()(1e6 * x)  # only training counts
    expected = harden(module[1:]).scores(module[0](x).detach().numpy())
    for model in (harden(module), harden(module, x.numpy())):
        assert model.forest.projection.weights.dtype == np.int8
        assert (model.scores(x.numpy()) == expected).all(1).mean() > 0.85
        assert (model.to_torch().scores(x).numpy() == model.scores(x.numpy())).all()

    loaded = projected(bias=bias)
    loaded.load_state_dict(module.state_dict())
    for other in (loaded, copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert harden(other).to_bytes() == harden(module).to_bytes()


def test_a_copy_watches_its_own_linear():
    module = projected()
    anneal(module, 0)
    other = copy.deepcopy(module)
    anneal(other, 0)
    other(torch.randn(9, 5))
    assert len(other[0]._forward_pre_hooks) == 1
    assert other[1].linear_inputs.seen.isfinite().all()
    assert module[1].linear_inputs.seen.isnan().all()


def test_constant_inputs_harden():
    module, x = projected(), torch.ones(4, 5)
    anneal(module, 1)
    module(x)
    expected = harden(module[1:]).scores(module[0](x).detach().numpy())
    assert (harden(module).scores(x.numpy()) == expected).all()


def test_what_cannot_be_hardened_is_named():
    module = projected()
    with pytest.raises(ValueError, match="cannot take Tanh"):
        harden(nn.Sequential(nn.Tanh(), module[1:]))
    with pytest.raises(ValueError, match="gives 8 beliefs, but it takes 12"):
        harden(nn.Sequential(Thresholds(4, 2), module[2]))
    with pytest.raises(ValueError, match=r"rows \[..., 5\], but is \[3, 4\]"):
        harden(module, torch.ones(3, 4))
    nn.init.constant_(module[0].weight, torch.nan)
    with pytest.raises(ValueError, match="weights are not all finite"):
        harden(module, torch.randn(9, 5))


@pytest.mark.parametrize(
    ("leaves", "outputs"), [("classes", 2), ("classes", 3), ("bits", 1), ("values", 2)]
)
def test_a_hardened_network_gives_what_a_certain_one_does(leaves, outputs):
    module = projected(5, outputs, leaves).insert(1, nn.Tanh()).double().eval()
    thresholds, tree = module[2:]
    with torch.no_grad():
        for parameter in (tree.select, tree.negate, tree.boundary):
            parameter.mul_(1e5)
    x = torch.randn(2, 20, 5, dtype=torch.float64)
    hard = harden_network(module)
    assert_close(hard(x), tree(truths(thresholds, module[:2](x))), atol=0.01, rtol=0)
    assert [type(part).__name__ for part in hard] == ["Linear", "Tanh", "Identity", "HardLayer"]
    assert module[3] is tree
    assert hard[0].weight is not module[0].weight


def test_thresholds_that_others_read_stay_in_a_hardened_network():
    thresholds, tree = projected()[1:]
    parts = nn.ModuleList([nn.Sequential(thresholds, tree), thresholds])
    hard, x = harden_network(parts), torch.randn(9, 4)
    assert_close(hard[1](x), thresholds(x))
    assert_close(hard[0](x), harden_network(parts[0])(x))


@pytest.mark.parametrize("between", ["bits", "values"])
def test_two_stacked_layers_learn_together(between):
    """The last layer reads two inputs, so it needs the first to compute something for it."""
    x = (torch.arange(64)[:, None] >> torch.arange(6)) % 2 == 1
    y = (x[:, 0] & x[:, 1] & x[:, 2] | x[:, 3] & x[:, 4]).long()

    def hard_accuracy(both):
        torch.manual_seed(0)
        first = TreeAttention(6, 4, depth=2, trees=4, leaves=between).requires_grad_(both)
        link = [Thresholds(4, 1)] if between == "values" else []
        module = nn.Sequential(
            first, *link, TreeAttention(4, 2, depth=1, slots=2, leaves="classes")
        )
        fit(module, x, y, steps=300, progress=False)
        return (harden_network(module)(x).argmax(-1) == y).float().mean()

    assert hard_accuracy(both=True) == 1
    assert hard_accuracy(both=False) < 0.9


@pytest.mark.parametrize(
    ("name", "cost"), [("conv_head", 1), ("hidden_layer", 2.5), ("stacked", 2.5)]
)
def test_the_examples_harden_at_little_cost(name, cost, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    folder = Path(__file__).parents[1] / "examples" / "networks"
    monkeypatch.syspath_prepend(folder)
    result = runpy.run_path(str(folder / f"{name}.py"), run_name="__main__")["result"]
    assert result.hard >= max(result.soft - cost, result.mlp - 3, 94)
    assert Model.load(f"{name}.tam").nbytes == result.nbytes


@pytest.mark.parametrize("compiled", [False, True])
def test_nothing_after_the_last_layer_touches_its_loss(compiled):
    tree = TreeAttention(4, 3, depth=2, trees=2, leaves="classes")
    x, y = torch.eye(4, dtype=torch.bool), torch.arange(4) % 3
    objective = WithLoss(nn.Sequential(tree, nn.Dropout(0.5, inplace=True)))
    objective.head(x)
    objective = torch.compile(objective, fullgraph=True, backend="eager") if compiled else objective
    for _ in range(8):
        torch.testing.assert_close(objective(x, y), tree.loss(x, y))
    assert tree(x).exp().sum(1).tolist() == pytest.approx([1] * 4)
    with pytest.raises(ValueError, match="needs a loss"):
        WithLoss(nn.Sequential(tree, nn.ReLU(inplace=True)))(x, y)


@pytest.mark.parametrize("between", ["bits", "values"])
def test_the_beliefs_inside_a_stack_are_all_but_certain_and_stay_so_when_loaded(between):
    def stack():
        link = [Thresholds(6, 1)] if between == "values" else []
        return nn.Sequential(projected(5, 6, between), *link, TreeAttention(6, 2, depth=2))

    module, loaded, x = stack(), stack().eval(), torch.randn(30, 5)
    anneal(module, 0.6)
    assert_close(module[:-1](x).exp().amax(-1), torch.full((30, 6), 0.98))
    assert module(x).exp().amax(-1).std() > 0
    torch.compile(module, fullgraph=True, backend="eager")(x)[..., 1].sum().backward()
    assert module[0][0].weight.grad.abs().min() > 0
    loaded.load_state_dict(module.state_dict())
    assert_close(loaded(x), module.eval()(x))
