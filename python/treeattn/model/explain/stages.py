"""A model of several stages in words: what each computes, and what mattered in each for one row."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treeattn.model import evaluate
from treeattn.model.explain import explanation
from treeattn.model.explain import rules as forest_rules
from treeattn.model.explain.wording import Wording, name
from treeattn.model.filters import RISE, SUM, Filters
from treeattn.model.forest import FULL_GAIN, Activation, Forest, Linear, above
from treeattn.model.schema import Schema
from treeattn.model.stages import Network, Pool, Shape
from treeattn.table.columns import Column
from treeattn.text import count

_SHOWN = 5  # channels or trees of a stage
_MAX_SILENCED = 256  # channels of a stage that are tried one by one
_ACTIVATIONS = {
    Activation.NONE: "{}",
    Activation.RELU: "max(0, {})",
    Activation.ABSOLUTE: "abs({})",
}


def describe(network: Network, index: int) -> str:
    """One stage in a line."""
    stage, source, shape = list(network.sources())[index]
    operation, (down, across) = stage.operation, stage.axes(shape)
    if isinstance(operation, Pool):
        text = f"the {'maximum' if operation is Pool.MAX else operation.name.lower()}"
    elif isinstance(operation, Forest):
        mixes = (
            ""
            if operation.projection is None
            else f" on {count(len(operation.projection.bias), 'projection')}"
        )
        text = count(len(operation.trees), "tree") + mixes
    elif isinstance(operation, Filters):
        text = f"{count(len(operation.bank), 'fixed filter')} on each channel"
    else:
        bits = max(int(np.ptp(operation.weights.astype(int))).bit_length(), 1)
        text = f"{count(len(operation.bias), 'sum')} with {bits}-bit weights"
        text += ("", " and ReLU", " and their absolute values")[operation.activation]
    if stage.window is not None:
        text += f", in windows of {down.size}x{across.size}"
        for word, plain in (("stride", 1), ("dilation", 1), ("padding", 0)):
            if (pair := (getattr(down, word), getattr(across, word))) != (plain, plain):
                adaptive = word == "stride" and 0 in pair
                text += ", evenly spread" if adaptive else f", {word} {pair[0]}x{pair[1]}"
    origin = "the input" if source is None else f"stage {source}"
    result = "adds to the scores" if stage.adds else f"gives {_shape(stage.target(shape))}"
    return f"stage {index}: {text}; reads {origin} ({_shape(shape)}) and {result}"


def _shape(shape: Shape) -> str:
    return str(shape.channels) if shape.size == shape.channels else "x".join(map(str, shape))


def outcome_wording(network: Network, schema: Schema) -> Wording:
    """Of a forest without trees, whose scores are the network's."""
    bias, nothing = np.zeros(len(network.unit), np.int32), above(np.arange(0), np.zeros(0))
    return Wording(
        Forest(network.task, 0, nothing, (), bias, network.unit, network.origin),
        replace(schema, columns=()),
    )


def gives_scores(network: Network, index: int) -> bool:
    """Whether a stage's values are the scores, all by themselves."""
    adding = [at for at, stage in enumerate(network.stages) if stage.adds]
    return adding == [index] and network.stages[index].window is None


def channel_names(network: Network, schema: Schema, index: int | None) -> list[str]:
    """Of a stage's values, or the input's. Filters and pooling keep the names of what they read."""
    if index is None:
        plain = (f"x_{c}" for c in range(network.shape.channels))
        return list(schema.sensor.channels if schema.sensor else plain)
    stage, source, shape = list(network.sources())[index]
    operation = stage.operation
    if isinstance(operation, Filters):
        return [
            f"{c}_{f.name}" for c in channel_names(network, schema, source) for f in operation.bank
        ]
    if isinstance(operation, Pool) and isinstance(network.stages[source or 0].operation, Filters):
        return [f"{operation.name.lower()}_{c}" for c in channel_names(network, schema, source)]
    return [f"s{index}_{c}" for c in range(stage.target(shape).channels)]


def stage_wording(network: Network, schema: Schema, index: int) -> Wording:
    """For a stage of trees. Its columns are named for their stage, tap and channel."""
    stage, source, shape = list(network.sources())[index]
    forest, (down, across) = stage.operation, stage.axes(shape)
    assert isinstance(forest, Forest)
    taps = [f"_y{y}_x{x}" for y, x in product(range(down.size), range(across.size))]
    if schema.sensor and not schema.sensor.is_image:
        taps = [f"_t{t}" for t in range(across.size)]
    channels = channel_names(network, schema, source)
    names = (channel + tap * (len(taps) > 1) for tap in taps for channel in channels)
    plain = source is None and shape.size == shape.channels == forest.n_columns
    columns = schema.columns if plain else tuple(map(Column, names))
    if gives_scores(network, index):
        forest = replace(forest, task=network.task, unit=network.unit, origin=network.origin)
        return Wording(forest, replace(schema, columns=columns))
    outputs = tuple(channel_names(network, schema, index))
    after = network.stages[index + 1 :]
    if (
        after
        and all(isinstance(each.operation, Pool) for each in after)
        and len(outputs) == len(network.unit)
    ):
        outputs = tuple(map(str, outcome_wording(network, schema).score_names))
    return Wording(forest, Schema(columns, outputs))


