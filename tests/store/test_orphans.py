"""Tables that were restored from backups of different ages."""

import shutil
from pathlib import Path

import lance
import pytest

import slidelake
from slidelake.errors import InputError
from tests.store.filling import add_labels, assert_holds, enter, fill, rows_of, vectors_of, write_h5


def back_up(lake, table):
    """Returns a function that restores the table, and opens the lake anew."""
    folder = Path(lake.uri, f"{table}.lance")
    backup = shutil.copytree(folder, Path(lake.uri).parent / "backup")

    def restore():
        shutil.rmtree(folder)
        shutil.copytree(backup, folder)
        return slidelake.open(lake.uri, ray=False)

    return restore


def stored_slides(lake):
    return set(lance.dataset(f"{lake.uri}/embeddings_e.lance").to_table(["slide"])["slide"].to_pylist())


def test_newer_slides_vectors_are_kept_reported_and_recovered(lake, cli, tmp_path):
    fill(lake.uri, ["p1_a"])
    restore = back_up(lake, "slides")
    enter(fill(lake.uri, ["p2_a"]), ["p2_a"], patient="renamed")
    normal = "TCGA-AA-0001-11A-01-TS1"
    lake.import_features("d", write_h5(tmp_path / f"{normal}.h5", features=vectors_of(normal)), extractor="f")
    lake = restore()

    assert "Kept the e vectors of 1 slide" in cli("compact", "--now").err
    status, _, messages = cli("check")
    assert status == 1
    assert "1 slide in c are orphans (p2_a)" in messages
    assert "slidelake recover" in messages
    assert "Recovered 2 slides" in cli("recover").err
    assert lake.check() == []
    assert_holds(lake, ["p1_a", "p2_a"])
    assert_holds(lake, [normal], "f")
    found = lake.sql("SELECT patient, sample_type FROM slides WHERE slide <> 'p1_a' ORDER BY cohort").fetchall()
    assert found == [("renamed", None), ("TCGA-AA-0001", "normal")]
    assert lake.recover() == 0


def test_the_vectors_of_a_newer_revision_are_kept_until_it_is_added_again(lake):
    store = fill(lake.uri, ["p1_a"])
    restore = back_up(lake, "slides")
    for revision in (7, 8, 7):  # so that it has been replaced once, and has come back
        enter(store, ["p1_a"], revision=revision)
    table = store.vectors(store.extractor("e"))
    table.commit([table.stage([rows_of("p1_a", newer := vectors_of("newer"), revision=7)])])
    lake = restore()
    lake.compact(now=True)
    (problem,) = lake.check()
    assert "another file or scale" in problem
    enter(lake._store, ["p1_a"], revision=7)
    assert_holds(lake, {"p1_a": newer})


@pytest.mark.parametrize("what", [{"slides": ["p2_a"]}, {"patients": ["p2"]}, {"patients": ["p2"], "purge": True}])
def test_orphans_can_be_removed(lake, what):
    fill(lake.uri, ["p1_a"])
    restore = back_up(lake, "slides")
    fill(lake.uri, ["p2_a"])
    (lake := restore()).remove("c", **what)
    assert stored_slides(lake) == {"p1_a"}
    assert lake.check() == []


def test_recovery_does_not_bring_back_a_purged_patient(lake):
    fill(lake.uri, ["p1_a", "p2_a"])
    restore = back_up(lake, "embeddings_e")
    lake.remove("c", patients=["p2"], purge=True)
    lake = restore()
    assert lake.recover() == 0
    lake.remove("c", patients=["p2"], purge=True)
    assert stored_slides(lake) == {"p1_a"}


@pytest.mark.parametrize("table", ["slides", "sheets", "embeddings_e"])
def test_a_backup_that_brings_back_a_purged_patient_is_reported(lake, tmp_path, table):
    fill(lake.uri, ["p1_a", "p2_a"])
    add_labels(lake, tmp_path, "patient,age\np1,50\np2,60\n")
    restore = back_up(lake, table)
    lake.remove("c", patients=["p2"], purge=True)
    lake = restore()
    assert "c still holds what was purged (patient p2" in lake.check()[-1]
    counts = lake.import_features("c", write_h5(tmp_path / "p2_a.h5", features=vectors_of("p2_a")), extractor="f")
    assert counts["purged"] == 1
    lake.remove("c", patients=["p2"], purge=True)
    assert lake.check() == []


def test_a_backup_that_undoes_a_correction_of_the_patient_is_reported(lake):
    store = fill(lake.uri, ["p1_a"])
    restore = back_up(lake, "slides")
    enter(store, ["p1_a"], patient="p2")
    (problem,) = (lake := restore()).check()
    assert "p1_a is p1's, and not p2's" in problem
    lake.compact()
    assert_holds(lake, ["p1_a"])


def test_vectors_that_no_extractor_describes_are_reported_and_never_mixed_with_others(lake):
    fill(lake.uri, ["p1_a"])
    restore = back_up(lake, "extractors")
    fill(lake.uri, ["p1_a"], extractor="f")
    lake = restore()
    (problem,) = lake.check()
    assert "embeddings_f.lance holds vectors" in problem
    with pytest.raises(InputError, match=r"Restore the extractors\.lance"):
        fill(lake.uri, ["p2_a"], extractor="f")
    with pytest.raises(InputError, match="A purge could miss"):
        lake.remove("c", patients=["p1"], purge=True)
