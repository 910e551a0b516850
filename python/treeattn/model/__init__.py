"""The hardened model. Nothing in this package imports torch, except `Model.to_torch`."""

from treeattn.model.files import open_atomically, write_atomically
from treeattn.model.forest import Conditions, Forest, Kind, Projection, Task, Tree
from treeattn.model.header import get_include
from treeattn.model.model import Model, nbytes
from treeattn.model.rows import project, to_rows
from treeattn.model.schema import Schema
from treeattn.table.columns import Column
from treeattn.table.values import Label

__all__ = [
    "Column",
    "Conditions",
    "Forest",
    "Kind",
    "Label",
    "Model",
    "Projection",
    "Schema",
    "Task",
    "Tree",
    "get_include",
    "nbytes",
    "open_atomically",
    "project",
    "to_rows",
    "write_atomically",
]
