"""From a study and a snapshot to the fits that it needs."""

import functools
import hashlib
from dataclasses import dataclass, replace
from importlib import resources

import numpy as np
import pyarrow as pa

from slidelake.cluster.trainer import Fits, Source
from slidelake.errors import InputError, some
from slidelake.models.network import MODELS
from slidelake.settings import digest
from slidelake.sql.bags import Part, PatientKey, assemble_bags
from slidelake.sql.session import Session
from slidelake.store.store import Store
from slidelake.studies.population import Population, about, chosen_slides
from slidelake.studies.study import Study
from slidelake.training.configuration import Configuration, Upsampling
from slidelake.training.splits import Split, Splitter, link
from slidelake.version import __version__

_DECIDING_CODE = ("bags", "evaluation", "models", "studies", "tasks", "training")


@functools.cache
def code_version() -> str:
    """The release, and a digest of the code that decides results: a fit from other code is not reused."""
    found = hashlib.sha256()
    for folder in _DECIDING_CODE:
        for file in sorted(resources.files("slidelake").joinpath(folder).iterdir(), key=lambda it: it.name):
            found.update(file.read_bytes() if file.is_file() else b"")
    return f"{__version__}+{found.hexdigest()[:12]}"


@dataclass
class Arm:
    """All that a study does with one population."""

    population: Population
    configurations: dict[str, Configuration]
    sources: dict[str, Source]
    """By extractor."""
    notes: list[str]
    groups: np.ndarray

    @functools.cached_property
    def data_digests(self) -> dict[str, str]:
        task, targets = self.population.own.task.model_dump(mode="json"), self.population.targets.tolist()
        shared = digest(task, self.population.patients, targets, self.groups.tolist())
        return {
            name: digest(shared, it.extractor.record["method"], [[part.identity() for part in bag] for bag in it.bags])
            for name, it in self.sources.items()
        }


def plan_arm(snapshot: Store, session: Session, study: Study, population: Population) -> Arm:
    """Only patients whom every extractor can see take part, so that all are compared on the same."""
    configurations = study.configurations(population.own.task)
    names = list(dict.fromkeys(it.extractor for it in configurations.values()))
    slides = chosen_slides(session, study, population.patients).to_pylist()
    bags = {
        it: assemble_bags(session, it, population.patients, slides=study.slides, patches=study.patches) for it in names
    }
    leave_out_unchosen(population, slides)
    for name in names:
        population.keep(bags[name], f"no vectors of {name}")
    patients, task = population.patients, population.own.task
    sources = {
        name: Source(
            snapshot, snapshot.extractor(name), patients, [bags[name][it] for it in patients], population.targets, task
        )
        for name in names
    }
    for name, configuration in configurations.items():
        _check(name, configuration, sources[configuration.extractor], session)
    groups = link_patients(snapshot, study, population, [bags[names[0]][it] for it in patients])
    return Arm(population, configurations, sources, _slide_notes(slides, sources, set(patients)), groups)


def leave_out_unchosen(population: Population, slides: list[dict]) -> None:
    chosen = {(it["cohort"], it["patient"]) for it in slides if it["chosen"]}
    population.keep(chosen, "every slide is excluded, or fails the `slides` condition")


def _slide_notes(slides: list[dict], sources: dict[str, Source], patients: set[PatientKey]) -> list[str]:
    own = [it for it in slides if (it["cohort"], it["patient"]) in patients]
    chosen = sum(it["chosen"] for it in own)
    counts = {"are excluded, or fail the `slides` condition": len(own) - chosen}
    for name, source in sources.items():
        counts[f"give no patches of {name}"] = chosen - len(
            {(it.cohort, it.slide) for bag in source.bags for it in bag}
        )
    return [f"Slides that {why}: {count:,}" for why, count in counts.items() if count]


