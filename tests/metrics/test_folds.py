import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.metrics import roc_auc_score

from slidelake.tasks.metrics import folds
from tests.metrics.resamples import resampled


def patients(seed, count=60):
    random = np.random.default_rng(seed)
    fold = random.integers(4, size=count)
    positive = random.random(count) < fold / 5  # fold 0 has no positive
    return fold, positive, positive + random.normal(size=count)


@pytest.mark.parametrize("seed", range(4))
def test_auroc_is_the_mean_over_the_folds_that_define_it_by_their_patients(seed):
    (fold, positive, scores), (weights, samples) = patients(seed), resampled(60)
    for found, sample in zip(folds.auroc(fold, weights, positive, scores, np.ones(60)), samples, strict=True):
        parts = [sample[fold[sample] == number] for number in range(4)]
        parts = [part for part in parts if len(set(positive[part])) == 2]
        areas = [roc_auc_score(positive[part], scores[part]) for part in parts]
        assert found == pytest.approx(np.average(areas, weights=list(map(len, parts))))


@pytest.mark.parametrize("metric", [folds.auroc, folds.average_precision])
def test_a_fits_offset_and_scale_change_nothing(metric):
    (fold, positive, scores), (weights, _) = patients(0), resampled(60, 5)
    moved = (1 + fold) * scores - 3 * fold
    assert_allclose(*(metric(fold, weights, positive, own, np.ones(60)) for own in (scores, moved)))


def test_a_constant_has_the_average_precision_of_chance():
    fold, positive, _ = patients(0)
    (found,) = folds.average_precision(fold, np.ones((1, 60)), positive, -1.0 * fold, np.ones(60))
    assert found == pytest.approx(positive.mean())
