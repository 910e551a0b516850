"""Builds code for a Cortex-M3, and reads its instructions, stack and flash under QEMU."""

import subprocess
import tempfile
from pathlib import Path

import numpy as np

from treeattn.model import Model, Task

HERE = Path(__file__).resolve().parent
MAKEFILE = HERE.parents[1] / "examples/cortex_m3/Makefile"
ROWS = 200
_C_TYPES = {"float32": "float", "int16": "int16_t", "int8": "int8_t"}


def _run(folder: Path, *command: object) -> str:
    return subprocess.check_output(list(map(str, command)), cwd=folder, text=True)


def measure_export(model: Model, rows: np.ndarray, unroll: bool = False) -> dict:
    """Measures a header's `predict`, compiled as C."""
    call = "return ours_predict(row);"
    if model.task is Task.VALUES:
        call = "double values[OURS_N_OUTPUTS]; ours_predict(row, values); return values[0] > 0;"
    with tempfile.TemporaryDirectory() as folder:
        model.export(Path(folder, "ours.h"), unroll=unroll)
        subject = f'#include "ours.h"\nint subject(const float* row) {{ {call} }}\n'
        Path(folder, "model.h").write_text(subject)
        return measure(Path(folder), "subject", rows, "-O2", cpp=False)


def measure(folder: Path, function: str, rows: np.ndarray, optimize: str, cpp: bool = True) -> dict:
    """Measures a C function of the folder's model.h. It takes a row and returns an int."""
    value = _C_TYPES[rows.dtype.name]
    (folder / "subject.h").write_text(
        f"#define VALUE {value}\n#define WIDTH {rows.shape[1]}\n#define PREDICT {function}\n"
        f"int {function}(const {value}* row);\n"
    )
    rows[np.linspace(0, len(rows) - 1, ROWS).astype(int)].tofile(folder / "rows.bin")
    settings = (f"MAIN={HERE / 'count.c'}", f"OPTIMIZE={optimize}")
    settings += ("DIALECT=-x c++ -std=c++17 -fno-exceptions -fno-rtti",) * cpp
    printed = _run(folder, "make", "--silent", "-f", MAKEFILE, *settings)
    instructions, stack = map(int, printed.split())

    # An image of the function alone, with all that it needs from the libraries.
    link = ("-mcpu=cortex-m3", "-mthumb", "--specs=nano.specs", "-nostartfiles", "model.o")
    alone = (f"-Wl,--gc-sections,-e,{function}", "-T", MAKEFILE.with_name("mps2.ld"))
    _run(folder, "arm-none-eabi-gcc", *link, *alone, "-o", "alone.elf")
    sizes = _run(folder, "arm-none-eabi-size", "alone.elf").splitlines()[1]
    text, data, bss = map(int, sizes.split()[:3])
    return {"instructions": instructions, "flash": text + data, "ram": stack + data + bss}
