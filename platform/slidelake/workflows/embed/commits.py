"""Committing what the actors report, in groups, while they go on: vectors, failures and digests."""

import datetime
import functools
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import pyarrow as pa

from slidelake._util import remote
from slidelake.data.ingest.slide_files import enter_whole_digests
from slidelake.data.ingest.slide_table import SlideRow, change_slides
from slidelake.data.store.store import Store
from slidelake.data.store.vectors import Staged

_SHORTEST_GAP_S = 1.0
_GAP_PER_COMMIT = 30  # each commit writes the table's whole manifest, so they thin out as it grows
_DIGEST_GAP_S = 300  # each record rewrites `slides`; without its digest, a touched slide is embedded again


class Failure(NamedTuple):
    """Why a slide has no vectors from some extractors."""

    slide: SlideRow
    extractors: Sequence[str]
    cause: str


def slide_identity(slide: SlideRow) -> dict[str, Any]:
    """Return the columns that tie a vector or a failure to its slide."""
    return {key: slide[key] for key in ("cohort", "patient", "slide", "revision")}


class Committer(AbstractContextManager):
    """Commits the vectors of finished slides, in groups, on a thread of its own."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._waiting: list[tuple[SlideRow, Mapping[str, Staged]]] = []
        self._thread = ThreadPoolExecutor(1, "commit")
        self._running: Future[None] = self._thread.submit(lambda: None)
        self._due = 0.0

    def add(self, slide: SlideRow, staged: Mapping[str, Staged]) -> None:
        """Include a slide's vectors, which are given by extractor, in the next commit."""
        self._waiting.append((slide, staged))

    def commit_if_due(self) -> None:
        """Start a commit, unless the last is too recent."""
        if self._waiting and self._running.done() and time.monotonic() >= self._due:
            self._start()

    def __exit__(self, *_: object) -> None:
        """Commit the slides that are finished, whatever has stopped the job."""
        with self._thread:
            self._start().result()

    def _start(self) -> Future[None]:
        self._running.result()
        commit = functools.partial(self._commit, self._waiting)
        self._waiting = []
        self._running = self._thread.submit(remote.patiently, commit, self._store.root)
        return self._running

    def _commit(self, slides: list[tuple[SlideRow, Mapping[str, Staged]]]) -> None:
        started = time.monotonic()
        # A slide that was removed or changed meanwhile must not come back.
        current = set(self._store["slides"].read(["revision"])["revision"].to_pylist())
        for name in {name for _, staged in slides for name in staged}:
            parts = [staged[name] for slide, staged in slides if name in staged and slide["revision"] in current]
            self._store.vectors(self._store.extractor(name)).commit(parts)
        now = time.monotonic()
        self._due = now + min(60, max(_SHORTEST_GAP_S, _GAP_PER_COMMIT * (now - started)))


def record_failures(store: Store, failures: Sequence[Failure]) -> None:
    """Store the failures, in place of any earlier ones of the same slide and extractor."""
    table = store["failures"]
    now = datetime.datetime.now(datetime.UTC)
    new = [
        slide_identity(slide) | {"extractor": name, "cause": cause, "time": now}
        for slide, names, cause in failures
        for name in names
    ]

    def add(old: pa.Table) -> pa.Table:
        latest = {(row["cohort"], row["slide"], row["extractor"]): row for row in [*old.to_pylist(), *new]}
        return table.rows(latest.values())

    if failures:
        table.change(add)


class DigestRecorder(AbstractContextManager):
    """Records the whole digests of embedded slides, which later tell a touched file from an edited one."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._waiting: dict[str, list[SlideRow]] = {}  # by cohort
        self._due = time.monotonic() + _DIGEST_GAP_S

    def add(self, slide: SlideRow) -> None:
        """Record a slide's digest, now or with later ones."""
        self._waiting.setdefault(slide["cohort"], []).append(slide)
        if time.monotonic() >= self._due:
            self._record()

    def __exit__(self, *_: object) -> None:
        self._record()

    def _record(self) -> None:
        while self._waiting:
            cohort, slides = self._waiting.popitem()
            edit = functools.partial(enter_whole_digests, read=slides)
            remote.patiently(functools.partial(change_slides, self._store, cohort, edit), self._store.root)
        self._due = time.monotonic() + _DIGEST_GAP_S
