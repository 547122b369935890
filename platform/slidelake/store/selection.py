"""What a removal applies to: patients and slides, under all the names that they have had."""

import functools
from collections.abc import Collection, Iterable
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from slidelake.store import history, runs
from slidelake.store.history import SlideState
from slidelake.store.identity import Patients
from slidelake.store.ledger import Entry
from slidelake.store.sheets import Sheet, decode, read_sheets, row_patients
from slidelake.store.store import Store


@dataclass(frozen=True)
class Selection:
    """Part of a cohort or, only with `whole`, all of it."""

    cohort: str
    patients: frozenset[str] = frozenset()
    slides: frozenset[str] = frozenset()
    """Those that were named, and the patients' own."""
    states: frozenset[SlideState] = frozenset()
    """Those slides as they have been over time, whoever had them."""
    whole: bool = False

    def matches(self, cohort: str, patient: str | None, slide: str | None) -> bool:
        return cohort == self.cohort and (self.whole or patient in self.patients or slide in self.slides)

    def has(self, slide: SlideState | Entry) -> bool:
        return self.matches(slide.cohort, slide.patient, slide.slide)

    def mask(self, rows: pa.Table) -> pa.Array:
        slides = rows["slide"].to_pylist() if "slide" in rows.column_names else [None] * len(rows)
        return pa.array(map(self.matches, rows["cohort"].to_pylist(), rows["patient"].to_pylist(), slides), pa.bool_())


def as_patients(states: Iterable[SlideState]) -> Patients:
    return Patients(state._asdict() for state in states)


class CohortHistory:
    """Every slide that a cohort is known to have had, and whose it was."""

    def __init__(self, store: Store, cohort: str) -> None:
        self._store, self.cohort = store, cohort
        self.current = self._own(history.current_slides(store))
        stale = (
            entry for extractor in store.extractors().values() for entry in store.contents(extractor).stale.values()
        )
        self.unlisted = self._own(SlideState(entry.cohort, entry.patient, entry.slide, None) for entry in stale)
        """Slides as their vectors name them, where that is not as `slides` does."""
        derived = [
            state
            for table in ("failures", "clusters", "patch_scores")
            for state in history.slide_states(store[table].read(["cohort", "patient", "slide", "revision"]))
        ]
        recorded = history.slides_in_any_version(store) + history.former_slides(store)
        self.states = [*self._own(derived), *self.unlisted, *self._own(recorded), *self.current]
        """Oldest first."""
        self._listed = {state.slide: state.patient for state in self.current}
        self._living = set(self._listed.values())
        self._digests = {state.slide: state.digest for state in self.states if state.digest}
        self._last_owners = {self._identity(state): state.patient for state in self.states}
        self._heirs: dict[str, set[str]] = {}
        self._donors: dict[str, set[str]] = {}
        for state in self.states:
            if (owner := self.owner(state)) != state.patient:
                self._heirs.setdefault(state.patient, set()).add(owner)
                self._donors.setdefault(owner, set()).add(state.patient)

    def _own(self, states: Iterable[SlideState]) -> list[SlideState]:
        return [state for state in states if state.cohort == self.cohort]

    def _identity(self, state: SlideState) -> str:
        """A name may pass to another file, and a file may come back under another name."""
        return state.digest or self._digests.get(state.slide) or state.slide

    def owner(self, state: SlideState) -> str:
        """Whose the slide is now, or was when it was removed."""
        if self._listed.get(state.slide) == state.patient:
            return state.patient
        return self._last_owners[self._identity(state)]

    @functools.cached_property
    def labelled(self) -> set[str]:
        """Whom the label tables name."""
        return self._named_in(read_sheets(self._store, "labels", columns=lambda _: False))

    @functools.cached_property
    def ever_named(self) -> set[str]:
        """Every patient of whom a slide, a run or any version of a label table is left."""
        own = (pc.field("cohort") == self.cohort) & (pc.field("kind") == "labels")
        rows = (row for version in self._store["sheets"].versions() for row in version.filter(own).to_pylist())
        names = self._named_in(decode(row, columns=lambda _: False) for row in rows)
        for run in runs.read_runs(self._store):
            names.update(patient for cohort, patient in run.record["patients"] if cohort == self.cohort)
        return names | {state.patient for state in self.states}

    def _named_in(self, sheets: Iterable[Sheet]) -> set[str]:
        patients = as_patients(self.current)
        return {
            name for sheet in sheets if sheet.cohort == self.cohort for name in row_patients(sheet, patients) if name
        }

    def heirs(self, patient: str) -> set[str]:
        """The others who now have slides that were this patient's."""
        return self._heirs.get(patient, set())

    def earlier_names(self, patient: str) -> set[str]:
        """The names that have no slide now, and that passed slides to this patient and to nobody else."""
        names = {patient}
        while True:
            donors = {donor for name in names for donor in self._donors.get(name, ())} - names
            if not (found := {name for name in donors if name not in self._living and self._heirs[name] <= names}):
                return names - {patient}
            names |= found

    def select(self, patients: Collection[str], slides: Collection[str]) -> Selection:
        named = {self._identity(state) for state in self.states if state.slide in slides}
        states = [state for state in self.states if self.owner(state) in patients or self._identity(state) in named]
        # A slide that is listed goes by what `slides` says now, whatever had its name or its content before.
        others = {slide for slide, patient in self._listed.items() if patient not in patients and slide not in slides}
        chosen = ({state.slide for state in states} | set(slides)) - others
        return Selection(self.cohort, frozenset(patients), frozenset(chosen), frozenset(states))
