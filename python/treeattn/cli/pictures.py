"""Saves a figure in the format that its file's name asks for."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from treeattn.model import open_atomically

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FORMATS = (".png", ".svg", ".pdf", ".jpg", ".jpeg")


def check_picture(path: Path | None) -> None:
    if path is not None and path.suffix.lower() not in _FORMATS:
        raise ValueError(f"{path}: a picture's name must end in {', '.join(_FORMATS)}")


def save_picture(draw: Callable[[], "Figure"], path: Path) -> None:
    import matplotlib.pyplot as plt

    plt.switch_backend("agg")
    figure = draw()
    with open_atomically(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower())
    plt.close(figure)
