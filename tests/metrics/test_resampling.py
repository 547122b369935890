import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats

from slidelake.tasks.metrics import weighted
from slidelake.tasks.metrics.dependence import PairedScores, reciprocity
from slidelake.tasks.metrics.resampling import Bootstrap

VALUES = np.random.default_rng(1).normal(size=80)


def interval_of_the_mean(values, groups, dependence=0):
    bootstrap = Bootstrap(groups, 4000)
    (weights,) = bootstrap.weights(np.arange(len(values)))
    return bootstrap.interval(weighted.mean(weights, values), "any", dependence)


def test_the_interval_of_a_mean_is_students():
    expected = stats.ttest_1samp(VALUES, 0).confidence_interval()
    assert_allclose(interval_of_the_mean(VALUES, np.arange(80)), expected, atol=0.01)


def test_with_groups_it_is_students_on_the_groups_means():
    groups = np.arange(80) % 5
    values = VALUES + groups
    expected = stats.ttest_1samp([values[groups == group].mean() for group in range(5)], 0).confidence_interval()
    assert_allclose(interval_of_the_mean(values, groups), expected, atol=0.06)


@pytest.mark.parametrize("sizes", [[40, 40], [74, 1, 1, 1, 1, 1, 1]])
def test_patients_are_drawn_where_groups_are_too_few(sizes):
    groups = np.repeat(np.arange(len(sizes)), sizes)
    assert interval_of_the_mean(VALUES, groups) == interval_of_the_mean(VALUES, np.arange(80))


def test_four_groups_need_not_be_of_exactly_one_size():
    assert Bootstrap(np.repeat(np.arange(4), [23, 23, 23, 27]), 0).by_group


def test_a_difference_stays_possible_and_is_not_sure_for_being_from_a_perfect_score():
    bootstrap, chance = Bootstrap(np.arange(12), 0), np.full(101, 0.5)
    shares = np.append(0.95, np.linspace(0.4, 1, 100))
    low, high = bootstrap.difference_interval(shares, 1 - shares, "share", 1)
    assert -1 < low < 0
    assert high == 1
    assert np.isnan(bootstrap.difference_interval(chance, np.ones(101), "share", 0)).all()
    assert bootstrap.difference_interval(chance, chance, "share", 0) == (0, 0)


def test_full_dependence_doubles_the_variance():
    plain, dependent = (np.ptp(interval_of_the_mean(VALUES, np.arange(80), share)) for share in (0, 1))
    assert dependent / plain == pytest.approx(2**0.5, abs=0.02)


@pytest.mark.parametrize(("undefined", "has_interval"), [(0, True), (10, True), (11, False), (100, False)])
def test_an_interval_needs_nine_in_ten_resamples(undefined, has_interval):
    values = np.append(50, np.where(np.arange(100) < undefined, np.nan, np.arange(100.0)))
    assert np.isfinite(Bootstrap(np.arange(30), 0).interval(values, "any", 0)).tolist() == [has_interval] * 2


@given(seed=st.integers(0, 999), patients=st.integers(4, 50), dependence=st.floats(0, 1))
def test_intervals_hold_their_value_stay_in_range_and_agree_with_the_p_value(seed, patients, dependence):
    bootstrap, shares = Bootstrap(np.arange(patients), 0), np.random.default_rng(seed).beta(8, 1, 50)
    for values, scale, least in ((shares, "share", 0), (2 * shares - 1, "correlation", -1)):
        low, high = bootstrap.interval(values, scale, dependence)
        assert least <= low <= values[0] <= high <= 1
    ratios = 1.4 * shares
    low, high = bootstrap.interval(ratios, "ratio", dependence)
    assert 0 < low <= ratios[0] <= high
    assert (bootstrap.p_value(ratios, dependence) < 0.05) == (not low <= 1 <= high)


def test_patients_swap_roles_in_cross_validation_and_not_with_one_test_set():
    tested = np.arange(20) % 5 == np.arange(5)[:, None]
    assert reciprocity(tested, ~tested) == 1
    assert reciprocity(tested[:1], ~tested[:1]) == 0


@pytest.mark.parametrize("overlap", [0.3, 0.6])
@pytest.mark.parametrize("unstable", [0, 0.3, 1])
def test_instability_is_the_share_of_the_scores_that_other_training_patients_would_change(unstable, overlap):
    steady, shared, *own = np.random.default_rng(0).normal(size=(4, 100_000, 1))
    accidents = [overlap**0.5 * shared + (1 - overlap) ** 0.5 * part for part in own]
    scores = [(1 - unstable) ** 0.5 * steady + unstable**0.5 * part for part in accidents]
    assert PairedScores(*scores, overlap).instability() == pytest.approx(unstable, abs=0.02)


def test_a_fits_own_chance_is_not_taken_for_its_training_patients_doing():
    assert PairedScores(*np.random.default_rng(0).normal(size=(2, 100_000, 1)), 0.6).instability() < 0.02


def test_several_seeds_average_a_fits_own_chance_away():
    shared, *own = np.random.default_rng(0).normal(size=(3, 100_000, 1))
    scores = [0.3**0.5 * shared + 0.7**0.5 * part for part in own]  # half is the training patients' doing
    assert PairedScores(*scores, 0.6).instability(3) == pytest.approx(0.5 / (0.5 + 0.5 / 3), abs=0.02)


def test_the_interval_of_a_skewed_error_covers():
    bootstrap, errors = Bootstrap(np.arange(100), 200), np.random.default_rng(0).gamma(3, size=(1000, 100)) - 3
    (weights,) = bootstrap.weights(np.arange(100))
    low, high = np.transpose(
        [bootstrap.interval(np.sqrt(weighted.mean(weights, own**2)), "error", 0) for own in errors]
    )
    assert 0.93 <= np.mean((low <= 3**0.5) & (high >= 3**0.5)) <= 0.97


@pytest.mark.parametrize("hits", [30, 79])
def test_the_interval_of_a_share_is_wilsons(hits):
    bootstrap = Bootstrap(np.arange(80), 4000)
    (weights,) = bootstrap.weights(np.arange(80))
    found = bootstrap.interval(weighted.mean(weights, 1.0 * (np.arange(80) < hits)), "share", 0)
    assert_allclose(found, stats.binomtest(hits, 80).proportion_ci(method="wilson"), atol=0.005)


def test_a_few_odd_resamples_do_not_make_a_nearly_perfect_score_look_like_chance():
    correlations = np.append(np.full(97, 0.998), [0.93] * 4)
    low, high = Bootstrap(np.arange(40), 0).interval(correlations, "correlation", 0)
    assert 0.9 < low < 0.998 - 2 * correlations.std()
    assert 0.998 < high < 1
