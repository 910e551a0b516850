"""TreeAttention's speed and memory against plain PyTorch, eager and compiled. It needs no data.

python benchmarks/layer.py --out benchmarks/results/layer.json
"""

import argparse
import functools
import itertools
import json
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import geometric_mean

import torch
from torch import Tensor

from record import record
from training import runs
from training.measure import Context, microseconds, peak_bytes
from training.plain import Plain, compiled
from training.shapes import DEPTH_12, SHAPES, TRAINED, WIDE, Shape
from treeattn import TreeAttention

FORMS = ("eager", "compiled")
PARTS = ("run", "edges", "speed", "trained", "fit", "threads", "memory")
Case = dict[str, object]


def context(layer: TreeAttention, data: tuple, mode: str, form: str = "ours") -> Context:
    """Forward and backward, or the loss and backward."""
    x, target = data
    if form != "ours":
        layer, x = Plain.like(layer), Plain.prepared(x)
    call = layer.forward if mode == "forward" else layer.loss
    call = compiled(call) if form == "compiled" else call
    arguments = (x,) if mode == "forward" else (x, target)
    leaves = [*layer.parameters(), *([x] if getattr(x, "requires_grad", False) else [])]
    seed = torch.randn_like(call(*arguments)) if mode == "forward" else None

    def run() -> Tensor:
        out = call(*arguments)
        out.backward(seed)
        for leaf in leaves:
            leaf.grad = None
        return out

    return run


class Bench:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.device = args, args.device
        kept = args.rivals and args.rivals.exists()
        self.rivals = json.loads(args.rivals.read_text()) if kept else {}

    def speed(self, trained: bool = False) -> Iterator[Case]:
        a = self.args
        for name in (name for name in a.shapes if name in TRAINED or not trained):
            layer = SHAPES[name].trained(self.device) if trained else self.layer(SHAPES[name])
            for inputs, mode, rows in itertools.product(a.inputs, a.modes, a.rows):
                case = {"shape": name, "inputs": inputs, "mode": mode, "rows": rows}
                yield self.compare(case, SHAPES[name], layer, microseconds)

    def trained(self) -> Iterator[Case]:
        """The rival flushes subnormal numbers, so its time does not depend on the values."""
        return self.speed(trained=True)

    def run(self) -> Iterator[Case]:
        a = self.args
        for name, inputs, rows in itertools.product(a.shapes, a.inputs, a.run_rows):
            yield {"shape": name} | runs.compare(SHAPES[name], inputs, rows, self.device)

    def edges(self) -> Iterator[Case]:
        """Few rows, and thousands of inputs."""
        cases = (("letter", SHAPES["letter"], 16), ("wide", WIDE, 256))
        for (name, shape, rows), inputs in itertools.product(cases, self.args.inputs):
            yield {"shape": name} | runs.compare(shape, inputs, rows, self.device)

    def fit(self) -> Iterator[Case]:
        for name in (name for name in self.args.shapes if name in ("letter", "mnist")):
            yield {"shape": name} | runs.whole_fit(SHAPES[name], self.device)

    def memory(self) -> Iterator[Case]:
        case = {"shape": "depth12", "inputs": "certain", "mode": "forward", "rows": 4096}
        yield self.compare(case, DEPTH_12, self.layer(DEPTH_12), peak_bytes)

    def threads(self) -> Iterator[Case]:
        names = self.args.shapes if self.device == "cpu" else []
        for name, inputs in itertools.product(names, self.args.inputs):
            run = context(self.layer(SHAPES[name]), SHAPES[name].data(4096, inputs, "cpu"), "loss")
            times = {}
            for label, count in {"two": 2, "one": 1}.items():
                torch.set_num_threads(count)
                times[label] = microseconds(run, "cpu", time.perf_counter)
            ratio = round(times["one"] / times["two"], 2)
            yield {"shape": name, "inputs": inputs, **times, "ratio": ratio}

    def layer(self, shape: Shape) -> TreeAttention:
        torch.manual_seed(0)
        return shape.layer(self.device)

    def compare(self, case: Case, shape: Shape, layer: TreeAttention, measure: Callable) -> Case:
        data = shape.data(case["rows"], case["inputs"], self.device)
        make = functools.partial(context, layer, data, case["mode"])
        key = " ".join(map(str, case.values()))
        if key not in self.rivals:
            torch.testing.assert_close(make("eager")(), make()(), rtol=1e-3, atol=1e-3)
            torch.set_flush_denormal(True)
            self.rivals[key] = {form: measure(make(form), self.device) for form in FORMS}
            torch.set_flush_denormal(False)
            if self.args.rivals:
                self.args.rivals.write_text(json.dumps(self.rivals))
        ours, rivals = measure(make(), self.device), self.rivals[key]
        return case | {"ours": ours, **rivals, "ratio": round(min(rivals.values()) / ours, 2)}


def summary(results: dict[str, list[Case]]) -> dict[str, float]:
    ratios = {
        f"{part}, {inputs}, {rival}": [
            c[rival] for c in results.get(part, []) if c["inputs"] == inputs and rival in c
        ]
        for part in ("run", "speed")
        for inputs in ("certain", "beliefs")
        for rival in ("ratio", "listed_ratio")
    }
    ratios |= {part: [c["ratio"] for c in results.get(part, [])] for part in ("threads", "memory")}
    return {name: round(geometric_mean(values), 2) for name, values in ratios.items() if values}


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    choices = {
        "parts": PARTS,
        "shapes": tuple(SHAPES),
        "inputs": ("certain", "beliefs"),
        "modes": ("forward", "loss"),
    }
    for name, values in choices.items():
        parser.add_argument(f"--{name}", nargs="+", choices=values, default=values)
    parser.add_argument("--rows", nargs="+", type=int, default=[256, 4096])
    parser.add_argument("--run-rows", nargs="+", type=int, default=[256], help="of a run's steps")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rivals", type=Path, help="keeps the rivals' figures between runs")
    parser.add_argument("--out", type=Path)
    return parser.parse_args()


def main() -> None:
    args = arguments()
    torch.set_num_threads(1)
    bench, results = Bench(args), {part: [] for part in args.parts}
    for part, cases in results.items():
        for case in getattr(bench, part)():
            cases.append(case)
            print(part, *(f"{name}={value}" for name, value in case.items()), flush=True)
    print(json.dumps(summary(results), indent=1))
    if args.out:
        record(args.out, {"device": args.device, "summary": summary(results), **results})


if __name__ == "__main__":
    main()
