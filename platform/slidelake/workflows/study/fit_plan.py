"""The splits and fits that a study needs."""

import functools
import hashlib
from dataclasses import replace
from importlib import resources
from typing import Any

import numpy as np
import pyarrow as pa

from slidelake._util.settings import digest
from slidelake._util.version import __version__
from slidelake.data.sql.session import Session
from slidelake.training.configuration import Upsampling
from slidelake.training.fits import TRAINING_VERSION
from slidelake.training.splits import Split, Splitter
from slidelake.workflows.study.fit_groups import FitGroup
from slidelake.workflows.study.population import Population, about_patients
from slidelake.workflows.study.study_data import StudyData
from slidelake.workflows.study.study_file import Study

_DECIDING_CODE = ("models", "tasks", "tasks/metrics", "training", "training/bags", "workflows/study")


@functools.cache
def code_version() -> str:
    """Return the release, with a digest of the code that decides results. A run of other code is scored again."""
    found = hashlib.sha256()
    for folder in _DECIDING_CODE:
        for file in sorted(resources.files("slidelake").joinpath(folder).iterdir(), key=lambda file: file.name):
            found.update(file.read_bytes() if file.is_file() else b"")
    return f"{__version__}+{found.hexdigest()[:12]}"


def plan_splits(study: Study, study_data: StudyData) -> list[Split]:
    """Split the training patients once for each seed and fold, and once more for each seed's refit."""
    training = study_data.population.training
    groups = study_data.links.groups[: len(training.targets)]
    splits = []
    with about_patients(study_data.population.name):
        splitter = Splitter(training.task.strata(training.matrix()), groups, study.validation_share)
        for seed in study.seeds:
            if isinstance(study.split, str):
                splits += splitter.given([training.given_split[patient] for patient in training.targets], seed)
            elif study.split:
                splits += splitter.holdout(study.split, seed)
            elif study.folds:
                splits += splitter.folds(study.folds, seed)
            if study.final == "refit":
                splits.append(splitter.around(np.empty(0, int), seed, None))
    return splits


def plan_fits(session: Session, study: Study, study_data: StudyData) -> dict[str, FitGroup]:
    """Plan a population's fits, by configuration. A fit's key digests all that decides its weights."""
    population = study_data.population
    splits = plan_splits(study, study_data)
    sources = study_data.sources
    external = {name: sources[name][len(population.training.targets) :] for name in sources if population.external}

    @functools.cache
    def with_digests(upsampling: Upsampling | None) -> list[tuple[Split, str]]:
        upsampled = [_upsample(session, split, population, upsampling) for split in splits] if upsampling else splits
        return [(split, _split_digest(split)) for split in upsampled]

    fits = {}
    for name, configuration in study_data.configurations.items():
        extractor = configuration.extractor
        shared = digest(TRAINING_VERSION, study_data.training_digests[extractor], configuration.flat())
        keyed = {digest(shared, split_digest): split for split, split_digest in with_digests(configuration.upsampling)}
        fits[name] = FitGroup(sources[extractor], configuration, keyed, external.get(extractor))
    return fits


def _split_digest(split: Split) -> str:
    return digest(split.seed, split.fold, [part.tolist() for part in (split.train, split.validation, split.extra)])


def _target_bins(
    session: Session, split: Split, population: Population, upsampling: Upsampling
) -> list[dict[str, Any]]:
    """Sort a fit's training patients into bins by their target. Each class is a bin."""
    known = split.train[population.training.task.importance(population.targets[split.train]) > 0]
    session.add("training_fold", pa.table({"patient": known, "target": population.targets[known, 0]}))
    classes = len(getattr(population.training.task, "classes", ()))
    settings = upsampling.model_dump() | ({"bins": classes} if classes else {})
    return session.table(session.query("label_distribution", patients="FROM training_fold", **settings)).to_pylist()


def _upsample(session: Session, split: Split, population: Population, upsampling: Upsampling) -> Split:
    random = np.random.default_rng([split.seed, 0 if split.fold is None else 1 + split.fold])
    bins = _target_bins(session, split, population, upsampling)
    extra = [random.choice(row["members"], row["added"]) for row in bins if row["added"]]
    return replace(split, extra=np.concatenate([split.extra, *extra]))


def distributions(session: Session, population: Population, fits: dict[str, FitGroup]) -> list[dict[str, Any]]:
    """Count the first fit's targets before and after each kind of upsampling in the grid."""
    first_splits = {group.configuration.upsampling: next(iter(group.splits.values())) for group in fits.values()}
    found = []
    for upsampling, split in first_splits.items():
        if upsampling:
            bins = _target_bins(session, split, population, upsampling)
            found.append({"settings": upsampling.model_dump(), "bins": [row | {"members": None} for row in bins]})
    return found
