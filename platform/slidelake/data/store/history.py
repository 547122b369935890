"""Changing `slides`, with a record of each slide that was removed, replaced or given to another patient.

That record alone lets `compact` drop vectors, and it tells a purge which names a patient has had.
"""

from collections.abc import Callable
from typing import NamedTuple

import pyarrow as pa

from slidelake.data.store.slide_index import Entry
from slidelake.data.store.store import Store, StoredExtractor


class SlideState(NamedTuple):
    """What the `slides` table said of a slide at one time."""

    cohort: str
    patient: str
    slide: str
    revision: int | None
    digest: str | None = None


class Unused(NamedTuple):
    """Stored vectors that no row of `slides` matches."""

    replaced: list[Entry]
    """These are of slides that are recorded as having changed since."""
    orphans: list[Entry]
    """Nothing accounts for these, as when `slides` is restored from an older backup."""


def change_slide_table(store: Store, edit: Callable[[pa.Table], pa.Table]) -> None:
    """Replace the rows of `slides` with `edit` of them. `edit` runs again if another writer won."""
    begin_history(store)
    before: list[SlideState] = []
    after: set[SlideState] = set()

    def edit_and_note(rows: pa.Table) -> pa.Table:
        nonlocal before, after
        edited = edit(rows)
        before = slide_states(rows)
        after = set(slide_states(edited))
        return edited

    def record(rows: pa.Table) -> pa.Table:
        current = set(current_slides(store))  # another writer may have changed them again
        return _as_rows(store, [state for state in dict.fromkeys(slide_states(rows) + ended) if state not in current])

    store["slides"].change(edit_and_note)
    ended = [state for state in before if state not in after]
    if after != set(before):  # second, so that a job that is killed in between makes nothing droppable
        store["former_slides"].change(record)
    store.follow_patients()


def begin_history(store: Store) -> None:
    """Create `former_slides` if need be. That must be done before any version of `slides` is freed."""
    if store["former_slides"].open() is None:
        store["former_slides"].create(_as_rows(store, former_slides(store)))


def current_slides(store: Store) -> list[SlideState]:
    """Return the state of every slide that `slides` lists now."""
    return slide_states(store["slides"].read(SlideState._fields))


def former_slides(store: Store) -> list[SlideState]:
    """Return the states that slides had before they were changed or removed, oldest first."""
    if store["former_slides"].open() is not None:
        return slide_states(store["former_slides"].read())
    # The first release kept no record. What it changed shows in the versions of `slides` that are left.
    in_versions = slides_in_any_version(store)
    current = set(current_slides(store))
    return [state for state in in_versions if state not in current]


def slides_in_any_version(store: Store) -> list[SlideState]:
    """Return the states in all remaining versions of `slides`, in the order that they were last seen."""
    seen = store["former_slides"].schema.empty_table()
    for rows in store["slides"].versions(SlideState._fields):
        seen = pa.concat_tables([rows, seen]).group_by(SlideState._fields, use_threads=False).aggregate([])
    return slide_states(seen)[::-1]


def unused_vectors(store: Store, extractor: StoredExtractor) -> Unused:
    """Find an extractor's vectors that no slide uses, apart from those that only await a new patient."""
    contents = store.contents(extractor)
    unused = Unused([], [])
    if not contents.stale:
        return unused
    reassigned = store.reassigned(contents, imported=extractor.imported)
    listed = {(state.cohort, state.slide) for state in current_slides(store)}
    ended = {(state.patient, state.revision) for state in former_slides(store)}
    for entry in contents.stale.values():
        if entry not in reassigned:
            # A removal drops the vectors itself, so those of a slide that is not listed are always orphans.
            is_replaced = entry.key in listed and (entry.patient, entry.revision) in ended
            (unused.replaced if is_replaced else unused.orphans).append(entry)
    return unused


def slide_states(rows: pa.Table) -> list[SlideState]:
    """Read a table's rows as slide states. It need not have `digest`."""
    columns = (rows[name].to_pylist() for name in SlideState._fields if name in rows.column_names)
    return list(map(SlideState, *columns))


def _as_rows(store: Store, states: list[SlideState]) -> pa.Table:
    return store["former_slides"].rows(state._asdict() for state in states)