def _check(name: str, configuration: Configuration, source: Source, session: Session) -> None:
    size, limit = configuration.bagging.bag_size, MODELS[configuration.model].max_patches
    if min(max(source.lengths), np.inf if size == "all" else size) > limit * (2 if configuration.merging else 1):
        raise InputError(
            f"{name}: {configuration.model} takes bags of up to {limit:,} patches. Set bag_size, or exclude it."
        )
    if configuration.needs_positions and source.extractor.imported:
        sql = "SELECT cohort, slide FROM patches WHERE extractor = $name AND patch = 0 AND x IS NULL AND x_um IS NULL"
        unknown = set(session.sql(sql, {"name": source.extractor.name}).fetchall())
        if lost := [part.slide for bag in source.bags for part in bag if (part.cohort, part.slide) in unknown]:
            remedy = "Choose another model" if MODELS[configuration.model].needs_positions else "Set `positions: false`"
            raise InputError(f"{name} needs patches' coordinates, and {some(lost, 2)} came without them. {remedy}.")


def link_patients(snapshot: Store, study: Study, population: Population, bags: list[list[Part]]) -> np.ndarray:
    """Groups of the training patients. Refuses an external patient who is, or shares a slide with, one of them."""
    patients, own = population.patients, len(population.own.targets)
    files = {(it["cohort"], it["slide"]): it["digest"] for it in snapshot["slides"].read().to_pylist()}
    names = [(number, it if study.ids_are_local else it[1].casefold()) for number, it in enumerate(patients)]
    copies = [(number, found) for number, bag in enumerate(bags) for it in bag if (found := files[it.cohort, it.slide])]
    people = link(names, copies, count=len(patients))
    if both := [patients[at][1] for at in own + np.flatnonzero(np.isin(people[own:], people[:own]))]:
        raise InputError(
            f"{some(both)} are in both {population.name} and an external set, by name or by a copy of a slide. "
            "Take them out of one query or, if they are different people of the same name, set `ids_are_local: true`."
        )
    grouped = [(number, value) for number in range(own) for value in population.own.groups.get(patients[number], ())]
    return link(list(enumerate(people[:own])), grouped, count=own)


def plan_splits(study: Study, population: Population, groups: np.ndarray) -> list[Split]:
    roll, splits = population.own, []
    with about(population.name):
        splitter = Splitter(roll.task.strata(roll.matrix()), groups, study.validation_share)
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


def plan_fits(arm: Arm, splits: list[Split], first_source: int, session: Session) -> dict[str, Fits]:
    """By configuration. A fit's key is a digest of all that decides it."""

    @functools.cache
    def upsampled(upsampling: Upsampling | None) -> list[tuple[Split, str]]:
        own = [upsample(session, it, arm.population, upsampling) for it in splits] if upsampling else splits
        return [
            (it, digest(it.seed, it.fold, [part.tolist() for part in (it.train, it.validation, it.extra)]))
            for it in own
        ]

    fits = {}
    for name, it in arm.configurations.items():
        shared = digest(code_version(), arm.data_digests[it.extractor], it.flat())
        keyed = {digest(shared, own): split for split, own in upsampled(it.upsampling)}
        fits[name] = Fits(first_source + list(arm.sources).index(it.extractor), it, keyed)
    return fits


def label_distribution(session: Session, split: Split, population: Population, upsampling: Upsampling) -> list[dict]:
    """Of a fit's training patients. Classes get a bin each."""
    session.add("training_fold", pa.table({"patient": split.train, "target": population.targets[split.train, 0]}))
    classes = len(getattr(population.own.task, "classes", ()))
    settings = upsampling.model_dump() | ({"bins": classes} if classes else {})
    return session.table(session.query("label_distribution", patients="FROM training_fold", **settings)).to_pylist()


def upsample(session: Session, split: Split, population: Population, upsampling: Upsampling) -> Split:
    random = np.random.default_rng([split.seed, 0 if split.fold is None else 1 + split.fold])
    bins = label_distribution(session, split, population, upsampling)
    extra = [random.choice(it["members"], it["added"]) for it in bins if it["added"]]
    return replace(split, extra=np.concatenate([split.extra, *extra]))


def distributions(session: Session, arm: Arm, fits: dict[str, Fits]) -> list[dict]:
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
