"""A seeded part of `benchmarks/calibration.py`, small enough to show only gross faults."""

import pytest

from benchmarks.calibration import TASKS, Scenario, measure


def test_intervals_cover_on_noise():
    """The bootstrap alone, without allowing for cross-validation, fails this."""
    found = measure("regression", Scenario(0, patients=60, folds=3), 60, resamples=50)
    assert min(found[name] for name in ("linear", "stopped", "difference", "error")) > 0.89
    assert found["predicted"] == pytest.approx(0.9, abs=0.03)


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("scenario", [Scenario(0, sites=5), Scenario(0, patients=48, folds=12)], ids=["sites", "small"])
def test_the_trivial_predictor_scores_exactly_chance(task, scenario):
    assert measure(task, scenario, 1, resamples=2)["trivial"] < 1e-9
