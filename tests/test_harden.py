"""`harden` on whole networks."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

import treeattn
from treeattn import Model, Thresholds, TreeAttention, harden, harden_network, round_weights
from treeattn.model import Linear, Task


def trees(inputs, outputs, leaves):
    return TreeAttention(inputs, outputs, depth=2, trees=3, leaves=leaves)


S, IMAGE, SIGNAL, ROW = nn.Sequential, (2, 9, 8), (3, 20), (6,)
NETWORKS = {
    "mlp": (
        ROW,
        lambda: S(nn.Linear(6, 9), nn.ReLU(), nn.Dropout(), S(nn.Linear(9, 4, bias=False))),
    ),
    "norms": (
        ROW,
        lambda: S(
            nn.BatchNorm1d(6),
            nn.Linear(6, 9),
            nn.BatchNorm1d(9),
            nn.ReLU(),
            nn.BatchNorm1d(9),
            nn.Linear(9, 3),
        ),
    ),
    "relu first and last": (
        ROW,
        lambda: S(nn.ReLU(inplace=True), nn.Linear(6, 3), nn.ReLU(), nn.BatchNorm1d(3)),
    ),
    "flatten first": (IMAGE, lambda: S(nn.Flatten(), nn.Linear(144, 3))),
    "conv2d": (
        IMAGE,
        lambda: S(
            nn.Conv2d(2, 4, 3, 2, 1),
            nn.BatchNorm2d(4),
            nn.ReLU(),
            nn.Conv2d(4, 6, (2, 3), padding="same"),
            nn.Flatten(),
            nn.Linear(120, 3),
        ),
    ),
    "relu after pooling": (
        IMAGE,
        lambda: S(
            nn.Conv2d(2, 4, 3),
            nn.MaxPool2d(2, ceil_mode=True),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(48, 3),
        ),
    ),
    "norm before padding": (
        IMAGE,
        lambda: S(
            nn.BatchNorm2d(2),
            nn.Conv2d(2, 4, 3, padding=2, dilation=2, groups=2),
            nn.ReLU(),
            nn.BatchNorm2d(4),
            nn.MaxPool2d(3, 2, 1),
        ),
    ),
    "averages": (
        IMAGE,
        lambda: S(
            nn.AvgPool2d(2, 1, 1),
            nn.Conv2d(2, 3, 1),
            nn.AvgPool2d(3, 2, 1, count_include_pad=False),
            nn.ReLU(),
            nn.AdaptiveAvgPool2d((2, None)),
        ),
    ),
    "global mean": (
        IMAGE,
        lambda: S(nn.Conv2d(2, 5, 3, 1, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()),
    ),
    "norm after flatten": (
        IMAGE,
        lambda: S(
            nn.Conv2d(2, 2, 3),
            nn.AdaptiveMaxPool2d(4),
            nn.Flatten(),
            nn.BatchNorm1d(32),
            nn.ReLU(),
            nn.Linear(32, 2),
        ),
    ),
    "conv1d": (
        SIGNAL,
        lambda: S(
            nn.Conv1d(3, 6, 4, 2, 3, 2, groups=3),
            nn.BatchNorm1d(6),
            nn.ReLU(),
            nn.AvgPool1d(2),
            nn.Conv1d(6, 2, 2),
            nn.AdaptiveMaxPool1d(3),
            nn.Flatten(),
        ),
    ),
    "padded mean of a norm": (
        SIGNAL,
        lambda: S(
            nn.Conv1d(3, 2, 1), nn.ReLU(), nn.BatchNorm1d(2), nn.AvgPool1d(3, 1, 1), nn.MaxPool1d(2)
        ),
    ),
}
WITH_TREES = {
    "bits into trees": (
        ROW,
        lambda: S(Thresholds(6, 2), trees(12, 5, "bits"), trees(5, 3, "values")),
    ),
    "values into trees": (
        ROW,
        lambda: S(
            Thresholds(6, 2),
            trees(12, 5, "values"),
            nn.BatchNorm1d(5),
            Thresholds(5, 2),
            trees(10, 3, "values"),
        ),
    ),
    "norm into trees": (
        ROW,
        lambda: S(nn.BatchNorm1d(6), Thresholds(6, 2), trees(12, 3, "values")),
    ),
    "a hidden layer": (
        ROW,
        lambda: S(
            nn.Linear(6, 4), Thresholds(4, 2), trees(8, 5, "values"), nn.ReLU(), nn.Linear(5, 3)
        ),
    ),
    "a map into trees": (
        SIGNAL,
        lambda: S(nn.Conv1d(3, 2, 5, 5), nn.Flatten(), Thresholds(8, 2), trees(16, 3, "values")),
    ),
    "an image into trees": (
        IMAGE,
        lambda: S(nn.Flatten(), Thresholds(144, 1), trees(144, 3, "values")),
    ),
    "a head": (
        IMAGE,
        lambda: S(
            nn.Conv2d(2, 3, 3, 3),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(18, 4),
            Thresholds(4, 2),
            trees(8, 3, "values"),
        ),
    ),
}


def untrained(shape, make):
    torch.manual_seed(0)
    network, x = make(), torch.randn(300, *shape) + 0.3
    for part in network.modules():
        if isinstance(part, nn.BatchNorm1d | nn.BatchNorm2d):
            part.weight.data = torch.linspace(0.5, 2, part.num_features) * (-1) ** torch.arange(
                part.num_features
            )
            part.bias.data.normal_(0, 0.3)
            part.running_mean.normal_(0, 0.2)
    treeattn.calibrate(network.eval(), x)
    return network, x


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("bits", [None, 3])
@pytest.mark.parametrize("task", ["values", "classes"])
@pytest.mark.parametrize("name", NETWORKS)
def test_a_network_without_trees_hardens_to_its_own_outputs(name, task, bits, tmp_path):
    network, x = untrained(*NETWORKS[name])
    if bits:
        treeattn.anneal(round_weights(network, bits), 1)
    expected = network(x.clone()).detach().flatten(1)
    harden(network, x, task=task).save(tmp_path / "m.tam")
    model = Model.load(tmp_path / "m.tam")
    errors = model.values(x.numpy()) - expected.numpy()
    assert np.sqrt(np.mean(errors**2)) < 0.05 * expected.std()
    np.testing.assert_allclose(model.to_torch()(x), model.values(x.numpy()), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", WITH_TREES)
def test_a_network_with_trees_hardens_as_its_layers_do_one_by_one(name):
    network, x = untrained(*WITH_TREES[name])
    expected = harden_network(network)(x).detach().numpy()
    errors = np.abs(harden(network, x).values(x.numpy()) - expected).max(1)
    assert expected.std(0).min() > 0.01
    assert (errors < 0.1 * expected.std()).mean() > 0.93  # but for rows beside a threshold


def shapes(rows=600):
    generator = torch.Generator().manual_seed(0)
    y, x = torch.arange(rows) % 3, torch.randn(rows, 1, 6, 6, generator=generator) * 0.5
    x[y == 1, :, 2] += 1
    x[y == 2, :, :, 3] += 1
    return x, y


def convolutional():
    torch.manual_seed(0)
    return S(
        nn.Conv2d(1, 6, 3),
        nn.BatchNorm2d(6),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(24, 3),
    )


@pytest.mark.parametrize("bits", [2, 4])
def test_weights_that_were_trained_rounded_are_stored_in_those_bits(bits):
    (x, y), network = shapes(), round_weights(convolutional(), bits)
    treeattn.fit(network, x, y, loss=cross_entropy, steps=200, progress=False)
    model = harden(copy.deepcopy(network))
    assert model.task is Task.CLASSES
    assert (model.predict(x.numpy()) == network(x).argmax(1).numpy()).mean() > 0.98
    assert (model.predict(x[:, 0].numpy()) == y.numpy()).mean() > 0.85
    weights = [s.operation.weights for s in model.network.stages if isinstance(s.operation, Linear)]
    assert [len(np.unique(w)) <= 2**bits for w in weights] == [True, True]
    twin = round_weights(convolutional(), bits).eval()
    twin.load_state_dict(network.state_dict())
    assert harden(twin, x, task="classes").to_bytes() == model.to_bytes()


def test_ranges_from_before_further_training_are_not_used():
    (x, y), network = shapes(60), convolutional()
    treeattn.fit(network, x, y, loss=cross_entropy, steps=5, progress=False)
    with pytest.raises(ValueError, match=r"shape \[rows, 1, 6, 6\], but has \[60, 4, 9\]"):
        harden(network).predict(x.reshape(60, 4, 9).numpy())
    network[0].weight.data *= 3
    with pytest.raises(ValueError, match=r"harden\(module, sample\)"):
        harden(network)


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize(
    ("shape", "parts", "cause"),
    [
        (ROW, [nn.Linear(6, 3), nn.LayerNorm(3)], "cannot take LayerNorm"),
        (ROW, [Doubled(6, 3)], "cannot take Doubled"),
        (ROW, [nn.Linear(6, 3), Thresholds(3)], "Thresholds that no TreeAttention reads"),
        (
            ROW,
            [Thresholds(6, 1), trees(6, 3, "classes"), nn.Linear(3, 2)],
            "Linear, layer 2.*log-prob",
        ),
        (ROW, [Thresholds(6, 1), trees(6, 3, "bits"), nn.ReLU()], "ReLU, layer 2.*beliefs"),
        (
            ROW,
            [nn.Linear(6, 3), nn.BatchNorm1d(3, track_running_stats=False)],
            "running statistics",
        ),
        (SIGNAL, [nn.Conv1d(3, 2, 1), nn.Linear(20, 2)], "Linear, layer 1.*Flatten"),
        (SIGNAL, [nn.Conv1d(3, 2, 3, padding=1, padding_mode="reflect")], "'reflect'"),
        (IMAGE, [nn.Conv2d(2, 2, 1), nn.Flatten(2)], "all but the rows"),
        (IMAGE, [nn.Conv2d(3, 2, 1)], r"cannot run on a sample of shape \[9, 2, 9, 8\]"),
    ],
)
def test_anything_else_is_refused_by_name(shape, parts, cause):
    with pytest.raises(ValueError, match=cause):
        harden(S(*parts), torch.randn(9, *shape))


def trained_mlp(x, y):
    torch.manual_seed(0)
    network = S(nn.Linear(x.shape[1], 16), nn.ReLU(), nn.Linear(16, 3))
    treeattn.fit(network, x, y, loss=cross_entropy, steps=200, progress=False)
    return network


def agreement(model, network, x):
    return (model.predict(x.numpy()) == network(x).argmax(1).numpy()).mean()


@pytest.mark.parametrize("glitch", [300, 65535, -1e9])
def test_a_far_value_in_the_sample_costs_the_other_rows_nothing(glitch):
    (x, y), network = shapes(), convolutional()
    treeattn.fit(network, x, y, loss=cross_entropy, steps=100, progress=False)
    rows, sample = x.flatten(1), x.clone()
    sample[5, 0, 2, 2] = glitch
    assert agreement(harden(network, sample), network, x) > 0.98
    mlp = trained_mlp(rows, y)
    assert agreement(harden(mlp, sample.flatten(1)), mlp, rows) > 0.98


def test_rounded_weights_leave_their_grid_where_inputs_cannot_share_a_step():
    x, y = shapes()
    x = x.flatten(1)
    network = round_weights(trained_mlp(x, y), 8)
    network[0].parametrizations.weight.original.data[:, 0] = 0
    x[:, 0] *= 1000
    with pytest.warns(UserWarning, match="standardise"):
        assert agreement(harden(network, x), network, x) > 0.98


def test_fit_records_the_ranges_of_late_and_rare_rows():
    x = torch.stack([torch.linspace(0, 1, 20_000), torch.arange(20_000) % 5000 == 4999], 1)
    loader = DataLoader(TensorDataset(x, x.sum(1, keepdim=True)), batch_size=500)
    network = nn.Linear(2, 1)
    nn.init.ones_(network.weight)
    treeattn.fit(network, loader, loss=nn.functional.mse_loss, steps=2, progress=False)
    np.testing.assert_allclose(harden(network).values(x.numpy()), network(x).detach(), atol=0.03)


@pytest.mark.parametrize(
    ("outputs", "targets", "task"),
    [(3, torch.int32, Task.CLASSES), (3, torch.int64, Task.CLASSES), (1, torch.int64, Task.VALUES)],
)
def test_the_task_follows_the_targets(outputs, targets, task):
    (x, y), relu = shapes(60), nn.ReLU()
    network = S(nn.Flatten(), nn.Linear(36, 4), relu, nn.Linear(4, outputs), relu)
    treeattn.fit(network, x, y.to(targets), loss=lambda out, _: out.sum(), steps=2, progress=False)
    assert harden(network).task is task


def test_a_frame_as_the_sample_names_the_columns():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(50, 3)), columns=list("abc"))
    model = harden(nn.Linear(3, 2), frame)
    assert (model.scores(frame[["c", "a", "b"]]) == model.scores(frame.to_numpy())).all()


@pytest.mark.parametrize(
    ("sample", "cause"),
    [
        (torch.randn(1, 6), "at least 8 real, different"),
        (torch.zeros(99, 6), "at least 8 real, different"),
        (1.7e9 + torch.rand(99, 6).double(), "float32"),
        ((torch.randn(99, 6), torch.zeros(99)), "without their targets"),
    ],
)
def test_a_sample_that_would_give_a_wrong_model_is_refused(sample, cause):
    with pytest.raises(ValueError, match=cause):
        harden(S(nn.Linear(6, 3), nn.ReLU()).double(), sample)


def test_a_head_takes_the_ranges_of_every_place_of_the_map_before_it():
    x, y = shapes()
    x[:, :, :2, :2] = 0
    torch.manual_seed(0)
    head = S(nn.Linear(18, 4), Thresholds(4, 2), trees(8, 3, "classes"))
    network = S(nn.Conv2d(1, 2, 2, 2), nn.Flatten(), head)
    treeattn.fit(network, x, y, steps=150, progress=False)
    assert agreement(harden(network), harden_network(network), x) > 0.97
