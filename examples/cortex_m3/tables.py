"""Writes a bundled table or a made-up recording, as NAME.train.csv and NAME.test.csv."""

import sys

import numpy as np
import pandas as pd
from sklearn.datasets import load_breast_cancer, load_diabetes, load_wine
from sklearn.model_selection import train_test_split

LOADERS = {"wine": load_wine, "breast_cancer": load_breast_cancer, "diabetes": load_diabetes}
GAITS = {"rest": (0.02, 20), "walk": (0.04, 300), "run": (0.06, 800)}  # steps a sample, and size


def motion(seed: int, bouts: int) -> pd.DataFrame:
    """An accelerometer in thousandths of g, at 50 samples a second."""
    random, time, parts = np.random.default_rng(seed), np.arange(500)[:, None], []
    for activity in list(GAITS) * bouts:
        pace, size = GAITS[activity] * random.uniform(0.8, 1.2, 2)
        swing = size * np.sin(2 * np.pi * pace * time * [0.5, 1, 1] + random.uniform(0, 6, 3))
        samples = swing + random.normal([0, 0, 1000], 60, (len(time), 3))
        parts.append(pd.DataFrame(samples.astype(int), columns=[*"xyz"]).assign(activity=activity))
    return pd.concat(parts)


name = sys.argv[1]
if name == "motion":
    motion(0, 8).to_csv("motion.train.csv", index=False, mode="x")
    motion(1, 2).to_csv("motion.test.csv", index=False, mode="x")
    sys.exit()
if name not in LOADERS:
    sys.exit(f"There is no {name}.train.csv and {name}.test.csv. Bundled are {', '.join(LOADERS)}.")
data = LOADERS[name](as_frame=True)
table = data.frame
if "target_names" in data:
    table["target"] = data.target_names[data.target]
for part, rows in zip(("train", "test"), train_test_split(table, random_state=0), strict=True):
    rows.to_csv(f"{name}.{part}.csv", index=False, mode="x")
