import errno
import os

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import treeattn
from treeattn import Codes, Thresholds, TreeAttention, harden, harden_network


def fit(*arguments, **options):
    return treeattn.fit(*arguments, **{"progress": False} | options)


def quadrants(rows, seed=0):
    x = torch.randn(rows, 3, generator=torch.Generator().manual_seed(seed))
    return x, (x[:, 0] > 0) + 2 * (x[:, 1] > 0)


def network(outputs=4, leaves="classes", *front):
    torch.manual_seed(0)
    tree = TreeAttention(9, outputs, depth=2, trees=3, slots=2, leaves=leaves)
    return nn.Sequential(*front, Thresholds(3, 3), tree)


def noisy_network():
    """With each kind of state that a run has: noise, dropout and statistics."""
    torch.manual_seed(0)
    hidden = network(5, "values", nn.Linear(3, 3))
    return nn.Sequential(hidden, nn.BatchNorm1d(5), nn.Dropout(0.1), nn.Linear(5, 4))


def accuracy(module, x, y):
    return (harden(module).predict(x.numpy()) == y.numpy()).mean()


def assert_same_state(a, b):
    torch.testing.assert_close(a.state_dict(), b.state_dict(), rtol=0, atol=0, equal_nan=True)


class Batches(IterableDataset):
    """A stream of unknown length, which shuffles itself."""

    def __init__(self, *tensors):
        self.tensors = tensors

    def __iter__(self):
        for rows in torch.arange(len(self.tensors[0])).split(40):
            rows = rows[torch.randperm(len(rows))]
            yield [tensor[rows] for tensor in self.tensors]


SOURCES = {
    "tensors": lambda x, y: (x, y),
    "loader": lambda x, y: (DataLoader(TensorDataset(x, y), 32, shuffle=True),),
    "own generator": lambda x, y: (
        DataLoader(TensorDataset(x, y), 32, shuffle=True, generator=torch.Generator()),
    ),
    "stream": lambda x, y: (DataLoader(Batches(x, y), batch_size=None),),
}


@pytest.mark.parametrize("source", ["tensors", "loader", "stream"])
def test_each_source_teaches_the_hard_model(source, device):
    module = network()
    data, valid = SOURCES[source](*quadrants(400)), SOURCES[source](*quadrants(200, 1))
    history = fit(module, *data, valid=valid if valid[1:] else valid[0], steps=200, device=device)
    assert len(history.loss) == 200
    assert history.valid_steps == list(range(20, 201, 20))
    score = history.polished_score or max(history.valid_scores)
    assert score == pytest.approx(accuracy(module, *quadrants(200, 1)))
    assert max(history.valid_scores) > 0.93
    assert not module.training


def test_arrays_of_any_layout_give_the_result_of_tensors():
    (x, y), a, b = quadrants(50), network(), network()
    array = np.asfortranarray(x.double().numpy()[::-1])[::-1]
    array.flags.writeable = False
    fit(a, x, y, steps=5)
    fit(b, array, y.tolist(), steps=np.int64(5))
    assert_same_state(a, b)


def test_codes_are_learned_and_validated():
    codes = torch.arange(64, dtype=torch.uint8)[:, None]
    x = Codes(codes, torch.tensor([[0, k, 255] for k in (16, 32, 48)], dtype=torch.int32))
    torch.manual_seed(0)
    layer, y = TreeAttention(3, 2, depth=2, leaves="classes"), codes[:, 0] // 32
    assert max(fit(layer, x, y, valid=(x, y), steps=100).valid_scores) == 1


@pytest.mark.parametrize("rows", [12, 257])
def test_every_row_counts_with_the_default_steps(rows):
    """Only the last row has the last input, and the last class."""
    x = torch.stack([torch.arange(rows) % 2 == 0, torch.arange(rows) == rows - 1], 1)
    y = torch.where(x[:, 1], 2, x[:, 0].long())
    torch.manual_seed(0)
    layer = TreeAttention(2, 3, depth=2, trees=4, leaves="classes")
    fit(layer, x, y)
    assert accuracy(layer, x, y) == 1


@pytest.mark.parametrize(("centre", "scale"), [(1e9 + 21, 1.0), (1e9, 1e8), (0, 1e-30)])
def test_targets_of_any_size_are_fitted(centre, scale):
    (x, classes), module = quadrants(400), network(1, "values")
    y = centre + scale * classes.double()
    history = fit(module, x, y, valid=(x, y), steps=200)
    errors = (harden(module).predict(x.numpy()) - y.numpy()) / scale
    r2 = 1 - np.mean(errors**2) / classes.double().var(correction=0).item()
    assert r2 > 0.9
    score = history.polished_score or max(history.valid_scores)
    assert (history.metric, score) == ("R2", pytest.approx(r2, abs=1e-4))
    assert (module(x)[:, 0] - y).abs().median() <= max(0.2 * scale, 1e-7 * centre)