def rules(network: Network, schema: Schema) -> str:
    tap = "_t1" if schema.sensor and not schema.sensor.is_image else "_y0_x1"
    parts = [f"# s2_7 is channel 7 of stage 2. In a window, {tap} after a name tells the tap."]
    for index, (stage, source, _) in enumerate(network.sources()):
        lines = [f"## {describe(network, index)}"]
        read = [name(channel) for channel in channel_names(network, schema, source)]
        if isinstance(stage.operation, Forest):
            lines.append(forest_rules.rules(stage_wording(network, schema, index)).rstrip())
        elif isinstance(stage.operation, Linear):
            lines += _linear(stage.operation, read, f"s{index}")
        elif isinstance(stage.operation, Filters):
            lines += _filters(stage.operation, read)
        else:
            pooled, kind = (
                name(channel_names(network, schema, index)[0]),
                stage.operation.name.lower(),
            )
            lines.append(f"{pooled} = {kind}({read[0]})  # and so for each channel, unpadded")
        parts.append("\n".join(lines))
    last = network.stages[-1].operation
    if not (isinstance(last, Forest) and gives_scores(network, len(network.stages) - 1)):
        adding = " + ".join(f"s{at}" for at, stage in enumerate(network.stages) if stage.adds)
        ending = forest_rules.outcome(outcome_wording(network, schema))
        parts.append("\n".join([f"score = {adding}  # channel by channel", *ending]))
    return "\n\n".join(parts) + "\n"


def _filters(filters: Filters, read: list[str]) -> Iterator[str]:
    for channel, exponent, offset in zip(
        read, filters.exponent.tolist(), filters.offset.tolist(), strict=True
    ):
        if exponent or offset:
            yield f"{channel} = {forest_rules.steps(channel, exponent, offset)}  # within 16 bits"
    for each in filters.bank:
        if each.kind == SUM:
            yield f"# _{each.name}: the sum of {2 * each.half} samples"
        elif each.kind == RISE:
            yield f"# _{each.name}: the sum of {count(each.half, 'sample')} less as many before"
        else:
            yield f"# _{each.name}: the size of the band at {each.frequency:.3g} cycles a sample"


def _linear(linear: Linear, read: list[str], own: str) -> Iterator[str]:
    yield "# clamp keeps a level within -127 to 127. Weights go tap by tap, then level by level."
    gains = np.full(len(linear.columns), FULL_GAIN) if linear.gain is None else linear.gain
    inputs = zip(
        linear.columns,
        linear.exponent.tolist(),
        linear.offset.tolist(),
        linear.fill,
        gains,
        strict=True,
    )
    for at, (column, exponent, offset, fill, gain) in enumerate(inputs):
        value = read[column]
        steps = forest_rules.steps(value, exponent, offset)
        steps = steps if gain == FULL_GAIN else f"floor(({steps}) * {gain} / {FULL_GAIN})"
        yield f"level[{at}] = {fill} if {value} is missing else clamp({steps})"
    for p, (weights, bias, shift) in enumerate(
        zip(linear.weights.tolist(), linear.bias, linear.shift, strict=True)
    ):
        total = f"{bias} + dot(level, {weights})"
        yield f"{own}_{p} = " + _ACTIVATIONS[linear.activation].format(
            f"({total}) >> {shift}" if shift else total
        )


@dataclass(frozen=True, repr=False)
class StagedExplanation:
    prediction: Any
    scores: NDArray[np.int64]
    measure: str  # what the effects count
    total: float  # the row's measure
    effects: tuple[
        NDArray[np.float64], ...
    ]  # for each stage: what the measure loses if a channel is 0
    stages: tuple[str, ...]
    headline: str

    def __repr__(self) -> str:
        """The explanation as text, for `print` and the prompt alike."""
        note = "A channel's effect is what that would lose if the channel were 0."
        return "\n\n".join(
            [f"{self.headline}\n{self.measure}: {self.total:.6g}\n{note}", *self.stages]
        )


def explain(network: Network, schema: Schema, rows: NDArray[np.float32]) -> StagedExplanation:
    values, scores = evaluate.activations(network, rows), evaluate.scores(network, rows)[0]
    prediction, headline, measure, weights, origin = explanation.outcome(
        outcome_wording(network, schema), scores
    )
    effects, texts = [], []
    for index, (stage, source, _) in enumerate(network.sources()):
        channels = min(values[index].shape[-1], _MAX_SILENCED)
        kept = 1 - np.eye(channels, values[index].shape[-1], dtype=int)[:, None, None]
        silenced = evaluate.scores(network, rows.repeat(channels, 0), {index: values[index] * kept})
        effects.append((scores - silenced) @ weights)
        names = channel_names(network, schema, index)
        lines = [describe(network, index), *_channels(names, values[index][0], effects[-1])]
        if isinstance(stage.operation, Forest) and stage.window is None:
            read = evaluate.as_map(network, rows) if source is None else values[source]
            why = explanation.explain(
                stage_wording(network, schema, index), read.reshape(1, -1).astype(np.float32)
            )
            lines += [
                f"  tree {share.tree}: {' and '.join(share.conditions) or '(always)'}"
                for share in why.trees[:_SHOWN]
            ]
            lines += [f"  and {count(len(why.trees) - _SHOWN, 'more tree')}"] * (
                len(why.trees) > _SHOWN
            )
        texts.append("\n".join(lines))
    return StagedExplanation(
        prediction,
        scores,
        measure,
        origin + float(scores @ weights),
        tuple(effects),
        tuple(texts),
        headline,
    )


def _channels(
    names: list[str], values: NDArray[np.int64], effects: NDArray[np.float64]
) -> Iterator[str]:
    for c in np.argsort(-abs(effects), kind="stable")[: min(_SHOWN, np.count_nonzero(effects))]:
        own = values[..., c]
        y, x = np.unravel_index(abs(own).argmax(), own.shape)
        value = (
            f"is {own[y, x]}"
            if own.size == 1
            else f"peaks at {own[y, x]}, "
            + (f"in row {y} and column {x}" if len(own) > 1 else f"at position {x}")
        )
        yield f"  {name(names[c])} {value}; effect {effects[c]:+.4g}"
