import json
import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import lance
import lancedb
import numpy as np
import pyarrow as pa
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import slidelake
from slidelake.data.store.history import former_slides
from slidelake.data.store.store import Store, StoredExtractor
from slidelake.data.store.table import Table
from slidelake.errors import InputError
from tests.store.filling import DIM, METHOD, assert_holds, enter, fill, race, rows_of, stored, vectors_of


def plain_rows(lake):
    return lancedb.connect(lake.uri).open_table("embeddings_e").to_arrow()


@pytest.mark.parametrize(("kind", "writers"), [("threads", 5), ("processes", 2)])
def test_racing_writers_leave_each_slide_whole_and_once(lake, kind, writers):
    spawn = multiprocessing.get_context("spawn")
    worker, barrier = (threading.Thread, threading.Barrier) if kind == "threads" else (spawn.Process, spawn.Barrier)
    gate = barrier(writers)
    running = [worker(target=race, args=(lake.uri, gate, number)) for number in range(writers)]
    for it in running:
        it.start()
    for it in running:
        it.join()
    found = stored(lake)
    assert found.keys() == {"shared_a", "shared_b", *(f"own{number}_a" for number in range(writers))}
    for vectors in found.values():
        assert (vectors == len(vectors) - 1).all()  # all the rows of one writer
    assert len(plain_rows(lake)) == sum(map(len, found.values()))
    assert lake.check() == []


def test_a_commit_planned_on_an_old_version_is_planned_again(lake):
    table = (store := fill(lake.uri, ["p1_a"])).vectors(store.extractor("e"))
    enter(store, ["p2_a"])
    plans = []

    def rival_wins_once(slide_index):
        if not plans:
            fill(lake.uri, {"p2_a": vectors_of("rival", 9)})
        plans.append(("c", "p2_a") in slide_index)
        return True

    table.commit([table.stage([rows_of("p2_a", vectors_of("p2_a"))])], only_if=rival_wins_once)
    assert plans == [False, True]
    assert len(plain_rows(lake)) == 10
    assert_holds(lake, ["p1_a", "p2_a"])


def test_plain_lancedb_sees_only_whole_slides(lake):
    table = (store := fill(lake.uri, ["p1_a", "p2_a"], gathered=True)).vectors(store.extractor("e"))
    table.stage([rows_of("p3_a", vectors_of("p3_a"))])  # its writer dies before the commit
    with ThreadPoolExecutor(1) as thread:
        writing = thread.submit(lambda: [fill(lake.uri, {"p1_a": vectors_of("p1_a", n)}) for n in range(1, 7)])
        while True:
            slides = plain_rows(lake).group_by(["slide", "patches"]).aggregate([([], "count_all")]).to_pydict()
            assert sorted(slides["slide"]) == ["p1_a", "p2_a"]
            assert slides["patches"] == slides["count_all"]
            if writing.done():
                break
        writing.result()
    assert plain_rows(lake).schema.field("embedding").type == pa.list_(pa.float16(), DIM)


SLIDES = st.sampled_from(["p1_a", "p1_b", "p2_a", "p3_a"])
STEP = st.tuples(st.dictionaries(SLIDES, st.integers(1, 4)), st.sets(SLIDES, max_size=2), st.booleans())


@settings(max_examples=6)
@given(st.lists(STEP, min_size=3, max_size=5))
def test_any_series_of_commits_agrees_with_a_dictionary(tmp_path_factory, steps):
    lake = slidelake.open(tmp_path_factory.mktemp("lake"))
    store, expected = fill(lake.uri, ["p1_a"]), {"p1_a": vectors_of("p1_a")}
    enter(store, ["p1_b", "p2_a", "p3_a"])
    table = store.vectors(store.extractor("e"))
    for number, (written, dropped, compact) in enumerate(steps):
        new = {slide: vectors_of(f"{slide}{number}", patches) for slide, patches in written.items()}
        staged = [table.stage([rows_of(*it) for it in new.items()])] if new else []
        table.commit(staged, drop=[("c", slide) for slide in dropped])
        expected = {slide: it for slide, it in expected.items() if slide not in dropped} | new
        if compact:
            lake.compact(now=True)
    assert_holds(lake, expected)
    assert store.contents(store.extractor("e")).current == Store(lake.uri).contents(store.extractor("e")).current


