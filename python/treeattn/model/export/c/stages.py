"""A model's stages as C functions.

Each stage has a function that gives its values at one position. The stage after it calls that, and
keeps only what it needs: a Linear its one-byte levels, and pooling most often nothing.
"""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from treeattn.model.export.c import filters, linear, sliced
from treeattn.model.export.c.code import Code, block, loop
from treeattn.model.export.c.lowering import Lowered, lower
from treeattn.model.export.c.values import PASSED, Values
from treeattn.model.export.c.windows import Taps
from treeattn.model.filters import Filters
from treeattn.model.forest import Forest, Linear
from treeattn.model.stages import Network, Pool, Shape

Form = Callable[[Code, str, Lowered], str]  # writes a forest's function

_MOST_RECOMPUTED = 1.25  # times that pooling may ask for a position, on average, and keep no map


class Map(NamedTuple):
    """An array with all of a stage's values, which `setup` makes."""

    setup: list[str]
    name: str
    values: Values
    steps: tuple[int, int]  # from one place to the next, and from one channel


class Source(NamedTuple):
    """After `setup`, `function(array, py, px, out)` writes a stage's values at a position."""

    setup: list[str]
    array: str
    kind: str  # of the array's elements
    function: str


def scores_body(code: Code, network: Network, values: Values, form: Form) -> list[str]:
    """Statements that compute `scores` from `row`."""
    if (forest := network.forest) is not None:
        lowered = lower(forest, values, np.arange(forest.n_columns))
        return [f"{form(code, 's0', lowered)}(row, scores);"]
    return Writer(code, network, values, form).body()


