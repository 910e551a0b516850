"""Exported headers on other compilers and chips, and with rows of integers."""

import re
import subprocess
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from forests import assorted_forests, random_forest
from stages import any_network, assorted_networks, case, signal_network
from treeattn.model import Column, Model, Schema, Task
from treeattn.table.values import Reading

EXAMPLES = Path(__file__).parents[1] / "examples"
WARNINGS = "-Wall -Wextra -Wpedantic -Wshadow -Wconversion -Werror"
INPUTS = {"float": np.float32, "int16": np.int16, "int8": np.int8, "uint8": np.uint8}
SMALL = [
    random_forest(1, projections=3),
    random_forest(2, outputs=1, task=Task.VALUES),
    random_forest(3, outputs=2, task=Task.BITS),
    *assorted_networks()[1:3],
    signal_network(1),
    signal_network(3),
]


def run(command, folder, **options):
    done = subprocess.run(command.split(), cwd=folder, capture_output=True, timeout=300, **options)
    assert done.returncode == 0, done.stderr.decode()
    return done


def rows_for(parts, input, count=60):
    rows = case(parts, count)[0]
    if input == "float":
        return rows
    limits = np.iinfo(input)
    rows = np.nan_to_num(rows).clip(limits.min, limits.max).astype(input)
    rows[:2] = [[limits.min], [limits.max]]
    return rows


def check(compiler, jobs, folder):
    """One program runs each model, exported with its options, on its rows."""
    lines = []
    for index, (model, rows, options) in enumerate(jobs):
        model.export(folder / f"m{index}.h", **options)
        kind = "float" if rows.dtype == np.float32 else f"{rows.dtype}_t"
        lines.append(f"RUN(m{index}, M{index}, {kind}, {len(rows)})")
    (folder / "main.c").write_text(
        "".join(f'#include "m{index}.h"\n' for index in range(len(jobs)))
        + """#include <stdio.h>
        #define RUN(name, NAME, kind, count) for (int r = 0; r < count; ++r) { \\
          kind row[NAME##_N_COLUMNS]; int32_t scores[NAME##_N_OUTPUTS]; \\
          if (fread(row, sizeof row, 1, stdin) != 1) return 1; \\
          name##_scores(row, scores); fwrite(scores, sizeof scores, 1, stdout); }
        int main(void) {"""
        + "\n".join(lines)
        + "return 0; }\n"
    )
    run(f"{compiler} main.c -o main", folder)
    printed = run("./main", folder, input=b"".join(rows.tobytes() for _, rows, _ in jobs)).stdout
    scores = np.frombuffer(printed, np.int32)
    for index, (model, rows, options) in enumerate(jobs):
        expected = model.scores(rows).ravel()
        assert_array_equal(scores[: len(expected)], expected, f"model {index}, {options}")
        scores = scores[len(expected) :]


def jobs_for(models, inputs=INPUTS):
    return [
        (Model(parts), rows_for(parts, input), {"unroll": unroll, "input": input})
        for parts, input, unroll in product(models, inputs, [False, True])
    ]


@pytest.mark.parametrize("input", ["float", "int16"])
def test_each_form_and_input_gives_pythons_scores_under_sanitizers(tool, input, tmp_path):
    wide = random_forest(4, columns=300, conditions=900, trees=40, depth=6, outputs=40, bits=8)
    jobs = jobs_for(
        [*assorted_forests(), wide, random_forest(trees=0), *assorted_networks()], [input]
    )
    sanitize = "-fsanitize=address,undefined -fno-sanitize-recover=all"
    check(f"{tool('gcc')} -std=c99 {WARNINGS} {sanitize}", jobs, tmp_path)


any_forest = st.builds(
    random_forest,
    st.integers(0, 9999),
    trees=st.integers(1, 9),
    depth=st.integers(0, 7),
    outputs=st.sampled_from([1, 2, 7, 40]),
    bits=st.sampled_from([1, 2, 4, 8, 12]),
    conditions=st.sampled_from([1, 20, 600]),
    projections=st.sampled_from([0, 1, 9]),
    prune=st.sampled_from([0, 0.3]),
    ragged=st.booleans(),
)


