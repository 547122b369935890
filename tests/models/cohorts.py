"""Tiny synthetic cohorts with planted signals, and a short way to train on them."""

import functools
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from slidelake.models.bag import Bag, Patches, join_slides
from slidelake.models.noise import spawn
from slidelake.tasks.classification import Classification
from slidelake.tasks.regression import Regression
from slidelake.tasks.survival import Survival
from slidelake.training.bags.kmeans import cluster_patients
from slidelake.training.bags.pool import Pool
from slidelake.training.configuration import configure
from slidelake.training.fits import train
from slidelake.training.splits import Split

VMAP_FALLBACK = pytest.mark.filterwarnings("ignore:There is a performance drop")
DIM = 8
CPU = torch.device("cpu")
TASKS = {"regression": Regression(), "classification": Classification(), "survival": Survival()}
SIMILARITIES = ["pooled", "euclidean", "cosine", "attention", "semantic", "tome"]
TINY = {"width": 16, "merge_width": 16, "window": 8, "blocks": 1, "heads": 1, "depth": 2, "clusters": 3}
QUICK = {"epochs": 3, "batch_size": 32, "learning_rate": 1e-2, "bag_size": "all"}


@dataclass(frozen=True, eq=False)
class Cohort:
    patients: list[Patches]
    rows: pa.Table

    @functools.cached_property
    def pool(self):
        pool = Pool(self.patients, [len(it.vectors) for it in self.patients], DIM, CPU)
        pool.clusters[3] = list(cluster_patients((it.vectors for it in self.patients), 3, CPU))
        return pool

    def split(self, fold=0):
        """Half are tested, so that chance is told from skill. Later folds train on fewer."""
        count = len(self.patients)
        train, validation, test = np.split(np.arange(count), [2 * count // 5, count // 2])
        return Split(0, fold, train[20 * fold :], validation, test, np.arange(count))


def patient(vectors, rng, slides=1):
    """With the patches at distinct places."""
    places = np.column_stack(np.divmod(rng.choice(1000**2, len(vectors), replace=False), 1000))
    parts = zip(np.array_split(vectors.astype(np.float16), slides), np.array_split(places, slides), strict=True)
    return join_slides([part for part in parts if len(part[0])])


def outcomes(severity, rng):
    """A target of each kind that follows `severity`, from 0 to 1. About a third of the times are censored."""
    death, loss = rng.exponential(np.exp(-6 * (severity - 0.5))), rng.exponential(2.5, len(severity))
    return pa.table({"severity": severity, "time": np.minimum(death, loss), "event": death <= loss})


@functools.cache
def planted(*, signal=True):
    """The more severe, the more of a patient's patches are shifted. Without `signal`, outcomes are unrelated."""
    rng = np.random.default_rng(0)
    severity, patients = rng.random(240), []
    for number, share in enumerate(severity):
        vectors = rng.normal(size=(rng.integers(6, 15), DIM))
        vectors[: round(share * len(vectors)), :3] += 3
        patients.append(patient(rng.permutation(vectors), rng, slides=1 + number % 2))
    return Cohort(patients, outcomes(severity if signal else rng.random(240), rng))


def configuration_of(settings, task):
    model, pace = settings.get("model", "attmil"), {}
    if model == "sure":
        pace = {"learning_rate": 3e-3}
    elif model not in ("tangle", "pathohr") and not settings.get("merge"):  # without layer norms, learning is slow
        pace = {"learning_rate": 3e-2, "epochs": 6}
    return configure({"extractor": "e"} | TINY | QUICK | pace | settings, task, "test")


def read(cohort, task):
    severity = cohort.rows["severity"].to_numpy()
    target = severity > 0.5 if isinstance(task, Classification) else severity
    return task.read(cohort.rows.append_column("target", pa.array(target)))


def fit(cohort, settings, task, folds=(0,)):
    labelled = read(cohort, task)
    configuration = configuration_of(settings, labelled.task)
    return train([cohort.split(it) for it in folds], configuration, labelled.task, cohort.pool, labelled.targets)


def score(cohort, settings, task):
    """The task's main metric on the test patients."""
    (trained,), labelled, split = fit(cohort, settings, task), read(cohort, task), cohort.split()
    task, test = configuration_of(settings, labelled.task).adapt(labelled.task), split.test
    sides = {"train": split.train, "validation": split.validation}
    columns = task.decode(
        trained.outputs[test], task.finish(trained.calibration, labelled.targets, trained.outputs, **sides)
    )
    return task.metrics(np.ones((1, len(test))), labelled.targets[test], columns)[task.main_metric][0]


def network_of(settings, seed=0):
    """Untrained, and in float64, so that what should be equal is all but exactly so."""
    torch.manual_seed(seed)
    return configuration_of(settings, Regression()).network(DIM, Regression()).double().eval()


def random_patients(*lengths, seed=0):
    rng = np.random.default_rng(seed)
    return [patient(rng.normal(size=(length, DIM)), rng, slides=1 + length % 2) for length in lengths]


def batch(patients, *, extra=0):
    """Padded with noise, which no model may read."""
    features, positions = (
        pad_sequence([*map(torch.tensor, side), torch.zeros(max(map(len, side)) + extra, side[0].shape[1])], True)[:-1]
        for side in zip(*patients, strict=True)
    )
    mask = torch.arange(features.shape[1]) < torch.tensor([len(it.vectors) for it in patients])[:, None]
    features = torch.where(mask[..., None], features, 100 * torch.randn(features.shape))
    positions = torch.where(mask[..., None], positions, torch.rand(positions.shape))
    return Bag(features.double(), mask, positions.double(), torch.full((len(patients),), 7, dtype=torch.int32))


def first_evaluation_keys(count):
    return spawn(torch.zeros((), dtype=torch.int32), 0, 1).expand(count)
