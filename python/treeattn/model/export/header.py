"""A model as one self-contained C++17 header, whose functions C can call."""

import re
import textwrap
import unicodedata
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from treeattn import _engine
from treeattn.model.export.unroll import to_code
from treeattn.model.forest import Task
from treeattn.model.schema import Schema
from treeattn.model.stages import Network

_TEMPLATE = """\
// A treeattn model. Include this file from any number of C and C++ files; at least one must be
// C++17, which defines the functions. They use no heap and keep no state.
//
// A row is {NAME}_N_COLUMNS floats, in the order of the {NAME}_COLUMN_ constants. Pass a category
// as its {NAME}_CATEGORY_ constant, and a missing value or an unknown category as NAN.
#ifndef TREEATTN_EXPORT_{NAME}_{digest}_H_
#define TREEATTN_EXPORT_{NAME}_{digest}_H_

#include <stdint.h>

{constants}

#ifdef __cplusplus
extern "C" {{
#endif

{declarations}

#ifdef __cplusplus
}}

{runtime}
// The loader merges equally named data even across dlopen'd libraries, so the name has a digest.
namespace treeattn_{name} {{
inline namespace digest_{digest} {{

inline constexpr uint8_t bytes[] = {{
{data}
}};
inline constexpr treeattn::Model model = treeattn::Model::trusted(bytes, sizeof bytes);
{labels}{unrolled}
}}  // namespace digest_{digest}
}}  // namespace treeattn_{name}

// The linker would silently merge two models exported under one name. This makes it refuse.
#if defined(__ELF__)
__asm__(".ifndef {name}_{digest}\\n"
        ".pushsection .rodata.{name}_{digest},\\"aG\\",%progbits,{name}_{digest},comdat\\n"
        ".globl {name}_names_two_different_models\\n"
        "{name}_{digest}:\\n{name}_names_two_different_models:\\n.popsection\\n.endif");
#endif

// `used` keeps a copy for callers in C, and `flatten` lets the model's layout fold into the code.
{definitions}

#endif  // __cplusplus
#endif  // TREEATTN_EXPORT_{NAME}_{digest}_H_
"""

# Each function is its comment, its signature and its body.
_SCORES = (
    "Writes the row's {NAME}_N_OUTPUTS integer scores.",
    "void {name}_scores(const float* row, int32_t* scores)",
)
_IN_PLACE = "int32_t scratch[{model}.n_scratch + 1];\n{model}.score(row, scores, scratch);"
_UNROLLED = "treeattn_{name}::score(row, scores);"
_VALUE = (
    "One score as a real number: a regression's value, or the logit of a class or bit.",
    "double {name}_value(const int32_t* scores, int output)",
    "return {model}.value(scores, static_cast<uint32_t>(output));",
)
_SCORED = "int32_t scores[{NAME}_N_OUTPUTS];\n{name}_scores(row, scores);\n"
_EACH = "for (int v = 0; v < {NAME}_N_OUTPUTS; ++v) "
_PREDICT = {
    Task.CLASSES: (
        "The row's class, as a {NAME}_CLASS_ constant.",
        "int {name}_predict(const float* row)",
        _SCORED + "return static_cast<int>({model}.best_class(scores));",
    ),
    Task.BITS: (
        "Writes the row's {NAME}_N_OUTPUTS bits, each as 0 or 1.",
        "void {name}_predict(const float* row, uint8_t* bits)",
        _SCORED + _EACH + "bits[v] = scores[v] > 0;",
    ),
    Task.VALUES: (
        "Writes the row's {NAME}_N_OUTPUTS values.",
        "void {name}_predict(const float* row, double* values)",
        _SCORED + _EACH + "values[v] = {name}_value(scores, v);",
    ),
}
_LABEL = (
    "A class's label, in UTF-8.",
    "const char* {name}_label(int index)",
    "return treeattn_{name}::labels[index];",
)


def get_include() -> str:
    """The folder to put on the include path for `#include <treeattn/model.h>`."""
    return str(Path(_engine.__file__).parent / "include")


