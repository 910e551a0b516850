"""One forest of ordinary trees, one slot a node, given to both treeattn and treelite."""

import numpy as np
import treelite
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from treelite.model_builder import Metadata, ModelBuilder, PostProcessorFunc, TreeAnnotation

from inference.cases import Table
from treeattn.model import Conditions, Forest, Task, Tree


def one_slot_forest(table: Table, n_trees: int, depth: int) -> Forest:
    """scikit-learn's random forest, with its leaves rounded to 8 bits."""
    kind = RandomForestRegressor if table.regression else RandomForestClassifier
    fitted = kind(n_trees, max_depth=depth, max_features="sqrt", max_samples=5000, random_state=0)
    sources = [tree.tree_ for tree in fitted.fit(table.x_train, table.y_train).estimators_]
    unit = max(np.abs(source.value).max() for source in sources) / 127
    trees, feature, value = [], [], []
    for source in sources:
        inner = source.children_left >= 0
        index = np.where(inner, np.cumsum(inner) - 1, -np.cumsum(~inner))
        children = index[np.stack([source.children_left, source.children_right], axis=1)[inner]]
        slots = len(feature) + np.arange(inner.sum())[:, None]
        leaves = source.value[~inner, 0]
        leaves = leaves[:, 1:] - leaves[:, :1] if table.n_classes == 2 else leaves
        trees.append(
            Tree(children, slots, slots < 0, slots >= 0, np.rint(leaves / unit).astype("i4"))
        )
        feature += source.feature[inner].tolist()
        value += source.threshold[inner].tolist()
    none, outputs = np.zeros(len(feature), np.uint8), trees[0].leaves.shape[1]
    return Forest(
        Task.VALUES if table.regression else Task.CLASSES,
        table.x_train.shape[1],
        Conditions(np.int32(feature), none, np.float32(value), none > 0),
        tuple(trees),
        np.zeros(outputs, np.int32),
        np.ones(outputs, np.float32),
        np.zeros(outputs),
    )


def to_treelite(forest: Forest) -> treelite.Model:
    outputs, n_trees = len(forest.bias), len(forest.trees)
    task = "kMultiClf" if outputs > 1 else "kRegressor"
    builder = ModelBuilder(
        threshold_type="float32",
        leaf_output_type="float32",
        metadata=Metadata(forest.n_columns, task, False, 1, [outputs], (1, outputs)),
        tree_annotation=TreeAnnotation(n_trees, [0] * n_trees, [-(outputs > 1)] * n_trees),
        postprocessor=PostProcessorFunc("identity_multiclass" if outputs > 1 else "identity"),
        base_scores=[0.0] * outputs,
    )
    for tree in forest.trees:
        builder.start_tree()
        n = len(tree.children)
        keys = np.where(tree.children < 0, n + ~tree.children, tree.children).tolist()
        for node, (left, right) in enumerate(keys):
            condition = tree.condition[node, 0]
            builder.start_node(node)
            builder.numerical_test(
                int(forest.conditions.feature[condition]),
                float(forest.conditions.value[condition]),
                default_left=True,
                opname="<=",
                left_child_key=left,
                right_child_key=right,
            )
            builder.end_node()
        for leaf, values in enumerate(tree.leaves.astype(float).tolist()):
            builder.start_node(n + leaf)
            builder.leaf(values if outputs > 1 else values[0])
            builder.end_node()
        builder.end_tree()
    return builder.commit()
