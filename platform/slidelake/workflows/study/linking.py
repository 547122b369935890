"""Which patients must stay on one side of a split: those who share a name, a slide's content or a group."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from slidelake._util.iteration import grouped
from slidelake.data.sql.bag_rows import PatientKey
from slidelake.data.store.fingerprints import fingerprints
from slidelake.data.store.store import Store
from slidelake.data.tables.merge_columns import comparable
from slidelake.errors import InputError, counted, itemised, some
from slidelake.training.splits import link
from slidelake.workflows.study.population import PatientSet, Population
from slidelake.workflows.study.study_file import Study

Fingerprints = dict[PatientKey, dict[str, str]]
"""For each patient, the fingerprints of their slides, each with the slide's name."""


@dataclass(frozen=True)
class Links:
    """The groups that a population's patients fall into, and what the user should know of them."""

    groups: np.ndarray  # a number for each patient, which counts only within their own set
    copies: list[list[PatientKey]]  # each is a set of patients who have the same slide
    notes: list[str]
    fingerprints: dict[str, Fingerprints]  # by extractor


def link_patients(store: Store, study: Study, population: Population, extractors: Sequence[str]) -> Links:
    """Group the patients. Refuse an external one who shares a name, a slide or a group with a training patient."""
    patients = set(population.patients)
    # Slides outside a bag show just as well who a patient is.
    rows = [row for row in store["slides"].read().to_pylist() if (row["cohort"], row["patient"]) in patients]
    owners = {(row["cohort"], row["slide"]): row["patient"] for row in rows}
    by_extractor: dict[str, Fingerprints] = {name: {key: {} for key in population.patients} for name in extractors}
    merged: Fingerprints = {patient: {} for patient in population.patients}
    for name in extractors:
        for (cohort, slide), contents in sorted(fingerprints(store, name, rows).items()):
            for found in (by_extractor[name], merged):
                found[cohort, owners[cohort, slide]] |= dict.fromkeys(contents, slide)
    _require_other_names(study, population)
    _require_other_slides(population, merged)
    _require_other_groups(study, population)
    groups = [_groups(study, patient_set, merged) for patient_set in population.patient_sets.values()]
    copies = _copies(merged)
    return Links(np.concatenate(groups), copies, list(_notes(study, population, copies)), by_extractor)


def _groups(study: Study, patient_set: PatientSet, contents: Fingerprints) -> np.ndarray:
    patients = list(enumerate(patient_set.targets))
    names = [(number, _person(study, patient)) for number, patient in patients]
    slides = [(number, fingerprint) for number, patient in patients for fingerprint in contents[patient]]
    groups = [(number, group) for number, patient in patients for group in _group_names(patient_set, patient)]
    return link(names, slides, groups, count=len(patients))


def _person(study: Study, patient: PatientKey) -> PatientKey | str:
    return patient if study.ids_are_local else patient[1].casefold()


def _group_names(patient_set: PatientSet, patient: PatientKey) -> list[str]:
    return [comparable(value) for value in patient_set.groups.get(patient, ())]


def _require_other_names(study: Study, population: Population) -> None:
    training = {_person(study, patient) for patient in population.training.targets}
    for split, patient_set in population.external.items():
        if both := [patient[1] for patient in patient_set.targets if _person(study, patient) in training]:
            raise InputError(
                f"{some(both)} are in both {population.name} and the external set {split}. Take them out of one "
                "query or, if they are different people of the same name, set `ids_are_local: true`."
            )


def _require_other_slides(population: Population, contents: Fingerprints) -> None:
    def slides(patient_set: PatientSet) -> list[tuple[str, str]]:
        return [
            (content, f"{slide} of {patient} in {cohort}")
            for cohort, patient in patient_set.targets
            for content, slide in contents[cohort, patient].items()
        ]

    training = dict(slides(population.training))
    for split, patient_set in population.external.items():
        copies = {slide: training[content] for content, slide in slides(patient_set) if content in training}
        if copies:
            summary = (
                f"The content of {counted(len(copies), 'slide')} is in both {population.name} and the external set "
                f"{split}, so that set is no test of the model. Take those patients out of one query, or `exclude` "
                "a slide that is not theirs:"
            )
            raise InputError(itemised(summary, [f"{copy} = {original}" for copy, original in copies.items()]))


def _require_other_groups(study: Study, population: Population) -> None:
    training = population.training
    taken = {group for patient in training.targets for group in _group_names(training, patient)}
    for split, patient_set in population.external.items():
        shared = [
            {value for value in patient_set.groups.get(patient, ()) if comparable(value) in taken}
            for patient in patient_set.targets
        ]
        if values := sorted(set().union(*shared)):
            raise InputError(
                f"group_by keeps each {study.group_by} on one side, but {population.name} shares {some(values)} with "
                f"{counted(sum(map(bool, shared)), 'patient')} of the external set {split}. Take those patients out "
                f"of one query or, if these are different groups of the same name, select a {study.group_by} in each "
                "query that tells them apart."
            )


def _copies(contents: Fingerprints) -> list[list[PatientKey]]:
    owners = grouped((fingerprint, patient) for patient, slides in contents.items() for fingerprint in slides)
    return [list(shared) for shared in sorted({tuple(patients) for patients in owners.values() if len(patients) > 1})]


def _notes(study: Study, population: Population, copies: list[list[PatientKey]]) -> Iterator[str]:
    sharing = {patient for patients in copies for patient in patients}
    if training := len(sharing & population.training.targets.keys()):
        yield f"Copies of slides link {counted(training, 'training patient')}. Linked patients share a fold"
    if external := len(sharing) - training:
        yield f"Copies of slides link {counted(external, 'external patient')}"
    for split, patient_set in population.external.items():
        if study.group_by and (ungrouped := len(patient_set.targets.keys() - patient_set.groups.keys())):
            yield (
                f"No {study.group_by} is known for {counted(ungrouped, 'patient')} of {split}, "
                "so it cannot be compared with the training patients'"
            )
