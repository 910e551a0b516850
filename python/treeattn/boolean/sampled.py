"""Learns from samples: tries a few general kinds of model, and lets validation rows choose."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from treeattn.boolean.bit_trees import BitTrees, vote
from treeattn.boolean.context import Context
from treeattn.boolean.descent import descend_forest, descend_tree, learn_sums
from treeattn.boolean.features import Features, influence, telling_inputs
from treeattn.boolean.report import Result, Stage
from treeattn.io.function import BooleanFunction
from treeattn.model import nbytes

_SLOT_PENALTY = 0.3  # the wrong bits that a slot must mend, while a tree takes shape
_OTHER_PENALTIES = (0.05, 1.2)  # for samples without noise, and for those with much
_STEPS = 1e8
_FINAL_STEPS = 1e9
_NARROW = (24, 16, 14, 12)  # how many of the most influential inputs to keep
_TOO_NARROW = 1.3  # narrowing ends once it multiplies the errors by this
_TELLING = 12
_MIN_SUMMED, _MAX_SUMMED = 16, 32  # inputs
_WEIGHT_LEVELS = (5, 63)  # for counting, and for numbers
_VOTERS = 9
_FIRST_SHARE = 0.3  # of the rows, which give a voter its shape before it sees the rest
_WORTH_MANY = 0.97  # of one tree's errors, since many trees are harder to read
_ENOUGH = 0.002  # no other kind is tried once the errors are this share of a constant's


@dataclass(frozen=True)
class Candidate:
    result: Result
    refit: Callable[[BooleanFunction], Result]  # goes on to learn from more rows


@dataclass(frozen=True)
class _Trial:
    """Trees, and the share of the validation bits that they get wrong."""

    trees: BitTrees
    result: Result
    error: float


def choose(train: BooleanFunction, valid: BooleanFunction, context: Context) -> Candidate:
    """The single tree that does best on `valid`, unless many trees do clearly better."""
    trees = _TreeSearch(train, valid, context)
    for attempt in (trees.narrow, trees.try_telling_inputs, trees.try_sums):
        if not trees.settled:
            attempt()
    best = trees.best
    chosen = Candidate(best.result, partial(_refit_tree, best, context))
    to_beat = _WORTH_MANY * best.error
    if not trees.settled:
        for learn in (partial(_vote, best, context), partial(descend_forest, context=context)):
            if (result := learn(train)) and (error := 1 - result.score(valid)) < to_beat:
                chosen, to_beat = Candidate(result, partial(_learn_again, learn, result)), error
    return chosen


class _TreeSearch:
    """Looks for the features on which a single tree does best."""

    def __init__(self, train: BooleanFunction, valid: BooleanFunction, context: Context) -> None:
        self.train, self.valid, self.context = train, valid, context
        self.n_inputs = train.shape[0]
        usual = 2 * (train.outputs & train.care).sum(0) > train.care.sum(0)
        self.enough = _ENOUGH * (1 - valid.accuracy(np.broadcast_to(usual, valid.outputs.shape)))
        self.trials: list[_Trial] = []
        self._try(Features.of_inputs(self.n_inputs))

    @property
    def best(self) -> _Trial:
        return min(self.trials, key=_rank)

    @property
    def settled(self) -> bool:
        return self.best.error <= self.enough

    def narrow(self) -> None:
        """Deep in a tree, chance makes idle inputs look useful, so fewer inputs often do better."""
        last = self.best
        for count in _NARROW:
            if count < self.n_inputs and last.error <= _TOO_NARROW * self.best.error:
                last = self._try(self._most_influential(last, count))

    def try_telling_inputs(self) -> None:
        if self.n_inputs > _TELLING:
            self.context.announce("choosing inputs")
            self._try(telling_inputs(self.train, _TELLING, self.context.random))

    def try_sums(self) -> None:
        """A sum can use inputs that tell too little to be worth a slot."""
        fewest = min(self.n_inputs, _MIN_SUMMED)
        trial = min((t for t in self.trials if len(t.trees.features.feature) >= fewest), key=_rank)
        inputs = trial.trees.features
        if len(inputs.feature) > _MAX_SUMMED:
            inputs = self._most_influential(trial, _MAX_SUMMED)
        weights, cuts = learn_sums(self.train, inputs, self.context)
        for levels in _WEIGHT_LEVELS:
            if not self.settled:
                self._try(inputs.with_sums(weights, cuts, levels))

    def _most_influential(self, trial: _Trial, count: int) -> Features:
        offered = trial.trees.features.feature
        order = np.argsort(-influence(trial.result.forest, self.train)[offered], kind="stable")
        return Features.of_inputs(self.n_inputs, np.sort(offered[order[:count]]))

    def _try(self, features: Features) -> _Trial:
        context, steps = self.context, self.context.effort * _STEPS
        descent = descend_tree(self.train, features, context)
        context.announce(f"growing on {features.name}")
        tree = descent.forest.trees[0]
        polished = BitTrees.start(
            self.train, features, tree, _SLOT_PENALTY, context.random
        ).polish()
        trials = []
        for grown in polished.grow_both_ways():
            before = descent.then(polished.stage("polish"), grown.stage("grow"))
            shaped = grown.rebuild(steps)
            for trees in (shaped, *(shaped.at(p).grow().rebuild(steps) for p in _OTHER_PENALTIES)):
                fitted = context.budget.shrink(trees, steps)
                result = fitted.after(before, "rebuild")
                trials.append(_Trial(fitted, result, 1 - result.score(self.valid)))
        self.trials.append(min(trials, key=_rank))
        return self.trials[-1]


def _rank(trial: _Trial) -> tuple[float, int]:
    return trial.error, nbytes(trial.result.forest)


def _refit_tree(trial: _Trial, context: Context, function: BooleanFunction) -> Result:
    rebuilt = trial.trees.on(function).polish().grow().rebuild(context.effort * _FINAL_STEPS)
    return context.budget.shrink(rebuilt, context.effort * _STEPS).after(trial.result, "all rows")


def _vote(trial: _Trial, context: Context, function: BooleanFunction) -> Result | None:
    """The trial's tree and others like it, as many as the budget holds, if that is three."""
    context.announce("growing voters")
    steps, first = context.effort * _STEPS, trial.trees.on(function).polish().grow()
    blank = first.trim(0).at(min(first.slot_penalty, _SLOT_PENALTY))
    voters = [first.rebuild(steps)]
    while len(voters) < _VOTERS:
        for _ in range(2):
            shaped = blank.on(function.take(context.random.random(len(function)) < _FIRST_SHARE))
            voters.append(shaped.grow().rebuild(steps).on(function).polish().grow().rebuild(steps))
        if not context.budget.holds(vote(voters)):
            del voters[-2:]
            break
    if len(voters) == 1:
        return None
    forest = vote(voters)
    method = f"a vote of {len(forest.trees)} trees on {first.features.name}"
    stages = (*trial.result.stages, Stage.of("vote", forest, function))
    return Result(forest, method, stages, trial.result.history)


def _learn_again(
    learn: Callable[[BooleanFunction], Result | None], before: Result, function: BooleanFunction
) -> Result:
    """More rows can take a model past the budget, and then the earlier one stands."""
    return learn(function) or before.then(Stage.of("all rows", before.forest, function))
