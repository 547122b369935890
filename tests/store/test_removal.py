import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from slidelake.cluster.session import Resources
from slidelake.errors import InputError
from slidelake.store import search
from slidelake.store.sheets import read_sheets
from slidelake.store.store import Store
from slidelake.studies.run import run_study
from slidelake.studies.study import load_study
from tests.store.filling import add_labels, assert_holds, fill, rows_of, vectors_of, write_h5

SLIDES = ["p1_a", "p1_b", "p2_a"]
GONE = "WITHDRAWN7"


def traces(lake, *needles):
    files = [file for file in Path(lake.uri).rglob("*") if file.is_file()]
    return sorted(str(file) for file in files if any(needle in file.read_bytes() for needle in needles))


@pytest.mark.parametrize(
    ("arguments", "slides", "vectors", "labelled"),
    [
        (["c", "--slide", "p1_a"], 3, ["p1_b", "p2_a", "q1_a"], 2),
        (["c", "--patient", "p1"], 2, ["p2_a", "q1_a"], 1),
        (["c", "--patient", "p1", "--extractor", "e"], 4, ["p2_a", "q1_a"], 2),
        (["c", "--labels", "labels.csv"], 4, [*SLIDES, "q1_a"], 0),
        (["c"], 1, ["q1_a"], 0),
    ],
)
def test_removal_takes_just_what_is_named(lake, cli, tmp_path, arguments, slides, vectors, labelled):
    fill(lake.uri, SLIDES, gathered=True)
    fill(lake.uri, ["q1_a"], cohort="d")
    add_labels(lake, tmp_path, "patient,age\np1,50\np2,60\n")
    assert cli("remove", *arguments, "--yes").status == 0
    assert_holds(lake, vectors)
    assert lake.sql("SELECT (SELECT count(*) FROM slides), count(*) FROM labels").fetchall() == [(slides, labelled)]


def test_nothing_is_removed_unasked_or_by_a_wrong_name(lake, cli):
    fill(lake.uri, SLIDES)
    assert "2 slides of 1 patient in c" in cli("remove", "c", "--patient", "p1").err
    for wrong in ([], ["x"], ["c", "--patient", "p"], ["c", "--slide", "p1"], ["--extractor", "x"], ["--study", "x"]):
        assert cli("remove", *wrong, "--yes").status == 2
    assert_holds(lake, SLIDES)


@pytest.mark.parametrize("gathered", [False, True])
@pytest.mark.parametrize("removed_first", [False, True])
def test_a_purge_leaves_no_trace_in_any_file(lake, tmp_path, monkeypatch, gathered, removed_first):
    monkeypatch.setattr(search, "_FEWEST_INDEXED", 100)
    slides = {slide: vectors_of(slide, 300) for slide in ["p1_a", f"{GONE}_a"]}
    store = fill(lake.uri, slides, gathered=gathered)
    table = store.vectors(store.extractor("e"))
    search.build_index(table)
    (index,) = Path(table.uri, "_indices").iterdir()
    table.stage([rows_of(f"{GONE}_a", slides[f"{GONE}_a"])])  # what a killed job leaves
    for left in traces(lake, GONE.encode()):
        if left.endswith(".txn"):  # and what one leaves that is killed as it commits
            shutil.copy(left, Path(left).with_name("0-killed.txn"))
    live = table.stage([rows_of("p1_a", slides["p1_a"])])
    (cut := Path(table.uri, "data", "cut.lance")).write_bytes(GONE.encode())
    os.utime(cut, (0, 0))
    add_labels(lake, tmp_path, f"patient,age\np1,50\n{GONE},60\n")
    store.keep(store.snapshot())
    needles = GONE.encode(), *(row.tobytes() for row in slides.pop(f"{GONE}_a")[:20])
    assert all(traces(lake, needle) for needle in needles)
    if removed_first:
        lake.remove("c", patients=[GONE])
    lake.remove("c", patients=[GONE], purge=True)
    assert traces(lake, *needles) == []
    assert not [file for file in index.rglob("*") if file.is_file()]
    assert [sheet.rows["patient"].to_pylist() for sheet in read_sheets(store, "labels")] == [["p1"]]
    table.commit([live])
    assert_holds(lake, slides)
    assert lake.check() == []


def test_a_purge_deletes_the_runs_that_used_the_patient_and_says_so(lake, tmp_path):
    patients = [GONE, *(f"p{number}" for number in range(15))]
    for patient in patients:
        write_h5(tmp_path / "in" / f"{patient}.h5", features=vectors_of(patient))
    lake.import_features("c", tmp_path / "in", extractor="e")
    lake.import_features("other", *tmp_path.glob("in/p*"), extractor="e")
    labels = "patient,y\n" + "".join(f"{name},{number}\n" for number, name in enumerate(patients))
    add_labels(lake, tmp_path, labels)
    add_labels(lake, tmp_path, labels, cohort="other")  # as a pan-cancer table is
    wheres = {"with": "cohort = 'c'", "naming": f"cohort = 'c' AND patient <> '{GONE}'"}
    for name, where in (wheres | {"without": "cohort = 'other' AND y > 0"}).items():
        query = f"SELECT cohort, patient, y AS target FROM labels WHERE {where}"
        study = {"name": name, "patients": query, "task": {"kind": "regression"}, "folds": 2}
        study["grid"] = {"extractor": "e", "model": "linear"}
        run_study(Store(lake.uri), load_study(study), Resources(ray=False), skip_failed=False)
    kept = lake.sql("FROM predictions WHERE study = 'without' ORDER BY ALL").fetchall()
    lake.compact(now=True)
    assert lake.at("with").sql("SELECT count(embedding[1]) FROM embeddings_e").fetchall() == [(31 * 5,)]

    lake.remove("c", slides=[GONE])
    assert "reports: with (" in " ".join(lake.removal("c", slides=[GONE], purge=True).effects)
    effects = " ".join(lake.removal("c", patients=[GONE], purge=True).effects)
    for said in ("reports: with (", "snapshots: without (", "), naming (", "also in other"):
        assert said in effects
    for cohort in ("c", "other"):
        lake.remove(cohort, patients=[GONE], purge=True)
    assert traces(lake, GONE.encode(), vectors_of(GONE)[0].tobytes()) == []
    assert lake.sql("FROM predictions ORDER BY ALL").fetchall() == kept
    assert lake.check() == []
    with pytest.raises(InputError, match="erased by a purge"):
        lake.at("without")
    lake.remove(study="without")
    assert not np.any([Store(lake.uri)[table].read().num_rows for table in ("runs", "fits", "predictions", "metrics")])
