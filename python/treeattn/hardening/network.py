"""From a chain of torch modules to a Model."""

import math
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from torch import Tensor, nn

from treeattn.hardening.builder import Builder, Weighing
from treeattn.hardening.linear import Reals
from treeattn.hardening.sample import check_float32, observe_sample
from treeattn.hardening.trees import TASKS, certain, hard_forest, rescaled, to_numpy
from treeattn.hardening.windows import CONVOLUTIONS, POOLS, pooling_of, window_of
from treeattn.model import Column, Forest, Model, Task
from treeattn.model.forest import above, settled
from treeattn.model.stages import Network, Shape
from treeattn.nn.filters import FilterBank
from treeattn.nn.ranges import Observed, recorded
from treeattn.nn.rounding import rounded_weight
from treeattn.nn.schedule import chain
from treeattn.nn.thresholds import Thresholds
from treeattn.nn.tree_attention import TreeAttention
from treeattn.nn.tree_conv import TreeConv, TreeConv1d, TreeConv2d

_IDLE = (nn.Identity, nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.AlphaDropout)
_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d)
_SLIDING = {
    TreeConv1d: 1,
    TreeConv2d: 2,
    FilterBank: 1,
    **CONVOLUTIONS,
    **POOLS,
}  # their dimensions
_KINDS = (Thresholds, TreeAttention, nn.Linear, *_SLIDING, *_NORMS, nn.ReLU, nn.Flatten)


def harden(
    module: nn.Module,
    sample: Any = None,
    *,
    task: Literal["classes", "bits", "values"] | None = None,
) -> Model:
    """One Model of integer stages, which takes the module's input and predicts without torch.

    Args:
        module: a TreeAttention, or a Sequential of Thresholds, TreeAttention, TreeConv1d,
            TreeConv2d, filter banks, Linear, Conv1d, Conv2d, batch normalisation, ReLU, pooling,
            Flatten and Dropout.
        sample: some inputs. They give the shapes, and the ranges that each layer's inputs are
            clamped to. A module that `fit` has trained needs none.
        task: what the outputs are, unless a TreeAttention gives them. By default they are classes
            if `fit` was given class indices, and otherwise values.
    """
    parts = [part for part in chain(module) if kind_of(part, _IDLE) is None]
    if task not in (None, *TASKS):
        raise ValueError(f"task must be one of {tuple(TASKS)}, but is {task!r}")
    for part in parts:
        if kind_of(part, _KINDS) is None:
            raise ValueError(
                f"harden cannot take {type(part).__name__}; it takes Thresholds, TreeAttention, "
                "TreeConv1d, TreeConv2d, filter banks, Linear, Conv1d, Conv2d, batch "
                "normalisation, ReLU, pooling, Flatten and Dropout in a Sequential. Pass a part of "
                "the network, or use harden_network"
            )
    if not parts:
        raise ValueError("the module has no layer to harden")
    seen = None if sample is None else observe_sample(module, parts, sample, _hard_parts(parts))
    walk = _Walk(parts, seen, task)
    network = walk.network()
    schema = replace(
        Model(network).schema, beliefs=isinstance(parts[0], TreeAttention), shape=walk.row_shape
    )
    names = [name for name in getattr(sample, "columns", ()) if isinstance(name, str)]
    if len(set(names)) == len(schema.columns):
        schema = replace(schema, columns=tuple(map(Column, names)), named=True)
    return Model(network, schema)


def hard_layer(parts: list[nn.Module]) -> Forest:
    """[[Linear,] Thresholds,] TreeAttention as one forest, with a condition for each input."""
    forest = _Walk(parts, None, None).network().forest
    assert forest is not None
    return forest


def kind_of(part: nn.Module, kinds: Any) -> Any:
    """A subclass counts only if it computes the same."""
    return next(
        (kind for kind in kinds if isinstance(part, kind) and type(part).forward is kind.forward),
        None,
    )


def _hard_parts(parts: list[nn.Module]) -> dict[nn.Module, nn.Module]:
    hard: dict[nn.Module, nn.Module] = {}
    for part in parts[:-1]:
        if isinstance(part, TreeAttention) and part.leaf_kind == "values":
            hard[part] = harden(part).to_torch()
        elif isinstance(part, TreeConv):
            hard[part] = certain(part)
    return hard


