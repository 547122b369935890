"""Each weighting's metric against scikit-learn's or SciPy's on the patients repeated that often."""

import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats
from sklearn import metrics

from slidelake.tasks.metrics import weighted
from tests.metrics.resamples import resampled

cases = given(seed=st.integers(0, 999), count=st.integers(1, 40), levels=st.sampled_from([1, 2, 5, 10**6]))


@cases
def test_areas_under_the_curves(seed, count, levels):
    rng, (weights, samples) = np.random.default_rng(seed), resampled(count)
    positive, scores, among = rng.random(count) < 0.4, rng.integers(levels, size=count) / 7, rng.random(count) < 0.8
    areas = [area(weights * among, positive, scores) for area in (weighted.auroc, weighted.average_precision)]
    for found, sample in zip(np.transpose(areas), samples, strict=True):
        pair = positive[sample[among[sample]]], scores[sample[among[sample]]]
        defined = len(set(pair[0])) == 2
        assert_allclose(
            found, [metrics.roc_auc_score(*pair), metrics.average_precision_score(*pair)] if defined else np.nan
        )


@given(seed=st.integers(0, 999), count=st.integers(1, 20))
def test_decisions(seed, count):
    (positive, called), (weights, (_, sample)) = np.random.default_rng(seed).random((2, count)) < 0.4, resampled(count)
    pair = positive[sample], called[sample]
    precision, recall, f1, _ = metrics.precision_recall_fscore_support(*pair, labels=[0, 1], zero_division=np.nan)
    expected = {"precision": precision[1], "recall": recall[1], "f1": f1[1], "balanced_accuracy": recall.mean()}
    found = {name: values[1] for name, values in weighted.decisions(weights, positive, called).items()}
    assert found == pytest.approx(expected | {"accuracy": np.mean(pair[0] == pair[1])}, nan_ok=True)


@cases
def test_correlations_and_calibration(seed, count, levels):
    rng, (weights, samples) = np.random.default_rng(seed), resampled(count)
    prediction, target = 1000.1 + rng.integers(levels, size=count) / 7, 1.0 * rng.integers(9, size=count)
    found = [weighted.pearson(weights, target, prediction), weighted.spearman(weights, target, prediction)]
    found += weighted.calibration(weights, target, prediction)
    for own, sample in zip(np.transpose(found), samples, strict=True):
        pair = prediction[sample], target[sample]
        expected = [0 if np.ptp(pair[1]) else np.nan] * 2 + [np.nan] * 2  # a constant prediction scores as chance
        if np.ptp(pair[0]):
            with warnings.catch_warnings(action="ignore"):  # of constant targets
                expected = [stats.pearsonr(*pair)[0], stats.spearmanr(*pair)[0], *stats.linregress(*pair)[:2]]
        assert_allclose(own, expected, rtol=1e-6, atol=1e-6)
