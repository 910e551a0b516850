"""Compares `Model.costs` and `max_instructions` with the default export's measured costs."""

import pandas as pd

from inference import firmware
from inference.cases import fitted, load_table, parse_arguments
from record import record

TABLES = ("abalone", "connect4", "crop", "elevators", "kin8nm", "mushroom", "nursery", "optdigits")
TABLES += ("pendigits", "phoneme", "pol", "segment", "shuttle", "spambase", "winequality")
BUDGETS = ({"max_bytes": 2048}, {"max_instructions": 3500})  # which did not set the constants


def main() -> None:
    options, results = parse_arguments(__doc__, TABLES).parse_args(), []
    for name in options.tables:
        table = load_table(options.data, name, options.cache)
        for budget in BUDGETS:
            case = fitted(table, **budget)
            measured = firmware.measure_export(case.model, case.rows)
            estimate = case.model.costs()._asdict()
            ratios = {f"{k}_ratio": round(estimate[k] / measured[k], 3) for k in estimate}
            results.append({"table": name} | budget | measured | ratios)
    print(pd.DataFrame(results).to_string())
    record(options.out, results)


if __name__ == "__main__":
    main()
