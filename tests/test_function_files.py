import gzip
import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from treeattn.io.cubes import to_function
from treeattn.io.function import BooleanFunction
from treeattn.io.function_files import is_function_file, read_function
from treeattn.io.pla import parse_pla

CLEAN = ".i 3\n.o 2\n1-0 10\n-11 1-\n000 01\n.e\n"


@pytest.fixture
def read(tmp_path):
    def read(text, name="f.pla"):
        data = text.encode()
        (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
        return read_function(tmp_path / name)

    return read


def table(function):
    """{inputs: outputs} as text, with - for don't-care."""
    outputs = np.where(function.care, function.outputs.astype(int).astype(str), "-")
    inputs = function.inputs.astype(int).astype(str)
    return {"".join(x): "".join(y) for x, y in zip(inputs, outputs, strict=True)}


def covers(cube, row):
    return all(symbol in ("-", bit) for symbol, bit in zip(cube, row, strict=True))


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("f", {"0": "0000", "1": "1000"}),
        ("fd", {"0": "0000", "1": "10-0"}),
        ("fr", {"1": "10--"}),
        ("fdr", {"1": "10--"}),
    ],
)
def test_each_type_gives_the_output_symbols_their_meaning(read, kind, expected):
    function = read(f".i 1\n.o 4\n.type {kind}\n1 10-~\n")
    assert table(function) == expected
    assert function.complete == (len(expected) == 2)


@given(
    st.lists(st.tuples(st.text("01-", min_size=4, max_size=4), st.sampled_from("01-~")), max_size=6)
)
def test_cubes_are_united_and_dont_care_beats_on(cubes):
    text = ".i 4\n.o 1\n" + "".join(f"{cube} {output}\n" for cube, output in cubes)
    expected = {}
    for row in map("".join, itertools.product("01", repeat=4)):
        said = {output for cube, output in cubes if covers(cube, row)}
        expected[row] = "-" if "-" in said else "1" if "1" in said else "0"
    assert table(to_function(parse_pla(text))) == expected


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "A title, with 2 words\n# a comment\n\n" + CLEAN,
        ".i 3\n.o 2\n.p 3\n.phase 01\n1 2\t0|10# why\n211\n1\n2\n000|01",
        CLEAN + "anything after the end",
    ],
)
def test_a_file_as_people_save_it_gives_the_clean_table(read, text):
    assert table(read(text)) == table(read(text, "F.PLA.gz")) == table(read(CLEAN))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", r"\.i line is missing"),
        (".i 2\n01 1", r"\.o line is missing"),
        (".i two\n.o 1", "expected a number"),
        (".i 99999999999\n.o 1", "expected a number"),
        (".i 2\n.i 3", "given twice"),
        (".mv 3 1 4 2", r"\.mv is not supported"),
        (".i 1\n.o 1\n.kiss", r"\.kiss is not supported"),
        (".i 1\n.o 1\n.type x", "type x is not supported"),
        (".i 2\n.o 1\n01 1\n0x 1", "line 4: 'x' cannot be an input"),
        (".i 2\n.o 1\n04 1", "line 3: '4' cannot be an input"),
        (".i 2\n.o 1\n0~ 1", "line 3: '~' cannot be an input"),
        (".i 2\n.o 1\n01 ü", "'ü' cannot be an output"),
        (".i 2\n.o 1\n01 1\n1 1\n110 1", "line 4: the cube does not have 3 symbols"),
        (".i 2\n.o 1\n01 1\n10", "line 4: the cube does not have 3 symbols"),
        (".i 2\n.o 1\n.type fr\n1- 1\n-0 0", "y0 is both on and off for the inputs 10"),
    ],
)
def test_a_bad_pla_is_refused_with_its_cause(read, text, cause):
    with pytest.raises(ValueError, match=rf"f\.pla: .*{cause}"):
        read(text)


def test_a_damaged_archive_is_refused(tmp_path):
    (tmp_path / "f.pla.gz").write_bytes(gzip.compress(CLEAN.encode())[:-9])
    with pytest.raises(ValueError, match=r"f\.pla\.gz: Compressed file ended"):
        read_function(tmp_path / "f.pla.gz")


def test_names_are_kept_only_where_they_fit(read):
    with pytest.warns(UserWarning, match=r"\.ob has 1 different names where 2"):
        function = read(".ilb a b<0> c\n.ob sum\n" + CLEAN)
    assert function.named
    assert (function.input_names, function.output_names) == (("a", "b<0>", "c"), ("y0", "y1"))


def test_missing_cubes_are_pointed_out(read):
    with pytest.warns(UserWarning, match="says 5 cubes, but the file has 3"):
        read(".p 5\n" + CLEAN)