def test_compaction_does_not_bring_back_what_was_replaced_meanwhile(lake):
    store = fill(lake.uri, ["p1_a", "p2_a"])
    before = store.contents(store.extractor("e"))
    fill(lake.uri, newer := {"p1_a": vectors_of("newer", 3)})
    before.table.rewrite(before.dataset, list(before.current.values()))
    assert_holds(lake, newer | {"p2_a": vectors_of("p2_a")})


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (StoredExtractor("my-net", DIM, False, {"method": {"mpp": 1.0, "patch_px": 224}}), "mpp is 0.5, not 1.0"),
        (StoredExtractor("my-net", 16, False, METHOD), "dim is 8, not 16"),
        (StoredExtractor("my-net", DIM, True, METHOD), "imported is False"),
        (StoredExtractor("My.Net", DIM, False, METHOD), "both be embeddings_my_net"),
        (StoredExtractor("", DIM, False, METHOD), "1 to 100 characters"),
    ],
)
def test_a_name_means_one_way_of_making_vectors(lake, other, cause):
    store = Store(lake.uri)
    store.register(first := StoredExtractor("my-net", DIM, False, METHOD))
    with pytest.raises(InputError, match=cause):
        store.register(other)
    assert store.extractors() == {"my-net": first}


def test_of_racing_claims_to_a_name_one_wins(lake):
    with ThreadPoolExecutor(4) as threads:
        claims = [threads.submit(Store(lake.uri).register, StoredExtractor("e", n, True, METHOD)) for n in (1, 2, 3, 4)]
    (winner,) = [dim for dim, claim in enumerate(claims, 1) if not isinstance(claim.exception(), InputError)]
    assert lance.dataset(f"{lake.uri}/embeddings_e.lance").schema.field("embedding").type.list_size == winner


@pytest.mark.parametrize(("metadata", "cause"), [({"slidelake_format": "2"}, "Upgrade"), ({}, "not written by")])
def test_a_newer_or_foreign_table_is_refused(cli, metadata, cause):
    lance.write_dataset(pa.table({"a": [1]}, metadata=metadata), "lake/slides.lance")
    status, _, messages = cli("sql", "FROM slides")
    assert status == 2
    assert cause in messages


@pytest.mark.parametrize("gathered", [False, True])
def test_a_changed_slide_is_hidden_and_then_dropped(lake, gathered):
    enter(fill(lake.uri, ["p1_a", "p2_a"], gathered=gathered), ["p1_a"], revision=7)
    assert_holds(lake, ["p2_a"])
    assert lake.sql("SELECT DISTINCT slide FROM patches WHERE x >= 0").fetchall() == [("p2_a",)]
    lake.compact()
    assert set(plain_rows(lake)["slide"].to_pylist()) == {"p2_a"}


@pytest.mark.parametrize("gathered", [False, True])
def test_vectors_follow_a_slide_to_its_new_patient(lake, gathered):
    enter(fill(lake.uri, ["p1_a", "p2_a"], gathered=gathered), ["p1_a"], patient="p2")
    assert_holds(lake, ["p1_a", "p2_a"])
    np.testing.assert_array_equal(plain_rows(lake)["patient"], ["p2"] * 10)


def test_writers_that_race_to_make_a_table_lose_no_row(tmp_path):
    gate, schema = threading.Barrier(4), pa.schema({"writer": pa.int64()})

    def write(number, writer):
        table = Table(str(tmp_path), f"table{number}", schema)
        gate.wait()
        table.create(table.rows([{"writer": -1}] * (number % 2)))
        table.append(table.rows([{"writer": writer}]))

    with ThreadPoolExecutor(4) as threads:
        for number in range(16):
            list(threads.map(write, [number] * 4, range(4)))
            table = Table(str(tmp_path), f"table{number}", schema)
            assert sorted(table.read()["writer"].to_pylist()) == [-1] * (number % 2) + [0, 1, 2, 3]
            assert table.open().version == 5  # it was made once


def test_writers_that_race_to_change_slides_are_all_on_record(lake):
    slides = [f"p{number}_a" for number in range(4)]
    fill(lake.uri, slides)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda slide: enter(Store(lake.uri), [slide], revision=7), slides))
    assert sorted(state.slide for state in former_slides(Store(lake.uri))) == slides


def test_writers_that_race_to_widen_an_older_table_all_land(tmp_path):
    older = pa.schema({"name": pa.string()})
    newer = older.append(pa.field("score", pa.int32()))
    Table(str(tmp_path), "t", older).append(pa.table({"name": ["old"]}))
    barrier = threading.Barrier(4)

    def write(score):
        table = Table(str(tmp_path), "t", newer)
        assert table.read(["score"]).to_pylist() == [{"score": None}]
        barrier.wait(10)
        table.append(table.rows([{"name": "new", "score": score}]))

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(write, range(4)))
    assert Table(str(tmp_path), "t", newer).read().sort_by("score")["score"].to_pylist() == [0, 1, 2, 3, None]


def test_a_record_keeps_its_keys_order_and_numbers_when_a_model_card_validates_it():
    record = {"later": [1], "method": {"precision": "fp8", "patch_um": 256, "mpp": 1}, "extractor": {"dim": DIM}}
    stored = json.dumps({"name": "e", "dim": DIM, "imported": False, "record": record})
    adapter = pydantic.TypeAdapter(StoredExtractor)
    assert json.dumps(adapter.dump_python(adapter.validate_json(stored), mode="json")) == stored
