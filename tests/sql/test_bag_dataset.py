import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from slidelake.data.store import upkeep
from slidelake.errors import InputError, SlidelakeError
from tests.store.filling import add_labels, fill, vectors_of

PATIENTS = "SELECT cohort, patient, age FROM labels"


@pytest.fixture
def filled(lake, tmp_path):
    fill(lake.uri, ["p1_a", "p1_b", "p2_a"])
    add_labels(lake, tmp_path, "patient,age\np1,50\np2,60\np3,70\n")
    return lake


def test_a_bag_is_a_patients_slides_as_they_were_when_it_was_made(filled, caplog):
    bags = filled.bags("e", PATIENTS)
    assert "Left out 1 patient without vectors" in caplog.text
    filled.remove("c", slides=["p1_a"])
    for copy in (bags, pickle.loads(pickle.dumps(bags))):  # as a spawned worker gets it
        first, second = copy
        np.testing.assert_array_equal(first["features"], np.concatenate([vectors_of("p1_a"), vectors_of("p1_b")]))
        assert (first["age"], second["patient"], first["features"].dtype) == (50, "p2", torch.float32)
        assert first["positions"][:, 0].tolist() == [0] * 5 + [1] * 5


def test_bags_outlive_removal_and_compaction_and_then_free_their_space(filled):
    bags = filled.bags("e", PATIENTS)
    filled.remove("c", slides=["p2_a"])
    filled.compact(now=True)
    for copy in (bags, pickle.loads(pickle.dumps(bags))):
        np.testing.assert_array_equal(copy[1]["features"], vectors_of("p2_a"))
    del bags, copy
    filled.compact(now=True)
    assert len(list(Path(filled.uri, "embeddings_e.lance", "data").iterdir())) == 1


def test_bags_whose_lease_has_expired_follow_the_slides_that_are_left(filled, monkeypatch):
    monkeypatch.setattr(upkeep, "LEASE_S", -1)
    bags = filled.bags("e", PATIENTS)
    filled.remove("c", slides=["p1_a"])
    filled.compact(now=True)
    for copy in (bags, pickle.loads(pickle.dumps(bags))):
        np.testing.assert_array_equal(copy[1]["features"], vectors_of("p2_a"))
        with pytest.raises(SlidelakeError, match="p1_a has been removed"):
            copy[0]


def test_a_purge_does_not_wait_for_bags(filled):
    bags = filled.bags("e", PATIENTS)
    filled.remove("c", patients=["p2"], purge=True)
    assert len(bags[0]["features"]) == 10
    with pytest.raises(SlidelakeError, match="p2_a has been removed"):
        bags[1]


def test_sampled_bags_batch(filled):
    (batch,) = DataLoader(filled.bags("e", PATIENTS, patches="patch > 0", bag_size=3), batch_size=2)
    assert batch["features"].shape == (2, 3, 8)
    assert batch["age"].tolist() == [50, 60]
    assert len({*map(tuple, batch["features"][1].tolist())} & {*map(tuple, vectors_of("p2_a")[1:].tolist())}) == 3


def test_collate_fn_pads_bags_of_different_lengths(filled):
    patients = "SELECT cohort, patient, age, 1.5 AS dose, nullif(age, 60) AS partly_known FROM labels"
    bags = filled.bags("e", patients)
    collate_fn = pickle.loads(pickle.dumps(bags.collate_fn))  # as a spawned worker gets it
    (batch,) = DataLoader(bags, batch_size=2, collate_fn=collate_fn)
    assert batch["mask"].tolist() == [[True] * 10, [True] * 5 + [False] * 5]
    for name in ("features", "positions"):
        assert torch.equal(batch[name][batch["mask"]], torch.cat([bag[name] for bag in bags]))
        assert not batch[name][~batch["mask"]].any()
    assert (batch["age"].tolist(), batch["dose"].dtype) == ([50, 60], torch.float32)
    assert (batch["patient"], batch["partly_known"]) == (["p1", "p2"], [50, None])
    assert collate_fn([bags[0]])["partly_known"] == [50]  # a column has one type in every batch


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_is_refused_before_it_can_hang(filled):
    loader = DataLoader(filled.bags("e", PATIENTS), num_workers=1, multiprocessing_context="fork", timeout=30)
    batches = iter(loader)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="spawn"):
            next(batches)
    assert next(batches, None) is None  # which ends the worker


@pytest.mark.parametrize(("patients", "cause"), [("SELECT age FROM labels", "cohort and"), ("FROM slides", "several")])
def test_a_wrong_query_is_refused(filled, patients, cause):
    with pytest.raises(InputError, match=cause):
        filled.bags("e", patients)
