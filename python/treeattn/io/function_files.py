"""Reads Boolean functions from `.pla` and `.truth` files, gzipped or not."""

import gzip
import os
import zlib
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from treeattn.io.cubes import to_function
from treeattn.io.function import BooleanFunction, all_rows, default_names
from treeattn.io.pla import parse_pla

FilePath = str | os.PathLike[str]


def is_function_file(path: FilePath) -> bool:
    return _suffix(path) in (".pla", ".truth")


def read_function(paths: FilePath | Iterable[FilePath]) -> BooleanFunction:
    """Reads one file, or joins the samples of one function from several."""
    files = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    if not files:
        raise ValueError("no file was given")
    parts = [_read(path) for path in files]
    if len(parts) == 1:
        return parts[0]
    first = next((part for part in parts if part.named), parts[0])
    for path, part in zip(files, parts, strict=True):
        first.check_matches(part, str(path))
        if part.complete and len(part) == 2 ** part.shape[0]:
            raise ValueError(f"{path} gives a whole function, so no other file can be added to it")
    return replace(
        first,
        inputs=np.concatenate([part.inputs for part in parts]),
        outputs=np.concatenate([part.outputs for part in parts]),
        care=np.concatenate([part.care for part in parts]),
        specified=all(part.specified for part in parts),
    )


def _suffix(path: FilePath) -> str:
    return Path(str(path).lower().removesuffix(".gz")).suffix


def _read(path: FilePath) -> BooleanFunction:
    if not is_function_file(path):
        raise ValueError(f"{path}: expected a name that ends in .pla or .truth, or either with .gz")
    opener = gzip.open if str(path).lower().endswith(".gz") else open
    try:
        with opener(path, "rt", encoding="utf-8-sig") as file:
            text = file.read()
        return to_function(parse_pla(text)) if _suffix(path) == ".pla" else _parse_truth(text)
    except (ValueError, EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{path}: {error}") from error


def _parse_truth(text: str) -> BooleanFunction:
    """One line for each output, with the last row first."""
    lines = text.split()
    if not lines:
        raise ValueError("the file is empty")
    size = len(lines[0])
    if size < 2 or size.bit_count() != 1:
        raise ValueError(f"output 0 has {size} characters; expected 2, 4, 8 or another power of 2")
    for index, line in enumerate(lines):
        if len(line) != size:
            raise ValueError(f"output {index} has {len(line)} characters, but output 0 has {size}")
        if stray := line.strip("01"):
            raise ValueError(f"output {index} holds {stray[0]!r}; expected only 0 and 1")
    symbols = np.frombuffer("".join(lines).encode(), np.uint8).reshape(len(lines), size)
    outputs = np.ascontiguousarray(symbols.T[::-1] == ord("1"))
    n_inputs = size.bit_length() - 1
    names = default_names("x", n_inputs), default_names("y", len(lines))
    return BooleanFunction(all_rows(n_inputs), outputs, np.ones_like(outputs), *names)
