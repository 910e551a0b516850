"""The kinds of argument that several commands share, and the checks on their paths."""

import codecs
import os
import re
from collections.abc import Callable, Iterable
from functools import wraps
from pathlib import Path
from typing import Any

import click

INPUT = click.Path(exists=True, dir_okay=False, path_type=Path)
DATA = click.Path(exists=True, dir_okay=False, allow_dash=True, path_type=Path)
OUTPUT = click.Path(dir_okay=False, readable=False, path_type=Path)


def _encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise ValueError(f"{name!r} is not an encoding that Python knows.") from None
    return codecs.lookup(name).name.removesuffix("-sig")


def _delimiter(text: str) -> str:
    text = "\t" if text == r"\t" else text
    if len(text) != 1 or not text.isascii() or text in '"\r\n':
        raise ValueError(f"{text!r} is not one character such as ';'.")
    return text


_READING = [
    click.option(
        "--header/--no-header",
        default=None,
        help="Whether the first row names the columns. Without one they are column1, column2, ...",
    ),
    click.option(
        "--delimiter",
        type=_delimiter,
        metavar="CHAR",
        help="What separates the cells; \\t for a tab, and ' ' for runs of spaces.",
    ),
    click.option(
        "--decimal",
        type=click.Choice([".", ","]),
        help="The decimal mark. Once it is given, the other mark may group thousands.",
    ),
    click.option(
        "--missing",
        metavar="TEXT",
        multiple=True,
        help="Text that marks a missing value, as NA and ? do by default. Repeatable.",
    ),
    click.option(
        "--encoding",
        type=_encoding,
        metavar="NAME",
        help="The text's encoding, such as cp1252 or utf-16.  [default: utf-8]",
    ),
    click.option(
        "--date-order",
        type=click.Choice(["dmy", "mdy", "ymd"]),
        help="Settles dates such as 04/03/2021, whose day and month could swap.",
    ),
]


def reads_tables(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the options of `Reading`, and passes them on as the argument `reading`."""

    @wraps(command)
    def wrapper(**given: Any) -> None:
        from treeattn.table.values import Reading, clean

        told = {name: given.pop(name) for name in Reading.__annotations__}
        told["missing"] = tuple(map(clean, told["missing"]))
        command(reading=Reading(**told), **given)

    decorated: Callable[..., None] = wrapper
    for option in reversed(_READING):
        decorated = option(decorated)
    return decorated


def byte_count(text: str) -> int:
    match = re.fullmatch(r"(\d+) *(?:([km])i?b?)?", text.lower())
    if not match:
        raise ValueError(f"{text!r} is not a size such as 4096 or 4K.")
    return int(match[1]) << {None: 0, "k": 10, "m": 20}[match[2]]


def check_output(output: Path | None, inputs: Iterable[Path | None]) -> None:
    """Refuses, before any work is done, an output that is also an input or cannot be made."""
    if output is None:
        return
    if any(path and path.exists() and output.exists() and output.samefile(path) for path in inputs):
        raise ValueError(
            f"{output} is also an input, and would be overwritten; choose another name"
        )
    if not output.parent.is_dir():
        raise ValueError(f"{output}: there is no folder {output.parent}")
    if not os.access(output if output.exists() else output.parent, os.W_OK):
        raise ValueError(f"{output}: permission denied")
