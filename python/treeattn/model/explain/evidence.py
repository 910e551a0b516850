"""Where in a signal or an image each score comes from."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from treeattn.model import evaluate
from treeattn.model.forest import Task
from treeattn.model.stages import Network, Pool, Shape

_TRIED_VALUES = 2**22  # in the maps that are tried at once


class Evidence(NamedTuple):
    values: NDArray[np.float64]  # [down, across, outputs]: logits less their mean, or values
    down: NDArray[np.float64]  # the middle of what each position sees, in the input's places
    across: NDArray[np.float64]


def evidence(network: Network, rows: NDArray[np.float32]) -> Evidence | None:
    """What each position of the last map would make the model say, if all were as telling.

    All positions are set to their mean. Then one position fills its segment of the pooling, and
    the change counts once for each segment. If the rest of the model is linear and the segments
    are even, the mean over the positions is the row's own result. None for a model without a map.
    """
    if (found := _last_map(network)) is None:
        return None
    index, centres = found
    own = evaluate.activations(network, rows)[index][0]
    shape, (first, *others) = Shape(*own.shape), network.stages[index + 1 :]
    rest = replace(
        network, shape=shape, planar=False, stages=(replace(first, reads_input=True), *others)
    )
    axes = first.axes(shape) if isinstance(first.operation, Pool) else (None, None)
    down, across = (
        np.arange(n) * (n if axis is None else axis.positions) // n
        for axis, n in zip(axes, shape[:2], strict=True)
    )
    segments, own = (down[:, None] * shape.width + across).ravel(), own.reshape(-1, shape.channels)
    usual, step = own.mean(0).round(), max(_TRIED_VALUES // shape.size, 1)

    def scores(maps: np.ndarray) -> np.ndarray:
        return evaluate.scores(rest, maps.reshape(len(maps), -1).astype(np.float32))

    start = scores(np.broadcast_to(usual, (1, *own.shape)))
    tried = [
        scores(
            np.where(
                (segments[at:][:step, None] == segments)[..., None], own[at:][:step, None], usual
            )
        )
        for at in range(0, len(own), step)
    ]
    changes = (np.concatenate(tried) - start) * len(np.unique(segments))
    values = network.origin + network.unit * (start + changes)
    if network.task is Task.CLASSES:
        values = np.hstack([0 * values, values]) if values.shape[1] == 1 else values
        values = values - values.mean(1, keepdims=True)
    return Evidence(values.reshape(*shape[:2], -1), *centres)


def _last_map(network: Network) -> tuple[int, list[np.ndarray]] | None:
    """The last stage of a plain chain that slides, and where its positions lie."""
    centres, found = [np.arange(n, dtype=float) for n in network.shape[:2]], None
    if any(stage.adds for stage in network.stages[:-1]):
        return None
    for index, (stage, source, shape) in enumerate(list(network.sources())[:-1]):
        places = (axis.places(n) for axis, n in zip(stage.axes(shape), shape[:2], strict=True))
        centres = [
            (np.append(middles, 0)[taps].sum(1) / (taps >= 0).sum(1).clip(min=1))
            for middles, taps in zip(centres, places, strict=True)
        ]
        if source is None and index:
            return None
        if not isinstance(stage.operation, Pool) and len(centres[0]) * len(centres[1]) > 1:
            found = index, centres
    return found
