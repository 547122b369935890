"""Every model, task and tier gives on a GPU what it gives on a CPU, and no step waits for the device."""

import gc
import weakref

import numpy as np
import pytest
import torch

from slidelake._util.devices import tf32
from slidelake.training.bags.kmeans import cluster_patients
from slidelake.training.bags.pool import Pool
from slidelake.training.fits import train
from slidelake.training.graphs import GraphedStep, recordable
from slidelake.training.splits import Split
from tests.models.cohorts import CPU, DIM, TASKS, VMAP_FALLBACK, Cohort, configuration_of, planted, read
from tests.models.test_conformance import VARIANTS

pytestmark = VMAP_FALLBACK
COHORT = Cohort(planted().patients[:40], planted().rows[:40])
EVERYONE = np.arange(40)
SPLITS = [Split(0, fold, EVERYONE[fold:24], EVERYONE[24:32], EVERYONE[32:], EVERYONE) for fold in range(2)]
PACE = {"epochs": 1, "batch_size": 8, "learning_rate": 1e-3, "pretraining_epochs": 1, "pretraining_batch_size": 8}
WITHOUT_GRAPHS = "without CUDA graphs"


def outputs(device, settings, *, task="regression", tier="device", fits=2):
    vectors = [patient.vectors for patient in COHORT.patients]
    pool = Pool(COHORT.patients, list(map(len, vectors)), DIM, device, tier)
    pool.clusters[3] = list(cluster_patients(vectors, 3, device))
    labelled = read(COHORT, TASKS[task])
    configuration = configuration_of(PACE | settings, labelled.task)
    return np.stack([fit.outputs for fit in train(SPLITS[:fits], configuration, labelled.task, pool, labelled.targets)])


def require_same(gpu, caplog, settings, **options):
    expected = outputs(CPU, settings, **options)
    with gpu.in_use():
        found = outputs(gpu.device, settings, **options)
    # A GPU trains in TF32, and Adam turns the rounding of a tiny gradient into a whole step.
    np.testing.assert_allclose(found, expected, atol=5e-3 if gpu.real else 2e-4)
    if gpu.real:
        assert WITHOUT_GRAPHS not in caplog.text


@pytest.mark.parametrize("fits", [1, 2])
@pytest.mark.parametrize("settings", VARIANTS, ids=lambda settings: "-".join(map(str, settings.values())))
def test_every_model(gpu, caplog, settings, fits):
    require_same(gpu, caplog, settings, fits=fits)


@pytest.mark.parametrize(("task", "loss"), [(name, loss) for name, task in TASKS.items() for loss in task.losses])
def test_every_task_and_loss(gpu, caplog, task, loss):
    require_same(gpu, caplog, {"loss": loss}, task=task)


@pytest.mark.parametrize("tier", ["device", "memory", "disk"])
@pytest.mark.parametrize("sampling", ["cluster_weighted", "clustered_random", "random"])
def test_every_tier_and_sampling(gpu, caplog, tier, sampling):
    require_same(gpu, caplog, {"bag_size": 7, "sampling": sampling}, tier=tier)


@pytest.mark.parametrize("settings", [{"objective": "infonce"}, {"objective": "masked"}, {"probe": True}])
def test_pretraining(gpu, caplog, settings):
    require_same(gpu, caplog, {"model": "tangle", "pretrain": True} | settings)


@pytest.mark.parametrize("tier", ["device", "memory"])
@pytest.mark.parametrize("model", ["attmil", "sure", "pathohr"])
def test_more_steps_bring_no_more_waits(gpu, model, tier):
    waits = []
    for batch_size in (8, 2):
        with gpu.in_use():
            outputs(gpu.device, {"model": model, "batch_size": batch_size, "bag_size": 6}, tier=tier)
        waits.append(gpu.waits)
    assert 0 < waits[1] <= waits[0]


def test_windows_of_nothing_but_padding_spoil_no_gradient(gpu, caplog):
    require_same(gpu, caplog, {"model": "pathohr", "window": 2, "merge_width": 64}, fits=1)


@pytest.mark.parametrize("settings", [{}, {"model": "tangle", "pretrain": True}])
def test_a_finished_fit_lets_go_of_its_graphs_and_bags_at_once(gpu, settings, monkeypatch):
    made = weakref.WeakSet()
    for kind in (GraphedStep, Pool):
        monkeypatch.setattr(kind, "__init__", noting(kind.__init__, made))
    gc.disable()
    try:
        with gpu.in_use():
            outputs(gpu.device, settings)
        assert not made
    finally:
        gc.enable()


def noting(initialise, made):
    def noted(self, *arguments):
        made.add(self)
        initialise(self, *arguments)

    return noted


def test_clusters_are_the_cpus_even_where_the_caller_allows_tf32(gpu):
    random = np.random.default_rng(0)
    patients = [random.normal(size=(count, 64)).astype(np.float16) for count in (300, 500)]
    expected = np.concatenate(list(cluster_patients(patients, 8, CPU)))
    with gpu.in_use(), tf32(allowed=True):
        found = np.concatenate(list(cluster_patients(patients, 8, gpu.device)))
        assert torch.backends.cuda.matmul.fp32_precision == "tf32"
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("fault", ["none", "reads a value", "depends on the host"])
def test_a_step_that_cannot_be_replayed_runs_plainly_and_says_so(gpu, caplog, fault):
    calls, results = [], []
    with gpu.in_use(), recordable(gpu.device):
        output = torch.zeros(3, device=gpu.device)

        def step(values):
            calls.append(fault)
            if fault == "reads a value":
                values.sum().item()
            torch.mul(values, 3 if fault == "depends on the host" and len(calls) == 3 else 2, out=output)

        graphed = GraphedStep(step, [output])
        for number in range(1, 6):
            graphed(torch.full((3,), float(number), device=gpu.device))
            results.append(output[0].item())
    assert results == [2, 4, 6, 8, 10]
    replays = gpu.real and fault == "none"
    assert (len(calls), caplog.text.count(WITHOUT_GRAPHS)) == ((3, 0) if replays else (6, 1))
