"""Times Model.predict on one thread, from floats to labels, beside rivals of equal accuracy."""

from functools import partial
from pprint import pprint

import lightgbm
import numpy as np

from inference import boosting, interfaces, lleaves_compiler, mlp, same_trees, shapes
from inference.cases import Case, Table, cases, parse_arguments, summary
from inference.timing import ROWS, batch_ns, call_us, repeated
from record import record
from treeattn import _engine, convert
from treeattn.model import Model

TRIAL_ROWS = 2_000  # every rival is timed on these, and those near the fastest on all rows
SAME_SHAPES = ((64, 4), (16, 8))  # trees and depth


def against_boosting(case: Case) -> list[dict]:
    table, entries = case.table, []
    trial = table.x_test[:TRIAL_ROWS]
    for model, rounds in boosting.contenders(case):
        for runtime, predict in boosting.runtimes(table, model, rounds).items():
            entry = {
                "model": model.name,
                "rounds": rounds,
                "points": model.curve[rounds - 1],
                "runtime": runtime,
                "trial_points": table.points(predict(trial).ravel(), table.y_test[:TRIAL_ROWS]),
                "trial_ns": batch_ns(predict, trial),
                "row_us": call_us(predict, table.x_test),
            }
            entries.append((entry, predict))
    fastest, rows = min(entry["trial_ns"] for entry, _ in entries), repeated(table.x_test)
    for entry, predict in entries:
        if entry["trial_ns"] < 2 * fastest:
            entry["ns"] = batch_ns(predict, rows)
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
        "ns": min(batch_ns(partial(predict, step=step), repeated(rows)) for step in (1024, ROWS)),
        "row_us": call_us(lambda row: session.run(None, {"rows": row}), rows),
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
        "ns": batch_ns(partial(model.predict, threads=1), repeated(rows)),
        "tl2cgen_ns": batch_ns(lambda batch: table.decide(rival(batch)), repeated(rows)),
    }


def measure(case: Case) -> dict:
    result = case.describe() | {
        "ns": batch_ns(partial(case.model.predict, threads=1), repeated(case.rows)),
        "row_us": call_us(case.model.predict, case.rows),
        "boosting": against_boosting(case),
        "mlp": against_mlp(case),
    }
    rivals = result["boosting"]
    ratios = {
        "batch": min(rival["ns"] for rival in rivals if "ns" in rival) / result["ns"],
        "row": min(rival["row_us"] for rival in rivals) / result["row_us"],
        "mlp": result["mlp"]["ns"] / result["ns"],
    }
    return result | {"ratios": {name: round(ratio, 2) for name, ratio in ratios.items()}}


def rivals(all_cases: list[Case]) -> dict:
    models = [measure(case) for case in all_cases]
    same = [on_the_same_trees(case.table, *shape) for case in all_cases for shape in SAME_SHAPES]
    ratios = {name: summary([m["ratios"][name] for m in models]) for name in models[0]["ratios"]}
    ratios["same_trees"] = summary([entry["tl2cgen_ns"] / entry["ns"] for entry in same])
    return {"ratios": ratios, "models": models, "same_trees": same}


def converted(table: Table) -> dict:
    """LightGBM's default model, with categories as sets, in both runtimes."""
    path = table.cache / "default.txt"
    if not path.exists():
        kind = lightgbm.LGBMRegressor if table.regression else lightgbm.LGBMClassifier
        fitted = kind(n_jobs=1, verbose=-1, random_state=0)
        fitted.fit(table.x_train, table.y_train, categorical_feature=table.categorical)
        fitted.booster_.save_model(path)
    model, rival = convert(path), lleaves_compiler.compiled(path)
    rows = repeated(table.x_test, 20_000)
    times = {
        "ns": batch_ns(partial(model.predict, threads=1), rows),
        "lleaves_ns": batch_ns(lambda batch: table.decide(rival.predict(batch, n_jobs=1)), rows),
    }
    ratio = round(times["lleaves_ns"] / times["ns"], 2)
    return {"table": table.name, "bytes": model.nbytes, **times, "ratio": ratio}


def main() -> None:
    parts = {
        "rivals": lambda: rivals(list(cases(options))),
        "converted": lambda: [converted(case.table) for case in cases(options)],
        "interfaces": lambda: {c.table.name: interfaces.through_each(c) for c in cases(options)},
        "shapes": lambda: list(map(shapes.measure, shapes.SHAPES)),
    }
    parser = parse_arguments(__doc__)
    parser.add_argument("--parts", nargs="+", default=list(parts), choices=parts)
    options = parser.parse_args()
    results = {part: parts[part]() for part in options.parts}
    pprint(results, sort_dicts=False, width=200)
    record(options.out, {"instruction_set": _engine.instruction_set()} | results)


if __name__ == "__main__":
    main()