def test_bits_that_do_not_matter_are_neither_learned_nor_scored():
    x = (torch.arange(8)[:, None] >> torch.arange(3)) % 2 == 1
    y = torch.stack([x[:, 0] & x[:, 1], x[:, 2]], 1).float()
    y[:3, 1] = torch.nan
    torch.manual_seed(0)
    history = fit(TreeAttention(3, 2, depth=4), x, y, valid=(x, y), steps=200)
    assert history.valid_scores[-1] == 1


@pytest.mark.parametrize("loader", [False, True])
def test_weights_decide_between_rows_that_disagree(loader):
    x, y = quadrants(200)
    data = (
        torch.cat([x, x]),
        torch.cat([y, 3 - y]),
        torch.tensor([1e-9, 2e-8]).repeat_interleave(200),
    )
    module = network()
    if loader:
        fit(module, DataLoader(TensorDataset(*data), 100, shuffle=True), steps=150)
    else:
        history = fit(module, *data[:2], sample_weight=data[2], valid=data, steps=150)
        assert max(history.valid_scores) > 0.85
    assert accuracy(module, x, 3 - y) > 0.9


def test_a_run_under_autocast_sees_its_updates():
    module, x = nn.Linear(1, 1), torch.ones(4, 1)
    with torch.autocast("cpu"):
        history = fit(module, x, 5 * x, loss=mse_loss, steps=20)
    assert history.loss[-1] < 0.99 * history.loss[0]


def test_a_row_may_be_a_sequence():
    (x, y), module = quadrants(200), network()
    data = (x.view(50, 4, 3), y.view(50, 4), torch.arange(50) < 40)
    history = fit(module, *data[:2], sample_weight=data[2], valid=data, steps=20)
    assert max(history.valid_scores) == pytest.approx(accuracy(module, x[:160], y[:160]))


def test_the_module_ends_in_the_state_that_validated_best():
    (x, y), module = quadrants(200), network()
    history = fit(module, x, y, valid=(x, 3 - y), steps=60, every=2)
    assert history.best_step < 60
    assert module[1].progress == pytest.approx(history.best_step / 60)
    assert accuracy(module, x, 3 - y) == pytest.approx(max(history.valid_scores))


def test_any_network_that_ends_in_a_tree_is_trained_on_its_loss():
    class Custom(nn.Module):
        def __init__(self):
            super().__init__()
            self.thresholds, self.tree = network()
            self.unused = TreeAttention(2, 2, depth=1)

        def forward(self, x):
            return self.tree(x=self.thresholds(x))

    custom, plain = Custom(), network()
    assert fit(custom, *quadrants(50), steps=5) == fit(plain, *quadrants(50), steps=5)
    assert_same_state(custom.tree, plain[1])
    assert custom(quadrants(7)[0]).shape == (7, 4)


def test_a_loss_is_validated_on_the_hardened_network():
    (x, y), module = quadrants(200), noisy_network()
    history = fit(module, x, y, valid=(x, y), loss=cross_entropy, steps=100)
    hard = cross_entropy(harden_network(module)(x), y).item()
    assert (history.metric, min(history.valid_scores)) == ("loss", pytest.approx(hard))
    assert hard < history.loss[0] / 2


def test_a_loss_takes_weights_and_float64_targets():
    x, module = torch.ones(2, 1), nn.Linear(1, 1)
    nn.init.zeros_(module.weight), nn.init.zeros_(module.bias)

    def loss(out, y):
        return mse_loss(out, y, reduction="none")

    history = fit(module, x, np.array([[1.0], [2.0]]), sample_weight=[3, 1], loss=loss, steps=1)
    assert history.loss == [(3 * 1 + 1 * 4) / 4]


@pytest.mark.parametrize("source", ["tensors", "loader"])
def test_the_seed_decides_and_the_global_state_is_left_alone(source):
    modules, data = [noisy_network() for _ in range(3)], SOURCES[source](*quadrants(100))
    for outside, (module, seed) in enumerate(zip(modules, (1, 1, 2), strict=True)):
        before = torch.manual_seed(outside).get_state()
        fit(module, *data, loss=cross_entropy, steps=8, batch_size=32, seed=seed)
        assert torch.equal(torch.get_rng_state(), before)
    first, again, other = (harden(module[0]).to_bytes() for module in modules)
    assert first == again != other


def interrupting(after):
    calls = iter(range(after, -1, -1))

    def loss(out, y):
        if out.requires_grad and next(calls) == 0:
            raise KeyboardInterrupt
        return cross_entropy(out, y)

    return loss


