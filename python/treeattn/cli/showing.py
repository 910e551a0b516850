"""`treeattn show` and `treeattn info`."""

import math
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

import click

from treeattn import __version__, _engine
from treeattn.cli.options import check_output
from treeattn.cli.pictures import check_picture, save_picture
from treeattn.model import Column, Model
from treeattn.table.values import DATE, Reading
from treeattn.text import count


def describe(model: Model) -> str:
    trees = count(len(model.network.trees), "tree")
    if model.network.forest is None:
        trees = f"{count(len(model.network.stages), 'stage')}, {trees}"
    return f"{count(model.nbytes, 'byte')}, {trees}, {count(model.n_nodes, 'node')}"


def show(
    model: Path,
    plot: Path | None,
    trees: Sequence[int],
    depth: int,
    stage: int | None,
    data: Path | None,
    row: int,
    reading: Reading,
) -> None:
    check_output(plot, [model, data])
    check_picture(plot)
    loaded = Model.load(model)
    values = None if data is None else _row(loaded, data, row, reading)
    if values is not None:
        click.echo(loaded.explain(values))
    elif plot is None:
        click.echo(f"# {describe(loaded)}\n{loaded.rules()}", nl=False)
    if plot is not None:
        save_picture(
            lambda: loaded.plot(values, trees=trees or None, depth=depth, stage=stage), plot
        )
        click.echo(f"wrote {plot}", err=values is not None)


def _row(model: Model, data: Path, number: int, reading: Reading) -> list:
    """A file's row, counted from 1, as the user's values."""
    from treeattn.cli.inputs import open_input

    seen = 0
    for rows, _ in open_input(data, reading, model, keep_totals=True).with_columns([]):
        if number <= seen + len(rows):
            cells = zip(rows[number - seen - 1].tolist(), model.schema.columns, strict=True)
            return [_value(x, column) for x, column in cells]
        seen += len(rows)
    raise ValueError(f"{data} has {count(seen, 'row')}, so there is no row {number:,}")


def _value(x: float, column: Column) -> object:
    if column.categories is not None:
        return x if math.isnan(x) else column.categories[int(x)]
    if column.unit == DATE and math.isfinite(x):
        return datetime.fromtimestamp(x + column.offset, UTC)
    return x + column.offset


def info() -> None:
    import torch

    from treeattn import ops

    missing = ops.missing_for_cuda()
    usable = f"no: {missing}" if missing else f"yes: {torch.cuda.get_device_name()}"
    facts = {
        "version": __version__,
        "torch": torch.__version__,
        "instruction set": _engine.instruction_set(),
        "CUDA built": "yes" if ops.cuda_built() else "no",
        "CUDA usable": usable,
    }
    click.echo("\n".join(f"{name:17}{value}" for name, value in facts.items()))
