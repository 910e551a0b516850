"""Builds code for a Cortex-M, and reads its instructions, stack and flash under QEMU."""

import subprocess
import tempfile
from pathlib import Path

import numpy as np

from treeattn.model import Model, Task

HERE = Path(__file__).resolve().parent
MAKEFILE = HERE.parents[1] / "examples/cortex_m3/Makefile"
ROWS = 200
M3, M0 = "cortex-m3", "cortex-m0plus"
SUBJECT = 'extern "C" int subject(const {value}* row) {{\n{body}\n}}\n'


def _run(folder: Path, *command: object) -> str:
    return subprocess.check_output(list(map(str, command)), cwd=folder, text=True)


def _c_type(rows: np.ndarray) -> str:
    return "float" if rows.dtype == np.float32 else f"{rows.dtype}_t"


def measure_export(
    model: Model, rows: np.ndarray, unroll: bool = False, cpu: str = M3, whole: bool = False
) -> dict:
    """Measures a header's `predict`, as C for the rows' type; or a value's `whole` score."""
    call, value = "return ours_predict(row);", _c_type(rows)
    if model.task is Task.VALUES:
        call = "double values[OURS_N_OUTPUTS]; ours_predict(row, values); return values[0] > 0;"
        if whole:
            call = "int32_t scores[OURS_N_OUTPUTS]; ours_scores(row, scores); return scores[0];"
    with tempfile.TemporaryDirectory() as folder:
        model.export(Path(folder, "ours.h"), unroll=unroll, input=value.removesuffix("_t"))
        source = f'#include "{folder}/ours.h"\nint subject(const {value}* row) {{ {call} }}\n'
        return measure_source(source, rows.reshape(len(rows), -1), cpu, cpp=False)


def measure_source(
    source: str, rows: np.ndarray, cpu: str = M3, optimize: str = "-O2", cpp: bool = True
) -> dict:
    """Measures the source's C function `subject`, which takes a row and returns an int."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model.h").write_text(source)
        return _measure(Path(folder), rows, cpu, optimize, cpp)


def _measure(folder: Path, rows: np.ndarray, cpu: str, optimize: str, cpp: bool) -> dict:
    (folder / "subject.h").write_text(
        f"#define VALUE {_c_type(rows)}\n#define WIDTH {rows.shape[1]}\n"
    )
    rows[np.linspace(0, len(rows) - 1, ROWS).astype(int)].tofile(folder / "rows.bin")
    settings = (f"MAIN={HERE / 'count.c'}", f"OPTIMIZE={optimize}", f"CPU={cpu}")
    settings += ("DIALECT=-x c++ -std=c++17 -fno-exceptions -fno-rtti",) * cpp
    printed = _run(folder, "make", "--silent", "-f", MAKEFILE, *settings)
    instructions, stack = map(int, printed.split())

    # An image of the function alone, with all that it needs from the libraries.
    link = (f"-mcpu={cpu}", "-mthumb", "--specs=nano.specs", "-nostartfiles", "model.o")
    alone = ("-Wl,--gc-sections,-e,subject", "-T", MAKEFILE.with_name("mps2.ld"))
    _run(folder, "arm-none-eabi-gcc", *link, *alone, "-o", "alone.elf")
    sizes = _run(folder, "arm-none-eabi-size", "alone.elf").splitlines()[1]
    text, data, bss = map(int, sizes.split()[:3])
    return {"instructions": instructions, "flash": text + data, "ram": stack + data + bss}
