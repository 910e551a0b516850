import csv
import gzip
import io
import math
import warnings

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from treeattn.data import table as table_module
from treeattn.data.cells import Spelling
from treeattn.data.examples import Roles, read_examples
from treeattn.data.table import Format, Table

CLEAN = """\
width,height,city,target
1.5,1200,New York,yes
2.25,3400.5,"Köln, DE",no
-3.5,,Paris,yes
4.75,15,,no
"""
ROWS = list(csv.reader(io.StringIO(CLEAN)))
EXPECTED = {
    "width": [1.5, 2.25, -3.5, 4.75],
    "height": [1200, 3400.5, None, 15],
    "city": ["New York", "Köln, DE", "Paris", None],
    "target": ["yes", "no", "yes", "no"],
}


def written(rows=ROWS, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return text.getvalue()


def with_commas(text):
    return text.replace("1200", "1'200").replace(".", ",").replace("'", ".")


@pytest.fixture
def read(tmp_path):
    def read(*contents, name="table.csv", valid=None, format=None, **roles):
        tables = []
        for i, content in enumerate([*contents, *([valid] if valid else [])]):
            path = tmp_path / f"{i}{name}"
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
            tables.append(Table(path, format or Format()))
        train, held = read_examples(
            tables[: len(contents)], tables[len(contents) :], Roles(**roles)
        )
        return (train, held) if valid else train

    return read


def columns(examples):
    frame = pd.concat([examples.X, examples.y], axis=1).astype(object)
    return frame.where(frame.notna(), None).to_dict("list")


SAME = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + CLEAN,
    "byte-order mark and quotes": "\ufeff" + written(quoting=csv.QUOTE_ALL),
    "CRLF": written(lineterminator="\r\n"),
    "CR": written(lineterminator="\r"),
    "mixed line ends": "Report\n" + written(lineterminator="\r\n") + "\n",
    "no last line end": CLEAN.strip(),
    "semicolons": written(delimiter=";"),
    "tabs": written(delimiter="\t"),
    "bars": written(delimiter="|"),
    "spaces": written([[f" {cell}\xa0 " for cell in row] for row in ROWS]),
    "a space before a quote": CLEAN.replace(',"', ', "'),
    "blank lines": "\n" + CLEAN.replace("yes\n", "yes\n\n  \n") + "\n\n",
    "bare separators below": CLEAN + ",,,\n,,,\n",
    "a separator after each row": CLEAN.replace("\n", ",\n"),
    "a separator after the header": CLEAN.replace("\n", ",\n", 1),
    "a separator after each data row": CLEAN.replace("yes\n", "yes,\n").replace("no\n", "no,\n"),
    "title": "Survey\n\n" + CLEAN,
    "title with commas": "Survey, first of May, 2026\n" + CLEAN,
    "title from a spreadsheet": "Survey,,,\nExported:,today,,\n,,,\n" + CLEAN,
    "title above semicolons": "Survey, 2026\n" + written(delimiter=";"),
    "NA": CLEAN.replace(",,", ",NA,"),
    "question marks": CLEAN.replace(",,", ", ?,"),
    "exponents": CLEAN.replace("1200", "1.2E+03"),
    "minus sign": CLEAN.replace("-", "\N{MINUS SIGN}"),
    "separate accents": CLEAN.replace("ö", "o\N{COMBINING DIAERESIS}"),
    "row numbers without a name": written([[i or "", *row] for i, row in enumerate(ROWS)]),
}


@pytest.mark.filterwarnings("ignore:.*(skipped|no name)")
@pytest.mark.parametrize("form", SAME)
def test_a_table_as_people_save_it_gives_the_clean_result(read, form):
    assert columns(read(SAME[form])) == EXPECTED


def parquet(frame):
    return frame.to_parquet(index=False)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.csv.gz", gzip.compress(CLEAN.encode())),
        ("T.CSV.GZ", gzip.compress(CLEAN.encode())),
        ("t.parquet", parquet(pd.DataFrame(EXPECTED))),
        ("t.parquet.gz", gzip.compress(parquet(pd.DataFrame(EXPECTED)))),
        ("it's [a] *.csv", CLEAN),
    ],
    ids=lambda value: value if len(value) < 20 else "",
)
def test_every_kind_of_file_is_read(read, name, content):
    assert columns(read(content, name=name)) == EXPECTED


@pytest.mark.parametrize(
    ("content", "cause", "fix"),
    [
        (with_commas(written(delimiter=";")), "'1,5'.*--decimal ','", Spelling(",")),
        (
            CLEAN.replace("3400.5", '"3,400.5"'),
            "row 2.*--decimal '.' if it means 3400.5",
            Spelling("."),
        ),
        (
            CLEAN.replace(",,P", ",none,P"),
            "row 3: column 'height' holds 'none'",
            Spelling(None, ("none",)),
        ),
    ],
)
def test_an_ambiguous_cell_is_named_and_an_option_settles_it(read, content, cause, fix):
    with pytest.raises(ValueError, match=cause):
        read(content)
    assert columns(read(content, format=Format(spelling=fix))) == EXPECTED


