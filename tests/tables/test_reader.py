import csv
import datetime
import io

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from slidelake.errors import InputError
from slidelake.tables.reader import read_table

PLAIN = "id,site,score\n007,Köln,1.5\n010,Besançon,\n120,São Paulo,-20.25\n"
EXPECTED = {"id": ["007", "010", "120"], "site": ["Köln", "Besançon", "São Paulo"], "score": [1.5, None, -20.25]}
SEMICOLONS = PLAIN.replace(",", ";").replace(".", ",")


def read(folder, content):
    (path := folder / "t.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_table(path)


def columns(table):
    return {name: column.to_pylist() for name, column in table.columns.items()}


FORMS = {
    "plain": PLAIN,
    "tabs": PLAIN.replace(",", "\t"),
    "decimal commas": SEMICOLONS,
    "excel's hint": "sep=;\n" + SEMICOLONS,
    "windows": PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": PLAIN.encode("utf-16"),
    "a title": "Our cohort, 2024\n\n" + PLAIN,
    "a padded title": "Our cohort,,\n,,\n" + PLAIN,
    "comment rows": "#Identifier,Site,Score\n#STRING,STRING,NUMBER\n" + PLAIN,
    "a commented header": "#" + PLAIN,
    "empty rows and columns": PLAIN.replace("\n", ",,\n\n"),
    "hard spaces and wide digits": PLAIN.replace(" ", "\u00a0").replace("1.5", "１．５"),
    "spaces": PLAIN.replace(",", " , "),
    **{mark: PLAIN.replace("çon,", f"çon,{mark}") for mark in ["--", "'--", "NA", "#N/A", "[Not Available]"]},
}


@pytest.mark.parametrize("form", FORMS)
def test_however_it_was_saved(tmp_path, form):
    assert columns(read(tmp_path, FORMS[form])) == EXPECTED


def test_a_workbooks_cover_sheet_is_passed_over(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Our cohort, 2024"])
    data = book.create_sheet("Data")
    for row in [list(EXPECTED), *zip(*EXPECTED.values(), strict=True)]:
        data.append(row)
    book.save(tmp_path / "t.xlsx")
    assert columns(read_table(tmp_path / "t.xlsx")) == EXPECTED


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1", "2.0"], [1, 2]),
        (["1,234.5", "1e-3"], [1234.5, 0.001]),
        (["TRUE", "false"], [True, False]),
        (["31/12/2020", "01/02/2021"], [datetime.date(2020, 12, 31), datetime.date(2021, 2, 1)]),
        (["12345678901234567", "1"], ["12345678901234567", "1"]),
        (["None", "Yes"], ["None", "Yes"]),
    ],
)
def test_a_column_takes_the_type_that_all_its_values_have(tmp_path, cells, values):
    assert columns(read(tmp_path, f"id\tv\na\t{cells[0]}\nb\t{cells[1]}\n"))["v"] == values


@pytest.mark.parametrize(
    ("cells", "doubt"),
    [(["1,234", "2"], "could be"), (["01/02/2020", "03/04/2020"], "day or month"), ([*"12345", ">89"], "not a number")],
)
def test_what_is_ambiguous_stays_text_and_says_why(tmp_path, cells, doubt):
    table = read(tmp_path, "id\tv\n" + "".join(f"p\t{cell}\n" for cell in cells))
    assert columns(table)["v"] == cells
    assert doubt in table.doubts["v"]


def test_an_older_encoding_is_read_and_said_to_be_a_guess(tmp_path, caplog):
    assert columns(read(tmp_path, PLAIN.encode("cp1252")))["site"][:2] == ["Köln", "Besançon"]
    assert "is not UTF-8" in caplog.text


def test_any_other_encoding_can_be_named(tmp_path):
    (path := tmp_path / "t.csv").write_bytes("id,site\n1,Казань\n".encode("cp1251"))
    assert columns(read_table(path, encoding="cp1251"))["site"] == ["Казань"]
    for wrong in ("utf-8", "no such encoding"):
        with pytest.raises(InputError, match=f"t.csv cannot be read as {wrong}"):
            read_table(path, encoding=wrong)


def test_valid_utf_8_is_never_taken_for_anything_else(tmp_path):
    assert columns(read(tmp_path, f"id,v\na,{'é' * 150}\n"))["v"] == ["é" * 150]


def test_every_column_gets_a_name_of_its_own(tmp_path):
    assert list(read(tmp_path, ",id,Age,age\n0,a,1,2\n").columns) == ["column_1", "id", "Age", "age_2"]


WORDS = st.text('ab,;\t"\né|', max_size=6).map(lambda middle: f"x{middle}x")


@given(st.lists(st.tuples(WORDS, st.floats(-1e9, 1e9)), min_size=1, max_size=5), st.sampled_from(",;\t"))
def test_what_the_csv_module_writes_is_read_back(tmp_path_factory, rows, separator):
    csv.writer(text := io.StringIO(), delimiter=separator).writerows([("word", "number"), *rows])
    assert list(zip(*columns(read(tmp_path_factory.getbasetemp(), text.getvalue())).values(), strict=True)) == rows


def test_parquet(tmp_path):
    given = {"id": [7.0, 10.0], "score": [float("nan"), 1.5], "stage": pa.array(["II", "NA"]).dictionary_encode()}
    pq.write_table(pa.table(given), tmp_path / "t.parquet")
    table = read_table(tmp_path / "t.parquet")
    assert (table.texts["id"], columns(table)["score"], columns(table)["stage"]) == (
        ["7", "10"],
        [None, 1.5],
        ["II", None],
    )


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("t.csv", b"", "no rows"),
        ("t.csv", b"id,v\n", "no rows"),
        ("t.csv", b"id,v\na,1\nb,2\nc,3,5\n", "line 4: 3 values"),
        ("t.csv", b'id,v\na,"1\nb,2\nc,3\n', "never closed"),
        ("t.csv", bytes(range(256)) * 9, "not text"),
        ("t.xlsx", b"id,v\n", "not a readable workbook"),
        ("t.parquet", b"id,v\n", "cannot be read"),
        ("absent.csv", None, "cannot be read"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(tmp_path, name, content, cause):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}.*{cause}"):
        read_table(tmp_path / name)
