"""The `treeattn` command. Only `fit` and `info` import torch."""

import io
import os
import sys
import warnings
from collections.abc import Sequence

import click

from treeattn.cli.commands import treeattn


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command and returns its status. Each warning, and any error, is one line."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: _say("note", str(message))
            return treeattn.main(arguments, "treeattn", standalone_mode=False) or 0
    except click.exceptions.NoArgsIsHelpError as error:
        click.echo(error.format_message())
        return error.exit_code
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "treeattn"
        _say("error", f"{error.format_message()} See '{command} --help'.")
        return error.exit_code
    except click.Abort:
        _say("error", "interrupted")
        return 130
    except Exception as error:
        if os.environ.get("TREEATTN_TRACEBACK") == "1":
            raise
        _say("error", _cause(error))
        return 1


def _cause(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror.lower()}"
    if isinstance(error, ValueError | OSError | RuntimeError):
        return str(error)
    return f"{type(error).__name__}: {error} (TREEATTN_TRACEBACK=1 shows where)"


def _say(kind: str, message: str) -> None:
    click.echo(f"treeattn: {kind}: {' '.join(message.split())}", err=True)
