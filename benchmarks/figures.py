"""Draws accuracy against cost, from the JSON files of accuracy.py and budgets.py."""

import argparse
import json
from itertools import product
from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, NullFormatter

from accuracy import TABLES
from inference.cases import REGRESSIONS

STYLES = {
    "treeattn": {"color": "#d55e00", "marker": "o", "linewidth": 2.6, "zorder": 3},
    "LightGBM": {"color": "#0072b2", "marker": "s"},
    "int8 MLP": {"color": "#009e73", "marker": "^"},
    "5-bit MLP": {"color": "#009e73", "marker": "^"},
    "random forest": {"color": "#cc79a7", "marker": "D"},
    "emlearn": {"color": "#cc79a7", "marker": "D"},
    "treeattn, unrolled": {"color": "#e69f00", "marker": "o"},
    "CART": {"color": "#777777", "marker": "v"},
}
COLUMNS = 6
COSTS = {"instructions": "instructions", "flash": "bytes of flash"}
CORES = {"cortex-m3": "M3", "cortex-m0plus": "M0+"}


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
    panel.set_xticks([1, 4, 16], ["1", "4", "16 KiB"])
    panel.set_xlim(0.8, 20)
    panel.yaxis.set_major_locator(MaxNLocator(5))
    panel.set_title(f"{name}, R²" if name in REGRESSIONS else f"{name}, %", loc="left")
    panel.grid(alpha=0.25)
    panel.spines[["top", "right"]].set_visible(False)


def draw_budgets(results: pd.DataFrame, path: Path) -> None:
    """Each line joins a rival's models that no cheaper one of its own beats."""
    names, costs = results.table.unique(), list(product(COSTS, CORES))
    size = (2.9 * len(costs), 2.3 * len(names) + 0.5)
    figure, axes = plt.subplots(
        len(names), len(costs), figsize=size, sharey="row", layout="constrained", squeeze=False
    )
    for name, panels in zip(names, axes, strict=True):
        own = results[results.table == name]
        for (cost, cpu), panel in zip(costs, panels, strict=True):
            for rival, line in own[own.cpu == cpu].sort_values(cost).groupby("rival"):
                line = line[line.points >= line.points.cummax()]
                panel.semilogx(line[cost], line.points, label=rival, markersize=4, **STYLES[rival])
            panel.set_xlabel(f"{COSTS[cost]}, {CORES[cpu]}")
            panel.xaxis.set_minor_formatter(NullFormatter())
            panel.grid(alpha=0.25)
            panel.spines[["top", "right"]].set_visible(False)
        top, bottom = own.points.max(), own.points.quantile(0.12)
        panels[0].set_ylim(bottom - 0.1 * (top - bottom), top + 0.08 * (top - bottom))
        panels[0].set_ylabel(f"{name}, {'100 R²' if name in REGRESSIONS else '%'}")
    entries = axes[0, 0].get_legend_handles_labels()
    figure.legend(*entries, loc="outside upper center", ncols=len(entries[0]), frameon=False)
    figure.savefig(path, dpi=100)


def draw_sizes(results: pd.DataFrame, path: Path) -> None:
    names = [name for name in TABLES if (results.table == name).any()]
    rows = len(names) // COLUMNS + 1  # with room for the legend
    figure, axes = plt.subplots(rows, COLUMNS, figsize=(13, 2.1 * rows), layout="constrained")
    entries = {}
    for panel, name in zip(axes.flat, names, strict=False):
        draw(panel, name, results[results.table == name])
        entries |= {line.get_label(): line for line in panel.lines}
    for panel in axes.flat[len(names) :]:
        panel.axis("off")
    axes.flat[len(names)].legend(entries.values(), entries.keys(), loc="center", frameon=False)
    figure.suptitle("Test score of the best model within a size")
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=Path(__file__).with_name("results"))
    parser.add_argument("--out", type=Path, default=Path("docs"), help="a folder")
    options = parser.parse_args()
    own = read(options.results / "accuracy_treeattn.json").assign(rival="treeattn")
    sizes = pd.concat([own, read(options.results / "accuracy_rivals.json")])
    budgets = read(options.results / "budgets.json")
    if sizes.empty and budgets.empty:
        parser.error(f"{options.results} has no results; run accuracy.py or budgets.py first")
    if not sizes.empty:
        draw_sizes(sizes, options.out / "accuracy.png")
    if not budgets.empty:
        draw_budgets(budgets, options.out / "budgets.png")


if __name__ == "__main__":
    main()
