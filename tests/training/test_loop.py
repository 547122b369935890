import math
from collections import Counter
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from scipy.special import expit

from slidelake._util import onednn
from slidelake.models import aggregator
from slidelake.models.bag import Bag
from slidelake.tasks.classification import Classification
from slidelake.tasks.regression import Regression
from slidelake.training import loop
from slidelake.training.configuration import Optimiser, configure
from slidelake.training.fits import supervised_phase, train
from slidelake.training.splits import Split, Splitter
from slidelake.training.stack import Stack
from tests.training.planted import planted_patients, pool_of

TASK = Regression(thresholds=["median"])
PATIENTS, SHARES = planted_patients(41)
TARGETS = SHARES[:, None]
SPLITS = Splitter(TASK.strata(TARGETS), np.arange(41), 0.25).folds(3, seed=0)


def configuration(**settings):
    return configure({"extractor": "e", "width": 8, "epochs": 3, "learning_rate": 0.01} | settings, TASK, "test")


@pytest.mark.parametrize(
    "settings", [{}, {"batch_size": 4, "bag_size": 10, "sampling": "random", "dropout": 0.3, "clip": 0.05}]
)
def test_a_stacked_fit_gets_what_it_would_get_alone(settings):
    splits = [replace(SPLITS[0], extra=SPLITS[0].train[:7]), SPLITS[1], replace(SPLITS[1], seed=5)]
    arguments = configuration(**settings), TASK, pool_of(PATIENTS), TARGETS
    together = train(splits, *arguments)
    for split, stacked in zip(splits, together, strict=True):
        (alone,) = train([split], *arguments)
        np.testing.assert_allclose(stacked.outputs, alone.outputs, atol=1e-4)
        np.testing.assert_allclose(stacked.curves["training_loss"], alone.curves["training_loss"], rtol=1e-3)
    assert np.abs(together[1].outputs - together[2].outputs).max() > 0.01


def test_the_loop_is_pytorchs_adamw_with_its_one_cycle_schedule():
    """One patient, so that the order of the steps cannot differ."""
    settings, pool, only = configuration(epochs=40, standardise=False), pool_of(PATIENTS), np.array([3])
    torch.manual_seed(0)
    stack = Stack([network := settings.network(8, TASK)], pool.device)
    encoded = np.column_stack([SHARES, np.ones(41)])
    phase, _ = supervised_phase(stack, pool, [Split(0, 0, only, only, only, only)], settings, TASK, TARGETS, [encoded])
    scores = iter(range(0, -40, -1))
    phase = replace(phase, validate=lambda: torch.tensor([float(next(scores))]))
    loop.train_epochs(stack, pool, [loop.FitPlan(only, 0, 0)], phase, loop.Peers(), lambda: None)

    optimiser = torch.optim.AdamW(network.parameters(), betas=(0.95, 0.99), eps=1e-5, weight_decay=0.01)
    # PyTorch ends each phase one step before its share of the total.
    cycle = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.01, 41, pct_start=11 / 41, final_div_factor=1e5 / 25)
    features = torch.from_numpy(PATIENTS[3])[None]
    for _ in range(40):
        optimiser.zero_grad()
        outputs, _ = network(Bag(features, torch.ones(features.shape[:2], dtype=torch.bool), None, None))
        (outputs.sigmoid() - SHARES[3]).square().sum().backward()
        optimiser.step()
        cycle.step()
    torch.testing.assert_close(stack.state(0), dict(network.state_dict()), atol=1e-4, rtol=1e-3)


def test_halving_follows_the_sure_paper():
    shares = [loop.schedule(Optimiser(schedule="halving"), epoch, 1)[0] for epoch in (0, 4.9, 5, 10, 15, 20, 24.9)]
    assert shares == [1, 1, 1 / 2, 1 / 4, 1 / 8, 1 / 16, 1 / 16]


