"""A truth table and handwritten digits, from gradient descent to a compiled C++ program."""

import os
import shlex
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import treeattn

PROGRAM = r"""
#include <cstdio>

#include "model.h"

int main() {
  float row[MODEL_N_COLUMNS];
  while (std::fread(row, sizeof row, 1, stdin) == 1) std::puts(model_label(model_predict(row)));
}
"""


def learn_truth_table() -> bool:
    x = (torch.arange(16).unsqueeze(1) >> torch.arange(4) & 1).bool()
    y = torch.rand(16, 4) < 0.5
    layer = treeattn.TreeAttention(4, 4, depth=6)
    treeattn.fit(layer, x, y, steps=600, polish=False, progress=False)
    right = (layer.harden().predict(x.numpy()) == y.numpy()).all(1)
    print(f"A random table from 4 bits to 4 bits: {right.sum()} of 16 rows right once hardened")
    return bool(right.all())


def learn_digits() -> bool:
    pixels, digits = load_digits(return_X_y=True)
    x, x_test, y, y_test = train_test_split(pixels.astype(np.float32), digits, random_state=0)
    thresholds = treeattn.Thresholds(64, count=3)
    trees = treeattn.TreeAttention(thresholds.out_features, 10, depth=3, trees=40, leaves="classes")
    network = torch.nn.Sequential(thresholds, trees)
    treeattn.fit(network, torch.tensor(x), torch.tensor(y), steps=2000)
    model = treeattn.harden(network)

    soft = np.mean(network(torch.tensor(x_test)).argmax(1).numpy() == y_test)
    hard = np.mean(model.predict(x_test) == y_test)
    agreed = np.sum(predict_in_cpp(model, pixels) == model.predict(pixels))
    print(f"Digits, {len(y_test)} held out: {soft:.1%} soft, {hard:.1%} hardened")
    print(f"The hardened model has {model.nbytes:,} bytes")
    print(f"C++ and Python agree on {agreed:,} of {len(pixels):,} rows")
    return bool(hard >= 0.95 and abs(hard - soft) <= 0.01 and agreed == len(pixels))


def predict_in_cpp(model: treeattn.Model, rows: np.ndarray) -> np.ndarray:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model.export(folder / "model.h")
        (folder / "main.cpp").write_text(PROGRAM)
        compiler = shlex.split(os.environ.get("CXX", "c++"))
        subprocess.run([*compiler, "-std=c++17", "main.cpp", "-o", "main"], cwd=folder, check=True)
        labels = subprocess.check_output(folder / "main", input=rows.astype(np.float32).tobytes())
    return np.array(labels.split(), int)


if __name__ == "__main__":
    torch.manual_seed(0)
    print(f"Instruction set: {treeattn.ops.instruction_set()}")
    if not all([learn_truth_table(), learn_digits()]):
        raise SystemExit("The demo fell short of what it should reach.")
