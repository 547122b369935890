from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from scipy import special, stats
from scipy.optimize import brentq
from sklearn import metrics

from slidelake.errors import InputError
from slidelake.tasks.regression import Regression, direction, threshold_name
from slidelake.tasks.task import ensemble
from tests.metrics.resamples import resampled
from tests.tasks.common import assert_constant_is_best, decoded, loss_of, metrics_of

RNG = np.random.default_rng(0)
TARGET = np.append(RNG.gamma(3, 10, 196).round(), [42] * 4)
TARGETS, OUTPUTS = TARGET[:, None], (0.5 * stats.zscore(TARGET) + RNG.normal(0, 0.4, 200))[:, None]
LOW, HIGH = np.percentile(TARGET, [33, 66])
# The name in metrics, who is positive, and who is scored.
THRESHOLDS = {
    ">42": ("gt42", lambda it: it > 42),
    ">=42": ("ge42", lambda it: it >= 42),
    "<20": ("lt20", lambda it: it < 20),
    "median": ("median", lambda it: it > np.median(TARGET)),
    "tertiles": ("tertiles", lambda it: it >= (LOW + HIGH) / 2),
}


def test_missing_targets_are_left_out():
    assert Regression().read(pa.table({"target": [1.5, None, np.nan, np.inf]})).left_out == [None, *["no target"] * 3]
    assert Regression().read(pa.table({"target": [Decimal("1.5")]})).targets.tolist() == [[1.5]]


@pytest.mark.parametrize(("rows", "remedy"), [({"target": ["high"]}, "TRY_CAST"), ({"hrd": [1]}, "AS target")])
def test_a_target_that_is_no_number_is_refused(rows, remedy):
    with pytest.raises(InputError, match=remedy):
        Regression().read(pa.table(rows))


def test_a_constant_target_is_refused():
    with pytest.raises(InputError, match="same target"):
        Regression().strata(np.ones((20, 1)))


def test_a_threshold_says_which_side_is_positive():
    assert Regression(thresholds=[">= 42", "Median"]).thresholds == (">=42", "median")
    with pytest.raises(InputError, match='">42" or ">=42"'):
        Regression.parse({"thresholds": [42]}, source="study")


@pytest.mark.parametrize("loss", Regression.losses)
def test_each_loss_is_the_squared_error_of_the_scaled_prediction(loss):
    task = Regression(loss=loss)
    encoded, prediction = task.encode(TARGETS, task.calibrate(TARGETS)), decoded(task, TARGETS, OUTPUTS)["prediction"]
    unit, weights = TARGET.std() if loss == "unbounded_mse" else np.ptp(TARGET), None
    if loss != "unbounded_mse":
        assert prediction == pytest.approx(TARGET.min() + unit * special.expit(OUTPUTS[:, 0]))
    if loss == "weighted_mse":
        counts, edges = np.histogram(TARGET, "auto")
        density = np.convolve(counts, [0.858, 0.946, 1, 0.946, 0.858], "same")
        weights = 1 / density[np.digitize(TARGET, edges[1:-1])]
    expected = metrics.mean_squared_error(TARGET, prediction, sample_weight=weights) / unit**2
    assert loss_of(task, OUTPUTS, encoded).item() == pytest.approx(expected)
    assert_constant_is_best(task, encoded)


@pytest.mark.parametrize("threshold", THRESHOLDS)
def test_metrics_at_a_threshold(threshold):
    task, (name, is_positive) = Regression(loss="unbounded_mse", thresholds=[threshold]), THRESHOLDS[threshold]
    columns = decoded(task, TARGETS, OUTPUTS)
    scored = (TARGET <= LOW) | (TARGET >= HIGH) | (threshold != "tertiles")
    truth, called = is_positive(TARGET[scored]), is_positive(columns["prediction"][scored])
    scores = columns["prediction"][scored] * (-1 if threshold.startswith("<") else 1)
    expected = {
        "auroc": metrics.roc_auc_score(truth, scores),
        "auprc": metrics.average_precision_score(truth, scores),
        "balanced_accuracy": metrics.balanced_accuracy_score(truth, called),
        "recall": metrics.recall_score(truth, called),
        "precision": metrics.precision_score(truth, called),
    }
    found = metrics_of(task, TARGETS, columns)
    assert {key: found[f"{key}_{name}"] for key in expected} == pytest.approx(expected)
    false_rate, true_rate, _ = metrics.roc_curve(truth, scores)
    where_equal = brentq(lambda rate: np.interp(1 - rate, false_rate, true_rate) - rate, 0, 1)
    tuned = [found[f"{key}_{name}_tuned"] for key in ("recall", "balanced_accuracy")]
    assert tuned == pytest.approx([where_equal] * 2, abs=0.02)
    classes = task.rows(TARGETS, columns)["target_class"]
    assert ((classes == "positive").sum(), (classes == "middle").sum()) == (truth.sum(), (~scored).sum())


