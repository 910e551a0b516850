"""A smaller forest that gives a large one's answers."""

from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from treeattn.model import Forest, Kind, Model, Task
from treeattn.model.evaluate import expectations
from treeattn.tabular import targets
from treeattn.tabular.budget import Budget
from treeattn.tabular.dataset import Dataset
from treeattn.tabular.greedy import GreedyLearner
from treeattn.tabular.holdout import MIN_TABLE, hold_out
from treeattn.tabular.trials import ALL_ROWS, Bench, Settings

_ROWS, _VALUES = 20_000, 2**22  # that a small sample is filled up to
_SWAPPED = 0.25  # of the cells of an added row, which come from other rows


def shrunk(forest: Forest, rows: NDArray[np.float32], max_bytes: int) -> Forest:
    """Greedy trees learn its probabilities or values. The sample's own rows validate them."""
    if len(rows) < MIN_TABLE:
        raise ValueError(
            f"the sample has {len(rows)} rows, and max_bytes needs at least {MIN_TABLE}"
        )
    random = np.random.default_rng(0)
    split = hold_out(np.arange(len(rows)), None, None, random)
    wanted = min(_ROWS, _VALUES // max(rows.shape[1], len(forest.unit)))
    shape = (max(wanted - len(rows), 0), rows.shape[1])
    own, other = random.choice(split.train, (shape[0], 1)), random.choice(split.train, shape)
    added = np.take_along_axis(rows, np.where(random.random(shape) < _SWAPPED, other, own), 0)
    train = random.permutation(np.append(split.train, len(rows) + np.arange(len(added))))
    rows = np.vstack([rows, added])

    values, weight = Model(forest).values(rows), np.ones(len(rows), np.float32)
    coding: targets.Targets = targets.Bits(0)
    if forest.task == Task.VALUES:
        target = (coding := targets.values(values, weight)).encode(values)
    else:
        target = (values if forest.votes else expectations(forest.task, values)).astype(np.float32)
        target = target[:, 1:] if forest.task == Task.CLASSES and target.shape[1] == 2 else target
    asked = forest.conditions.feature[forest.conditions.kind == Kind.EQUALS]
    categorical, indices = (
        np.isin(np.arange(forest.n_columns), asked),
        np.append(train, split.valid),
    )
    data = Dataset(forest.task, target.shape[1], categorical, rows, target, weight, indices)
    budget = Budget(max_bytes, None, coding.restore)
    budget.check(data.constant_forest(), "these outputs")
    settings = Settings(0, 1, 0, torch.device("cpu"), False)
    best = GreedyLearner(
        Bench(data, len(train), replace(data, indices=split.valid), budget, settings)
    ).best()
    return coding.restore(data.constant_forest() if best is None else best.refit(ALL_ROWS))
