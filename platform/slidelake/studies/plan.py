"""The splits and fits that a study needs."""

import functools
import hashlib
from dataclasses import replace
from importlib import resources
from typing import Any

import numpy as np
import pyarrow as pa

from slidelake.cluster.trainer import External, Fits, Source
from slidelake.settings import digest
from slidelake.sql.session import Session
from slidelake.studies.arm import Arm
from slidelake.studies.population import Population, about
from slidelake.studies.study import Study
from slidelake.training.configuration import Upsampling
from slidelake.training.fits import TRAINING_VERSION
from slidelake.training.splits import Split, Splitter
from slidelake.version import __version__

_DECIDING_CODE = ("bags", "evaluation", "models", "studies", "tasks", "training")


@functools.cache
def code_version() -> str:
    """The release, and a digest of the code that decides results. A run of other code is scored again."""
    found = hashlib.sha256()
    for folder in _DECIDING_CODE:
        for file in sorted(resources.files("slidelake").joinpath(folder).iterdir(), key=lambda it: it.name):
            found.update(file.read_bytes() if file.is_file() else b"")
    return f"{__version__}+{found.hexdigest()[:12]}"


def plan_splits(study: Study, population: Population, groups: np.ndarray) -> list[Split]:
    roll, splits = population.own, []
    with about(population.name):
        splitter = Splitter(roll.task.strata(roll.matrix()), groups[: len(roll.targets)], study.validation_share)
        for seed in study.seeds:
            if isinstance(study.split, str):
                splits += splitter.given([roll.given_split[patient] for patient in roll.targets], seed)
            elif study.split:
                splits += splitter.holdout(study.split, seed)
            elif study.folds:
                splits += splitter.folds(study.folds, seed)
            if study.final == "refit":
                splits.append(splitter.around(np.empty(0, int), seed, None))
    return splits


def plan_study(session: Session, study: Study, arms: list[Arm]) -> tuple[list[Source], list[dict[str, Fits]]]:
    """All the arms' sources, and each arm's fits."""
    sources: list[Source] = []
    fits = []
    for arm in arms:
        splits = plan_splits(study, arm.population, arm.links.groups)
        fits.append(_plan_fits(arm, splits, sources, session))
    return sources, fits


def _plan_fits(arm: Arm, splits: list[Split], sources: list[Source], session: Session) -> dict[str, Fits]:
    """By configuration. A fit's key is a digest of all that decides its weights. The arm's sources join `sources`."""
    numbers: dict[str, int] = {}
    external: dict[str, External] = {}
    for extractor, source in arm.sources.items():
        numbers[extractor] = len(sources)
        sources.append(source)
        if arm.population.external:
            outside = source.after(arm.training_count)
            external[extractor] = External(len(sources), outside.digest(), len(outside.bags))
            sources.append(outside)

    @functools.cache
    def upsampled(upsampling: Upsampling | None) -> list[tuple[Split, str]]:
        own = [upsample(session, it, arm.population, upsampling) for it in splits] if upsampling else splits
        return [
            (it, digest(it.seed, it.fold, [part.tolist() for part in (it.train, it.validation, it.extra)]))
            for it in own
        ]

    fits = {}
    for name, it in arm.configurations.items():
        shared = digest(TRAINING_VERSION, arm.training_digests[it.extractor], it.flat())
        keyed = {digest(shared, own): split for split, own in upsampled(it.upsampling)}
        fits[name] = Fits(numbers[it.extractor], it, keyed, external.get(it.extractor))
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


def distributions(session: Session, arm: Arm, fits: dict[str, Fits]) -> list[dict[str, Any]]:
    """For each kind of upsampling in the grid, the first fit's targets before and after."""
    firsts = {it.configuration.upsampling: next(iter(it.splits.values())) for it in fits.values()}
    return [
        {
            "settings": kind.model_dump(),
            "bins": [it | {"members": None} for it in label_distribution(session, split, arm.population, kind)],
        }
        for kind, split in firsts.items()
        if kind
    ]
