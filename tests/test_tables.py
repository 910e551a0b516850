import csv
import gzip
import io
import math
import uuid
import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from treeattn.io import table_file
from treeattn.io.examples import Roles, read_examples
from treeattn.io.tables import open_table
from treeattn.model import Schema, to_rows
from treeattn.table.inference import infer_columns
from treeattn.table.values import Reading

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


class Read(NamedTuple):
    """What `fit` would learn from: the rows as the model's columns read them, and the target."""

    X: pd.DataFrame
    y: pd.Series
    classify: bool
    weights: object
    groups: object


def typed(examples, schema=None):
    table, rows = examples.X, np.arange(len(examples.X))
    if schema is None:
        schema = Schema(
            infer_columns(table, 0.0 * rows, rows), ("y",), None, True, False, table.reading
        )
    X = {}
    for column, cells in zip(schema.columns, to_rows(table, schema).T.astype(float), strict=True):
        X[column.name] = cells + column.offset
        if column.categories is not None:
            codes = np.nan_to_num(cells, nan=-1).astype(int)
            X[column.name] = pd.Categorical.from_codes(codes, column.categories)
    y = examples.y.reset_index(drop=True)
    return Read(pd.DataFrame(X), y, examples.classify, examples.weights, examples.groups), schema


@pytest.fixture
def read(tmp_path):
    def read(*contents, name="table.csv", valid=None, reading=None, **roles):
        files = []
        for i, content in enumerate([*contents, *([valid] if valid else [])]):
            path = tmp_path / f"{i}{name}"
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
            files.append(open_table(path, reading or Reading()))
        train, held = read_examples(files[: len(contents)], files[len(contents) :], Roles(**roles))
        train, schema = typed(train)
        return (train, typed(held, schema)[0]) if valid else train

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
    "thousands": CLEAN.replace("3400.5", '"3,400.5"'),
    "money": CLEAN.replace("1200", '"$1,200"').replace("3400.5", "$3400.50"),
    "per cent": CLEAN.replace("1200", "1200%").replace("3400.5", "3400.5 %").replace("15", "15%"),
    "a line for Excel": "sep=;\n" + written(delimiter=";"),
    "aligned with spaces": (
        'width height  city        target\n 1.5   1200   "New York"  yes\n'
        ' 2.25  3400.5 "Köln, DE"  no \n'
        "-3.5   NA     Paris       yes\n 4.75  15     NA          no\n"
    ),
    "totals": CLEAN + "5,4615.5,Total,yes\n",
    "exponents": CLEAN.replace("1200", "1.2E+03"),
    "minus sign": CLEAN.replace("-", "\N{MINUS SIGN}"),
    "separate accents": CLEAN.replace("ö", "o\N{COMBINING DIAERESIS}"),
    "row numbers without a name": written([[i or "", *row] for i, row in enumerate(ROWS)]),
}


@pytest.mark.filterwarnings("ignore:.*(skipped|no name|totals)")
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
        ("a\\[b.csv", CLEAN),
        ("data.xlsx.csv", CLEAN),
    ],
    ids=lambda value: value if len(value) < 20 else "",
)
def test_every_kind_of_file_is_read(read, name, content):
    assert columns(read(content, name=name)) == EXPECTED


@pytest.mark.parametrize(
    ("content", "cause", "fix"),
    [
        (with_commas(written(delimiter=";")), "'1,5'.*--decimal ','", Reading(decimal=",")),
        (
            CLEAN.replace("1200", '"1,200"'),
            "row 1.*--decimal ',' if it means 1.2, or --decimal '.' if it means 1200",
            Reading(decimal="."),
        ),
        (
            CLEAN.replace(",,P", ",none,P"),
            "row 3: column 'height' holds 'none'",
            Reading(missing=("none",)),
        ),
    ],
)
def test_an_ambiguous_cell_is_named_and_an_option_settles_it(read, content, cause, fix):
    with pytest.raises(ValueError, match=cause):
        read(content)
    assert columns(read(content, reading=fix)) == EXPECTED


