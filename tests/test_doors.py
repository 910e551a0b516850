"""A table means the same, whichever way it reaches `fit` and whichever way it is served."""

import io
import subprocess
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from readable import Interpreter
from treeattn import Model, TreeAttentionClassifier
from treeattn.cli import main
from treeattn.model import to_rows

pytestmark = pytest.mark.filterwarnings("ignore:took .* as categories")

DAYS = pd.to_datetime(["1969-07-20", "2000-02-29", "2024-01-02", "2024-02-01"])
# Four values of each type of column, or two.
COLUMNS = {
    "float64": pd.Series([-1.5, 0.1, 1e-7, 3e12]),
    "float32": pd.Series([-1.5, 0.1, 0.3, 7], dtype="float32"),
    "integer": pd.Series([-3, 0, 1, 70_000], dtype="Int64"),
    "close integers": pd.Series(900_000_001 + np.arange(4), dtype="Int64"),
    "decimal": pd.Series([Decimal(text) for text in ("0.10", "0.20", "1.25", "99.99")]),
    "boolean": pd.Series([False, True], dtype="boolean"),
    "text": pd.Series(["idle", "São Paulo", "a, b", "=1"]),
    "text of numbers": pd.Series(["1.5", "2", "-3", "1e3"]),
    "codes": pd.Series(["007", "010", "42", "0"]),
    "codes and a word": pd.Series(["1", "2", "3", "more"]),
    "money": pd.Series(["$0.99", "$5.00", "-$2.50", "$1,299.00"]),
    "per cent": pd.Series(["0%", "5%", "40%", "99.5%"]),
    "categories": pd.Series(["low", "mid", "high", "top"], dtype="category"),
    "integer categories": pd.Series([3, 7, 42, 2**40], dtype="category"),
    "float categories": pd.Series([0.1, 0.5, 2, 2.5], dtype="float32").astype("category"),
    "boolean categories": pd.Series([False, True], dtype="category"),
    "date categories": pd.Series(DAYS, dtype="category"),
    "dates": pd.Series(DAYS.date),
    "timestamps": pd.Series(DAYS[2] + pd.to_timedelta([0, 1, 2.5, 3], "s")).dt.as_unit("ns"),
    "zoned timestamps": pd.Series(DAYS[2] + pd.to_timedelta(range(4), "h")).dt.tz_localize("CET"),
    "durations": pd.Series(pd.to_timedelta([-90, 0.5, 3600, 200_000], "s")).dt.as_unit("ms"),
    "times of day": pd.Series((DAYS[0] + pd.to_timedelta([0, 1, 60, 999], "m")).time),
}


def saved(frame, name):
    frame.to_csv(name, index=False) if name.endswith(".csv") else frame.to_parquet(name)
    return name


def arrow(frame):
    return pa.Table.from_pandas(frame, preserve_index=False)


DOORS = {
    "pandas": lambda frame: frame,
    "pandas of objects": lambda frame: frame.astype(object),
    "pandas from CSV": lambda frame: pd.read_csv(saved(frame, "t.csv")),
    "pandas on Arrow": lambda frame: arrow(frame).to_pandas(types_mapper=pd.ArrowDtype),
    "polars": lambda frame: pl.from_arrow(arrow(frame)),
    "arrow": arrow,
    "records": lambda frame: arrow(frame).to_pylist(),
    "columns": lambda frame: arrow(frame).to_pydict(),
    "array": lambda frame: frame.astype(object).to_numpy(),
    "csv": lambda frame: saved(frame, "t.csv"),
    "parquet": lambda frame: saved(frame, "t.parquet"),
}


def fit(frame, y, door="pandas", options=""):
    if door in ("csv", "parquet"):
        name = DOORS[door](frame.assign(y=y))
        assert main(f"fit {name} -o m.tam -q --effort 0.2 --projections 0 {options}".split()) == 0
        return Model.load("m.tam")
    estimator = TreeAttentionClassifier(effort=0.2, projections=0, random_state=0)
    estimator.fit(DOORS[door](frame), y).model_.save("m.tam")
    return estimator.model_


def serve(table, options=""):
    """The predictions of m.tam, as text."""
    if not isinstance(table, str):
        return list(map(str, Model.load("m.tam").predict(table)))
    assert main(f"predict m.tam {table} -o out.csv {options}".split()) == 0
    return pd.read_csv("out.csv", dtype=str)["prediction"].tolist()


def cycled(values, gaps=False, rows=120):
    """A frame that goes through the values, and the place of each row's."""
    places = np.arange(rows) % (len(values) + gaps)
    return pd.DataFrame({"x": values.reindex(places).array, "z": np.arange(rows) % 7}), places


