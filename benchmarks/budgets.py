"""Accuracy against instructions and flash on a Cortex-M3 and M0+, for treeattn and three rivals."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from inference import boosting, firmware, in_c, mlp
from inference.cases import Table, fitted, load_table, parse_arguments
from record import record

TABLES = ("letter", "magic", "adult", "california")
INSTRUCTIONS = (750, 1500, 3000, 6000, 12_000)
HIDDEN = (4, 8, 16, 32, 64, 128)
FORESTS = ((6, 2), (8, 4), (8, 8), (12, 4), (12, 8), (16, 8))  # depth and trees
NODES = (100, 300, 1000, 3000, 10_000)  # LightGBM gets its best settings within each

Entry = tuple[str, float, Callable[..., dict]]  # a rival, its points, and what measures it on a cpu


def entries(table: Table) -> Iterator[Entry]:
    for budget in INSTRUCTIONS:
        case = fitted(table, max_instructions=budget)
        for name, unroll in (("treeattn", False), ("treeattn, unrolled", True)):
            yield name, case.points, partial(firmware.measure_export, case.model, case.rows, unroll)
    for name, points, source in rivals(table):
        yield name, points, partial(firmware.measure_source, *source)


def rivals(table: Table) -> Iterator[tuple[str, float, in_c.Firmware]]:
    for hidden in HIDDEN:
        network = table.cached(f"mlp-{hidden}", partial(mlp.train, table, hidden))
        yield "int8 MLP", network.points, in_c.int8_mlp(table, network)
    for depth, trees in FORESTS:
        forest, curve = table.cached(f"forest-{depth}", partial(in_c.random_forest, table, depth))
        yield "emlearn", curve[trees - 1], in_c.emlearn_forest(table, forest, trees)
    ladder = boosting.ladder(table)
    for most in NODES:
        fitting = [(m, at) for m in ladder for at in np.flatnonzero(m.nodes <= most)]
        if fitting:
            model, at = max(fitting, key=lambda pair: pair[0].curve[pair[1]])
            yield "LightGBM", model.curve[at], in_c.boosted_trees(table, model.text, int(at) + 1)


def main() -> None:
    options, results = parse_arguments(__doc__, TABLES).parse_args(), []
    for name in options.tables:
        for rival, points, measure in entries(load_table(options.data, name, options.cache)):
            for cpu in (firmware.M3, firmware.M0):
                entry = {"table": name, "rival": rival, "points": points, "cpu": cpu}
                results.append(entry | measure(cpu=cpu))
                print(results[-1], flush=True)
    record(options.out, results)


if __name__ == "__main__":
    main()
