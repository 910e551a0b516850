"""Counts a prediction's instructions, flash and RAM on a Cortex-M3, beside emlearn and an MLP."""

import copy
import tempfile
from functools import partial
from pathlib import Path

import emlearn
import numpy as np
from sklearn.base import BaseEstimator
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor

from inference import firmware, mlp
from inference.cases import Case, Table, cases, parse_arguments, summary
from record import record
from treeattn import get_include

DEPTHS = (8, 12, 16, None)
WIDE_DEPTHS = (16, None)  # shallower forests are far behind on images
TREES = 100
BUILT = (4, 8)  # trees that are compiled; 100 deep ones would not fit the board's flash

SUBJECT = 'extern "C" int subject(const {value}* row) {{\n{body}\n}}\n'
OPENED = """static const uint8_t bytes[] = {{{data}}};
const uint8_t* volatile untrusted = bytes;
treeattn::Model loaded;
if (loaded.open(untrusted, sizeof bytes) != treeattn::Status::ok) return -1;
int32_t scores[{outputs}], scratch[{scratch}];
loaded.score(row, scores, scratch);
return static_cast<int>(loaded.best_class(scores));"""
INT8_MLP = """#include <stdint.h>
template <int kIn, int kOut> struct Layer {{
  int8_t weights[kOut][kIn];
  int32_t bias[kOut];
  int32_t sum(const int8_t* x, int j) const {{
    int32_t total = bias[j];
    _Pragma("GCC unroll 16") for (int i = 0; i < kIn; ++i) total += weights[j][i] * x[i];
    return total;
  }}
}};
extern const Layer<{n_in}, {hidden}> first = {{{{{w1}}}, {{1}}}};
extern const Layer<{hidden}, {n_out}> second = {{{{{w2}}}, {{1}}}};
extern "C" int subject(const int8_t* row) {{
  int8_t hidden[{hidden}];
  for (int j = 0; j < {hidden}; ++j) {{
    const int32_t sum = first.sum(row, j) >> 7;
    hidden[j] = sum < 0 ? 0 : sum > 127 ? 127 : sum;
  }}
  int32_t best = 0, highest = INT32_MIN;
  for (int j = 0; j < {n_out}; ++j) {{
    const int32_t sum = second.sum(hidden, j);
    if (sum > highest) highest = sum, best = j;
  }}
  return {n_out} == 1 ? highest : best;
}}
"""


def measure(source: str, rows: np.ndarray, optimize: str = "-O2") -> dict:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model.h").write_text(source)
        return firmware.measure(Path(folder), "subject", rows, optimize)


def opened(case: Case, forests_only: bool) -> dict:
    """The run-time loader, which checks the bytes and then scores one row."""
    forest, data = case.model.forest, ",".join(map(str, case.model.to_bytes()))
    scratch = 1 + (len(forest.projection.bias) if forest.projection else 0)
    body = OPENED.format(data=data, outputs=len(forest.bias), scratch=scratch)
    start = "#define TREEATTN_FORESTS_ONLY\n" * forests_only + "#include <treeattn/model.h>\n"
    source = start + SUBJECT.format(value="float", body=body)
    return measure(source, case.rows, f"-Os -I{get_include()}")


def as_int16(table: Table, rows: np.ndarray) -> np.ndarray:
    """What emlearn reads. Small whole numbers stay as they are, which gives the shortest code."""
    train = table.x_train
    size = np.abs(train).max(axis=0)
    whole = (train == np.rint(train)).all(axis=0) & (size < 32767)
    scale = np.where(whole, 1, 32767 / size.clip(1e-9))
    return np.rint(rows * scale).clip(-32767, 32767).astype(np.int16)


def random_forest(table: Table, depth: int | None) -> tuple[BaseEstimator, list[float]]:
    """The forest's first trees, and its test points after each of all its trees."""
    train, test = as_int16(table, table.x_train), as_int16(table, table.x_test)
    regressor = partial(RandomForestRegressor, max_features=0.4)
    kind = regressor if table.regression else RandomForestClassifier
    forest = kind(TREES, max_depth=depth, random_state=0).fit(train, table.y_train)
    total, curve = 0, []
    for count, tree in enumerate(forest.estimators_, 1):
        total = total + (tree.predict(test) if table.regression else tree.predict_proba(test))
        curve.append(table.points((total / count) if table.regression else total.argmax(axis=1)))
    del forest.estimators_[BUILT[1] :]
    return forest, curve


def emlearn_costs(table: Table, forest: BaseEstimator) -> list[dict]:
    if table.regression:  # emlearn's conversion is quadratic in the distinct leaf values
        step = np.ptp(table.y_train) / 100
        for tree in forest.estimators_:
            tree.tree_.value[:] = np.rint(tree.tree_.value / step) * step
    costs = []
    for count in BUILT:
        part = copy.copy(forest)
        part.estimators_ = forest.estimators_[:count]
        code = emlearn.convert(part, method="inline").save(name="forest", include_proba=False)
        call = SUBJECT.format(value="int16_t", body="return forest_predict(row, 0);")
        source = f'#pragma GCC diagnostic ignored "-Wunused-parameter"\n{code}\n{call}'
        costs.append(measure(source, as_int16(table, table.x_test)))
    return costs


def against_emlearn(case: Case) -> dict:
    """A forest's trees are drawn alike, so its cost is a straight line in their number."""
    table, entries = case.table, []
    depths = WIDE_DEPTHS if table.x_train.shape[1] > 100 else DEPTHS
    forests = [table.cached(f"forest-{d}", partial(random_forest, table, d)) for d in depths]
    for index, at in case.needed([curve for _, curve in forests]):
        forest, curve = forests[index]
        low, high = table.cached(f"emlearn-{depths[index]}", partial(emlearn_costs, table, forest))
        share = (at + 1 - BUILT[0]) / (BUILT[1] - BUILT[0])
        costs = {k: round(low[k] + share * (high[k] - low[k])) for k in ("instructions", "flash")}
        entries.append({"depth": depths[index], "trees": at + 1, "points": curve[at]} | costs)
    return min(entries, key=lambda entry: entry["instructions"])


def against_mlp(case: Case) -> dict:
    """Its inputs come as int8, and rounding its weights is taken to cost no accuracy."""
    network = mlp.smallest(case)
    w1, w2 = (np.rint(w.T * 127 / np.abs(w).max()).astype(int) for w in network.layers[::2])
    source = INT8_MLP.format(
        n_in=w1.shape[1],
        hidden=network.hidden,
        n_out=len(w2),
        w1=",".join(map(str, w1.ravel())),
        w2=",".join(map(str, w2.ravel())),
    )
    rows = mlp.inputs(case.table, case.table.x_test).clip(-127, 127).astype(np.int8)
    return {"hidden": network.hidden, "points": network.points} | measure(source, rows)


def main() -> None:
    options = parse_arguments(__doc__).parse_args()
    models = []
    for case in cases(options):
        measured = {
            "default": firmware.measure_export(case.model, case.rows),
            "unrolled": firmware.measure_export(case.model, case.rows, unroll=True),
            "opened": opened(case, forests_only=False),
            "opened_forests_only": opened(case, forests_only=True),
            "emlearn": against_emlearn(case),
            "int8_mlp": against_mlp(case),
        }
        models.append(case.describe() | measured)
        print(models[-1], flush=True)
    ratios = {
        form: summary([m["emlearn"]["instructions"] / m[form]["instructions"] for m in models])
        for form in ("default", "unrolled")
    }
    print(ratios)
    record(options.out, {"ratios": ratios, "models": models})


if __name__ == "__main__":
    main()
