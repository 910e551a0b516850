"""Draws a model of several stages: a panel for each, with its weights or with one row's values."""

import textwrap
from collections.abc import Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray

from treeattn.model import evaluate
from treeattn.model.explain import stages
from treeattn.model.explain.plot import FONT_SIZE, plot
from treeattn.model.filters import Filters
from treeattn.model.forest import Forest, Linear
from treeattn.model.schema import Schema
from treeattn.model.stages import Network, Pool, Shape, Stage

_MAX_TILES = 32  # filters or channels in a panel
TEXT: dict[str, Any] = {"size": FONT_SIZE, "parse_math": False, "usetex": False}


def plot_stages(
    network: Network,
    schema: Schema,
    rows: NDArray[np.float32] | None,
    stage: int | None,
    trees: Sequence[int] | None,
    depth: int,
) -> Figure:
    forests = [at for at, each in enumerate(network.stages) if isinstance(each.operation, Forest)]
    if stage is None and trees is None:
        return _panels(network, schema, rows)
    stage = forests[-1] if stage is None and forests else stage
    if stage is None or stage not in forests:
        raise ValueError(f"stage {stage} has no trees to draw; those that have are {forests}")
    own, source, _ = list(network.sources())[stage]
    if rows is not None and own.window is not None:
        raise ValueError(f"the trees of stage {stage} read many windows, so a row has no one path")
    if rows is not None:
        read = (
            evaluate.as_map(network, rows)
            if source is None
            else evaluate.activations(network, rows)[source]
        )
        rows = read.reshape(1, -1).astype(np.float32)
    return plot(stages.stage_wording(network, schema, stage), rows, None, trees, depth)


def _panels(network: Network, schema: Schema, rows: NDArray[np.float32] | None) -> Figure:
    count = len(network.stages) + (rows is not None)
    figure = plt.figure(figsize=(9, 1.7 * count), layout="constrained")
    panels = list(figure.subplots(count, squeeze=False)[:, 0])
    if rows is not None:
        why, values = stages.explain(network, schema, rows), evaluate.activations(network, rows)
        _title(first := panels.pop(0), f"{why.headline}\nthe input")
        _values(first, evaluate.as_map(network, rows)[0], None)
    for index, (axes, (stage, _, shape)) in enumerate(zip(panels, network.sources(), strict=True)):
        _title(axes, stages.describe(network, index))
        if rows is None:
            _parameters(axes, stage, shape)
        else:
            _values(axes, values[index][0], why.effects[index])
    return figure


def _title(axes: Axes, text: str) -> None:
    axes.set_title(
        "\n".join(textwrap.fill(line, 120) for line in text.split("\n")), loc="left", **TEXT
    )
    axes.tick_params(labelsize=FONT_SIZE - 1)


def _values(axes: Axes, values: np.ndarray, effects: np.ndarray | None) -> None:
    """A map's channels side by side, those with most effect first; or else a bar for each."""
    if values.size == values.shape[-1]:
        _bars(
            axes,
            values.ravel() if effects is None else effects,
            "value" if effects is None else "effect",
        )
        return
    order = (
        np.arange(values.shape[-1]) if effects is None else np.argsort(-abs(effects), kind="stable")
    )
    notes = [f"{c}" if effects is None else f"{c}\n{effects[c]:+.2g}" for c in order]
    _tiles(
        axes,
        values.transpose(2, 0, 1)[order],
        notes,
        "channel" + " and its effect" * (effects is not None),
    )


def _parameters(axes: Axes, stage: Stage, shape: Shape) -> None:
    operation, (down, across) = stage.operation, stage.axes(shape)
    if isinstance(operation, Pool):
        rows, columns = (
            np.bincount(axis.places(n).ravel() + 1, minlength=n + 1)[1:]
            for axis, n in zip((down, across), shape[:2], strict=True)
        )
        _tiles(axes, np.outer(rows, columns)[None], [""], "how many windows read each place")
    elif isinstance(operation, Forest):
        slots = np.concatenate(
            [np.zeros(0, int), *(t.condition[t.condition >= 0] for t in operation.trees)]
        )
        own = operation.conditions.feature[slots] - operation.n_columns * (
            operation.projection is not None
        )
        _bars(axes, np.bincount(own[own >= 0], minlength=1), "slots that read it")
        axes.set_xlabel("column" if operation.projection is None else "projection", **TEXT)
    elif isinstance(operation, Filters):
        weights = np.stack([each.weights(down.size * across.size) for each in operation.bank])
        scaled = weights / abs(weights).max(1, keepdims=True)
        _tiles(axes, scaled[None], [""], "weights: a row for each filter")
    else:
        _filters(axes, operation, down.size, across.size)


def _filters(axes: Axes, linear: Linear, height: int, width: int) -> None:
    weights = linear.weights.reshape(len(linear.bias), height, width, -1).astype(float)
    if height * width == 1:
        _tiles(
            axes,
            weights[None, :, 0, 0],
            [""],
            "weights: a row for each output, a column for each input",
        )
        return
    strongest = np.abs(weights).sum((1, 2)).argmax(1)
    filters = weights[np.arange(len(weights)), :, :, strongest]
    _tiles(
        axes,
        filters,
        list(map(str, range(len(weights)))),
        "each output's weights on the channel that it weighs most",
    )


def _bars(axes: Axes, heights: np.ndarray, label: str) -> None:
    axes.bar(range(len(heights)), heights, color=np.where(heights < 0, "C0", "C3"))
    axes.locator_params("x", integer=True)
    axes.set_xlabel("channel", **TEXT)
    axes.set_ylabel(label, **TEXT)


def _tiles(axes: Axes, tiles: np.ndarray, notes: list[str], label: str) -> None:
    """Each on its own scale: red above zero, and blue below."""
    tiles = np.nan_to_num(tiles[:_MAX_TILES].astype(float))
    count, height, width = tiles.shape
    tiles /= np.abs(tiles).max((1, 2), keepdims=True).clip(min=1e-30)
    spaced = np.pad(tiles, [(0, 0), (0, 0), (0, 1)], constant_values=np.nan)
    image = spaced.transpose(1, 0, 2).reshape(height, -1)[:, :-1]
    square = height > 1 and image.shape[1] < 40 * height
    colours = plt.get_cmap("RdBu_r").with_extremes(bad="#cccccc")
    axes.imshow(
        image,
        cmap=colours,
        vmin=-1,
        vmax=1,
        aspect="equal" if square else "auto",
        interpolation="nearest",
    )
    axes.set_anchor("W")
    axes.set_xticks(np.arange(count) * (width + 1) + (width - 1) / 2, notes[:count])
    axes.set_yticks([])
    axes.set_xlabel(label, loc="left", **TEXT)
