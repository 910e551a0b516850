"""What the slots of a tree may read: all the inputs, the most telling ones, or sums of them too."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from treeattn.hardening.linear import with_weights
from treeattn.io.function import Bits, BooleanFunction
from treeattn.model import Conditions, Forest, Linear, Model
from treeattn.model.evaluate import truths
from treeattn.model.forest import above

_SAMPLE_ROWS = 2**13
_CLIMBS = 3
_CLIMB_INPUTS = 256  # that a sweep tries in each place


@dataclass(frozen=True)
class Features:
    """Propositions `feature > value` about rows of `n_inputs` bits."""

    name: str
    n_inputs: int
    feature: NDArray[np.int32]
    value: NDArray[np.float32]
    projection: Linear | None = None

    @classmethod
    def of_inputs(cls, n_inputs: int, chosen: NDArray | None = None) -> "Features":
        feature = np.arange(n_inputs) if chosen is None else chosen
        name = "all inputs" if chosen is None else f"{len(chosen)} chosen inputs"
        return cls(name, n_inputs, feature.astype(np.int32), np.full(len(feature), 0.5, np.float32))

    @property
    def conditions(self) -> Conditions:
        return above(self.feature, self.value)

    def with_sums(self, weights: NDArray, cuts: NDArray, levels: int) -> "Features":
        """Adds `weights[p] @ signs > cuts[p, c]`, where `signs` are these inputs as 1 and -1.

        The weights are rounded to `levels` on either side of zero.
        """
        scale = levels / np.abs(weights).max(axis=1, keepdims=True)
        whole = np.round(weights * scale).astype(np.int8)
        values = np.floor((cuts * scale + whole.sum(axis=1, keepdims=True)) / 2)
        reach = levels * len(self.feature)
        zeros = np.zeros(len(self.feature), np.int8)
        projection = with_weights(Linear.reading(self.feature, zeros, zeros, zeros), whole)
        sums = self.n_inputs + np.arange(len(whole), dtype=np.int32).repeat(cuts.shape[1])
        return replace(
            self,
            name=f"{self.name} and sums of them",
            feature=np.append(self.feature, sums),
            value=np.append(self.value, values.clip(-reach, reach)).astype(np.float32),
            projection=projection,
        )

    def read(self, inputs: Bits) -> Bits:
        if self.projection is None:
            return inputs[:, self.feature]
        return truths(self.conditions, self.projection, inputs.astype(np.float32))


def influence(forest: Forest, function: BooleanFunction) -> NDArray[np.float64]:
    """For each input, the share of the predicted bits that change when it is flipped."""
    model, shares = Model(forest), np.zeros(function.shape[0])
    rows = function.inputs[:: 1 + len(function) // _SAMPLE_ROWS].astype(np.float32)
    predicted = model.predict(rows)
    for i in np.unique(model.forest.conditions.feature):
        rows[:, i] = 1 - rows[:, i]
        shares[i] = (model.predict(rows) != predicted).mean()
        rows[:, i] = 1 - rows[:, i]
    return shares


def telling_inputs(function: BooleanFunction, count: int, random: np.random.Generator) -> Features:
    """Searches for `count` inputs such that rows which agree on them agree on the outputs too.

    That judges inputs together, so it finds those that say nothing alone, as in a parity.
    """
    sample = function.take(random.permutation(len(function))[:_SAMPLE_ROWS])
    mean = (sample.outputs & sample.care).sum(0) / np.maximum(sample.care.sum(0), 1)
    # Under random signs, the product of two rows' sums is on average their inner product.
    target = ((sample.outputs - mean) * sample.care) @ random.choice([-1.0, 1.0], len(mean))
    columns = np.ascontiguousarray(sample.inputs.T)
    _, chosen = max(_climb(columns, target, count, random) for _ in range(_CLIMBS))
    return Features.of_inputs(len(columns), np.sort(chosen))


def _climb(
    columns: Bits, target: NDArray, count: int, random: np.random.Generator
) -> tuple[float, list[int]]:
    """Swaps one input at a time, from a random start, while that helps."""
    chosen = random.permutation(len(columns))[:count].tolist()
    before, best = -np.inf, _agreement(_cells(columns[chosen]), target)
    while best > before:
        before = best
        for _ in range(count):
            dropped = chosen.pop(0)
            cells = 2 * _cells(columns[chosen])
            others = set(random.permutation(len(columns))[:_CLIMB_INPUTS].tolist()) - set(chosen)
            score, found = max((_agreement(cells + columns[i], target), i) for i in others)
            chosen.append(found if score > best + 1e-9 else dropped)
            best = score if score > best + 1e-9 else best
    return best, chosen


def _cells(columns: Bits) -> NDArray[np.int64]:
    return 2 ** np.arange(len(columns)) @ columns


def _agreement(cells: NDArray[np.int64], target: NDArray) -> float:
    """The mean product of the targets of two different rows in one cell."""
    sums, sizes = np.bincount(cells, target), np.bincount(cells)
    return (sums @ sums - target @ target) / max(sizes @ sizes - len(cells), 1)