class _Walk:
    """Goes through the parts, and keeps track of what torch's tensor between two of them holds."""

    def __init__(
        self, parts: list[nn.Module], seen: dict[nn.Module, Observed] | None, task: str | None
    ) -> None:
        self.parts, self.seen, last = parts, seen, parts[-1]
        if isinstance(last, TreeAttention) and task not in (None, last.leaf_kind):
            raise ValueError(f"task is {task!r}, but the last layer's leaves are {last.leaf_kind}")
        sizes = [getattr(p, "out_features", 0) or getattr(p, "out_channels", 0) for p in parts]
        outputs, known = ([0, *filter(None, sizes)])[-1], recorded(last)
        labelled = known is not None and 0 < known.labels <= outputs and outputs > 1
        self.task = TASKS[getattr(last, "leaf_kind", task or ("classes" if labelled else "values"))]
        self.row_shape, self.dimensions = self._input_shape()
        row = self.row_shape if self.row_shape and self.dimensions else (self._first_width(),)
        channels, height, width = (row[0], *(1,) * (3 - len(row)), *row[1:])
        if (first := self._known(parts[0])) is not None:
            check_float32(first)
        self.builder = Builder(Shape(height, width, channels), self.task)
        self.holds = "beliefs" if isinstance(parts[0], TreeAttention) else "reals"
        self.thresholds: Thresholds | None = None

    def network(self) -> Network:
        for at, part in enumerate(self.parts):
            try:
                self._take(at, part)
            except ValueError as error:
                if len(self.parts) == 1:
                    raise
                raise ValueError(
                    f"cannot harden {type(part).__name__}, layer {at}: {error}"
                ) from None
        if self.thresholds is not None:
            raise ValueError("cannot harden Thresholds that no TreeAttention reads")
        if self.task is Task.CLASSES and self.builder.output.size < 2 and self.holds == "reals":
            raise ValueError("classes need a score each; for one logit, pass task='bits'")
        if not self.builder.suits(self.task):
            self.builder.copy(
                self._ranges(self.parts[-1], after=True), self.task is not Task.VALUES
            )
            self.builder.settle(keep_origin=self.task is Task.VALUES)
        return self.builder.network(self.task)

    def _take(self, at: int, part: Any) -> None:
        builder, kind = self.builder, kind_of(part, _KINDS)
        if self.holds != ("beliefs" if kind is TreeAttention else "reals"):
            advice = "put Thresholds before it" if self.holds == "reals" else "use leaves='values'"
            raise ValueError(f"it would read {self.holds}; {advice}")
        wanted = {**_SLIDING, nn.Linear: 0, Thresholds: 0}.get(kind, self.dimensions)
        if wanted != self.dimensions:
            raise ValueError(
                f"it takes {wanted} dimensions beside the channels, but gets {self.dimensions}; "
                "a Flatten must end those"
            )
        if kind is Thresholds:
            self._check_width(part.in_features)
            self.thresholds, self.holds = part, "beliefs"
        elif kind is TreeAttention:
            self._trees(part)
        elif isinstance(part, TreeConv):
            self._sliding_trees(part)
        elif kind is FilterBank:
            window = window_of(part, 1, builder.output)
            builder.filter(part.bank, part.units(), window, self._ranges(part))
        elif kind is nn.Flatten:
            if (part.start_dim, part.end_dim) not in ((1, -1), (1, 1 + self.dimensions)):
                raise ValueError("it must flatten all but the rows")
            self.dimensions = 0
        elif kind in _NORMS:
            if part.num_features not in (builder.output.channels, builder.output.size):
                self._check_width(part.num_features)
            builder.scale(*_affine(part))
        elif kind is nn.ReLU:
            while not builder.rectify():
                builder.copy(self._ranges(part))
        elif kind in POOLS:
            window = window_of(part, self.dimensions, builder.output)
            while not builder.pool(*pooling_of(part, window, builder.output), window):
                builder.copy(self._ranges(part))
        else:
            builder.weigh(self._weighing(at, part))

    def _weighing(self, at: int, part: Any) -> Weighing:
        rounded, step = rounded_weight(part)
        shape, weight, window = self.builder.output, _finite(rounded, "weights"), None
        if isinstance(part, nn.Linear):
            self._check_width(part.in_features)
            self.builder.settle()
            weight = weight.reshape(len(weight), *self.builder.unit.shape)
        elif part.padding_mode != "zeros":
            raise ValueError(f"its padding_mode is {part.padding_mode!r}, and not 'zeros'")
        else:
            window = window_of(part, self.dimensions, shape)
            blocks = np.kron(
                np.eye(part.groups), np.ones((len(weight) // part.groups, weight.shape[1]))
            )
            weight = weight.reshape(*weight.shape[:2], window[0].size, window[1].size)
            weight = np.tile(weight, (1, part.groups, 1, 1)) * blocks[..., None, None]
        bias = np.zeros(len(weight)) if part.bias is None else _finite(part.bias, "biases")
        steps = None if step is None else np.full(len(weight), step)
        is_last = not any(
            isinstance(p, (nn.Linear, TreeAttention, TreeConv, FilterBank, *CONVOLUTIONS))
            for p in self.parts[at + 1 :]
        )
        return Weighing(
            weight,
            bias,
            window,
            self._ranges(part),
            steps,
            is_last and self.task is not Task.VALUES,
        )

    def _trees(self, layer: TreeAttention) -> None:
        builder, thresholds, count = self.builder, self.thresholds, layer.in_features
        given = builder.output.size if thresholds is None else thresholds.out_features
        if given != count:
            raise ValueError(f"the layer before it gives {given} beliefs, but it takes {count}")
        if thresholds is None:  # bits, or the logits of a layer of them
            conditions = above(np.arange(count), np.full(count, 0 if builder.stages else 0.5))
            projection, flipped = None, np.zeros(count, bool)
        else:
            cuts = _finite(thresholds.values(), "thresholds")
            conditions, projection, flipped = builder.compare(
                cuts, to_numpy(thresholds.spread)[:, 0]
            )
        forest = settled(hard_forest(layer, builder.shape.size, conditions, projection))
        forest = _negated(forest, flipped)
        if layer.leaf_kind == "values":
            forest = rescaled(forest, to_numpy(layer.origin).sum(0), to_numpy(layer.unit))
        builder.add_forest(forest)
        self.thresholds = None
        self.holds = {"values": "reals", "bits": "beliefs", "classes": "log-probabilities"}[
            layer.leaf_kind
        ]

    def _sliding_trees(self, part: TreeConv) -> None:
        window = window_of(part, self.dimensions, self.builder.output)
        conditions, flipped = self.builder.compare_windows(_finite(part.cuts, "thresholds"), window)
        forest = hard_forest(part.layer, len(flipped) // part.cuts.shape[1], conditions)
        # A whole bias in place of an origin lets the pooled sums be the scores of classes.
        forest = settled(replace(_negated(forest, flipped), task=Task.BITS))
        self.builder.add_forest(forest, window)

    def _check_width(self, width: int) -> None:
        if (given := self.builder.output.size) != width:
            raise ValueError(
                f"the layer before it gives {given} features, but it takes {width}; "
                "only convolutions and pooling may work on part of a row"
            )

    def _known(self, part: nn.Module) -> Observed | None:
        return recorded(part) if self.seen is None else self.seen.get(part)

    def _observed(self, part: nn.Module) -> Observed:
        if (observed := self._known(part)) is None:
            raise ValueError(
                "the shapes and ranges of the inputs are unknown, since the module is not as fit "
                "left it; pass some rows as harden(module, sample)"
            )
        return observed

    def _ranges(self, part: nn.Module, after: bool = False) -> Reals:
        following = [*self.parts, None][self.parts.index(part) + 1]
        if (
            self.seen is None
            and isinstance(part, nn.Linear)
            and isinstance(following, Thresholds)
            and (watched := following.linear_inputs.of(part)) is not None
        ):
            return to_numpy(watched)
        shape = self.builder.output
        channels, known = shape.channels if self.dimensions else shape.size, self._observed(part)
        if (ranges := known.quantiles.get((after, channels))) is None:
            raise ValueError(f"it reads rows of the shape {list(known.shape)}; flatten them first")
        if not np.isfinite(ranges).all():
            raise ValueError("the activations are not all finite, so they cannot be hardened")
        return ranges

    def _first_width(self) -> int:
        for part in self.parts:
            if width := getattr(part, "in_features", None) or getattr(part, "num_features", None):
                return width
        return math.prod(self._observed(self.parts[0]).shape)

    def _input_shape(self) -> tuple[tuple[int, ...] | None, int]:
        """A row's shape unless it is flat, or (-1,) if any will do; and its spatial dimensions."""
        for part in self.parts:
            if isinstance(part, (*_SLIDING, nn.BatchNorm2d)):
                shape = self._observed(self.parts[0]).shape
                return shape, len(shape) - 1
            if isinstance(part, nn.Flatten) and not isinstance(self.parts[0], _NORMS):
                return (-1,), 0
            if isinstance(part, nn.Flatten):
                shape = self._observed(self.parts[0]).shape
                return (shape, len(shape) - 1) if len(shape) > 1 else (None, 0)
            if hasattr(part, "in_features"):
                break
        return None, 0


def _negated(forest: Forest, flipped: np.ndarray) -> Forest:
    trees = (replace(tree, negate=tree.negate ^ flipped[tree.condition]) for tree in forest.trees)
    return replace(forest, trees=tuple(trees))


def _affine(norm: Any) -> tuple[Reals, Reals]:
    if norm.running_var is None:
        raise ValueError("it keeps no running statistics, so a row's result depends on its batch")
    gain = (1 if norm.weight is None else _finite(norm.weight, "weights")) / np.sqrt(
        _finite(norm.running_var, "variances") + norm.eps
    )
    shift = 0 if norm.bias is None else _finite(norm.bias, "biases")
    return gain, shift - gain * _finite(norm.running_mean, "means")


def _finite(tensor: Tensor, name: str) -> Reals:
    if not tensor.isfinite().all():
        raise ValueError(f"the {name} are not all finite, so they cannot be hardened")
    return to_numpy(tensor)
