"""A run's state in a file, from which it goes on to the very same result."""

import io
import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch

from treeattn.model import write_atomically

FORMAT = "treeattn checkpoint"
VERSION = 1


def save(path: Path, settings: dict[str, Any], state: dict[str, Any]) -> None:
    """If this fails or is interrupted, the earlier checkpoint is intact."""
    content = io.BytesIO()  # torch.save would hide the cause of a failed write
    torch.save({"format": FORMAT, "version": VERSION, "settings": settings, **state}, content)
    write_atomically(path, content.getvalue())


def load(path: Path, settings: dict[str, Any]) -> dict[str, Any] | None:
    """The state saved under these settings, or None if there is no file. It runs no code."""
    if not path.exists():
        return None
    advice = "name another file, or delete this one to start again"
    foreign = ValueError(f"{path} is not a treeattn checkpoint, or is damaged; {advice}")
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip() is not None:
                raise foreign
        saved = torch.load(path, map_location="cpu", weights_only=True)
    except (zipfile.BadZipFile, pickle.UnpicklingError, RuntimeError, EOFError) as error:
        raise foreign from error
    if not isinstance(saved, dict) or saved.get("format") != FORMAT:
        raise foreign
    if saved["version"] != VERSION:
        raise ValueError(
            f"{path} has the format version {saved['version']}, but this treeattn reads {VERSION}"
        )
    if others := [name for name, value in settings.items() if saved["settings"][name] != value]:
        raise ValueError(f"{path} is from a run that differs in: {', '.join(others)}; {advice}")
    return saved
