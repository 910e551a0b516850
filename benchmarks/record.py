"""Writes a benchmark's results as JSON, with the machine and the versions that gave them."""

import json
import os
import platform
from importlib.metadata import distributions
from pathlib import Path

import torch

PACKAGES = {"torch", "numpy", "scikit-learn", "lightgbm", "lleaves", "tl2cgen", "onnxruntime"}


def record(path: Path, results: object) -> None:
    machine = {
        "cpu": torch.cpu.get_capabilities()["cpu_name"],
        "vectors": torch.backends.cpu.get_cpu_capability(),
        "cores": os.cpu_count(),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_initialized() else None,
        "python": platform.python_version(),
        "packages": {d.name: d.version for d in distributions() if d.name in PACKAGES},
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"machine": machine, "results": results}, indent=1) + "\n")


def add(path: Path, result: dict, keys: tuple[str, ...]) -> None:
    """It replaces the result whose keys have the same values."""
    known = json.loads(path.read_text())["results"] if path.exists() else []
    kept = [old for old in known if any(old.get(key) != result.get(key) for key in keys)]
    record(path, [*kept, result])
