"""treeattn within an int8 MLP's flash and instructions on a Cortex-M3, and within half of both.

Both learn from the same int8 rows, and give a class or a whole score. The MLP is the narrowest that
comes within the tolerance of the best one's test score, and rounding its weights is taken as free.
"""

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from inference import firmware, in_c, mlp
from inference.cases import TOLERANCE, Table, fitted, load_table, parse_arguments
from record import record

TABLES = ("letter", "magic", "adult", "california", "pol")
HIDDEN = (4, 8, 16, 32, 64, 128)
ROUNDS = 3  # of fitting


def as_int8(table: Table) -> Table:
    """Each column's range goes to 255 steps, unless it has small whole numbers or categories."""
    frames = [frame.copy() for frame in table.frames]
    for name in frames[0].select_dtypes("number"):
        column = table.frames[0][name]
        if (column % 1 == 0).all() and column.abs().max() < 128:
            continue
        low, high = column.quantile([0.001, 0.999])
        for frame in frames:
            frame[name] = ((frame[name] - low) / (high - low) * 254 - 127).round().clip(-127, 127)
    frames = [frame.fillna(dict.fromkeys(frame.select_dtypes("number"), 0)) for frame in frames]
    (cache := table.cache / "int8").mkdir(exist_ok=True)
    return replace(table, cache=cache, frames=(frames[0], frames[1]))


def rival(table: Table) -> dict:
    networks = [table.cached(f"mlp-{n}", partial(mlp.train, table, n)) for n in HIDDEN]
    best = max(network.points for network in networks)
    network = next(each for each in networks if each.points >= best - TOLERANCE)
    costs = firmware.measure_source(*in_c.int8_mlp(table, network))
    return {"hidden": network.hidden, "points": network.points} | costs


def within(table: Table, flash: int, instructions: int) -> dict | None:
    """Of the models whose export keeps to both, the best on the training rows.

    `max_bytes` leaves out the code, and `max_instructions` counts rows of floats, so each round
    moves them by what the last export has left or lacked.
    """
    size, time, fitting = flash // 2, instructions, []
    for _ in range(ROUNDS):
        case = fitted(table, max_bytes=size, max_instructions=time)
        rows = np.nan_to_num(case.rows, nan=-1).astype(np.int8)
        costs = firmware.measure_export(case.model, rows, whole=True)
        spare = flash / costs["flash"], instructions / costs["instructions"]
        if min(spare) >= 1:
            trained = table.points(case.named.predict(table.frames[0]), table.targets[0])
            fitting.append((trained, case.describe() | costs))
        size = max(int(case.model.nbytes * 0.97 * spare[0] ** (1 + (spare[0] < 1))), 60)
        time = int(case.model.costs().instructions * 0.97 * spare[1])
    return max(fitting, key=lambda pair: pair[0])[1] if fitting else None


def main() -> None:
    options, results = parse_arguments(__doc__, TABLES).parse_args(), []
    for name in options.tables:
        table = as_int8(load_table(options.data, name, options.cache))
        network = rival(table)
        results.append({"table": name, "contender": "int8 MLP"} | network)
        for share in (1, 0.5):
            own = within(table, *(int(share * network[k]) for k in ("flash", "instructions")))
            results.append({"table": name, "contender": "treeattn", "share": share} | (own or {}))
        print(pd.DataFrame(results[-3:]).to_string(), flush=True)
    record(options.out, results)


if __name__ == "__main__":
    main()
