"""The commands' arguments and help. Each imports its work when it runs, so that help is quick."""

from pathlib import Path
from typing import Any

import click

from treeattn import __version__
from treeattn.cli.options import DATA, INPUT, OUTPUT, byte_count, check_output, reads_tables

_KEEP_TOTALS = click.option(
    "--keep-totals", is_flag=True, help="Keep a last row that adds up the others."
)


def _examples(*lines: str) -> str:
    return "\b\nExamples:\n" + "\n".join(f"  treeattn {line}" for line in lines)


@click.group(
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog=_examples(
        "fit train.csv -o model.tam --max-bytes 4K",
        "eval model.tam test.csv",
        "predict model.tam new.csv -o predictions.csv",
        "show model.tam",
        "export model.tam -o model.h",
    ),
)
@click.version_option(__version__, prog_name="treeattn")
def treeattn() -> None:
    """Learns a few kilobytes of readable trees from a table, a signal or a Boolean function."""


@treeattn.command(
    epilog=_examples(
        "fit train.csv -o model.tam --max-bytes 4K",
        "fit houses.parquet -o model.tam --target price --ignore id",
        "fit day1.csv day2.csv -o model.tam --group machine --projections 0",
        "fit walks/*.csv -o steps.tam --window 128 --target activity --group subject",
        "fit adder.pla -o adder.tam",
    )
)
@click.argument("data", type=DATA, nargs=-1, required=True)
@click.option("-o", "--output", type=OUTPUT, metavar="MODEL", required=True, help="The model file.")
@click.option("--target", metavar="COLUMN", help="What to predict.  [default: the last column]")
@click.option(
    "--task",
    type=click.Choice(["classify", "regress"]),
    help="By default, words and a few whole numbers are classes.",
)
@click.option(
    "--window",
    type=click.IntRange(1),
    metavar="N",
    help="Take the rows as a signal's samples, and learn from windows of so many.",
)
@click.option(
    "--hop",
    type=click.IntRange(1, 2**30),
    metavar="N",
    help="Samples from one window to the next.  [default: half a window]",
)
@click.option(
    "--images", is_flag=True, default=None, help="An .npz file holds images, not signals."
)
@click.option("--max-bytes", type=byte_count, metavar="N", help="The largest size: 4096, or 4K.")
@click.option(
    "--max-instructions",
    type=click.IntRange(0),
    metavar="N",
    help="The most that a prediction takes on a Cortex-M3, on average.",
)
@click.option("--valid", type=INPUT, multiple=True, help="Validate on this file. Repeatable.")
@click.option("--group", metavar="COLUMN", help="Hold out whole groups of rows for validation.")
@click.option("--weight", metavar="COLUMN", help="Each row's weight.")
@click.option("--ignore", metavar="COLUMN", multiple=True, help="Leave this out. Repeatable.")
@click.option(
    "--keep",
    metavar="COLUMN",
    multiple=True,
    help="Learn from this, though it is an index or only counts the rows. Repeatable.",
)
@_KEEP_TOTALS
@click.option(
    "--categorical",
    metavar="COLUMN",
    multiple=True,
    help="Take this column's numbers as categories. Repeatable.",
)
@click.option(
    "--projections",
    type=click.IntRange(0, 256),
    metavar="N",
    help="How many learned sums of columns; 0 keeps the rules on the columns themselves.",
)
@click.option(
    "--effort",
    type=click.FloatRange(0, 1000, min_open=True),
    metavar="X",
    default=1.0,
    help="Multiplies the training time: 0.2 for a quick look, 5 for the best.  [default: 1]",
)
@click.option(
    "--exact/--no-exact",
    default=None,
    help="For a Boolean function: get every row right, or generalise.",
)
@click.option(
    "--max-gates",
    type=click.IntRange(min=0),
    metavar="N",
    help="For a Boolean function: the most AND gates.",
)
@click.option(
    "--seed", type=click.IntRange(0, 2**32 - 1), metavar="N", default=0, help="[default: 0]"
)
@click.option("--device", default="cpu", metavar="NAME", help="cpu, cuda or cuda:N.")
@click.option("--history", type=OUTPUT, help="Draw the training history in this picture.")
@click.option("-q", "--quiet", is_flag=True, help="Show no progress.")
@reads_tables
def fit(**options: Any) -> None:
    """Learns a model from tables, recordings, images or a Boolean function.

    DATA is CSV, TSV or Parquet, or .pla or .truth, any of them gzipped or not; or else .npz.
    Several files of one kind are joined, and - is standard input. The model remembers the options
    that say how to read a table.
    """
    from treeattn.cli import fitting

    fitting.fit(fitting.Request(**options))


