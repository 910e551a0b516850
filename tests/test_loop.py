import subprocess
import sys
from itertools import islice, repeat

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from treeattn.training.adamw import AdamW
from treeattn.training.history import History
from treeattn.training.loop import progress_bar, shuffled, train
from treeattn.training.recipe import Recipe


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
    histories, recipe = (History(), History()), Recipe(parts)
    assert train(*first, Recipe(whole), 100, histories[0]) == 100
    assert train(*second, recipe, 100, histories[1], stop=85) == 85
    assert train(*second, recipe, 100, histories[1], start=85) == 100
    assert torch.equal(whole.weight, parts.weight)
    assert histories[0] == histories[1]
    assert len(histories[0].loss) == 100


@pytest.mark.parametrize(("last", "calls"), [(None, [4, 8, 10]), (8, [4, 8])])
def test_the_callback_sees_a_full_history_and_can_end_the_run(last, calls):
    module, *data = line()
    history, seen = History(), []

    def callback(done):
        seen.append(len(history.loss))
        return done == last

    with progress_bar(10) as bar:
        reached = train(*data, Recipe(module), 10, history, bar=bar, every=4, callback=callback)
    assert seen == calls
    assert reached == bar.n == calls[-1]


def test_a_loss_of_nan_is_an_error_that_gives_the_step():
    module, loss_of, batches = line()
    batches = [*islice(batches, 2), *[torch.full((1, 3), torch.nan)] * 3]
    with pytest.raises(FloatingPointError, match="nan at step 3"):
        train(loss_of, batches, Recipe(module), 5)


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
