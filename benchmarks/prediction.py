"""Times Model.predict on one thread, from floats to labels, beside rivals of equal accuracy."""

import time
from functools import partial

import numpy as np

from inference import boosting, mlp, same_trees
from inference.boosting import Predict
from inference.cases import Case, Table, cases, parse_arguments, summary
from record import record
from treeattn import _engine
from treeattn.model import Model

ROWS = 100_000
TRIAL_ROWS = 2_000  # every rival is timed on these, and those near the fastest on all rows
SAME_SHAPES = ((64, 4), (16, 8))  # trees and depth


def seconds(call: partial) -> float:
    """The fastest call in a third of a second, or a single slow one."""
    times: list[float] = []
    while sum(times) < 0.3:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def batch_ns(predict: Predict, rows: np.ndarray, count: int = ROWS) -> float:
    many = np.resize(rows, (count, rows.shape[1]))
    return round(seconds(partial(predict, many)) / count * 1e9, 1)


def row_us(predict: Predict, rows: np.ndarray) -> float:
    """Each call has another row, so that no branch predictor learns the path."""
    singles = list(rows[:1000, None])
    return round(
        seconds(partial(lambda: [predict(row) for row in singles])) * 1e6 / len(singles), 2
    )


def against_boosting(case: Case, reuse: bool) -> list[dict]:
    table, entries = case.table, []
    for model, needed, timed in boosting.contenders(case, reuse):
        for runtime, predict in boosting.runtimes(table, model, timed).items():
            points = table.points(
                predict(table.x_test[:TRIAL_ROWS]).ravel(), table.y_test[:TRIAL_ROWS]
            )
            entry = {
                "model": model.name,
                "rounds": needed,
                "timed_rounds": timed,
                "points": model.curve[needed - 1],
                "runtime": runtime,
                "trial_points": points,
                "trial_ns": batch_ns(predict, table.x_test, TRIAL_ROWS),
                "row_us": row_us(predict, table.x_test),
            }
            entries.append((entry, predict))
    fastest = min(entry["trial_ns"] for entry, _ in entries)
    for entry, predict in entries:
        if entry["trial_ns"] < 2 * fastest:
            entry["ns"] = batch_ns(predict, table.x_test)
    return [entry for entry, _ in entries]


def against_mlp(case: Case) -> dict:
    network, rows = mlp.smallest(case), mlp.inputs(case.table, case.table.x_test)
    session = mlp.onnx_session(mlp.to_onnx(network, case.table.regression))

    def predict(batch: np.ndarray, step: int) -> list:
        return [
            session.run(None, {"rows": batch[at : at + step]}) for at in range(0, len(batch), step)
        ]

    return {
        "hidden": network.hidden,
        "points": network.points,
        "ns": min(batch_ns(partial(predict, step=step), rows) for step in (1024, ROWS)),
        "row_us": row_us(lambda row: session.run(None, {"rows": row}), rows),
    }


def on_the_same_trees(table: Table, n_trees: int, depth: int) -> dict:
    name = f"same-{n_trees}-{depth}"
    forest = table.cached(name, partial(same_trees.one_slot_forest, table, n_trees, depth))
    path = table.cache / f"{name}.so"
    if not path.exists():
        boosting.build_tl2cgen(same_trees.to_treelite(forest), table.x_train, path)
    model, rival, rows = Model(forest), boosting.load_tl2cgen(path), table.x_test
    np.testing.assert_array_equal(model.scores(rows), rival(rows).reshape(len(rows), -1))
    return {
        "table": table.name,
        "trees": n_trees,
        "depth": depth,
        "ns": batch_ns(partial(model.predict, threads=1), rows),
        "tl2cgen_ns": batch_ns(lambda batch: table.decide(rival(batch)), rows),
    }


def measure(case: Case, reuse: bool) -> dict:
    ours = partial(case.model.predict, threads=1)
    result = case.describe() | {
        "ns": batch_ns(ours, case.rows),
        "all_threads_ns": batch_ns(case.model.predict, case.rows),
        "row_us": row_us(case.model.predict, case.rows),
        "boosting": against_boosting(case, reuse),
        "mlp": against_mlp(case),
    }
    rivals = result["boosting"]
    ratios = {
        "batch": min(rival["ns"] for rival in rivals if "ns" in rival) / result["ns"],
        "row": min(rival["row_us"] for rival in rivals) / result["row_us"],
        "mlp": result["mlp"]["ns"] / result["ns"],
    }
    return result | {"ratios": {name: round(ratio, 2) for name, ratio in ratios.items()}}


def main() -> None:
    parser = parse_arguments(__doc__)
    parser.add_argument("--reuse", action="store_true", help="time cached rivals of fewer rounds")
    options = parser.parse_args()
    models, same = [], {}
    for case in cases(options):
        models.append(measure(case, options.reuse))
        print({key: value for key, value in models[-1].items() if key != "boosting"}, flush=True)
        if case.table.name not in same:
            same[case.table.name] = [on_the_same_trees(case.table, *shape) for shape in SAME_SHAPES]
    same_trees_ = [entry for entries in same.values() for entry in entries]
    ratios = {name: summary([m["ratios"][name] for m in models]) for name in models[0]["ratios"]}
    ratios["same_trees"] = summary([entry["tl2cgen_ns"] / entry["ns"] for entry in same_trees_])
    print(ratios)
    results = {"ratios": ratios, "models": models, "same_trees": same_trees_}
    record(options.out, {"instruction_set": _engine.instruction_set()} | results)


if __name__ == "__main__":
    main()
