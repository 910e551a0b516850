import json
import random as python_random
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from circuits import abc_proves, write_pla
from treeattn import Model, fit_function, read_function
from treeattn.boolean.budget import Budget
from treeattn.boolean.features import Features
from treeattn.io.function import all_rows
from treeattn.model.export.aiger import count_gates

QUICK = 0.02


def random_table(n_inputs, n_outputs=4, seed=0):
    return all_rows(n_inputs), np.random.default_rng(seed).random((2**n_inputs, n_outputs)) < 0.5


def samples(rule, n_inputs, rows, seed=0, noise=0.0):
    random = np.random.default_rng(seed)
    x = random.random((rows, n_inputs)) < 0.5
    return x, rule(x) ^ (random.random(rows) < noise)


def accuracy(model, x, y):
    return (model.predict(x)[:, 0] == y).mean()


def a_few_terms(x):
    return (x[:, 0] & ~x[:, 3]) | (x[:, 5] & x[:, 6] & x[:, 1])


@pytest.mark.parametrize("n_inputs", range(4, 11))
def test_random_tables_are_exact_on_ten_seeds(n_inputs):
    for seed in range(10):
        x, y = random_table(n_inputs, seed=seed)
        fitted = fit_function((x, y), seed=seed, effort=0.005)
        assert np.array_equal(fitted.model.predict(x), y)
        assert fitted.rows_wrong == 0


def test_gradient_descent_does_the_first_learning():
    fitted = fit_function(random_table(4))
    assert [s.name for s in fitted.stages] == ["gradient descent", "polish", "grow", "rebuild"]
    assert fitted.stages[0].accuracy > 0.95
    assert fitted.history.loss[-1] < fitted.history.loss[0] / 2
    assert fitted.stages[-1].nodes == fitted.model.n_nodes <= 15


@settings(max_examples=15)
@given(st.integers(1, 7), st.integers(1, 6), st.sampled_from([0.3, 0.9]), st.integers(0, 99))
def test_every_bit_that_matters_is_right(n_inputs, n_outputs, free, seed):
    x, y = random_table(n_inputs, n_outputs, seed)
    care = np.random.default_rng(seed + 1).random(y.shape) > free
    care[0, 0] = True
    model = fit_function((x, np.where(care, y, np.nan)), effort=0.005).model
    assert np.array_equal(model.predict(x)[care], y[care])


@pytest.mark.parametrize("value", [False, True])
def test_a_constant_needs_no_node(value):
    model = fit_function((all_rows(3), np.full(8, value)), effort=QUICK).model
    assert model.n_nodes == 0
    assert (model.predict(all_rows(3)) == value).all()


def test_a_byte_budget_is_kept_and_the_wrong_rows_are_counted():
    x, y = random_table(8)
    wrong = []
    for max_bytes in (60, 200, 350):
        fitted = fit_function((x, y), max_bytes=max_bytes, effort=QUICK)
        wrong.append((fitted.model.predict(x) != y).any(axis=1).sum())
        assert fitted.model.nbytes <= max_bytes
        assert f"Rows wrong: {wrong[-1]} of 256" in fitted.summary()
    assert wrong[0] > wrong[1] > wrong[2] > 0
    assert fit_function((x, y), max_bytes=1000, effort=QUICK).rows_wrong == 0


@pytest.mark.parametrize("exact", [True, False])
def test_the_smallest_size_that_a_refusal_names_can_be_had(exact):
    table = random_table(7)
    with pytest.raises(ValueError, match=r"smallest model takes (\d+) bytes") as refusal:
        fit_function(table, max_bytes=1)
    smallest = int(re.findall(r"\d+", str(refusal.value))[-1])
    for max_bytes in (smallest, smallest + 3):
        fitted = fit_function(table, max_bytes=max_bytes, exact=exact, effort=0.005)
        assert fitted.model.nbytes <= max_bytes


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("max_gates", [0, 150])
def test_a_gate_budget_is_kept(exact, max_gates):
    fitted = fit_function(random_table(8), max_gates=max_gates, exact=exact, effort=0.005)
    assert count_gates(fitted.model.forest) <= max_gates


