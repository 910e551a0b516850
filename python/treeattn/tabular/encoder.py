"""The column encoder: the conditions that slots may read, and the one-byte codes behind them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from treeattn.model import Conditions, Kind
from treeattn.tabular.cuts import splits, thresholds, with_quantiles

_MAX_CUTS = 127  # for one column
_MAX_CODE = 255
_MAX_EQUALS = 48  # categories of one column that can be asked for one by one
_FEW_CATEGORIES = 4  # more than this, and ranges of them can be asked for too


@dataclass(frozen=True)
class Group:
    """Conditions of one kind on one column. Their truth follows from one code."""

    column: int
    kind: Kind
    values: NDArray[np.float32]  # ascending
    stand_in: float = np.nan  # what ABOVE takes a missing value for

    def codes(self, cells: NDArray[np.float32]) -> np.ndarray:
        if self.kind == Kind.MISSING:
            return np.isnan(cells)
        if self.kind == Kind.ABOVE:
            return np.searchsorted(self.values, np.where(np.isnan(cells), self.stand_in, cells))
        place = np.searchsorted(self.values, cells).clip(max=len(self.values) - 1)
        return np.where(self.values[place] == cells, place + 1, 0)


@dataclass(frozen=True)
class Encoder:
    groups: tuple[Group, ...]

    @property
    def size(self) -> int:
        return sum(len(group.values) for group in self.groups)

    def codes(self, rows: NDArray[np.float32]) -> NDArray[np.uint8]:
        codes = np.empty((len(rows), len(self.groups)), np.uint8)
        for start in range(0, len(rows), 4096):
            block = np.asfortranarray(rows[start : start + 4096])
            for at, group in enumerate(self.groups):
                codes[start : start + 4096, at] = group.codes(block[:, group.column])
        return codes

    def ranges(self) -> NDArray[np.int32]:
        """For each condition: its code's place, and the lowest and highest code it holds for."""
        ranges = [
            (at, code, code if group.kind == Kind.EQUALS else 255)
            for at, group in enumerate(self.groups)
            for code in range(1, len(group.values) + 1)
        ]
        return np.array(ranges, np.int32).reshape(-1, 3)

    @cached_property
    def conditions(self) -> Conditions:
        pairs = [(group, value) for group in self.groups for value in group.values]
        return Conditions(
            feature=np.array([group.column for group, _ in pairs], np.int32),
            kind=np.array([group.kind for group, _ in pairs], np.uint8),
            value=np.array([value for _, value in pairs], np.float32),
            if_missing=np.array([group.stand_in > value for group, value in pairs], bool),
        )


class BinMapper:
    """What each column says about the target on its own. Encoders of any size follow from it.

    `target` is class indices `[rows]`, or real numbers `[rows, V]` of unit variance.
    """

    def __init__(
        self,
        rows: NDArray[np.float32],
        categorical: NDArray[np.bool_],
        target: np.ndarray,
        weight: np.ndarray | None,
        most: int,
    ) -> None:
        cuts = int(np.clip(4 * most // max(rows.shape[1], 1), 1, _MAX_CUTS // 2))
        self.columns = [
            _Column(at, rows[:, at], categorical[at], target, weight, cuts)
            for at in range(rows.shape[1])
        ]
        self._encoders: dict[int, Encoder] = {}

    def ranking(self) -> list[int]:
        """The columns that vary, the most telling first."""
        varying = (column for column in self.columns if column.size(1))
        return [column.index for column in sorted(varying, key=lambda c: -c.gains.sum())]

    def encoder(self, size: int) -> Encoder:
        """About `size` conditions: half where they gain most, and half spread over the columns."""
        if size not in self._encoders:
            self._encoders[size] = self._encoder(size)
        return self._encoders[size]

    def fine(self, cuts: int, most: int) -> Encoder:
        """For greedy trees: so many thresholds on each of `most` columns, and every category."""
        groups = []
        for column in (self.columns[index] for index in sorted(self.ranking()[:most])):
            own = column.groups(cuts // 2, cuts)
            groups += [group for group in own if group.kind != Kind.EQUALS]
            if len(column.equals):
                listed = column.distinct if len(column.equals) > 1 else column.equals
                parts = np.array_split(listed, -(-len(listed) // _MAX_CODE))
                groups += [Group(column.index, Kind.EQUALS, part) for part in parts]
        return Encoder(tuple(groups)) if groups else self.encoder(1)

    def _encoder(self, size: int) -> Encoder:
        kept = [self.columns[index] for index in sorted(self.ranking()[:size])]
        if not kept:  # a slot must read something, even where every column is constant
            return Encoder((Group(0, Kind.MISSING, np.zeros(1, np.float32)),))
        gains = np.sort(np.concatenate([column.gains for column in kept] + [[0]]))[::-1]
        least = gains[min(max((size - len(kept)) // 2, 0), len(gains) - 1)]
        aimed = [int((column.gains > least).sum()) for column in kept]

        def groups_size(spread: int) -> int:
            return sum(c.size(n + spread) for c, n in zip(kept, aimed, strict=True))

        spread = max((n for n in range(_MAX_CUTS) if groups_size(n) <= size), default=0)
        pairs = zip(kept, aimed, strict=True)
        return Encoder(
            tuple(
                g for c, n in pairs for g in c.groups(max(n, 1), min(max(n + spread, 1), _MAX_CUTS))
            )
        )


class _Column:
    def __init__(
        self,
        index: int,
        cells: NDArray[np.float32],
        categorical: bool,
        target: np.ndarray,
        weight: np.ndarray | None,
        cuts: int,
    ) -> None:
        self.index, self.categorical = index, categorical
        missing = np.isnan(cells)
        self.gaps = bool(missing.any() and not missing.all())
        known = np.sort(cells[~missing])
        self.stand_in = float(known[len(known) // 2]) if len(known) else 0.0
        self.distinct, ranks, self.counts = np.unique(
            np.where(missing, self.stand_in, cells), return_inverse=True, return_counts=True
        )
        self.ranks, self.gains = np.zeros(0, np.intp), np.zeros(0)
        if len(self.distinct) > 1:
            self.ranks, self.gains = splits(ranks, target, weight, cuts)
        # Two categories need one question, unless a third answer is "missing".
        frequent = np.argsort(-self.counts, kind="stable")
        asked = len(frequent) if len(frequent) > 2 or self.gaps else len(frequent) - 1
        self.equals = self.distinct[frequent[: min(asked, _MAX_EQUALS) * categorical]]
        ordered = not categorical or len(self.distinct) > _FEW_CATEGORIES
        self.most_cuts = min(len(self.distinct) - 1, _MAX_CODE) * ordered

    def size(self, wanted: int) -> int:
        wanted = max(wanted, 1)
        return (
            min(wanted, self.most_cuts, _MAX_CUTS) + min(wanted + 2, len(self.equals)) + self.gaps
        )

    def groups(self, aimed: int, wanted: int) -> list[Group]:
        groups = []
        if self.most_cuts:
            best = self.ranks[np.argsort(-self.gains, kind="stable")[:aimed]]
            ranks = with_quantiles(best, self.counts, min(wanted, self.most_cuts))
            values = np.unique(thresholds(self.distinct, self.counts, ranks))
            groups.append(Group(self.index, Kind.ABOVE, values, self.stand_in))
        if len(self.equals):
            groups.append(Group(self.index, Kind.EQUALS, np.sort(self.equals[: wanted + 2])))
        if self.gaps:
            groups.append(Group(self.index, Kind.MISSING, np.zeros(1, np.float32)))
        return groups
