"""Committing what the actors report, in groups, while they go on: vectors, failures and digests."""

import datetime
import functools
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

import pyarrow as pa

from slidelake._util import remote
from slidelake.data.ingest.slide_files import enter_whole_digests
from slidelake.data.ingest.slide_table import SlideRow, change_slides
from slidelake.data.store.store import Store
from slidelake.data.store.vectors import Staged

_SHORTEST_GAP_S = 1.0
_GAP_PER_COMMIT = 30  # each commit writes the table's whole manifest, so they thin out as it grows
_DIGEST_GAP_S = 300  # each record rewrites `slides`; without its digest, a touched slide is embedded again


class Committer:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._waiting: list[tuple[Mapping[str, Any], Mapping[str, Staged]]] = []
        self._thread = ThreadPoolExecutor(1, "commit")
        self._running: Future[None] = self._thread.submit(lambda: None)
        self._due = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Whatever has stopped the job, the slides that are finished are kept."""
        with self._thread:
            self._start().result()

    def add(self, identity: Mapping[str, Any], staged: Mapping[str, Staged]) -> None:
        self._waiting.append((identity, staged))

    def tick(self) -> None:
        if self._waiting and self._running.done() and time.monotonic() >= self._due:
            self._start()

    def _start(self) -> Future[None]:
        self._running.result()
        commit, self._waiting = functools.partial(self._commit, self._waiting), []
        self._running = self._thread.submit(remote.patiently, commit, self._store.root)
        return self._running

    def _commit(self, slides: list[tuple[Mapping[str, Any], Mapping[str, Staged]]]) -> None:
        started = time.monotonic()
        # A slide that was removed or changed meanwhile must not come back.
        current = set(self._store["slides"].read(["revision"])["revision"].to_pylist())
        for name in {name for _, staged in slides for name in staged}:
            parts = [staged[name] for identity, staged in slides if name in staged and identity["revision"] in current]
            self._store.vectors(self._store.extractor(name)).commit(parts)
        now = time.monotonic()
        self._due = now + min(60, max(_SHORTEST_GAP_S, _GAP_PER_COMMIT * (now - started)))


def record_failures(store: Store, failures: list[dict[str, Any]]) -> None:
    """Each is a slide's identity, with `extractor` and `cause`."""
    table, now = store["failures"], datetime.datetime.now(datetime.UTC)

    def key(row: Mapping[str, Any]) -> tuple[str, ...]:
        return row["cohort"], row["slide"], row["extractor"]

    def add(rows: pa.Table) -> pa.Table:
        latest = {key(row): row for row in rows.to_pylist()} | {key(row): row | {"time": now} for row in failures}
        return table.rows(latest.values())

    if failures:
        table.change(add)


class DigestRecorder:
    """Records the whole digests of embedded slides, which later tell a touched file from an edited one."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._waiting: dict[str, list[SlideRow]] = {}  # by cohort
        self._due = time.monotonic() + _DIGEST_GAP_S

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._record()

    def add(self, slide: SlideRow) -> None:
        self._waiting.setdefault(slide["cohort"], []).append(slide)
        if time.monotonic() >= self._due:
            self._record()

    def _record(self) -> None:
        while self._waiting:
            cohort, slides = self._waiting.popitem()
            edit = functools.partial(enter_whole_digests, read=slides)
            remote.patiently(functools.partial(change_slides, self._store, cohort, edit), self._store.root)
        self._due = time.monotonic() + _DIGEST_GAP_S
