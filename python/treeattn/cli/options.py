"""The kinds of argument that several commands share, and the checks on their paths."""

import os
import re
import shlex
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from treeattn.data.table import Format

INPUT = click.Path(exists=True, dir_okay=False, path_type=Path)
OUTPUT = click.Path(dir_okay=False, readable=False, path_type=Path)

_READING = [
    click.option(
        "--header/--no-header",
        default=None,
        help="Whether the first row names the columns. Without one they are column1, column2, ...",
    ),
    click.option("--delimiter", metavar="CHAR", help="What separates the cells; \\t for a tab."),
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
        type=click.Choice(["utf-8", "latin-1", "utf-16"], case_sensitive=False),
        help="The text's encoding.  [default: utf-8]",
    ),
]


@dataclass(frozen=True)
class Reading:
    """The options that say how to read a table."""

    header: bool | None
    delimiter: str | None
    decimal: str | None
    missing: tuple[str, ...]
    encoding: str | None

    def format(self) -> "Format":
        from treeattn.data.cells import Spelling, clean
        from treeattn.data.table import Format

        spelling = Spelling(self.decimal, tuple(map(clean, self.missing)))
        return Format(self.header, self.delimiter, self.encoding or "utf-8", spelling)

    def arguments(self) -> list[str]:
        """The same options again, for another command."""
        values = [("--delimiter", self.delimiter), ("--decimal", self.decimal)]
        values += [("--encoding", self.encoding), *(("--missing", text) for text in self.missing)]
        flags = {None: [], True: ["--header"], False: ["--no-header"]}[self.header]
        return flags + [f"{key}={shlex.quote(text)}" for key, text in values if text is not None]


def reads_tables(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the options of `Reading`, and passes them on as the argument `reading`."""

    @wraps(command)
    def wrapper(**given: Any) -> None:
        reading = Reading(**{name: given.pop(name) for name in Reading.__annotations__})
        command(reading=reading, **given)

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
    if any(path and output.exists() and output.samefile(path) for path in inputs):
        raise ValueError(
            f"{output} is also an input, and would be overwritten; choose another name"
        )
    if not output.parent.is_dir():
        raise ValueError(f"{output}: there is no folder {output.parent}")
    if not os.access(output if output.exists() else output.parent, os.W_OK):
        raise ValueError(f"{output}: permission denied")
