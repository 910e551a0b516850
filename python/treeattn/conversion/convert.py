"""`treeattn.convert`."""

from numbers import Integral
from typing import Any

import numpy as np

from treeattn.model import Column, Model, Schema, Task, to_rows
from treeattn.model.schema import plain_outputs
from treeattn.table.values import label


def convert(fitted: Any, sample: Any = None, max_bytes: int | None = None) -> Model:
    """A LightGBM, XGBoost or scikit-learn tree model as a `Model` that predicts the same.

    Args:
        fitted: an estimator or a Booster, or the path of what LightGBM's or XGBoost's `save_model`
            wrote.
        sample: rows like the training rows, without targets. `max_bytes` needs some hundreds.
        max_bytes: a ceiling on `nbytes`. A model that is larger is rebuilt to fit, so as to agree
            with the original on rows like the sample's.
    """
    try:
        from treeattn.conversion.exact import exact_forest
        from treeattn.conversion.sources import read_source
    except ModuleNotFoundError as error:
        message = f"converting needs {error.name}: install treeattn with the extra [convert]"
        raise ModuleNotFoundError(message, name=error.name) from None
    if max_bytes is not None and not (isinstance(max_bytes, Integral) and max_bytes >= 0):
        raise ValueError(f"max_bytes must be None or a whole number of bytes, not {max_bytes!r}")
    source = read_source(fitted, sample)
    forest, offsets = exact_forest(source)
    names = [f"x{at}" for at in range(forest.n_columns)] if source.names is None else source.names
    lists = {at: tuple(map(label, each)) for at, each in source.categories.items()}
    columns = tuple(
        Column(str(name), lists.get(at), offset=offsets[at]) for at, name in enumerate(names)
    )
    labelled = source.labels is not None and forest.task == Task.CLASSES
    labels = tuple(map(label, source.labels)) if labelled else None
    outputs = plain_outputs(forest.task, len(forest.unit))
    model = Model(forest, Schema(columns, outputs, labels, named=source.names is not None))
    return within(
        model,
        max_bytes,
        None if sample is None or max_bytes is None else to_rows(sample, model.schema),
    )


def within(model: Model, max_bytes: int | None, rows: np.ndarray | None) -> Model:
    if max_bytes is None or model.nbytes <= max_bytes:
        return model
    if rows is None:
        raise ValueError(
            f"the model takes {model.nbytes:,} bytes, and needs a sample to fit in {max_bytes:,}"
        )
    from treeattn.conversion.shrink import shrunk  # which imports torch

    return Model(shrunk(model.forest, rows, int(max_bytes)), model.schema)
