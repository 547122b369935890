import os
import shutil
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

from slidelake.data.store import search, upkeep
from slidelake.data.store.purged import Purged
from slidelake.data.store.store import Store
from slidelake.data.store.user_tables import read_user_tables
from slidelake.data.store.vectors import VectorTable
from slidelake.errors import InputError, SlidelakeError
from slidelake.runtime.connection import Resources
from slidelake.workflows.study.run_study import run_study
from slidelake.workflows.study.study_file import load_study
from tests.store.filling import add_labels, assert_holds, enter, fill, rows_of, vectors_of, write_h5

GONE = "WITHDRAWN7"


def traces(lake, *needles):
    files = [file for file in Path(lake.uri).rglob("*") if file.is_file()]
    return sorted(str(file) for file in files if any(needle in file.read_bytes() for needle in needles))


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
    assert [labels.rows["patient"].to_pylist() for labels in read_user_tables(store, "labels")] == [["p1"]]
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


def train(lake, name, where=""):
    query = f"SELECT cohort, patient, y AS target FROM labels {where}"
    study = {"name": name, "patients": query, "task": "regression", "folds": 2, "resamples": 100}
    study["grid"] = {"extractor": "e", "model": "linear"}
    run_study(Store(lake.uri), load_study(study), Resources(ray=False), skip_failed=False)


def test_a_purge_finds_runs_and_labels_under_earlier_names_when_no_version_shows_them(lake, tmp_path):
    others = [f"p{number}" for number in range(12)]
    for name in [*others, "FIRST", "spare"]:
        write_h5(tmp_path / "in" / f"{name}_a.h5", features=vectors_of(name))
    lake.import_features("c", tmp_path / "in", extractor="e", patient_regex="[^_]+")
    add_labels(lake, tmp_path, "patient,y\n" + "".join(f"{name},{y}\n" for y, name in enumerate([*others, "FIRST"])))
    train(lake, "early")
    for name in ("SECOND", GONE):
        enter(Store(lake.uri), ["FIRST_a"], patient=name)
    lake.remove("c", patients=["spare"], purge=True)  # which takes the run's snapshot, and all earlier versions
    assert lake.sql("SELECT study FROM runs").fetchall() == [("early",)]

    removal = lake.removal("c", patients=[GONE], purge=True)
    assert "Erase FIRST, SECOND too" in " ".join(removal.effects)
    removal.carry_out()
    assert traces(lake, b"FIRST", b"SECOND", GONE.encode()) == []
    assert lake.sql("SELECT (SELECT count(*) FROM runs), count(*) FROM labels").fetchall() == [(0, 12)]


def test_a_purge_spares_a_patient_who_had_the_slide_by_mistake(lake, tmp_path):
    store = fill(lake.uri, ["p1_a", "p2_a", "p3_a", "p3_b"])
    add_labels(lake, tmp_path, "patient,age\np1,50\np2,60\np3,70\n")
    for slide, patient in [("p1_a", "p2"), ("p2_a", "p1"), ("p3_a", "p1"), ("p3_b", "p2")]:  # a swap, and a split
        enter(store, [slide], patient=patient)
    removal = lake.removal("c", patients=["p1"], purge=True)
    assert "Keep the slides that passed from p1 to p2" in " ".join(removal.effects)
    removal.carry_out()
    assert_holds(lake, ["p1_a", "p3_b"])
    assert lake.sql("SELECT patient FROM labels ORDER BY ALL").fetchall() == [("p2",), ("p3",)]


def labelled(lake):
    return sorted(patient for (patient,) in lake.sql("SELECT patient FROM labels").fetchall())


@pytest.mark.parametrize("slides", [["other_a"], ["other_a", f"{GONE}_a"]])
def test_a_purge_spares_a_patient_whose_only_slide_was_reassigned(lake, tmp_path, slides):
    store = fill(lake.uri, ["p1_a", *slides])
    add_labels(lake, tmp_path, f"patient,age\nother,50\n{GONE},60\n")
    enter(store, ["other_a"], patient=GONE)
    removal = lake.removal("c", patients=[GONE], purge=True)
    assert f"Keep other, who had a slide of {GONE}" in " ".join(removal.effects)
    removal.carry_out()
    assert (labelled(lake), traces(lake, GONE.encode())) == (["other"], [])
    assert not Purged(store, "c").has_slide("other_b", "other")


def test_a_purge_spares_a_removed_patient_after_a_swap_was_corrected(lake):
    store = fill(lake.uri, ["p1_a", "p2_a", "p3_a"])
    for first, second in [("p2", "p1"), ("p1", "p2")]:
        enter(store, ["p1_a"], patient=first)
        enter(store, ["p2_a"], patient=second)
    lake.remove("c", patients=["p2"])
    lake.remove("c", patients=["p1"], purge=True)
    assert not Purged(store, "c").has_slide("p2_a", "p2")


