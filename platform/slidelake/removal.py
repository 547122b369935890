"""Working out what a removal would do, so that it can be said before it is done."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from slidelake.errors import InputError, counted, some, unknown
from slidelake.ingest.slides import find_slide
from slidelake.slides.files import slide_name
from slidelake.store import removal, runs
from slidelake.store.sheets import Patients, patients_by_cohort, read_sheets
from slidelake.store.store import Store
from slidelake.tracking.publish import retract


@dataclass(frozen=True)
class Removal:
    effects: list[str]
    carry_out: Callable[[], None]


def plan_removal(
    store: Store,
    cohort: str | None,
    patients: Sequence[str],
    slides: Sequence[str],
    extractor: str | None,
    labels: str | None,
    study: str | None,
    *,
    purge: bool,
) -> Removal:
    if isinstance(patients, str) or isinstance(slides, str):
        raise InputError("Give patients and slides as lists.")
    narrowed = bool(patients or slides)
    if study and not (cohort or narrowed or extractor or labels or purge):
        return _study(store, study)
    if extractor and not (cohort or narrowed or labels or study or purge):
        return _extractor(store, extractor)
    if cohort and labels and not (narrowed or extractor or study or purge):
        return _labels(store, cohort, labels)
    if not cohort or labels or study or (purge and extractor):
        raise InputError(
            "Name one thing: a cohort, perhaps with --patient or --slide, and with --extractor or --purge; "
            "a cohort and --labels; --extractor; or --study."
        )
    selection = _select(store, cohort, patients, slides, purge=purge)
    catalogue = store["slides"].read()
    chosen = catalogue.filter(selection.mask(catalogue))
    what = f"{counted(len(chosen), 'slide')} of {counted(len(chosen['patient'].unique()), 'patient')} in {cohort}"
    if extractor:
        store.extractor(extractor)
        return Removal(
            [f"Remove the {extractor} vectors of {what}."], lambda: removal.remove_vectors(store, selection, extractor)
        )
    effects = [
        f"Remove {what}, with their vectors{'' if slides and not patients else ' and labels'}. The slide files stay."
    ]
    if not purge:
        return Removal(
            [*effects, "Earlier runs keep their results and snapshots."],
            lambda: removal.remove_slides(store, selection),
        )
    return _purge(store, selection, effects)


def _select(
    store: Store, cohort: str, patients: Sequence[str], slides: Sequence[str], *, purge: bool
) -> removal.Selection:
    """What was removed earlier can still be purged, so a purge takes names that the lake no longer knows."""
    rows = [it for it in store["slides"].read(["cohort", "slide"]).to_pylist() if it["cohort"] == cohort]
    known, sheets = patients_by_cohort(store).get(cohort, Patients([])), read_sheets(store, "labels")
    labelled = {name for it in sheets if it.cohort == cohort for name in it.rows["patient"].to_pylist()}
    if not purge and not rows and not labelled:
        store.slides(cohort)
    for patient in patients:
        if not purge and patient not in known.names | labelled:
            raise unknown("patient", patient, known.names)
    names = [it["slide"] for it in rows]
    found = [it if purge and slide_name(Path(it)) not in names else find_slide(it, names) for it in slides]
    return removal.Selection(cohort, {known.find(it) for it in patients}, set(found))


def _purge(store: Store, selection: removal.Selection, effects: list[str]) -> Removal:
    using, every = removal.runs_using(store, selection), runs.read_runs(store)
    if elsewhere := _other_cohorts(store, selection):
        effects.append(f"The same name is also in {some(elsewhere)}. If that is the same person, purge there too.")
    if using:
        effects.append(f"Delete the runs that used them, with their models and reports: {_listed(using)}.")
    if others := [run for run in every if run not in using]:
        effects.append(f"These runs keep their results, but lose their snapshots: {_listed(others)}.")
    effects.append("Erase every earlier version of the lake. Jobs and queries that are running may fail.")
    if using:
        server = ", and runs on the MLflow server" * bool(os.environ.get("MLFLOW_TRACKING_URI"))
        effects.append(f"Exported files{server} are outside the lake: delete those yourself.")

    def carry_out() -> None:
        retract(store, using)
        removal.purge(store, selection)

    return Removal(effects, carry_out)


def _other_cohorts(store: Store, selection: removal.Selection) -> list[str]:
    """A pan-cancer table that is attached to two cohorts names the patient in both."""
    named = [(it.cohort, it.rows["patient"].to_pylist()) for it in read_sheets(store, "labels")]
    named += [(cohort, list(patients.names)) for cohort, patients in patients_by_cohort(store).items()]
    return sorted({cohort for cohort, names in named if set(selection.patients) & set(names)} - {selection.cohort})


def _study(store: Store, study: str) -> Removal:
    runs.latest_run(store, study)
    own = runs.read_runs(store, study)

    def carry_out() -> None:
        retract(store, own)
        runs.delete_runs(store, own)

    return Removal(
        [f"Delete {counted(len(own), 'run')} of {study}, with their fits, results and snapshots."], carry_out
    )


def _extractor(store: Store, name: str) -> Removal:
    store.extractor(name)  # its vectors are not opened: damage to them is a reason to remove it
    effects = [f"Delete {name}, with all its vectors."]
    if using := [
        it for it in runs.read_runs(store) if any(name in p["extractors"] for p in it.record["populations"].values())
    ]:
        effects.append(
            f"These runs keep their results and models, but their snapshots lose the vectors: {_listed(using)}."
        )
    return Removal(effects, lambda: removal.remove_extractor(store, name))


def _labels(store: Store, cohort: str, source: str) -> Removal:
    if source not in (sources := [it.source for it in read_sheets(store, "labels") if it.cohort == cohort]):
        raise unknown("label table", source, sources)
    return Removal([f"Remove the table {source} from {cohort}."], lambda: removal.remove_labels(store, cohort, source))


def _listed(own: list[runs.Run]) -> str:
    return some((f"{run.study} ({run.time:%Y-%m-%d %H:%M})" for run in own), 50)
