"""What a model computes, in plain NumPy."""

import numpy as np
from numpy.typing import NDArray

from treeattn.model.forest import Conditions, Kind, Linear


def project(projection: Linear | None, rows: NDArray[np.float32]) -> NDArray[np.int32]:
    """The [rows, projections] integer features of float32 rows."""
    if projection is None:
        return np.zeros((len(rows), 0), np.int32)
    weights = projection.weights.T.astype(np.float64)
    sums = levels(projection, rows) @ weights  # exact: whole numbers below 2**53
    return (sums.astype(np.int32) + projection.bias) >> projection.shift


def levels(projection: Linear, rows: NDArray[np.float32]) -> NDArray[np.int8]:
    """The [rows, inputs] integers that a projection weighs."""
    scaled = rows[:, projection.columns] * np.exp2(projection.exponent.astype(np.float64))
    clamped = np.clip(np.floor(scaled) - projection.offset, -127, 127)
    return np.where(np.isnan(clamped), projection.fill, clamped).astype(np.int8)


def features(projection: Linear | None, rows: NDArray[np.float32]) -> NDArray[np.float64]:
    """The columns, and then the projections."""
    return np.hstack([rows, project(projection, rows)], dtype=np.float64)


def truths(
    conditions: Conditions, projection: Linear | None, rows: NDArray[np.float32]
) -> NDArray[np.bool_]:
    """Whether each condition holds, [rows, conditions]."""
    x = features(projection, rows)[:, conditions.feature]
    above = np.where(np.isnan(x), conditions.if_missing, x > conditions.value)
    others = np.where(conditions.kind == Kind.EQUALS, x == conditions.value, np.isnan(x))
    return np.where(conditions.kind == Kind.ABOVE, above, others)
