"""A binary tree as a neural network layer, which hardens into a few readable kilobytes.

Names are imported on first use, so that a program that only predicts never imports torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

_SUBMODULES = ("functional", "logic", "ops", "reference")
_HOMES = {
    "Codes": "treeattn.codes",
    "Shortlist": "treeattn.codes",
    "Thresholds": "treeattn.nn.thresholds",
    "TreeAttention": "treeattn.nn.tree_attention",
    "TreeConv1d": "treeattn.nn.tree_conv",
    "TreeConv2d": "treeattn.nn.tree_conv",
    "BoxFilters": "treeattn.nn.filters",
    "BandFilters": "treeattn.nn.filters",
    "WithLoss": "treeattn.nn.with_loss",
    "TreeAttentionClassifier": "treeattn.tabular.estimators",
    "TreeAttentionRegressor": "treeattn.tabular.estimators",
    "SignalClassifier": "treeattn.sensing.estimators",
    "SignalRegressor": "treeattn.sensing.estimators",
    "ImageClassifier": "treeattn.sensing.estimators",
    "anneal": "treeattn.nn.schedule",
    "calibrate": "treeattn.nn.schedule",
    "round_weights": "treeattn.nn.rounding",
    "fit": "treeattn.train.fit",
    "harden": "treeattn.hardening.network",
    "harden_network": "treeattn.hardening.modules",
    "convert": "treeattn.conversion.convert",
    "Model": "treeattn.model",
    "get_include": "treeattn.model",
    "fit_function": "treeattn.boolean.fit",
    "read_function": "treeattn.io.function_files",
}

__all__ = [*_SUBMODULES, *_HOMES]

# Type checkers and editors get the same names as imports, and no __getattr__ to excuse a typo.
if TYPE_CHECKING:
    from treeattn import functional as functional
    from treeattn import logic as logic
    from treeattn import ops as ops
    from treeattn import reference as reference
    from treeattn.boolean.fit import fit_function as fit_function
    from treeattn.codes import Codes as Codes
    from treeattn.codes import Shortlist as Shortlist
    from treeattn.conversion.convert import convert as convert
    from treeattn.hardening.modules import harden_network as harden_network
    from treeattn.hardening.network import harden as harden
    from treeattn.io.function_files import read_function as read_function
    from treeattn.model import Model as Model
    from treeattn.model import get_include as get_include
    from treeattn.nn.filters import BandFilters as BandFilters
    from treeattn.nn.filters import BoxFilters as BoxFilters
    from treeattn.nn.rounding import round_weights as round_weights
    from treeattn.nn.schedule import anneal as anneal
    from treeattn.nn.schedule import calibrate as calibrate
    from treeattn.nn.thresholds import Thresholds as Thresholds
    from treeattn.nn.tree_attention import TreeAttention as TreeAttention
    from treeattn.nn.tree_conv import TreeConv1d as TreeConv1d
    from treeattn.nn.tree_conv import TreeConv2d as TreeConv2d
    from treeattn.nn.with_loss import WithLoss as WithLoss
    from treeattn.sensing.estimators import ImageClassifier as ImageClassifier
    from treeattn.sensing.estimators import SignalClassifier as SignalClassifier
    from treeattn.sensing.estimators import SignalRegressor as SignalRegressor
    from treeattn.tabular.estimators import TreeAttentionClassifier as TreeAttentionClassifier
    from treeattn.tabular.estimators import TreeAttentionRegressor as TreeAttentionRegressor
    from treeattn.train.fit import fit as fit

    # The compiled modules.
    _C: Any
    _engine: Any
    _refine: Any
else:

    def __getattr__(name: str) -> Any:
        if name in _SUBMODULES:
            return import_module(f"treeattn.{name}")
        if name in _HOMES:
            return getattr(import_module(_HOMES[name]), name)
        raise AttributeError(f"module 'treeattn' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
