"""rows.py MODEL CSV: writes the firmware's input, rows.bin, and Python's answers, expected.txt."""

import sys

import pandas as pd

import treeattn
from treeattn.model import Task, to_rows

model, table = treeattn.Model.load(sys.argv[1]), pd.read_csv(sys.argv[2])
to_rows(table, model.schema).tofile("rows.bin")

form = "" if model.task is Task.CLASSES else ".6g"
with open("expected.txt", "w", encoding="utf-8") as expected:
    for answer, scores in zip(model.predict(table), model.scores(table), strict=True):
        print(f"{answer:{form}}:", *scores, file=expected)
