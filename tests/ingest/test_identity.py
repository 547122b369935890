"""Whose a slide or a row is."""

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from slidelake.data.store.identity import Patients
from slidelake.data.store.store import Store
from slidelake.data.store.user_tables import read_user_tables
from slidelake.errors import InputError, PartlyFailedError
from tests.slides.pictures import small_slide
from tests.store.filling import add_labels, vectors_of, write_h5

SWAPPED = "slide_id,case_id\n1,3\n2,4\n3,1\n4,2\n"


@pytest.fixture
def bring(lake, tmp_path):
    """Imports a feature file of each name, with a manifest of this text."""

    def bring(names, manifest=None, extractor="e", **options):
        files = [write_h5(tmp_path / "features" / f"{name}.h5", features=vectors_of(name)) for name in names]
        if manifest:
            (tmp_path / "manifest.csv").write_text(manifest)
            options["manifest"] = tmp_path / "manifest.csv"
        return lake.import_features("c", *files, extractor=extractor, **options)

    return bring


def by_slide(lake, column):
    query = f"SELECT slide, {column} FROM slides s LEFT JOIN labels l USING (cohort, patient)"
    return dict(lake.sql(query).fetchall())


@pytest.mark.parametrize("labels_first", [False, True])
def test_slide_1_is_not_patient_1(lake, tmp_path, bring, labels_first):
    if not labels_first:
        bring("1234", SWAPPED)
    add_labels(lake, tmp_path, "slide_id,label\n1,tumour\n2,tumour\n3,benign\n4,benign\n")
    add_labels(lake, tmp_path, "case_id,age\n1,10\n2,20\n3,30\n4,40\n", file="ages.csv")
    bring("1234", SWAPPED)
    assert by_slide(lake, "label") == {"1": "tumour", "2": "tumour", "3": "benign", "4": "benign"}
    assert by_slide(lake, "age") == {"1": 30, "2": 40, "3": 10, "4": 20}


def test_a_column_that_could_name_either_is_refused(lake, tmp_path, bring):
    bring("1234", SWAPPED)
    with pytest.raises(InputError, match="could name patients or slides"):
        add_labels(lake, tmp_path, "id,label\n1,tumour\n2,tumour\n")
    with pytest.raises(InputError, match="Say with --id"):
        add_labels(lake, tmp_path, "slide_id,case_id,label\n1,4,tumour\n2,4,tumour\n")
    assert lake.sql("FROM labels").fetchall() == []


def test_rows_that_later_slides_make_ambiguous_are_nobodys(lake, tmp_path, bring, caplog):
    add_labels(lake, tmp_path, "id,label\n1,tumour\n3,benign\n")
    bring("1234", SWAPPED)
    assert set(by_slide(lake, "label").values()) == {None}
    assert "2 rows of labels.csv" in caplog.text


@given(st.dictionaries(st.integers(1, 9).map(str), st.integers(1, 9).map(str)))
def test_no_number_is_given_to_the_wrong_patient(owners):
    patients = Patients({"slide": slide, "patient": patient} for slide, patient in owners.items())
    numbers = [str(number) for number in range(1, 10)]
    assert patients.of_column(numbers, "patient") == numbers
    for slide, patient in zip(numbers, patients.of_column(numbers, "slide"), strict=True):
        assert patient == owners[slide] if slide in owners else patient not in owners.values()


@pytest.mark.parametrize(
    ("slide", "written"),
    [
        ("101", "101.0"),
        ("99BR001-aaaa", "X99BR001"),
        ("TCGA-AA-0001-01Z-00-DX1", "TCGA.AA.0001.01"),
        ("H21-100.A1", "D:\\scans\\h21-100.a1.svs"),
        ("Mu\u0308ller", "M\u00fcller"),
    ],
)
def test_identifiers_match_as_tables_spell_them(lake, tmp_path, bring, slide, written):
    bring([slide])
    assert add_labels(lake, tmp_path, f"patient,y\n{written},a\n,b\n").matched == 1
    assert by_slide(lake, "y") == {slide: "a"}


@pytest.mark.parametrize("slide", ["001", "1"])
def test_a_workbooks_number_matches_as_it_is_shown_or_as_it_is(lake, tmp_path, bring, slide):
    bring([slide])
    book = openpyxl.Workbook()
    for row in [("patient", "y"), (1, "a")]:
        book.active.append(row)
    book.active["A2"].number_format = "000"
    book.save(tmp_path / "labels.xlsx")
    lake.add_labels("c", tmp_path / "labels.xlsx")
    assert by_slide(lake, "y") == {slide: "a"}


