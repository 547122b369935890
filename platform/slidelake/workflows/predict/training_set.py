"""Whom a run's model was trained on."""

from collections.abc import Iterable, Mapping
from typing import Any

from slidelake._util.console import log
from slidelake.data.store.fingerprints import fingerprints
from slidelake.data.store.runs import Run
from slidelake.data.store.schemas import FIRST_FILTER
from slidelake.data.store.store import Store
from slidelake.errors import InputError


def names_of(slides: Iterable[Mapping[str, Any]]) -> set[str]:
    """Return the names of these slides' patients, and the own names of slides that have no file, in lower case."""
    names = (name for row in slides for name in (row["patient"], None if row["digest"] else row["slide"]))
    return {name.casefold() for name in names if name}


class TrainingSet:
    """The patients whom any fit of a run's final model was trained or validated on."""

    def __init__(self, store: Store, run: Run, population: str) -> None:
        self._store = store
        self._run = run
        self._record = run.record["populations"][population]
        refitted = run.record["study"]["final"] == "refit"
        final = [split for split in self._record["splits"] if (split["fold"] is None) == refitted]
        self._positions = {position for split in final for position in split["train"] + split["validation"]}
        self._patients = {tuple(self._record["patients"][position]) for position in self._positions}
        try:
            self.snapshot = store.kept(run.record["snapshot"])
        except InputError:  # a purge has erased it
            self.snapshot = store

    def names(self) -> set[str]:
        """Return the names of the patients and of their imported slides, in lower case."""
        return {name.casefold() for _, name in self._patients} | names_of(self._slides(self._store))

    def fingerprints(self, extractor: str) -> set[str]:
        """Return the fingerprints of their slides. Runs of format 1 recorded none, so their slides are read."""
        if recorded := self._record.get("fingerprints"):
            return {fingerprint for position in self._positions for fingerprint in recorded[extractor][position]}
        by_slide = fingerprints(self.snapshot, extractor, self._slides(self.snapshot))
        if not any(by_slide.values()):
            study = self._run.study
            log.warning("The training slides of %s have left the lake, so its model cannot recognise them.", study)
        return set().union(*by_slide.values())

    def filter_versions(self, extractor: str) -> tuple[int, ...]:
        """Return the versions of the tissue filter that cut their slides."""
        stored = self.snapshot.extractors().get(extractor)
        entries = self.snapshot.contents(stored).current.values() if stored else []
        trained_on = [entry for entry in entries if (entry.cohort, entry.patient) in self._patients]
        return tuple(sorted({entry.filter_version or FIRST_FILTER for entry in trained_on}))

    def _slides(self, store: Store) -> list[dict[str, Any]]:
        return [row for row in store["slides"].read().to_pylist() if (row["cohort"], row["patient"]) in self._patients]
