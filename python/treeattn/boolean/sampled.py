"""Learns from samples: tries a few general kinds of model, and lets validation rows choose."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from treeattn.boolean.descent import descend_forest, descend_tree, learn_sums
from treeattn.boolean.draft import Draft
from treeattn.boolean.features import Features, telling_inputs
from treeattn.boolean.job import Job
from treeattn.boolean.report import Result, Stage
from treeattn.data.function import BooleanFunction
from treeattn.model import nbytes

_PRICE = 0.3  # the wrong bits that a slot must mend, while a tree takes shape
_OTHER_PRICES = (0.05, 1.2)  # for samples without noise, and for those with much
_STEPS = 4e8
_FINAL_STEPS = 2e9
_NARROW = (12, 16)  # how many inputs to choose
_ENOUGH = 0.002  # no other kind is tried once the errors are this share of a constant's


@dataclass(frozen=True)
class Candidate:
    result: Result
    refit: Callable[[BooleanFunction], Result]  # goes on to learn from more rows


def choose(train: BooleanFunction, valid: BooleanFunction, job: Job) -> Candidate:
    """The most accurate on `valid`, and of those the smallest."""
    usual = 2 * (train.outputs & train.care).sum(0) > train.care.sum(0)
    enough = 1 - _ENOUGH * (1 - valid.accuracy(np.broadcast_to(usual, valid.outputs.shape)))
    ranked: list[tuple[tuple[float, int], Candidate]] = []
    for family in _families(train, job):
        ranked += [((c.result.score(valid), -nbytes(c.result.forest)), c) for c in family]
        ranked = [max(ranked, key=lambda pair: pair[0])]
        if ranked[0][0][0] >= enough:
            break
    return ranked[0][1]


def _families(train: BooleanFunction, job: Job) -> Iterator[Iterator[Candidate]]:
    n_inputs = train.shape[0]
    inputs = Features.of_inputs(n_inputs)
    yield _trees(train, inputs, job)
    for count in _NARROW:
        if count < n_inputs:
            job.announce(f"choosing {count} inputs")
            inputs = telling_inputs(train, count, job.random)
            yield _trees(train, inputs, job)
    if inputs.feature.size < _NARROW[-1]:
        inputs = Features.of_inputs(n_inputs)
    yield _trees(train, learn_sums(train, inputs, job), job)
    if forest := descend_forest(train, job):
        yield iter([Candidate(forest, partial(_refit_forest, forest, job))])


def _trees(train: BooleanFunction, features: Features, job: Job) -> Iterator[Candidate]:
    descent = descend_tree(train, features, job)
    job.announce(f"growing on {features.name}")
    steps = job.effort * _STEPS
    polished = Draft.start(train, features, descent.forest.trees[0], _PRICE, job.random).polish()
    for grown in polished.grow_both_ways():
        shaped = grown.rebuild(steps)
        before = descent.then(polished.stage("polish"), grown.stage("grow"))
        for draft in (shaped, *(shaped.at(price).grow().rebuild(steps) for price in _OTHER_PRICES)):
            fitted = job.budget.shrink(draft, steps)
            result = _finish(before, fitted, "rebuild")
            yield Candidate(result, partial(_refit_trees, result, fitted, job))


def _refit_trees(before: Result, draft: Draft, job: Job, function: BooleanFunction) -> Result:
    rebuilt = draft.on(function).polish().grow().rebuild(job.effort * _FINAL_STEPS)
    return _finish(before, job.budget.shrink(rebuilt, job.effort * _STEPS), "all rows")


def _refit_forest(before: Result, job: Job, function: BooleanFunction) -> Result:
    again = descend_forest(function, job)
    return again or before.then(Stage.of("all rows", before.forest, function))


def _finish(before: Result, draft: Draft, name: str) -> Result:
    return replace(before.then(draft.stage(name)), forest=draft.forest, method=draft.method)
