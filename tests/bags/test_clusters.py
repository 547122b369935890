import numpy as np
import pytest
import torch
from sklearn.cluster import KMeans
from sklearn.datasets import make_blobs
from sklearn.metrics import adjusted_rand_score

from slidelake.training.bags import kmeans as kmeans_module
from slidelake.training.bags.kmeans import cluster_patients


def cluster(patients, k):
    return list(cluster_patients(patients, k, torch.device("cpu")))


def inertia(vectors, labels):
    return sum(len(own := vectors[labels == it].astype(float)) * own.var(axis=0).sum() for it in np.unique(labels))


def assert_as_tight_as_scikit_learns(patients, k):
    theirs = [KMeans(k, n_init=1, random_state=0).fit_predict(it.astype(np.float32)) for it in patients]
    own, reference = (sum(map(inertia, patients, labels)) for labels in (cluster(patients, k), theirs))
    assert own < 1.02 * reference


@pytest.mark.parametrize("offset", [0, 10_000])
def test_separate_blobs_are_found_however_far_from_the_origin(offset):
    vectors, truth = make_blobs(600, n_features=16, centers=12, random_state=0)
    assert adjusted_rand_score(truth, cluster([(vectors + offset).astype(np.float32)], 12)[0]) == 1


@pytest.mark.parametrize("k", [5, 50])
def test_inertia_on_overlapping_blobs(k):
    blobs = (make_blobs(500 + 100 * it, 12, centers=30, cluster_std=4, random_state=it)[0] for it in range(4))
    assert_as_tight_as_scikit_learns([it.astype(np.float16) for it in blobs], k)


def test_inertia_on_real_features(real_data):
    with np.load(real_data / "features" / "tcga_brca_bags.npz") as file:
        slides = np.split(file["features"], file["offsets"][1:-1])
    assert_as_tight_as_scikit_learns(sorted(slides, key=len)[-6:], 10)


@pytest.mark.parametrize("k", [3, 20])  # with 3, the larger patients are thinned for seeding
def test_a_patients_clusters_do_not_depend_on_the_others(k):
    rng = np.random.default_rng(0)
    patients = [rng.normal(size=(rng.integers(1, 300), 24)).astype(np.float16) for _ in range(25)]
    for vectors, together in zip(patients, cluster(patients, k), strict=True):
        assert np.array_equal(cluster([vectors], k)[0], together)


def test_small_patients_are_not_padded_to_a_large_one(monkeypatch):
    shapes, kmeans = [], kmeans_module.kmeans
    monkeypatch.setitem(kmeans_module._BATCH_VALUES, "cpu", 1000)
    monkeypatch.setattr(
        kmeans_module, "kmeans", lambda points, *rest: shapes.append(points.shape[:2]) or kmeans(points, *rest)
    )
    cluster([np.random.default_rng(0).normal(size=(n, 2)) for n in (10, 10, 10, 900, 10, 20)], 3)
    assert shapes == [(3, 10), (1, 900), (2, 20)]


def test_up_to_k_patches_each_get_their_own_cluster():
    assert [it.tolist() for it in cluster([np.ones((1, 4)), np.ones((3, 4))], 3)] == [[0], [0, 1, 2]]


def test_repeated_patches_share_a_cluster():
    kinds = np.arange(40) % 2
    vectors = np.eye(2, dtype=np.float16)[kinds]
    found, identical = cluster([vectors, np.zeros((90, 2), np.float16)], 5)
    assert adjusted_rand_score(kinds, found) == 1
    assert set(identical) == {0}
    assert np.array_equal(vectors, np.eye(2)[kinds])  # untouched
