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
from slidelake.workflows.study.fit_groups import BagSource, External, FitGroup
from slidelake.workflows.study.population import Population, about
from slidelake.workflows.study.study_data import StudyData
from slidelake.workflows.study.study_file import Study

_DECIDING_CODE = ("models", "tasks", "tasks/metrics", "training", "training/bags", "workflows/study")


@functools.cache
def code_version() -> str:
    """The release, and a digest of the code that decides results. A run of other code is scored again."""
    found = hashlib.sha256()
    for folder in _DECIDING_CODE:
        for file in sorted(resources.files("slidelake").joinpath(folder).iterdir(), key=lambda it: it.name):
            found.update(file.read_bytes() if file.is_file() else b"")
    return f"{__version__}+{found.hexdigest()[:12]}"


def plan_splits(study: Study, population: Population, groups: np.ndarray) -> list[Split]:
    patient_set, splits = population.own, []
    with about(population.name):
        splitter = Splitter(
            patient_set.task.strata(patient_set.matrix()), groups[: len(patient_set.targets)], study.validation_share
        )
        for seed in study.seeds:
            if isinstance(study.split, str):
                splits += splitter.given([patient_set.given_split[patient] for patient in patient_set.targets], seed)
            elif study.split:
                splits += splitter.holdout(study.split, seed)
            elif study.folds:
                splits += splitter.folds(study.folds, seed)
            if study.final == "refit":
                splits.append(splitter.around(np.empty(0, int), seed, None))
    return splits


def plan_study(
    session: Session, study: Study, all_data: list[StudyData]
) -> tuple[list[BagSource], list[dict[str, FitGroup]]]:
    """All the arms' sources, and each arm's fits."""
    sources: list[BagSource] = []
    fits = []
    for study_data in all_data:
        splits = plan_splits(study, study_data.population, study_data.links.groups)
        fits.append(_plan_fits(study_data, splits, sources, session))
    return sources, fits


def _plan_fits(
    study_data: StudyData, splits: list[Split], sources: list[BagSource], session: Session
) -> dict[str, FitGroup]:
    """By configuration. A fit's key is a digest of all that decides its weights. The arm's sources join `sources`."""
    numbers: dict[str, int] = {}
    external: dict[str, External] = {}
    for extractor, source in study_data.sources.items():
        numbers[extractor] = len(sources)
        sources.append(source)
        if study_data.population.external:
            outside = source.after(study_data.training_count)
            external[extractor] = External(len(sources), outside.digest(), len(outside.bags))
            sources.append(outside)

    @functools.cache
    def upsampled(upsampling: Upsampling | None) -> list[tuple[Split, str]]:
        own = [upsample(session, it, study_data.population, upsampling) for it in splits] if upsampling else splits
        return [
            (it, digest(it.seed, it.fold, [part.tolist() for part in (it.train, it.validation, it.extra)]))
            for it in own
        ]

    fits = {}
    for name, it in study_data.configurations.items():
        shared = digest(TRAINING_VERSION, study_data.training_digests[it.extractor], it.flat())
        keyed = {digest(shared, own): split for split, own in upsampled(it.upsampling)}
        fits[name] = FitGroup(numbers[it.extractor], it, keyed, external.get(it.extractor))
    return fits


def label_distribution(
    session: Session, split: Split, population: Population, upsampling: Upsampling
) -> list[dict[str, Any]]:
    """Of a fit's training patients. Classes get a bin each."""
    known = split.train[population.own.task.importance(population.targets[split.train]) > 0]
    session.add("training_fold", pa.table({"patient": known, "target": population.targets[known, 0]}))
    classes = len(getattr(population.own.task, "classes", ()))
    settings = upsampling.model_dump() | ({"bins": classes} if classes else {})
    return session.table(session.query("label_distribution", patients="FROM training_fold", **settings)).to_pylist()


def upsample(session: Session, split: Split, population: Population, upsampling: Upsampling) -> Split:
    random = np.random.default_rng([split.seed, 0 if split.fold is None else 1 + split.fold])
    bins = label_distribution(session, split, population, upsampling)
    extra = [random.choice(it["members"], it["added"]) for it in bins if it["added"]]
    return replace(split, extra=np.concatenate([split.extra, *extra]))


def distributions(session: Session, study_data: StudyData, fits: dict[str, FitGroup]) -> list[dict[str, Any]]:
    """For each kind of upsampling in the grid, the first fit's targets before and after."""
    firsts = {it.configuration.upsampling: next(iter(it.splits.values())) for it in fits.values()}
    return [
        {
            "settings": kind.model_dump(),
            "bins": [it | {"members": None} for it in label_distribution(session, split, study_data.population, kind)],
        }
        for kind, split in firsts.items()
        if kind
    ]
