"""The model file, which is the names and labels in front of the model's bytes, and safe writing."""

import dataclasses
import json
import math
import os
import shutil
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from treeattn import _engine
from treeattn.model.schema import Schema, Sensor, plain_columns
from treeattn.table.columns import Column
from treeattn.table.frames import MAX_COLUMNS
from treeattn.table.values import Reading

StrPath = str | os.PathLike[str]

_MAGIC = b"TAM"
_VERSION = 2  # version 1 lacks the fields that have defaults
_PREFIX = struct.Struct("<3sBIII")  # magic, version, the two lengths, the checksum of the rest


@contextmanager
def open_atomically(path: StrPath) -> Iterator[BinaryIO]:
    """A binary file that replaces `path` only when the block ends without an error."""
    if os.path.exists(path) and not os.path.isfile(path):  # a pipe or device must not be replaced
        with open(path, "wb") as file:
            yield file
        return
    target = Path(path).resolve()
    draft = target.with_name(f".treeattn-{os.urandom(8).hex()}.tmp")
    try:
        with open(draft, "xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    except OSError as error:
        if error.filename in (None, str(draft)) and error.strerror:  # a failed write has no name
            error.filename = os.fspath(path)
        raise
    finally:
        draft.unlink(missing_ok=True)


def write_atomically(path: StrPath, content: bytes) -> None:
    """Writes a whole file. After an error or an interrupt, the earlier file is intact."""
    with open_atomically(path) as file:
        file.write(content)


def pack(model: bytes, schema: Schema) -> bytes:
    fields = dataclasses.asdict(
        dataclasses.replace(schema, columns=()) if schema.sensor else schema
    )
    fields["columns"] = [{k: v for k, v in c.items() if v is not None} for c in fields["columns"]]
    names = json.dumps(fields, separators=(",", ":"), default=_plain).encode()
    body = names + model
    return _PREFIX.pack(_MAGIC, _VERSION, len(names), len(model), zlib.crc32(body)) + body


def unpack(content: bytes) -> tuple[bytes, Schema | None]:
    """The model's bytes and schema. Content of another kind is passed on as bare model bytes."""
    if not content.startswith(_MAGIC):
        return content, None
    if len(content) < _PREFIX.size:
        raise ValueError("the file is truncated")
    _, version, n_names, n_model, checksum = _PREFIX.unpack_from(content)
    if not 1 <= version <= _VERSION:
        raise ValueError(f"the file's format version is {version}; a newer treeattn may read it")
    body = content[_PREFIX.size :]
    if len(body) < n_names + n_model:
        raise ValueError("the file is truncated or altered: it ends before its contents do")
    if len(body) > n_names + n_model or zlib.crc32(body) != checksum:
        raise ValueError("the file's length or checksum is wrong: it was altered")
    try:
        return body[n_names:], _schema(json.loads(body[:n_names]))
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError("the file's names and labels are malformed") from error


def _plain(value: object) -> object:
    if not hasattr(value, "item"):
        raise ValueError(f"cannot save the label {value!r}: use strings, numbers or booleans")
    return value.item()


def _schema(fields: dict) -> Schema:
    def labels(values: list | None) -> tuple | None:
        if values is not None and not all(isinstance(v, str | int | float) for v in values):
            raise TypeError("a label is not a string, number or boolean")
        return None if values is None else tuple(values)

    def typed(kind: type, given: dict) -> Any:
        return kind(**{key: types[key](value) for key, value in given.items() if value is not None})

    texts = dict.fromkeys(["name", "unit", "date_order", "delimiter", "encoding", "decimal"], str)
    types: dict = texts | {"offset": float, "median": float, "header": bool}
    types |= {"categories": labels, "missing": lambda marks: tuple(map(str, marks))}
    types |= dict.fromkeys(["kind", "group", "clock"], str) | {"is_image": bool, "hop": int}
    types |= {"channels": types["missing"]}
    shape = fields.get("shape") and tuple(map(int, fields["shape"]))
    sensor = fields.get("sensor") and typed(Sensor, fields["sensor"])
    columns = tuple(typed(Column, column) for column in fields["columns"])
    return Schema(
        columns=plain_columns(min(math.prod(shape or ()), MAX_COLUMNS)) if sensor else columns,
        outputs=tuple(map(str, fields["outputs"])),
        labels=labels(fields["labels"]),
        named=bool(fields["named"]),
        beliefs=bool(fields["beliefs"]),
        shape=shape,
        sensor=sensor,
        reading=typed(Reading, fields.get("reading", {})),
    )


def get_include() -> str:
    """The folder to put on the include path for `#include <treeattn/model.h>`."""
    return str(Path(_engine.__file__).parent / "include")