def test_continuous_metrics_of_a_resample():
    task, (weights, (_, sample)) = Regression(loss="unbounded_mse"), resampled(200)
    columns = decoded(task, TARGETS, OUTPUTS)
    columns |= {"low": columns["prediction"] - 10, "high": columns["prediction"] + 10}
    target, prediction = TARGET[sample], columns["prediction"][sample]
    bins = stats.binned_statistic(target, (target - prediction) ** 2, bins=7, range=(TARGET.min(), TARGET.max()))[0]
    expected = {
        "pearson": stats.pearsonr(target, prediction)[0],
        "spearman": stats.spearmanr(target, prediction)[0],
        "rmse": metrics.root_mean_squared_error(target, prediction),
        "mae": metrics.mean_absolute_error(target, prediction),
        "calibration_slope": stats.linregress(prediction, target).slope,
        "calibration_intercept": stats.linregress(prediction, target).intercept,
        "binned_rmse": np.nanmean(np.sqrt(bins)),
        "coverage": np.mean(np.abs(target - prediction) <= 10),
    } | {f"binned_rmse_{number}": it for number, it in enumerate(np.sqrt(bins))}
    found = {name: it[1] for name, it in task.metrics(weights, TARGETS, columns).items()}
    assert found == pytest.approx(expected, nan_ok=True)


def test_undefined_metrics_stay_undefined():
    task = Regression(thresholds=[">42", ">1000"])
    found = metrics_of(task, TARGETS, decoded(task, TARGETS, np.full((200, 1), -3.0)))
    for name in ("calibration_slope", "precision_gt42", "auroc_gt1000", "recall_gt1000_tuned"):
        assert np.isnan(found[name]), name
    assert (found["auroc_gt42"], found["pearson"], found["spearman"], found["recall_gt42"]) == (0.5, 0, 0, 0)


def test_only_the_validation_patients_outputs_decide_the_call_and_the_probability():
    task, sides = Regression(thresholds=["median"]), {"train": np.arange(100), "validation": np.arange(100, 150)}
    calibration = task.calibrate(TARGETS[:150])
    other_targets = np.vstack([TARGETS[:150], 99 - TARGETS[150:]])
    other_outputs = np.vstack([-OUTPUTS[:100], OUTPUTS[100:150], -OUTPUTS[150:]])
    expected = task.finish(calibration, TARGETS, OUTPUTS, **sides)
    assert task.finish(calibration, other_targets, other_outputs, **sides) == expected


@pytest.mark.parametrize("threshold", [">1.2", "<-1.2"])
def test_predictions_that_shrink_to_the_mean_still_find_the_positives(threshold):
    rng = np.random.default_rng(0)
    seen = rng.normal(0, 0.6, 4000)
    targets = (seen + rng.normal(0, 0.8, 4000))[:, None]
    task, name = Regression(loss="unbounded_mse", thresholds=[threshold]), threshold_name(threshold)
    columns = decoded(task, targets, seen[:, None])
    found = metrics_of(task, targets, columns)
    assert found[f"recall_{name}"] < 0.2 < 0.65 < found[f"recall_{name}_tuned"]
    true_chances = stats.norm.sf(1.2, direction(threshold) * seen, 0.8)
    assert np.abs(columns["probabilities"][:, 0] - true_chances).mean() < 0.01


def test_a_sensitivity_needs_a_threshold():
    with pytest.raises(InputError, match="sensitivity needs a threshold"):
        Regression.parse({"sensitivity": 0.9}, source="study")


def test_an_ensemble_takes_the_mean_prediction_and_the_median_cut_off():
    members = [{"prediction": np.array([it]), "cut_median": np.array([it])} for it in (1.0, 2.0, 9.0)]
    assert ensemble(members) == {"prediction": 4, "cut_median": 2}