@treeattn.command(
    epilog=_examples(
        "predict model.tam new.csv",
        "predict model.tam new.csv.gz -o predictions.csv --keep id --proba",
    )
)
@click.argument("model", type=INPUT)
@click.argument("data", type=DATA)
@click.option("-o", "--output", type=OUTPUT, help="A CSV file.  [default: standard output]")
@click.option("--proba", is_flag=True, help="Add each class's probability.")
@click.option("--keep", metavar="COLUMN", multiple=True, help="Copy this column. Repeatable.")
@click.option("--raw", is_flag=True, help="Put no ' before text that looks like a formula.")
@_KEEP_TOTALS
@reads_tables
def predict(**options: Any) -> None:
    """Writes a prediction for each row, or for each window of a recording, in order.

    Columns are found by name, and others are ignored. The file may be larger than memory.
    """
    from treeattn.cli import predicting

    predicting.predict(**options)


@treeattn.command("eval", epilog=_examples("eval model.tam test.csv", "eval f.tam f.pla --json"))
@click.argument("model", type=INPUT)
@click.argument("data", type=DATA)
@click.option("--target", metavar="COLUMN", help="The true values.  [default: as in training]")
@_KEEP_TOTALS
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@reads_tables
def evaluate(**options: Any) -> None:
    """Scores a model on rows whose answers are known.

    It gives the accuracy and each class's recall, or R2 and the errors, or the bits and rows that
    are wrong.
    """
    from treeattn.cli import scoring

    scoring.evaluate(**options)


@treeattn.command(
    epilog=_examples(
        "show model.tam",
        "show model.tam --plot trees.png",
        "show model.tam --explain new.csv --row 17",
        "show model.tam --explain new.csv --row 17 --plot path.svg --tree 0",
    )
)
@click.argument("model", type=INPUT)
@click.option("--plot", type=OUTPUT, help="Draw the trees in this .png, .svg or .pdf.")
@click.option(
    "--tree",
    "trees",
    type=int,
    metavar="N",
    multiple=True,
    help="Draw this tree. Repeatable.  [default: the most important]",
)
@click.option("--depth", type=int, metavar="N", default=6, help="Levels to draw.  [default: 6]")
@click.option("--stage", type=int, metavar="N", help="Draw the trees of this stage of a network.")
@click.option("--explain", "data", type=DATA, help="Explain one row of this file.")
@click.option("--row", type=click.IntRange(min=1), metavar="N", help="Which row.  [default: 1]")
@reads_tables
def show(plot: Path | None, data: Path | None, row: int | None, **options: Any) -> None:
    """Prints a model's rules, explains a row, or draws the trees."""
    if row is not None and data is None:
        raise click.UsageError("--row needs --explain FILE.")
    if options["trees"] and plot is None:
        raise click.UsageError("--tree needs --plot FILE.")
    from treeattn.cli import showing

    showing.show(plot=plot, data=data, row=row or 1, **options)


@treeattn.command(epilog=_examples("export model.tam -o model.h", "export adder.tam -o adder.aig"))
@click.argument("model", type=INPUT)
@click.option("-o", "--output", type=OUTPUT, required=True, help="A .h, .bin or .aig file.")
@click.option("--unroll", is_flag=True, help="Fewer instructions for more flash, in a header.")
@click.option(
    "--input",
    type=click.Choice(["float", "int16", "int8", "uint8"]),
    help="The type of a header's rows.  [default: float, or that of the fitted samples]",
)
def export(model: Path, output: Path, unroll: bool, input: str | None) -> None:
    """Writes a model as a C header, bare bytes or a circuit.

    A .h file stands alone, a .bin holds the bytes that the runtime reads, and a .aig is binary
    AIGER, for a model from bits to bits.
    """
    from treeattn.model import Model

    check_output(output, [model])
    loaded = Model.load(model)
    loaded.export(output, unroll=unroll, input=input)
    estimated = output.suffix in (".h", ".hpp") and not unroll and input is None
    click.echo(f"wrote {output}" + (f": {loaded.costs()}" if estimated else ""))


@treeattn.command(
    epilog=_examples(
        "convert lightgbm.txt -o model.tam",
        "convert xgboost.json -o model.tam --max-bytes 4K --sample train.csv",
    )
)
@click.argument("source", metavar="MODEL_FILE", type=INPUT)
@click.option("-o", "--output", type=OUTPUT, required=True, help="The model file to write.")
@click.option("--max-bytes", type=byte_count, metavar="N", help="Rebuild a larger model to fit.")
@click.option("--sample", type=DATA, help="Rows like the training rows, for --max-bytes.")
@click.option("--trust", is_flag=True, help="Open a pickle or a joblib file, which runs its code.")
@reads_tables
def convert(**options: Any) -> None:
    """Turns a LightGBM, XGBoost or scikit-learn model into a model file."""
    from treeattn.cli import converting

    converting.convert(**options)


@treeattn.command(epilog=_examples("info"))
def info() -> None:
    """Prints the version, the instruction set in use and the state of CUDA."""
    from treeattn.cli import showing

    showing.info()
