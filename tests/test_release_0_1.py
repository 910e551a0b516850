"""What release 0.1 stored still opens. That release wrote the files of fixtures/release_0_1."""

import json
import shutil
import zlib
from pathlib import Path

import pandas as pd
import pytest
import torch
from torch import nn

import treeattn
from treeattn import Model

FOLDER = Path(__file__).parent / "fixtures/release_0_1"
EXPECTED = json.loads((FOLDER / "expected.json").read_text())
X = torch.tensor(EXPECTED["x"]) / 8
Y = (X[:, 0] > X[:, 1]).long() + (X[:, 2] > 0.5)


def network():
    trees = treeattn.TreeAttention(8, 3, depth=2, trees=3, slots=2, leaves="classes", leaf_bits=4)
    return nn.Sequential(nn.Linear(3, 4), treeattn.Thresholds(4, 2), trees)


def test_a_model_file_gives_its_scores_and_can_be_saved_again(tmp_path):
    old = Model.load(FOLDER / "table.tam")
    new = Model(old.forest, old.schema)
    new.save(tmp_path / "m.tam")
    assert (old.to_bytes()[3], new.to_bytes()[3]) == (1, 2)
    assert new.nbytes <= old.nbytes + 1
    table = pd.DataFrame(EXPECTED["table"])
    for model in (old, Model.load(tmp_path / "m.tam")):
        for given in (table, table.assign(flag=table.flag == "True")):
            assert model.scores(given).tolist() == EXPECTED["table_scores"]


def test_a_state_dict_loads_and_hardens_as_it_did():
    module = network().eval()
    module.load_state_dict(torch.load(FOLDER / "state_dict.pt"))
    torch.testing.assert_close(module(X[:6]), torch.tensor(EXPECTED["soft"]), atol=1e-4, rtol=1e-4)
    assert treeattn.harden(module).scores(X[:6].numpy()).tolist() == EXPECTED["hard"]


def test_a_checkpoint_goes_on(tmp_path):
    path, module = shutil.copy(FOLDER / "checkpoint.pt", tmp_path), network()
    before = torch.load(path)["history"]["loss"]
    history = treeattn.fit(
        module, X, Y, valid=(X, Y), steps=120, every=60, checkpoint=path, progress=False
    )
    assert (history.loss[:60], len(history.loss)) == (before, 120)
    assert history.valid_scores[-1] > 0.95


@pytest.mark.parametrize(
    ("name", "checksum"),
    {
        "adult": 3469915382,
        "california": 3617001769,
        "letter": 2663735500,
        "magic": 1563859278,
    }.items(),
)
def test_the_released_models_give_the_scores_that_they_did(shared, name, checksum):
    table = pd.read_csv(shared / f"data/tables/{name}.test.csv.gz")
    assert zlib.crc32(Model.load(shared / f"released/{name}.tam").scores(table)) == checksum
