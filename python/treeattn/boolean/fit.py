"""`fit_function`: from a Boolean function to a hardened model."""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike, NDArray
from tqdm import tqdm

from treeattn.boolean.bit_trees import CERTAIN, BitTrees
from treeattn.boolean.budget import Budget
from treeattn.boolean.context import Context
from treeattn.boolean.exact import learn_exactly
from treeattn.boolean.report import FunctionFit
from treeattn.boolean.sampled import choose
from treeattn.io.function import BooleanFunction
from treeattn.model import Column, Forest, Model, Schema, nbytes
from treeattn.train.trainer import plain_modes

Function = BooleanFunction | tuple[ArrayLike, ArrayLike]

_MIN_ROWS_TO_HOLD_OUT = 50
_MAX_HELD_OUT = 20_000


def fit_function(
    function: Function,
    *,
    max_bytes: int | None = None,
    max_gates: int | None = None,
    valid: Function | None = None,
    exact: bool | None = None,
    effort: float = 1.0,
    seed: int = 0,
    progress: bool = False,
) -> FunctionFit:
    """Learns a map from bits to bits: exactly, or from samples so as to generalise.

    Args:
        function: from `read_function`, or arrays `(x, y)` with NaN in `y` for don't-care.
        max_bytes: a ceiling on `model.nbytes`.
        max_gates: a ceiling on the AND gates of the exported circuit.
        valid: rows that choose the kind of model and are never learned from. Without them, a
            fifth of the samples does that, and the chosen model then learns from all of them.
        exact: whether to learn every row. The default is to do so when the function is given in
            full or by cubes, or has too few rows to hold any out.
        effort: multiplies the work of every search.
        seed: the same seed gives the same model.
        progress: whether to name each step on standard error.
    """
    function = _as_function(function, "the function")
    if valid is not None:
        valid = _as_function(valid, "valid")
        function.check_matches(valid, "valid")
    budget = Budget(max_bytes, max_gates)
    _check_settings(function, budget, effort, seed)
    known = int(function.care.any(axis=1).sum())
    can_validate = valid is not None or known >= _MIN_ROWS_TO_HOLD_OUT
    if exact is None:
        exact = function.specified or function.complete or not can_validate
    if not exact and not can_validate:
        raise ValueError(f"{known} rows are too few to hold any out; give `valid` rows")

    validation = None if valid is None else "the given validation rows"
    bar = tqdm(disable=not progress, leave=False, bar_format="{elapsed} {desc}")
    with bar, plain_modes("cpu"):
        context = Context(budget, effort, np.random.default_rng(seed), bar)
        if exact:
            result = judged = learn_exactly(function, context)
        elif valid is not None:
            result = judged = choose(function, valid, context).result
        else:
            rest, valid = _hold_out(function, context)
            chosen = choose(rest, valid, context)
            context.announce("learning from all rows")
            result, judged = chosen.refit(function), chosen.result
            validation = f"{len(valid):,} held-out rows, before the model learned from them too"

    unit = _best_unit(judged.forest, function if valid is None else valid)
    model = _named(replace(result.forest, unit=unit), function)
    score = None if valid is None else judged.score(valid)
    return FunctionFit(
        model, result.method, len(function), score, validation, result.stages, result.history
    )


def _hold_out(
    function: BooleanFunction, context: Context
) -> tuple[BooleanFunction, BooleanFunction]:
    """The rows to learn from, and those to validate on."""
    rows = context.random.permutation(np.flatnonzero(function.care.any(axis=1)))
    count = min(len(rows) // 5, _MAX_HELD_OUT)
    return function.take(rows[count:]), function.take(rows[:count])


def _as_function(given: Function, what: str) -> BooleanFunction:
    if not isinstance(given, BooleanFunction):
        if not isinstance(given, tuple) or len(given) != 2:
            raise TypeError(f"{what} must come from read_function, or be a tuple (x, y)")
        given = BooleanFunction.from_arrays(*given)
    if given.inputs.size == 0 or not given.care.any():
        raise ValueError(f"{what} has no inputs, or no row with a known output")
    return given


def _check_settings(function: BooleanFunction, budget: Budget, effort: float, seed: int) -> None:
    if seed < 0:
        raise ValueError(f"seed cannot be negative, but is {seed}")
    if not 0 < effort < np.inf:
        raise ValueError(f"effort must be a positive number, but is {effort}")
    if budget.max_gates is not None and budget.max_gates < 0:
        raise ValueError(f"max_gates cannot be negative, but is {budget.max_gates}")
    smallest = nbytes(BitTrees.constant(function, np.random.default_rng(0)).forest)
    if budget.max_bytes is not None and budget.max_bytes < smallest:
        raise ValueError(
            f"max_bytes is {budget.max_bytes}, but the smallest model takes {smallest} bytes"
        )


def _best_unit(forest: Forest, function: BooleanFunction) -> NDArray[np.float32]:
    """The logit of a score of 1 under which the function's bits are likeliest."""
    scores = Model(forest).scores(function.inputs)
    margins = np.where(function.outputs, scores, -scores)[function.care]
    margins, counts = np.unique(margins, return_counts=True)
    units = np.geomspace(CERTAIN, 1e-3, 400)
    losses = np.logaddexp(0, -np.outer(units, margins)) @ counts
    return np.full_like(forest.unit, units[losses.argmin()])


def _named(forest: Forest, function: BooleanFunction) -> Model:
    columns = tuple(map(Column, function.input_names))
    return Model(forest, Schema(columns, function.output_names, named=function.named, beliefs=True))