@pytest.mark.parametrize("exact", [True, False])
def test_a_seed_gives_one_model_and_leaves_global_randomness_alone(exact):
    def states():
        return python_random.getstate(), np.random.get_state()[1].tolist()

    table, before, torch_before = random_table(7), states(), torch.get_rng_state()
    models = [fit_function(table, exact=exact, seed=s, effort=0.005).model for s in (1, 1, 2)]
    assert models[0].to_bytes() == models[1].to_bytes() != models[2].to_bytes()
    assert states() == before
    assert torch.equal(torch.get_rng_state(), torch_before)


def fit_majority(_=None):
    """It takes each kind of gradient descent."""
    fitted = fit_function(samples(lambda x: x.sum(1) > 15, 30, 200), effort=0.005)
    return fitted.model.to_bytes(), fitted.history.loss


def test_the_callers_torch_settings_change_nothing(unusual_torch):
    expected = fit_majority()
    with unusual_torch:
        assert fit_majority() == expected


def test_fits_in_threads_do_not_disturb_each_other():
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(fit_majority, range(3))) == [fit_majority()] * 3


def test_samples_generalise_and_the_summary_names_the_validation():
    fitted = fit_function(samples(a_few_terms, 40, 500), effort=0.1)
    assert accuracy(fitted.model, *samples(a_few_terms, 40, 2000, seed=1)) == 1
    assert fitted.model.n_nodes <= 3
    assert "100% on 100 held-out rows" in fitted.summary()


def test_noise_is_not_learned_and_shows_in_the_probabilities():
    model = fit_function(samples(a_few_terms, 14, 3000, noise=0.1), effort=0.05).model
    x, y = samples(a_few_terms, 14, 2000, seed=1)
    assert accuracy(model, x, y) > 0.97
    assert np.abs(model.predict_proba(x) - 0.5).mean() == pytest.approx(0.4, abs=0.04)


def test_validation_rows_are_not_learned_from():
    x, y = samples(a_few_terms, 30, 300)
    valid = x[:100], ~y[:100]
    fitted = fit_function((x[100:], y[100:]), valid=valid, effort=0.005)
    assert fitted.valid_score == pytest.approx(accuracy(fitted.model, *valid))
    assert fitted.valid_score < 0.5


def test_a_parity_hidden_among_idle_inputs_is_found():
    def parity(x):
        return x[:, [2, 9, 13, 17]].sum(1) % 2 == 1

    model = fit_function(samples(parity, 20, 2500), effort=0.1).model
    assert accuracy(model, *samples(parity, 20, 2000, seed=1)) > 0.99


def test_a_majority_is_learned_through_a_sum_and_exported(tool, tmp_path):
    x = all_rows(13)
    y = x.sum(1) > 6
    rows = np.random.default_rng(0).permutation(len(x))[:1500]
    fitted = fit_function((x[rows], y[rows]), effort=0.25)
    assert "sums" in fitted.method
    assert accuracy(fitted.model, x, y) > 0.99
    table = tmp_path / "f.truth"
    table.write_text("".join(map(str, fitted.model.predict(x)[::-1, 0].astype(int))) + "\n")
    assert abc_proves(tool("berkeley-abc"), fitted.model, table, tmp_path)


def test_whole_weights_keep_a_sum_s_thresholds():
    x = all_rows(6)
    weights, cuts = np.array([[0.3, -0.1, 0.2, 0.0]]), np.array([[-9, -0.25, 0.05, 0.45, 9]])
    features = Features.of_inputs(6, np.array([0, 2, 3, 5])).with_sums(weights, cuts, levels=3)
    sums = (2 * x[:, [0, 2, 3, 5]] - 1) @ weights.T
    assert np.array_equal(features.read(x)[:, 4:], sums > cuts)


def test_samples_can_be_learned_exactly_and_a_few_always_are():
    x, y = samples(a_few_terms, 30, 400, noise=0.2)
    assert accuracy(fit_function((x, y), exact=True, effort=0.005).model, x, y) == 1
    assert accuracy(fit_function((x[:12], y[:12]), effort=0.005).model, x[:12], y[:12]) == 1


def test_one_row_and_one_validation_row_are_enough():
    fitted = fit_function(([[0, 1]], [1]), valid=([[1, 1], [0, 0]], [0, 1]), effort=0.005)
    assert (fitted.rows_wrong, fitted.valid_score) == (0, 0.5)


