import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chi2_contingency

from slidelake.training.bags.sampling import Bagging, Sampler, weighted_counts

SAMPLINGS = ["cluster_weighted", "clustered_random", "random"]
cluster_sizes = st.lists(st.integers(0, 30), min_size=6, max_size=6).filter(any)


def labels_of(sizes):
    return np.random.default_rng(0).permutation(np.repeat(np.arange(len(sizes)), sizes)).astype(np.int16)


def sampler_of(patients, bag_size, sampling):
    bagging = Bagging(bag_size=bag_size, sampling=sampling, clusters=len(patients[0]))
    return Sampler(np.sum(patients, axis=1), [labels_of(it) for it in patients], bagging, torch.device("cpu"))


def draw(sizes, bag_size, sampling, count=1):
    """`count` bags of one patient, and how many patches each has from each cluster."""
    sampler = sampler_of([sizes], bag_size, sampling)
    keys = torch.arange(count, dtype=torch.int32)
    rows = sampler.rows(torch.zeros(count, dtype=torch.long), keys, sampler.lengths[0])[0].numpy()
    return rows, (labels_of(sizes)[rows][..., None] == np.arange(len(sizes))).sum(axis=1)


@pytest.mark.parametrize(
    ("sizes", "bag_size", "expected"),
    [
        ([90, 7, 3], 10, [8, 1, 1]),
        ([50, 30, 20], 10, [5, 3, 2]),
        ([46, 37, 17], 10, [4, 4, 2]),  # the largest remainders are rounded up
        (list(range(1, 51)), 50, [1] * 50),  # the HRD paper's own example
    ],
)
def test_worked_examples(sizes, bag_size, expected):
    assert weighted_counts(np.array(sizes), bag_size).tolist() == expected
    assert draw(sizes, bag_size, "cluster_weighted")[1][0].tolist() == expected


@pytest.mark.parametrize("sampling", SAMPLINGS)
@given(patients=st.lists(cluster_sizes, min_size=1, max_size=4), bag_size=st.integers(1, 100), key=st.integers(0, 99))
def test_a_bag_is_distinct_patches_of_its_patient_from_as_many_clusters_as_fit(sampling, patients, bag_size, key):
    sampler, numbers = sampler_of(patients, bag_size, sampling), torch.arange(len(patients))
    rows, masks = sampler.rows(numbers, (numbers + key).int(), sampler.lengths.max())
    start = 0
    for sizes, row, mask in zip(patients, rows.numpy(), masks.numpy(), strict=True):
        own = row[mask] - start
        assert ((start <= row) & (row < start + sum(sizes))).all()  # padding too
        assert len(set(own)) == len(own) == min(bag_size, sum(sizes))
        assert mask[: len(own)].all()
        if sampling != "random":
            assert len(set(labels_of(sizes)[own])) == min(bag_size, np.count_nonzero(sizes))
        start += sum(sizes)


@given(sizes=cluster_sizes, bag_size=st.integers(6, 100))
def test_weighted_counts_stay_near_their_quota(sizes, bag_size):
    sizes = np.array(sizes)
    quota = min(bag_size, sizes.sum()) * sizes / sizes.sum()
    excess = weighted_counts(sizes, bag_size) - quota
    assert excess.sum() == pytest.approx(0)
    assert excess.max() < 1
    assert excess.min() > -1 - ((quota > 0) & (quota < 1)).sum()


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_a_bag_depends_on_its_patient_and_key_alone(sampling):
    sizes, keys = [40, 9, 20], torch.tensor([0, 0, 1], dtype=torch.int32)
    rows = sampler_of([[5, 70, 1], sizes], 12, sampling).rows(torch.tensor([0, 1, 1]), keys, 12)[0].numpy()
    assert np.array_equal(rows[1:] - 76, draw(sizes, 12, sampling, count=2)[0])
    assert not np.array_equal(rows[1], rows[2])


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_the_patches_of_a_cluster_are_equally_likely(sampling):
    sizes, draws = np.array([37, 11, 2]), 4000
    rows, counts = draw(sizes, 9, sampling, draws)
    chances = {"cluster_weighted": [6, 2, 1] / sizes, "random": np.full(3, 9 / 50)}.get(
        sampling, counts.mean(0) / sizes
    )
    expected = chances[labels_of(sizes)]
    errors = np.bincount(rows.ravel(), minlength=50) / draws - expected
    assert (np.abs(errors) < 4 * np.sqrt(expected * (1 - expected) / draws)).all()


def assert_same_distribution(found, expected):
    _, outcomes = np.unique(np.concatenate([found, expected]), axis=0, return_inverse=True)
    table = [np.bincount(it, minlength=outcomes.max() + 1) for it in np.split(outcomes.ravel(), 2)]
    assert chi2_contingency(table).pvalue > 0.001


def test_clustered_random_gives_each_further_slot_to_any_unfilled_cluster():
    rng, sizes, expected = np.random.default_rng(0), np.array([50, 4, 2, 0]), np.tile([1, 1, 1, 0], (3000, 1))
    for _ in range(5):
        expected[np.arange(3000), (rng.random(expected.shape) * (expected < sizes)).argmax(axis=1)] += 1
    assert_same_distribution(draw(sizes, 8, "clustered_random", 3000)[1], expected)


@pytest.mark.parametrize("sampling", SAMPLINGS[:2])
def test_with_fewer_slots_than_clusters_the_clusters_are_drawn_by_size(sampling):
    rng, sizes = np.random.default_rng(0), np.array([50, 30, 15, 5])
    expected = [np.bincount(rng.choice(4, 2, replace=False, p=sizes / 100), minlength=4) for _ in range(1500)]
    assert_same_distribution(draw(sizes, 2, sampling, 1500)[1], expected)


@pytest.mark.parametrize("bag_size", ["all", 12, 500])
def test_a_bag_that_holds_everything_is_whole_and_evaluated_once(bag_size):
    sampler = sampler_of([[3, 9], [1, 1]], bag_size, "cluster_weighted")
    rows, mask = sampler.rows(torch.arange(2), torch.zeros(2, dtype=torch.int32), 12)
    assert rows[mask].tolist() == list(range(14))
    assert sampler.whole
