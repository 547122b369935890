"""Against lifelines and scikit-survival, on patients as they are and as a resample repeats them."""

import lifelines
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sksurv import metrics
from sksurv.compare import compare_survival
from sksurv.util import Surv

from slidelake.tasks.metrics import censored
from tests.metrics.resamples import censored_just_later, resampled

COUNT = 90
WEIGHTS, SAMPLES = resampled(COUNT, 2)


@pytest.fixture(params=[0, 6], ids=["tied", "distinct"])
def cohort(request):
    """Times, events and risks between 0 and 1."""
    rng = np.random.default_rng(0)
    risk = rng.random(COUNT).round(request.param + 1)
    death, loss = (
        1 + it.round(request.param) for it in (rng.exponential(20 * np.exp(-2 * risk)), rng.exponential(15, COUNT))
    )
    return np.minimum(death, loss), death <= loss, risk


def test_concordance(cohort, monkeypatch):
    monkeypatch.setattr(censored, "_EVENTS_AT_ONCE", 16)
    time, event, risk = cohort
    importance = np.stack([np.ones(COUNT), censored.censoring_weights(time, event, time) ** 2 * (time < 9)])
    everyone = censored_just_later(time, event)
    for harrell, uno, sample in zip(*censored.concordance(WEIGHTS, *cohort, importance), SAMPLES, strict=True):
        assert harrell == pytest.approx(lifelines.utils.concordance_index(time[sample], -risk[sample], event[sample]))
        assert uno == pytest.approx(metrics.concordance_index_ipcw(everyone, everyone[sample], risk[sample], tau=9)[0])


@pytest.mark.parametrize("at", [3, 7.5, 12])
def test_the_weighted_share_of_events_is_kaplan_meiers(cohort, at):
    happened, importance = censored.status_by(*cohort[:2], at)
    assert importance.mean() == pytest.approx(1)
    expected = 1 - lifelines.KaplanMeierFitter().fit(*cohort[:2]).predict(at)
    assert np.mean(importance * happened) == pytest.approx(expected)


def test_the_hazard_ratio_is_that_of_the_log_rank_table(cohort):
    time, event, group = *cohort[:2], cohort[2] > 0.5
    for ratio, sample in zip(censored.hazard_ratio(WEIGHTS, time, event, group), SAMPLES, strict=True):
        table = compare_survival(Surv.from_arrays(event, time)[sample], group[sample], return_stats=True)[2]
        low_rate, high_rate = table["observed"] / table["expected"]
        assert ratio == pytest.approx(high_rate / low_rate)


def test_kaplan_meier_and_its_interval(cohort):
    times, survival, greenwood = censored.kaplan_meier(*cohort[:2])
    expected = lifelines.KaplanMeierFitter().fit(*cohort[:2], timeline=times)
    assert_allclose(survival, expected.survival_function_.to_numpy()[:, 0], atol=1e-12)
    assert_allclose(
        np.transpose(censored.survival_interval(survival, greenwood)), expected.confidence_interval_, atol=1e-6
    )


def test_what_cannot_be_known_is_undefined(cohort):
    time, event, risk = cohort
    nobody = np.zeros_like(event)
    assert np.isnan(censored.concordance(WEIGHTS, time, nobody, risk, np.ones((1, COUNT)))).all()
    for events, group in [(event, nobody), (event, ~nobody), (nobody, risk > 0.5)]:
        assert np.isnan(censored.hazard_ratio(WEIGHTS, time, events, group)).all()
