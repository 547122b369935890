"""The driver's side of embedding: it keeps as many actors as the cluster holds, and hands them slides."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from typing import Any

import ray

from slidelake._util import remote
from slidelake._util.console import log
from slidelake.encoders.extractor import Extractor
from slidelake.encoders.inference.job import Job
from slidelake.errors import SlidelakeError
from slidelake.runtime import workers
from slidelake.runtime.connection import Resources
from slidelake.workflows.embed.actor import ActorSetup, Embedder, Progress, SlideRequest, SlideResult, SlideTask
from slidelake.workflows.embed.slide_queue import SlideQueue

_RESIZE_S = 2.0
_MOST_FALSE_STARTS = 5
_WAITING_NOTICE_S = 120


@dataclass(eq=False)
class _Worker:
    actor: Any
    shape: workers.WorkerShape
    started: bool = False
    has_asked: bool = False
    last_active: float = field(default_factory=time.monotonic)


def embed_on_cluster(
    tasks: Sequence[SlideTask], setup: ActorSetup, resources: Resources, timeout_s: float
) -> Iterator[Progress | SlideResult | None]:
    """Yield what the actors report, and None whenever they are quiet. Each job's number is its place in `tasks`."""
    if resources.ray:
        yield from _Pool(tasks, setup, resources, timeout_s).run()
        return
    with closing(Embedder(setup, workers.shape_workers(resources), resources)) as embedder:
        for task in [*tasks, None]:
            embedder.give(task)
        done = 0
        while done < len(tasks):
            for event in workers.raise_or_log(embedder.events()):
                done += isinstance(event, SlideResult)
                if not isinstance(event, SlideRequest):
                    yield event
            yield None


class _Pool:
    def __init__(self, tasks: Sequence[SlideTask], setup: ActorSetup, resources: Resources, timeout_s: float) -> None:
        self._tasks = tasks
        self._setup = setup
        self._resources = resources
        self._timeout_s = timeout_s
        self._actor = ray.remote(Embedder)
        self._queue = SlideQueue(sorted(range(len(tasks)), key=lambda number: -tasks[number].size))
        self._workers: dict[ray.ObjectRef, _Worker] = {}  # by the pending call for its events
        self._shape: workers.WorkerShape | None = None
        self._resized_at = 0.0
        self._warned_at = time.monotonic()
        self._false_starts = 0

    def run(self) -> Iterator[Progress | SlideResult | None]:
        try:
            while len(self._queue):
                yield from self._step()
                yield None
        finally:
            for worker in self._workers.values():
                ray.kill(worker.actor)

    def _step(self) -> Iterator[Progress | SlideResult]:
        self._resize()
        ray.wait(list(self._workers), timeout=1.0)
        for call in ray.wait(list(self._workers), num_returns=len(self._workers), timeout=0)[0]:
            yield from self._on_events(call)
        for call, worker in list(self._workers.items()):
            silent = self._queue.holds(worker) and time.monotonic() - worker.last_active > self._timeout_s
            if worker.has_asked:
                self._answer(worker)
            elif silent and not ray.wait([call], timeout=0)[0]:
                ray.kill(self._workers.pop(call).actor)
                cause = f"reading it stood still for {self._timeout_s:g} s. Copy it again, or raise `embed --timeout`"
                yield from (SlideResult(number, cause) for number in self._queue.lose(worker, blame=2))

    def _resize(self) -> None:
        now = time.monotonic()
        if self._workers and now - self._resized_at < _RESIZE_S:
            return
        self._resized_at = now
        self._shape = shape = workers.reshape(self._shape, lambda: workers.shape_workers(self._resources))
        for call, worker in list(self._workers.items()):
            if not worker.started and worker.shape.cpus > shape.cpus:  # the node that it was cut for may have gone
                ray.kill(self._workers.pop(call).actor)
        for _ in range(min(shape.count, len(self._queue)) - len(self._workers)):
            options = self._actor.options(num_cpus=shape.cpus, num_gpus=shape.gpus, max_concurrency=2)
            worker = _Worker(options.remote(self._setup, shape, self._resources), shape)
            self._workers[worker.actor.events.remote()] = worker
        if not any(worker.started for worker in self._workers.values()) and now - self._warned_at > _WAITING_NOTICE_S:
            self._warned_at = now
            log.warning(workers.NO_ROOM)

    def _on_events(self, call: ray.ObjectRef) -> Iterator[Progress | SlideResult]:
        worker = self._workers.pop(call)
        try:
            events = ray.get(call)
        except ray.exceptions.RayError as error:
            ray.kill(worker.actor)
            self._false_starts += not worker.started
            if self._false_starts >= _MOST_FALSE_STARTS:
                raise SlidelakeError(f"Workers keep dying as they start; they may lack memory. {error}") from None
            log.warning("A worker was lost. Any slides that it held will be tried again, one at a time.")
            cause = "the process that read it died three times. It is damaged, or needs more memory"
            yield from (SlideResult(number, cause) for number in self._queue.lose(worker))
            return
        self._workers[worker.actor.events.remote()] = worker
        worker.last_active = time.monotonic()
        for event in workers.raise_or_log(events):
            if isinstance(event, SlideRequest):
                worker.started = worker.has_asked = True
                self._false_starts = 0
                continue
            if isinstance(event, SlideResult):
                self._queue.finish(worker, event.number)
            yield event

    def _answer(self, worker: _Worker) -> None:
        number = self._queue.take(worker, idle=sum(not self._queue.holds(other) for other in self._workers.values()))
        # None makes an actor finish what it holds. One that holds nothing waits, in case another dies.
        if number is not None or self._queue.holds(worker):
            worker.actor.give.remote(None if number is None else self._tasks[number])
            worker.has_asked = False
            worker.last_active = time.monotonic()


def check_fp8_on_cluster(
    extractor: Extractor, weights: Any, jobs: Sequence[Job], resources: Resources
) -> tuple[float, float]:
    """Compare FP8 vectors with 16-bit ones on a worker, and return their mean and least cosine."""
    shape = workers.shape_workers(resources)

    def check(arrays: Any) -> tuple[float, float]:
        from slidelake.encoders.inference.fp8_check import check_fp8

        workers.prepare_worker(resources)
        device = workers.prepare_torch(shape)
        with ExitStack() as copies:
            local = [replace(job, uri=str(copies.enter_context(remote.local_copy(job.uri)))) for job in jobs]
            return check_fp8(extractor, arrays, local, device, shape.threads)

    task = ray.remote(num_cpus=shape.cpus, num_gpus=shape.gpus, max_calls=1)(check)
    try:
        return ray.get(task.remote(weights)) if resources.ray else check(weights)
    except ray.exceptions.RayTaskError as error:
        raise error.cause if isinstance(error.cause, SlidelakeError) else error from None
