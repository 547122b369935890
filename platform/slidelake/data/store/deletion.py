"""Removing things from a lake. Its earlier versions still hold them."""

from collections.abc import Collection
from dataclasses import replace

import lance
import pyarrow as pa
import pyarrow.compute as pc

from slidelake._util import remote
from slidelake.data.store import history
from slidelake.data.store.history import SlideState
from slidelake.data.store.schemas import USER_TABLES
from slidelake.data.store.selection import Selection, as_patients
from slidelake.data.store.store import Store
from slidelake.data.store.user_tables import StoredTable, decode, encode, row_patients

_STAND_IN = "\0"  # no patient has this name


def remove_vectors(store: Store, selection: Selection, extractor: str) -> None:
    """Remove one extractor's vectors of the selected slides."""
    contents = store.contents(store.extractor(extractor))
    entries = (contents.current | contents.stale).values()
    contents.table.commit(drop=[entry.key for entry in entries if selection.has(entry)])


def remove_slides(store: Store, selection: Selection, *, slide_labels: bool = False) -> None:
    """Remove slides, their vectors and the selected patients' labels; with `slide_labels`, the slides' too."""
    store.follow_patients()
    listed = [state for state in history.current_slides(store) if state.cohort == selection.cohort]
    slides = {state.slide for state in listed if selection.has(state)} | selection.slides

    def trim(rows: pa.Table) -> pa.Table:
        kept = []
        for row in rows.to_pylist():
            if row["cohort"] != selection.cohort:
                kept.append(row)
            elif not selection.whole:
                table = decode(row, columns=lambda _: False)
                if table.kind == "manifest":
                    gone = [name in slides for name in table.rows.column(0).to_pylist()]
                else:
                    gone = _labels_to_remove(table, selection, listed, slides if slide_labels else ())
                if not all(gone):
                    kept.append(encode(_without(decode(row), gone)) if any(gone) else row)
        return store[USER_TABLES].rows(kept)

    def unselected(rows: pa.Table) -> pa.Table:
        return rows.filter(pc.invert(selection.mask(rows)))

    # `slides` goes last: while it names them, an interrupted removal can be run again.
    store[USER_TABLES].change(trim)
    for extractor in store.extractors():
        remove_vectors(store, selection, extractor)
    store["failures"].change(unselected)
    history.change_slide_table(store, unselected)


def _labels_to_remove(
    table: StoredTable, selection: Selection, listed: list[SlideState], slides: Collection[str]
) -> list[bool]:
    """Return whether each row must go. A row that names a removed slide goes by whose the slide was."""
    staying = {state.patient for state in listed if not selection.has(state)}
    owners = row_patients(table, as_patients(listed))
    once_theirs = (state for state in selection.states if state.patient in selection.patients)
    owners_then = row_patients(table, as_patients(once_theirs))
    # With these slides given to a stand-in, the rows that come out as the stand-in's are those that name them.
    keys = row_patients(table, as_patients(SlideState(table.cohort, _STAND_IN, slide, None) for slide in slides))
    identifiers = table.rows.column(0).to_pylist()
    spared = () if table.keyed_by == "slide" else selection.spared
    return [
        identifier not in spared
        and (
            owner in selection.patients
            or (owner not in staying and owner_then in selection.patients)
            or (key == _STAND_IN and identifier not in staying)
        )
        for identifier, owner, owner_then, key in zip(identifiers, owners, owners_then, keys, strict=True)
    ]


def _without(table: StoredTable, gone: list[bool]) -> StoredTable:
    return replace(table, rows=table.rows.filter(pc.invert(pa.array(gone))))


def remove_labels(store: Store, cohort: str, source: str) -> None:
    """Remove one of a cohort's label tables."""
    same = (pc.field("cohort") == cohort) & (pc.field("kind") == "labels") & (pc.field("source") == source)
    store[USER_TABLES].change(lambda rows: rows.filter(~same))


def remove_extractor(store: Store, name: str) -> None:
    """Remove an extractor with its vectors, clusters, patch scores and failures."""
    uri = store.vectors(store.extractor(name)).uri
    lance.LanceDataset.drop(uri, storage_options=remote.lance_options(uri), ignore_not_found=True)
    for table in ("clusters", "patch_scores"):
        store[table].delete(pc.field("extractor") == name)
    for table in ("failures", "extractors"):
        store[table].change(lambda rows: rows.filter(pc.field("extractor") != name))
