"""`treeattn fit`: reads the files, hands them to the right learner, and reports."""

import shlex
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import click

import treeattn
from treeattn.cli.options import check_output
from treeattn.cli.pictures import check_picture, save_picture
from treeattn.cli.sensed import Sensed, from_arrays, from_tables
from treeattn.cli.showing import describe
from treeattn.io.arrays import is_arrays_file
from treeattn.io.examples import Examples, Roles, read_examples
from treeattn.io.function_files import is_function_file, read_function
from treeattn.io.recordings import find_channels
from treeattn.io.tables import open_table
from treeattn.model import Model
from treeattn.model.schema import Sensor
from treeattn.table.values import Reading
from treeattn.text import count, listing
from treeattn.train.history import History

_TABLE_OPTIONS = (
    "max_instructions",
    "target",
    "task",
    "group",
    "weight",
    "ignore",
    "categorical",
    "projections",
    "keep",
)
_COLUMN_OPTIONS = ("target", "group", "weight", "ignore", "keep")
_SENSOR_OPTIONS = ("window", "hop", "images")
_FUNCTION_OPTIONS = ("exact", "max_gates")


@dataclass(frozen=True)
class Request:
    data: tuple[Path, ...]
    output: Path
    target: str | None
    task: str | None
    window: int | None
    hop: int | None
    images: bool | None
    max_bytes: int | None
    max_instructions: int | None
    valid: tuple[Path, ...]
    group: str | None
    weight: str | None
    ignore: tuple[str, ...]
    categorical: tuple[str, ...]
    keep: tuple[str, ...]
    keep_totals: bool
    projections: int | None
    effort: float
    exact: bool | None
    max_gates: int | None
    seed: int
    device: str
    history: Path | None
    quiet: bool
    reading: Reading

    def refuse(self, options: tuple[str, ...], kind: str) -> None:
        for name in options:
            if getattr(self, name) not in (None, ()):
                raise ValueError(f"--{name.replace('_', '-')} does not apply to {kind}")


def fit(request: Request) -> None:
    inputs = [*request.data, *request.valid]
    check_output(request.output, inputs)
    check_output(request.history, inputs)
    check_picture(request.history)
    if request.history and request.history.resolve() == request.output.resolve():
        raise ValueError("the model and the history need a file each")
    if len(kinds := set(map(is_function_file, inputs))) > 1:
        raise ValueError("tables and Boolean functions cannot be mixed")
    if len(arrays := set(map(is_arrays_file, inputs))) > 1:
        raise ValueError(".npz arrays cannot be mixed with other files")
    learn = _fit_sensed if arrays.pop() or request.window else _fit_tables
    model, history, report = (_fit_function if kinds.pop() else learn)(request)
    model.save(request.output)
    if request.history:
        save_picture(history.plot, request.history)
    following = f"treeattn show {shlex.quote(str(request.output))}"
    in_c = f"as a header: {model.costs()}"
    click.echo(f"{report}\nwrote {request.output}: {describe(model)}\n{in_c}\nnext: {following}")


def _fit_function(request: Request) -> tuple[Model, History, str]:
    request.refuse((*_TABLE_OPTIONS, *_SENSOR_OPTIONS), "a Boolean function")
    if request.device != "cpu":
        raise ValueError("--device does not apply to a Boolean function")
    function = read_function(request.data)
    valid = read_function(request.valid) if request.valid else None
    fitted = treeattn.fit_function(
        function,
        valid=valid,
        max_bytes=request.max_bytes,
        max_gates=request.max_gates,
        exact=request.exact,
        effort=request.effort,
        seed=request.seed,
        progress=not request.quiet,
    )
    return fitted.model, fitted.history, fitted.summary()


def _fit_tables(request: Request) -> tuple[Model, History, str]:
    request.refuse(_FUNCTION_OPTIONS, "a table")
    request.refuse(_SENSOR_OPTIONS, "a table without --window")
    if request.valid and request.group:
        raise ValueError("--valid and --group both say what to validate on; give one of them")
    train, valid = _read(request)
    estimator, report = _fitted(request, "TreeAttention", train, valid, count(len(train.X), "row"))
    worded = [column.name for column in estimator.model_.schema.columns if column.categories]
    if worded and not request.quiet:
        click.echo(f"columns of categories: {listing(worded, 12)}", err=True)
    return estimator.model_, estimator.history_, report


