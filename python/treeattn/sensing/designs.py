"""The networks among which validation chooses. Each is a function of one width."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from torch import nn

from treeattn.nn.filters import BandFilters, BoxFilters
from treeattn.nn.rounding import round_weights
from treeattn.nn.tree_conv import TreeConv1d, TreeConv2d

_POSITIONS = 32  # of a signal's trees: a word of a microcontroller
_SIDE = 14  # positions along an image's shorter side, after the first layer
_INPUTS = 512  # of a tree layer; each costs training time, and a bit of each slot as they double
_SEGMENTS = 4  # keep the order of things, in time or along a side
_NOISE = 0.3  # in cuts
_BITS = 4  # of leaves and weights


@dataclass(frozen=True)
class Problem:
    places: tuple[int, ...]  # the time, or the height and width
    channels: int
    outputs: int
    filters: int | None  # learned ones in the first layer, if the user says so


@dataclass(frozen=True)
class Design:
    """`layers(problem, width, pace)`. A pace above 1 reads that many times fewer positions."""

    name: str
    layers: Callable[[Problem, int, int], Iterator[nn.Module]]
    widths: range  # the least that is of use, to the most that is worth its time
    ordered: bool  # whether it tells where something happens, so that warping can teach it


def _trees(channels: int, outputs: int, taps: int, trees: int, dilation: int = 1) -> TreeConv1d:
    cuts = 7 if 7 * channels * taps <= _INPUTS else 3
    return TreeConv1d(
        channels,
        outputs,
        taps,
        dilation=dilation,
        trees=trees,
        cuts=cuts,
        leaf_bits=_BITS,
        noise=_NOISE,
    )


def _boxes(p: Problem, most_scales: int, positions: int) -> BoxFilters:
    """The longest filter takes a quarter of the window, and many channels get fewer."""
    (time,) = p.places
    scales = min(most_scales, (time // 4).bit_length() - 1, max(32 // p.channels, 1))
    return BoxFilters(p.channels, scales, stride=math.ceil((time - 2**scales + 1) / positions))


def _head(channels: int, segments: tuple[int, ...], outputs: int) -> Iterator[nn.Module]:
    pool = nn.AdaptiveAvgPool1d if len(segments) == 1 else nn.AdaptiveAvgPool2d
    yield from (pool(segments), nn.Flatten())
    yield round_weights(
        nn.Linear(channels * math.prod(segments), outputs), _BITS + (len(segments) == 1)
    )


def _sliding_trees(p: Problem, width: int, pace: int) -> Iterator[nn.Module]:
    yield (boxes := _boxes(p, 6, _POSITIONS // pace))
    yield from (_trees(boxes.out_channels, p.outputs, 1, width), nn.AdaptiveAvgPool1d(1))
    yield nn.Flatten()


def _segmented_trees(p: Problem, width: int, pace: int) -> Iterator[nn.Module]:
    yield (boxes := _boxes(p, 3, 2 * _POSITIONS // pace))
    positions = (p.places[0] - boxes.kernel_size) // boxes.stride + 1
    hidden = min(max(width // 2, 2), 12)
    yield from (
        _trees(boxes.out_channels, hidden, 2, width, 2),
        nn.BatchNorm1d(hidden, affine=False),
    )
    yield from _head(hidden, (min(_SEGMENTS, positions - 2),), p.outputs)


def _band_trees(p: Problem, width: int, pace: int) -> Iterator[nn.Module]:
    """Fine bands, and wide ones that a shifted tone stays within."""
    (time,) = p.places
    size = max(min(time // 3, 128, 256 // p.channels) // pace, 4)
    size = 1 << (size.bit_length() - 1)
    # An odd stride meets most tones at all phases.
    stride = (time - size) * pace // _POSITIONS | 1
    yield (bands := BandFilters(p.channels, (max(size // 4, 2), size), stride=stride))
    yield from (nn.AdaptiveAvgPool1d(1), _trees(bands.out_channels, p.outputs, 1, width))
    yield nn.Flatten()


def _ramps(convolution: nn.Conv1d | nn.Conv2d, *pool: nn.Module) -> Iterator[nn.Module]:
    norm = nn.BatchNorm1d if isinstance(convolution, nn.Conv1d) else nn.BatchNorm2d
    # After a pool, a gain that turned negative would harden to a stage of its own.
    yield from (round_weights(convolution, _BITS), norm(convolution.out_channels), *pool, nn.ReLU())


def _signal_ramps(p: Problem, width: int, pace: int) -> Iterator[nn.Module]:
    """Three convolutions, whose strides leave a few positions for each segment."""
    (time,), channels = p.places, p.channels
    for later in (2, 1, 0):
        stride = math.ceil((time * pace / (4 * _SEGMENTS)) ** (1 / (later + 1)))
        size, outputs = 2 * min(stride, 8) + 1, (later == 2 and p.filters) or width
        yield from _ramps(nn.Conv1d(channels, outputs, size, stride, size // 2, bias=False))
        time, channels = math.ceil(time / stride), outputs
    yield from _head(channels, (min(_SEGMENTS, time),), p.outputs)


def _first_window(p: Problem, size: int, pace: int) -> tuple[int, int, list[int]]:
    """An image's first window grows with it: its size, its stride and its positions."""
    side = min(p.places)
    stride = min(max(round(side / _SIDE), 1) * pace, side // 2)
    size = min(max(size if side >= _SIDE else 3, stride + 1), side - 1)
    return size, stride, [(n - size) // stride + 1 for n in p.places]


def _pixel_trees(p: Problem, width: int, pace: int) -> Iterator[nn.Module]:
    size, stride, places = _first_window(p, 7 if p.channels == 1 else 5, pace)
    hidden, cuts = min(max(width * 2 // 3, 2), 32), 3 if p.channels * size**2 * 3 <= _INPUTS else 1
    yield TreeConv2d(p.channels, hidden, size, stride=stride, trees=width, cuts=cuts, leaf_bits=3)
    yield from (nn.BatchNorm2d(hidden), nn.ReLU())
    yield from _head(hidden, tuple(min(_SEGMENTS, n) for n in places), p.outputs)


def _image_ramps(p: Problem, width: int, pace: int) -> Iterator[nn.Module]:
    """Three convolutions, which are padded only where they would run out of places."""
    size, stride, places = _first_window(p, 5, pace)
    first, last = p.filters or max(round(0.6 * width), 2), round(1.2 * width)
    yield from _ramps(nn.Conv2d(p.channels, first, size, stride, bias=False))
    pooled = min(places) >= 6
    for channels, pool in (((first, width), [nn.MaxPool2d(2)] * pooled), ((width, last), [])):
        padding = int(min(places) < (10 if pool else 5))
        yield from _ramps(nn.Conv2d(*channels, 3, padding=padding, bias=False), *pool)
        places = [(n - 2 + 2 * padding) // (1 + len(pool)) for n in places]
    yield from _head(last, tuple(min(3, n) for n in places), p.outputs)


_TREES, _CHANNELS = range(1, 193), range(2, 65)
SIGNAL_TREES = (
    Design("sliding trees", _sliding_trees, _TREES, ordered=False),
    Design("trees on bands", _band_trees, _TREES, ordered=False),
    Design("sliding trees in segments", _segmented_trees, _TREES, ordered=True),
)
SIGNAL_RAMPS = Design("learned filters and ramps", _signal_ramps, _CHANNELS, ordered=True)
IMAGE_TREES = (Design("sliding trees in segments", _pixel_trees, _TREES, ordered=True),)
IMAGE_RAMPS = Design("learned filters and ramps", _image_ramps, _CHANNELS, ordered=True)


def designs_for(p: Problem) -> tuple[Design, ...]:
    trees, ramps = (
        (SIGNAL_TREES, SIGNAL_RAMPS) if len(p.places) == 1 else (IMAGE_TREES, IMAGE_RAMPS)
    )
    return (*trees, ramps) if p.filters is None else (ramps,) if p.filters else trees
