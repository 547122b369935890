"""A population with its bags: all that a study needs to know of it before splitting."""

import functools
from collections import Counter
from dataclasses import dataclass
from typing import Any

from slidelake._util.console import log
from slidelake._util.settings import digest
from slidelake.data.sql.bag_rows import Part, PatientKey
from slidelake.data.sql.session import Session
from slidelake.data.store.fingerprints import fingerprints
from slidelake.data.store.run_record import PatientSetRecord
from slidelake.data.store.store import Store, StoredExtractor
from slidelake.errors import InputError, counted, some
from slidelake.models.network import MODELS
from slidelake.training.configuration import Configuration
from slidelake.workflows.study.fit_groups import BagSource
from slidelake.workflows.study.linking import Fingerprints, Links, link_patients
from slidelake.workflows.study.population import Population, chosen_bags, chosen_slides
from slidelake.workflows.study.study_file import Study


@dataclass
class StudyData:
    """All that a study does with one population."""

    population: Population
    configurations: dict[str, Configuration]
    sources: dict[str, BagSource]
    """By extractor."""
    notes: list[str]
    links: Links
    fingerprints: dict[str, Fingerprints]
    """By extractor."""

    @functools.cached_property
    def settings(self) -> dict[str, dict[str, Any]]:
        return {name: it.flat() for name, it in self.configurations.items()}

    @property
    def training_count(self) -> int:
        """These patients come first, before the external sets'."""
        return len(self.population.own.targets)

    @functools.cached_property
    def training_digests(self) -> dict[str, str]:
        """By extractor: all of the data that decides a fit's weights."""
        own, groups = self.population.own, self.links.groups[: self.training_count]
        task = own.task.model_dump(mode="json", exclude={"loss", *own.task.scoring_settings})
        shared = digest(task, list(own.targets), own.matrix().tolist(), groups.tolist())
        return {
            name: digest(shared, source.first(self.training_count).digest()) for name, source in self.sources.items()
        }

    def describe(self) -> dict[str, PatientSetRecord]:
        return {
            split: {"patients": len(it.targets), "targets": it.task.describe(it.matrix()), "left_out": it.left_out}
            for split, it in self.population.patient_sets.items()
        }

    def announce(self) -> None:
        for split, patient_set in self.describe().items():
            name = self.population.name if split == "test" else f"{split} (external)"
            log.info("%s: %s; %s.", name, counted(patient_set["patients"], "patient"), patient_set["targets"])
            for why, patients in patient_set["left_out"].items():
                log.info("  Left out, %s: %s (%s).", why, f"{len(patients):,}", some((it for _, it in patients), 2))
        for note in self.notes:
            log.info("  %s.", note)
        if copies := [" = ".join(name for _, name in patients) for patients in self.links.copies]:
            log.warning("These patients have the same slide: %s. Check whose it is.", some(copies))


def assemble_study_data(snapshot: Store, session: Session, study: Study, population: Population) -> StudyData:
    """Only patients whom every extractor can see take part, so that all are compared on the same."""
    configurations = study.configurations(population.own.task)
    names = list(dict.fromkeys(it.extractor for it in configurations.values()))
    slides = chosen_slides(session, population)
    bags = {name: chosen_bags(session, population, name, study.patches) for name in names}
    _leave_out_unchosen(population, slides)
    for name in names:
        embedded = chosen_bags(session, population, name, None) if study.patches else bags[name]
        population.keep(embedded, f"no vectors of {name}")
        population.keep(bags[name], f"the `patches` condition is false or NULL for every patch of {name}")
    patients, targets, task = population.patients, population.targets, population.own.task
    sources = {
        name: BagSource(
            snapshot, snapshot.extractor(name), patients, [bags[name][it] for it in patients], targets, task
        )
        for name in names
    }
    for name, configuration in configurations.items():
        _check(name, configuration, sources[configuration.extractor], session)
    contents = _fingerprints(snapshot, names, patients)
    links = link_patients(study, population, contents.values())
    notes = [*_population_notes(session, population), *_slide_notes(slides, sources, set(patients)), *links.notes]
    notes += [note for source in sources.values() for note in mixed_filter_notes(source.extractor, source.bags)]
    return StudyData(population, configurations, sources, notes, links, contents)


def sketch_study_data(store: Store, session: Session, study: Study, population: Population) -> StudyData:
    """Before embedding, when who will have vectors is not known: everyone who has slides, and no sources."""
    _leave_out_unchosen(population, chosen_slides(session, population))
    contents = _fingerprints(store, study.extractor_names, population.patients)
    links = link_patients(study, population, contents.values())
    notes = [*_population_notes(session, population), *links.notes]
    return StudyData(population, study.configurations(population.own.task), {}, notes, links, contents)


def _fingerprints(store: Store, extractors: list[str], patients: list[PatientKey]) -> dict[str, Fingerprints]:
    """Slides that are not in a bag count too, because they show just as well who a patient is."""
    wanted = set(patients)
    rows = [row for row in store["slides"].read().to_pylist() if (row["cohort"], row["patient"]) in wanted]
    owners = {(row["cohort"], row["slide"]): row["patient"] for row in rows}
    found: dict[str, Fingerprints] = {name: {patient: {} for patient in patients} for name in extractors}
    for name in extractors:
        for (cohort, slide), own in sorted(fingerprints(store, name, rows).items()):
            found[name][cohort, owners[cohort, slide]] |= dict.fromkeys(own, slide)
    return found


def _leave_out_unchosen(population: Population, slides: list[dict[str, Any]]) -> None:
    chosen = {(it["cohort"], it["patient"]) for it in slides if it["chosen"]}
    population.keep(chosen, "every slide is excluded, or fails the `slides` condition")


def _population_notes(session: Session, population: Population) -> list[str]:
    cohorts, named = {cohort for cohort, _ in population.patients}, set(population.everyone)
    known = session.sql("SELECT DISTINCT cohort, patient FROM slides").fetchall()
    count = sum(cohort in cohorts and (cohort, patient) not in named for cohort, patient in known)
    return population.notes + ([f"Patients with slides whom the query does not give: {count:,}"] if count else [])


def _slide_notes(slides: list[dict[str, Any]], sources: dict[str, BagSource], patients: set[PatientKey]) -> list[str]:
    own = [it for it in slides if (it["cohort"], it["patient"]) in patients]
    chosen = sum(it["chosen"] for it in own)
    counts = {"are excluded, or fail the `slides` condition": len(own) - chosen}
    for name, source in sources.items():
        used = {(part.cohort, part.slide) for bag in source.bags for part in bag}
        counts[f"give no patches of {name}"] = chosen - len(used)
    return [f"Slides that {why}: {count:,}" for why, count in counts.items() if count]


def _check(name: str, configuration: Configuration, source: BagSource, session: Session) -> None:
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


def mixed_filter_notes(extractor: StoredExtractor, bags: list[list[Part]]) -> list[str]:
    versions = Counter(part.filter_version for bag in bags for part in bag if part.filter_version)
    if len(versions) < 2 or not extractor.depends_on_filter:
        return []
    counts = ", ".join(f"{counted(count, 'slide')} by version {version}" for version, count in sorted(versions.items()))
    return [
        f"The slides of {extractor.name} were cut by different versions of the tissue filter: {counts}. "
        "A model may learn the difference. To cut all alike, run "
        f"`slidelake remove COHORT --extractor {extractor.name}` for each cohort with older slides, and embed again"
    ]