def test_decimal_commas_in_every_cell_are_not_taken_for_separators(read):
    content = "a;b;y\n" + "".join(f"{i},5;{i},25;{i},75\n" for i in range(9))
    with pytest.raises(ValueError, match="--decimal ','"):
        read(content)
    assert read(content, format=Format(spelling=Spelling(","))).X["b"][3] == 3.25


@pytest.mark.parametrize("encoding", ["latin-1", "utf-16"])
def test_another_encoding_is_named_and_can_be_given(read, encoding):
    with pytest.raises(ValueError, match="--encoding"):
        read(CLEAN.encode(encoding))
    assert columns(read(CLEAN.encode(encoding), format=Format(encoding=encoding))) == EXPECTED


@pytest.mark.parametrize("rows", [ROWS[1:], [["a", "x"], ["b", "y"], ["a", "y"], ["b", "x"]]])
def test_a_missing_header_is_noticed(read, rows):
    with pytest.raises(ValueError, match=r"no header.*--no-header"):
        read(written(rows))
    assert len(read(written(rows), format=Format(header=False)).X) == 4
    assert len(read(written(rows), format=Format(header=True)).X) == 3


MANY = "x,note,y\n" + "".join(f"{i},fine,{i % 2}\n" for i in range(30_000))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "empty"),
        ("a,b\n", "no rows"),
        ("a\n1\n2\n", "only 'a'.*--delimiter"),
        ("a,a,y\n1,2,3\n", "more than one column is named 'a'"),
        ("a,y\n1,\n2,NA\n", "no row has a value for the target 'y'"),
        ("a,y\n$1,0\n$2,1\n", r"'\$1'.*plain number"),
        ("a,y\n1,0.5\n2,1.5\n3,n.a.\n", "row 3: column 'y' holds 'n.a.'"),
        (CLEAN + "1,2\n", "row 5 has fewer cells"),
        (CLEAN + "1,2,x,no,3\n", "row 5 has more cells"),
        (CLEAN.replace('DE"', "DE"), "quote"),
        ('a,b\n1,x\n2,"y\n3,x\n4,y\n', "quote"),
        (MANY + "oops,fine,1\n", "row 30001: column 'x' holds 'oops'"),
        (MANY + "1,fine\n", "row 30001 has fewer cells"),
        (MANY + "1,fine,1,2,3,4\n", "more cells"),
        (MANY + '1,"fine,1\n2,"fine",0\n', "quote"),
    ],
    ids=lambda value: value[-20:],
)
def test_a_bad_table_is_refused_with_its_cause(read, content, cause):
    with pytest.raises(ValueError, match=cause) as refusal:
        read(content)
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize("name", ["t.csv.gz", "t.parquet", "t.parquet.gz"])
def test_a_truncated_file_is_refused(read, name):
    content = parquet(pd.DataFrame(EXPECTED)) if "parquet" in name else MANY.encode()
    content = gzip.compress(content) if name.endswith(".gz") else content
    with pytest.raises(ValueError, match=name):
        read(content[: len(content) // 2], name=name)


def test_no_row_is_lost_or_repeated_when_line_ends_change_late(read, monkeypatch):
    monkeypatch.setattr(table_module, "BATCH_CELLS", 1)
    long = MANY + MANY.partition("\n")[2] * 9
    assert read(long + "7,fine,1\r\n8,fine,0\r\n").X["x"].tolist() == [*range(30_000)] * 10 + [7, 8]


@pytest.mark.parametrize(
    "date",
    ["04/03/2021", "3/4/21 9:30", "2021/03/04", "04.03.2021", "4 Mar 2021", "March 4, 2021"],
)
def test_dates_in_another_order_do_not_become_categories(read, date):
    with pytest.raises(ValueError, match=r"column 'day' holds .*year-month-day"):
        read(f'day,x,y\n"{date}",1,a\n"{date}",2,b\n')


def test_a_hash_starts_no_comment_and_an_apostrophe_no_quote(read):
    assert columns(read("a,y\n#x,'s\n#y,t'\nz,u\n")) == {
        "a": ["#x", "#y", "z"],
        "y": ["'s", "t'", "u"],
    }


@pytest.mark.parametrize(
    ("cells", "labels"),
    [
        ("3 7 42 3 7 42", [3, 7, 42, 3, 7, 42]),
        ("007 7 010 011", ["007", "7", "010", "011"]),
        ("+1 -1 +1 -1", ["+1", "-1", "+1", "-1"]),
        ("True False TRUE", ["True", "False", "True"]),
        ("1.0 2.0 1 2", ["1.0", "2.0", "1.0", "2.0"]),
        ("None Low High", ["None", "Low", "High"]),
    ],
)
def test_labels_stay_as_they_were_written(read, cells, labels):
    examples = read(written([["x", "y"], *enumerate(cells.split())]))
    assert examples.classify
    assert examples.y.tolist() == labels


@pytest.mark.parametrize("values", [[0.5, 1.5] * 30, [*range(21)] * 3, [120, 340, 95, 410]])
def test_quantities_are_regressed_on_unless_the_user_says_otherwise(read, values):
    content = written([["x", "y"], *enumerate(values)])
    assert read(content).y.tolist() == values
    assert not read(content).classify
    assert read(content, classify=True).classify


def test_na_can_be_a_label(read):
    content = "x,y\n1,EU\n2,NA\nNA,EU\n"
    with pytest.warns(UserWarning, match="1 of 3 rows, whose 'y' is missing"):
        assert len(read(content).y) == 2
    assert read(content, format=Format(spelling=Spelling(missing=("",)))).y[1] == "NA"


def test_a_number_can_mark_missing_values(read):
    format = Format(spelling=Spelling(missing=("-999",)))
    examples = read("x,y\n-999,a\n-999.0,b\n-9990,a\n", format=format)
    assert columns(examples)["x"] == [None, None, -9990]


def test_numbers_become_categories_only_when_asked(read):
    content = "doors,zip,y\n2,01234,a\n4,99501,b\n5more,01234,a\n"
    with pytest.raises(ValueError, match="'doors' holds '5more'"):
        read(content)
    examples = read(content, categorical=("doors", "zip"))
    assert examples.X["zip"].tolist() == ["01234", "99501", "01234"]


def test_a_column_that_starts_empty_gets_its_kind_from_later_rows(read):
    examples = read("a,b,c,y\n" + ",,,0\n" * 200 + "1.5,red,,1\n")
    assert examples.X.dtypes.astype(str).tolist() == ["float64", "category", "category"]


def test_dates_are_seconds_in_csv_and_parquet(read):
    frame = pd.DataFrame(
        {"day": pd.to_datetime(["1970-01-02", None, "2024-02-29"]), "y": [0, 1, 0]}
    )
    for examples in (read(frame.to_csv(index=False)), read(parquet(frame), name="t.parquet")):
        assert columns(examples)["day"] == [86400, None, 1709164800]


def test_roles_take_columns_out_of_the_inputs(read):
    content = "id,x,y,w,run\n1,5,a,2,u\n2,6,,1,u\n3,7,b,0.5,v\n"
    with pytest.warns(UserWarning, match="left out"):
        examples = read(content, ignore=("ID",), weight="w", group="run")
    assert columns(examples) == {"x": [5, 7], "y": ["a", "b"]}
    assert (examples.weights.tolist(), examples.groups.tolist()) == ([2, 0.5], [0, 1])
    with pytest.raises(ValueError, match="no column 'z'; it has 'id', 'x'"):
        read(content, target="z")
    with pytest.raises(ValueError, match="'y' is given two roles"):
        read(content, target="y", ignore=("y",))


def test_files_are_joined_by_name_and_validation_categories_stay_out_of_training(read):
    train, valid = read("x,c,y\n1,p,3\n", "y;x;c\n7;2;q\n", valid="c,y,x,more\nr,3,4,z\n")
    assert columns(train) == {"x": [1, 2], "c": ["p", "q"], "y": [3, 7]}
    assert columns(valid) == {"x": [4], "c": ["r"], "y": [3]}
    assert list(train.X["c"].cat.categories) == ["p", "q"]


WORDS = st.text("ab,;\t\"' \n#|", max_size=6).map(lambda text: f"w{text}w")


@given(
    st.lists(st.tuples(st.floats(), WORDS, st.floats()), min_size=1, max_size=8),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_what_a_csv_writer_wrote_is_read_back(tmp_path_factory, rows, delimiter, quoting):
    path = tmp_path_factory.mktemp("written") / "t.csv"
    path.write_text(written([("a", "b", "c"), *rows], delimiter=delimiter, quoting=quoting))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        [batch] = Table(path, Format()).batches([0, 2], [1])
    first, words, last = zip(*rows, strict=True)
    assert batch.texts[0].map(str, object).tolist() == list(words)
    np.testing.assert_array_equal(batch.numbers.T, [first, last])


@pytest.mark.parametrize(
    ("decimal", "text", "number"),
    [
        (",", "1.234,5", 1234.5),
        (",", "1 234", 1234),
        (",", "1.5", None),
        (",", "0.125", None),
        (".", "1,234,567", 1234567),
        (".", "12,5", None),
        (None, "1,234", None),
        (None, "-inf", -math.inf),
    ],
)
def test_thousands_are_grouped_only_in_threes(decimal, text, number):
    assert Spelling(decimal).number(text) == number


def test_a_public_table_is_read_as_pandas_reads_it(shared):
    path = shared / "data/tables/adult.test.csv.gz"
    examples, _ = read_examples([Table(path, Format())], [], Roles())
    expected = pd.read_csv(path).astype(object)
    assert columns(examples) == expected.where(expected.notna(), None).to_dict("list")
