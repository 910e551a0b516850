"""Which rows are held out for validation."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from treeattn.tabular.dataset import Indices

SHARE, MAX_ROWS, MIN_TABLE = 0.15, 20_000, 40
TOO_FEW = "the training rows, which are too few to hold any out"


@dataclass(frozen=True)
class Holdout:
    train: Indices  # both in random order
    valid: Indices
    phrase: str  # what the validation score is measured on
    beside: Indices = field(default_factory=lambda: np.arange(0))  # too like `valid` to train on
    groups: int | None = None  # how many are held out
    again: Callable[[], "Holdout"] | None = None  # draws another


def hold_out(
    indices: Indices, classes: np.ndarray | None, groups: Any, random: np.random.Generator
) -> Holdout:
    """Whole groups if there are any, or else an equal share of each class."""
    again = partial(hold_out, indices, classes, groups, random)
    indices = random.permutation(indices)
    share = min(SHARE, MAX_ROWS / len(indices))
    if groups is not None:
        return replace(
            _whole_groups(indices, classes, np.ravel(groups), share, random), again=again
        )
    strata = pd.Series(0, range(len(indices))) if classes is None else pd.Series(classes[indices])
    ranks = strata.groupby(strata).cumcount().to_numpy()
    held = np.floor((ranks + 1) * share) > np.floor(ranks * share)  # never a class's first rows
    if len(indices) < MIN_TABLE or not held.any():
        return Holdout(indices, indices[:0], TOO_FEW)
    phrase = f"{held.sum():,} random rows"
    return Holdout(indices[~held], indices[held], phrase, again=again)


def _whole_groups(
    indices: Indices,
    classes: np.ndarray | None,
    groups: Any,
    share: float,
    random: np.random.Generator,
) -> Holdout:
    codes, distinct = pd.factorize(groups[indices], use_na_sentinel=False)
    if len(distinct) < 2:
        raise ValueError("groups has one value only, so no whole group can be held out")
    sizes = np.bincount(codes)
    order = _group_order(codes, 0 * codes if classes is None else classes[indices], random)
    if not len(order):  # each group is the mainstay of a class
        order = _group_order(codes, 0 * codes, random)
    chosen = order[: np.abs(sizes[order].cumsum() - share * len(indices)).argmin() + 1]
    held = np.isin(codes, chosen)
    phrase = f"{len(chosen):,} of {len(distinct):,} whole groups ({held.sum():,} rows)"
    return Holdout(indices[~held], indices[held], phrase, groups=len(chosen))


def _group_order(groups: np.ndarray, classes: np.ndarray, random: np.random.Generator) -> Indices:
    """Groups in a random order that spreads each class evenly. Each class's largest is left out."""
    pairs = pd.DataFrame({"group": groups, "kind": classes}).value_counts(sort=False)
    pairs = pairs.sort_values(ascending=False, kind="stable").index.to_frame(index=False)
    kept = pairs.drop_duplicates("kind")["group"]
    main = pairs.drop_duplicates("group")
    main = main[~main["group"].isin(kept)].sample(frac=1, random_state=random)
    kinds = main.groupby("kind")["group"]
    along = (kinds.cumcount() + 0.5) / kinds.transform("size")
    return main["group"].to_numpy()[np.argsort(along.to_numpy(), kind="stable")]
