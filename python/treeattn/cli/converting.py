"""`treeattn convert`."""

from pathlib import Path

import click
import numpy as np

from treeattn.cli.inputs import TableInput
from treeattn.cli.options import check_output
from treeattn.conversion.convert import convert as converted
from treeattn.conversion.convert import within
from treeattn.table.values import Reading

_PICKLES = (".pkl", ".pickle", ".joblib", ".sav")


def convert(
    source: Path,
    output: Path,
    sample: Path | None,
    max_bytes: int | None,
    trust: bool,
    reading: Reading,
) -> None:
    check_output(output, [source, sample])
    fitted: object = source
    if trust and source.suffix.lower() not in (".txt", ".json", ".ubj"):
        import joblib

        fitted = joblib.load(source)
    elif source.suffix.lower() in _PICKLES:
        raise ValueError(
            f"{source}: opening a pickle runs its code; if it is your own, pass --trust"
        )
    model = converted(fitted)
    rows = None
    if sample is not None:
        batches = TableInput(sample, reading, model, keep_totals=False).with_columns(())
        rows = np.vstack(
            [np.empty((0, len(model.schema.columns)), np.float32), *(x for x, _ in batches)]
        )
    model = within(model, max_bytes, rows)
    model.save(output)
    click.echo(f"wrote {output}: {len(model.forest.trees):,} trees in {model.nbytes:,} bytes")
