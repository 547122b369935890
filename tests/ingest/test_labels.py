import csv

import pytest

from slidelake.data.ingest.slide_table import change_slides
from slidelake.data.store.identity import from_name
from slidelake.data.store.store import Store
from slidelake.errors import InputError
from tests.store.filling import add_labels


def register(lake, slides, cohort="c"):
    change_slides(Store(lake.uri), cohort, lambda rows: rows.update({slide: from_name(slide) for slide in slides}))


def answer(lake, query):
    return lake.sql(query).fetchall()


def test_matches_are_counted_with_examples_and_zeros_stay(lake, cli, tmp_path):
    register(lake, ["007", "010", "b"])
    (tmp_path / "t.csv").write_text("row,Patient ID,age\n1,007,50\n2,10,60\n3,B,70\n4,,80\n")
    messages = cli("add-labels", "c", "t.csv").err
    for said in ("2 of the 3 patients", "not in the table: 010.", "not in the cohort: 10.", "1 row with no identifier"):
        assert said in messages
    assert answer(lake, "SELECT patient, age FROM labels ORDER BY age") == [("007", 50), ("10", 60), ("b", 70)]


def test_a_table_added_again_replaces_itself_and_no_other(lake, tmp_path):
    add_labels(lake, tmp_path, "patient,age,old\na,50,1\n")
    add_labels(lake, tmp_path, "patient,sex\na,f\n", file="other.csv")
    add_labels(lake, tmp_path, "patient,age\na,51\n")
    assert lake.sql("FROM labels").to_arrow_table().to_pylist() == [
        {"cohort": "c", "patient": "a", "sex": "f", "age": 51}
    ]


def test_rows_of_units_and_totals_are_no_patients(lake, tmp_path):
    add_labels(lake, tmp_path, "patient,size\n,cm\n" + "".join(f"p{n},{n}.5\n" for n in range(6)) + "Total,18\n")
    assert answer(lake, "SELECT count(*), sum(size) FROM labels") == [(6, 18)]


def test_the_primary_tumour_is_preferred(lake, tmp_path, caplog):
    register(lake, [f"TCGA-AA-000{number}-01Z-00-DX1" for number in (1, 2, 3)])
    rows = {"0001-06": 9, "0001-01A": 1, "0001-11": 8, "0002-06": 2, "0003-10": 7}
    add_labels(
        lake, tmp_path, "patient,sample,v\n" + "".join(f"TCGA-AA-{s[:4]},TCGA-AA-{s},{v}\n" for s, v in rows.items())
    )
    assert answer(lake, "SELECT patient, v FROM labels ORDER BY v") == [("TCGA-AA-0001", 1), ("TCGA-AA-0002", 2)]
    assert "no row of a primary tumour for TCGA-AA-0002" in caplog.text


def test_a_disputed_value_is_null_and_reported(lake, tmp_path):
    first = add_labels(lake, tmp_path, "patient,age,drug\na,50,x\na,50,y\nb,60,x\nb,,x\n")
    second = add_labels(lake, tmp_path, "patient,AGE\na,50.0\nb,60.5\n", file="other.csv")
    assert (first.disputed, second.disputed) == ({"drug": 1}, {"age": 1})
    assert answer(lake, "SELECT age, drug FROM labels ORDER BY patient") == [(50, None), (None, "x")]
    assert answer(lake, "SELECT patient, sources FROM disputes ORDER BY ALL") == [
        ("a", ["labels.csv"]),
        ("b", ["labels.csv", "other.csv"]),
    ]


@pytest.mark.parametrize(("other", "said"), [("II", True), ("2020-01-02", True), ("2.5", False), ("", False)])
def test_tables_may_give_one_column_different_types(lake, tmp_path, caplog, other, said):
    add_labels(lake, tmp_path, "patient,v\na,2\n")
    add_labels(lake, tmp_path, f"patient,v\nb,{other}\n", cohort="d")
    assert answer(lake, "SELECT v::DOUBLE FROM labels WHERE cohort = 'c'") == [(2,)]
    assert answer(lake, "SELECT v::TEXT FROM labels WHERE cohort = 'd'") == [(other or None,)]
    assert ("are text in labels" in caplog.text) == said


def test_the_identifier_is_found_by_its_values_but_never_guessed_among_numbers(lake, tmp_path):
    register(lake, ["1", "2", "x"])
    assert add_labels(lake, tmp_path, "Fall,age\nx,50\n").id_column == "Fall"
    with pytest.raises(InputError, match="Say with --id"):
        add_labels(lake, tmp_path, "grade,number\n1,2\n2,1\n")
    assert add_labels(lake, tmp_path, "grade,number\n1,2\n2,1\n", id="Number").matched == 2
    with pytest.raises(InputError, match="no column 'nr'"):
        add_labels(lake, tmp_path, "grade,number\n1,2\n", id="nr")


@pytest.mark.parametrize(
    ("file", "key", "counted", "expected", "disputed"),
    [
        ("TCGA.HRD_withSampleID.txt", "sampleID", "max(HRD)", (10585, 101), set()),
        ("data_clinical_patient.txt", "PATIENT_ID", "count_if(OS_STATUS = '1:DECEASED')", (1084, 151), set()),
        ("clinical.tsv", "submitter_id", "count_if(vital_status = 'Dead')", (1036, 144), {"treatment_type"}),
        (
            "TCGA-CDR-SupplementalTableS1.xlsx",
            "bcr_patient_barcode",
            "sum(OS) FILTER (type = 'BRCA')",
            (11160, 151),
            set(),
        ),
        ("survpath_brca.csv", "slide_id", "max(censorship)", (871, 1), {"column_1"}),
        ("gdc_manifest_brca.txt", "filename", "count(state)", (1062, 1062), {"size"}),
    ],
)
def test_real_tables_as_they_are(lake, real_data, file, key, counted, expected, disputed):
    with (real_data / "labels" / "gdc_manifest_brca.txt").open() as manifest:
        register(lake, [row["filename"].removesuffix(".svs") for row in csv.DictReader(manifest, delimiter="\t")])
    added = lake.add_labels("c", real_data / "labels" / file)
    assert added.id_column == key
    assert answer(lake, f"SELECT count(*), {counted} FROM labels") == [expected]
    assert added.matched > 850
    assert added.disputed.keys() >= disputed if disputed else not added.disputed


def test_any_sheet_of_a_workbook(lake, real_data):
    book = real_data / "labels" / "TCGA-CDR-SupplementalTableS1.xlsx"
    with pytest.raises(InputError, match=r"Choose from: .*ExtraEndpoints"):
        lake.add_labels("c", book, sheet="absent")
    lake.add_labels("c", book, sheet="extraendpoints")
    assert answer(lake, 'SELECT count(*), max("PFI.1") FROM labels') == [(11160, 1)]
