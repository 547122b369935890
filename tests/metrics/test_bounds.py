import numpy as np
import pytest
from scipy.special import expit

from slidelake.tasks.metrics import bounds


def skewed(random, count):
    """Predictions and targets, whose errors are skewed and grow with the prediction, as HRD scores' do."""
    prediction = random.uniform(5, 50, count)
    return prediction, random.gamma(3, prediction / 3)


def test_the_interval_follows_the_prediction_in_width_and_skew():
    random = np.random.default_rng(0)
    fitted = bounds.fit_interval(*skewed(random, 3000), 3000)
    prediction, target = skewed(random, 30_000)
    low, high = bounds.apply_interval(prediction, fitted, 0, np.inf)
    for third in np.array_split(prediction.argsort(), 3):
        missed = np.mean(target[third] < low[third]), np.mean(target[third] > high[third])
        assert 0.06 <= sum(missed) <= 0.14
        assert max(missed) <= 0.07
    assert low.min() >= 0


@pytest.mark.parametrize("patients", [9, 18, 19, 40])
def test_few_patients_still_give_nine_in_ten(patients):
    random, covered = np.random.default_rng(0), []
    for _ in range(300):
        fitted = bounds.fit_interval(*skewed(random, patients), patients)
        prediction, target = skewed(random, 200)
        low, high = bounds.apply_interval(prediction, fitted, -np.inf, np.inf)
        covered.append(np.mean((low <= target) & (target <= high)))
    assert 0.88 <= np.mean(covered) <= 0.92


def test_a_prediction_beyond_the_targets_range_gets_the_interval_of_its_end():
    fitted = {"knots": [0], "below": [10], "above": [20]}
    low, high = bounds.apply_interval(np.array([-50.0, 150.0]), fitted, 0, 80)
    assert (low.tolist(), high.tolist()) == ([0, 70], [20, 80])


def test_eight_patients_give_no_interval():
    assert bounds.fit_interval(*skewed(np.random.default_rng(0), 8), 8) is None


def test_the_band_holds_the_true_chance_of_an_overconfident_model():
    random, covered = np.random.default_rng(0), []
    new = np.array([-2.0, 2.0])
    for _ in range(100):
        log_odds = random.normal(size=300)
        fitted = bounds.fit_band(expit(2 * log_odds), random.random(300) < expit(log_odds), np.ones(300), 300)
        low, high = bounds.apply_band(expit(2 * new), fitted)
        covered.append((low <= expit(new)) & (expit(new) <= high))
        assert (high - low < 0.3).all()
    assert np.mean(covered) >= 0.88


def test_seeds_are_not_taken_for_more_patients():
    random = np.random.default_rng(0)
    chances = random.random(100)
    rows = chances, random.random(100) < chances, np.ones(100)
    once, thrice = (bounds.fit_band(*(np.tile(column, seeds) for column in rows), 100) for seeds in (1, 3))
    np.testing.assert_allclose(bounds.apply_band(chances, once), bounds.apply_band(chances, thrice), atol=1e-3)
