"""Erasing patients from a lake and from all its history, as when consent is withdrawn."""

import datetime
import functools
import re
from collections.abc import Callable, Iterator

import lance
import pyarrow.compute as pc
from lance.file import LanceFileReader

from slidelake._util import remote
from slidelake.data.store import history, runs, upkeep
from slidelake.data.store.deletion import remove_slides
from slidelake.data.store.purged import Purged
from slidelake.data.store.selection import Selection
from slidelake.data.store.slide_index import noted_slides
from slidelake.data.store.store import Store
from slidelake.data.store.table import Table
from slidelake.errors import InputError, SlidelakeError

_LONGEST_WRITE = datetime.timedelta(minutes=10)
_IsErased = Callable[[str, str | None, str | None], bool]
"""This takes a cohort, a patient and a slide."""


def runs_using(store: Store, selection: Selection) -> list[runs.Run]:
    """Return the runs that took in one of the patients, or one of the slides under any patient's name."""

    def uses(run: runs.Run) -> bool:
        patients = {patient for cohort, patient in run.record["patients"] if cohort == selection.cohort}
        if not patients:
            return False
        try:
            states = selection.states.intersection(history.current_slides(store.kept(run.record["snapshot"])))
        except InputError:  # an earlier purge took the snapshot, so any owner may have been the one
            states = selection.states
        names = selection.patients | {state.patient for state in states}
        return selection.whole or bool(patients & names) or _mentions(run, selection.patients | selection.slides)

    return list(filter(uses, runs.read_runs(store)))


def _mentions(run: runs.Run, names: frozenset[str]) -> bool:
    """Return whether a run's queries or notes hold one of the names. A bare number proves nothing."""
    notes = [population["notes"] for population in run.record["populations"].values()]
    text = "\n".join(_texts([run.record["study"], notes]))
    spellings = {spelling for name in names if not name.isdigit() for spelling in (name, name.replace("'", "''"))}
    return any(re.search(rf"(?<![\w-]){re.escape(spelling)}(?![\w-])", text) for spelling in spellings)


def _texts(value: object) -> Iterator[str]:
    """Yield the strings in a JSON value, but not its keys."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _texts(part)


def erase(store: Store, selection: Selection) -> None:
    """Remove a selection and leave no copy: every snapshot and old version goes, as do the runs that used it."""
    runs.delete_runs(store, runs_using(store, selection))
    remove_slides(store, selection, slide_labels=True)
    _delete_unfinished_runs(store)
    for name, key in [("clusters", "clustering"), ("patch_scores", "revision")]:
        rows = store[name].read(["cohort", "patient", "slide", key])
        runs.delete_keys(store[name], key, set(rows.filter(selection.mask(rows))[key].to_pylist()))
    for name in ("clusters", "patch_scores", "fits", "runs", "predictions"):
        upkeep.merge_fragments(store[name])
    for extractor in store.extractors().values():
        upkeep.drop_replaced(store, extractor)  # a file of theirs may once have stood in another slide's place
        contents = store.contents(extractor)
        upkeep.repack(contents, index=contents.dataset.has_index)  # an index holds a compressed copy of each vector
        if any(fragment.num_deletions for fragment in store.contents(extractor).dataset.get_fragments()):
            raise SlidelakeError(f"Another job is changing the {extractor.name} vectors. Stop it, and purge again.")
    # Late, as a purge that is interrupted finds the patient's other names there when it is run again.
    store["former_slides"].change(lambda rows: rows.filter(pc.invert(selection.mask(rows))))
    is_erased = functools.partial(_is_erased, selection, Purged(store, selection.cohort))
    for table in store.tables():
        if (dataset := table.open()) is not None:
            for tag in dataset.tags.list():  # runs' snapshots, readers' leases, and any that the user has made
                dataset.tags.delete(tag)
            upkeep.forget_versions(table, datetime.timedelta(0))
            _delete_uncommitted(table, dataset, is_erased)


def _is_erased(selection: Selection, purged: Purged, cohort: str, patient: str | None, slide: str | None) -> bool:
    """Match earlier purges' names too, as one that was killed while it freed versions leaves their files."""
    if patient is None:  # a label table, which may name anyone
        return cohort == selection.cohort
    return selection.matches(cohort, patient, slide) or (cohort == selection.cohort and purged.covers(slide, patient))


def _delete_unfinished_runs(store: Store) -> None:
    """Delete what stopped runs left behind, which may name the patient too."""
    finished = runs.read_runs(store)
    used = {fit for run in finished for fit in run.record["fits"]}
    runs.delete_keys(store["fits"], "fit", runs.finished_fits(store) - used)
    runs.delete_keys(store["predictions"], "run", store["predictions"].distinct("run") - {run.id for run in finished})


def _delete_uncommitted(table: Table, dataset: lance.LanceDataset, is_erased: _IsErased) -> None:
    """Delete the patient's files that are in no version. Others stay, as they may be a live job's."""
    listed = {file.path for fragment in dataset.get_fragments() for file in fragment.data_files()}
    system, _ = remote.filesystem(table.uri)
    for info in remote.list_files(f"{table.uri}/data"):
        if info.base_name not in listed:
            holds = _holds(f"{table.uri}/data/{info.base_name}", table, is_erased)
            if holds or (holds is None and info.mtime < datetime.datetime.now(datetime.UTC) - _LONGEST_WRITE):
                system.delete_file(info.path)
    drafts = [info for info in remote.list_files(f"{table.uri}/_versions") if info.extension != "manifest"]
    for info in [*remote.list_files(f"{table.uri}/_transactions"), *drafts]:  # of commits that never landed
        with system.open_input_stream(info.path) as file:
            named = noted_slides(file.read())
        if any(is_erased(*slide) for slide in named):
            system.delete_file(info.path)


def _holds(uri: str, table: Table, is_erased: _IsErased) -> bool | None:
    """Return whether a data file has rows that must go, or None if that cannot be told."""
    columns = [name for name in ("cohort", "patient", "slide") if name in table.schema.names]
    if not columns:
        return None
    try:
        options = {"columns": columns, "storage_options": remote.lance_options(uri)}
        rows = table.reading(lambda: LanceFileReader(uri, **options).read_all().to_table())
    except (OSError, ValueError) as error:
        if remote.is_out_of_reach(error):
            raise
        return None  # cut short, or still being written
    named = rows.group_by(columns).aggregate([]).to_pylist()
    return any(is_erased(row["cohort"], row.get("patient"), row.get("slide")) for row in named)
