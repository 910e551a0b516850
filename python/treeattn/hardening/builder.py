"""Turns layers into stages, one after the other."""

import warnings
from dataclasses import dataclass, replace

import numpy as np

from treeattn.hardening.clamping import (
    WORST_FOR_CLASSES,
    WORST_FOR_VALUES,
    clamped_ranges,
    deviations,
    share_above,
)
from treeattn.hardening.linear import (
    Grid,
    Reals,
    Rounded,
    for_thresholds,
    round_linear,
    sample_steps,
)
from treeattn.hardening.windows import inside
from treeattn.model import Conditions, Forest, Linear, Task
from treeattn.model.filters import SUM, Filter, Filters
from treeattn.model.forest import Activation, above
from treeattn.model.stages import Axis, Network, Pool, Shape, Stage, Window

_MAX_PASSED, _MAX_SUM = 2**24, 2**31 - 1  # the format's limits
_MAX_BIAS = 2**29
_CUT_STEPS = 16  # at least, from one shortened cut to the next
_MAX_NOISE = 0.1  # of an output's deviation, that sharing one step between its inputs may cause


@dataclass
class Weighing:
    """A layer's real weights, which later layers may still change before they are rounded."""

    weight: Reals  # [outputs, channels, down, across]
    bias: Reals
    window: Window | None
    ranges: Reals  # its real inputs' quantiles at `SHARES`, or else their `quartiles`
    step: Reals | None = None  # of each output's weights, if they were trained rounded
    one_unit: bool = False  # for all outputs, as the scores of classes need


