"""rows.py MODEL CSV: writes the firmware's input, rows.bin, and Python's answers, expected.txt."""

import sys

import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view

import treeattn
from treeattn.model import Task, to_rows

model, table = treeattn.Model.load(sys.argv[1]), pd.read_csv(sys.argv[2])
if (sensor := model.schema.sensor) is None:
    to_rows(table, model.schema).tofile("rows.bin")
else:
    samples = table[list(sensor.channels)].to_numpy(sensor.kind.replace("float", "float32"))
    samples.tofile("rows.bin")
    length = model.schema.shape[0]
    table = sliding_window_view(samples, length, 0)[:: sensor.pace(length)].transpose(0, 2, 1)

form = "" if model.task is Task.CLASSES else ".6g"
with open("expected.txt", "w", encoding="utf-8") as expected:
    for answer, scores in zip(model.predict(table), model.scores(table), strict=True):
        print(f"{answer:{form}}:", *scores, file=expected)
