"""Draws accuracy against bytes from the JSON files of accuracy.py."""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from accuracy import TABLES
from inference.cases import REGRESSIONS

STYLES = {
    "treeattn": {"color": "#d55e00", "marker": "o", "linewidth": 2.6, "zorder": 3},
    "LightGBM": {"color": "#0072b2", "marker": "s"},
    "int8 MLP": {"color": "#009e73", "marker": "^"},
    "random forest": {"color": "#cc79a7", "marker": "D"},
    "CART": {"color": "#777777", "marker": "v"},
}
COLUMNS = 4


def read(path: Path) -> pd.DataFrame:
    return pd.DataFrame(json.loads(path.read_text())["results"] if path.exists() else [])


def draw(panel: Axes, name: str, results: pd.DataFrame) -> None:
    scores = results.groupby(["rival", "max_bytes"]).points.mean()
    scores /= 100 if name in REGRESSIONS else 1
    lines = scores[scores.index.get_level_values("max_bytes") > 0]
    for rival in (rival for rival in STYLES if rival in lines):
        line = lines[rival]
        panel.plot(line.index / 1024, line, label=rival, markersize=4.5, **STYLES[rival])
    if (default := scores.get(("default LightGBM", 0))) is not None:
        style = {"color": STYLES["LightGBM"]["color"], "linestyle": ":", "linewidth": 1.3}
        panel.axhline(default, label="default LightGBM, any size", **style)
    # The worst small rivals would squeeze all others into the top of the panel.
    top, bottom = scores.max(), min([lines.quantile(0.2), *lines.get("treeattn", [])])
    if top > bottom:
        panel.set_ylim(bottom - 0.25 * (top - bottom), top + 0.08 * (top - bottom))
    panel.set_xscale("log", base=2)
    panel.set_xticks([1, 4, 16, 64], ["1", "4", "16", "64 KiB"])
    panel.set_xlim(0.8, 80)
    panel.yaxis.set_major_locator(MaxNLocator(5))
    panel.set_title(f"{name}, R²" if name in REGRESSIONS else f"{name}, %", loc="left")
    panel.grid(alpha=0.25)
    panel.spines[["top", "right"]].set_visible(False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=Path(__file__).with_name("results"))
    parser.add_argument("--out", type=Path, default=Path("docs/accuracy.png"))
    options = parser.parse_args()
    own = read(options.results / "accuracy_treeattn.json").assign(rival="treeattn")
    results = pd.concat([own, read(options.results / "accuracy_rivals.json")])
    if results.empty:
        parser.error(f"{options.results} has no results; run accuracy.py first")
    names = [name for name in TABLES if (results.table == name).any()]
    rows = len(names) // COLUMNS + 1  # with room for the legend
    figure, axes = plt.subplots(rows, COLUMNS, figsize=(11, 2.5 * rows), layout="constrained")
    entries = {}
    for panel, name in zip(axes.flat, names, strict=False):
        draw(panel, name, results[results.table == name])
        entries |= {line.get_label(): line for line in panel.lines}
    for panel in axes.flat[len(names) :]:
        panel.axis("off")
    axes.flat[len(names)].legend(entries.values(), entries.keys(), loc="center", frameon=False)
    figure.suptitle("Test score of the best model within a size")
    figure.savefig(options.out, dpi=120)


if __name__ == "__main__":
    main()