@settings(max_examples=40, deadline=None)
@given(parts=any_forest | any_network)
def test_generated_models_agree_on_tcc(tool, tmp_path_factory, parts):
    check(f"{tool('tcc')} -Wall -Werror", jobs_for([parts]), tmp_path_factory.mktemp("tcc"))


@pytest.mark.parametrize(
    "compiler",
    [
        "g++ -std=c++11 -x c++ -O2",
        "clang -std=c99 -O2",
        "clang++ -std=c++11 -x c++ -O1",
        "x86_64-w64-mingw32-gcc -std=c99 -O1",
        "avr-gcc -std=c99 -mmcu=atmega328p -Os",
        "avr-g++ -std=c++11 -x c++ -mmcu=atmega328p -Os",
        "arm-none-eabi-gcc -std=c99 -mcpu=cortex-m0plus -mthumb -Os",
        "riscv64-unknown-elf-gcc -std=c99 -march=rv32ec -mabi=ilp32e -ffreestanding -Os",
    ],
)
def test_no_compiler_warns(tool, compiler, tmp_path):
    tool(compiler.split()[0])
    lines = []
    for index, (model, _, options) in enumerate(jobs_for(SMALL, ["float", "uint8"])):
        model.export(tmp_path / f"m{index}.h", **options)
        lines.append(f'#define M{index}_IMPLEMENTATION\n#include "m{index}.h"\n')
    (tmp_path / "all.c").write_text("".join(lines))
    assert not run(f"{compiler} {WARNINGS} -c all.c", tmp_path).stderr


@pytest.mark.parametrize("mode", ["", "#define M_EXTERN\n"])
def test_two_files_link_under_lto(tool, mode, tmp_path):
    tool("ld.lld")
    Model(SMALL[0]).export(tmp_path / "m.h")
    start = f'{mode}#include "m.h"\nint other(const float* row);\n'
    (tmp_path / "a.c").write_text(
        start + "int other(const float* row) { return m_predict(row); }\n"
    )
    main = "int main(void) { float x[M_N_COLUMNS] = {1}; return other(x) != m_predict(x); }\n"
    (tmp_path / "b.c").write_text(start + main)
    run(f"{tool('clang')} -O2 -flto -fuse-ld=lld {WARNINGS} a.c b.c -x c m.h -o both", tmp_path)
    run("./both", tmp_path)


@pytest.mark.parametrize("input", ["float", "int16"])
def test_an_avr_gives_pythons_scores(tool, input, tmp_path):
    for model, rows, options in jobs_for(SMALL, [input]):
        model.export(tmp_path / "m.h", **options)
        data = ",".join(map(str, rows[:8].tobytes()))
        (tmp_path / "main.c").write_text(
            f"""#include <avr/io.h>
            #include <stdlib.h>
            #include "m.h"
            static const uint8_t rows[] PROGMEM = {{{data}}};
            static void put(char c) {{ while (!(UCSR0A & 1 << UDRE0)) {{}} UDR0 = c; }}
            int main(void) {{
              UCSR0B = 1 << TXEN0;
              for (int r = 0; r < 8; ++r) {{
                {input if input == "float" else "int16_t"} row[M_N_COLUMNS];
                int32_t scores[M_N_OUTPUTS];
                char text[12];
                memcpy_P(row, rows + r * sizeof row, sizeof row);
                m_scores(row, scores);
                for (int v = 0; v < M_N_OUTPUTS; ++v) {{
                  put('=');
                  for (char* c = ltoa(scores[v], text, 10); *c; ++c) put(*c);
                  put('\\n');
                }}
              }}
              __asm__("cli\\nsleep");
            }}"""
        )
        run(f"{tool('avr-gcc')} -std=gnu99 -mmcu=atmega1284p -Os main.c -o main.elf", tmp_path)
        done = run(f"{tool('simavr')} -m atmega1284p -f 16000000 main.elf", tmp_path)
        printed = re.findall(rb"=(-?\d+)", done.stdout + done.stderr)
        assert list(map(int, printed)) == model.scores(rows[:8]).ravel().tolist()


