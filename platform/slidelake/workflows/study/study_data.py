"""A population with its bags: all that a study needs to know of it before splitting."""

import functools
from collections import Counter
from dataclasses import dataclass
from typing import Any

from slidelake._util.console import log
from slidelake._util.settings import digest
from slidelake.data.sql.bag_rows import Part, PatientKey
from slidelake.data.sql.session import Session
from slidelake.data.store.run_record import PatientSetRecord
from slidelake.data.store.store import Store, StoredExtractor
from slidelake.errors import InputError, counted, some
from slidelake.models.network import MODELS
from slidelake.training.configuration import Configuration
from slidelake.workflows.study.fit_groups import BagSource
from slidelake.workflows.study.linking import Links, link_patients
from slidelake.workflows.study.population import Population
from slidelake.workflows.study.study_file import Study


@dataclass
class StudyData:
    """One population with its configurations, its bags, and the groups that must not be split."""

    population: Population
    configurations: dict[str, Configuration]
    sources: dict[str, BagSource]  # by extractor
    notes: list[str]
    links: Links

    @functools.cached_property
    def settings(self) -> dict[str, dict[str, Any]]:
        """Each configuration's settings, under the names that a study file gives them."""
        return {name: configuration.flat() for name, configuration in self.configurations.items()}

    @functools.cached_property
    def training_digests(self) -> dict[str, str]:
        """For each extractor, a digest of all the data that decide a fit's weights."""
        training = self.population.training
        count = len(training.targets)
        task = training.task.model_dump(mode="json", exclude={"loss", *training.task.scoring_settings})
        shared = digest(task, list(training.targets), training.matrix().tolist(), self.links.groups[:count].tolist())
        return {name: digest(shared, source[:count].digest) for name, source in self.sources.items()}

    def describe(self) -> dict[str, PatientSetRecord]:
        """Return each patient set as the run's record holds it."""
        return {split: patient_set.describe() for split, patient_set in self.population.patient_sets.items()}

    def announce(self) -> None:
        """Tell the user who takes part, who was left out, and why."""
        for split, patient_set in self.describe().items():
            name = self.population.name if split == "test" else f"{split} (external)"
            log.info("%s: %s; %s.", name, counted(patient_set["patients"], "patient"), patient_set["targets"])
            for why, patients in patient_set["left_out"].items():
                examples = some((patient for _, patient in patients), 2)
                log.info("  Left out %s (%s): %s.", counted(len(patients), "patient"), examples, why)
        for note in self.notes:
            log.info("  %s.", note)
        if copies := [" = ".join(name for _, name in patients) for patients in self.links.copies]:
            log.warning("These patients have the same slide: %s. Check whose it is.", some(copies))


def assemble_study_data(snapshot: Store, session: Session, study: Study, population: Population) -> StudyData:
    """Gather a population's bags. Patients need vectors of every extractor, so that all are compared fairly."""
    task = population.training.task
    configurations = study.configurations(task)
    names = list(dict.fromkeys(configuration.extractor for configuration in configurations.values()))
    slides = population.list_slides(session)
    bags = {name: population.bags(session, name, study.patches) for name in names}
    _leave_out_unchosen(population, slides)
    for name in names:
        embedded = population.bags(session, name, None) if study.patches else bags[name]
        population.keep(embedded, f"no vectors of {name}")
        population.keep(bags[name], f"the `patches` condition is false or NULL for every patch of {name}")
    patients = population.patients
    targets = population.targets
    sources = {}
    for name in names:
        in_order = [bags[name][patient] for patient in patients]
        sources[name] = BagSource(snapshot, snapshot.extractor(name), patients, in_order, targets, task)
    for name, configuration in configurations.items():
        _require_usable_bags(name, configuration, sources[configuration.extractor], session)
    links = link_patients(snapshot, study, population, names)
    notes = [*_population_notes(session, population), *_slide_notes(slides, sources, set(patients)), *links.notes]
    notes += [note for source in sources.values() for note in _mixed_filter_notes(source.extractor, source.bags)]
    return StudyData(population, configurations, sources, notes, links)


def sketch_study_data(store: Store, session: Session, study: Study, population: Population) -> StudyData:
    """Gather what is known before embedding: everyone who has slides takes part, and there are no bags."""
    _leave_out_unchosen(population, population.list_slides(session))
    links = link_patients(store, study, population, study.extractor_names)
    notes = [*_population_notes(session, population), *links.notes]
    return StudyData(population, study.configurations(population.training.task), {}, notes, links)


def _leave_out_unchosen(population: Population, slides: list[dict[str, Any]]) -> None:
    chosen = {(slide["cohort"], slide["patient"]) for slide in slides if slide["chosen"]}
    population.keep(chosen, "every slide is excluded, or fails the `slides` condition")


def _population_notes(session: Session, population: Population) -> list[str]:
    cohorts = {cohort for cohort, _ in population.patients}
    named = set(population.everyone)
    known = session.sql("SELECT DISTINCT cohort, patient FROM slides").fetchall()
    count = sum(cohort in cohorts and (cohort, patient) not in named for cohort, patient in known)
    return population.notes + ([f"The query's result lacks {counted(count, 'patient')} with slides"] if count else [])


def _slide_notes(slides: list[dict[str, Any]], sources: dict[str, BagSource], patients: set[PatientKey]) -> list[str]:
    studied = [slide for slide in slides if (slide["cohort"], slide["patient"]) in patients]
    chosen = sum(slide["chosen"] for slide in studied)
    counts = {"Exclusions and the `slides` condition leave out": len(studied) - chosen}
    for name, source in sources.items():
        used = {(part.cohort, part.slide) for bag in source.bags for part in bag}
        counts[f"No patches of {name} come from"] = chosen - len(used)
    return [f"{opening} {counted(count, 'slide')}" for opening, count in counts.items() if count]


def _require_usable_bags(name: str, configuration: Configuration, source: BagSource, session: Session) -> None:
    if configuration.largest_bag(max(source.lengths)) > (limit := configuration.max_patches):
        raise InputError(
            f"{name}: {configuration.model} takes bags of up to {limit:,} patches. Lower its bag size, or exclude it."
        )
    if configuration.needs_positions and source.extractor.imported:
        sql = "SELECT cohort, slide FROM patches WHERE extractor = $name AND patch = 0 AND x IS NULL AND x_um IS NULL"
        unknown = set(session.sql(sql, {"name": source.extractor.name}).fetchall())
        if lost := [part.slide for bag in source.bags for part in bag if (part.cohort, part.slide) in unknown]:
            remedy = "Choose another model" if MODELS[configuration.model].needs_positions else "Set `positions: false`"
            raise InputError(f"{name} needs patches' coordinates, and {some(lost, 2)} came without them. {remedy}.")


def _mixed_filter_notes(extractor: StoredExtractor, bags: list[list[Part]]) -> list[str]:
    versions = Counter(part.filter_version for bag in bags for part in bag if part.filter_version)
    if len(versions) < 2 or not extractor.depends_on_filter:
        return []
    counts = ", ".join(f"{counted(count, 'slide')} by version {version}" for version, count in sorted(versions.items()))
    return [
        f"The slides of {extractor.name} were cut by different versions of the tissue filter: {counts}. "
        "A model may learn the difference. To cut all alike, run "
        f"`slidelake remove COHORT --extractor {extractor.name}` for each cohort with older slides, and embed again"
    ]
