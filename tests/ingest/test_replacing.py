"""A source replaces only what came from it."""

import dataclasses

import numpy as np
import pytest

from slidelake.data.ingest.slide_table import read_slides
from slidelake.data.store.store import Store
from slidelake.data.store.user_tables import put_user_table, read_user_tables
from slidelake.errors import InputError, PartlyFailedError
from tests.slides.pictures import small_slide
from tests.store.filling import add_labels, assert_holds, vectors_of, write_h5


def tables(lake):
    return {table.source: table.rows.to_pydict() for table in read_user_tables(Store(lake.uri), "labels")}


@pytest.fixture
def attach(lake, tmp_path):
    def attach(folder, text, **options):
        (tmp_path / folder).mkdir(exist_ok=True)
        add_labels(lake, tmp_path / folder, text, file="clinical.tsv", **options)

    return attach


def test_a_table_from_another_folder_is_kept_beside_its_namesake(lake, attach, caplog):
    attach("luad", "patient\tage\na\t50\n")
    attach("lusc", "patient\tage\nb\t60\nc\t70\n")
    assert "kept beside it, as lusc/clinical.tsv" in caplog.text
    attach("lusc", "patient\tage\tsex\nb\t61\tf\n")
    assert "1 row gone (c); 1 column added (sex); 1 column with other values (age)" in caplog.text
    attach("moved", "patient\tage\na\t50\n")
    attach("moved", "patient\tage\na\t51\n")
    assert tables(lake) == {
        "clinical.tsv": {"patient": ["a"], "age": [51]},
        "lusc/clinical.tsv": {"patient": ["b"], "age": [61], "sex": ["f"]},
    }


def test_a_table_added_again_keeps_its_say_in_spelling(lake, attach):
    attach("first", "patient\tstage\na\tStage IIB\n")
    attach("second", "patient\tstage\na\tSTAGE IIB\n")
    attach("first", "patient\tstage\na\tStage IIB\nb\tStage I\n")
    assert lake.sql("SELECT stage FROM labels WHERE patient = 'a'").fetchall() == [("Stage IIB",)]


def test_the_command_passes_on_its_encoding_and_overruling(lake, cli, tmp_path):
    add_labels(lake, tmp_path, "patient,site\na,unknown site\n")
    (tmp_path / "review.csv").write_text("patient,site\na,乳房\n", encoding="shift_jis")
    assert cli("add-labels", "c", "review.csv", "--encoding", "shift_jis", "--overrule").status == 0
    assert lake.sql("SELECT site FROM labels").fetchall() == [("乳房",)]


def test_a_table_is_replaced_from_another_folder_when_asked(lake, attach):
    attach("first", "patient\tage\na\t50\n")
    attach("second", "patient\tage\na\t51\n")
    attach("second", "patient\tage\na\t51\n", replace=True)
    assert tables(lake) == {"clinical.tsv": {"patient": ["a"], "age": [51]}}


def test_a_table_of_unknown_origin_yields_only_to_one_that_has_all_its_rows(lake, attach):
    attach("first", "patient\tage\na\t50\n")
    (table,) = read_user_tables(store := Store(lake.uri), "labels")
    put_user_table(store, dataclasses.replace(table, origin=None, keyed_by=None), [table.source])
    attach("other", "patient\tage\nb\t60\n")
    attach("first", "patient\tage\na\t51\nc\t70\n")
    assert {name: rows["age"] for name, rows in tables(lake).items()} == {
        "clinical.tsv": [51, 70],
        "other/clinical.tsv": [60],
    }


def test_a_table_is_not_stored_if_the_command_fails(lake, attach, monkeypatch):
    def fail(*_):
        raise MemoryError

    attach("first", "patient\tage\na\t50\n")
    monkeypatch.setattr("slidelake.data.ingest.add_labels.report_merge", fail)
    with pytest.raises(MemoryError):
        attach("first", "patient\tage\na\t51\n")
    assert tables(lake) == {"clinical.tsv": {"patient": ["a"], "age": [50]}}


def test_other_vectors_of_a_known_name_come_only_from_the_same_folder(lake, tmp_path, caplog):
    first, second, third = map(vectors_of, "abc")

    def bring(folder, vectors, **options):
        file = write_h5(tmp_path / folder / "HE.h5", features=vectors, coords=np.ones((5, 2)))
        return lake.import_features("c", file, extractor="e", **options)

    bring("P1", first)
    with pytest.raises(InputError, match=r"has other vectors.*--replace"):
        bring("P2", second)
    assert_holds(lake, {"HE": first})
    assert bring("moved", first) == {"there already": 1}
    assert bring("moved again", first, mpp=0.5) == {"imported": 1}
    bring("moved again", second)
    assert "Replaced the earlier vectors of 1 slide: HE" in caplog.text
    bring("P2", third, replace=True)
    assert_holds(lake, {"HE": third})


def test_another_patients_slide_does_not_take_the_place_of_one_that_is_gone(lake, tmp_path):
    lake.add_slides("c", first := small_slide(tmp_path / "P1" / "HE.svs"))
    before = read_slides(Store(lake.uri), "c")
    first.unlink()
    with pytest.raises(InputError, match=r"has the same name.*--replace"):
        lake.add_slides("c", second := small_slide(tmp_path / "P2" / "HE.svs", seed=1))
    assert read_slides(Store(lake.uri), "c") == before
    small_slide(tmp_path / "P3" / "HE.svs", seed=2)
    with pytest.raises(PartlyFailedError, match=r"P3/HE\.svs: another slide"):
        lake.add_slides("c", tmp_path, replace=True)
    assert lake.sql("SELECT uri FROM slides").fetchall() == [(str(second),)]


def test_a_slide_moved_over_another_is_refused_but_swapped_names_are_followed(lake, tmp_path):
    a, b = (small_slide(tmp_path / "slides" / f"{name}.svs", seed=seed) for seed, name in enumerate("ab"))
    lake.add_slides("c", a.parent)
    spare = b.rename(tmp_path / "spare")
    a.rename(b)
    with pytest.raises(InputError, match="now holds the slide a"):
        lake.add_slides("c", a.parent)
    spare.rename(a)
    assert lake.add_slides("c", a.parent) == {"changed (to be embedded again)": 2}