class Writer:
    def __init__(self, code: Code, network: Network, values: Values, form: Form) -> None:
        self.code, self.network, self.form = code, network, form
        self.stages, self.sources, self.shapes = zip(*network.sources(), strict=True)
        self.readers = Counter(self.sources)
        height, width, channels = network.shape
        steps = (1, height * width) if network.planar else (channels, 1)
        self.maps: dict[int | None, Map] = {None: Map([], "row", values, steps)}
        self.slices: dict[int, sliced.Slices] = {}  # by the stage of trees

    def body(self) -> list[str]:
        """A stage that several read is kept for all of them."""
        body = [loop("v", len(self.network.unit), ["scores[v] = 0;"])]
        for index, stage in enumerate(self.stages):
            if stage.adds:
                places = self._target(index).size // self._target(index).channels
                store = f"scores[c * {places} + place] += out[c];"
                body.append(block("", self._each_position(index, store)).lstrip())
            elif self.readers[index] > 1:
                kept = self._map(index)
                body += kept.setup
                self.maps[index] = kept._replace(setup=[])
        return body

    def _target(self, index: int) -> Shape:
        return self.stages[index].target(self.shapes[index])

    def _taps(self, index: int) -> Taps:
        return Taps(self.stages[index].axes(self.shapes[index]), self.shapes[index])

    def _each_position(self, index: int, each_channel: str = "", then: str = "") -> list[str]:
        """The statements see the stage's values as `out`, and their `place`."""
        source, (height, width, channels) = self._source(index), self._target(index)
        each = [f"int32_t out[{channels}];", f"const int place = py * {width} + px;"]
        each.append(f"{source.function}({source.array}, py, px, out);")
        each.append(then or loop("c", channels, [each_channel]))
        self.code.stack_bytes += 4 * channels
        return [*source.setup, loop("py", height, [loop("px", width, each)])]

    def _array(self, kind: str, name: str, size: int) -> str:
        self.code.stack_bytes += size * np.dtype(kind).itemsize
        return f"{kind}_t {name}[{max(size, 1)}];"

    def _map(self, index: int | None) -> Map:
        if index is None or index in self.maps:
            return self.maps[index]
        name, (_, _, channels) = f"map{index}", self._target(index)
        fill = self._each_position(index, f"{name}[place * {channels} + c] = out[c];")
        setup = [self._array("int32", name, self._target(index).size), block("", fill).lstrip()]
        return Map(setup, name, PASSED, (channels, 1))

    def _converted(
        self, index: int, kind: str, width: int, convert: Callable[[Values, np.ndarray], str]
    ) -> list[str]:
        """Fills `in<index>` with `width` numbers for each place of a stage's source, and has room
        for one more place. `convert` gives the function for one place."""
        source, name, taps = self.sources[index], f"in{index}", self._taps(index)
        channels, to = np.arange(taps.shape.channels), f"{name} + place * {width}"
        if (kept := self.maps.get(source)) is not None:
            function = convert(kept.values, channels * kept.steps[1])
            call = f"{function}({kept.name} + place * {kept.steps[0]}, {to});"
            fill = loop("place", taps.places, [call])
        else:
            call = f"{convert(PASSED, channels)}(out, {to});"
            fill = block("", self._each_position(source, then=call)).lstrip()
        return [self._array(kind, name, (taps.places + taps.padded) * width), fill]

    def _function(
        self, index: int, setup: list[str], array: str, kind: str, body: list[str]
    ) -> Source:
        parameters = f"const {kind}* from, int py, int px, int32_t* out"
        body = [*body, "(void)py, (void)px;"]
        return Source(
            setup, array, kind, self.code.function(f"s{index}", parameters, body, "APART")
        )

    def _source(self, index: int) -> Source:
        operation = self.stages[index].operation
        if isinstance(operation, Pool):
            return self._sliced(index) or self._pool(index, operation)
        if isinstance(operation, Linear):
            return self._linear(index, operation)
        if isinstance(operation, Filters):
            samples = self._samples(index, operation)
            body = filters.body(self.code, f"s{index}", operation, self._taps(index), samples.steps)
            return self._function(index, samples.setup, samples.name, samples.values.kind, body)
        return self._trees(index, operation)

    def _linear(self, index: int, operation: Linear) -> Source:
        code, name, taps, inputs = self.code, f"s{index}", self._taps(index), len(operation.columns)
        setup = self._converted(
            index, "int8", inputs, lambda *given: linear.levels(code, name, operation, *given)
        )
        if taps.padded:
            fill = code.table(f"{name}_fill", operation.fill)("i")
            setup.append(
                loop("i", inputs, [f"in{index}[{taps.places * inputs} + i] = (int8_t){fill};"])
            )
        sums = linear.sums(code, name, operation)
        body = [f"{sums}(from, out);"]
        if self.stages[index].window is not None:
            copy = loop("i", inputs, [f"*next++ = from[place * {inputs} + i];"])
            body = [self._array("int8", "window", taps.count * inputs), "int8_t* next = window;"]
            body += [taps.each([copy]), f"{sums}(window, out);"]
        return self._function(index, setup, f"in{index}", "int8_t", body)

    def _samples(self, index: int, operation: Filters) -> Map:
        """Whole numbers that need no change are read where they are."""
        kept, channels = self.maps.get(self.sources[index]), len(operation.offset)
        plain = not (operation.exponent.any() or operation.offset.any())
        if (
            kept
            and plain
            and kept.values.kind not in ("float", "int32_t")
            and not kept.values.marks
        ):
            return kept
        setup = self._converted(
            index,
            "int16",
            channels,
            lambda *given: filters.samples(self.code, f"s{index}", operation, *given),
        )
        return Map(setup, f"in{index}", Values("int16_t", False, False), (channels, 1))

    def _trees(self, index: int, forest: Forest) -> Source:
        code, name, taps = self.code, f"s{index}", self._taps(index)
        setup, array, values, (place_step, channel_step) = self._map(self.sources[index])
        if self.stages[index].window is None:
            place, channel = np.divmod(np.arange(forest.n_columns), taps.shape.channels)
            lowered = lower(forest, values, place * place_step + channel * channel_step)
            body = [f"{self.form(code, name, lowered)}(from, out);"]
        else:
            key = values.key(code, f"from[place * {place_step} + c * {channel_step}]")
            key = f"place == {taps.places} ? INT32_MIN : {key}" if taps.padded else key
            lowered = lower(forest, values.gathered(taps.padded), np.arange(forest.n_columns))
            body = [self._array("int32", "window", forest.n_columns), "int32_t* next = window;"]
            body.append(taps.each([loop("c", taps.shape.channels, [f"*next++ = {key};"])]))
            body.append(f"{self.form(code, name, lowered)}(window, out);")
        return self._function(index, setup, array, values.kind, body)

    def _pool(self, index: int, kind: Pool) -> Source:
        before, taps = self.sources[index], self._taps(index)
        channels = taps.shape.channels
        if before in self.maps or taps.reads > _MOST_RECOMPUTED * taps.places:
            kept = self._map(before)
            source = Source(kept.setup, kept.name, "int32_t", "")
            read = [f"const int32_t* in = from + place * {channels};"]
        else:
            source = self._source(before)
            read = [self._array("int32", "in", channels), "(void)place;"]
            read.append(f"{source.function}(from, (int)y, (int)x, in);")
        merge = "if (count == 0 || in[c] > out[c]) out[c] =" if kind is Pool.MAX else "out[c] +="
        tap = [f"if (place == {taps.places}) continue;"] * taps.padded
        body = ["int32_t count = 0;", loop("c", channels, ["out[c] = 0;"])]
        body.append(taps.each([*tap, *read, loop("c", channels, [f"{merge} in[c];"]), "++count;"]))
        return self._function(index, *source[:3], [*body, _divided(kind, channels)])

    def _sliced(self, index: int) -> Source | None:
        """Pooled trees along a signal, and any boxes before them, as one function."""
        trees, pool = self.sources[index], self._taps(index)
        kind, forest = self.stages[index].operation, self.stages[trees].operation
        if kind is Pool.MAX or trees in self.maps or not isinstance(forest, Forest):
            return None
        before = self.sources[trees]
        bank = None if before in self.maps else self.stages[before].operation
        values = self.maps[before].values if before in self.maps else PASSED
        if (slices := sliced.plan(forest, values, self._taps(trees), pool)) is None:
            return None
        if isinstance(bank, Filters) and sliced.takes(bank, self._taps(before)):
            kept = self._samples(before, bank)
            slices = slices._replace(boxes=(bank, self._taps(before)))
        else:
            kept = self._map(before)
        self.slices[trees] = slices
        body = sliced.body(self.code, f"s{trees}", slices, kept.values, kept.steps)
        body.append(_divided(kind, len(forest.bias)))
        return self._function(index, kept.setup, kept.name, kept.values.kind, body)


def _divided(kind: Pool, channels: int) -> str:
    if kind is Pool.MEAN:
        return loop("c", channels, ["if (count > 0) out[c] /= count;"])
    return "(void)count;"
