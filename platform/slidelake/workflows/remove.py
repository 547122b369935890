"""Working out what a removal would do, so that it can be said before it is done."""

import os
import shlex
import unicodedata
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from types import EllipsisType

from slidelake.data.store import deletion, history, runs
from slidelake.data.store.purge import erase, runs_using
from slidelake.data.store.purged import Name, Purged, readmit, record_purge
from slidelake.data.store.selection import CohortHistory, Selection
from slidelake.data.store.store import Store, describe_unlisted
from slidelake.data.store.user_tables import labelled_patients, read_identifiers
from slidelake.errors import InputError, SlidelakeError, counted, some, unknown
from slidelake.slides.names import slide_name
from slidelake.workflows.study.publish import retract

Names = Iterable[str] | EllipsisType
"""Names of patients or slides. `...` says that none was given, since None or an empty list may be a mistake."""


@dataclass(frozen=True)
class Removal:
    """A planned removal: sentences that say what it will do, and the function that does it."""

    effects: list[str]
    carry_out: Callable[[], None]


def plan_removal(
    store: Store,
    cohort: str | None,
    patients: Names,
    slides: Names,
    extractor: str | None,
    labels: str | None,
    study: str | None,
    *,
    purge: bool,
    keep: Iterable[str],
) -> Removal:
    """Work out which one thing the arguments name, and plan its removal. `Lake.remove` describes them."""
    for kind, name in [("cohort", cohort), ("extractor", extractor), ("label table", labels), ("study", study)]:
        if name is not None:
            _require_name(kind, name)
    patients, slides = _as_lists(patients, slides)
    narrowed = bool(patients or slides)
    if (keep := _as_list("patient", keep)) and not (purge and patients):
        raise InputError(
            "--keep says who is another person than one who is purged. Give it with --patient and --purge."
        )
    if study and not (cohort or narrowed or extractor or labels or purge):
        return _plan_study(store, study)
    if extractor and not (cohort or narrowed or labels or study or purge):
        return _plan_extractor(store, extractor)
    if cohort and labels and not (narrowed or extractor or study or purge):
        return _plan_labels(store, cohort, labels)
    if not cohort or labels or study or (purge and extractor):
        raise InputError(
            "Name one thing: a cohort, perhaps with --patient or --slide, and with --extractor or --purge; "
            "a cohort and --labels; --extractor; or --study."
        )

    def plan() -> Removal:
        past = CohortHistory(store, cohort, every_trace=purge)
        if purge:
            return _plan_purge(store, past, patients, slides, keep)
        return _plan_slides(store, past, patients, slides, extractor)

    return _kept_current(store, plan)


def _kept_current(store: Store, plan: Callable[[], Removal]) -> Removal:
    """Plan again before carrying out, since another job may give a slide to someone else while the user reads."""
    slides = store["slides"].read()
    shown = plan()

    def carry_out() -> None:
        current = shown if store["slides"].read().equals(slides) else plan()
        if current.effects != shown.effects:
            raise SlidelakeError("The lake has changed since this was planned, so nothing was removed. Run it again.")
        current.carry_out()

    return Removal(shown.effects, carry_out)


def readmit_purged(store: Store, cohort: str, patients: Names, slides: Names) -> None:
    """Let purged patients or slides be added again. Without names, it readmits the whole cohort."""
    patients, slides = _as_lists(patients, slides)
    names = [("patient", name) for name in patients] + [("slide", name) for name in slides]
    readmit(store, cohort, names or None)


def _require_name(kind: str, name: object) -> str:
    if not str(name).strip():
        raise InputError(f"The {kind}'s name is empty, so nothing was changed. Give a name, or leave the option out.")
    return str(name)


def _as_list(kind: str, names: Names | None) -> list[str]:
    if isinstance(names, str):
        raise InputError("Give patients and slides as lists.")
    return [] if names is None or names is ... else [_require_name(kind, name) for name in names]


def _as_lists(patients: Names, slides: Names) -> tuple[list[str], list[str]]:
    """Check the names. Both lists are empty only if neither was given."""
    lists = _as_list("patient", patients), _as_list("slide", slides)
    if not any(lists) and (patients is not ... or slides is not ...):
        raise InputError("The list of patients or slides is empty, so nothing was changed. For all, leave it out.")
    return lists


