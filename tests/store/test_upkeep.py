import shutil
from pathlib import Path

import lance
import numpy as np
import pyarrow as pa
import pytest

import slidelake
from slidelake.data.store.store import Store
from slidelake.errors import InputError, SlidelakeError
from tests.store.filling import add_labels, assert_holds, fill, vectors_of

SLIDES = ["p1_a", "p1_b", "p2_a"]


def data_files(lake, table="embeddings_e"):
    return sorted(Path(lake.uri, f"{table}.lance", "data").iterdir())


def file_of(lake, slide):
    return next(file for file in data_files(lake) if vectors_of(slide).tobytes() in file.read_bytes())


def test_compaction_gathers_fragments_but_spares_running_queries(lake):
    fill(lake.uri, SLIDES)
    running = lake.sql("SELECT count(*) FROM patches WHERE x >= 0")
    lake.compact()
    assert running.fetchall() == [(15,)]
    assert lake.compact(now=True) > 0
    assert len(data_files(lake)) == 1
    assert_holds(lake, SLIDES)
    assert lake.check() == []


def test_a_kept_snapshot_outlives_changes_and_compaction(lake, tmp_path):
    store = fill(lake.uri, SLIDES)
    add_labels(lake, tmp_path, "patient,age\np1,50\n")
    store.keep(snapshot := store.snapshot())
    record = '{"snapshot": %s}' % str(snapshot).replace("'", '"')  # noqa: UP031
    store["runs"].append(store["runs"].rows([{"run": "r", "study": "s", "time": 0, "record": record}]))
    lake.remove("c", patients=["p1"])
    fill(lake.uri, {"p2_a": vectors_of("other")})
    lake.compact(now=True)
    assert_holds(lake.at("s"), SLIDES)
    assert lake.at("s").sql("SELECT age FROM labels").fetchall() == [(50,)]
    with pytest.raises(InputError, match="snapshot cannot be changed"):
        lake.at("s").remove("c")


def test_a_name_given_anew_is_a_new_table_to_open_lakes_and_snapshots(lake):
    store = fill(lake.uri, SLIDES)
    store.keep(snapshot := store.snapshot())
    assert_holds(lake, SLIDES)
    slidelake.open(lake.uri).remove(extractor="e")
    fill(lake.uri, again := {slide: vectors_of(slide + "again") for slide in reversed(SLIDES)})
    assert_holds(lake, again)
    assert Store(lake.uri).kept(snapshot).extractors() == {}


def flip_a_bit(lake):
    content = bytearray((file := file_of(lake, "p1_b")).read_bytes())
    content[content.index(vectors_of("p1_b").tobytes()) + 4] ^= 1
    file.write_bytes(content)


def cut_short(file):
    file.write_bytes(file.read_bytes()[:100])


DAMAGE = {
    "p1_b in c have changed": flip_a_bit,
    "p1_b in c cannot be read": lambda lake: cut_short(file_of(lake, "p1_b")),
    "p2_a in c cannot be read": lambda lake: file_of(lake, "p2_a").unlink(),
    "are not whole": lambda lake: lance.dataset(f"{lake.uri}/embeddings_e.lance").delete("patch = 2"),
    "its table is missing": lambda lake: shutil.rmtree(f"{lake.uri}/embeddings_e.lance"),
    "slides.lance is damaged": lambda lake: cut_short(*data_files(lake, "slides")),
}


@pytest.mark.parametrize("finding", DAMAGE)
def test_check_finds_damage(lake, cli, finding):
    fill(lake.uri, SLIDES)
    assert cli("check").status == 0
    DAMAGE[finding](lake)
    status, _, messages = cli("check")
    assert status == 1
    assert finding in messages


def test_damaged_vectors_are_not_copied_and_can_be_removed(lake):
    fill(lake.uri, SLIDES)
    flip_a_bit(lake)
    with pytest.raises(SlidelakeError, match="p1_b in c are damaged"):
        lake.compact()
    file_of(lake, "p2_a").unlink()
    lake.remove("c", slides=["p1_b", "p2_a"], extractor="e")
    assert lake.check() == []
    assert_holds(lake, ["p1_a"])


def test_a_file_that_cannot_be_read_is_an_error_that_names_its_table(lake):
    fill(lake.uri, SLIDES)
    file_of(lake, "p2_a").unlink()
    with pytest.raises(OSError, match=r"embeddings_e\.lance cannot be read"):
        lake.compact()


def test_status(lake, cli, tmp_path):
    assert cli("status").status == 2
    fill(lake.uri, {"p1_a": np.ones((1234, 2), np.float16)})
    add_labels(lake, tmp_path, "patient,age\np1,50\n")
    lines = [line.split() for line in cli("status").out.splitlines()]
    assert ["c", "labels.csv"] in lines
    assert ["c", "e", "1", "0", "0", "1234", "0"] in lines


def test_ctrl_c_during_a_read_is_not_called_damage(tmp_path):
    def interrupted():
        raise pa.ArrowInvalid("External error: KeyboardInterrupt")

    with pytest.raises(KeyboardInterrupt):
        Store(str(tmp_path))["slides"].reading(interrupted)