@pytest.mark.parametrize(("answer", "left"), [("--keep", ["other", "p1"]), ("--patient", ["p1"])])
@pytest.mark.parametrize("slide", ["other_a", "other"])
def test_a_purge_asks_whether_two_names_are_one_person_if_it_cannot_tell(lake, cli, tmp_path, slide, answer, left):
    store = fill(lake.uri, ["p1_a", slide, f"{GONE}_a"])
    add_labels(lake, tmp_path, "patient,age\nother,50\np1,60\n" + f"{GONE},70\n" * (slide == "other"))
    enter(store, [slide], patient=GONE)
    purge, before = ["remove", "c", "--patient", GONE, "--purge", "--yes"], traces(lake, b"")
    status, _, messages = cli(*purge)
    assert (status, "add --keep other" in messages, traces(lake, b"")) == (2, True, before)
    assert cli(*purge, "--keep", "othr").status == 2
    for _ in range(2):
        assert cli(*purge, answer, "other").status == 0
        assert labelled(lake) == left


def test_a_patient_who_seems_only_renamed_can_be_kept(lake, tmp_path):
    store = fill(lake.uri, ["p1_a", "other_a"])
    add_labels(lake, tmp_path, "patient,age\nother,50\n")
    enter(store, ["other_a"], patient=GONE)
    lake.remove("c", patients=[GONE], purge=True, keep=["other"])
    lake.remove("c", patients=[GONE], purge=True)
    assert labelled(lake) == ["other"]


def test_a_removal_never_takes_a_patient_whose_name_is_alike(lake):
    store = fill(lake.uri, ["ab_1", "AB_2", "cd_1", "CD_2", "1_a"])
    for _ in range(2):
        lake.remove("c", patients=["ab", "1"], purge=True)
    lake.remove("c", patients=["cd"])
    with pytest.raises(InputError, match="There is no patient 'cd'"):
        lake.remove("c", patients=["cd"])
    assert_holds(lake, ["AB_2", "CD_2"])
    assert list(filter(Purged(store, "c").has_identifier, ["ab", "AB", "1", "1.5"])) == ["ab", "1"]
    assert lake.check() == []


def test_a_purge_finds_a_name_with_quotes_in_a_query(lake, tmp_path):
    name, others = "O'Neil\"7", [f"p{number}" for number in range(12)]
    for patient in [*others, name]:
        write_h5(tmp_path / "in" / f"{patient}.h5", features=vectors_of(patient))
    lake.import_features("c", tmp_path / "in", extractor="e")
    add_labels(lake, tmp_path, "patient,y\n" + "".join(f"{patient},{y}\n" for y, patient in enumerate(others)))
    train(lake, "naming", "WHERE patient <> 'O''Neil\"7'")
    lake.remove("c", patients=[name], purge=True)
    assert traces(lake, b"Neil") == []


@pytest.mark.parametrize("purge", [False, True])
def test_a_slide_that_is_reassigned_while_the_user_reads_the_plan_is_not_removed(lake, purge):
    store = fill(lake.uri, ["p1_a", "p1_b"])
    removal = lake.removal("c", patients=["p1"], purge=purge)
    enter(store, ["p1_b"], patient="p2")
    with pytest.raises(SlidelakeError, match="has changed"):
        removal.carry_out()
    assert_holds(lake, ["p1_a", "p1_b"])


def test_a_purge_that_loses_its_rewrite_to_another_job_does_not_claim_success(lake, monkeypatch):
    store, stage = fill(lake.uri, ["p1_a", "p2_a", f"{GONE}_a"], gathered=True), VectorTable.stage

    def stage_and_lose(table, slides):
        store.vectors(store.extractor("e")).commit(drop=[("c", "p2_a")])
        return stage(table, slides)

    with monkeypatch.context() as patched:
        patched.setattr(VectorTable, "stage", stage_and_lose)
        with pytest.raises(SlidelakeError, match="Another job"):
            lake.remove("c", patients=[GONE], purge=True)
    lake.remove("c", patients=[GONE], purge=True)
    assert traces(lake, GONE.encode()) == []


def test_a_slide_is_known_by_its_content_and_not_by_a_name_that_is_used_again(lake, tmp_path):
    store = fill(lake.uri, ["p1_a"])
    add_labels(lake, tmp_path, "patient,age\nother,50\nFIRST,60\n")
    for slide, patient, digest in [("HE", "other", "x"), ("FIRST_a", "FIRST", "y")]:
        enter(store, [slide], patient=patient, digest=digest)
        lake.remove("c", slides=[slide])
    enter(store, ["HE"], patient=GONE, digest="y")
    lake.remove("c", patients=[GONE], purge=True)
    assert lake.sql("SELECT patient FROM labels").fetchall() == [("other",)]
    assert traces(lake, b"FIRST") == []


