"""A model as one self-contained C99 header."""

import re
import textwrap
import unicodedata
import zlib
from collections.abc import Iterator, Sequence

import numpy as np

from treeattn.model.export.c import compact, outputs, stream, unrolled
from treeattn.model.export.c.code import Code, block
from treeattn.model.export.c.stages import scores_body
from treeattn.model.export.c.values import FLOATS, Values
from treeattn.model.forest import Task
from treeattn.model.schema import Schema
from treeattn.model.stages import Network

INPUTS = ("float", "int16", "int8", "uint8")

_TEMPLATE = """\
// A treeattn model, in C99 or C++11. Its functions use no heap and keep no state.
//
// Each file that includes this and calls them has its own copy. For one copy in all, define
// {NAME}_EXTERN in those files, and {NAME}_IMPLEMENTATION in one; or compile this file itself.
//
{layout}
#ifndef TREEATTN_EXPORT_{NAME}_{digest}_H_
#define TREEATTN_EXPORT_{NAME}_{digest}_H_

#include <stdint.h>
{portability}
{constants}

#if defined(__INCLUDE_LEVEL__) && !defined({NAME}_IMPLEMENTATION)
#if __INCLUDE_LEVEL__ == 0
#define {NAME}_IMPLEMENTATION
#endif
#endif
#if defined({NAME}_IMPLEMENTATION) || defined({NAME}_EXTERN)
#define {NAME}_API TREEATTN_LINKAGE
#else
#define {NAME}_API TREEATTN_INLINE
#endif

{declarations}

#if defined({NAME}_IMPLEMENTATION) || !defined({NAME}_EXTERN)

{definitions}

#endif
#endif  // TREEATTN_EXPORT_{NAME}_{digest}_H_
"""
_PORTABILITY = """
#ifndef TREEATTN_FLASH
#ifdef __AVR__
#include <avr/pgmspace.h>
#define TREEATTN_FLASH PROGMEM
#define TREEATTN_READ8(type, x) ((type)pgm_read_byte(&(x)))
#define TREEATTN_READ16(type, x) ((type)pgm_read_word(&(x)))
#define TREEATTN_READ32(type, x) ((type)pgm_read_dword(&(x)))
#else
#define TREEATTN_FLASH
#define TREEATTN_READ8(type, x) (x)
#define TREEATTN_READ16(type, x) (x)
#define TREEATTN_READ32(type, x) (x)
#endif
#if defined(__GNUC__) || defined(__clang__)
#define TREEATTN_COPY __builtin_memcpy
#define TREEATTN_INLINE __attribute__((unused)) static inline
#define TREEATTN_APART __attribute__((unused, noinline)) static
#define TREEATTN_SMALL __attribute__((unused, noinline, cold)) static
#else
#include <string.h>
#define TREEATTN_COPY memcpy
#define TREEATTN_INLINE static inline
#define TREEATTN_APART static
#define TREEATTN_SMALL static
#endif
#ifdef __cplusplus
#define TREEATTN_LINKAGE extern "C"
#else
#define TREEATTN_LINKAGE extern
#endif
#endif
"""


def to_header(stem: str, network: Network, schema: Schema, unroll: bool, input: str | None) -> str:
    """The header's text. Its names start with the file's `stem`, made into an identifier."""
    name = _identifier(stem).lower()
    name = name if name[:1].isalpha() else f"model_{name}".rstrip("_")
    code, values, labels = Code(), row_values(input, schema), _labels(network, schema)
    form = (unrolled if unroll else compact).forest_function
    signature = f"void @scores(const {values.kind}* row, int32_t* scores)"
    body = scores_body(code, network, values, form)
    functions = [outputs.Function("Writes the row's _N_OUTPUTS integer scores.", signature, body)]
    functions += outputs.answers(code, network, values.kind)
    sensor = schema.sensor
    if hop := sensor and not sensor.is_image and sensor.pace(network.shape.width):
        functions += stream.functions(name, values.kind)
    if labels:
        listed = block("static const char* const labels[] =", (f"{_literal(x)}," for x in labels))
        note, signature = "A class's label, in UTF-8.", "const char* @label(int index)"
        functions.append(outputs.Function(note, signature, [f"{listed};", "return labels[index];"]))

    api = f"{name.upper()}_API"
    declarations = (f"// {note}\n{api} {signature};" for note, signature, _ in functions)
    definitions = [
        str(code),
        *(block(f"{api} {signature}", body) for _, signature, body in functions),
    ]
    text = "\n\n".join(definitions).replace("@", f"{name}_")
    constants = _constants(name.upper(), network, schema, labels, values)
    if hop:
        constants += "\n\n" + stream.state(name, hop, values.kind)
    return _TEMPLATE.format(
        NAME=name.upper(),
        layout=textwrap.fill(
            _layout(name.upper(), schema, values),
            100,
            initial_indent="// ",
            subsequent_indent="// ",
        ),
        digest=f"{zlib.crc32((constants + text).encode()):08X}",
        portability=_PORTABILITY,
        constants=constants,
        declarations="\n\n".join(declarations).replace("@", f"{name}_"),
        definitions=text,
    )


