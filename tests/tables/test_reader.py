import csv
import datetime
import io

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from slidelake.data.tables.reader import read_table
from slidelake.errors import InputError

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


def test_a_row_whose_identifier_starts_with_a_hash_is_no_comment(tmp_path):
    table = read(tmp_path, "id,a,b\n#1,5,6\n#2,7,\n# checked, twice\n#3,8,9\n# the end,,\n")
    assert columns(table) == {"id": ["#1", "#2", "#3"], "a": [5, 7, 8], "b": [6, None, 9]}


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
        (["31/12/99", "01/02/21"], [datetime.date(1999, 12, 31), datetime.date(2021, 2, 1)]),
        (["12345678901234567", "1"], ["12345678901234567", "1"]),
        (["None", "Yes"], ["None", "Yes"]),
    ],
)
def test_a_column_takes_the_type_that_all_its_values_have(tmp_path, cells, values):
    assert columns(read(tmp_path, f"id\tv\na\t{cells[0]}\nb\t{cells[1]}\n"))["v"] == values


@pytest.mark.parametrize(
    ("cells", "doubt"),
    [
        (["1,234", "2"], "could be"),
        (["01/02/2020", "03/04/2020"], "day or month"),
        ([*"12", ">89"], "not a number"),
        (["13/02/68", "01/02/99"], "1968 or 2068"),
    ],
)
def test_what_is_ambiguous_stays_text_and_says_why(tmp_path, cells, doubt):
    table = read(tmp_path, "id\tv\n" + "".join(f"p\t{cell}\n" for cell in cells))
    assert columns(table)["v"] == cells
    assert doubt in table.doubts["v"]


def tabbed(folder, **given):
    lines = [given, *zip(*given.values(), strict=True)]
    return read(folder, "".join(f"p{at}\t" + "\t".join(line) + "\n" for at, line in enumerate(lines)))


@pytest.mark.parametrize(
    ("cells", "others", "values"),
    [
        (["2.001", "3.500"], ["1,4", "2"], [2.001, 3.5]),
        (["2.001", "2.001"], ["1,4", "1,4"], [2.001, 2.001]),
        (["2.001", "3.5"], ["1,4", "2,5"], [2.001, 3.5]),
        (["2,001", "3,500"], ["1,4", "2,5"], [2.001, 3.5]),
        (["2,001", "3,500"], ["1.4", "2.5"], [2001, 3500]),
        (["2.001", "1.234,5"], ["1.4", "2.5"], [2001, 1234.5]),
        (["2.001", "3.500"], ["1,4", "2,5"], None),
        (["2,001", "3,500"], ["1.4", "2"], None),
        (["2,001", "3,500"], ["1,4", "2"], None),
        (["2.001", "1,4"], ["x", "y"], None),
        (["2,001", "1.4"], ["x", "y"], None),
        (["2,001", "2.001"], ["1.4", "2.5"], None),
    ],
)
def test_no_stray_cell_multiplies_a_column_by_a_thousand(tmp_path, cells, others, values):
    table = tabbed(tmp_path, ploidy=cells, other=others)
    assert columns(table)["ploidy"] == (values or cells)
    assert ("could be 2.001 or 2001" in table.doubts.get("ploidy", "")) == (values is None)


@given(st.lists(st.floats(-1e12, 1e12).map(repr) | st.sampled_from(["+1", "1.", "-.5", "1E+3", "0"]), min_size=1))
def test_numbers_are_read_as_python_reads_them(tmp_path_factory, cells):
    assert columns(tabbed(tmp_path_factory.getbasetemp(), v=cells))["v"] == list(map(float, cells))


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["-", "+", "++", "NA", "--"], ["-", "+", "++", None, None]),
        (["-", "1+", "3+"], ["-", "1+", "3+"]),
        (["'-", "'+", "'+/-"], ["-", "+", "+/-"]),
        (["-", "+1", "+3"], ["-", "+1", "+3"]),
        (["-", "+ (80%)"], ["-", "+ (80%)"]),
        (["-", "++ strong"], ["-", "++ strong"]),
        (["-", "＋", "－"], ["-", "＋", "－"]),
        (["-", "+1.5", "+12"], [None, 1.5, 12]),
        (["-", "3+4", "chemo + radio"], [None, "3+4", "chemo + radio"]),
        (["-", "50", "–"], [None, 50, None]),
        (["-", "II", "90+"], [None, "II", "90+"]),
    ],
)
def test_a_dash_is_a_negative_result_only_among_positive_ones(tmp_path, cells, values):
    assert columns(tabbed(tmp_path, v=cells))["v"] == values


