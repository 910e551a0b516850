"""Writes one of scikit-learn's bundled tables as NAME.train.csv and NAME.test.csv."""

import sys

from sklearn.datasets import load_breast_cancer, load_diabetes, load_wine
from sklearn.model_selection import train_test_split

LOADERS = {"wine": load_wine, "breast_cancer": load_breast_cancer, "diabetes": load_diabetes}

name = sys.argv[1]
if name not in LOADERS:
    sys.exit(f"There is no {name}.train.csv and {name}.test.csv. Bundled are {', '.join(LOADERS)}.")
data = LOADERS[name](as_frame=True)
table = data.frame
if "target_names" in data:
    table["target"] = data.target_names[data.target]
for part, rows in zip(("train", "test"), train_test_split(table, random_state=0), strict=True):
    rows.to_csv(f"{name}.{part}.csv", index=False, mode="x")
