"""A model's stages as C functions, and the one that runs them in turn."""

from collections.abc import Callable

import numpy as np

from treeattn.model.export.c import linear
from treeattn.model.export.c.code import Code, loop
from treeattn.model.export.c.lowering import Lowered, lower
from treeattn.model.export.c.values import PASSED, Values
from treeattn.model.forest import Forest, Linear
from treeattn.model.stages import Axis, Network, Pool, Shape, Stage

Form = Callable[[Code, str, Lowered], str]  # writes a forest's function


def scores_body(code: Code, network: Network, values: Values, form: Form) -> list[str]:
    """Statements that compute `scores` from `row`."""
    if (forest := network.forest) is not None:
        lowered = lower(forest, values, np.arange(forest.n_columns))
        return [f"{form(code, 's0', lowered)}(row, scores);"]
    total = passed_values(network)
    body = [f"int32_t passed[{total}];"] if total else []
    body.append(loop("v", len(network.unit), ["scores[v] = 0;"]))
    start = None  # passed values take the ends of their array in turn
    for index, (stage, source, shape) in enumerate(network.sources()):
        reads = (values, network.planar) if source is None else (PASSED, False)
        function = _StageWriter(code, f"s{index}", stage, shape, *reads).function(form)
        given = "row" if source is None else f"passed + {start}"
        if not stage.adds:
            start = total - stage.target(shape).size if start == 0 else 0
        body.append(f"{function}({given}, {'scores' if stage.adds else f'passed + {start}'});")
    return body


def passed_values(network: Network) -> int:
    """The most that one stage reads and passes on."""
    sizes = [stage.target(shape).size for stage, _, shape in network.sources() if not stage.adds]
    return max(map(sum, zip([0, *sizes], [*sizes, 0], strict=True)))


class _StageWriter:
    def __init__(
        self, code: Code, name: str, stage: Stage, shape: Shape, values: Values, planar: bool
    ) -> None:
        self.code, self.name, self.stage, self.shape, self.values = code, name, stage, shape, values
        self.axes, self.places = stage.axes(shape), shape.height * shape.width
        self.taps = self.axes[0].size * self.axes[1].size
        self.place_step, self.channel_step = (1, self.places) if planar else (shape.channels, 1)
        self.padded = any((a.places(n) < 0).any() for a, n in zip(self.axes, shape, strict=False))

    def function(self, form: Form) -> str:
        operation, target = self.stage.operation, self.stage.target(self.shape)
        before: list[str] = []
        if isinstance(operation, Pool):
            each = self._pool(operation)
        elif isinstance(operation, Linear):
            before, each = self._linear(operation)
        else:
            each = self._trees(operation, form)
        position = f"py * {target.width} + px"
        if self.stage.adds:
            store = f"to[c * {target.height * target.width} + {position}] += out[c];"
        else:
            store = f"to[({position}) * {target.channels} + c] = out[c];"
        each = [f"int32_t out[{target.channels}];", *each, loop("c", target.channels, [store])]
        body = [*before, loop("py", target.height, [loop("px", target.width, each)])]
        parameters = f"const {self.values.kind}* from, int32_t* to"
        return self.code.function(self.name, parameters, body, "APART")

    def _linear(self, operation: Linear) -> tuple[list[str], list[str]]:
        """The source's levels are worked out once, with the padding as one more place."""
        code, name, inputs = self.code, self.name, len(operation.columns)
        channels = self.channel_step * np.arange(self.shape.channels)
        levels = linear.levels(code, name, operation, self.values, channels)
        call = f"{levels}(from + place * {self.place_step}, levels + place * {inputs});"
        before = [f"int8_t levels[{max((self.places + self.padded) * inputs, 1)}];"]
        before.append(loop("place", self.places, [call]))
        sums = linear.sums(code, name, operation)
        if self.stage.window is None:
            return before, [f"{sums}(levels, out);"]
        if self.padded:
            fill = code.table(f"{name}_fill", operation.fill)("i")
            before.append(
                loop("i", inputs, [f"levels[{self.places * inputs} + i] = (int8_t){fill};"])
            )
        copy = loop("i", inputs, [f"*next++ = levels[place * {inputs} + i];"])
        window = f"int8_t window[{max(self.taps * inputs, 1)}], *next = window;"
        return before, [window, self._each_tap([copy]), f"{sums}(window, out);"]

    def _trees(self, forest: Forest, form: Form) -> list[str]:
        code, channels = self.code, self.shape.channels
        if self.stage.window is None:
            place, channel = np.divmod(np.arange(forest.n_columns), channels)
            lowered = lower(
                forest, self.values, place * self.place_step + channel * self.channel_step
            )
            return [f"{form(code, self.name, lowered)}(from, out);"]
        key = self.values.key(code, f"from[place * {self.place_step} + c * {self.channel_step}]")
        key = f"place == {self.places} ? INT32_MIN : {key}" if self.padded else key
        lowered = lower(forest, self.values.gathered(self.padded), np.arange(forest.n_columns))
        return [
            f"int32_t window[{forest.n_columns}], *next = window;",
            self._each_tap([loop("c", channels, [f"*next++ = {key};"])]),
            f"{form(code, self.name, lowered)}(window, out);",
        ]

    def _pool(self, kind: Pool) -> list[str]:
        channels = self.shape.channels
        merge = "if (count == 0 || value > out[c]) out[c] =" if kind is Pool.MAX else "out[c] +="
        take = [f"const int32_t value = from[place * {channels} + c];", f"{merge} value;"]
        tap = [f"if (place == {self.places}) continue;"] * self.padded
        body = ["int32_t count = 0;", loop("c", channels, ["out[c] = 0;"])]
        body.append(self._each_tap([*tap, loop("c", channels, take), "++count;"]))
        if kind is Pool.MEAN:
            return [*body, loop("c", channels, ["if (count > 0) out[c] /= count;"])]
        return [*body, "(void)count;"]

    def _each_tap(self, body: list[str]) -> str:
        """In the body, `place` is the tap's place, or the count of places for padding."""
        (down, across), (height, width, _) = self.axes, self.shape
        (y, y_inside), (x, x_inside) = _along(down, "y", height), _along(across, "x", width)
        place = f"(int)(y * {width} + x)"
        if self.padded:
            place = f"{y_inside} && {x_inside} ? {place} : {self.places}"
        inner = loop("kx", across.size, [x, f"const int place = {place};", *body])
        return loop("ky", down.size, [y, inner])


def _along(axis: Axis, name: str, length: int) -> tuple[str, str]:
    """The statement that finds a tap on one axis, and the test that it is no padding."""
    position, end = f"(int32_t)p{name}", str(length)
    first = f"{position} * {axis.stride} - {axis.padding}"
    if not axis.stride:
        first = f"{position} * {length} / {axis.positions}"
        end = f"(({position} + 1) * {length} + {axis.positions - 1}) / {axis.positions}"
    statement = f"const int32_t {name} = {first} + (int32_t)k{name} * {axis.dilation};"
    return statement, f"{name} >= 0 && {name} < {end}"
