"""Exported headers, compiled and run."""

import ctypes
import subprocess

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import treeattn
from forests import assorted_forests, random_forest, rows_and_scores
from stages import assorted_networks, case, random_network
from treeattn.model import Column, Model, Schema, Task

WARNINGS = ["-Wall", "-Wextra", "-Wpedantic", "-Wshadow", "-Wconversion", "-Werror"]
AWKWARD = (
    "a*/b",
    '"q"',
    "class",
    "größe",
    "<b>",
    "$x$",
    "=1+1",
    "a\nb\\",
    "??/",
    "数",
    "A*/B",
    "{x}@",
)


@pytest.fixture
def compile_in(tool, tmp_path):
    def compile_(*arguments, compiler="c++"):
        standard = (
            ["-std=c99"] if compiler == "cc" else ["-std=c++17", "-fno-exceptions", "-fno-rtti"]
        )
        command = [tool(compiler), *standard, *WARNINGS, *arguments]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stderr

    return compile_


def call(function, rows, out):
    for row, result in zip(rows, out, strict=True):
        function(row.ctypes, result.ctypes)
    return out


@pytest.mark.parametrize("unroll", [False, True])
def test_exported_models_predict_like_the_plain_walk(unroll, compile_in, tmp_path):
    forests = [
        *assorted_forests(),
        random_forest(6, columns=60, conditions=200, style="grid", trees=9),
        random_forest(7, trees=0),
        random_forest(8, task=Task.BITS, projections=2),
        random_forest(9, task=Task.VALUES),
        random_network(1, task=Task.VALUES),
    ]
    for index, forest in enumerate(forests):
        Model(forest).export(tmp_path / f"m{index}.h", unroll=unroll)
    (tmp_path / "all.cpp").write_text(
        "".join(f'#define M{i}_IMPLEMENTATION\n#include "m{i}.h"\n' for i in range(len(forests)))
    )
    compile_in("-O1", "-shared", "-fPIC", "all.cpp", "-o", "all.so")
    library = ctypes.CDLL(tmp_path / "all.so")
    for index, forest in enumerate(forests):
        rows, scores = case(forest, 200)
        predict, expected = library[f"m{index}_predict"], Model(forest).predict(rows)
        assert_array_equal(call(library[f"m{index}_scores"], rows, scores.astype("i4") * 0), scores)
        if forest.task is Task.CLASSES:
            assert [predict(row.ctypes) for row in rows] == expected.tolist()
        else:
            assert_allclose(call(predict, rows, np.zeros_like(expected)), expected, rtol=1e-15)


def test_two_models_from_two_source_files_and_from_c(compile_in, tmp_path):
    n = len(AWKWARD)
    columns = (Column(AWKWARD[0], AWKWARD), *map(Column, AWKWARD[1:]))
    first = Model(random_forest(1, columns=n, outputs=n), Schema(columns, ("y",), AWKWARD))
    second = Model(random_forest(2, columns=n))
    first.export(tmp_path / "first.h")
    second.export(tmp_path / "2nd-model.h")
    both = '#include "first.h"\n#include "2nd-model.h"\n'
    (tmp_path / "a.cpp").write_text(both + both)
    (tmp_path / "b.cpp").write_text(both)
    (tmp_path / "main.c").write_text(
        both
        + """#include <stdio.h>
        int main(void) {
          float row[FIRST_N_COLUMNS] = {0};
          row[FIRST_COLUMN_A_B] = FIRST_CATEGORY_A_B_GROSSE;
          row[FIRST_COLUMN_CLASS] = 9;
          printf("%s|%d", first_label(first_predict(row)), model_2nd_model_predict(row));
          for (int i = 0; i < FIRST_N_CLASSES; ++i) printf("|%s", first_label(i));
        }"""
    )
    compile_in("-c", "main.c", compiler="cc")
    compile_in("a.cpp", "b.cpp", "main.o", "-o", "program")
    printed = subprocess.check_output([tmp_path / "program"], encoding="utf-8").split("|")
    rest = [0, 9] + [0] * (n - 3)
    assert printed[:2] == [
        first.predict([["größe", *rest]])[0],
        str(second.predict([[3, *rest]])[0]),
    ]
    assert tuple(printed[2:]) == AWKWARD
    assert '// "数"' in (tmp_path / "first.h").read_text("utf-8")