def _find(kind: str, names: list[str], known: Collection[str], purged: Purged | None = None) -> set[str]:
    """Spell each name as the lake does. One that is purged already is taken too, so that a purge can be finished.

    Case counts: once `p1` is gone, the same command must not take `P1`.
    """
    composed = {unicodedata.normalize("NFC", name): name for name in known}  # macOS parts accents from letters

    def find(name: str) -> str:
        for spelling in [name, slide_name(name)] if kind == "slide" else [name]:
            if spelling in known:
                return spelling
            if found := composed.get(unicodedata.normalize("NFC", spelling)):
                return found
            if purged and purged.has_exactly((kind, spelling)):
                return spelling
        raise unknown(kind, name, known)

    return set(map(find, names))


def _plan_slides(
    store: Store, past: CohortHistory, patients: list[str], slides: list[str], extractor: str | None
) -> Removal:
    present = past.current + past.unlisted
    if not present and not past.labelled:
        store.slides(past.cohort)  # raises if the cohort is unknown
    if patients or slides:
        selection = past.select(
            _find("patient", patients, {state.patient for state in present} | past.labelled),
            _find("slide", slides, {state.slide for state in present}),
        )
    else:
        selection = Selection(past.cohort, whole=True)
    if extractor:
        store.extractor(extractor)
        effect = f"Remove the {extractor} vectors of {_describe(past, selection)}."
        return Removal([effect], lambda: deletion.remove_vectors(store, selection, extractor))
    labels = " and labels" if selection.whole or selection.patients else ""
    effects = [
        f"Remove {_describe(past, selection)}, with their vectors{labels}. The slide files stay.",
        "Earlier runs keep their results and snapshots.",
    ]
    return Removal(effects, lambda: deletion.remove_slides(store, selection))


def _describe(past: CohortHistory, selection: Selection) -> str:
    owners = {state.slide: state.patient for state in past.unlisted + past.current if selection.has(state)}
    return f"{counted(len(owners), 'slide')} of {counted(len(set(owners.values())), 'patient')} in {past.cohort}"


def _plan_purge(store: Store, past: CohortHistory, patients: list[str], slides: list[str], keep: list[str]) -> Removal:
    """Plan a purge. What was removed earlier can still be purged, so any name that left a trace will do."""
    purged = Purged(store, past.cohort)
    whole = not patients and not slides
    if not past.ever_named and not purged:
        store.slides(past.cohort)  # raises if the cohort is unknown
    if unlisted := store.unlisted_tables():
        raise InputError(f"A purge could miss some vectors, so nothing was changed. {describe_unlisted(unlisted[0])}")
    chosen = past.ever_named if whole else _find("patient", patients, past.ever_named, purged)
    # A label table may name a slide that the lake has forgotten, or has never had.
    known_slides = {state.slide for state in past.states} | (past.ever_named - {state.patient for state in past.states})
    chosen_slides = _find("slide", slides, known_slides, purged)
    donors = {donor for patient in chosen for donor in past.donors[patient]} - chosen
    is_repeated = all(purged.has_exactly(("patient", patient)) for patient in chosen)
    kept = set() if is_repeated else _find("other patient", keep, past.ever_named - chosen)
    earlier = {patient: set() if whole else _earlier_names(past, patient, donors - kept, purged) for patient in chosen}
    names = chosen.union(*earlier.values())
    selection = replace(past.select(names, chosen_slides), whole=whole, spared=frozenset(donors - names))
    using = runs_using(store, selection)

    def carry_out() -> None:
        record_purge(store, past.cohort, _names_to_keep_out(past, selection, earlier))
        retract(store, using)
        erase(store, selection)

    effects = [f"Remove {_describe(past, selection)}, with their vectors and labels. The slide files stay."]
    if not whole:
        effects += _other_names(store, past, selection, earlier)
    return Removal(effects + _effects_on_history(store, using), carry_out)


def _earlier_names(past: CohortHistory, patient: str, candidates: set[str], purged: Purged) -> set[str]:
    if purged.has_exactly(("patient", patient)):  # an interrupted purge has decided, and may have erased the evidence
        return past.earlier_names(patient, lambda name: purged.has_exactly(("patient", name)))

    def is_earlier_name(donor: str) -> bool:
        same = donor in candidates and past.is_same_person(donor, patient)
        if same is None:
            raise InputError(
                f"{donor} has labels, and once had a slide that is now {patient}'s, so nothing was changed. "
                f"If they are one person, add --patient {shlex.quote(donor)}; if not, add --keep {shlex.quote(donor)}."
            )
        return same

    return past.earlier_names(patient, is_earlier_name)


