import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from slidelake.errors import InputError
from slidelake.training.splits import Splitter, link


@given(st.integers(0, 1000), st.integers(2, 5), st.booleans())
def test_no_group_is_on_two_sides_and_everyone_is_tested_once(seed, folds, grouped):
    random = np.random.default_rng(seed)
    groups = random.permutation(60) % 20 if grouped else np.arange(60)
    splits = Splitter(random.integers(3, size=60), groups, 0.25).folds(folds, seed)
    assert sorted(np.concatenate([split.test for split in splits])) == list(range(60))
    for split in splits:
        parts = split.train, split.validation, split.test
        assert all(map(len, parts))
        assert sum(map(len, parts)) == 60
        assert sum(len(set(groups[part])) for part in parts) == len(set(groups))


def test_folds_share_a_rare_class_evenly():
    strata = np.arange(100) < 10
    for split in Splitter(strata, np.arange(100), 0.25).folds(5, seed=3):
        assert [strata[part].sum() for part in (split.train, split.validation, split.test)] == [6, 2, 2]


def test_a_holdout_keeps_its_ratios():
    (split,) = Splitter(np.zeros(200, int), np.arange(200), 0.25).holdout((8, 1, 1), seed=0)
    assert [len(part) for part in (split.train, split.validation, split.test)] == [160, 20, 20]


@pytest.mark.parametrize("seed", range(3))
def test_a_holdout_in_percent_keeps_its_ratios_and_its_share_of_positives(seed):
    positive = np.arange(150) < 50
    (split,) = Splitter(positive, np.arange(150), 0.25).holdout((70, 15, 15), seed)
    parts = split.train, split.validation, split.test
    np.testing.assert_allclose([len(part) for part in parts], [105, 22.5, 22.5], atol=1)
    np.testing.assert_allclose([positive[part].sum() for part in parts], [35, 7.5, 7.5], atol=1)


@given(st.integers(0, 1000), st.integers(3, 20), st.tuples(*[st.integers(1, 80)] * 3))
def test_every_part_of_a_holdout_has_both_classes(seed, positives, ratios):
    positive = np.arange(60) < positives
    (split,) = Splitter(positive, np.arange(60), 0.25).holdout(ratios, seed)
    parts = split.train, split.validation, split.test
    assert sorted(np.concatenate(parts)) == list(range(60))
    assert [set(positive[part]) for part in parts] == [{False, True}] * 3


def test_each_seed_deals_the_groups_anew_and_evenly():
    random = np.random.default_rng(0)
    sites = np.repeat(np.arange(30), np.arange(30) + 5)
    positive = random.random(len(sites)) < 0.2
    seen = set()
    for seed in range(5):
        tests = [split.test for split in Splitter(positive, sites, 0.25).folds(5, seed)]
        seen.add(frozenset(frozenset(sites[test]) for test in tests))
        np.testing.assert_allclose([len(test) for test in tests], len(sites) / 5, rtol=0.1)
        np.testing.assert_allclose([positive[test].mean() for test in tests], positive.mean(), atol=0.04)
    assert len(seen) == 5


@given(st.integers(0, 1000), st.lists(st.integers(1, 200), min_size=3, max_size=6))
def test_no_part_is_empty_however_uneven_the_groups(seed, sizes):
    groups = np.repeat(np.arange(len(sizes)), sizes)
    (split,) = Splitter(np.arange(len(groups)) % 2, groups, 0.25).holdout((98, 1, 1), seed)
    assert all(map(len, (split.train, split.validation, split.test)))


def test_a_given_split_is_followed():
    splitter = Splitter(np.zeros(12, int), np.arange(12), 0.25)
    (split,) = splitter.given(["Train"] * 8 + ["val"] * 2 + ["TEST"] * 2, seed=0)
    assert (split.validation.tolist(), split.test.tolist()) == ([8, 9], [10, 11])
    folds = splitter.given([str(10 - number // 4) for number in range(12)], seed=0)
    assert [split.test[0] for split in folds] == [8, 4, 0]


@pytest.mark.parametrize(
    ("values", "message"),
    [(["train", "test", "train", "test"], "on two sides"), (["train", "train", "holdout", "test"], "holdout")],
)
def test_a_given_split_that_leaks_or_is_unclear_is_refused(values, message):
    with pytest.raises(InputError, match=message):
        Splitter(np.zeros(4, int), np.array([0, 0, 1, 2]), 0.25).given(values, seed=0)


def test_groups_chain_through_any_shared_value():
    groups = link([(0, "site a"), (1, "site a"), (3, "site b")], [(1, "slide"), (2, "slide")], count=5)
    assert groups[0] == groups[1] == groups[2]
    assert len(set(groups)) == 3


def test_groups_keep_the_numbers_that_stored_fits_were_keyed_by():
    names = [(0, "a"), (2, "a"), (4, "a"), (5, "b"), (6, "b")]
    slides = [(1, "x"), (2, "x"), (3, "y"), (6, "y")]
    assert link(names, slides, count=8).tolist() == [1, 1, 1, 3, 1, 3, 3, 7]
