"""Attaching a clinical table to a cohort."""

import dataclasses
import os
from dataclasses import dataclass

import pyarrow as pa

from slidelake._util import remote
from slidelake._util.console import log
from slidelake._util.settings import digest
from slidelake.data.ingest.label_rows import choose_id_column, choose_rows, purged_rows
from slidelake.data.ingest.label_versions import choose_name, describe_changes
from slidelake.data.ingest.slide_table import read_slides, require_cohort_name
from slidelake.data.sql.merged_labels import report_merge
from slidelake.data.store.identity import Lookup, Patients
from slidelake.data.store.purged import Purged
from slidelake.data.store.store import Store
from slidelake.data.store.user_tables import StoredTable, put_user_table, read_namesakes
from slidelake.data.tables.reader import read_table
from slidelake.errors import InputError, counted, some
from slidelake.slides.files import printable


@dataclass(frozen=True)
class LabelsAdded:
    """How a label table matched a cohort's patients."""

    id_column: str
    matched: int
    """The table has a row for this many of the cohort's patients."""
    without_row: list[str]
    not_in_cohort: list[str]
    disputed: dict[str, int]
    """For each column, this counts the cohort's patients whose values disagree."""


def add_labels(
    store: Store,
    cohort: str,
    file: str | os.PathLike[str],
    *,
    id_column: str | None = None,
    sheet: str | None = None,
    name: str | None = None,
    encoding: str | None = None,
    replace: bool = False,
    overrule: bool = False,
) -> LabelsAdded:
    """Read a table, match its rows to the cohort's patients, and store it. See `Lake.add_labels`."""
    require_cohort_name(cohort)
    place = remote.resolve(file)
    with remote.local_copy(place) as path:
        table = read_table(path, sheet, encoding=encoding)
    slides = read_slides(store, cohort).values()
    patients = Patients(slides)
    purged = Purged(store, cohort)
    key = choose_id_column(table, patients, id_column)
    skipped = purged_rows(key, patients, purged)
    purged.report(len(skipped), "row")
    sample_types = Lookup((row["slide"], row["sample_type"]) for row in slides if row["sample_type"])
    kept = choose_rows(key, patients, sample_types, skipped, printable(path.name))
    if not kept and skipped:
        return LabelsAdded(key.name, 0, sorted(patients.names), [], {})
    if not kept:
        raise InputError(f"{path} has no patient in its {key.name} column. Name the right one with --id.")
    columns = {"patient": pa.array(key.identifiers, pa.string()).take(kept)}
    columns |= table.take(kept).others({key.name}, reserved={"cohort", "patient"})

    source = name or printable(path.name) + (f" [{sheet.casefold()}]" if sheet else "")
    new = StoredTable(cohort, "labels", source, pa.table(columns), overrule, key.keyed_by, digest(place)[:16])
    source, disputed = _store(store, new, printable(place), patients, named=bool(name), replace=replace)

    listed = {key.patients[index] or f"slide {key.identifiers[index]}" for index in kept}
    added = LabelsAdded(
        id_column=key.name,
        matched=len(listed & patients.names),
        without_row=sorted(patients.names - listed),
        not_in_cohort=sorted(listed - patients.names),
        disputed=disputed,
    )
    _report(added, source, cohort)
    return added


def _store(
    store: Store, new: StoredTable, place: str, patients: Patients, *, named: bool, replace: bool
) -> tuple[str, dict[str, int]]:
    """Store a table, as the last step that can fail. Return its name in the lake, and its disputes."""
    asked = new.source
    stored = read_namesakes(store, new.cohort, asked)
    if not named and not replace:
        new = dataclasses.replace(new, source=choose_name(new, place, stored, patients))
    old = stored.get(new.source)
    changes = describe_changes(old, new, patients) if old else []
    disputed = report_merge(store, new)
    outdated = [other.source for other in stored.values() if other is old or (replace and other.origin == new.origin)]
    put_user_table(store, new, outdated)
    if changes:
        log.warning("Replaced the earlier %s: %s.", new.source, "; ".join(changes))
    elif not old and new.source != asked:
        log.warning(
            "%s has a %s from another folder, so this one is kept beside it, as %s. If it was to take the other's "
            "place, add it again with --replace.",
            new.cohort,
            asked,
            new.source,
        )
    return new.source, disputed


def _report(added: LabelsAdded, source: str, cohort: str) -> None:
    total = added.matched + len(added.without_row)
    if not total:
        log.warning("%s is stored, but %s has no slides yet. Check the cohort's name.", source, cohort)
        return
    tell = log.info if added.matched else log.warning
    share = f"{added.matched:,} of the {counted(total, 'patient')}"
    tell("%s: %s of %s matched, by %s.", source, share, cohort, added.id_column)
    if added.without_row:
        tell("These patients are in the cohort, but not in the table: %s.", some(added.without_row))
    if added.not_in_cohort:
        tell("These are in the table, but not in the cohort: %s.", some(added.not_in_cohort))
