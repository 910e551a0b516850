"""One model through each of the ways in which it can be called."""

import ctypes
import os
import subprocess
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from inference.cases import Case
from inference.timing import batch_ns, call_us, repeated
from treeattn.model import Model

HEADER_ROWS = 2_000
LOOP = """#include "model.h"
extern "C" void run(const float* rows, int count, int32_t* scores) {
  for (int r = 0; r < count; ++r) {
    model_scores(rows + r * MODEL_N_COLUMNS, scores + r * MODEL_N_OUTPUTS);
  }
}
"""


def header_ns(model: Model, rows: np.ndarray, unroll: bool) -> float:
    with tempfile.TemporaryDirectory() as folder:
        model.export(Path(folder, "model.h"), unroll=unroll)
        Path(folder, "loop.cpp").write_text(LOOP)
        command = ["c++", "-std=c++17", "-O2", "-shared", "-fPIC", "loop.cpp", "-o", "loop.so"]
        subprocess.run(command, cwd=folder, check=True)
        run = ctypes.CDLL(f"{folder}/loop.so").run
    expected = model.scores(rows)
    scores = np.zeros_like(expected)
    ns = batch_ns(lambda rows: run(rows.ctypes, len(rows), scores.ctypes), rows)
    np.testing.assert_array_equal(scores, expected)
    return ns


def through_each(case: Case) -> dict:
    """Nanoseconds a row, and microseconds a call."""
    torch.set_num_threads(1)
    model, rows = case.model, repeated(case.rows)
    predict, operator = partial(model.predict, threads=1), model.to_torch().scores
    frame = case.table.frames[1].iloc[np.resize(np.arange(len(case.rows)), len(rows))]
    with mock.patch.dict(os.environ, TREEATTN_ISA="baseline"):
        baseline = partial(Model(model.forest).predict, threads=1)
    return {
        f"{dtype}_{order}_ns": batch_ns(predict, np.asarray(rows, dtype, order))
        for dtype in ("float32", "float64")
        for order in "CF"
    } | {
        "frame_ns": batch_ns(partial(case.named.predict, threads=1), frame),
        "operator_ns": batch_ns(operator, torch.from_numpy(rows)),
        "baseline_ns": batch_ns(baseline, rows),
        "header_ns": header_ns(model, rows[:HEADER_ROWS], unroll=False),
        "unrolled_ns": header_ns(model, rows[:HEADER_ROWS], unroll=True),
        "row_us": call_us(predict, rows),
        "64_rows_us": call_us(predict, rows, 64),
        "operator_row_us": call_us(operator, torch.from_numpy(rows)),
    }