@pytest.mark.parametrize("parts", [*SMALL[:3], random_forest(outputs=1)])
def test_whole_number_answers_are_right_and_link_no_floating_point(tool, parts, tmp_path):
    if parts.task is not Task.VALUES:
        parts = replace(parts, unit=np.full_like(parts.unit, 2 / case(parts, 60)[1].std()))
    model, rows = Model(parts), rows_for(parts, "int16")
    model.export(tmp_path / "m.h", input="int16")
    regression = parts.task is Task.VALUES
    expected = model.values(rows) if regression else model.predict_proba(rows)
    (tmp_path / "answer.c").write_text(
        f"""#include "m.h"
        int32_t answer(const int16_t* row, int index) {{
          int32_t scores[M_N_OUTPUTS];
          m_scores(row, scores);
          return m_{"fixed" if regression else "probability"}(scores, index);
        }}"""
    )
    run(f"{tool('cc')} -shared -fPIC answer.c -o answer.so", tmp_path)
    answer = np.ctypeslib.load_library("answer.so", tmp_path).answer
    found = np.array([[answer(row.ctypes, v) for v in range(expected.shape[1])] for row in rows])
    decimals = re.search(r"M_DECIMALS = (-?\d+)", (tmp_path / "m.h").read_text())
    scale = 10.0 ** int(decimals[1]) if regression else 10_000
    assert_allclose(found, expected * scale, atol=3)
    assert np.ptp(found) > 1000
    run(f"{tool('arm-none-eabi-gcc')} -mcpu=cortex-m0plus -mthumb -O2 -c answer.c", tmp_path)
    needed = run("arm-none-eabi-nm -u answer.o", tmp_path).stdout
    assert not re.search(rb"__aeabi_([fd]|\w+2[fd])", needed)


def test_a_mark_for_missing_values_holds_for_integers(tool, tmp_path):
    forest = random_forest(projections=2)
    model = Model(forest, replace(Model(forest).schema, reading=Reading(missing=("-99",))))
    rows = rows_for(forest, "int8")
    rows[::2, ::2] = -99
    assert (model.scores(rows) != Model(forest).scores(rows)).any()
    check(
        tool("cc"), [(model, rows, {"input": "int8", "unroll": u}) for u in (False, True)], tmp_path
    )


@pytest.mark.parametrize(
    ("column", "input", "cause"),
    [
        (Column("a"), "int32", "must be one of"),
        (Column("a", tuple(map(str, range(200)))), "int8", "categories of the column 'a'"),
        (Column("a", offset=1.7e9), "int16", "large numbers of the column 'a'"),
    ],
)
def test_an_input_type_that_cannot_hold_a_column_is_refused(column, input, cause, tmp_path):
    forest = random_forest(columns=1)
    with pytest.raises(ValueError, match=cause):
        Model(forest, Schema((column,), ("y",))).export(tmp_path / "m.h", input=input)


def test_the_arduino_sketch_builds_for_an_uno_with_its_tables_in_flash(tool, tmp_path):
    if not Path("/usr/share/arduino/hardware/arduino/avr").is_dir():
        tool("arduino-core-avr")
    model = Model(random_forest(trees=90, projections=3))
    model.export(tmp_path / "model.h")
    printed = run(f"{tool('make')} -s -f {EXAMPLES}/arduino/Makefile", tmp_path).stdout
    flash, data, zeroed = map(int, printed.splitlines()[-1].split()[:3])
    assert model.nbytes < flash < 32256
    assert data + zeroed < 300


def test_costs_grow_with_the_model():
    small, large = (Model(random_forest(trees=trees)).costs() for trees in (10, 100))
    assert large.instructions > 3 * small.instructions
    assert large.flash > small.flash + 90 * 7 * 2
    assert all(min(Model(network).costs()) > 0 for network in assorted_networks())
