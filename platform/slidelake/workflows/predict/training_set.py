"""Whom a run's model was trained on."""

from collections.abc import Iterable, Mapping
from typing import Any

from slidelake._util.console import log
from slidelake.data.sql.bag_rows import PatientKey
from slidelake.data.store.fingerprints import fingerprints
from slidelake.data.store.runs import Run
from slidelake.data.store.schemas import FIRST_FILTER
from slidelake.data.store.store import Store
from slidelake.errors import InputError


def lake_of_run(store: Store, run: Run) -> Store:
    """As the run saw it or, if a purge has erased that snapshot, as it is now."""
    try:
        return store.kept(run.record["snapshot"])
    except InputError:
        return store


def names_of(slides: Iterable[Mapping[str, Any]]) -> set[str]:
    """Of these rows of `slides`: their patients' and, where there is no slide file, their own."""
    names = (name for row in slides for name in (row["patient"], None if row["digest"] else row["slide"]))
    return {name.casefold() for name in names if name}


def training_names(store: Store, run: Run, population: str) -> set[str]:
    patients = _fitted_patients(run, population)
    return {name.casefold() for _, name in patients} | names_of(_slides_of(store, patients))


def training_fingerprints(store: Store, run: Run, population: str, extractor: str) -> set[str]:
    described, patients = run.record["populations"][population], _fitted_patients(run, population)
    if "fingerprints" in described:
        recorded = described["fingerprints"][extractor]
        return {fingerprint for number in patients.values() for fingerprint in recorded[number]}
    store = lake_of_run(store, run)  # runs of format 1 recorded none, so the slides are read
    found = fingerprints(store, extractor, _slides_of(store, patients))
    if not any(found.values()):
        log.warning("The training slides of %s have left the lake, so its model cannot recognise them.", run.study)
    return {fingerprint for own in found.values() for fingerprint in own}


def training_filters(store: Store, run: Run, population: str, extractor: str) -> set[int]:
    """The versions of the tissue filter that cut the training slides."""
    store = lake_of_run(store, run)
    patients = _fitted_patients(run, population)
    stored = store.extractors().get(extractor)
    entries = store.contents(stored).current.values() if stored else []
    return {entry.filter_version or FIRST_FILTER for entry in entries if (entry.cohort, entry.patient) in patients}


def _fitted_patients(run: Run, population: str) -> dict[PatientKey, int]:
    """Those whom any member of the final model was trained or validated on, each with their number in the run."""
    described, refitted = run.record["populations"][population], run.record["study"]["final"] == "refit"
    final = [split for split in described["splits"] if (split["fold"] is None) == refitted]
    numbers = {number for split in final for number in split["train"] + split["validation"]}
    return {(cohort, name): number for number, (cohort, name) in enumerate(described["patients"]) if number in numbers}


def _slides_of(store: Store, patients: Mapping[PatientKey, int]) -> list[dict[str, Any]]:
    return [row for row in store["slides"].read().to_pylist() if (row["cohort"], row["patient"]) in patients]
