"""Who takes part in a study, who does not, and why."""

from collections.abc import Container, Iterator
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
from slidelake.errors import InputError, counted
from slidelake.tasks.task import Task
from slidelake.workflows.study.study_file import Study

_USED_COLUMNS = ("target", "time", "event")


@dataclass
class PatientSet:
    """The patients of one query."""

    task: Task
    targets: dict[PatientKey, np.ndarray]
    given_split: dict[PatientKey, str] = field(default_factory=dict)
    groups: dict[PatientKey, list[str]] = field(default_factory=dict)
    left_out: dict[str, list[PatientKey]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def drop(self, patient: PatientKey, why: str) -> None:
        if self.targets.pop(patient, None) is not None:
            self.left_out.setdefault(why, []).append(patient)

    def matrix(self) -> np.ndarray:
        return np.stack(list(self.targets.values()))

    def require_patients(self) -> None:
        if not self.targets:
            raise _nobody_left(self.left_out)


@dataclass(frozen=True)
class Population:
    """A study's training patients, with its external sets."""

    name: str
    own: PatientSet
    external: dict[str, PatientSet]
    slides: str
    """The study's condition, as it was written."""
    notes: list[str]

    @property
    def patient_sets(self) -> dict[str, PatientSet]:
        return {"test": self.own, **self.external}

    @property
    def patients(self) -> list[PatientKey]:
        """Its own come first. Two external sets may share a patient, who is then listed for each."""
        return [patient for patient_set in self.patient_sets.values() for patient in patient_set.targets]

    @property
    def everyone(self) -> list[PatientKey]:
        """Those left out too."""
        left_out = (
            patient
            for patient_set in self.patient_sets.values()
            for group in patient_set.left_out.values()
            for patient in group
        )
        return [*self.patients, *left_out]

    @property
    def targets(self) -> np.ndarray:
        return np.concatenate([patient_set.matrix() for patient_set in self.patient_sets.values()])

    @property
    def slide_conditions(self) -> list[tuple[list[PatientKey], str]]:
        """The training patients and the external ones, each with the SQL that chooses their slides."""
        external = dict.fromkeys(patient for patient_set in self.external.values() for patient in patient_set.targets)
        return [(list(self.own.targets), self.slides), *([(list(external), scorable(self.slides))] if external else [])]

    def keep(self, patients: Container[PatientKey], why_not: str) -> None:
        for split, patient_set in self.patient_sets.items():
            for patient in [key for key in patient_set.targets if key not in patients]:
                patient_set.drop(patient, why_not)
            with about(self.name if split == "test" else split):
                patient_set.require_patients()

    def numbers(self, split: str) -> np.ndarray:
        return np.flatnonzero(
            np.repeat(list(self.patient_sets), [len(patient_set.targets) for patient_set in self.patient_sets.values()])
            == split
        )


@contextmanager
def about(name: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"The patients of {name}: {str(error).rstrip('.')}.") from None


def resolve_population(session: Session, study: Study, name: str) -> Population:
    with about(name):
        own = _call(session, study.populations[name], study.task, study)
    external = {}
    for split, sql in study.external.items():
        # With the training data's classes or times, unless a horizon has turned one task into another.
        task = own.task if type(own.task) is type(study.task) else study.task
        with about(split):
            external[split] = _call(session, sql, task, study, external=True)
    notes = list(dict.fromkeys(note for patient_set in [own, *external.values()] for note in patient_set.notes))
    return Population(name, own, external, study.slides, notes + _undecided_notes(session, study, own, external))


def _undecided_notes(session: Session, study: Study, own: PatientSet, external: dict[str, PatientSet]) -> list[str]:
    """What becomes of the slides for which the `slides` condition is NULL."""

    def count(patient_set: PatientSet, condition: str) -> int:
        try:
            return sum(slide["chosen"] for slide in _slides_of(session, list(patient_set.targets), condition))
        except InputError as error:
            raise InputError(f"slides in {study.name}: {error}") from None

    notes = []
    if left_out := count(own, undecided(study.slides)):
        unknown = f"The `slides` condition is NULL for {counted(left_out, 'slide')} of the training patients"
        remedy = "To train on such slides, write `(...) IS NOT false`"
        if not count(own, study.slides):
            raise InputError(f"{study.name}: {unknown}, and no slide meets it. {remedy}.")
        notes.append(f"{unknown}. Such slides are left out. {remedy}")
    for split, patient_set in external.items():
        if scored := count(patient_set, undecided(study.slides)):
            notes.append(
                f"The `slides` condition is NULL for {counted(scored, 'slide')} of {split}. Such slides are scored, "
                "as in `predict`. To leave them out, write `(...) IS true`"
            )
    return notes


def _call(session: Session, sql: str, task: Task, study: Study, *, external: bool = False) -> PatientSet:
    split_column = study.split.lower() if isinstance(study.split, str) and not external else None
    group_column = study.group_by.lower() if study.group_by else None
    selection = select_patients(session, sql, list(filter(None, [*_USED_COLUMNS, split_column])), group_column)
    rows, patients = selection.rows, patient_keys(selection.rows)
    if split_column and split_column not in rows.column_names:
        raise InputError(f"it gives no column {split_column}, which `split` names. Select it")
    if not patients:
        raise _nobody_left(selection.left_out)
    labelled = task.read(rows)
    patient_set = PatientSet(
        labelled.task, dict(zip(patients, labelled.targets, strict=True)), left_out=selection.left_out
    )
    for patient, why in zip(patients, labelled.left_out, strict=True):
        if why:
            patient_set.drop(patient, why)
    if split_column:
        given = zip(patients, rows[split_column].to_pylist(), strict=True)
        patient_set.given_split = {patient: str(value).strip() for patient, value in given if value is not None}
        _require(patient_set, patient_set.given_split, split_column)
    if group_column:
        patient_set.groups, patient_set.notes = _groups(session, selection, group_column)
    if group_column and not external:
        if not patient_set.groups:
            raise InputError(f"neither the query, labels nor slides gives them a {group_column}. Check group_by")
        _require(patient_set, patient_set.groups, group_column)
    patient_set.require_patients()
    return patient_set


def _nobody_left(left_out: dict[str, list[PatientKey]]) -> InputError:
    why = "; ".join(f"{len(patients):,}: {reason}" for reason, patients in left_out.items())
    return InputError(f"no patient is left ({why or 'the query gives no rows'}). Check the query and `status`")


def _require(patient_set: PatientSet, having: Container[PatientKey], column: str) -> None:
    for patient in [key for key in patient_set.targets if key not in having]:
        patient_set.drop(patient, f"no {column}")


def _groups(session: Session, selection: Selection, column: str) -> tuple[dict[PatientKey, list[str]], list[str]]:
    """Each patient's values, and notes on where they came from.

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


def chosen_slides(session: Session, population: Population) -> list[dict[str, Any]]:
    """All the slides of its patients, and whether each is `chosen`."""
    return [slide for choice in population.slide_conditions for slide in _slides_of(session, *choice)]


def chosen_bags(
    session: Session, population: Population, extractor: str, patches: str | None
) -> dict[PatientKey, list[Part]]:
    bags: dict[PatientKey, list[Part]] = {}
    for patients, condition in population.slide_conditions:
        bags |= assemble_bags(session, extractor, patients, slides=condition, patches=patches)
    return bags


def _slides_of(session: Session, patients: list[PatientKey], condition: str) -> list[dict[str, Any]]:
    session.add("wanted_patients", patients_table(patients))
    sql = f"""SELECT cohort, patient, slide, excluded IS NULL AND ({condition}\n) IS true AS chosen
        FROM slides SEMI JOIN wanted_patients USING (cohort, patient)"""
    return session.table(session.sql(sql)).to_pylist()
