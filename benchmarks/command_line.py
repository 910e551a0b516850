"""What the command line and the estimators add to a prediction, on made-up tables."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from lightgbm import LGBMRegressor

from inference.timing import seconds
from record import record
from treeattn import TreeAttentionRegressor

ROWS = 100_000
# A child's peak memory counts its parent's, so a small process stands between.
METER = """import os, subprocess, sys
_, status, used = os.wait4(subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL).pid, 0)
print(used.ru_utime + used.ru_stime, used.ru_maxrss >> 10)
sys.exit(status > 0)"""


def table(words: int) -> tuple[pd.DataFrame, pd.Series]:
    """Twelve columns, of which `words` hold categories."""
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(size=(ROWS, 12)).round(4)).add_prefix("c")
    target = np.sin(frame).sum(axis=1)
    for name in frame.columns[:words]:
        frame[name] = pd.cut(frame[name], 8, labels=[f"kind {k}" for k in "abcdefgh"])
    return frame, target


def process(*arguments: object, repeats: int = 1) -> dict:
    line = [sys.executable, "-c", METER, sys.executable, *map(str, arguments)]
    runs = [tuple(map(float, subprocess.check_output(line).split())) for _ in range(repeats)]
    return dict(zip(("cpu_s", "peak_mb"), min(runs), strict=True))


def measure(words: int, folder: Path) -> dict:
    frame, target = table(words)
    ours = TreeAttentionRegressor(2048, effort=0.1, random_state=0).fit(frame[:9000], target[:9000])
    theirs = LGBMRegressor(n_jobs=1, verbose=-1).fit(frame[:9000], target[:9000])
    results: dict = {
        f"{name}_{rows}_rows_us": 1e6 * seconds(estimator.predict, frame[:rows])
        for name, estimator in (("estimator", ours), ("lightgbm", theirs))
        for rows in (1, ROWS)
    }
    model, data = folder / "m.tam", folder / "t.csv"
    ours.model_.save(model)
    frame[:10].to_csv(data, index=False)
    for command in (["--help"], ["show", model], ["predict", model, data]):
        results[f"start_{command[0]}"] = process("-m", "treeattn", *command, repeats=3)
    header, body = frame.to_csv(index=False).split("\n", 1)
    for copies in (50, 10):
        data.write_text(f"{header}\n{body * copies}")
        results[f"predict_{copies * ROWS}_rows"] = process("-m", "treeattn", "predict", model, data)
    results["pandas_read"] = process("-c", f"import pandas; pandas.read_csv({str(data)!r})")
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("benchmarks/results/command_line.json"))
    out = parser.parse_args().out
    with tempfile.TemporaryDirectory() as folder:
        results = {f"{words} of categories": measure(words, Path(folder)) for words in (0, 6)}
    print(json.dumps(results, indent=1))
    record(out, results)


if __name__ == "__main__":
    main()