@pytest.mark.parametrize("what", [{"patients": ["p1"]}, {"slides": ["SCAN9"]}])
def test_a_purge_finds_labels_keyed_by_a_removed_slide(lake, tmp_path, what):
    enter(fill(lake.uri, ["p1_a", "p2_a"]), ["SCAN9"], patient="p1")
    add_labels(lake, tmp_path, "slide,grade\nSCAN9.svs,1\np2_a,3\n")
    lake.remove("c", slides=["SCAN9"])
    lake.compact(now=True)
    lake.remove("c", **what, purge=True)
    assert lake.sql("SELECT patient, grade FROM labels").fetchall() == [("p2", 3)]
    assert traces(lake, b"SCAN9") == []


@pytest.mark.parametrize(
    "arguments",
    [["c", "--patient", "p11"], ["c", "--patient", "p1_a"], ["c", "--slide", "p1_z"], ["x"], ["x", "--patient", "p1"]],
)
def test_a_mistyped_purge_is_refused_and_changes_no_file(lake, cli, arguments):
    store = fill(lake.uri, ["p1_a", "p2_a"])
    store.keep(store.snapshot())
    before = traces(lake, b"")
    status, _, messages = cli("remove", *arguments, "--purge", "--yes")
    assert (status, "There is no" in messages, "Removed" in messages) == (2, True, False)
    assert traces(lake, b"") == before


def test_a_patient_who_is_only_in_an_earlier_version_of_a_table_can_be_purged(lake, tmp_path):
    fill(lake.uri, ["p1_a"])
    add_labels(lake, tmp_path, f"patient,age\np1,50\n{GONE},60\n")
    lake.remove("c", labels="labels.csv")
    assert traces(lake, GONE.encode())
    lake.remove("c", patients=[GONE], purge=True)
    assert traces(lake, GONE.encode()) == []


@pytest.mark.parametrize("step", ["repack", "forget_versions"])
def test_an_interrupted_purge_is_finished_by_running_it_again(lake, monkeypatch, step):
    enter(fill(lake.uri, ["p1_a", "FIRST_a"], gathered=True), ["FIRST_a"], patient=GONE)
    with monkeypatch.context() as patched:
        patched.setattr(upkeep, step, Mock(side_effect=KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            lake.remove("c", patients=[GONE], purge=True)
    lake.remove("c", patients=[GONE], purge=True)
    assert traces(lake, b"FIRST", GONE.encode()) == []
    assert_holds(lake, ["p1_a"])


def test_a_purge_that_was_killed_between_deleting_versions_and_their_files_is_finished(lake):
    enter(fill(lake.uri, ["p1_a", "FIRST_a"]), ["FIRST_a"], patient=GONE)
    files = {file: Path(file).read_bytes() for file in traces(lake, b"FIRST") if not file.endswith(".manifest")}
    lake.remove("c", patients=[GONE], purge=True)
    for file, content in files.items():
        Path(file).write_bytes(content)
    lake.remove("c", patients=[GONE], purge=True)
    assert traces(lake, b"FIRST", GONE.encode()) == []


def test_the_purged_are_kept_out_of_their_cohort_until_they_are_readmitted(lake, cli):
    store = fill(lake.uri, ["p1_a", "p2_a", "p3_a", "p3_b"])
    enter(store, ["p1_a"], patient="renamed")
    lake.remove("c", patients=["renamed", "p2"], slides=["p3_b"], purge=True)

    def kept_out(cohort="c"):
        names = ["P1", "p1_a.svs", "renamed", "p2", "p3", "p3_a", "p3_b"]
        return list(filter(Purged(store, cohort).has_identifier, names))

    assert kept_out() == ["P1", "p1_a.svs", "renamed", "p2", "p3_b"]
    assert kept_out("other") == []
    for wrong in (["x"], ["c", "--patient", "p3"], ["c", "--patient", ""]):
        assert cli("readmit", *wrong).status == 2
    assert cli("readmit", "c", "--patient", "renamed").status == 0
    assert kept_out() == ["p2", "p3_b"]
    lake.readmit("c")
    assert kept_out() == []


@pytest.mark.parametrize("folder", ["/scans/", "D:\\scans\\"])
def test_a_table_that_names_a_purged_slide_by_its_path_does_not_bring_it_back(lake, tmp_path, folder):
    enter(fill(lake.uri, ["p1_a", "p2_a"]), ["SCAN9"], patient="p1")
    lake.remove("c", slides=["SCAN9"], purge=True)
    add_labels(lake, tmp_path, f"slide,grade\n{folder}SCAN9.svs,1\n{folder}p2_a.svs,3\n")
    assert lake.sql("SELECT patient, grade FROM labels").fetchall() == [("p2", 3)]
    assert traces(lake, b"SCAN9") == []