def each_type(test):
    for kind in COLUMNS:
        test = example(kind, "pandas", True)(example(kind, "csv", False)(test))
    return test


@settings(max_examples=40)
@each_type
@given(st.sampled_from(sorted(COLUMNS)), st.sampled_from(sorted(DOORS)), st.booleans())
@pytest.mark.filterwarnings("error:categories that the model does not know")
def test_any_column_fitted_through_one_door_is_served_through_all(
    tmp_path_factory, kind, door, gaps
):
    frame, places = cycled(COLUMNS[kind], gaps)
    y = [f"class {place}" for place in places]
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("doors"))
        fit(frame, y, door)
        served = {name: serve(form(frame)) for name, form in DOORS.items()}
    assert [name for name in served if served[name] != y] == []


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("door", ["pandas", "csv", "parquet"])
@pytest.mark.parametrize(
    "kind", ["boolean", "integer", "text", "codes", "categories", "dates", "durations"]
)
def test_labels_of_any_type_are_scored_through_every_door(folder, cli, kind, door):
    labels, places = cycled(COLUMNS[kind])
    frame = pd.DataFrame({"place": places})
    model = fit(frame, labels.x.rename("y"), door, "--task classify")
    if kind not in ("dates", "durations"):
        assert repr(model.predict(frame).tolist()) == repr(labels.x.tolist())
    for name in ("t.csv", "t.parquet"):
        assert (
            '"accuracy": 1.0'
            in cli(f"eval m.tam {saved(frame.assign(y=labels.x), name)} --json").out
        )


