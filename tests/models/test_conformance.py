"""What every model must do. A new one in MODELS is tested here without being named."""

import numpy as np
import pytest
import safetensors.torch
import torch
from torch.testing import assert_close

from slidelake.models import aggregator
from slidelake.models.bag import Patches
from slidelake.models.network import MODELS
from tests.models import cohorts
from tests.models.cohorts import (
    SIMILARITIES,
    TASKS,
    VMAP_FALLBACK,
    batch,
    fit,
    network_of,
    planted,
    random_patients,
    score,
)

VARIANTS = [
    *({"model": name} for name in MODELS),
    {"model": "attmil", "dropout": 0.25},
    {"model": "tangle", "pooling": "sigmoid_mean"},
    {"model": "sure", "neighbours": "random"},
    *({"model": "pathohr", "similarity": it} for it in SIMILARITIES if it != "cosine"),
    {"model": "pathohr", "readout": "cls"},
    {"model": "attmil", "merge": True},
    {"model": "sure", "merge": True, "similarity": "tome"},
]
pytestmark = [
    pytest.mark.parametrize("settings", VARIANTS, ids=lambda it: "-".join(map(str, it.values()))),
    VMAP_FALLBACK,
]


@pytest.mark.parametrize("training", [False, True])
def test_padding_changes_neither_outputs_nor_gradients(settings, training):
    network, patients = network_of(settings).train(training), random_patients(1, 2, 7, 21)

    def outputs_and_gradients(*bags):
        outputs = torch.cat([network(bag)[0] for bag in bags])
        return outputs, torch.autograd.grad(outputs.sum(), list(network.parameters()), materialize_grads=True)

    assert_close(
        outputs_and_gradients(batch(patients, extra=12)), outputs_and_gradients(*(batch([it]) for it in patients))
    )


def test_patch_order_changes_nothing(settings):
    network, (patient,), order = network_of(settings), random_patients(37), np.random.default_rng(0).permutation(37)
    stored, shuffled = batch([patient]), batch([Patches(patient.vectors[order], patient.positions[order])])
    assert_close(network(shuffled), network(stored))
    assert_close(network.attention(shuffled), network.attention(stored)[:, order])


def test_a_bag_of_one_is_read(settings):
    network, bag = network_of(settings), batch(random_patients(1, 1))
    first, second = network(bag)[0]
    assert (first - second).abs() > 1e-9  # and so neither is NaN
    assert_close(network.attention(bag), torch.ones(2, 1, dtype=torch.float64))


def test_attention_is_shared_among_the_real_patches(settings):
    bag = batch(random_patients(3, 8, 9, 30), extra=3)
    attention = network_of(settings).attention(bag)
    assert_close(attention.sum(1), torch.ones(4, dtype=torch.float64))
    assert torch.equal(attention > 0, bag.mask)
    assert (attention[-1, :30].std() > 1e-6) == (settings["model"] != "linear")


def test_every_patch_counts(settings):
    bag = batch(random_patients(8, 33))
    network_of(settings)(bag._replace(features=bag.features.requires_grad_()))[0].sum().backward()
    assert torch.equal(bag.features.grad.abs().sum(-1) > 0, bag.mask)


def test_running_in_parts_changes_nothing(settings, monkeypatch):
    network, bag = network_of(settings).train(), batch(random_patients(50, 27))

    def results():
        outputs = network(bag)[0]
        gradients = torch.autograd.grad(outputs.sum(), list(network.parameters()), materialize_grads=True)
        return outputs, gradients, network.attention(bag)

    whole = results()
    monkeypatch.setitem(aggregator.PATCHES_AT_ONCE, "cpu", 10)
    assert_close(results(), whole)


@pytest.mark.parametrize(("task", "least"), [("regression", 0.8), ("classification", 0.85), ("survival", 0.72)])
def test_it_learns_a_planted_signal(settings, task, least):
    assert score(planted(), settings, TASKS[task]) > least


def test_stacked_fits_equal_lone_ones_and_survive_saving(settings, tmp_path):
    settings, task = settings | {"epochs": 1, "learning_rate": 1e-3}, TASKS["regression"]
    cohort = cohorts.Cohort(planted().patients[:100], planted().rows[:100])
    for fold, stacked in enumerate(fit(cohort, settings, task, folds=(0, 1))):
        (alone,) = fit(cohort, settings, task, folds=[fold])
        np.testing.assert_allclose(stacked.outputs, alone.outputs, atol=2e-4)

    safetensors.torch.save_file(alone.state, tmp_path / "weights")
    network, loaded = network_of(settings, seed=1), safetensors.torch.load_file(tmp_path / "weights")
    network.load_state_dict({name: loaded[name] for name in network.state_dict()})
    test = cohort.split(1).test
    bag = batch([cohort.patients[it] for it in test])
    outputs = network(bag._replace(keys=cohorts.first_evaluation_keys(len(test))))[0]
    np.testing.assert_allclose(outputs.detach(), alone.outputs[test], atol=1e-4)