class Builder:
    """The layers so far give `origin + unit * values` in torch's layout, [channels, height, width].

    The values are the last stage's, or the input. A layer that is `waiting` reads them.
    """

    unit: Reals
    origin: Reals
    bound: float  # no value is larger in size

    def __init__(self, shape: Shape, task: Task = Task.CLASSES) -> None:
        self.worst = WORST_FOR_VALUES if task is Task.VALUES else WORST_FOR_CLASSES
        self.input = self.shape = shape
        self.stages: list[Stage] = []
        self.waiting: Weighing | None = None
        self._set(shape, np.ones(1), np.zeros(1), np.inf)

    @property
    def output(self) -> Shape:
        """The shape of what the layers so far give."""
        if self.waiting is None:
            return self.shape
        down, across = self.waiting.window or (Axis(1, 1),) * 2
        return Shape(down.positions, across.positions, len(self.waiting.bias))

    def weigh(self, layer: Weighing) -> None:
        self.settle()
        self.waiting = layer

    def scale(self, gain: Reals, shift: Reals) -> None:
        """Multiplies and then adds, for each channel or for each value."""
        if (layer := self.waiting) is not None and len(gain) == len(layer.bias):
            layer.weight, layer.bias = (
                layer.weight * gain[:, None, None, None],
                layer.bias * gain + shift,
            )
            layer.step = None if layer.step is None else layer.step * np.abs(gain)
            return
        self.settle()
        form = self.unit.shape if len(gain) == self.unit.size else (-1, 1, 1)
        self.unit, self.origin = (
            self.unit * gain.reshape(form),
            self.origin * gain.reshape(form) + shift.reshape(form),
        )

    def rectify(self) -> bool:
        """A clamp at zero, unless it needs a stage of its own. It commutes with maxima."""
        self.settle()
        at = max(
            (at for at, s in enumerate(self.stages) if s.operation is not Pool.MAX), default=-1
        )
        linear = self.stages[at].operation if at >= 0 else None
        if not isinstance(linear, Linear) or self.origin.any() or (self.unit < 0).any():
            return False
        self.stages[at] = replace(
            self.stages[at], operation=replace(linear, activation=Activation.RELU)
        )
        return True

    def copy(self, ranges: Reals, one_unit: bool = False) -> None:
        """A Linear that changes nothing, for what only a Linear's outputs allow."""
        self.settle()
        channels, size = self.shape.channels, self.shape.size
        if self._by_channel(self.unit) and self._by_channel(self.origin):
            window = (
                (Axis(self.shape.height, 1), Axis(self.shape.width, 1)) if size > channels else None
            )
            weight = np.eye(channels)[..., None, None]
        else:
            window, weight = None, np.eye(size).reshape(size, *self.unit.shape)
        self.waiting = Weighing(weight, np.zeros(len(weight)), window, ranges, one_unit=one_unit)

    def pool(self, kind: Pool, divisor: int, window: Window) -> bool:
        """Unless it needs a stage before it."""
        if divisor == 1 and window == tuple(Axis(length, 1) for length in self.output[:2]):
            return True
        self.settle()
        counts = inside(window, self.shape)
        uneven = kind is Pool.SUM and (counts != divisor).any() and self.origin.any()
        if not self.stages or uneven or (kind is Pool.MAX and (self.unit < 0).any()):
            return False
        taps = 1 if kind is Pool.MAX else window[0].size * window[1].size
        too_large = isinstance(self._maker(), Filters) or self.bound * taps > _MAX_PASSED
        if (
            kind is Pool.SUM
            and too_large
            and not isinstance(self._maker(), Linear)
            and (counts == divisor).all()
        ):
            kind, divisor = Pool.MEAN, 1
        if (excess := self.bound * taps / (_MAX_PASSED if kind is Pool.SUM else _MAX_SUM)) > 1:
            self._coarsen(int(np.ceil(np.log2(excess))))
        bound = self.bound * (taps if kind is Pool.SUM else 1)
        self._add(kind, window, self.unit[:, 0, 0] / divisor, self.origin[:, 0, 0], bound)
        return True

    def compare(self, cuts: Reals, spread: Reals) -> tuple[Conditions, Linear | None, np.ndarray]:
        """The conditions `value > cut` for cuts [values, count], and any projection that they read.

        The last result says which of them must be negated.
        """
        layer, count = self.waiting, cuts.shape[1]
        if layer is not None and layer.window is None:
            rounded, self.waiting = self._rounded(layer, spread), None
            linear, unit = for_thresholds(rounded, spread)
            most = rounded.linear.reach[:, None] + 1
            least = (np.floor((cuts - rounded.origin[:, None]) / rounded.unit[:, None]) + 1).clip(
                -most, most
            )
            values = (least * (rounded.unit / unit)[:, None]).round() - 1
            features, kept = np.arange(len(cuts)).repeat(count), np.zeros(cuts.size, bool)
            if linear.gain is None and self.shape.size == self.shape.channels:
                return above(self.shape.size + features, values.ravel()), linear, kept
            self._add(linear, None, unit, rounded.origin, 2**23)
            return above(features, values.ravel()), None, kept
        self.settle()
        values, flipped = self._stored(cuts, self.unit.reshape(-1, 1), self.origin.reshape(-1, 1))
        order = np.arange(self.shape.size).reshape(self.shape).transpose(2, 0, 1).ravel()
        return above(order.repeat(count), values.ravel()), None, flipped

    def compare_windows(self, cuts: Reals, window: Window) -> tuple[Conditions, np.ndarray]:
        """Likewise for cuts [channels, count], at each tap of a window. Padding is zeros."""
        self.settle()
        values, flipped = self._stored(cuts, *(x[:, None] for x in self._of_channels()))
        if isinstance(self._maker(), Linear | Forest):
            values = _shortened(values)
        taps = window[0].size * window[1].size
        features = np.arange(taps * len(cuts)).repeat(cuts.shape[1])
        conditions = above(features, np.tile(values.ravel(), taps))
        if (inside(window, self.shape) < taps).any():
            conditions = replace(conditions, if_missing=np.tile((cuts.ravel() < 0) ^ flipped, taps))
        return conditions, np.tile(flipped, taps)

    def _stored(self, cuts: Reals, unit: Reals, origin: Reals) -> tuple[Reals, np.ndarray]:
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            values = np.where(
                unit == 0, np.where(origin > cuts, -np.inf, np.inf), (cuts - origin) / unit
            )
            nearest = values.astype(np.float32)
        # `x > t` is `x > the float32 below t`, and `x < t` is its negation for the next one down.
        lower = (nearest > values) | ((unit < 0) & (nearest == values))
        values = np.where(lower, np.nextafter(nearest, np.float32(-np.inf)), nearest)
        return np.floor(values) if self.stages else values, (unit < 0).repeat(cuts.shape[1])

    def filter(self, bank: tuple[Filter, ...], units: Reals, window: Window, ranges: Reals) -> None:
        """`units` are those of the filters' values, where a sample's is 1."""
        self.settle()
        unit, origin = self._of_channels()
        exponent, offset = sample_steps((ranges - origin) / np.where(unit == 0, 1, unit))
        step = (unit / np.exp2(exponent))[:, None]
        steps = np.where([each.is_band for each in bank], abs(step), step) * units
        origins = (origin[:, None] + step * offset[:, None]) * [each.kind == SUM for each in bank]
        filters = Filters(exponent.astype(np.int8), offset.astype(np.int32), bank)
        self._add(filters, window, steps.ravel(), origins.ravel(), filters.bound)

    def add_forest(self, forest: Forest, window: Window | None = None) -> None:
        self._add(forest, window, forest.unit.astype(np.float64), forest.origin, forest.bound)

    def suits(self, task: Task) -> bool:
        """Whether the values so far can be the scores."""
        self.settle(keep_origin=task is Task.VALUES)
        same = np.allclose(self.unit, self.unit.flat[0], 1e-6, 0) and not self.origin.any()
        return bool(self.stages and (self.unit > 0).all() and (task is Task.VALUES or same))

    def network(self, task: Task) -> Network:
        stages = (*self.stages[:-1], replace(self.stages[-1], adds=True))
        unit = self.unit.ravel().astype(np.float32).clip(min=np.finfo(np.float32).tiny)
        unit = unit if task is Task.VALUES else np.full_like(unit, unit[0])
        planar = 1 < self.input.channels < self.input.size
        return Network(task, self.input, stages, unit, self.origin.ravel() + 0.0, planar)

    def settle(self, keep_origin: bool = False) -> None:
        """Makes a stage of the layer that is waiting."""
        if (layer := self.waiting) is None:
            return
        rounded, self.waiting = self._rounded(layer), None
        origin = rounded.origin * keep_origin
        bias = (rounded.origin - origin) / rounded.unit
        if np.abs(bias).max() > _MAX_BIAS:  # weights so small that their steps are no use
            coarser = np.maximum(np.abs(bias) / _MAX_BIAS, 1)
            coarser = np.full_like(coarser, coarser.max()) if layer.one_unit else coarser
            weights = (rounded.linear.weights / coarser[:, None]).round().astype(np.int8)
            rounded = Rounded(
                replace(rounded.linear, weights=weights), rounded.unit * coarser, rounded.origin
            )
            bias = bias / coarser
        bound = rounded.linear.reach + np.abs(bias) + 1
        shift = np.ceil(np.log2(2 * bound / _MAX_PASSED)).clip(min=0)
        shift = np.full_like(shift, shift.max()) if layer.one_unit else shift
        linear = replace(
            rounded.linear, bias=bias.round().astype(np.int32), shift=shift.astype(np.uint8)
        )
        self._add(
            linear,
            layer.window,
            rounded.unit * np.exp2(shift),
            origin,
            (bound / np.exp2(shift)).max() + 1,
        )

    def _rounded(self, layer: Weighing, spread: Reals | None = None) -> Rounded:
        """The layer on the stored values, whose units and origins go into its weights."""
        unit, origin = self.unit, self.origin
        if layer.window is not None:
            unit, origin = unit[:, :1, :1], origin[:, :1, :1]
        bias = layer.bias + (layer.weight * origin).sum((1, 2, 3))
        weight = (
            (layer.weight * unit).reshape(len(bias), self.shape.channels, -1).transpose(0, 2, 1)
        )
        divisor = np.where(self.unit == 0, 1, self.unit).reshape(self.shape.channels, -1)
        real = layer.ranges.reshape(len(layer.ranges), self.shape.channels, -1)
        stored = np.sort((real - self.origin.reshape(divisor.shape)) / divisor, 0)
        if in_full := len(stored) > 5:
            ranges = clamped_ranges(weight, stored, self.worst)
        else:
            ranges = np.vstack([stored[:1].min(2), stored[1:4].mean(2), stored[4:].max(2)])
        padded = (
            layer.window is not None and (inside(layer.window, self.shape) < weight.shape[1]).any()
        )
        padding = -self.origin[:, 0, 0] / divisor[:, 0] if padded else None
        grid = None
        if (
            layer.step is not None
            and self._by_channel(np.abs(unit))
            and not (layer.one_unit and np.ptp(layer.step))
        ):
            grid = Grid(layer.step, np.abs(divisor[:, 0]))
        scale = spread if spread is not None else weight * deviations(stored)
        if grid is not None and _noise(weight, grid, ranges) > _MAX_NOISE * np.linalg.norm(scale):
            warnings.warn(
                "a layer's inputs differ too much in scale to share a step, so its weights take 8 "
                "bits; standardise the inputs",
                stacklevel=2,
            )
            grid = None
        rounded = round_linear(
            weight,
            ranges,
            spread=spread,
            padding=padding,
            floored=share_above(stored, ranges[0]) if in_full else None,
            grid=grid,
            one_unit=layer.one_unit,
        )
        return rounded._replace(origin=rounded.origin + bias)

    def _coarsen(self, bits: int) -> None:
        """Makes room for a sum."""
        at = max(
            at for at, stage in enumerate(self.stages) if not isinstance(stage.operation, Pool)
        )
        linear = self.stages[at].operation
        if not isinstance(linear, Linear):
            raise ValueError("the sum of so many places could overflow; pool them in two steps")
        self.stages[at] = replace(
            self.stages[at], operation=replace(linear, shift=linear.shift + np.uint8(bits))
        )
        self.unit, self.bound = self.unit * 2**bits, self.bound / 2**bits

    def _maker(self) -> object:
        """The last operation that does not pool, if any."""
        makers = [s.operation for s in self.stages if not isinstance(s.operation, Pool)]
        return makers[-1] if makers else None

    def _of_channels(self) -> tuple[Reals, Reals]:
        """Each one's unit and origin. Only a flat row's values have their own."""
        return self.unit[:, 0, 0], self.origin[:, 0, 0]

    def _add(
        self,
        operation: Linear | Forest | Pool | Filters,
        window: Window | None,
        unit: Reals,
        origin: Reals,
        bound: float,
    ) -> None:
        self.stages.append(Stage(operation, window, reads_input=not self.stages))
        self._set(self.stages[-1].target(self.shape), unit, origin, bound)

    def _set(self, shape: Shape, unit: Reals, origin: Reals, bound: float) -> None:
        layout = (shape.channels, shape.height, shape.width)
        self.shape, self.bound = shape, bound
        self.unit, self.origin = (np.broadcast_to(x[:, None, None], layout) for x in (unit, origin))

    @staticmethod
    def _by_channel(values: Reals) -> bool:
        return bool((values == values[:, :1, :1]).all())


def _shortened(cuts: Reals) -> Reals:
    """Cuts [channels, count] of learned values, moved by a little to numbers of few bits."""
    with np.errstate(invalid="ignore"):
        gaps = abs(np.diff(cuts))
    least = np.where(gaps > 0, gaps, np.inf).min(1, initial=np.inf, keepdims=True)
    step = np.exp2(
        np.floor(np.log2(np.where(np.isfinite(least), least / _CUT_STEPS, 1))).clip(min=0)
    )
    return (cuts / step).round() * step


def _noise(weight: Reals, grid: Grid, ranges: Reals) -> float:
    """Weights stay on their grid only if all inputs take the steps of the widest one."""
    step = ((ranges[-1] - ranges[0]) * grid.size).max() / 128 / grid.size
    return float(np.linalg.norm(weight * step)) / 12**0.5