@pytest.mark.parametrize("source", SOURCES)
def test_an_interrupted_run_resumes_to_the_very_same_result(source, tmp_path):
    def run(module, loss, **options):
        data = SOURCES[source](*quadrants(100))
        options |= {"valid": quadrants(30, 1), "steps": 20, "every": 7, "batch_size": 32}
        return fit(module, *data, loss=loss, **options)

    whole, resumed, path = noisy_network(), noisy_network(), tmp_path / "run.pt"
    expected = run(whole, cross_entropy)
    with pytest.raises(KeyboardInterrupt):
        run(noisy_network(), interrupting(9), checkpoint=path)
    with torch.no_grad():
        resumed[-1].weight.normal_()
    assert run(resumed, interrupting(13), checkpoint=path) == expected
    assert_same_state(resumed, whole)
    finished = noisy_network()
    assert run(finished, interrupting(0), checkpoint=path) == expected
    assert_same_state(finished, whole)


def test_a_checkpoint_of_something_else_is_refused_and_kept(tmp_path):
    (x, y), path = quadrants(20), tmp_path / "run.pt"
    fit(network(), x, y, steps=2, checkpoint=path)
    good, saved = path.read_bytes(), torch.load(path, weights_only=True)

    def refused(message, module=None, y=y, **options):
        before = path.read_bytes()
        with pytest.raises(ValueError, match=message):
            fit(module or network(), x, y, checkpoint=path, **{"steps": 2} | options)
        assert path.read_bytes() == before

    refused("differs in: steps, seed", steps=3, seed=1)
    refused("differs in: data", y=3 - y)
    refused("differs in: module", module=network(5))
    at = good.index(saved["module"]["1.leaves"].numpy().tobytes())
    for content in (b"", good[:-40], good[:at] + b"1234" + good[at + 4 :]):
        path.write_bytes(content)
        refused("not a treeattn checkpoint, or is damaged")
    for other in (network(), network().state_dict()):
        torch.save(other, path)
        refused("not a treeattn checkpoint")
    torch.save(saved | {"version": 2}, path)
    refused("format version 2")


def test_a_full_disk_leaves_the_earlier_checkpoint(tmp_path, monkeypatch):
    saves, path, (x, y) = iter(range(3)), tmp_path / "run.pt", quadrants(20)

    def fsync(_):
        if next(saves) == 2:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(OSError, match="No space"):
        fit(network(), x, y, steps=9, every=3, checkpoint=path)
    assert list(tmp_path.iterdir()) == [path]
    assert len(torch.load(path, weights_only=True)["history"]["loss"]) == 3


def test_progress_goes_to_standard_error(capsys):
    fit(network(), *quadrants(20), valid=quadrants(20), steps=4, progress=True)
    out, err = capsys.readouterr()
    assert out == ""
    assert all(word in err for word in ("4/4", "loss", "accuracy"))
    fit(network(), *quadrants(20), steps=1)
    assert capsys.readouterr() == ("", "")


X, Y = quadrants(6)
LOADER = DataLoader(TensorDataset(X, Y), 2)
BAD = {
    "x has 6 rows, but y has 5": {"y": Y[:5]},
    "x is empty": {"x": X[:0], "y": Y[:0]},
    "x holds NaN": {"x": X.where(X > -1, torch.nan)},
    r"x must have the shape \[..., 3\]": {"x": X[:, :2]},
    "y is missing": {"y": None},
    "y must hold numbers": {"y": list("abcdef")},
    "class indices, which are integers": {"y": Y.float()},
    "from 0 to 3, but has them from 7 to 7": {"y": torch.full((6,), 7)},
    "from 0 to 3, but has them from -1": {"valid": (X, torch.full((6,), -1))},
    "bits from 0 to 1": {"module": network(1, "bits"), "y": Y + 2},
    "y must be finite": {"module": network(1, "values"), "y": Y / 0},
    r"target must have the shape": {"module": network(2, "values")},
    r"sample_weight must have the shape \[6\]": {"sample_weight": [1, 2]},
    "not negative": {"sample_weight": -torch.ones(6)},
    "all zero": {"sample_weight": torch.zeros(6)},
    "reduction='none'": {"sample_weight": torch.ones(6), "loss": cross_entropy},
    "needs a loss": {"module": noisy_network()},
    "no parameters to train": {"module": network().requires_grad_(False)},
    "y must be left out": {"x": LOADER},
    "gives its weights itself": {"x": LOADER, "y": None, "sample_weight": torch.ones(6)},
    "read only once": {"x": iter(LOADER), "y": None},
    "gives no batches": {"x": [], "y": None},
    r"must be \(x, y\) or": {"x": DataLoader(X), "y": None},
    "steps must be given": {"x": SOURCES["stream"](X, Y)[0], "y": None},
    "valid must be": {"valid": X},
    "steps must be a whole number of at least 1": {"steps": 0},
    "batch_size must be a whole number": {"batch_size": 2.5},
    "seed must be a whole number of at least 0": {"seed": None},
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_is_named(message):
    with pytest.raises(ValueError, match=message):
        fit(**{"module": network(), "x": X, "y": Y} | BAD[message])


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_a_missing_gpu_is_named():
    with pytest.raises(ValueError, match="cannot run on cuda"):
        fit(network(), X, Y, device="cuda")