def test_samples_keep_their_order_repeats_and_noise(read):
    function = read(".i 2\n.o 1\n.type fr\n11 1\n01 0\n11 0\n")
    assert function.inputs.tolist() == [[1, 1], [0, 1], [1, 1]]
    assert function.outputs.ravel().tolist() == [1, 0, 0]
    assert not function.complete


def test_a_wide_function_is_sampled_from_its_cubes(read):
    with pytest.warns(UserWarning, match="too wide to enumerate"):
        function = read(f".i 60\n.o 2\n{'1' * 30}{'-' * 30} 10\n{'-' * 59}0 01\n{'-' * 60} 00")
    x = function.inputs
    assert not function.complete
    assert np.array_equal(function.outputs, np.stack([x[:, :30].all(1), ~x[:, 59]], 1))
    assert 0.1 < function.outputs[:, 0].mean() < 0.9
    assert (x[:, :30].sum(1) == 29).sum() > 100


def test_a_truth_file_lists_the_last_row_first(read):
    function = read("0010\r\n1100\r\n\r\n", "f.truth")
    assert table(function) == {"00": "00", "10": "10", "01": "01", "11": "01"}
    assert function.complete


@pytest.mark.parametrize(
    ("text", "cause"),
    [("\n", "empty"), ("011", "power of 2"), ("01\n0110", "output 1 has 4"), ("01a0", "'a'")],
)
def test_a_bad_truth_file_is_refused_with_its_cause(read, text, cause):
    with pytest.raises(ValueError, match=cause):
        read(text, "f.truth")


def test_several_files_are_joined_only_if_they_sample_one_function(tmp_path):
    head = ".i 2\n.o 1\n.type fr\n"
    texts = {
        "low": head + ".ilb a b\n0- 1",
        "high": head + "1- 0",
        "swapped": head + ".ilb b a\n1- 0",
        "wide": ".i 3\n.o 1\n.type fr\n111 1",
        "whole": ".i 2\n.o 1\n11 1",
    }
    for name, text in texts.items():
        (tmp_path / f"{name}.pla").write_text(text)
    joined = read_function([tmp_path / "high.pla", tmp_path / "low.pla"])
    assert joined.complete
    assert joined.input_names == ("a", "b")
    for name, cause in {"swapped": "names b a", "wide": "3 inputs", "whole": "whole"}.items():
        with pytest.raises(ValueError, match=cause):
            read_function([tmp_path / "low.pla", tmp_path / f"{name}.pla"])


def test_files_are_told_by_their_suffix():
    assert all(map(is_function_file, ["a.pla", "a.train.pla.gz", "a.TRUTH"]))
    assert not any(map(is_function_file, ["a.csv", "a.csv.gz", "pla"]))


def test_arrays_mark_dont_care_with_nan():
    function = BooleanFunction.from_arrays([[0], [1]], [[1, np.nan], [0, 1]])
    assert function.rows_wrong([[1, 1], [1, 1]]) == 1
    assert function.accuracy([[1, 1], [1, 1]]) == pytest.approx(2 / 3)
    for x, y, cause in [([[2]], [0], "x must"), ([[1]], [0.5], "y must"), ([[1]], [0, 1], "shape")]:
        with pytest.raises(ValueError, match=cause):
            BooleanFunction.from_arrays(x, y)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_public_files_are_read(shared):
    functions = {path.stem: read_function(path) for path in (shared / "data/pla").iterdir()}
    assert {name for name, f in functions.items() if not f.complete} == {"cps", "in4"}
    ones = functions["9sym"].inputs.sum(1)
    assert np.array_equal(functions["9sym"].outputs[:, 0], (ones >= 3) & (ones <= 6))
    assert np.array_equal(functions["xor5"].outputs[:, 0], functions["xor5"].inputs.sum(1) % 2)


def test_what_espresso_accepts_is_read(read):
    plain = read(".i 2\n.o 2\n.ilb a b\n.ob p q\n.type fr\n11 10\n0- 01\n")
    with pytest.warns(UserWarning, match=r"unknown keyword \.model"):
        wild = read(".model m\n.i 2\n.o 2\n.ilb a\n b\n.ob\np q\n.type fr\n11 43\n0- 34\n")
    for part in ("inputs", "outputs", "care", "input_names", "output_names"):
        np.testing.assert_array_equal(getattr(wild, part), getattr(plain, part))


def test_a_pla_of_its_off_set_is_on_elsewhere(read):
    function = read(".i 2\n.o 1\n.type dr\n00 0\n10 -\n01 1\n")
    assert function.care.ravel().tolist() == [True, False, True, True]
    assert function.outputs.ravel().tolist() == [False, False, True, True]
    assert read(".i 1\n.o 1\n.type r\n1 0\n").outputs.ravel().tolist() == [True, False]