def test_decimal_commas_in_every_cell_are_not_taken_for_separators(read):
    content = "a;b;y\n" + "".join(f"{i},5;{i},25;{i},75\n" for i in range(9))
    with pytest.raises(ValueError, match="--decimal ','"):
        read(content)
    assert read(content, reading=Reading(decimal=",")).X["b"][3] == 3.25


@pytest.mark.parametrize("encoding", ["latin-1", "utf-16", "cp1252", "mac-roman", "utf-32"])
def test_another_encoding_is_named_and_can_be_given(read, encoding):
    with pytest.raises(ValueError, match="--encoding"):
        read(CLEAN.encode(encoding))
    assert columns(read(CLEAN.encode(encoding), reading=Reading(encoding=encoding))) == EXPECTED


@pytest.mark.parametrize(
    "rows",
    [
        ROWS[1:],
        [["3", "?", "1"], *[["1", "2", "3"]] * 3],
        [["a", "x"], ["b", "y"], ["a", "y"], ["b", "x"]],
    ],
)
def test_a_missing_header_is_noticed(read, rows):
    with pytest.raises(ValueError, match=r"no header.*--no-header"):
        read(written(rows))
    assert len(read(written(rows), reading=Reading(header=False)).X) == 4
    assert len(read(written(rows), reading=Reading(header=True)).X) == 3


MANY = "x,note,y\n" + "".join(f"{i},fine,{i % 2}\n" for i in range(30_000))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "empty"),
        ("a,b\n", "no rows"),
        ("a\n1\n2\n", "only 'a'.*--delimiter"),
        ("a,a,y\n1,2,3\n", "more than one column named 'a'"),
        ("a,y\n1,\n2,NA\n", "no row has a value for the target 'y'"),
        ("a,y\n1 kg,0\n2 kg,1\n", "'1 kg'.*plain number"),
        ("a,y\n$1,0\n€2,1\n", r"'\$1', but the column holds sums in €"),
        ("a,y\n40%,0\n0.5,1\n", "'0.5', but the column holds percentages"),
        ("a,y\n2021-03-04,0\n44260,1\n", "'44260', but the column holds dates"),
        ("a,y\n2021-03-04,0\n2021-02-31,1\n", "row 2: column 'a' holds '2021-02-31'"),
        ("a,y\n13/03/2021,0\n03/14/2021,1\n", "row 2.*not in the order of the other dates"),
        (".i 2\n.o 1\n11 1\n", "must end in .pla"),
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
    monkeypatch.setattr(table_file, "BATCH_ROWS", 1)
    long = MANY + MANY.partition("\n")[2] * 9
    assert read(long + "7,fine,1\r\n8,fine,0\r\n").X["x"].tolist() == [*range(30_000)] * 10 + [7, 8]


@pytest.mark.parametrize(
    "form",
    [
        *("%Y/%m/%d", "%d %b %Y", "%d.%m.%Y", "%d/%m/%Y", "%m/%d/%y", "%B %d, %Y", "%d-%b-%y"),
        *("%Y-%m-%dT%H:%M:%SZ", "%Y-%m-%d %H:%M:%S.00+00", "%m/%d/%Y %I:%M %p"),
        "%Y-%m-%d 02:30+02:30",
    ],
)
def test_dates_are_read_however_they_are_written(read, form):
    days = pd.to_datetime(["2021-03-04", "2023-09-14", "1999-12-01"])
    content = written([["day", "y"], *zip(days.strftime(form), "aba", strict=True)])
    assert read(content).X["day"].tolist() == [day.timestamp() for day in days]


