"""Against lifelines and scikit-survival, on patients as they are and as a resample repeats them."""

import lifelines
import numpy as np
import pytest
from lifelines.statistics import logrank_test
from numpy.testing import assert_allclose
from sksurv import metrics
from sksurv.compare import compare_survival
from sksurv.util import Surv

from slidelake.evaluation import censored, weighted

COUNT = 90
WEIGHTS = np.vstack([np.ones(COUNT), weighted.resamples(COUNT, 2)])
SAMPLES = [np.repeat(np.arange(COUNT), row.astype(int)) for row in WEIGHTS]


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
    everyone = Surv.from_arrays(event, time)
    for harrell, uno, sample in zip(*censored.concordance(WEIGHTS, *cohort, until=9), SAMPLES, strict=True):
        assert harrell == pytest.approx(lifelines.utils.concordance_index(time[sample], -risk[sample], event[sample]))
        assert uno == pytest.approx(metrics.concordance_index_ipcw(everyone, everyone[sample], risk[sample], tau=9)[0])


@pytest.mark.parametrize("at", [3, 7.5])
def test_time_dependent_auc_and_brier_score(cohort, at):
    time, event, risk = cohort
    everyone = Surv.from_arrays(event, time)
    for auc, brier, sample in zip(*censored.auc_brier(WEIGHTS, *cohort, at=at), SAMPLES, strict=True):
        assert auc == pytest.approx(metrics.cumulative_dynamic_auc(everyone, everyone[sample], risk[sample], at)[0][0])
        assert brier == pytest.approx(metrics.brier_score(everyone, everyone[sample], 1 - risk[sample], at)[1][0])


def test_log_rank(cohort):
    time, event, group = *cohort[:2], cohort[2] > 0.5
    for p, ratio, sample in zip(*censored.log_rank(WEIGHTS, time, event, group), SAMPLES, strict=True):
        high, low = sample[group[sample]], sample[~group[sample]]
        assert p == pytest.approx(logrank_test(time[high], time[low], event[high], event[low]).p_value)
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
    assert np.isnan(censored.concordance(WEIGHTS, time, nobody, risk, until=9)).all()
    assert np.isnan(censored.auc_brier(WEIGHTS, *cohort, at=time.max())).all()  # nobody is followed beyond it
    assert np.isnan(censored.auc_brier(WEIGHTS, *cohort, at=0.5)[0]).all()  # nobody has had the event
    for events, group in [(event, nobody), (event, ~nobody), (nobody, risk > 0.5)]:
        assert np.isnan(censored.log_rank(WEIGHTS, time, events, group)).all()
