"""The study's `slides` condition, in training, in an external set and in `predict`."""

import numpy as np
import pytest

import slidelake
from slidelake.data.sql.session import Session
from slidelake.data.sql.slide_choice import answerable
from slidelake.data.store.store import Store
from slidelake.errors import InputError
from tests.predict.cohort import study, train, write_features

CONDITION = "preparation = 'diagnostic' AND stain = 'HE' -- FFPE"
OUTSIDE = {  # slide: patient, stain, and whether it is scored
    "TCGA-AA-0001-01Z-00-DX1": ("TCGA-AA-0001", "HE", True),
    "TCGA-AA-0001-01A-01-TS1": ("TCGA-AA-0001", "HE", False),
    "TCGA-AA-0002-01Z-00-DX1": ("TCGA-AA-0002", "", True),
    "TCGA-AA-0003-01Z-00-DX1": ("TCGA-AA-0003", "IHC", False),
    "C3L-00001-21": ("C3L-00001", "", True),
    "C3L-00001-26": ("C3L-00001", "", False),  # normal tissue
}


def add_cohort(lake, folder, cohort, slides):
    random = np.random.default_rng(len(slides))
    rows = ["path,patient,stain"]
    for slide, (patient, stain, *_) in slides.items():
        write_features(folder / cohort / f"{slide}.h5", random.normal(size=(8, 4)))
        rows.append(f"{slide}.h5,{patient},{stain}")
    (folder / f"{cohort}.csv").write_text("\n".join(rows))
    lake.import_features(cohort, folder / cohort, extractor="tiny", manifest=folder / f"{cohort}.csv")


def described(condition):
    query = "SELECT cohort, patient, hash(patient) % 100 AS target FROM slides WHERE cohort = "
    queries = {"patients": query + "'own'", "external": {"outside": query + "'outside'"}}
    return study("chosen", task="regression", slides=condition, **queries)


@pytest.fixture(scope="module")
def studied(tmp_path_factory):
    folder = tmp_path_factory.mktemp("choice")
    lake = slidelake.open(folder / "lake", ray=False)
    own = {f"TCGA-BB-{n:04}-01Z-00-DX1": (f"TCGA-BB-{n:04}", "HE" if n else "") for n in range(17)}
    add_cohort(lake, folder, "own", own)
    add_cohort(lake, folder, "outside", OUTSIDE)
    return lake, folder / "outside", train(lake, described(CONDITION)).record["populations"]["chosen"]


def test_an_unknown_slide_is_not_trained_on_but_is_scored_and_both_are_said(studied):
    _, _, record = studied
    assert [roll["patients"] for roll in record["rolls"].values()] == [16, 3]
    assert "NULL for 1 slide of the training patients. Such slides are left out" in record["notes"][0]
    assert "NULL for 2 slides of outside. Such slides are scored" in record["notes"][1]


def test_predict_scores_the_slides_that_the_external_set_did(studied, caplog):
    lake, _, _ = studied
    external = lake.sql("SELECT patient, prediction FROM predictions WHERE split = 'outside' AND model = 'linear'")
    rows = lake.predict("chosen", cohort="outside").to_pylist()
    assert {row["patient"]: row["prediction"] for row in rows} == pytest.approx(dict(external.fetchall()))
    assert [(row["slides"], row["slides_left_out"]) for row in rows] == [(1, 1), (1, 1), (1, 0)]
    assert f"not known to meet the condition ({CONDITION}): C3L-00001-21, TCGA-AA-0002-01Z-00-DX1." in caplog.text


def test_a_file_fares_alike_alone_and_among_others(studied):
    """Files come without the column `stain`. The rest of the condition still holds."""
    lake, folder, _ = studied
    frozen, unknown = folder / "TCGA-AA-0001-01A-01-TS1.h5", folder / "C3L-00001-21.h5"
    together = {row["patient"]: row for row in lake.predict("chosen", folder).to_pylist()}
    assert [row["slides"] for row in together.values()] == [1, 1, 1, 1]
    assert lake.predict("chosen", unknown)["prediction"].to_pylist() == [together["C3L-00001"]["prediction"]]
    with pytest.raises(InputError, match=r"fails the condition.*--slides true"):
        lake.predict("chosen", frozen)
    assert lake.predict("chosen", frozen, slides="true").num_rows == 1


def test_a_slip_in_a_condition_is_not_taken_for_ignorance(studied):
    lake, _, _ = studied
    with pytest.raises(InputError, match=r"cannot be chosen by \(stian"):
        lake.predict("chosen", cohort="outside", slides="stian = 'HE'")
    with pytest.raises(InputError, match=r"slides in chosen: .*stian"):
        train(lake, described("stian = 'HE'"))
    with pytest.raises(InputError, match=r"NULL for 17 slides of the training patients, and no slide meets it"):
        train(lake, described("mpp < 1"))


@pytest.mark.parametrize(
    ("condition", "verdict"),
    [
        ("scanner = 'GT450'", None),
        ("slides.scanner LIKE 'GT%' OR stain = 'HE'", True),
        ("quality > 3 AND stain = 'IHC'", False),
        ("coalesce(lower(scanner), 'at2') = 'at2'", True),
        ("(scanner IN ('AT2', 'GT450')) IS true", False),
        ("slide NOT IN (FROM 'absent.csv')", None),
        ("slide NOT IN (FROM 'absent.csv') AND patient NOT IN (SELECT patient FROM slides)", False),
        ("patient IN (SELECT patient FROM labels WHERE grade = 3) -- from the clinic", None),
    ],
)
def test_what_cannot_be_asked_of_new_slides_is_null(studied, condition, verdict):
    session = Session(Store(studied[0].uri))
    sql = f"SELECT ({answerable(session, condition)}) FROM slides WHERE slide = 'TCGA-AA-0001-01Z-00-DX1'"
    assert session.sql(sql).fetchall() == [(verdict,)]
