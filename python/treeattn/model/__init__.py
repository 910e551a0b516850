"""The hardened model. Nothing in this package imports torch, except `Model.to_torch`."""

from treeattn.model.evaluate import project
from treeattn.model.files import get_include, open_atomically, write_atomically
from treeattn.model.forest import Conditions, Forest, Kind, Linear, Ramps, Task, Tree
from treeattn.model.model import Model, nbytes
from treeattn.model.rows import to_rows
from treeattn.model.schema import Schema
from treeattn.model.stages import Network, Stage
from treeattn.table.columns import Column
from treeattn.table.values import Label

__all__ = [
    "Column",
    "Conditions",
    "Forest",
    "Kind",
    "Label",
    "Linear",
    "Model",
    "Network",
    "Ramps",
    "Schema",
    "Stage",
    "Task",
    "Tree",
    "get_include",
    "nbytes",
    "open_atomically",
    "project",
    "to_rows",
    "write_atomically",
]
