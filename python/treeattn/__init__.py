"""A binary tree as a neural network layer, which hardens into a few readable kilobytes.

Names are imported on first use, so that a program that only predicts never imports torch.
"""

from importlib import import_module
from typing import Any

_SUBMODULES = ("functional", "logic", "ops", "reference")
_HOMES = {
    "Codes": "treeattn.codes",
    "Thresholds": "treeattn.thresholds",
    "TreeAttention": "treeattn.layer",
    "WithLoss": "treeattn.with_loss",
    "TreeAttentionClassifier": "treeattn.tabular.estimators",
    "TreeAttentionRegressor": "treeattn.tabular.estimators",
    "anneal": "treeattn.networks",
    "calibrate": "treeattn.networks",
    "fit": "treeattn.training.fitting",
    "harden": "treeattn.networks",
    "harden_network": "treeattn.networks",
    "Model": "treeattn.model",
    "get_include": "treeattn.model",
    "fit_function": "treeattn.boolean.fit",
    "read_function": "treeattn.data.function_files",
}

__all__ = [*_SUBMODULES, *_HOMES]


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return import_module(f"treeattn.{name}")
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'treeattn' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
