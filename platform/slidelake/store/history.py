"""Changing `slides`, with a record of each slide that was removed, replaced or given to another patient.

That record alone lets `compact` drop vectors, and it tells a purge which names a patient has had.
"""

from collections.abc import Callable
from typing import NamedTuple

import pyarrow as pa

from slidelake.store.store import Store


class SlideState(NamedTuple):
    cohort: str
    patient: str
    slide: str
    revision: int | None
    digest: str | None


def change_catalogue(store: Store, edit: Callable[[pa.Table], pa.Table]) -> None:
    """Replace the rows of `slides` with `edit` of them. `edit` runs again if another writer won."""
    begin_history(store)
    before: list[SlideState] = []
    after: set[SlideState] = set()

    def noting(rows: pa.Table) -> pa.Table:
        nonlocal before, after
        edited = edit(rows)
        before, after = slide_states(rows), set(slide_states(edited))
        return edited

    def record(rows: pa.Table) -> pa.Table:
        ended = [state for state in before if state not in after]
        begun = after.difference(before)
        return _as_rows(store, [state for state in slide_states(rows) if state not in begun] + ended)

    store["slides"].change(noting)
    if after != set(before):  # second, so that a job that is killed in between makes nothing droppable
        store["former_slides"].change(record)
    store.follow_patients()


def former_slides(store: Store) -> list[SlideState]:
    """Oldest first."""
    if store["former_slides"].open() is not None:
        return slide_states(store["former_slides"].read())
    # The first release kept no such table. What it changed shows in the versions of `slides` that are left.
    states = dict.fromkeys(
        state for rows in store["slides"].versions(SlideState._fields) for state in slide_states(rows)
    )
    current = set(current_slides(store))
    return [state for state in states if state not in current]


def begin_history(store: Store) -> None:
    """Start the record, which must be done before versions of `slides` are freed."""
    if store["former_slides"].open() is None:
        store["former_slides"].create(_as_rows(store, former_slides(store)))


def current_slides(store: Store) -> list[SlideState]:
    return slide_states(store["slides"].read(SlideState._fields))


def slide_states(rows: pa.Table) -> list[SlideState]:
    return list(map(SlideState, *(rows[name].to_pylist() for name in SlideState._fields)))


def _as_rows(store: Store, states: list[SlideState]) -> pa.Table:
    return store["former_slides"].rows(state._asdict() for state in states)