def test_spellings_of_a_category_or_a_label_are_one_value(folder):
    spellings = ["é", " e\u0301 ", "true", "TRUE", "3", "3.0", "other", "other\xa0"]
    frame, places = cycled(pd.Series(spellings))
    with pytest.warns(UserWarning, match="other spellings of labels"):
        model = fit(frame, frame.x)
    assert sorted(model.schema.columns[0].categories) == ["3", "other", "true", "é"]
    assert len(model.schema.labels) == 4
    assert pd.factorize(model.predict(frame))[0].tolist() == (places // 2).tolist()


@pytest.mark.parametrize(
    ("options", "dialect"),
    [
        ("--decimal , --missing=-999", {"sep": ";", "decimal": ",", "na_rep": "-999"}),
        ("--date-order dmy", {"date_format": "%d/%m/%Y"}),
        ("--date-order mdy", {"date_format": "%m/%d/%Y"}),
        ("--encoding cp1252 --delimiter :", {"encoding": "cp1252", "sep": ":"}),
        ("--encoding utf-16", {"encoding": "utf-16"}),
        ("--no-header", {"header": False}),
    ],
)
def test_the_model_remembers_how_to_read_and_still_reads_a_plain_file(
    folder, cli, options, dialect
):
    places = np.arange(240) % 8
    names = ["column1", "column2", "column3"]
    values = (
        np.where(places & 1, 1.5, np.nan),
        DAYS[2:][places >> 1 & 1],
        np.where(places & 4, "€", "ö"),
    )
    frame = pd.DataFrame(dict(zip(names, values, strict=True)))
    frame.assign(y=places).to_csv("own.csv", index=False, **dialect)
    assert cli(f"fit own.csv -o m.tam -q --effort 0.3 {options}").status == 0
    for table in ("own.csv", saved(frame, "t.csv"), frame):
        assert serve(table) == list(map(str, places))


def test_a_mark_for_missing_values_holds_for_arrays_and_tensors(folder):
    x = np.where(np.arange(120) % 4, np.arange(120) % 10, -999)
    y = (x == -999) | (x > 6)
    model = fit(pd.DataFrame({"x": x}), y, "csv", "--missing=-999")
    assert model.predict(x[:, None]).tolist() == y.tolist()
    assert model.to_torch()(torch.tensor(x[:, None])).argmax(1).tolist() == y.tolist()


def test_the_order_that_trainings_dates_showed_is_remembered(folder):
    frame, places = cycled(pd.Series(["13/01/2024", "01/02/2024", "02/03/2024"]))
    assert fit(frame, places).predict([{"x": "01/02/2024", "z": 0}]) == 1


@pytest.mark.parametrize(
    ("kind", "value", "cause"),
    [
        ("dates", 45293, "'x' holds 45293, but the model takes dates"),
        ("dates", 1.7e12, "but the model takes dates"),
        ("dates", "1:30:00", "but the model takes dates"),
        ("float64", "2024-05-01", "but the model takes plain numbers"),
        ("float64", "40%", "but the model takes plain numbers"),
        ("money", "5 €", r"but the model takes sums in \$"),
    ],
)
def test_a_number_in_another_unit_is_refused(folder, kind, value, cause):
    model = fit(*cycled(COLUMNS[kind]))
    with pytest.raises(ValueError, match=cause):
        model.predict([[value, 0]])


@pytest.mark.parametrize(("kind", "value"), [("per cent", 40), ("durations", 3600)])
def test_plain_numbers_in_place_of_a_unit_are_noted(folder, kind, value):
    model = fit(*cycled(COLUMNS[kind]))
    with pytest.warns(UserWarning, match="took the plain numbers in 'x' as"):
        assert model.predict({"x": [value], "z": [0]}) == 2


@pytest.mark.filterwarnings("error")
def test_mostly_unknown_categories_are_reported_and_a_few_are_not(folder):
    model = fit(*cycled(COLUMNS["text"]))
    model.predict({"x": ["idle", "idle", "new", None, None], "z": [0] * 5})
    with pytest.raises(UserWarning, match="such as 'new' in 'x'"):
        model.predict({"x": ["idle", "new", "new"], "z": [0] * 3})


def test_numbered_columns_are_never_mixed_up(folder):
    frame, places = cycled(COLUMNS["float64"])
    named = frame.set_axis([10, 20], axis=1)
    assert fit(named, places).predict(named[[20, 10]]).tolist() == places.tolist()
    plain = frame.set_axis([0, 1], axis=1)
    with pytest.raises(ValueError, match="out of order"):
        fit(plain, places).predict(plain[[1, 0]])


def test_an_offset_reaches_rules_tensors_and_the_header(folder, tool, tmp_path):
    frame = pd.DataFrame({"time": 1_700_000_000 + np.arange(240) % 60, "z": np.arange(240) % 7})
    y = (frame.time % 100 > 40).astype(int).tolist()
    model = TreeAttentionClassifier(effort=0.3, projections=2, random_state=0).fit(frame, y).model_
    assert model.predict(frame).tolist() == model.predict(frame.to_numpy()).tolist() == y
    assert model.to_torch()(torch.tensor(frame.to_numpy())).argmax(1).tolist() == y
    assert model.explain(frame.iloc[41]).values["time"] == "1700000041"
    reader = Interpreter(model.schema)
    code = reader.compile(model.rules(), "exec")
    assert [reader.run(code, row)[1][0] for row in frame.to_numpy().tolist()] == y
    with pytest.warns(UserWarning, match="offsets are subtracted.*time"):
        model.export("m.bin")
    assert Model.load("m.bin").predict(to_rows(frame, model.schema)).tolist() == y
    model.export("m.h")
    (tmp_path / "main.cpp").write_text(
        '#include <stdio.h>\n#include "m.h"\nint main() { for (int i = 0; i < 240; ++i) {\n'
        "const float row[] = {float(1700000000 + i % 60 - M_OFFSET_TIME), float(i % 7)};\n"
        'printf("%d ", m_predict(row)); } }'
    )
    subprocess.run([tool("c++"), "-std=c++17", "main.cpp", "-o", "main"], check=True)
    assert np.loadtxt(io.BytesIO(subprocess.check_output("./main"))).tolist() == y


def test_the_rules_give_the_median_for_a_missing_number(folder):
    age = np.repeat([5, 20, 50, 70, 90], 20)
    assert "missing age counts as 50\n" in fit(pd.DataFrame({"age": age}), age > 10).rules()


def test_three_decimals_are_not_taken_for_thousands_silently(folder, cli):
    frame, places = cycled(pd.Series([1.125, 2.375, 900.625]))
    frame.assign(y=places).to_csv("own.csv", index=False, sep=";", decimal=",")
    cli("fit own.csv -o m.tam -q --effort 0.3 --decimal ,")
    assert serve(saved(frame, "t.csv")) == list(map(str, places))
    with pytest.warns(UserWarning, match="group thousands"):
        serve([{"x": "1.125", "z": 0}])


def test_a_header_is_not_predicted_by_a_model_that_had_none(folder, cli):
    frame, places = cycled(COLUMNS["float64"])
    frame.assign(y=places).to_csv("own.csv", index=False, header=False)
    cli("fit own.csv -o m.tam -q --effort 0.3 --no-header")
    for names in ([0, 1], ["a", "b"]):
        assert (
            "--header"
            in cli(f"predict m.tam {saved(frame.set_axis(names, axis=1), 't.csv')}").error
        )
        assert serve("t.csv", "--header") == list(map(str, places))


def test_a_year_of_two_digits_is_in_trainings_century(folder):
    model = fit(*cycled(pd.Series(pd.to_datetime(["1955-09-14", "1975-09-14", "2001-09-14"]))))
    assert model.predict([[f"9/14/{year}", 0] for year in ("55", "75", "01")]).tolist() == [0, 1, 2]
