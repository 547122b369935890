"""Who takes part in a study, who does not, and why."""

import itertools
from collections.abc import Container, Iterator, Sized
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from slidelake.data.sql.bag_rows import Part, PatientKey, assemble_bags, patients_table
from slidelake.data.sql.column_use import ColumnUse
from slidelake.data.sql.patients import Selection, patient_keys, select_patients
from slidelake.data.sql.session import Session
from slidelake.data.sql.slide_choice import scorable, undecided
from slidelake.data.sql.syntax import quoted
from slidelake.data.store.run_record import PatientSetRecord
from slidelake.errors import InputError, counted
from slidelake.tasks.classification import Classification
from slidelake.tasks.task import Task
from slidelake.workflows.study.study_file import Study

_USED_COLUMNS = ("target", "time", "event")


@dataclass
class PatientSet:
    """The patients of one query with their targets, and those who were left out, by reason."""

    task: Task
    targets: dict[PatientKey, np.ndarray]
    left_out: dict[str, list[PatientKey]]
    given_split: dict[PatientKey, str] = field(default_factory=dict)
    groups: dict[PatientKey, list[str]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def keep(self, patients: Container[PatientKey], why_not: str) -> None:
        """Leave out everyone but these patients, for this reason."""
        for patient in [patient for patient in self.targets if patient not in patients]:
            del self.targets[patient]
            self.left_out.setdefault(why_not, []).append(patient)

    def matrix(self) -> np.ndarray:
        """Return the targets, with a row for each patient."""
        return np.stack(list(self.targets.values()))

    def describe(self) -> PatientSetRecord:
        """Return the set as the run's record holds it."""
        return {"patients": len(self.targets), "targets": self.task.describe(self.matrix()), "left_out": self.left_out}


@dataclass(frozen=True)
class Population:
    """A study's training patients, with its external sets."""

    name: str
    training: PatientSet
    external: dict[str, PatientSet]
    slides: str  # the study's condition, as it was written
    notes: list[str]

    @property
    def patient_sets(self) -> dict[str, PatientSet]:
        """Each set by the name of its split in the results. The training patients are scored as `test`."""
        return {"test": self.training, **self.external}

    @property
    def patients(self) -> list[PatientKey]:
        """The training patients, and then each external set's. A patient of two external sets is listed twice."""
        return [patient for patient_set in self.patient_sets.values() for patient in patient_set.targets]

    @property
    def everyone(self) -> list[PatientKey]:
        """All the patients of its queries, including those who were left out."""
        left_out = [group for patient_set in self.patient_sets.values() for group in patient_set.left_out.values()]
        return list(itertools.chain(self.patients, *left_out))

    @property
    def targets(self) -> np.ndarray:
        """The targets, with a row for each of `patients`."""
        return np.concatenate([patient_set.matrix() for patient_set in self.patient_sets.values()])

    def positions(self, split: str) -> np.ndarray:
        """Return where one set's patients are in `patients`."""
        splits = [name for name, patient_set in self.patient_sets.items() for _ in patient_set.targets]
        return np.flatnonzero([name == split for name in splits])

    def keep(self, patients: Container[PatientKey], why_not: str) -> None:
        """Leave out everyone but these patients, and refuse a set that has nobody left."""
        for split, patient_set in self.patient_sets.items():
            patient_set.keep(patients, why_not)
            with about_patients(self.name if split == "test" else split):
                _require_patients(patient_set.targets, patient_set.left_out)

    def list_slides(self, session: Session) -> list[dict[str, Any]]:
        """Return all its patients' slides, each with whether it is `chosen`."""
        return [slide for patients, sql in self._slide_conditions() for slide in _slides_of(session, patients, sql)]

    def bags(self, session: Session, extractor: str, patches: str | None) -> dict[PatientKey, list[Part]]:
        """Return the bag of each patient who has patches that meet both conditions."""
        bags: dict[PatientKey, list[Part]] = {}
        for patients, condition in self._slide_conditions():
            bags |= assemble_bags(session, extractor, patients, slides=condition, patches=patches)
        return bags

    def _slide_conditions(self) -> Iterator[tuple[list[PatientKey], str]]:
        yield list(self.training.targets), self.slides
        if external := self.patients[len(self.training.targets) :]:
            yield list(dict.fromkeys(external)), scorable(self.slides)


@contextmanager
def about_patients(name: str) -> Iterator[None]:
    """Say in any input error which patients it is about."""
    try:
        yield
    except InputError as error:
        raise InputError(f"The patients of {name}: {str(error).rstrip('.')}.") from None


def resolve_populations(session: Session, study: Study) -> list[Population]:
    """Resolve every population. Those with the same classes keep the first one's order, and so its positive class."""
    populations: list[Population] = []
    first_with: dict[frozenset[str], Classification] = {}
    for name in study.populations:
        population = resolve_population(session, study, name)
        if isinstance(task := population.training.task, Classification):
            first = first_with.setdefault(frozenset(task.classes), task)
            if first.classes != task.classes:
                population = resolve_population(session, study.model_copy(update={"task": first}), name)
        populations.append(population)
    return populations


def resolve_population(session: Session, study: Study, name: str) -> Population:
    """Run the queries of one population and of the study's external sets."""
    with about_patients(name):
        training = _query_patients(session, study.populations[name], study.task, study)
    external = {}
    for split, sql in study.external.items():
        # With the training data's classes or times, unless a horizon has turned one task into another.
        task = training.task if type(training.task) is type(study.task) else study.task
        with about_patients(split):
            external[split] = _query_patients(session, sql, task, study, external=True)
    notes = list(dict.fromkeys(note for patient_set in [training, *external.values()] for note in patient_set.notes))
    return Population(
        name, training, external, study.slides, notes + _undecided_notes(session, study, training, external)
    )


def _undecided_notes(
    session: Session, study: Study, training: PatientSet, external: dict[str, PatientSet]
) -> list[str]:
    """Say what becomes of the slides for which the `slides` condition is NULL."""

    def count(patient_set: PatientSet, condition: str) -> int:
        try:
            return sum(slide["chosen"] for slide in _slides_of(session, list(patient_set.targets), condition))
        except InputError as error:
            raise InputError(f"slides in {study.name}: {error}") from None

    notes = []
    if left_out := count(training, undecided(study.slides)):
        unknown = f"The `slides` condition is NULL for {counted(left_out, 'slide')} of the training patients"
        remedy = "To train on such slides, write `(...) IS NOT false`"
        if not count(training, study.slides):
            raise InputError(f"{study.name}: {unknown}, and no slide meets it. {remedy}.")
        notes.append(f"{unknown}. Such slides are left out. {remedy}")
    for split, patient_set in external.items():
        if scored := count(patient_set, undecided(study.slides)):
            notes.append(
                f"The `slides` condition is NULL for {counted(scored, 'slide')} of {split}. Such slides are scored, "
                "as in `predict`. To leave them out, write `(...) IS true`"
            )
    return notes


def _query_patients(session: Session, sql: str, task: Task, study: Study, *, external: bool = False) -> PatientSet:
    split_column = study.split.lower() if isinstance(study.split, str) and not external else None
    group_column = study.group_by.lower() if study.group_by else None
    selection = select_patients(session, sql, list(filter(None, [*_USED_COLUMNS, split_column])), group_column)
    patients = patient_keys(selection.rows)
    if split_column and split_column not in selection.rows.column_names:
        raise InputError(f"the query gives no column {split_column}, which `split` names. Select it")
    _require_patients(patients, selection.left_out)
    labelled = task.read(selection.rows)
    patient_set = PatientSet(labelled.task, {}, selection.left_out)
    for patient, target, why_not in zip(patients, labelled.targets, labelled.left_out, strict=True):
        if why_not:
            patient_set.left_out.setdefault(why_not, []).append(patient)
        else:
            patient_set.targets[patient] = target
    if split_column:
        given = zip(patients, selection.rows[split_column].to_pylist(), strict=True)
        patient_set.given_split = {patient: str(value).strip() for patient, value in given if value is not None}
        patient_set.keep(patient_set.given_split, f"no {split_column}")
    if group_column:
        patient_set.groups, patient_set.notes = _groups(session, selection, group_column)
    if group_column and not external:
        if not patient_set.groups:
            raise InputError(f"neither the query, labels nor slides gives them a {group_column}. Check group_by")
        patient_set.keep(patient_set.groups, f"no {group_column}")
    _require_patients(patient_set.targets, patient_set.left_out)
    return patient_set


def _require_patients(remaining: Sized, left_out: dict[str, list[PatientKey]]) -> None:
    if not remaining:
        why = "; ".join(f"{len(patients):,}: {reason}" for reason, patients in left_out.items())
        raise InputError(f"no patient is left ({why or 'the query gives no rows'}). Check the query and `status`")


def _groups(session: Session, selection: Selection, column: str) -> tuple[dict[PatientKey, list[str]], list[str]]:
    """Return each patient's values in the `group_by` column, and notes on where they came from.

    A cohort takes the query's own column, or else that of slides, or else that of labels: a clinical table's `site`
    is often the tumour's, and not the hospital. A column that `*` brings along is not the query's own.
    """
    session.add("study_patients", selection.rows)
    session.labels.show(ColumnUse(frozenset([column.casefold()])))
    columns = {
        "study_patients": [] if column in selection.starred else selection.rows.column_names,
        "slides": session.sql("FROM slides").columns,
        "labels": [field.name for field in session.labels.shown.fields],
    }
    groups: dict[PatientKey, list[str]] = {}
    taken_from: dict[str, str] = {}
    overlooked = set()
    spellings = {relation: name for relation, names in columns.items() for name in names if name.lower() == column}
    for relation, name in spellings.items():
        found = session.sql(f"""SELECT cohort, patient, list({quoted(name)}::TEXT) FROM {relation}
            SEMI JOIN (FROM study_patients) USING (cohort, patient) WHERE {quoted(name)} IS NOT NULL GROUP BY ALL""")
        for cohort, patient, values in found.fetchall():
            if taken_from.setdefault(cohort, relation) == relation:
                groups[cohort, patient] = values
            elif taken_from[cohort] == "slides":
                overlooked.add(cohort)
    notes = [
        f"{cohort} is grouped by the {column} of its slides. For that of its labels, select {column} in the query"
        for cohort in sorted(overlooked)
    ]
    return groups, notes


def _slides_of(session: Session, patients: list[PatientKey], condition: str) -> list[dict[str, Any]]:
    session.add("wanted_patients", patients_table(patients))
    sql = f"""SELECT cohort, patient, slide, excluded IS NULL AND ({condition}\n) IS true AS chosen
        FROM slides SEMI JOIN wanted_patients USING (cohort, patient)"""
    return session.table(session.sql(sql)).to_pylist()
