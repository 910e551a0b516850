"""Draws a window of a signal, or an image, with where each class's evidence lies."""

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray

from treeattn.model import evaluate
from treeattn.model.explain import explanation, stages
from treeattn.model.explain.evidence import Evidence
from treeattn.model.explain.stage_plot import TEXT
from treeattn.model.forest import Task
from treeattn.model.schema import Schema
from treeattn.model.stages import Network

_MOST_LINES = 8  # channels; more are drawn as a picture
_MOST_ROWS, _MOST_MAPS = 12, 4  # classes, the likeliest first


def plot_evidence(
    network: Network, schema: Schema, rows: NDArray[np.float32], found: Evidence
) -> Figure:
    assert schema.sensor is not None
    wording, scores = stages.outcome_wording(network, schema), evaluate.scores(network, rows)[0]
    is_classes, x = network.task is Task.CLASSES, evaluate.as_map(network, rows)[0]
    names = [str(name) for name in (wording.labels if is_classes else schema.outputs)]
    totals = np.append(0, scores) if len(scores) < len(names) else scores
    order = np.argsort(-totals, kind="stable") if is_classes else np.arange(len(names))
    order = order[: _MOST_MAPS if schema.sensor.is_image else _MOST_ROWS]
    found, names = found._replace(values=found.values[..., order]), [names[at] for at in order]
    if schema.sensor.is_image:
        figure = _image(x, found, names)
    else:
        figure = _signal(x[0], schema.sensor.channels, found, names, network.task is Task.VALUES)
    figure.suptitle(explanation.outcome(wording, scores)[1], **TEXT | {"size": 12})
    return figure


def _signal(
    x: np.ndarray, channels: tuple[str, ...], found: Evidence, names: list[str], values: bool
) -> Figure:
    heights = [0.55 * len(channels) if len(channels) <= _MOST_LINES else 2.5, 0.28 * len(names)]
    heights = [max(height, 1.4) for height in heights]
    figure = plt.figure(figsize=(9, sum(heights) + 1), layout="constrained")
    top, bottom = figure.subplots(2, sharex=True, height_ratios=heights)
    if len(channels) <= _MOST_LINES:
        lows, spans = x.min(0), np.ptp(x, axis=0).clip(min=1e-30)
        top.plot(0.85 * ((x - lows) / spans - 0.5) - np.arange(len(channels)), linewidth=1)
        ranges = (
            f"{n}\n{a:.4g} to {b:.4g}" for n, a, b in zip(channels, lows, x.max(0), strict=True)
        )
        top.set_yticks(-np.arange(len(channels)), list(ranges), **TEXT)
    else:
        top.imshow(x.T, aspect="auto", origin="lower", interpolation="nearest", cmap="gray_r")
        top.set_ylabel("channel", **TEXT)
    if values:
        bottom.legend(bottom.plot(found.across, found.values[0], ".-"), names, frameon=False)
        for text in bottom.get_legend().get_texts():
            text.set(**TEXT)
        bottom.set_ylabel("what each place suggests", **TEXT)
    else:
        _shade(bottom, found.across, np.arange(len(names)), found.values[0].T, found, [bottom])
        bottom.set_yticks(range(len(names)), names, **TEXT)
        bottom.invert_yaxis()
    bottom.set_xlabel("sample", **TEXT)
    bottom.set_xlim(-0.5, len(x) - 0.5)
    return figure


def _image(x: np.ndarray, found: Evidence, names: list[str]) -> Figure:
    figure = plt.figure(figsize=(2.1 * len(names) + 3, 2.7), layout="constrained")
    first, *panels = figure.subplots(1, len(names) + 1)
    x = (x - x.min()) / max(np.ptp(x), 1e-30)
    first.imshow(x if x.shape[-1] == 3 else x.mean(-1), cmap="gray_r")
    for at, (axes, name) in enumerate(zip(panels, names, strict=True)):
        _shade(axes, found.across, found.down, found.values[..., at], found, panels * (at == 0))
        ink = np.zeros((*x.shape[:2], 4))
        ink[..., 3] = 0.35 * x.mean(-1)
        axes.imshow(ink, zorder=2)
        axes.set_title(name, **TEXT)
    for axes in (first, *panels):
        axes.set(xticks=[], yticks=[])
    return figure


def _shade(
    axes: Axes,
    across: np.ndarray,
    down: np.ndarray,
    values: np.ndarray,
    all: Evidence,
    bar_beside: list[Axes],
) -> None:
    most = max(float(np.abs(all.values).max()), 1e-9)
    mesh = axes.pcolormesh(
        _edges(across), _edges(down), values, cmap="RdBu_r", vmin=-most, vmax=most
    )
    if bar_beside:
        axes.figure.colorbar(mesh, ax=bar_beside).set_label("against, and for (logit)", **TEXT)


def _edges(centres: np.ndarray) -> np.ndarray:
    half = np.ptp(centres) / (2 * len(centres) - 2) if len(centres) > 1 else 0.5
    return np.concatenate(
        [centres[:1] - half, (centres[1:] + centres[:-1]) / 2, centres[-1:] + half]
    )