@pytest.mark.parametrize("form", ["{}/{}/2021", "{:02}.{:02}.2021", "{}/{}/21 0:00"])
def test_a_day_and_month_that_could_swap_need_an_option(read, form):
    content = f"day,y\n{form.format(4, 3)},a\n{form.format(5, 3)},b\n"
    with pytest.raises(
        ValueError, match=r"row 1: column 'day' .* could swap.*--date-order dmy or mdy"
    ):
        read(content)
    for order, day in (("dmy", "2021-03-04"), ("mdy", "2021-04-03")):
        assert (
            read(content, reading=Reading(date_order=order)).X["day"][0]
            == pd.Timestamp(day).timestamp()
        )


@pytest.mark.parametrize(
    "cells", ["1.2.3 1.2.10 2.0.1", "10-19 20-29 30-39", "1_2 2_1 3_3", "May June July"]
)
def test_what_only_resembles_a_date_is_never_read_as_one(read, cells):
    assert not any(map(Reading().quantity, cells.split()))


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
        ("+1 -1 +1 -1", [1, -1, 1, -1]),
        ("True false TRUE", [True, False, True]),
        ("1.0 2.0 1 2", [1.0, 2.0, 1.0, 2.0]),
        ("None Low High", ["None", "Low", "High"]),
    ],
)
def test_labels_have_the_type_that_they_are_written_in(read, cells, labels):
    examples = read(written([["x", "y"], *enumerate(cells.split())]))
    assert examples.classify
    assert repr(examples.y.tolist()) == repr(labels)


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
    assert read(content, reading=Reading(missing=("",))).y[1] == "NA"


def test_a_number_can_mark_missing_values(read):
    reading = Reading(missing=("-999",))
    examples = read("x,y\n-999,a\n-999.0,b\n-9990,a\n", reading=reading)
    assert columns(examples)["x"] == [None, None, -9990]


def test_numbers_become_categories_only_when_asked_or_with_a_note(read):
    content = "doors,y\n2,a\n4,b\n5more,a\n"
    with pytest.raises(ValueError, match=r"'doors' holds '5more'.*--categorical 'doors'"):
        read(content)
    assert read(content, categorical=("doors",)).X["doors"].tolist() == ["2", "4", "5more"]
    for cells in (["1", "2", "3", "more"] * 2, ["01234", "99501"], [*"0101010", "a", "b", "c"]):
        with pytest.warns(UserWarning, match="took 'x' as categories"):
            assert read("x,y\n" + "".join(f"{x},a\n" for x in cells)).X["x"].tolist() == cells
    with pytest.raises(ValueError, match="'x' holds 'more'"):
        read("x,y\n" + "".join(f"{x},a\n" for x in [*range(13), "more"] * 2))


SALES = pd.DataFrame({"month": [f"2020-{m:02}" for m in range(1, 13)], "area": np.arange(12) % 5})
SALES["sales"] = SALES.area * 3.5 + 1


@pytest.mark.parametrize("last", ["Total,21,85.5", ",21,85.5", ",,85.5", "Grand total,1.75,85.5"])
def test_a_last_row_of_totals_is_left_out(read, last):
    with pytest.warns(UserWarning, match="data row 13 holds totals.*--keep-totals"):
        assert read(SALES.to_csv(index=False) + last).y.tolist() == SALES.sales.tolist()
    assert len(read(SALES.to_csv(index=False) + ",21,85.5", keep_totals=True).y) == 13


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("values", [2.0 ** np.arange(20), [0.5, 1, 1.5], [0, 0, 0], [0.5, -0.5, 0]])
def test_a_last_row_that_equals_the_sum_by_chance_stays(read, values):
    assert len(read(written([["x", "y"], *zip(values, values, strict=True)])).y) == len(values)


