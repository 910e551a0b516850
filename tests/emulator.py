"""Runs the CUDA kernels and their launch code on the CPU, through the shim in cuda_shim/."""

import os
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch

CSRC = Path(__file__).parents[1] / "csrc"
KERNELS = CSRC / "kernels/cuda"
SHIM = Path(__file__).with_name("cuda_shim")

# As in csrc/kernels/args.h.
INPUTS = {"beliefs": 0, "bits": 1, "codes": 2, "branches": 3}
READS = {"logsum": 0, "label": 0, "mean": 1, "attention": 2}
LOSSES = {"classes": 1, "bits": 2, "values": 3}
PARAMETERS = ("select", "negate", "boundary", "leaves")


def build(compiler, folder):
    """Builds the programs `train` and `predict` in a folder, under AddressSanitizer."""

    def compiled(name, source, *options):
        return _compile(compiler, folder / f"{name}.o", *options, "-c", "-xc++", source)

    runtime = [compiled("shim", SHIM / "shim.cpp"), compiled("device", KERNELS / "device.cu")]
    reals = [
        compiled(real, KERNELS / "kernels.cu", f"-DTREEATTN_REAL={real}")
        for real in ("float", "double")
    ]
    predict = compiled("predict", KERNELS / "predict.cu")
    _compile(compiler, folder / "train", SHIM / "train.cpp", *reals, *runtime)
    _compile(compiler, folder / "predict", SHIM / "predict.cpp", predict, *runtime)


def _compile(compiler, output, *arguments):
    warnings = ["-Wall", "-Wextra", "-Werror", "-Wno-unknown-pragmas"]
    options = ["-std=c++17", "-Og", "-fno-strict-aliasing", "-fsanitize=address,alignment"]
    options += ["-fno-sanitize-recover=all"]
    includes = [f"-I{folder}" for folder in (SHIM, CSRC, CSRC / "include")]
    subprocess.run([compiler, *warnings, *options, *arguments, *includes, "-o", output], check=True)
    return output


@dataclass(frozen=True)
class Emulator:
    """An emulated device. `program` is cuda_shim/train.cpp or cuda_shim/predict.cpp, built."""

    program: Path
    order: str = "random"
    multiprocessors: int = 2
    shared_bytes: int = 48 << 10
    chunk_bytes: int = 1 << 28
    sanitized: bool = True
    dropped_barrier: str = ""
    keeps: bool = False  # a memo from the forward pass

    def native(self, sample, t):
        """Like `Sample.native`. `t["position"]`, if it is there, takes the gradient of codes."""
        names = [name for name, v in t.items() if v.requires_grad]
        return _Kernels.apply(self, sample, t, names, *(t[name] for name in names))

    def predict(self, x, model, outputs):
        """Like `torch.ops.treeattn.predict`."""
        scores = {"scores": torch.full((len(x), outputs), -1, dtype=torch.int32)}
        return self.run({"x": x, "model": model}, scores, rows=len(x), nbytes=len(model))[0]

    def train(self, sample, arrays, shapes, **numbers):
        """One pass. `shapes` are those of the arrays that it must overwrite."""
        real = next(arrays[name] for name in PARAMETERS if name in arrays)
        gated = sample.input != "branches"
        numbers |= {
            "input": INPUTS[sample.input],
            "read": READS.get(sample.read, 0),
            "loss": LOSSES.get(sample.read, 0),
            "listed": sample.listed,
            "coarse": sample.coarse,
            "keeps": self.keeps,
            "join": _joins(sample),
            "depth": sample.depth,
            "slots": sample.slots * gated,
            "rows": sample.rows,
            "columns": arrays["x"].shape[1] * gated,
            "inputs": sample.inputs * gated,
            "trees": sample.trees,
            "outputs": _outputs(sample),
            "real_bytes": real.itemsize,
        }
        results = {name: real.new_full(shape, torch.nan) for name, shape in shapes.items()}
        return self.run(arrays, results, **numbers)

    def run(self, arrays, results, **numbers):
        """A memo that the program leaves is added to `arrays`."""
        numbers |= {"chunk_bytes": self.chunk_bytes, "sanitized": self.sanitized}
        environment = os.environ | {
            "SHIM_ORDER": self.order,
            "SHIM_MULTIPROCESSORS": str(self.multiprocessors),
            "SHIM_SHARED_BYTES": str(self.shared_bytes),
            "SHIM_DROPPED_BARRIER": self.dropped_barrier,
            "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0",
        }
        with tempfile.TemporaryDirectory() as folder:
            for name, array in (arrays | results).items():
                array.detach().contiguous().numpy().tofile(Path(folder, name))
            command = [self.program, *(f"{name}={int(n)}" for name, n in numbers.items())]
            subprocess.run(command, cwd=folder, env=environment, check=True)
            for name, array in results.items():
                with open(Path(folder, name), "rb") as file:
                    file.readinto(array.view(-1).numpy())
            if (memo := Path(folder, "memo")).exists():
                arrays["memo"] = torch.frombuffer(bytearray(memo.read_bytes()), dtype=torch.uint8)
        return tuple(results.values())


def _joins(sample):
    return sample.join and sample.read != "attention" and sample.input != "branches"


def _outputs(sample):
    return 2**sample.depth if sample.read == "attention" else sample.outputs


class _Kernels(torch.autograd.Function):
    @staticmethod
    def forward(ctx, emulator, sample, t, names, *_):
        t = dict(t)
        ctx.call = emulator, sample, t, names
        if sample.read in LOSSES:
            leaves, width = sample.trees * 2**sample.depth, 1 + (sample.read != "classes")
            size = (leaves + sample.rows) * sample.outputs * width + leaves + 1
            out, t["state"] = emulator.train(
                sample, t, {"out": (), "state": (size,)}, backward=False
            )
            return (out,)
        trees = () if _joins(sample) else (sample.trees,)
        shapes = {"out": (sample.rows, *trees, _outputs(sample))}
        if "select" in t and "leaves" in t:
            shapes["share"] = t["leaves"].shape[:2]
        return emulator.train(sample, t, shapes, backward=False)

    @staticmethod
    def backward(ctx, *grads):
        emulator, sample, t, names = ctx.call
        arrays = t | dict(zip(("grad_out", "grad_share"), grads, strict=False))
        shapes = {f"grad_{'x' if n == 'position' else n}": t[n].shape for n in names}
        columns = shapes.get("grad_x", (0, 0))[1]
        results = emulator.train(sample, arrays, shapes, backward=True, x_columns=columns)
        return (None,) * 4 + results