def test_two_models_under_one_name_stay_apart(compile_in, tmp_path):
    models = [Model(random_forest(seed)) for seed in range(2)]
    for model, folder in zip(models, "ab", strict=True):
        (tmp_path / folder).mkdir()
        model.export(tmp_path / folder / "model.h")
        wrap = f'extern "C" void {folder}(const float* x, int32_t* y) {{ model_scores(x, y); }}'
        (tmp_path / f"{folder}.cpp").write_text(f'#include "{folder}/model.h"\n{wrap}\n')
    compile_in("-shared", "-fPIC", "a.cpp", "b.cpp", "-o", "both.so")
    rows = rows_and_scores(models[0].forest, 20)[0]
    for model, name in zip(models, "ab", strict=True):
        function, scores = ctypes.CDLL(tmp_path / "both.so")[name], model.scores(rows)
        assert_array_equal(call(function, rows, scores * 0), scores)


@pytest.mark.parametrize("unroll", [False, True])
def test_two_libraries_with_models_under_one_name_keep_their_own(unroll, compile_in, tmp_path):
    for seed, label in enumerate("ab"):
        forest = random_forest(seed)
        schema = Schema(tuple(map(Column, "uvwxyz")), ("y",), (label, "c", "d"))
        Model(forest, schema).export(tmp_path / "model.h", unroll=unroll)
        compile_in("-shared", "-fPIC", "-x", "c++", "model.h", "-o", f"{label}.so")
        library, (rows, scores) = ctypes.CDLL(tmp_path / f"{label}.so"), rows_and_scores(forest, 20)
        assert_array_equal(call(library.model_scores, rows, np.zeros_like(scores, "i4")), scores)
        library.model_label.restype = ctypes.c_char_p
        assert library.model_label(0) == label.encode()


def test_the_shipped_header_reads_an_unaligned_buffer(compile_in, tmp_path):
    forest = assorted_forests()[2]
    rows, scores = rows_and_scores(forest, 50)
    (tmp_path / "run.cpp").write_text(
        """#include <treeattn/model.h>
        extern "C" int run(const char* bytes, int size, const float* row, int32_t* scores) {
          treeattn::Model model;
          const treeattn::Status status = model.open(bytes + 1, static_cast<size_t>(size));
          int32_t projected[8];
          model.score(row, scores, projected);
          return static_cast<int>(status);
        }"""
    )
    compile_in("-I", treeattn.get_include(), "-shared", "-fPIC", "run.cpp", "-o", "run.so")
    run, data = ctypes.CDLL(tmp_path / "run.so").run, Model(forest).to_bytes()
    out = np.zeros_like(scores, np.int32)
    assert run(b"\0" + data, len(data) - 1, rows.ctypes, out.ctypes) == 3
    assert not out.any()
    padded = b"\0" + data + bytes(9)
    assert_array_equal(call(lambda *a: run(padded, len(data) + 9, *a), rows, out), scores)


def test_export_names_the_suffixes_it_knows(tmp_path):
    with pytest.raises(ValueError, match=r"must end in \.h"):
        Model(random_forest()).export(tmp_path / "m.onnx")
    with pytest.raises(ValueError, match="only a header"):
        Model(random_forest()).export(tmp_path / "m.bin", unroll=True)


def test_a_loader_for_forests_only_refuses_other_stages(compile_in, tmp_path):
    (tmp_path / "load.cpp").write_text(
        """#include <treeattn/model.h>
        extern "C" bool run(const char* bytes, int size, const float* row, int32_t* scores) {
          treeattn::Model model;
          int32_t scratch[8];
          if (model.open(bytes, size_t(size)) != treeattn::Status::ok) return false;
          return model.score(row, scores, scratch), true;
        }"""
    )
    flags = ("-DTREEATTN_FORESTS_ONLY", "-I", treeattn.get_include(), "-shared", "-fPIC")
    compile_in(*flags, "load.cpp", "-o", "load.so")
    run, forest = ctypes.CDLL(tmp_path / "load.so").run, random_forest(projections=3)
    run.restype = ctypes.c_bool
    (rows, expected), scores = case(forest, 1), np.zeros(len(forest.bias), np.int32)
    for parts, opens in ((assorted_networks()[0], False), (forest, True)):
        data = Model(parts).to_bytes()
        assert run(data, len(data), rows.ctypes, scores.ctypes) is opens
    assert_array_equal(scores, expected[0])
