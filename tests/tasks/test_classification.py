from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from scipy.special import expit, softmax
from sklearn import metrics

from slidelake.errors import InputError
from slidelake.tasks.classification import Classification
from tests.tasks.common import assert_constant_is_best, decoded, loss_of, metrics_of


def read(values, **settings):
    return Classification(**settings).read(pa.table({"target": values}))


def noisy(classes, **settings):
    rng = np.random.default_rng(0)
    truth = np.minimum(rng.geometric(0.6, 150) - 1, classes - 1)
    return read(truth, **settings).task, 1.0 * truth[:, None], np.eye(classes)[truth] + rng.normal(size=(150, classes))


@pytest.mark.parametrize(
    ("values", "classes"),
    [
        ([True, False], ("false", "true")),
        ([10, 9], ("9", "10")),
        ([1.0, 0.0], ("0", "1")),
        ([Decimal("1.00"), Decimal("0.50")], ("0.5", "1")),
        (["mutant", "WT"], ("WT", "mutant")),
    ],
)
def test_classes_are_the_sorted_values(values, classes):
    labelled = read([*values, None])
    assert (labelled.task.classes, labelled.targets[:2, 0].tolist()) == (classes, [1, 0])
    assert labelled.left_out == [None, None, "no target"]


def test_given_classes_set_the_order_and_leave_out_the_rest():
    labelled = read(["high", "low", "unsure", "low"], classes=["low", "high"])
    assert labelled.left_out == [None, None, "class unsure is not among the classes", None]
    assert labelled.task.describe(labelled.targets[[0, 1, 3]]) == "2 low, 1 high (the positive class)"


@pytest.mark.parametrize(
    ("values", "message"),
    [(["a", "a"], "has 1 value "), (np.arange(200) / 7, "kind: regression"), (["Dead", "dead", "alive"], r"lower\(")],
)
def test_unusable_targets_are_refused(values, message):
    with pytest.raises(InputError, match=message):
        read(values)


@pytest.mark.parametrize("classes", [["a"], ["a", "b", "a"], [1, 1.0]])
def test_classes_are_listed_once(classes):
    with pytest.raises(InputError, match="two or more classes, and each only once"):
        Classification.parse({"classes": classes}, source="study")


def test_a_class_too_rare_to_split_is_refused():
    labelled = read(["a"] * 9 + ["b"] * 2)
    with pytest.raises(InputError, match="fewer than 3 patients are b"):
        labelled.task.strata(labelled.targets)


@pytest.mark.parametrize(("loss", "classes"), [("cross_entropy", 2), ("cross_entropy", 3), ("mse", 2)])
def test_losses(loss, classes):
    task, targets, outputs = noisy(classes, loss=loss)
    reference = metrics.log_loss if loss == "cross_entropy" else metrics.brier_score_loss
    encoded = task.encode(targets, {})
    assert loss_of(task, outputs, encoded).item() == pytest.approx(reference(targets[:, 0], softmax(outputs, axis=1)))
    assert_constant_is_best(task, encoded)


@pytest.mark.parametrize("classes", [2, 4])
def test_metrics(classes):
    task, targets, outputs = noisy(classes)
    columns = decoded(task, targets, outputs)
    truth, probabilities = targets[:, 0].astype(int), columns["probabilities"]
    called, average = task.rows(None, columns)["predicted_class"].astype(int), "binary" if classes == 2 else "macro"
    pair = [it[:, 1] if classes == 2 else it for it in (np.eye(classes)[truth], probabilities)]
    precision, recall, f1, _ = metrics.precision_recall_fscore_support(truth, called, average=average)
    assert metrics_of(task, targets, columns) == pytest.approx(
        {
            "auroc": metrics.roc_auc_score(*pair),
            "auprc": metrics.average_precision_score(*pair),
            "accuracy": metrics.accuracy_score(truth, called),
            "balanced_accuracy": metrics.balanced_accuracy_score(truth, called),
            "precision": precision,
            "recall": recall,
            "f1": f1,
            "brier": np.mean((pair[0] - pair[1]) ** 2),
        }
        | {f"recall_{code}": it for code, it in enumerate(metrics.recall_score(truth, called, average=None))}
    )


