"""Random models of several stages, and rows for them."""

from dataclasses import replace
from itertools import count, islice

import numpy as np
from hypothesis import strategies as st

from forests import EXTREMES, random_forest, rows_and_scores
from treeattn.model import Linear, Model, Task, evaluate
from treeattn.model.stages import Axis, Network, Pool, Shape, Stage


def random_axis(rng, length):
    if rng.random() < 0.2:
        count = int(rng.integers(1, length + 2))
        return Axis(count, length // count + 2, 0)
    size, stride, dilation, padding = rng.integers([1, 1, 1, 0], [4, 3, 3, 3]).tolist()
    return Axis(
        max((length + 2 * padding - dilation * (size - 1) - 1) // stride + 1, 1),
        size,
        stride,
        dilation,
        padding,
    )


def random_linear(rng, x, outputs):
    """For windows [rows, taps, channels], whose values it reads at about the right scale."""
    _, taps, channels = x.shape
    groups = channels if outputs % channels == 0 and rng.random() < 0.5 else 1
    columns = np.flatnonzero(
        (rng.random(channels) < 0.8) | (groups > 1) | (np.arange(channels) == 0)
    )
    size = np.median(np.abs(np.nan_to_num(x)).clip(max=1e9)) + 1
    half, count = 2 ** int(rng.integers(1, 8)), len(columns)
    weights = rng.integers(-half, half, (outputs, taps, count))
    if groups > 1:
        weights *= (np.arange(outputs)[:, None] * groups // outputs == np.arange(count))[:, None]
    wild = rng.choice([-128, -40, 0, 30, 127], count) * (rng.random(count) < 0.1)
    return Linear(
        columns.astype(np.int32),
        np.where(wild, wild, 5 - round(np.log2(size)) + rng.integers(-1, 3, count)).astype(np.int8),
        rng.integers(-40, 40, count, dtype=np.int32),
        rng.integers(-128, 128, count, dtype=np.int8),
        weights.reshape(outputs, -1).astype(np.int8),
        rng.integers(-999, 999, outputs, dtype=np.int32),
        (rng.integers(0, 3, outputs) + (half * taps * count).bit_length() // 2).astype(np.uint8),
        int(rng.integers(3)),
        rng.integers(1, 257, count).astype(np.int16) if rng.random() < 0.4 else None,
    )


def random_trees(rng, x, outputs):
    """Its thresholds are values that occur."""
    flat = x.reshape(len(x), -1)
    shape = {
        "columns": flat.shape[1],
        "outputs": outputs,
        "depth": int(rng.integers(5)),
        "bits": int(rng.integers(1, 6)),
    }
    forest = random_forest(
        int(rng.integers(999)),
        projections=int(rng.choice([0, 0, 3])),
        prune=0.2,
        ragged=True,
        **shape,
    )
    c = forest.conditions
    drawn = flat[
        rng.integers(len(flat), size=len(c.feature)), c.feature.clip(max=flat.shape[1] - 1)
    ]
    value = np.where((c.feature < flat.shape[1]) & ~np.isnan(drawn), drawn, c.value)
    return replace(forest, conditions=replace(c, value=value))


def network_rows(network, count, seed=0):
    rng, shape = np.random.default_rng(seed), (count, network.shape.size)
    rows = np.where(
        rng.random(shape) < 0.5, rng.normal(size=shape) * 40, rng.integers(-2, 16, shape)
    ).astype("f4")
    odd = rng.random(shape) < 0.03
    rows[odd] = rng.choice(np.append(EXTREMES, np.float32([np.nan] * 4)), odd.sum())
    return rows


def random_network(seed=0, shape=(5, 6, 2), stages=4, outputs=3, task=Task.CLASSES):
    """Each stage suits the values of the one before, so that every one affects the scores."""
    rng, unit = np.random.default_rng(seed), np.full(outputs, 0.002, np.float32)
    network = Network(task, Shape(*shape), (), unit, np.zeros(outputs), bool(rng.integers(2)))
    rows = network_rows(network, 24)
    passed = given = evaluate.as_map(network, rows)
    for index in range(stages):
        adds = index == stages - 1 or rng.random() < 0.15
        reads_input = passed is given or (index < stages - 1 and adds and rng.random() < 0.5)
        source = given if reads_input else passed
        window = (
            None
            if adds or rng.random() < 0.2
            else tuple(random_axis(rng, n) for n in source.shape[1:3])
        )
        x = evaluate.windows(Stage(Pool.SUM, window), source)
        kinds = [random_linear, random_trees, *([None] * (not adds and not reads_input))]
        make, width = (
            kinds[rng.integers(len(kinds))],
            outputs if adds else int(rng.choice([1, 2, 4, 9])),
        )
        operation = Pool(int(rng.integers(2, 5))) if make is None else make(rng, x, width)
        network = replace(
            network, stages=(*network.stages, Stage(operation, window, reads_input, adds))
        )
        passed = passed if adds else evaluate.activations(network, rows)[-1]
    return network


def fits(network):
    """Whether its values stay within the format's limits, which a long chain of sums may pass."""
    try:
        return bool(Model(network))
    except ValueError as error:
        assert "overflow" in str(error)
        return False


any_network = st.builds(
    random_network,
    st.integers(0, 9999),
    shape=st.sampled_from([(1, 1, 7), (1, 12, 3), (5, 6, 2), (8, 8, 1), (2, 1, 20)]),
    stages=st.integers(1, 6),
    outputs=st.sampled_from([1, 3, 10]),
    task=st.sampled_from(Task),
).filter(fits)


def assorted_networks():
    """Classifiers whose scores vary, and that between them use every kind of stage."""
    shapes = [(5, 6, 2), (1, 12, 3), (1, 1, 7), (8, 8, 1)]
    networks = filter(fits, (random_network(seed, shapes[seed % 4], 5) for seed in count()))
    varied = (
        n for n in networks if len(np.unique(evaluate.scores(n, network_rows(n, 50)), axis=0)) > 5
    )
    return list(islice(varied, 8))


def case(parts, count):
    """Rows, and the scores that a forest or a network must give for them."""
    if not isinstance(parts, Network):
        return rows_and_scores(parts, count)
    rows = network_rows(parts, count)
    return rows, evaluate.scores(parts, rows)
