"""The embedding actor: it asks for slides, embeds them, and writes them for the driver to commit."""

import functools
import logging
import logging.handlers
import queue
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
import ray

from slidelake._util import remote
from slidelake._util.console import log
from slidelake._util.iteration import ahead
from slidelake.data.ingest.slide_table import SlideRow
from slidelake.data.store.vectors import Staged, VectorTable, slide_rows
from slidelake.encoders.extractor import Extractor
from slidelake.encoders.inference.job import Job, Outcome
from slidelake.errors import SlidelakeError
from slidelake.runtime.connection import Resources
from slidelake.runtime.workers import WorkerShape, prepare_torch, prepare_worker
from slidelake.slides import files
from slidelake.workflows.embed.commits import slide_identity

_GATHER_S = 0.5
_STOP_S = 10


@dataclass(frozen=True)
class SlideTask:
    """One pass over a slide. Its `size` is in proportion to the time that it takes."""

    job: Job
    slide: SlideRow
    size: int


@dataclass(frozen=True)
class ActorSetup:
    """What all actors of a job share. `weights` are arrays, or Ray's references to them, by digest."""

    extractors: Sequence[Extractor]
    tables: Mapping[str, VectorTable]
    weights: Mapping[str, Any]
    fetch_ahead: bool = False


class SlideRequest:
    """The actor has room for a slide. It waits for an answer, which is None if there is no slide for it now."""


@dataclass(frozen=True)
class Progress:
    """A further share of a slide has been read."""

    number: int
    share: float
    patches: int


@dataclass(frozen=True)
class SlideResult:
    """A slide has failed, or its vectors are written and ready to be committed."""

    number: int
    failure: str | None = None
    staged: dict[str, Staged] = field(default_factory=dict)
    unreadable: int = 0
    background: int = 0
    worked_s: float = 0.0
    waited_s: float = 0.0
    whole_digest: str | None = None


Event = SlideRequest | Progress | SlideResult | logging.LogRecord | Exception


class Embedder:
    """Embeds slides on a thread of its own, either as a Ray actor or in the driver's process."""

    def __init__(self, setup: ActorSetup, shape: WorkerShape, resources: Resources) -> None:
        self._setup = setup
        self._shape = shape
        self._resources = resources
        self._stopped = False
        self._inbox: queue.Queue[SlideTask | None] = queue.Queue()
        self._outbox: queue.Queue[Event] = queue.Queue()
        self._open: dict[int, tuple[SlideTask, ExitStack, Future[str] | None]] = {}
        self._hasher = ThreadPoolExecutor(1, "hash")
        if resources.ray:
            log.addHandler(logging.handlers.QueueHandler(self._outbox))
        self._thread = threading.Thread(target=self._reporting_errors, args=[self._work], daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Stop working. This is for the driver's own process, where there is no actor to kill."""
        self._stopped = True
        self.give(None)
        self._thread.join(_STOP_S)
        self._hasher.shutdown(wait=False, cancel_futures=True)

    def give(self, task: SlideTask | None) -> None:
        """Answer a `SlideRequest`."""
        self._inbox.put(task)

    def events(self) -> list[Event]:
        """Wait for an event, and return all since the last call. Mere progress is gathered for a while."""
        events = [self._outbox.get()]
        deadline = time.monotonic() + _GATHER_S
        with suppress(queue.Empty):
            while isinstance(events[-1], Progress):
                events.append(self._outbox.get(timeout=max(0, deadline - time.monotonic())))
        while not self._outbox.empty():
            events.append(self._outbox.get())
        return events

    def load(self) -> Callable[..., Iterator[Outcome]]:
        """Load the encoders, and return the function from jobs to outcomes."""
        from slidelake.encoders.inference.engine import Engine

        device = prepare_torch(self._shape)
        weights = self._setup.weights
        if self._resources.ray:
            weights = {digest: ray.get(reference) for digest, reference in weights.items()}
        return Engine(self._setup.extractors, weights, device, threads=self._shape.threads).embed

    def _reporting_errors(self, function: Any, *arguments: Any) -> None:
        try:
            function(*arguments)
        except Exception as error:
            error.add_note(f"In a worker:\n{traceback.format_exc()}")  # pickling loses the traceback
            self._outbox.put(error)

    def _work(self) -> None:
        prepare_worker(self._resources, [table.uri for table in self._setup.tables.values()])
        embed = self.load()
        with ThreadPoolExecutor(1, "write") as writer:
            written = writer.submit(lambda: None)
            while True:
                jobs = ahead(self._fetched(), depth=1) if self._setup.fetch_ahead else self._fetched()
                for outcome in embed(jobs, advance=self._advance):
                    written.result()  # a slow store must not let outcomes pile up
                    written = writer.submit(self._reporting_errors, self._write, outcome)
                written.result()
                if not self._resources.ray:
                    return

    def _fetched(self) -> Iterator[Job]:
        while True:
            self._outbox.put(SlideRequest())
            if self._stopped or (task := self._inbox.get()) is None:
                return
            try:
                yield remote.patiently(functools.partial(self._fetch, task), task.job.uri)
            except OSError as error:
                if remote.is_outage(error):
                    raise  # it is no fault of this slide's
                cause = f"it could not be fetched ({error}). Check the file, and the space on --scratch"
                self._outbox.put(SlideResult(task.job.number, cause))

    def _fetch(self, task: SlideTask) -> Job:
        copy = ExitStack()
        path = copy.enter_context(remote.local_copy(task.job.uri))
        # Hashing runs beside embedding, so that the two share one read of the disk and the device waits for neither.
        digest = None if task.slide["whole_digest"] else self._hasher.submit(files.whole_digest, path)
        self._open[task.job.number] = task, copy, digest
        return replace(task.job, uri=str(path))

    def _advance(self, job: Job, share: float, patches: int) -> None:
        if self._stopped:
            raise SlidelakeError("Stopped.")
        self._outbox.put(Progress(job.number, share, patches))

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
                **slide_identity(task.slide),
            )
            table = self._setup.tables[name]
            staged[name] = remote.patiently(functools.partial(table.stage, [rows]), table.uri)
        counts = outcome.unreadable, outcome.background, outcome.worked_s, outcome.waited_s
        self._outbox.put(SlideResult(task.job.number, outcome.failure, staged, *counts, whole_digest))