def _names_to_keep_out(
    past: CohortHistory, selection: Selection, earlier: dict[str, set[str]]
) -> dict[Name, set[Name]]:
    main = {name: patient for patient, names in earlier.items() for name in names}
    groups = {("patient", patient): {("patient", name) for name in names} for patient, names in earlier.items()}
    named = selection.slides
    for state in selection.states:
        if state.slide in selection.slides and (owner := past.owner(state)) in selection.patients:
            groups["patient", main.get(owner, owner)].add(("slide", state.slide))
    named -= {name for group in groups.values() for kind, name in group if kind == "slide"}
    return groups | {("slide", slide): set() for slide in named}


def _other_names(store: Store, past: CohortHistory, selection: Selection, earlier: dict[str, set[str]]) -> list[str]:
    effects = []
    for patient, names in sorted(earlier.items()):
        if names:
            effects.append(
                f"Erase {some(sorted(names), 50)} too: the slides of {patient} were under that name before. "
                "If that is another person, give the name to --keep."
            )
        if donors := past.donors[patient] & selection.spared:
            effects.append(
                f"Keep {some(sorted(donors), 50)}, who had a slide of {patient} before. "
                "If that is the same person, give the name to --patient too."
            )
        if heirs := past.heirs[patient] - selection.patients:
            effects.append(
                f"Keep the slides that passed from {patient} to {some(sorted(heirs))}. "
                "If that is the same person, purge that name too."
            )
    if elsewhere := _other_cohorts(store, selection):
        effects.append(
            f"The same name or file is also in {some(elsewhere)}. If that is the same person, purge there too."
        )
    return effects


def _other_cohorts(store: Store, selection: Selection) -> list[str]:
    """Name the other cohorts that know the same patient or file, as when a pan-cancer table is attached to both."""
    digests = {state.digest for state in selection.states if state.digest}
    slides = history.current_slides(store)
    cohorts = {state.cohort for state in slides if state.patient in selection.patients or state.digest in digests}
    cohorts |= {cohort for cohort, patient in labelled_patients(store) if patient in selection.patients}
    return sorted(cohorts - {selection.cohort})


def _effects_on_history(store: Store, using: list[runs.Run]) -> list[str]:
    effects = []
    if using:
        effects.append(f"Delete the runs that used them, with their models and reports: {_listed(using)}.")
    if others := [run for run in runs.read_runs(store) if run not in using]:
        effects.append(f"These runs keep their results, but lose their snapshots: {_listed(others)}.")
    effects.append("Erase every earlier version of the lake. Jobs and queries that are running may fail.")
    effects.append("Skip them in add-slides, import and add-labels, until `slidelake readmit`.")
    if using:
        server = ", and runs on the MLflow server" * bool(os.environ.get("MLFLOW_TRACKING_URI"))
        effects.append(f"Exported files{server} are outside the lake: delete those yourself.")
    return effects


def _plan_study(store: Store, study: str) -> Removal:
    if study not in (studies := {run.study for run in runs.read_runs(store)} | runs.scored_studies(store)):
        raise unknown("finished study", study, studies)
    study_runs = runs.read_runs(store, study)

    def carry_out() -> None:
        retract(store, study_runs)
        runs.delete_patch_scores(store, study)
        runs.delete_runs(store, study_runs)

    count = counted(len(study_runs), "run")
    return Removal([f"Delete {count} of {study}, with their fits, results, patch scores and snapshots."], carry_out)


def _plan_extractor(store: Store, name: str) -> Removal:
    store.extractor(name)  # its vectors are not opened: damage to them is a reason to remove it
    effects = [f"Delete {name}, with all its vectors."]
    using = [
        run
        for run in runs.read_runs(store)
        if any(name in population["extractors"] for population in run.record["populations"].values())
    ]
    if using:
        effects.append(
            f"These runs keep their results and models, but their snapshots lose the vectors: {_listed(using)}."
        )
    return Removal(effects, lambda: deletion.remove_extractor(store, name))


def _plan_labels(store: Store, cohort: str, source: str) -> Removal:
    tables = read_identifiers(store)
    if source not in (sources := [table.source for table in tables if table.cohort == cohort]):
        raise unknown("label table", source, sources)
    return Removal([f"Remove the table {source} from {cohort}."], lambda: deletion.remove_labels(store, cohort, source))


def _listed(listed_runs: list[runs.Run]) -> str:
    return some((f"{run.study} ({run.time:%Y-%m-%d %H:%M})" for run in listed_runs), 50)
