import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.preprocessing import scale

from slidelake.tasks.classification import Classification
from slidelake.tasks.regression import Regression
from slidelake.training import linear_head

RANDOM = np.random.default_rng(0)
FEATURES = scale(RANDOM.normal(size=(60, 90)))
SIGNAL = FEATURES[:, :3].sum(axis=1)
RIDGE = Regression(loss="unbounded_mse")


def fit(encoded, task, features=FEATURES):
    thirds = np.split(np.arange(60), 3)
    weight, bias, held_out = linear_head.fit_head(torch.from_numpy(features), encoded, np.arange(60), task, thirds)
    return features @ weight.numpy().T + bias.numpy(), np.concatenate(held_out)


@pytest.fixture
def one_strength(monkeypatch):
    monkeypatch.setattr(linear_head, "_STRENGTHS", np.array([0.1]))


def test_regression_is_scikit_learns_ridge(one_strength):
    outputs, _ = fit(np.column_stack([SIGNAL, np.ones(60)]), RIDGE)
    np.testing.assert_allclose(outputs[:, 0], Ridge(0.1 * 60).fit(FEATURES, SIGNAL).predict(FEATURES), atol=2e-3)


def test_classification_is_scikit_learns_logistic_regression(one_strength):
    classes = np.digitize(SIGNAL, [-0.7, 0.7])
    outputs, _ = fit(np.eye(3)[classes], Classification(classes=["a", "b", "c"]))
    expected = LogisticRegression(C=1 / (2 * 0.1 * 60), tol=1e-8).fit(FEATURES, classes).predict_proba(FEATURES)
    np.testing.assert_allclose(torch.from_numpy(outputs).softmax(1), expected, atol=2e-3)


def test_the_strength_is_chosen_on_patients_that_the_head_has_not_seen():
    noise = RANDOM.normal(size=60)
    outputs, held_out = fit(np.column_stack([noise, np.ones(60)]), RIDGE)
    assert outputs.std() < 0.5 * noise.std()  # the weakest penalty would fit it exactly
    assert np.corrcoef(held_out[:, 0], noise)[0, 1] < 0.4
    _, held_out = fit(np.column_stack([SIGNAL, np.ones(60)]), RIDGE, FEATURES[:, :6].copy())
    np.testing.assert_allclose(held_out[:, 0], SIGNAL, atol=0.03)


def test_held_out_patients_targets_have_no_say_in_their_own_head(one_strength):
    targets = np.column_stack([SIGNAL, np.ones(60)])
    changed = targets.copy()
    changed[:20, 0] = 5 * RANDOM.normal(size=20)
    (_, before), (_, after) = fit(targets, RIDGE), fit(changed, RIDGE)
    np.testing.assert_allclose(after[:20], before[:20])