def test_cubes_that_leave_rows_unknown_are_still_learned_exactly(tmp_path):
    x, y = random_table(7, 1)
    path = write_pla(tmp_path / "f.pla", x[:100], y[:100])
    path.write_text(
        re.sub(r"(?m)^(?=[01])", "-", path.read_text()).replace(".i 7", ".type fr\n.i 8")
    )
    fitted = fit_function(read_function(path), effort=0.005)
    assert (fitted.rows, fitted.rows_wrong, fitted.validation) == (200, 0, None)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"function": (np.zeros((0, 3)), [])}, "no row with a known output"),
        ({"function": ([[0], [1]], [np.nan, np.nan])}, "no row with a known output"),
        ({"valid": random_table(4)}, "valid has 4 inputs"),
        ({"exact": False}, "8 rows are too few"),
        ({"effort": 0}, "effort"),
        ({"max_gates": -1}, "max_gates"),
        ({"seed": -1}, "seed"),
    ],
)
def test_bad_arguments_are_refused_by_name(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        fit_function(**{"function": random_table(3)} | arguments)


def test_a_path_is_refused_with_what_to_do():
    with pytest.raises(TypeError, match="read_function"):
        fit_function("f.pla")


@pytest.mark.parametrize("n_inputs", [4, 9])
def test_abc_proves_a_learned_table(tool, tmp_path, n_inputs):
    x, y = random_table(n_inputs)
    model, table = fit_function((x, y), effort=QUICK).model, write_pla(tmp_path / "f.pla", x, y)
    assert abc_proves(tool("berkeley-abc"), model, table, tmp_path)


def test_abc_proves_public_files(tool, shared, tmp_path):
    plas = [shared / f"data/pla/{name}.pla" for name in ("5xp1", "9sym", "con1", "rd53", "newapla")]
    truths = [shared / f"data/truth/ex{number}.truth" for number in ("08", "28", "52", "68")]
    for path in plas + truths:
        model = fit_function(read_function(path), effort=0.005).model
        assert abc_proves(tool("berkeley-abc"), model, path, tmp_path), path


@pytest.mark.filterwarnings("ignore:.ob has")
def test_every_public_table_is_exact(shared):
    paths = [*(shared / "data/truth").iterdir(), *(shared / "data/pla").iterdir()]
    for path in (path for path in paths if path.stem not in ("cps", "in4")):
        function = read_function(path)
        model = fit_function(function, effort=0.002).model
        assert function.rows_wrong(model.predict(function.inputs)) == 0, path


ADDER = {
    "f.pla": ".i 3\n.o 2\n.ilb a b c\n.ob sum carry\n11- 01\n1-1 01\n-11 01\n"
    "100 10\n010 10\n001 10\n111 10\n",
    "f.truth": "10010110\n11101000\n",
}


@pytest.mark.parametrize("name", ADDER)
def test_the_command_line_goes_from_a_file_to_a_proved_circuit(
    cli, tool, tmp_path, monkeypatch, name
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).write_text(ADDER[name])
    done = cli(f"fit {name} -o m.tam")
    assert "Rows wrong: 0 of 8" in done.out
    assert "gradient descent" in done.err
    assert json.loads(cli(f"eval m.tam {name} --json").out)["rows_wrong"] == 0
    assert ("carry" if name == "f.pla" else "y1") in cli("show m.tam").out
    assert cli("export m.tam -o out.aig").status == 0
    assert abc_proves(tool("berkeley-abc"), Model.load("m.tam"), tmp_path / name, tmp_path)
    assert (tmp_path / "out.aig").read_bytes() == (tmp_path / "m.aig").read_bytes()


def test_the_command_line_takes_samples_and_budgets(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(("train.pla", "valid.pla")):
        x, y = samples(a_few_terms, 12, 300, seed)
        path = write_pla(tmp_path / name, x, y[:, None])
        path.write_text(".type fr\n" + path.read_text())
    done = cli("fit train.pla --valid valid.pla --max-bytes 100 --max-gates 9 -o m.tam --quiet")
    assert "100% on the given validation rows" in done.out
    assert done.err == ""
    assert Budget(100, 9).holds(Model.load("m.tam").forest)
    assert "smallest model" in cli("fit train.pla --max-bytes 5 -o m.tam").error
