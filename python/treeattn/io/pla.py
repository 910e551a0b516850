"""The syntax of Espresso's PLA format: from text to cubes."""

import warnings
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from treeattn.io.function import default_names

MAX_WIDTH = 65_536  # inputs, and outputs

ZERO, ONE, EITHER, NOTHING = range(4)
_INPUT_SYMBOLS = {"0": ZERO, "1": ONE, "-": EITHER, "2": EITHER}
_OUTPUT_SYMBOLS = {**_INPUT_SYMBOLS, "3": ZERO, "4": ONE, "~": NOTHING}

_TYPES = ("f", "fd", "fr", "fdr", "r", "dr")
_KEYWORDS = (".i", ".o", ".p", ".ilb", ".ob", ".type")
_MINIMISER_HINTS = (".phase", ".pair")  # they leave the function as it is
_MULTIVALUED = (".mv", ".kiss", ".label", ".symbolic", ".symbolic-output")

Header = dict[str, list[str]]


@dataclass(frozen=True)
class Cubes:
    inputs: NDArray[np.uint8]  # [C, X]: ZERO, ONE or EITHER
    outputs: NDArray[np.uint8]  # [C, V]: those, or NOTHING
    type: str  # the sets that are given: f for on, d for don't-care, r for off
    input_names: tuple[str, ...]
    output_names: tuple[str, ...]


def parse_pla(text: str) -> Cubes:
    header, body = _split(text)
    n_inputs, n_outputs = _width(header, ".i"), _width(header, ".o")
    kind = " ".join(header.get(".type", ["fd"]))
    if kind not in _TYPES:
        raise ValueError(f".type {kind} is not supported; expected one of {', '.join(_TYPES)}")
    inputs, outputs = _decode(body, n_inputs, n_outputs)
    if header.get(".p", [str(len(inputs))]) != [str(len(inputs))]:
        promised = " ".join(header[".p"])
        warnings.warn(f".p says {promised} cubes, but the file has {len(inputs)}", stacklevel=2)
    names = _names(header, ".ilb", "x", n_inputs), _names(header, ".ob", "y", n_outputs)
    return Cubes(inputs, outputs, kind, *names)


def _split(text: str) -> tuple[Header, dict[int, str]]:
    """The keywords with their words, and the cubes' symbols by line number."""
    header: Header = {}
    body: dict[int, str] = {}
    names: list[str] = []  # of an .ilb or .ob that has too few so far, and may wrap
    wanted = ""
    for number, line in enumerate(text.splitlines(), 1):
        words = line.partition("#")[0].split()
        if not words or words[0] in _MINIMISER_HINTS:
            continue
        if words[0] in (".e", ".end"):
            break
        if words[0] in _KEYWORDS:
            if header.setdefault(words[0], words[1:]) != words[1:]:
                raise ValueError(f"line {number}: {words[0]} is given twice")
            names = header[words[0]]
            wanted = "".join(header.get({".ilb": ".i", ".ob": ".o"}.get(words[0], ""), []))
        elif words[0] in _MULTIVALUED:
            raise ValueError(f"line {number}: {words[0]} is not supported, only binary functions")
        elif words[0].startswith("."):
            warnings.warn(f"line {number}: skipped the unknown keyword {words[0]}", stacklevel=2)
        elif wanted.isdecimal() and len(names) < int(wanted) and not body and not _is_cube(words):
            names += words
        elif header:  # anything earlier is a title
            body[number] = "".join(words).replace("|", "")
    return header, body


def _is_cube(words: list[str]) -> bool:
    return set("".join(words)) <= {*_OUTPUT_SYMBOLS, "|"}


def _width(header: Header, keyword: str) -> int:
    if keyword not in header:
        raise ValueError(f"the {keyword} line is missing")
    value = " ".join(header[keyword])
    if not value.isdecimal() or not 1 <= int(value) <= MAX_WIDTH:
        raise ValueError(f"{keyword} is {value!r}; expected a number from 1 to {MAX_WIDTH:,}")
    return int(value)


def _decode(body: dict[int, str], n_inputs: int, n_outputs: int) -> tuple[NDArray, NDArray]:
    """Cuts the stream of symbols into the cubes' inputs and outputs."""
    stream = "".join(body.values())
    width = n_inputs + n_outputs
    line_ends = np.cumsum([len(line) for line in body.values()])

    def refuse(position: int, cause: str) -> ValueError:
        number = list(body)[np.searchsorted(line_ends, position, side="right")]
        return ValueError(f"line {number}: {cause} (.i is {n_inputs} and .o is {n_outputs})")

    codes = np.full(128, NOTHING + 1, np.uint8)
    codes[[ord(symbol) for symbol in _OUTPUT_SYMBOLS]] = list(_OUTPUT_SYMBOLS.values())
    text = np.frombuffer(stream.encode("ascii", "replace"), np.uint8)
    symbols = codes[text]
    is_input = np.resize(np.arange(width) < n_inputs, len(text))
    foreign = is_input & ~np.isin(text, list(map(ord, _INPUT_SYMBOLS)))
    if len(stray := np.flatnonzero(foreign | (symbols > NOTHING))):
        side = "an input" if stray[0] % width < n_inputs else "an output"
        raise refuse(int(stray[0]), f"{stream[stray[0]]!r} cannot be {side}")
    # A cube may wrap, but it ends with a line. Otherwise one lost symbol would shift all the rest.
    cube_ends = np.arange(width, len(stream) + width, width)
    if len(ragged := cube_ends[~np.isin(cube_ends, line_ends)]):
        raise refuse(int(ragged[0]) - width, f"the cube does not have {width} symbols")
    cubes = symbols.reshape(-1, width)
    return cubes[:, :n_inputs], cubes[:, n_inputs:]


def _names(header: Header, keyword: str, prefix: str, count: int) -> tuple[str, ...]:
    names = tuple(header.get(keyword, ()))
    if len(names) == len(set(names)) == count:
        return names
    if names:
        warnings.warn(
            f"{keyword} has {len(set(names))} different names where {count} are needed, "
            f"so {prefix}0, {prefix}1, ... are used instead",
            stacklevel=2,
        )
    return default_names(prefix, count)
