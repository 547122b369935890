"""A seeded part of `benchmarks/calibration.py`, small enough to show only gross faults."""

import numpy as np
import pytest

from benchmarks.calibration import TASKS, Scenario, draw_patients, fit_ridge, measure
from slidelake.tasks.regression import Regression
from slidelake.training.configuration import configure
from slidelake.training.splits import Splitter
from slidelake.workflows.study import scoring


def test_intervals_cover_on_noise():
    """The bootstrap alone, without allowing for cross-validation, fails this."""
    found = measure("regression", Scenario(0, patients=60, folds=3), 60, resamples=50)
    assert min(found[name] for name in ("linear", "stopped", "difference", "error")) > 0.89
    assert found["predicted"] == pytest.approx(0.9, abs=0.03)


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("scenario", [Scenario(0, sites=5), Scenario(0, patients=48, folds=12)], ids=["sites", "small"])
def test_the_trivial_predictor_scores_exactly_chance(task, scenario):
    assert measure(task, scenario, 1, resamples=2)["trivial"] < 1e-9


@pytest.mark.parametrize("name", TASKS)
@pytest.mark.parametrize("folds", [3, 12], ids=["within folds", "ranked together"])
def test_a_test_patients_target_decides_nothing_that_is_predicted_for_them(name, folds):
    named_task = Regression(loss="unbounded_mse", thresholds=["median"]) if name == "regression" else TASKS[name][0]
    features, task, targets, groups = draw_patients(np.random.default_rng(0), Scenario(1), named_task, 60, 0)
    splits = Splitter(task.strata(targets), groups, 0.25).folds(folds, 0)
    tested = splits[0].test
    configurations = {"linear": configure({"extractor": "synthetic", "model": "linear"}, task, name)}

    def first_fold(targets):
        fits = [fit_ridge(task, split, features, targets)[0] for split in splits]
        design = scoring.Design(task, targets, groups, {}, False, 0)
        columns = scoring.score(design, configurations, {"linear": fits})[0].splits["test"].columns
        # A regression's interval is measured on the other folds, whose fits were trained on these patients.
        return {key: values[: len(tested)] for key, values in columns.items() if key not in ("low", "high")}

    changed = targets.copy()
    changed[tested] = targets[splits[1].test[0]]
    np.testing.assert_equal(first_fold(changed), first_fold(targets))
