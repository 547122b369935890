import duckdb
import pyarrow as pa
import pytest

import slidelake
from slidelake.workflows.predict.conditions import Names, without_names
from tests.store.filling import fill, vectors_of

COLUMNS = ["patient", "slide", "uri", "stain", "mpp"]
TRAINING = [
    ("TCGA-A1-A0SB", "TCGA-A1-A0SB-01Z-DX1", "/data/ames/one.svs", "HE", 0.5),
    ("TCGA-A1-A0SD", "TCGA-A1-A0SD-01Z-DX1", "/data/baker/two.svs", "HE", 0.5),
    ("O'Müller", "HE", None, "HE", 0.25),
    ("1007", "1007-01A-TS1", None, "ER", 2),
    ("normal", "normal", None, "HE", 0.5),
    ("2", "2-01A-TS1", None, "ER", 2),
]
NEW = [("3001", "3001-01Z-DX1", "/new/a.svs", "HE", 0.5), ("3002", "3002-01A-IHC", "/new/b.svs", "ER", 4.0)]
NAMES = Names(dict(zip(COLUMNS, row, strict=True)) for row in TRAINING)


def chosen(condition):
    with duckdb.connect() as database:
        database.register("slides", pa.table(list(zip(*NEW, strict=True)), names=COLUMNS))
        return database.sql(f"SELECT slide FROM slides WHERE ({condition}\n) ORDER BY slide").fetchall()


@pytest.mark.parametrize(
    ("condition", "secrets"),
    [
        ("stain = 'HE' AND patient NOT IN ('TCGA-A1-A0SB', 'O''Müller')", ["A0SB", "Müller"]),
        ("lower(slides.Slide) <> 'tcga-a1-a0sd-01z-dx1' AND slide LIKE '%DX1'", ["a0sd"]),
        ("patient <> 'Somebody Removed'", ["Somebody"]),
        ("NOT uri.contains('/ames/')", ["ames"]),
        ("patient.trim() <> 'Somebody Removed'", ["Somebody"]),
        ("NOT list_contains(['Somebody Removed'], patient)", ["Somebody"]),
        ("slide NOT LIKE '%A0SB%' AND mpp < 2", ["A0SB"]),
        ("NOT regexp_matches(slide, 'A0SB|A0SD')", ["A0S"]),
        ("NOT contains(uri, '/ames/')", ["ames"]),
        ("patient::INT <> 1007 AND mpp < 2", ["1007"]),
        ("patient NOT IN (SELECT patient FROM slides WHERE stain = 'ER' OR slide = $$1007-01A-TS1$$)", ["1007"]),
        ("patient NOT IN (VALUES ('TCGA-A1-A0SB'))", ["A0SB"]),
        ("CASE WHEN patient = E'TCGA-A1-A0SB' THEN false ELSE stain = 'HE' END", ["A0SB"]),
        ("stain NOT LIKE '%tcga-a1-a0sb%'", ["a0sb"]),
        ("len(list_filter(['TCGA-A1-A0SB', NULL], lambda name: name = patient)) = 0", ["A0SB"]),
        ("patient COLLATE nocase NOT BETWEEN 'TCGA-A1-A0SB' AND 'TCGA-A1-A0SD' AND mpp < 1e1", ["A0S"]),
        ("(patient, mpp) <> ('TCGA-A1-A0SB', 0.5) AND current_date > DATE '2020-01-01'", ["A0SB"]),
        ("slide <> 'TCGA-A1-' || 'A0SB-01Z-DX1'", ["A0SB"]),
        ("stain = 'HE' -- TCGA-A1-A0SB has no cancer", ["A0SB"]),
        ("/* nor has Ames */ stain = 'HE'", ["Ames"]),
    ],
)
def test_names_are_withheld_and_new_slides_are_chosen_as_before(condition, secrets):
    shared, _ = without_names(condition, NAMES)
    assert not [secret for secret in secrets if secret in shared]
    assert chosen(shared) == chosen(condition) != []


@pytest.mark.parametrize(
    "condition",
    [
        "sample_type IS DISTINCT FROM 'normal'",
        "stain = 'HE' AND mpp < 2 AND x_um < 1007",
        "slide LIKE '%-DX_' OR slide NOT LIKE '%IHC%'",
        "split_part(slide, '-', 2) = '01A'",
        "patient IN (SELECT patient FROM labels WHERE er = 'Positive' AND grade = 2)",
    ],
)
def test_a_condition_that_names_nobody_is_kept_as_it_is(condition):
    assert without_names(condition, NAMES) == (condition, 0)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("conditions")
    store = fill(folder / "lake", {f"p{number}_a": vectors_of(str(number)) for number in range(6)})
    rows = [f"p{number},Ames {number},{70000 + number},{50 + number},HE," for number in range(5)]
    lines = ["patient,Full Name,mrn,age,stain,flaw", *rows, "p5,Baker,70005,55,IHC,blurred"]
    (folder / "labels.csv").write_text("\n".join(lines))
    slidelake.open(folder / "lake", ray=False).add_labels("c", folder / "labels.csv")
    fill(folder / "lake", ["p0_a"], cohort="tiny")
    (folder / "tiny.csv").write_text("patient,stain\np0,IHC")
    slidelake.open(folder / "lake", ray=False).add_labels("tiny", folder / "tiny.csv")
    return store


@pytest.mark.parametrize(
    ("test", "secret"),
    [
        (""""full name" <> 'Baker'""", "Baker"),
        (""""Full Name" NOT IN ('Someone Purged')""", "Purged"),
        ("""lower("Full Name") NOT LIKE 'baker%'""", "baker"),
        ("mrn <> 70003 AND age > 52", "70003"),
        ("stain <> 'IHC' AND flaw IS DISTINCT FROM 'blurred' AND age BETWEEN 51 AND 54", None),
    ],
)
def test_other_columns_that_tell_patients_apart_hold_names_too(store, test, secret):
    condition = f"patient IN (SELECT patient FROM labels WHERE {test})"
    shared, count = without_names(condition, Names.in_lake(store, [condition], []))
    assert (secret not in shared and count == 1) if secret else shared == condition