def shrunken(count, seed, **settings):
    """A fifth are positive, and the model's log odds are a third of the true ones, and too low."""
    rng = np.random.default_rng(seed)
    truth = rng.random(count) < 0.2
    log_odds = 1.2 * rng.normal(1.2 * truth) - 0.72 + np.log(0.25)
    outputs = np.column_stack([np.zeros(count), log_odds / 3 - 1])
    return read(truth, **settings).task, 1.0 * truth[:, None], outputs, expit(log_odds)


def test_probabilities_are_calibrated_and_the_call_finds_both_classes_alike():
    task, targets, outputs, true_chances = shrunken(3000, 0)
    columns = decoded(task, targets, outputs)
    assert np.abs(columns["prediction"] - true_chances).mean() < 0.01
    false_rate, true_rate, _ = metrics.roc_curve(targets[:, 0], outputs[:, 1])
    found = metrics_of(task, targets, columns)
    assert found["recall_true"] == pytest.approx(found["recall_false"], abs=0.002)
    assert found["balanced_accuracy"] == pytest.approx(0.5 + max(true_rate - false_rate) / 2, abs=0.01)
    assert found["recall"] > 0.6  # where calling at 0.5 would find a quarter


def test_a_few_validation_patients_give_a_steady_call():
    """At the best balanced accuracy of so few, the recall's deviation is over 0.1."""
    recalls = []
    for seed in range(30):
        task, targets, outputs, _ = shrunken(2000, seed)
        calibration = task.finish({}, targets, outputs, train=np.arange(100), validation=np.arange(100, 250))
        recalls.append(metrics_of(task, targets[250:], task.decode(outputs[250:], calibration))["recall"])
    assert np.std(recalls) < 0.07


def test_a_sensitivity_is_reached_on_new_patients():
    recalls = []
    for seed in range(40):
        task, targets, outputs, _ = shrunken(1000, seed, sensitivity=0.9)
        calibration = task.finish({}, targets, outputs, train=np.arange(100), validation=np.arange(100, 250))
        recalls.append(metrics_of(task, targets[250:], task.decode(outputs[250:], calibration))["recall"])
    assert 0.89 <= np.mean(recalls) <= 0.94


def test_a_sensitivity_needs_two_classes():
    with pytest.raises(InputError, match="sensitivity is for two"):
        read(["a", "b", "c"], sensitivity=0.9)


def test_the_trivial_predictor_calls_the_majority_class():
    task, targets, _ = noisy(2)
    outputs = np.tile(task.constant(task.encode(targets, {})), (150, 1))
    found = metrics_of(task, targets, decoded(task, targets, outputs))
    assert found["accuracy"] == pytest.approx(1 - targets.mean())
    assert (found["auroc"], found["balanced_accuracy"], found["recall"], found["f1"]) == (0.5, 0.5, 0, 0)
    assert np.isnan(found["precision"])


@pytest.mark.parametrize(
    ("common", "rare", "classes"),
    [
        ("low", "high", ("low", "high")),
        ("MSS", "MSI", ("MSS", "MSI")),
        ("benign", "malignant", ("benign", "malignant")),
        (1, 0, ("0", "1")),
        ("1", "0", ("0", "1")),
        (True, False, ("false", "true")),
    ],
)
def test_of_two_words_the_rarer_is_positive_unless_classes_says_otherwise(common, rare, classes):
    rows = pa.table({"target": [common] * 7 + [rare] * 3 + [None] * 5})
    labelled = Classification().read(rows)
    assert labelled.task.classes == classes
    assert f"{classes[1]} (the positive class)" in labelled.task.describe(labelled.targets[:10])
    assert Classification(classes=classes[::-1]).read(rows).task.classes == classes[::-1]
