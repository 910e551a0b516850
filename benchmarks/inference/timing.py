"""Times predictions on one thread, by the CPU time of the process."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np

ROWS = 100_000

Predict = Callable[[Any], Any]


def seconds(predict: Predict, rows: Any, budget: float = 0.2) -> float:
    """The fastest of as many calls as fit in the budget, and of at least two."""
    times: list[float] = []
    while sum(times) < budget or len(times) < 2:
        start = time.process_time()
        predict(rows)
        times.append(time.process_time() - start)
    return min(times)


def repeated(rows: np.ndarray, count: int = ROWS) -> np.ndarray:
    return np.resize(rows, (count, rows.shape[1]))


def batch_ns(predict: Predict, rows: Any) -> float:
    return round(seconds(predict, rows) / len(rows) * 1e9, 1)


def call_us(predict: Predict, rows: Any, size: int = 1) -> float:
    """Each call has other rows, so that no branch predictor learns their paths."""
    batches = [rows[at : at + size] for at in range(0, min(len(rows), 500 * size), size)]
    total = seconds(lambda batches: [predict(batch) for batch in batches], batches, 0.05)
    return round(total / len(batches) * 1e6, 2)
