"""Compares `Model.costs` with the default export's measured flash, RAM and instructions.

Each argument is a model file and a table of rows for it, as MODEL:TABLE.
"""

import sys

import numpy as np
import pandas as pd

from inference import firmware
from treeattn import Model
from treeattn.model import to_rows


def main() -> None:
    ratios = {}
    for argument in sys.argv[1:]:
        path, table = argument.split(":")
        model = Model.load(path)
        rows = np.ascontiguousarray(to_rows(pd.read_csv(table), model.schema))
        measured = firmware.measure_export(model, rows)
        ratios[path] = {
            name: cost / measured[name] for name, cost in model.costs()._asdict().items()
        }
        ratios[path] |= {f"measured {name}": cost for name, cost in measured.items()}
    print(pd.DataFrame.from_dict(ratios, "index").round(2).to_string())


if __name__ == "__main__":
    main()
