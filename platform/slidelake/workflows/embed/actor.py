"""The embedding actor: it asks for slides, embeds them, and writes them for the driver to commit."""

from __future__ import annotations

import functools
import logging
import logging.handlers
import queue
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
import ray

from slidelake._util import remote
from slidelake._util.console import log
from slidelake._util.threads import ahead
from slidelake.data.store.vectors import Staged, VectorTable, slide_rows
from slidelake.encoders.extractor import Extractor
from slidelake.encoders.inference.job import Job, Outcome
from slidelake.errors import SlidelakeError
from slidelake.runtime.connection import Resources
from slidelake.runtime.workers import WorkerShape, enter_worker, settle
from slidelake.slides import files

_GATHER_S, _STOP_S = 0.5, 10


@dataclass(frozen=True)
class Task:
    job: Job
    identity: dict[str, Any]
    """The slide's cohort, patient, name and revision."""
    size: int
    stamp: str | None = None
    """The file's size and time, which must still stand once it is embedded."""
    needs_digest: bool = False


@dataclass(frozen=True)
class Setup:
    extractors: Mapping[str, Extractor]
    tables: Mapping[str, VectorTable]
    weights: Mapping[str, Any]
    """By digest: arrays or, `in_ray`, references to them."""
    in_ray: bool = True
    fetch_ahead: bool = False


@dataclass(frozen=True)
class Wants:
    """The actor has room for a slide. It waits for an answer, which is None if there is none for it now."""


@dataclass(frozen=True)
class Advanced:
    number: int
    share: float
    patches: int


@dataclass(frozen=True)
class Done:
    number: int
    failure: str | None = None
    staged: dict[str, Staged] = field(default_factory=dict)
    unreadable: int = 0
    background: int = 0
    worked_s: float = 0.0
    waited_s: float = 0.0
    whole_digest: str | None = None


Event = Wants | Advanced | Done | logging.LogRecord | Exception


class Embedder:
    def __init__(self, setup: Setup, shape: WorkerShape, resources: Resources) -> None:
        self._setup, self._shape, self._resources = setup, shape, resources
        self._stopped = False
        self._inbox: queue.Queue[Task | None] = queue.Queue()
        self._outbox: queue.Queue[Event] = queue.Queue()
        self._open: dict[int, tuple[Task, ExitStack, Future[str] | None]] = {}
        self._hasher = ThreadPoolExecutor(1, "hash")
        if setup.in_ray:
            log.addHandler(logging.handlers.QueueHandler(self._outbox))
        self._thread = threading.Thread(target=self._guarded, args=[self._work], daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """In the driver's own process, where there is no actor to kill."""
        self._stopped = True
        self.give(None)
        self._thread.join(_STOP_S)
        self._hasher.shutdown(wait=False, cancel_futures=True)

    def give(self, task: Task | None) -> None:
        self._inbox.put(task)

    def events(self) -> list[Event]:
        """What has happened since the last call; waits for something to. Mere progress is gathered for a while."""
        events, deadline = [self._outbox.get()], time.monotonic() + _GATHER_S
        with suppress(queue.Empty):
            while isinstance(events[-1], Advanced):
                events.append(self._outbox.get(timeout=max(0, deadline - time.monotonic())))
        while not self._outbox.empty():
            events.append(self._outbox.get())
        return events

    def load(self) -> Callable[..., Iterator[Outcome]]:
        """The function from jobs to outcomes."""
        from slidelake.encoders.inference.engine import Engine

        device = enter_worker(self._shape)
        weights = self._setup.weights
        if self._setup.in_ray:
            weights = {digest: ray.get(reference) for digest, reference in weights.items()}
        return Engine(self._setup.extractors.values(), weights, device, threads=self._shape.threads).embed

    def _guarded(self, function: Any, *arguments: Any) -> None:
        try:
            function(*arguments)
        except Exception as error:
            error.add_note(f"In a worker:\n{traceback.format_exc()}")  # pickling loses the traceback
            self._outbox.put(error)

    def _work(self) -> None:
        settle(self._resources, [table.uri for table in self._setup.tables.values()])
        embed = self.load()
        with ThreadPoolExecutor(1, "write") as writer:
            written = writer.submit(lambda: None)
            while True:
                jobs = ahead(self._fetched(), depth=1) if self._setup.fetch_ahead else self._fetched()
                for outcome in embed(jobs, advance=self._advance):
                    written.result()  # a slow store must not let outcomes pile up
                    written = writer.submit(self._guarded, self._write, outcome)
                written.result()
                if not self._setup.in_ray:
                    return

    def _fetched(self) -> Iterator[Job]:
        while True:
            self._outbox.put(Wants())
            if self._stopped or (task := self._inbox.get()) is None:
                return
            try:
                yield remote.patiently(functools.partial(self._fetch, task), task.job.uri)
            except OSError as error:
                if remote.is_outage(error):
                    raise  # it is no fault of this slide's
                cause = f"it could not be fetched ({error}). Check the file, and the space on --scratch"
                self._outbox.put(Done(task.job.number, cause))

    def _fetch(self, task: Task) -> Job:
        copy = ExitStack()
        path = copy.enter_context(remote.local_copy(task.job.uri))
        # While the slide is embedded, so that the two share one read of the disk and the device waits for neither.
        digest = self._hasher.submit(files.whole_digest, path) if task.needs_digest else None
        self._open[task.job.number] = task, copy, digest
        return replace(task.job, uri=str(path))

    def _advance(self, job: Job, share: float, patches: int) -> None:
        if self._stopped:
            raise SlidelakeError("Stopped.")
        self._outbox.put(Advanced(job.number, share, patches))

    def _write(self, outcome: Outcome) -> None:
        task, copy, digest = self._open.pop(outcome.job.number)
        whole_digest = digest.result() if digest and not digest.exception() else None
        copy.close()
        staged = {}
        for name, vectors in outcome.vectors.items():
            rows = slide_rows(
                vectors,
                pixels=outcome.corners.astype(np.int32),
                microns=(outcome.corners * task.job.mpp).astype(np.float32),
                extractor=name,
                extent=outcome.extent,
                unreadable=outcome.unreadable,
                background=outcome.background,
                tissue=outcome.tissue_shares,
                sharpness=outcome.sharpness,
                **(asdict(outcome.quality) if outcome.quality else {}),
                **task.identity,
            )
            table = self._setup.tables[name]
            staged[name] = remote.patiently(functools.partial(table.stage, [rows]), table.uri)
        counts = outcome.unreadable, outcome.background, outcome.worked_s, outcome.waited_s
        self._outbox.put(Done(task.job.number, outcome.failure, staged, *counts, whole_digest))
