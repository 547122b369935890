"""What a removal applies to: patients and slides, under all the names that they have had."""

import functools
import hashlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from slidelake.data.store import history, runs
from slidelake.data.store.history import SlideState
from slidelake.data.store.identity import Patients
from slidelake.data.store.schemas import USER_TABLES
from slidelake.data.store.slide_index import Entry
from slidelake.data.store.store import Store
from slidelake.data.store.user_tables import StoredTable, decode, read_identifiers, row_patients


@dataclass(frozen=True)
class Selection:
    """The patients and slides to remove from a cohort. Only `whole` selects all of it."""

    cohort: str
    patients: frozenset[str] = frozenset()
    slides: frozenset[str] = frozenset()
    """These are the slides that were named, and those of the patients."""
    states: frozenset[SlideState] = frozenset()
    """These are all the states that those slides have had, under any patient."""
    whole: bool = False
    spared: frozenset[str] = frozenset()
    """These other patients once had the slides. Their labels stay, even if a slide is named after them."""

    def matches(self, cohort: str, patient: str | None, slide: str | None) -> bool:
        """Return whether the patient or the slide is selected."""
        return cohort == self.cohort and (self.whole or patient in self.patients or slide in self.slides)

    def has(self, slide: SlideState | Entry) -> bool:
        """Return whether a slide is selected, by its own name or its patient's."""
        return self.matches(slide.cohort, slide.patient, slide.slide)

    def mask(self, rows: pa.Table) -> pa.Array:
        """Return whether each row is selected. The table need not have a `slide` column."""
        slides = rows["slide"].to_pylist() if "slide" in rows.column_names else [None] * len(rows)
        return pa.array(map(self.matches, rows["cohort"].to_pylist(), rows["patient"].to_pylist(), slides), pa.bool_())


def as_patients(states: Iterable[SlideState]) -> Patients:
    """Return the patients of these slides, for matching a table's identifiers."""
    return Patients(state._asdict() for state in states)


def _named_in(tables: Iterable[StoredTable], states: Iterable[SlideState]) -> list[set[str]]:
    patients = as_patients(states)
    return [set(filter(None, row_patients(table, patients))) for table in tables]


def _of_patients(tables: Iterable[StoredTable]) -> list[StoredTable]:
    return [table for table in tables if table.keyed_by != "slide"]


def _traces(store: Store) -> list[SlideState]:
    derived = []
    for table in ("failures", "clusters", "patch_scores"):
        derived += history.slide_states(store[table].read(["cohort", "patient", "slide", "revision"]))
    return derived + history.slides_in_any_version(store)