def test_what_was_read_as_missing_is_reported(tmp_path, caplog):
    caplog.set_level("INFO")
    table = tabbed(tmp_path, er=["-", "+", "NA"], age=["-", "-", "50"], region=["NA", "EU", ""])
    table.others((), ())
    assert caplog.messages[0].splitlines()[1:] == ["  'NA': 2 cells, in er, region", "  '-': 2 cells, in age"]


def workbook(path, rows, formats=(), corner=(1, 1)):
    book = openpyxl.Workbook()
    for down, row in enumerate(rows):
        for across, value in enumerate(row):
            cell = book.active.cell(corner[0] + down, corner[1] + across, value)
            cell.number_format = dict(formats).get(across, cell.number_format)
    book.save(path)
    return read_table(path)


def test_a_workbooks_numbers_keep_every_digit(tmp_path):
    values = [1.3e-11, 0.1234567890123, -2.5e-300, 2.001, 3, 1e20]
    rows = [["id", "p", "note"], *([f"{at:03}", value, "1,4"] for at, value in enumerate(values))]
    read_back = columns(workbook(tmp_path / "t.xlsx", rows))
    assert (read_back["p"], read_back["id"][:2]) == (values, ["000", "001"])


def test_a_workbooks_true_numbers_follow_no_decimal_mark_but_its_texts_do(tmp_path):
    rows = [["true", "typed", "count"], [2.001, "1,4", "1.234"], [3, "2,5", 7]]
    table = workbook(tmp_path / "t.xlsx", rows)
    assert columns(table) == {"true": [2.001, 3], "typed": [1.4, 2.5], "count": ["1.234", "7"]}
    assert "could be 1.234 or 1234" in table.doubts["count"]


def test_a_column_is_read_again_without_a_row_of_units(tmp_path):
    assert columns(tabbed(tmp_path, size=["cm", "2.5"]).take([1]))["size"] == [2.5]


@pytest.mark.parametrize("corner", [(1, 1), (4, 3)])
@pytest.mark.parametrize(
    ("format", "shown", "values"),
    [
        ("000", ["001", "1234"], [1, 1234]),
        ('"P"00\\-0', ["P00-1", "P123-4"], ["P00-1", "P123-4"]),
        ("0.00", ["1", "1234"], [1, 1234]),
    ],
)
def test_an_identifier_is_what_its_cell_shows(tmp_path, corner, format, shown, values):
    table = workbook(tmp_path / "t.xlsx", [["age", "id"], [50, 1], [60, 1234]], {1: format}, corner)
    assert (table.texts("id"), columns(table)) == (shown, {"age": [50, 60], "id": values})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("word", ["São Paulo", "µm", "é", "é" * 150, "±§°", "“5 €” – Šárka"])
def test_the_usual_encodings_are_read_rightly(tmp_path, caplog, encoding, word):
    assert columns(read(tmp_path, f"id,v\na,{word}\n".encode(encoding)))["v"] == [word]
    assert ("is not UTF-8" in caplog.text) == (encoding == "cp1252")


def test_the_encoding_is_that_of_the_whole_file(tmp_path):
    text = "id,v\n" + f"a,{'x' * 1000}\n" * 300 + "b,Müller\n"
    assert [columns(read(tmp_path, text.encode(name)))["v"][-1] for name in ("utf-8", "cp1252")] == ["Müller"] * 2


def test_any_other_encoding_can_be_named(tmp_path):
    (path := tmp_path / "t.csv").write_bytes("id,site\n1,Казань\n".encode("cp1251"))
    assert columns(read_table(path, encoding="cp1251"))["site"] == ["Казань"]
    for wrong in ("utf-8", "no such encoding"):
        with pytest.raises(InputError, match=f"t.csv cannot be read as {wrong}"):
            read_table(path, encoding=wrong)


@pytest.mark.parametrize("name", ["t.csv", pytest.param("t.parquet", marks=pytest.mark.long)])
def test_too_many_columns_are_refused(tmp_path, name):
    names = [f"g{number}" for number in range(25_001)]
    if name.endswith("parquet"):
        pq.write_table(pa.table(dict.fromkeys(names, pa.array([1]))), tmp_path / name)
    else:
        (tmp_path / name).write_text(",".join(names))
    with pytest.raises(InputError, match="has 25,001 columns, and a table may have 25,000"):
        read_table(tmp_path / name)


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
    assert (table.texts("id"), columns(table)["score"], columns(table)["stage"]) == (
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
