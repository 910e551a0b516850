"""`fit_function`: from a Boolean function to a hardened model."""

import numpy as np
from numpy.typing import ArrayLike
from tqdm import tqdm

from treeattn.boolean.budget import Budget
from treeattn.boolean.draft import Draft
from treeattn.boolean.exact import learn_exactly
from treeattn.boolean.job import Job
from treeattn.boolean.report import FunctionFit, Result
from treeattn.boolean.sampled import choose
from treeattn.data.function import BooleanFunction
from treeattn.model import Column, Model, Schema, nbytes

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
            full, or has too few rows to hold any out.
        effort: multiplies the work of every search.
        seed: the same seed gives the same model.
        progress: whether to name each step on standard error.
    """
    function = _as_function(function, "the function")
    if valid is not None:
        valid = _as_function(valid, "valid")
        function.check_matches(valid, "valid")
    budget = Budget(max_bytes, max_gates)
    _check_settings(function, budget, effort)
    can_validate = valid is not None or len(function) >= _MIN_ROWS_TO_HOLD_OUT
    if exact is None:
        exact = function.complete or not can_validate
    if not exact and not can_validate:
        raise ValueError(f"{len(function)} rows are too few to hold any out; give `valid` rows")

    with tqdm(disable=not progress, leave=False, bar_format="{elapsed} {desc}") as bar:
        job = Job(budget, effort, np.random.default_rng(seed), bar)
        if not exact and valid is None:
            return _fit_with_held_out(function, job)
        if exact or valid is None:
            result = learn_exactly(function, job)
        else:
            result = choose(function, valid, job).result
    if valid is None:
        return _report(function, result, None, None)
    return _report(function, result, result.score(valid), "the given validation rows")


def _fit_with_held_out(function: BooleanFunction, job: Job) -> FunctionFit:
    count = min(len(function) // 5, _MAX_HELD_OUT)
    held_out, rest = map(function.take, np.split(job.random.permutation(len(function)), [count]))
    chosen = choose(rest, held_out, job)
    job.announce("learning from all rows")
    validation = f"{count:,} held-out rows, before the model learned from them too"
    return _report(function, chosen.refit(function), chosen.result.score(held_out), validation)


def _as_function(given: Function, what: str) -> BooleanFunction:
    if not isinstance(given, BooleanFunction):
        if not isinstance(given, tuple) or len(given) != 2:
            raise TypeError(f"{what} must come from read_function, or be a tuple (x, y)")
        given = BooleanFunction.from_arrays(*given)
    if given.inputs.size == 0 or not given.care.any():
        raise ValueError(f"{what} has no inputs, or no row with a known output")
    return given


def _check_settings(function: BooleanFunction, budget: Budget, effort: float) -> None:
    if not 0 < effort < np.inf:
        raise ValueError(f"effort must be a positive number, but is {effort}")
    if budget.max_gates is not None and budget.max_gates < 0:
        raise ValueError(f"max_gates cannot be negative, but is {budget.max_gates}")
    smallest = nbytes(Draft.constant(function, np.random.default_rng(0)).forest)
    if budget.max_bytes is not None and budget.max_bytes < smallest:
        raise ValueError(
            f"max_bytes is {budget.max_bytes}, but the smallest model takes {smallest} bytes"
        )


def _report(
    function: BooleanFunction, result: Result, score: float | None, validation: str | None
) -> FunctionFit:
    columns = tuple(map(Column, function.input_names))
    schema = Schema(columns, function.output_names, named=function.named, beliefs=True)
    model = Model(result.forest, schema)
    return FunctionFit(
        model, result.method, len(function), score, validation, result.stages, result.history
    )