class CohortHistory:
    """Every slide that a cohort is known to have had, and whose it was."""

    def __init__(self, store: Store, cohort: str, *, every_trace: bool = False) -> None:
        """Read the history. `every_trace` also searches old versions and derived tables, which is slow."""
        self._store = store
        self.cohort = cohort
        self.current = self._own(history.current_slides(store))
        stale = (
            entry for extractor in store.extractors().values() for entry in store.contents(extractor).stale.values()
        )
        self.unlisted = self._own(SlideState(entry.cohort, entry.patient, entry.slide, None) for entry in stale)
        """These are slides as their vectors name them, where `slides` says otherwise."""
        traces = self._own(_traces(store)) if every_trace else []
        self.states = [*self.unlisted, *traces, *self._own(history.former_slides(store)), *self.current]
        """The oldest comes first."""
        self._listed = {state.slide: state.patient for state in self.current}
        self._living = set(self._listed.values())
        self._digests = {state.slide: state.digest for state in self.states if state.digest}
        self._last_owners = {self._identity(state): state.patient for state in self.states}
        self.heirs = defaultdict[str, set[str]](set)
        """For each patient, these are the others who now have slides that were theirs."""
        self.donors = defaultdict[str, set[str]](set)
        """For each patient, these are the others who once had slides that are now theirs."""
        self._ever_had = defaultdict[str, set[str]](set)
        for state in self.states:
            self._ever_had[state.patient].add(self._identity(state))
            if (owner := self.owner(state)) != state.patient:
                self.heirs[state.patient].add(owner)
                self.donors[owner].add(state.patient)

    def _own(self, states: Iterable[SlideState]) -> list[SlideState]:
        return [state for state in states if state.cohort == self.cohort]

    def _identity(self, state: SlideState) -> str:
        """Identify a slide by its content if possible, as a name may pass to another file and back."""
        return state.digest or self._digests.get(state.slide) or state.slide

    def owner(self, state: SlideState) -> str:
        """Return whose the slide is now, or was when it was removed."""
        if self._listed.get(state.slide) == state.patient:
            return state.patient
        return self._last_owners[self._identity(state)]

    @functools.cached_property
    def _label_tables(self) -> list[StoredTable]:
        return [table for table in read_identifiers(self._store) if table.cohort == self.cohort]

    @functools.cached_property
    def _label_tables_in_any_version(self) -> list[StoredTable]:
        own = (pc.field("cohort") == self.cohort) & (pc.field("kind") == "labels")
        rows = (row for version in self._store[USER_TABLES].versions() for row in version.filter(own).to_pylist())
        distinct = {hashlib.sha256(row["parquet"]).digest(): decode(row, columns=lambda _: False) for row in rows}
        return list(distinct.values())

    @functools.cached_property
    def labelled(self) -> set[str]:
        """The patients whom the label tables name."""
        return set().union(*_named_in(self._label_tables, self.current))

    @functools.cached_property
    def ever_named(self) -> set[str]:
        """Every patient of whom a slide, a run or any version of a label table is left."""
        names = {state.patient for state in self.states}
        for run in runs.read_runs(self._store):
            names.update(patient for cohort, patient in run.record["patients"] if cohort == self.cohort)
        return names.union(*_named_in(self._label_tables_in_any_version, self.current))

    def earlier_names(self, patient: str, may_be: Callable[[str], bool]) -> set[str]:
        """Return the names that `may_be` accepts, that have no slide now, and whose slides all went to `patient`."""
        names = {patient}
        while True:
            donors = {donor for name in names for donor in self.donors[name]} - names - self._living
            if not (found := {donor for donor in donors if self.heirs[donor] <= names and may_be(donor)}):
                return names - {patient}
            names |= found

    def is_same_person(self, donor: str, patient: str) -> bool | None:
        """Return True if `donor` was renamed, False if they had a slide by mistake, and None if it is unclear.

        Where `donor` has no labels, nothing of theirs is at stake, so there is always an answer.
        """
        in_one_table = any({donor, patient} <= names for names in self._patients_of_each_table)
        if any(state.slide == state.patient == donor for state in self.states):  # nobody had said whose the slide was
            return None if in_one_table and donor in self._patients_with_labels else True
        if in_one_table:
            return False
        if self._ever_had[patient] <= self._ever_had[donor] and donor not in self.heirs[patient]:
            return True
        return None if donor in self._patients_with_labels else False

    @functools.cached_property
    def _patients_of_each_table(self) -> list[set[str]]:
        return _named_in(_of_patients(self._label_tables_in_any_version), self.states)

    @functools.cached_property
    def _patients_with_labels(self) -> set[str]:
        """As `labelled`, but an earlier patient's name is taken for that patient, and never for a slide."""
        return set().union(*_named_in(_of_patients(self._label_tables), self.states))

    def select(self, patients: Collection[str], slides: Collection[str]) -> Selection:
        """Select these patients and slides, with every name and state that their slides have had."""
        named = {self._identity(state) for state in self.states if state.slide in slides}
        states = [state for state in self.states if self.owner(state) in patients or self._identity(state) in named]
        # A slide that is listed goes by what `slides` says now, whatever had its name or its content before.
        others = {slide for slide, patient in self._listed.items() if patient not in patients and slide not in slides}
        chosen = ({state.slide for state in states} | set(slides)) - others
        return Selection(self.cohort, frozenset(patients), frozenset(chosen), frozenset(states))
