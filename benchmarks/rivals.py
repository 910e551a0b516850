"""Each rival's test score within a number of bytes, with its settings chosen on validation rows.

Bytes are counted generously: 4 for an inner node, 1 for a leaf, and 5 bits for a weight or a bias.
Thresholds, scales, sets of categories and a forest's class probabilities are free.
"""

import copy
import time
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from itertools import product

import lightgbm
import numpy as np
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from inference import boosting, mlp
from inference.cases import Table

BUDGETS = (1024, 4096, 16384)
MLP_BITS, MLP_DECAYS = 5, (0.03, 0.2)

# The bytes and points of one fit's growing prefixes. A fit may stop after the given number of them.
Curve = list[tuple[int, float]]
Rival = Callable[[Table, Hashable, int | None], Curve]


def cart(table: Table, smallest_leaf: int, _: int | None) -> Curve:
    """The tree grows by its best split first, so the first nodes are a smaller tree."""
    kind = DecisionTreeRegressor if table.regression else DecisionTreeClassifier
    leaves = (BUDGETS[-1] + 4) // 5
    criterion = "squared_error" if table.regression else "entropy"
    tree = kind(
        criterion=criterion, max_leaf_nodes=leaves, min_samples_leaf=smallest_leaf, random_state=0
    ).fit(mlp.inputs(table, table.x_train), table.y_train)
    paths = tree.decision_path(mlp.inputs(table, table.x_test))
    curve = []
    for size in 2 ** np.arange(6, np.log2(BUDGETS[-1]) + 0.1, 0.25):
        splits = min(int(size - 1) // 5, int(tree.get_n_leaves()) - 1)
        within = np.where(paths.indices <= 2 * splits, paths.indices, 0)
        values = tree.tree_.value[np.maximum.reduceat(within, paths.indptr[:-1])]
        curve.append((5 * splits + 1, table.points(table.decide(values))))
    return curve


def forest(table: Table, leaves: int, trees: int | None) -> Curve:
    kind = RandomForestRegressor if table.regression else RandomForestClassifier
    train, test = mlp.inputs(table, table.x_train), mlp.inputs(table, table.x_test)
    features = 0.4 if train.shape[1] < 500 else "sqrt"
    trees = trees or min(BUDGETS[-1] // (5 * leaves), 24)
    fitted = kind(trees, max_leaf_nodes=leaves, max_features=features, random_state=0)
    size, total, curve = 0, 0, []
    for count, tree in enumerate(fitted.fit(train, table.y_train).estimators_, 1):
        size += 5 * int(tree.get_n_leaves()) - 4
        total = total + tree.tree_.value[tree.apply(test)]
        curve.append((size, table.points(table.decide(total / count))))
    return curve


def boosted(table: Table, setting: tuple[int, float], rounds: int | None) -> Curve:
    leaves, rate = setting
    per_round = table.n_classes if table.n_classes > 2 else 1
    trees = min(BUDGETS[-1] // (5 * leaves - 4), 70 * leaves if _wide(table) else 1100)
    model = boosting.train(table, "", leaves, rate, True, rounds or trees // per_round)
    sizes = 5 * model.nodes + per_round * np.arange(1, len(model.nodes) + 1)
    return list(zip(map(int, sizes), model.curve, strict=True))


def rounded_mlp(table: Table, setting: tuple[int, float], _: int | None) -> Curve:
    network = mlp.train(table, *setting, MLP_BITS)
    return [(sum(layer.size for layer in network.layers) * MLP_BITS // 8, network.points)]


def _wide(table: Table) -> bool:
    return table.x_train.shape[1] > 100


def _widths(table: Table) -> list[int]:
    """The widest network in each budget."""
    inputs, outputs = mlp.inputs(table, table.x_train[:1]).shape[1], table.n_classes or 1
    weights = (8 * budget // MLP_BITS for budget in BUDGETS)
    widest = {min((count - outputs) // (inputs + outputs + 1), 256) for count in weights}
    return sorted(widest - {0})


def contenders(table: Table) -> dict[str, tuple[Rival, Sequence[Hashable]]]:
    rates = ((4, 0.6), (8, 0.4), (16, 0.2), (31, 0.1 if table.n_classes <= 2 else 0.3))
    if len(table.x_train) < 5000:
        rates += ((4, 0.1),)
    return {
        "CART": (cart, (1,) if _wide(table) else (1, 5, 20)),
        "random forest": (forest, (32, 128, 512, 2048)),
        "LightGBM": (boosted, rates),
        "5-bit MLP": (rounded_mlp, list(product(_widths(table), MLP_DECAYS))),
    }


def tuned(table: Table, rival: Rival, settings: Sequence[Hashable]) -> list[dict]:
    """For each budget, the setting and prefix that validate best, fitted again on all rows."""
    trial = _validation(table)
    tried = [
        (points, -size, index, place)
        for index, setting in enumerate(settings)
        for place, (size, points) in enumerate(rival(trial, setting, None))
    ]
    fitting = {budget: [entry for entry in tried if -entry[1] <= budget] for budget in BUDGETS}
    chosen = {budget: max(entries)[2:] for budget, entries in fitting.items() if entries}

    @cache
    def refitted(index: int) -> Curve:
        longest = max(place for other, place in chosen.values() if other == index)
        return rival(table, settings[index], longest + 1)

    results = []
    for budget, (index, place) in chosen.items():
        for size, points in [e for e in refitted(index)[: place + 1] if e[0] <= budget][-1:]:
            entry = {"max_bytes": budget, "bytes": size, "points": points}
            results.append(entry | {"setting": settings[index]})
    return results


def default_lightgbm(table: Table) -> dict:
    kind = lightgbm.LGBMRegressor if table.regression else lightgbm.LGBMClassifier
    start = time.process_time()
    fitted = kind(n_jobs=1, verbose=-1, random_state=0)
    booster = fitted.fit(
        table.x_train, table.y_train, categorical_feature=table.categorical
    ).booster_
    seconds = round(time.process_time() - start, 1)
    leaves = [tree["num_leaves"] for tree in booster.dump_model()["tree_info"]]
    points = table.points(table.decide(booster.predict(table.x_test, raw_score=True)))
    return {"bytes": sum(5 * n - 4 for n in leaves), "points": points, "cpu_seconds": seconds}


def _validation(table: Table) -> Table:
    """The table in which a fifth of the training rows stand for the test rows."""
    order = np.random.default_rng(0).permutation(len(table.x_train))
    held, kept = np.split(order, [min(len(order) // 5, 10_000)])
    trial = copy.copy(table)
    trial.x_train, trial.x_test = table.x_train[kept], table.x_train[held]
    trial.y_train, trial.y_test = table.y_train[kept], table.y_train[held]
    return trial
