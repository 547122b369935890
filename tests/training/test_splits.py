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
