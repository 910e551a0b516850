"""The rivals as source for a microcontroller, each with the integer rows that it reads."""

import copy
from functools import partial

import emlearn
import lightgbm
import numpy as np
from sklearn.base import BaseEstimator
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor

from inference import mlp
from inference.cases import Table
from inference.firmware import SUBJECT

Firmware = tuple[str, np.ndarray]

TREES, KEPT_TREES = 100, 8  # that are scored, and that can be compiled; all would not fit the board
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


def int16_scale(table: Table) -> np.ndarray:
    """Small whole numbers stay as they are, which gives the shortest code."""
    train = table.x_train
    size = np.abs(train).max(axis=0)
    whole = (train == np.rint(train)).all(axis=0) & (size < 32767)
    return np.where(whole, 1, 32767 / size.clip(1e-9))


def as_int16(table: Table, rows: np.ndarray) -> np.ndarray:
    return np.rint(rows * int16_scale(table)).clip(-32767, 32767).astype(np.int16)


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
    del forest.estimators_[KEPT_TREES:]
    return forest, curve


def emlearn_forest(table: Table, forest: BaseEstimator, trees: int) -> Firmware:
    part = copy.deepcopy(forest)
    del part.estimators_[trees:]
    if table.regression:  # emlearn's conversion is quadratic in the distinct leaf values
        step = np.ptp(table.y_train) / 100
        for tree in part.estimators_:
            tree.tree_.value[:] = np.rint(tree.tree_.value / step) * step
    code = emlearn.convert(part, method="inline").save(name="forest", include_proba=False)
    call = SUBJECT.format(value="int16_t", body="return forest_predict(row, 0);")
    source = f'#pragma GCC diagnostic ignored "-Wunused-parameter"\n{code}\n{call}'
    return source, as_int16(table, table.x_test)


def int8_mlp(table: Table, network: mlp.Network) -> Firmware:
    """Its inputs come as int8, and rounding its weights is taken to cost no accuracy."""
    w1, w2 = (np.rint(w.T * 127 / np.abs(w).max()).astype(int) for w in network.layers[::2])
    source = INT8_MLP.format(
        n_in=w1.shape[1],
        hidden=network.hidden,
        n_out=len(w2),
        w1=",".join(map(str, w1.ravel())),
        w2=",".join(map(str, w2.ravel())),
    )
    return source, mlp.inputs(table, table.x_test).clip(-127, 127).astype(np.int8)


def boosted_trees(table: Table, text: str, rounds: int) -> Firmware:
    """Nested ifs on int16, with leaves of one byte, which are taken to cost no accuracy.

    That is smaller and faster than what the tree compilers write, which compares floats.
    """
    dump = lightgbm.Booster(model_str=text).dump_model(num_iteration=rounds)
    outputs, unit = dump["num_tree_per_iteration"], table.y_train.std() if table.regression else 4
    scale = int16_scale(table)

    def code(node: dict, output: int) -> str:
        if "leaf_value" in node:
            return f"sums[{output}] += {round(127 * node['leaf_value'] / unit)};"
        value, threshold = f"row[{node['split_feature']}]", node["threshold"]
        if node["decision_type"] == "==":
            mask = sum(1 << int(category) for category in threshold.split("||"))
            test = f"{mask}u >> {value} & 1"
        else:
            test = f"{value} <= {int(threshold * scale[node['split_feature']] // 1)}"
        left, right = (code(node[f"{side}_child"], output) for side in ("left", "right"))
        return f"if ({test}) {{ {left} }} else {{ {right} }}"

    body = [f"int32_t sums[{outputs}] = {{}};", "int best = 0;"]
    body += [code(t["tree_structure"], at % outputs) for at, t in enumerate(dump["tree_info"])]
    body.append(f"for (int v = 1; v < {outputs}; ++v) if (sums[v] > sums[best]) best = v;")
    body.append(f"return {outputs} == 1 ? sums[0] : best;")
    source = SUBJECT.format(value="int16_t", body="\n".join(body))
    return f"#include <stdint.h>\n{source}", as_int16(table, table.x_test)
