"""Removing things from a lake, and purging their bytes from its history."""

import datetime
import json
import re
from collections.abc import Collection
from dataclasses import dataclass, replace

import lance
import pyarrow as pa
import pyarrow.compute as pc
from lance.file import LanceFileReader

from slidelake import remote
from slidelake.errors import InputError
from slidelake.store import runs, upkeep
from slidelake.store.ledger import noted_slides
from slidelake.store.sheets import Patients, Sheet, decode, encode, patients_by_cohort
from slidelake.store.store import Store
from slidelake.store.table import Table

_LONGEST_WRITE = datetime.timedelta(minutes=10)


@dataclass(frozen=True)
class Selection:
    """A cohort, or some of its patients, or some of its slides."""

    cohort: str
    patients: Collection[str] = ()
    slides: Collection[str] = ()

    def matches(self, cohort: str, patient: str | None, slide: str | None) -> bool:
        whole = not self.patients and not self.slides
        return cohort == self.cohort and (whole or patient in self.patients or slide in self.slides)

    def mask(self, rows: pa.Table) -> pa.Array:
        slides = rows["slide"].to_pylist() if "slide" in rows.column_names else [None] * len(rows)
        return pa.array(map(self.matches, rows["cohort"].to_pylist(), rows["patient"].to_pylist(), slides), pa.bool_())


def remove_vectors(store: Store, selection: Selection, extractor: str) -> None:
    contents = store.contents(store.extractor(extractor))
    entries = (contents.current | contents.stale).values()
    contents.table.commit(drop=[it.key for it in entries if selection.matches(it.cohort, it.patient, it.slide)])


def remove_slides(store: Store, selection: Selection) -> None:
    """With their vectors and, for whole patients, their labels. The slide files are not touched."""
    store.follow_patients()
    catalogue = store["slides"].read()
    slides = set(catalogue.filter(selection.mask(catalogue))["slide"].to_pylist())
    patients = patients_by_cohort(store).get(selection.cohort, Patients([]))

    def without(sheet: Sheet) -> Sheet:
        names = sheet.rows.column(0).to_pylist()
        if sheet.kind == "manifest":
            gone = [sheet.cohort == selection.cohort and name in slides for name in names]
        else:
            gone = [selection.matches(sheet.cohort, patients.find(name), None) for name in names]
        return replace(sheet, rows=sheet.rows.filter(pa.array([not it for it in gone], pa.bool_())))

    def trim(rows: pa.Table) -> pa.Table:
        sheets = (without(decode(row)) for row in rows.to_pylist())
        return store["sheets"].rows(encode(sheet) for sheet in sheets if sheet.rows.num_rows)

    # The catalogue goes last: while it names them, an interrupted removal can be run again.
    store["sheets"].change(trim)
    for extractor in store.extractors():
        remove_vectors(store, selection, extractor)
    for name in ("failures", "slides"):
        store[name].change(lambda rows: rows.filter(pc.invert(selection.mask(rows))))


def remove_labels(store: Store, cohort: str, source: str) -> None:
    same = (pc.field("cohort") == cohort) & (pc.field("kind") == "labels") & (pc.field("source") == source)
    store["sheets"].change(lambda rows: rows.filter(~same))


def remove_extractor(store: Store, name: str) -> None:
    lance.LanceDataset.drop(store.vectors(store.extractor(name)).uri, ignore_not_found=True)
    for table in ("clusters", "patch_scores"):
        if (dataset := store[table].open()) is not None:
            dataset.delete(pc.field("extractor") == name)
    for table in ("failures", "extractors"):
        store[table].change(lambda rows: rows.filter(pc.field("extractor") != name))


