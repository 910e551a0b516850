import subprocess
import sys
from itertools import islice, repeat

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from treeattn.train.adamw import AdamW
from treeattn.train.trainer import Trainer, progress_bar, shuffled


def line():
    torch.manual_seed(0)
    module = nn.Linear(3, 2)
    return module, lambda x: module(x).square().mean(), repeat(torch.randn(5, 3))


def test_adamw_gives_the_bits_of_torchs():
    results = []
    for kind, options in ((AdamW, {}), (torch.optim.AdamW, {"fused": True})):
        module, loss_of, batches = line()
        groups = [{"params": [module.weight], "lr": 0.1}, {"params": [module.bias]}]
        optimizer = kind(groups, betas=(0.9, 0.99), **options)
        for step in range(6):
            module.bias.requires_grad_(step != 2)
            optimizer.zero_grad()
            loss_of(next(batches)).backward()
            optimizer.step()
        results.append(module.state_dict())
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_a_run_in_two_parts_is_the_whole_run():
    (whole, *first), (parts, *second) = line(), line()
    at_once, paused = Trainer(whole, 100), Trainer(parts, 100)
    at_once.run(*first)
    paused.run(*second, 85)
    assert len(paused.history.loss) == 85
    paused.run(*second)
    assert torch.equal(whole.weight, parts.weight)
    assert at_once.history == paused.history
    assert len(paused.history.loss) == 100


def test_the_callback_sees_a_full_history():
    module, *data = line()
    trainer, seen = Trainer(module, 10), []
    with progress_bar(10) as bar:
        trainer.run(
            *data, bar=bar, every=4, callback=lambda _: seen.append(len(trainer.history.loss))
        )
    assert (seen, bar.n) == ([4, 8, 10], 10)


def test_a_loss_of_nan_is_an_error_that_gives_the_step():
    module, loss_of, batches = line()
    batches = [*islice(batches, 2), *[torch.full((1, 3), torch.nan)] * 3]
    with pytest.raises(FloatingPointError, match="nan at step 3"):
        Trainer(module, 5).run(loss_of, batches)


@given(st.integers(1, 600), st.integers(1, 300))
def test_each_row_comes_once_in_a_pass_of_even_batches(rows, size):
    batches = list(islice(shuffled(rows, size, torch.Generator()), -(-rows // size)))
    assert sorted(torch.cat(batches).tolist()) == list(range(rows))
    assert max(map(len, batches)) <= min(size, min(map(len, batches)) + 1)


def test_fitting_does_not_import_the_compiler():
    program = (
        "import sys, torch, treeattn\n"
        "x = torch.rand(8, 3) > 0.5\n"
        "treeattn.fit(treeattn.TreeAttention(3, 3, depth=2), x, x, steps=2)\n"
        "sys.exit('torch._dynamo' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
