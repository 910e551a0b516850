"""Random models of several stages, and rows for them."""

from dataclasses import replace
from itertools import count, islice

import numpy as np
from hypothesis import strategies as st

from forests import EXTREMES, random_forest, rows_and_scores
from treeattn.model import Linear, Model, Task, evaluate
from treeattn.model.filters import Filter, Filters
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


def random_trees(rng, x, outputs, projections=None):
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
        projections=int(rng.choice([0, 0, 3])) if projections is None else projections,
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


def random_filters(rng, x, outputs):
    _, taps, channels = x.shape
    scales = rng.integers((taps // 2).bit_length(), size=min(outputs, 4)).tolist()
    bank = tuple(Filter(scale, int(rng.integers(2 + 2**scale))) for scale in scales)
    size = np.median(np.abs(np.nan_to_num(x)).clip(max=1e9)) + 1
    exponent = rng.choice(
        [0, 0, 11 - round(np.log2(size)), -128, 127], channels, p=[0.3] * 3 + [0.05] * 2
    )
    offset = rng.integers(-99, 99, channels, dtype=np.int32) * int(rng.integers(2))
    return Filters(exponent.astype(np.int8), offset, bank)


def signal_network(seed=0, length=90, channels=2, outputs=3):
    """Filters, trees that slide along them, and pooling: the chain that firmware runs as one."""
    rng, unit = np.random.default_rng(seed), np.full(outputs, 0.002, np.float32)
    planar, stride = bool(rng.integers(2)), int(rng.integers(1, 4))
    network = Network(Task.CLASSES, Shape(1, length, channels), (), unit, np.zeros(outputs), planar)
    rows = network_rows(network, 24)
    x = evaluate.as_map(network, rows)

    def add(make, axis, width, adds=False):
        nonlocal network, x
        window = axis and (Axis(1, 1), axis)
        operation = make(rng, evaluate.windows(Stage(Pool.SUM, window), x), width)
        stage = Stage(operation, window, not network.stages, adds)
        network = replace(network, stages=(*network.stages, stage))
        x = evaluate.activations(network, rows)[-1]

    def boxes(*given):
        filters = random_filters(*given)
        return replace(filters, bank=tuple(Filter(f.scale, f.kind % 2) for f in filters.bank))

    def thresholds(*given):
        forest = random_trees(*given, projections=0)
        kinds = np.zeros_like(forest.conditions.kind)
        return replace(forest, conditions=replace(forest.conditions, kind=kinds))

    if front := [None, boxes, boxes, random_filters, random_linear][seed % 5]:
        add(front, Axis((length - 8) // stride + 1, 8, stride), 4)
    size, dilation, segments = rng.integers(1, [4, 3, 3]).tolist()
    step = 1 if front else stride
    positions = (x.shape[2] - dilation * (size - 1) - 1) // step + 1
    add(thresholds, Axis(positions, size, step, dilation), int(rng.choice([1, 3, 7, 40])))
    share = positions // segments
    pooled = Axis(segments, share + 2, 0) if rng.integers(2) else Axis(segments, share, share)
    add(lambda *_: Pool(int(rng.choice([Pool.SUM, Pool.MEAN]))), pooled, 0)
    add(random_linear, None, outputs, adds=True)
    return network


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
        kinds += [random_filters] * (not adds and x.shape[1] > 1)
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
).filter(fits) | st.builds(signal_network, st.integers(0, 9999)).filter(fits)


def assorted_networks():
    """Classifiers whose scores vary, and that between them use every kind of stage."""
    shapes = [(5, 6, 2), (1, 12, 3), (1, 1, 7), (8, 8, 1)]
    networks = filter(fits, (random_network(seed, shapes[seed % 4], 5) for seed in count()))
    varied = (
        n for n in networks if len(np.unique(evaluate.scores(n, network_rows(n, 50)), axis=0)) > 5
    )
    return [*islice(varied, 8), *filter(fits, map(signal_network, range(5)))]


def case(parts, count):
    """Rows, and the scores that a forest or a network must give for them."""
    if not isinstance(parts, Network):
        return rows_and_scores(parts, count)
    rows = network_rows(parts, count)
    return rows, evaluate.scores(parts, rows)