def row_values(input: str | None, schema: Schema) -> Values:
    input = input or (schema.sensor.kind if schema.sensor else "float")
    if input not in INPUTS:
        raise ValueError(f"input must be one of {INPUTS}, but is {input!r}")
    if input == "float":
        return FLOATS
    limits = np.iinfo(input)
    for column in schema.columns:
        if len(column.categories or ()) > limits.max + 1:
            raise ValueError(f"{input} cannot hold the categories of the column {column.name!r}")
        if column.offset:
            raise ValueError(f"{input} cannot hold the large numbers of the column {column.name!r}")
    whole = (int(mark) for mark in schema.reading.missing_numbers if mark % 1 == 0)
    marks = tuple(mark for mark in whole if limits.min <= mark <= limits.max)
    return Values(f"{input}_t", of_floats=False, may_miss=bool(marks), marks=marks)


def _layout(prefix: str, schema: Schema, values: Values) -> str:
    if schema.shape is not None and not schema.named:
        order = "each place's channels in turn" if schema.sensor else "in torch's order"
        return f"A row is the {prefix}_N_COLUMNS values of a whole signal or image, {order}."
    missing = "Pass a missing value or an unknown category as NAN."
    return (
        f"A row is {prefix}_N_COLUMNS values, in the order of the {prefix}_COLUMN_ constants. Pass "
        f"a category as its {prefix}_CATEGORY_ constant. "
        + (missing if values.of_floats else "Pass an unknown one as any other number.")
    )


def _labels(network: Network, schema: Schema) -> list[str]:
    if network.task is not Task.CLASSES:
        return []
    return [str(label) for label in schema.labels or range(max(len(network.unit), 2))]


def _constants(
    prefix: str, network: Network, schema: Schema, labels: list[str], values: Values
) -> str:
    sizes = f"{prefix}_N_COLUMNS = {network.shape.size}, {prefix}_N_OUTPUTS = {len(network.unit)}"
    sizes += f", {prefix}_N_CLASSES = {len(labels)}" if labels else ""
    if network.task is Task.VALUES:
        sizes += f", {prefix}_DECIMALS = {outputs.decimals(network)}"
    groups = [(f"{prefix}_COLUMN", [column.name for column in schema.columns])]
    if (sensor := schema.sensor) is not None:
        height, width, channels = network.shape
        axes = {"HEIGHT": height, "WIDTH": width} if sensor.is_image else {"N_SAMPLES": width}
        sizes += "".join(
            f", {prefix}_{k} = {n}" for k, n in (axes | {"N_CHANNELS": channels}).items()
        )
        groups = [(f"{prefix}_CHANNEL", list(sensor.channels))]
    groups += [
        (f"{prefix}_CATEGORY_{_identifier(column.name)}", list(map(str, column.categories)))
        for column in schema.columns
        if column.categories
    ]
    groups.append(
        (f"{prefix}_CLASS", labels) if labels else (f"{prefix}_OUTPUT", [*schema.outputs])
    )
    taken: set[str] = set()
    enums = [_enum(*group, taken) for group in groups if group[1]]
    preparation = _preparation(prefix, schema, taken) if values.of_floats else ()
    return "\n\n".join([f"enum {{ {sizes} }};", *enums, *preparation])


def _preparation(prefix: str, schema: Schema, taken: set[str]) -> Iterator[str]:
    """What the caller must do to a row, as Python's `to_rows` does."""
    if marks := schema.reading.missing_numbers:
        yield f"// In training, these marked a missing value, so pass NAN for them: {marks}"
    for at, column in enumerate(schema.columns):
        if column.offset:
            constant = _constant(f"{prefix}_OFFSET", column.name, at, taken)
            whole = column.offset % 1 == 0 and abs(column.offset) < 2**63
            yield (
                f"// Subtract this from {_comment(column.name)} before it becomes a float, which "
                f"would merge its values.\n#define {constant} "
                f"({int(column.offset) if whole else column.offset!r})"
            )


def _constant(prefix: str, name: str, index: int, taken: set[str]) -> str:
    constant = _identifier(f"{prefix}_{_identifier(name) or index}").upper()
    while constant in taken:
        constant += f"_{index}"
    taken.add(constant)
    return constant


def _enum(prefix: str, names: Sequence[str], taken: set[str]) -> str:
    lines = [
        f"  {_constant(prefix, name, index, taken)} = {index},  // {_comment(name)}\n"
        for index, name in enumerate(names)
    ]
    return f"enum {{\n{''.join(lines)}}};"


def _identifier(text: str) -> str:
    letters = unicodedata.normalize("NFKD", text.casefold()).encode("ascii", "ignore").decode()
    return "_".join(re.findall("[A-Za-z0-9]+", letters))


def _literal(text: str) -> str:
    """A C string of plain ASCII."""
    data = text.encode("utf-8", "replace")
    safe = (chr(b) if 32 <= b < 127 and b not in b'"\\?@' else f"\\{b:03o}" for b in data)
    return f'"{"".join(safe)}"'


def _comment(text: str) -> str:
    """Letters of any script stay readable. Nothing can end the line, or change its direction."""
    plain = (c if c.isprintable() and not c.isascii() else _literal(c)[1:-1] for c in text)
    return f'"{"".join(plain)}"'