def _fit_sensed(request: Request) -> tuple[Model, History, str]:
    request.refuse((*_FUNCTION_OPTIONS, "categorical"), "signals or images")
    facts: dict[str, Any] = {"hop": request.hop}
    names, reading = None, Reading()
    if is_arrays_file(request.data[0]):
        request.refuse(_COLUMN_OPTIONS, ".npz arrays")
        train, valid = _read_arrays(request)
    else:
        request.refuse(("images",), "a recording")
        examples, held = _read(request)
        table, window = examples.X, request.window or 0
        channels, clock = find_channels(table, window, request.keep)
        names, reading = table.select(channels).names, table.reading
        facts |= {
            "group": request.group,
            "clock": None if clock is None else (table.names or ())[clock],
        }
        train, valid = (
            from_tables(examples, channels, clock),
            None if held is None else from_tables(held, channels, clock),
        )
    if request.window:
        hop = Sensor((), hop=request.hop).pace(request.window)
        train = train.cut(request.window, hop, "the training data", validates=valid is None)
        valid = valid and valid.cut(request.window, hop, "the validation data", validates=False)
    is_image = bool(request.images) or train.X.ndim == 4
    if is_image and not train.classify:
        raise ValueError("images can only be classified; pass --task classify if y holds classes")
    sizes = "x".join(map(str, train.X.shape[1:]))
    subject = f"{count(len(train.X), 'image' if is_image else 'window')} of {sizes}"
    subject += " (--images changes that)" * (not is_image and not request.window)
    train = train if valid is None else replace(train, groups=None)
    kind = "Image" if is_image else "Signal"
    estimator, report = _fitted(request, kind, train, valid, subject, channel_names=names)
    schema = estimator.model_.schema
    schema = replace(schema, sensor=replace(schema.sensor, **facts), reading=reading)
    report = report.replace("whole groups", f"whole {train.held_out}")
    return Model(estimator.model_.network, schema), estimator.history_, report


def _fitted(
    request: Request, kind: str, train: Any, valid: Any, subject: str, **more: Any
) -> tuple[Any, str]:
    """The estimator, fitted on `Examples` or on `Sensed`, and a report."""
    task = _task(train, chosen=request.task is None)
    if not request.quiet:
        click.echo(f"{subject}; {task}", err=True)
    estimator = getattr(treeattn, kind + ("Classifier" if train.classify else "Regressor"))(
        max_bytes=request.max_bytes,
        max_instructions=request.max_instructions,
        projections="auto" if request.projections is None else request.projections,
        effort=request.effort,
        random_state=request.seed,
        device=request.device,
        verbose=not request.quiet,
    )
    estimator.fit(
        train.X,
        train.y,
        sample_weight=train.weights,
        eval_set=None if valid is None else (valid.X, valid.y),
        groups=train.groups,
        **more,
    )
    score = f"{'accuracy' if train.classify else 'R2'} {estimator.validation_score_:.4f}"
    return (
        estimator,
        f"{task}\nvalidation {score}, on {estimator.validation_}\nchose {estimator.design_}",
    )


def _read_arrays(request: Request) -> tuple[Sensed, Sensed | None]:
    if request.window:
        request.refuse(("images",), "a recording")
    kinds = (bool(request.images), bool(request.window))
    classify = None if request.task is None else request.task == "classify"
    train = from_arrays(request.data, "train", classify, *kinds)
    return train, from_arrays(
        request.valid, "valid", train.classify, *kinds
    ) if request.valid else None


def _read(request: Request) -> tuple[Examples, Examples | None]:
    first = open_table(request.data[0], request.reading)
    expected, n = first.names if first.has_header else (), len(request.data)
    paths = [*request.data[1:], *request.valid]
    files = [first, *(open_table(path, request.reading, expected) for path in paths)]
    classify = None if request.task is None else request.task == "classify"
    said = {name: getattr(request, name) for name in Roles.__annotations__ if name != "classify"}
    return read_examples(files[:n], files[n:], Roles(classify=classify, **said))


def _task(train: Examples, chosen: bool) -> str:
    distinct = train.y.nunique()
    if train.classify:
        text, other = f"classification of {train.y.name!r} into {distinct:,} classes", "regress"
    else:
        text, other = f"regression on {train.y.name!r}", "classify"
    whole = type(train.y.iloc[0]) is int if train.classify else (train.y % 1 == 0).all()
    arguable = whole and distinct <= 1000
    return text + (f" (--task {other} changes that)" if chosen and arguable else "")