def runs_using(store: Store, selection: Selection) -> list[runs.Run]:
    def uses(run: runs.Run) -> bool:
        wider = selection
        if selection.slides:  # whose they were then, as they may have been removed since
            try:
                catalogue = store.kept(run.record["snapshot"])["slides"].read()
            except InputError:
                catalogue = store["slides"].read()
            owners = catalogue.filter(selection.mask(catalogue))["patient"].to_pylist()
            wider = replace(selection, patients={*selection.patients, *owners})
        named = any(wider.matches(cohort, patient, None) for cohort, patient in run.record["patients"])
        return named or _mentions(run, wider)

    return list(filter(uses, runs.read_runs(store)))


def _mentions(run: runs.Run, selection: Selection) -> bool:
    """A run's query or notes may name a patient of the cohort who took no part. A bare number proves nothing."""
    notes = [it["notes"] for it in run.record["populations"].values()]
    text = json.dumps([run.record["study"], notes], ensure_ascii=False)
    names = [name for name in {*selection.patients, *selection.slides} if not name.isdigit()]
    return any(cohort == selection.cohort for cohort, _ in run.record["patients"]) and any(
        re.search(rf"(?<![\w-]){re.escape(name)}(?![\w-])", text) for name in names
    )


def purge(store: Store, selection: Selection) -> None:
    """Remove, and leave no copy in any table: every snapshot and old version goes, and so do the runs that used it."""
    runs.delete_runs(store, runs_using(store, selection))
    remove_slides(store, selection)
    # What stopped runs left behind may name the patient too.
    kept = runs.read_runs(store)
    runs.delete_keys(store["fits"], "fit", runs.finished_fits(store) - {f for run in kept for f in run.record["fits"]})
    listed = store["predictions"].read(["run"])["run"].unique().to_pylist()
    runs.delete_keys(store["predictions"], "run", set(listed) - {run.id for run in kept})
    for name in ("clusters", "patch_scores"):
        rows = store[name].read(["cohort", "patient", "slide", "revision"])
        runs.delete_keys(store[name], "revision", set(rows.filter(selection.mask(rows))["revision"].to_pylist()))
    for name in ("clusters", "patch_scores", "fits", "runs", "predictions"):
        upkeep.merge_fragments(store[name])
    for extractor in store.extractors().values():
        contents = store.contents(extractor)
        upkeep.repack(contents, index=contents.dataset.has_index)  # an index holds a compressed copy of each vector
    store.release()
    for table in store.tables():
        if (dataset := table.open()) is not None:
            upkeep.forget_versions(table, datetime.timedelta(0))
            _delete_uncommitted(table, dataset, selection)


def _delete_uncommitted(table: Table, dataset: lance.LanceDataset, selection: Selection) -> None:
    """Killed jobs and lost races leave files that are in no version. A live job's look the same, so not all can go."""
    listed = {file.path for fragment in dataset.get_fragments() for file in fragment.data_files()}
    system, _ = remote.filesystem(table.uri)
    for info in remote.list_files(f"{table.uri}/data"):
        if info.base_name not in listed:
            holds = _holds(f"{table.uri}/data/{info.base_name}", table, selection)
            if holds or (holds is None and info.mtime < datetime.datetime.now(datetime.UTC) - _LONGEST_WRITE):
                system.delete_file(info.path)
    drafts = [it for it in remote.list_files(f"{table.uri}/_versions") if it.extension != "manifest"]
    for info in [*remote.list_files(f"{table.uri}/_transactions"), *drafts]:  # of commits that never landed
        with system.open_input_stream(info.path) as file:
            named = noted_slides(file.read())
        if any(selection.matches(*slide) for slide in named):
            system.delete_file(info.path)


def _holds(uri: str, table: Table, selection: Selection) -> bool | None:
    """Whether a data file has rows of the selection, or None if there is no telling."""
    columns = [name for name in ("cohort", "patient", "slide") if name in table.schema.names]
    if not columns:
        return None
    try:
        rows = LanceFileReader(uri, columns=columns).read_all().to_table()
    except (OSError, ValueError):  # cut short, or still being written
        return None
    if "patient" not in columns:
        return selection.cohort in rows["cohort"].to_pylist()
    return bool(pc.any(selection.mask(rows.group_by(columns).aggregate([]))).as_py())