@pytest.mark.parametrize(
    ("name", "content", "column"),
    [
        ("t.csv", SALES.rename_axis("id").to_csv(), "id"),
        ("t.csv", SALES.set_axis(range(1, 13)).rename_axis("n").to_csv(), "n"),
        ("t.parquet", SALES.set_index(pd.Index([*"abcdefghijkl"], name="id")).to_parquet(), "id"),
        ("t.parquet", SALES.set_index(SALES.area.to_numpy()).to_parquet(), "__index_level_0__"),
    ],
    ids=lambda value: value if len(value) < 20 else "",
)
def test_row_numbers_and_an_index_are_left_out_unless_kept(read, name, content, column):
    with pytest.warns(UserWarning, match=f"left out '{column}'.*--keep '{column}'"):
        examples = read(content, name=name)
    assert (list(examples.X), examples.y.name) == (["month", "area"], "sales")
    assert column in read(content, name=name, keep=(column,), target="sales").X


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
    with pytest.warns(UserWarning, match="such as 'r' in 'c'"):
        train, valid = read("x,c,y\n1,p,3\n", "y;x;c\n7;2;q\n", valid="c,y,x,more\nr,3,4,z\n")
    assert columns(train) == {"x": [1, 2], "c": ["p", "q"], "y": [3, 7]}
    assert columns(valid) == {"x": [4], "c": [None], "y": [3]}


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
        [batch] = open_table(path, Reading()).batches()
    cells = [column.to_pylist() for column in batch.columns]
    assert list(zip(*cells, strict=True)) == [tuple(map(str, row)) for row in rows]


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
        (None, "1,234,567", 1234567),
        (None, "555 123 456", None),
        (None, "1_000", None),
        (None, "-inf", -math.inf),
    ],
)
def test_thousands_are_grouped_only_in_threes(decimal, text, number):
    quantity = Reading(decimal=decimal).quantity(text)
    assert (quantity and quantity.numbers[0]) == number


def test_a_public_table_is_read_as_pandas_reads_it(shared):
    path = shared / "data/tables/adult.test.csv.gz"
    examples, _ = typed(read_examples([open_table(path, Reading())], [], Roles())[0])
    expected = pd.read_csv(path).astype(object)
    assert columns(examples) == expected.where(expected.notna(), None).to_dict("list")


def test_totals_above_a_footer_are_left_out_and_a_brand_named_total_is_not(read):
    with pytest.warns(UserWarning, match="row 13 holds totals and is left out, with what follows"):
        assert len(read(SALES.to_csv(index=False) + "Total,21,85.5\nSource: us,,\n").y) == 12
    assert len(read("brand,pumps,shop\nShell,4,1\nBP,8,0\nTotal,6,1\n").y) == 3


@pytest.mark.parametrize("cell", ["['Action', 'Drama', 'War']", 'Smith, "Al", Jr'])
@pytest.mark.parametrize("delimiter", "\t;")
def test_commas_and_quotes_in_a_cell_do_not_hide_the_delimiter(read, cell, delimiter):
    rows = [["g", "y"], [cell, "a"], *[["b", "c"]] * 12]
    assert read(written(rows, delimiter=delimiter)).X["g"][0] == cell


def test_a_column_of_lists_can_be_ignored_and_uuids_are_categories(read):
    ids = pa.array([uuid.UUID(int=n).bytes for n in (1, 2, 1)], pa.binary(16))
    table = pa.table({"tags": [["a"]] * 3, "id": ids.cast(pa.uuid()), "y": [0, 1, 0]})
    pq.write_table(table, content := io.BytesIO())
    examples = read(content.getvalue(), name="t.parquet", ignore=("tags",))
    assert examples.X["id"][1] == str(uuid.UUID(int=2))


@pytest.mark.filterwarnings("ignore:took")
@pytest.mark.parametrize("cells", [["2010-11", "2011-12", "2012-13"], ["Jan 05", "Feb 20"]])
def test_seasons_and_days_without_a_year_are_categories(read, cells):
    assert read(written([["x", "y"], *((cell, 0.5) for cell in cells)])).X["x"].tolist() == cells


def test_a_stated_order_of_dates_is_not_overruled(read):
    with pytest.raises(ValueError, match=r"row 2.*not in the order dmy"):
        read("day,y\n04/03/1961,a\n03/14/1961,b\n", reading=Reading(date_order="dmy"))