@pytest.mark.parametrize("stranger", ["H21-100.A1", "22/H21-100", "101.5", "0101"])
def test_identifiers_that_only_look_alike_do_not_match(stranger):
    patients = Patients({"slide": name, "patient": name} for name in ("H21-100", "101"))
    assert patients.find(stranger) == stranger


def test_a_manifest_may_have_dots_in_names_and_decimals_in_numbers(lake, bring):
    bring(["H21-100.A1", "H21-100.B1", "7"], "slide_id,case_id\nH21-100.A1,1.0\nH21-100.B1,1.0\n7.0,2.0\n")
    assert by_slide(lake, "patient") == {"H21-100.A1": "1", "H21-100.B1": "1", "7": "2"}


def test_clams_table_is_matched_by_case(lake, tmp_path, bring):
    table = "case_id,slide_id,label\npatient_0,slide_0,a\npatient_1,slide_1,b\npatient_2,slide_2,a\n"
    bring(["slide_0", "slide_1"], table)
    added = add_labels(lake, tmp_path, table)
    assert (added.id_column, added.matched, added.not_in_cohort) == ("case_id", 2, ["patient_2"])


@pytest.mark.parametrize(
    ("tumour", "normal", "column", "words"),
    [
        ("TCGA-ZZ-0001-01A-01-TS1", "TCGA-ZZ-0001-11A-01-TS1", "Sample Type", ("Primary Tumor", "Solid Tissue Normal")),
        ("TCGA-ZZ-0001-01A-01-TS1", "TCGA-ZZ-0001-11A-01-TS1", "sample_type", ("FFPE", "FFPE")),
        ("C3L-00001-21", "C3L-00001-26", "Specimen Type", ("Solid Tissue", "Solid Tissue")),
        ("C3L-00001-26", "C3L-00001-23", "Specimen_Type", ("tumor_tissue", "normal_tissue")),
    ],
)
def test_normal_tissue_stays_out_of_bags(lake, bring, tumour, normal, column, words):
    bring([tumour, normal], f"Slide_ID,{column}\n{tumour},{words[0]}\n{normal},{words[1]}\n")
    (mean,) = lake.query("mean_embeddings", extractor="e", cohort="c").to_arrow_table()["embedding"].to_pylist()
    assert mean == pytest.approx(vectors_of(tumour).astype(float).mean(axis=0), abs=1e-3)


def test_a_tissue_type_keeps_what_a_name_says_of_the_tumour(lake, bring):
    slides = {f"TCGA-ZZ-0001-{code}A-01-TS1": kind for code, kind in [("01", "primary"), ("06", "metastatic")]}
    bring(list(slides), "slide,Tissue Type\n" + "".join(f"{slide},Tumor\n" for slide in slides))
    assert by_slide(lake, "sample_type") == slides


def test_a_table_names_a_slide_whose_file_has_a_stray_space(lake, bring):
    bring(["a ", " b"], "slide,patient\na ,P1\nb,P2\n")
    assert by_slide(lake, "patient") == {"a ": "P1", " b": "P2"}


def test_a_missing_file_is_not_replaced_by_another_batchs(lake, tmp_path):
    for seed, file in enumerate(["2019/002.svs", "2020/001.svs"]):
        small_slide(tmp_path / "slides" / file, seed=seed)
    (table := tmp_path / "slides.csv").write_text("path,patient\n/old/2019/001.svs,P1\n/old/2019/002.svs,P2\n")
    with pytest.raises(PartlyFailedError, match=r"2019/001\.svs: the file is not there"):
        lake.add_slides("c", table, tmp_path / "slides")
    assert by_slide(lake, "patient") == {"001": "001", "002": "P2"}


def test_a_missing_file_is_not_replaced_by_another_patients(lake, tmp_path, bring):
    small_slide(tmp_path / "slides" / "P1" / "HE.svs")
    (table := tmp_path / "slides.csv").write_text("path,patient\nslides/P2/HE.svs,P2\n")
    with pytest.raises(PartlyFailedError, match=r"P2/HE\.svs: the file is not there"):
        lake.add_slides("c", table, tmp_path / "slides")
    assert "P2" not in by_slide(lake, "patient").values()
    table.write_text("path,patient\n/elsewhere/P1/HE.svs,P1\n")
    lake.add_slides("c", table, tmp_path / "slides")
    assert by_slide(lake, "patient") == {"HE": "P1"}
    with pytest.raises(InputError, match="does not list it"):
        bring(["P3/IHC"], "path,patient\nfeatures/P4/IHC.h5,P4\n")