def to_header(stem: str, data: bytes, network: Network, schema: Schema, unroll: bool) -> str:
    """The header's text. Its names start with the file's `stem`, made into an identifier."""
    name = _identifier(stem).lower()
    name = name if name[:1].isalpha() else f"model_{name}".rstrip("_")
    if unroll and network.forest is None:
        raise ValueError("only a model that is one forest can be unrolled")
    labels = _labels(network, schema)
    words = {
        "name": name,
        "NAME": name.upper(),
        "model": f"treeattn_{name}::model",
    }
    scores = (*_SCORES, _UNROLLED if unroll else _IN_PLACE)
    templates = [scores, _VALUE, _PREDICT[network.task], *([_LABEL] if labels else [])]
    functions = [[part.format(**words) for part in template] for template in templates]
    listed = "".join(f"    {_literal(label)},\n" for label in labels)
    return _TEMPLATE.format(
        **words,
        labels=f"inline constexpr const char* labels[] = {{\n{listed}}};\n" if labels else "",
        constants=_constants(name.upper(), network, schema, labels),
        declarations="\n\n".join(f"// {note}\n{signature};" for note, signature, _ in functions),
        runtime=_runtime(),
        digest=f"{zlib.crc32(data[:-4] + repr(schema).encode()):08X}",
        unrolled=f"\n{to_code(network.forest)}" if unroll and network.forest else "",
        data="\n".join(
            "    " + ", ".join(map(str, data[at : at + 19])) + "," for at in range(0, len(data), 19)
        ),
        definitions="\n\n".join(
            f'extern "C" __attribute__((used, flatten)) inline {signature} {{\n'
            f"{textwrap.indent(body, '  ')}\n}}"
            for _, signature, body in functions
        ),
    )


def _labels(network: Network, schema: Schema) -> list[str]:
    if network.task is not Task.CLASSES:
        return []
    return [str(label) for label in schema.labels or range(max(len(network.unit), 2))]


def _runtime() -> str:
    folder = Path(get_include(), "treeattn")
    names = ("packed.h", "linear.h", "trees.h", "stage.h", "model.h")
    text = "\n".join((folder / name).read_text("utf-8") for name in names)
    return re.sub('#include "treeattn/.*\n\n', "", text)


def _constants(prefix: str, network: Network, schema: Schema, labels: list[str]) -> str:
    sizes = f"{prefix}_N_COLUMNS = {network.shape.size}, {prefix}_N_OUTPUTS = {len(network.unit)}"
    sizes += f", {prefix}_N_CLASSES = {len(labels)}" if labels else ""
    groups = [(f"{prefix}_COLUMN", [column.name for column in schema.columns])]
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
    return "\n\n".join([f"enum {{ {sizes} }};", *enums, *_preparation(prefix, schema, taken)])


def _preparation(prefix: str, schema: Schema, taken: set[str]) -> Iterator[str]:
    """What the caller must do to a row, as Python's `to_rows` does."""
    if marks := schema.reading.missing_numbers:
        yield f"// In training, these marked a missing value, so pass NAN for them: {marks}"
    for at, column in enumerate(schema.columns):
        if column.offset:
            constant = _constant(f"{prefix}_OFFSET", column.name, at, taken)
            whole = column.offset % 1 == 0 and abs(column.offset) < 2**63
            yield (
                f"// Subtract this from {_literal(column.name)} before it becomes a float, which "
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
        f"  {_constant(prefix, name, index, taken)} = {index},  // {_literal(name)}\n"
        for index, name in enumerate(names)
    ]
    return f"enum {{\n{''.join(lines)}}};"


def _identifier(text: str) -> str:
    letters = unicodedata.normalize("NFKD", text.casefold()).encode("ascii", "ignore").decode()
    return "_".join(re.findall("[A-Za-z0-9]+", letters))


def _literal(text: str) -> str:
    """A C string of plain ASCII, which is also safe in a comment."""
    data = text.encode("utf-8", "replace")
    safe = (chr(b) if 32 <= b < 127 and b not in b'"\\?' else f"\\{b:03o}" for b in data)
    return f'"{"".join(safe)}"'