def test_a_batch_in_pieces_is_the_same_batch(monkeypatch):
    arguments = SPLITS[:2], configuration(batch_size=7, dropout=0.2), TASK, pool_of(PATIENTS), TARGETS
    whole = train(*arguments)
    monkeypatch.setitem(loop._PIECE_VALUES, "cpu", 25_000)
    for pieces, one in zip(train(*arguments), whole, strict=True):
        np.testing.assert_allclose(pieces.outputs, one.outputs, atol=1e-4)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this build of PyTorch has no oneDNN")
def test_pytorchs_private_onednn_operator_is_used_and_changes_no_result(monkeypatch):
    arguments = SPLITS[:1], configuration(batch_size=4), TASK, pool_of(PATIENTS), TARGETS
    (plain,) = train(*arguments)
    monkeypatch.setattr(onednn, "_FEWEST_PRODUCTS", 0)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    monkeypatch.setattr(onednn, "_product", product := mock.Mock(wraps=onednn._product))
    np.testing.assert_allclose(train(*arguments)[0].outputs, plain.outputs, atol=1e-4)
    assert product.called


def test_parts_that_are_computed_again_for_the_gradient_use_the_stacks_weights(monkeypatch):
    arguments = SPLITS[:1], configuration(model="tangle", batch_size=8, epochs=1), TASK, pool_of(PATIENTS), TARGETS
    (whole,) = train(*arguments)
    monkeypatch.setitem(aggregator.PATCHES_AT_ONCE, "cpu", 12)
    np.testing.assert_allclose(train(*arguments)[0].outputs, whole.outputs, atol=1e-4)


def test_the_checkpoint_is_the_one_with_the_lowest_validation_loss():
    noise = np.random.default_rng(1).random((41, 1))
    (fit,) = train(
        SPLITS[:1], configuration(epochs=12, learning_rate=0.1, batch_size=4), TASK, pool_of(PATIENTS), noise
    )
    own, curve = SPLITS[0].validation, fit.curves["validation_loss"]
    error = expit(fit.outputs[own, 0]) - TASK.encode(noise, fit.calibration)[own, 0]
    assert np.argmin(curve) < 11
    assert np.mean(error**2) == pytest.approx(min(curve), rel=1e-4)


def test_each_half_of_the_validation_patients_is_scored_at_the_checkpoint_that_the_other_would_choose():
    task, noise = Classification(classes=["a", "b"]), 1.0 * np.random.default_rng(1).integers(2, size=(41, 1))
    split = SPLITS[0]
    halves = split.validation_halves(noise)
    others = [replace(split, validation=split.validation[halves != half]) for half in (0, 1)]
    settings = configure({"extractor": "e", "width": 8, "epochs": 12, "learning_rate": 0.1, "batch_size": 4}, task, "")
    whole, *chosen = train([split, *others], settings, task, pool_of(PATIENTS), noise)
    for half, fit in enumerate(chosen):
        own = halves == half
        np.testing.assert_allclose(whole.impartial[own], fit.outputs[split.validation[own]], atol=1e-3)
    assert np.abs(whole.impartial - whole.outputs[split.validation]).max() > 0.1


@pytest.mark.parametrize("model", ["attmil", "linear"])
def test_the_test_fold_has_no_say_in_a_fit(model):
    split, other_targets, other_patients = SPLITS[0], TARGETS.copy(), list(PATIENTS)
    for number in split.test:
        other_targets[number], other_patients[number] = 50 - number, 9 * PATIENTS[number] + 4
    (first,), (second,) = (
        train([split], configuration(model=model, batch_size=4), TASK, pool_of(patients), targets)
        for patients, targets in ((PATIENTS, TARGETS), (other_patients, other_targets))
    )
    torch.testing.assert_close(first.state, second.state, rtol=0, atol=0)
    assert first.calibration == second.calibration


def test_each_order_of_an_epoch_is_equally_likely():
    counts = Counter(tuple(loop._shuffled(3, 0, epoch)) for epoch in range(3000))
    assert len(counts) == math.factorial(3)
    assert all(abs(count - 500) < 80 for count in counts.values())