def test_a_name_that_two_files_have_is_given_to_neither(lake, tmp_path):
    for seed, patient in enumerate(["P1", "P2"]):
        small_slide(tmp_path / patient / "HE.svs", seed=seed)
    (table := tmp_path / "slides.csv").write_text("slide_id,patient\nHE,P2\n")
    with pytest.raises(PartlyFailedError, match="could be any of"):
        lake.add_slides("c", table, tmp_path)
    assert "P2" not in by_slide(lake, "patient").values()


def test_a_pattern_leaves_known_slides_with_their_patients(lake, bring, caplog):
    bring(["a_1"], "slide,patient\na_1,P1\n")
    bring(["a_1", "b_1"], extractor="other", patient_regex="^[a-z]")
    assert by_slide(lake, "patient") == {"a_1": "P1", "b_1": "b"}
    assert "a_1 is P1's and not a's" in caplog.text
    assert bring(["a_1"], patient_regex="^[a-z]", replace=True) == {"updated": 1}
    assert "a_1 from P1 to a" in caplog.text
    assert lake.sql("SELECT DISTINCT patient FROM embedded WHERE slide = 'a_1'").fetchall() == [("a",)]


def test_a_pattern_does_not_undo_a_manifest_of_slide_files(lake, tmp_path):
    for seed, name in enumerate(["a_1", "b_1"]):
        small_slide(tmp_path / "slides" / f"{name}.svs", seed=seed)
    (table := tmp_path / "slides.csv").write_text("slide,patient\na_1,P1\n")
    lake.add_slides("c", table, tmp_path / "slides")
    lake.add_slides("c", tmp_path / "slides", patient_regex="^[a-z]")
    assert by_slide(lake, "patient") == {"a_1": "P1", "b_1": "b"}


def test_a_manifest_corrects_the_patient_of_the_same_file_only(lake, bring):
    bring(["HE"], "slide,patient\nHE,P1\n")
    with pytest.raises(InputError, match="it is given to P2, but the cohort's slide HE is P1's"):
        bring(["HE"], "slide,patient\nHE,P2\n", extractor="other")
    assert lake.sql("SELECT extractor FROM extractors").fetchall() == [("e",)]
    bring(["HE"], "slide,patient\nHE,P2\n")
    assert by_slide(lake, "patient") == {"HE": "P2"}


def test_a_purged_patient_is_skipped_under_every_spelling(lake, tmp_path, bring):
    bring("1234", SWAPPED)
    lake.remove("c", patients=["3"], purge=True)
    assert bring("1234", SWAPPED) == {"purged": 1, "there already": 3}
    assert lake.add_slides("c", small_slide(tmp_path / "3_new.svs"), patient_regex=r"\d+") == {"purged": 1}
    add_labels(lake, tmp_path, "patient,age\n1.0,10\n3.0,30\n")
    add_labels(lake, tmp_path, "slide,grade\n1.svs,I\n3.svs,III\n", file="grades.csv")
    add_labels(lake, tmp_path, "slide,size\n1,10\n", file="sizes.csv")
    assert lake.sql("SELECT * EXCLUDE (cohort) FROM labels").to_arrow_table().to_pylist() == [
        {"patient": "1", "age": 10, "grade": "III"}
    ]
    assert [table.rows.num_rows for table in read_user_tables(Store(lake.uri), "labels")] == [1, 1]


def test_an_empty_manifest_path_is_not_taken_for_none(lake, tmp_path):
    write_h5(tmp_path / "features" / "s.h5", features=vectors_of("s"))
    with pytest.raises(InputError, match="Is a variable unset"):
        lake.import_features("c", tmp_path / "features", extractor="e", manifest="")


@pytest.mark.parametrize("header", ["patient", "id"])
def test_a_purged_patients_row_is_not_given_to_a_namesake_in_another_case(lake, tmp_path, bring, header):
    bring("xy", "slide,patient\nx,ab77\ny,AB77\n")
    lake.remove("c", patients=["ab77"], purge=True)
    add_labels(lake, tmp_path, f"{header},score\nab77,8\nAB77,9\n")
    assert by_slide(lake, "score") == {"y": 9}
