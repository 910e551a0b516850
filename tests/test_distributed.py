"""Two local gloo processes, started by torchrun. Each builds its network under another seed."""

import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

import distributed_worker as worker


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command = [*torchrun, "--local-addr=127.0.0.1", worker.__file__, folder]
    subprocess.run(command, check=True, timeout=300)
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("own_loss", [False, True])
def test_data_parallel_gives_one_process_s_gradients(ranks, own_loss):
    expected = worker.gradients(*worker.data(), 1, own_loss)
    assert all(gradient.any() for gradient in expected)
    for rank in ranks:
        assert_close(rank[1, own_loss], expected, atol=1e-5, rtol=1e-3)


def test_the_balance_penalty_is_that_of_each_process_s_rows(ranks):
    x, y = worker.data()
    halves = [worker.gradients(x[k::2], y[k::2], 0.6, True) for k in range(2)]
    for rank in ranks:
        assert_close(rank[0.6, True], [(a + b) / 2 for a, b in zip(*halves, strict=True)])


def test_fit_takes_the_steps_of_one_process_with_twice_the_batch(ranks):
    expected = worker.plain_fit(0, batch_size=40)
    for result in (ranks[0]["plain"], ranks[1]["plain"], ranks[1]["alone"]):
        assert_close(result, expected, atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize("source", ["tensors", "loader"])
def test_the_processes_agree_on_the_model(ranks, source):
    assert ranks[0][source] == ranks[1][source]
    *_, score, accuracy = ranks[0][source]
    assert score == pytest.approx(accuracy)
    assert accuracy > 0.9


def test_an_interrupted_team_resumes_to_the_very_same_result(ranks):
    for rank in ranks:
        (resumed, whole), states = rank["resumed"]
        assert resumed == whole
        assert_close(*states, atol=0, rtol=0)
