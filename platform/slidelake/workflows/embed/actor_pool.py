"""The driver's side of embedding: it keeps as many actors as the cluster holds, and hands them slides."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

import ray

from slidelake._util import remote
from slidelake._util.console import log
from slidelake.encoders.extractor import Extractor
from slidelake.encoders.inference.job import Job
from slidelake.errors import SlidelakeError
from slidelake.runtime.connection import Resources
from slidelake.runtime.workers import WorkerShape, enter_worker, reshape, settle, shape_workers
from slidelake.workflows.embed.actor import Advanced, Done, Embedder, Setup, Task, Wants
from slidelake.workflows.embed.slide_queue import SlideQueue

CPU_ACTOR_THREADS = 4
_RESIZE_S = 2.0
_MOST_FALSE_STARTS = 5
_WAITING_NOTICE_S = 120


@dataclass(eq=False)
class _Worker:
    actor: Any
    shape: WorkerShape
    started: bool = False
    wants: bool = False
    heard: float = field(default_factory=time.monotonic)


def embed_on_cluster(
    tasks: Sequence[Task], setup: Setup, resources: Resources, *, timeout_s: float, actor: type | None = None
) -> Iterator[Advanced | Done | None]:
    """What the actors report, and None whenever they are quiet. Each job's number is its place in `tasks`."""
    actor = actor or Embedder
    if not resources.ray:
        embedder = actor(setup, shape_workers(resources, cpus_alone=1), resources)
        try:
            yield from _embed_here(tasks, embedder)
        finally:
            embedder.stop()
        return
    pool = _Pool(tasks, setup, resources, timeout_s, ray.remote(actor))
    try:
        while len(pool.queue):
            yield from pool.step()
            yield None
    finally:
        for worker in pool.listening.values():
            ray.kill(worker.actor)


def _embed_here(tasks: Sequence[Task], embedder: Embedder) -> Iterator[Advanced | Done | None]:
    for task in [*tasks, None]:
        embedder.give(task)
    done = 0
    while done < len(tasks):
        for event in embedder.events():
            if isinstance(event, Exception):
                raise event
            if isinstance(event, Advanced | Done):
                done += isinstance(event, Done)
                yield event
        yield None


class _Pool:
    def __init__(self, tasks: Sequence[Task], setup: Setup, resources: Resources, timeout_s: float, actor: Any) -> None:
        self._tasks, self._setup, self._resources = tasks, setup, resources
        self._timeout_s, self._actor = timeout_s, actor
        self.queue = SlideQueue(sorted(range(len(tasks)), key=lambda number: -tasks[number].size))
        self.listening: dict[ray.ObjectRef, _Worker] = {}
        self._shape: WorkerShape | None = None
        self._resized, self._noticed, self._false_starts = 0.0, time.monotonic(), 0

    def step(self) -> Iterator[Advanced | Done]:
        self._resize()
        ray.wait(list(self.listening), timeout=1.0)
        for ready in ray.wait(list(self.listening), num_returns=len(self.listening), timeout=0)[0]:
            yield from self._on_events(ready)
        for ready, worker in list(self.listening.items()):
            if worker.wants:
                self._answer(worker)
            elif self._hangs(worker) and not ray.wait([ready], timeout=0)[0]:
                ray.kill(self.listening.pop(ready).actor)
                cause = f"reading it stood still for {self._timeout_s:g} s. Copy it again, or raise `embed --timeout`"
                yield from (Done(number, cause) for number in self.queue.lose(worker, blame=2))

    def _hangs(self, worker: _Worker) -> bool:
        return self.queue.holds(worker) and time.monotonic() - worker.heard > self._timeout_s

    def _resize(self) -> None:
        now = time.monotonic()
        if self.listening and now - self._resized < _RESIZE_S:
            return
        shape = reshape(self._shape, lambda: shape_workers(self._resources, cpus_alone=CPU_ACTOR_THREADS))
        self._resized, self._shape = now, shape
        for ready, worker in list(self.listening.items()):
            if not worker.started and worker.shape.cpus > shape.cpus:  # the node that it was cut for may have gone
                ray.kill(self.listening.pop(ready).actor)
        for _ in range(min(shape.count, len(self.queue)) - len(self.listening)):
            options = self._actor.options(num_cpus=shape.cpus, num_gpus=shape.gpus, max_concurrency=2)
            worker = _Worker(options.remote(self._setup, shape, self._resources), shape)
            self.listening[worker.actor.events.remote()] = worker
        if not any(worker.started for worker in self.listening.values()) and now - self._noticed > _WAITING_NOTICE_S:
            self._noticed = now
            log.warning("No worker is running. The cluster may be busy or still growing: see `ray status`.")

    def _on_events(self, ready: ray.ObjectRef) -> Iterator[Advanced | Done]:
        worker = self.listening.pop(ready)
        try:
            events = ray.get(ready)
        except ray.exceptions.RayError as error:
            ray.kill(worker.actor)
            self._false_starts += not worker.started
            if self._false_starts >= _MOST_FALSE_STARTS:
                raise SlidelakeError(f"Workers keep dying as they start; they may lack memory. {error}") from None
            log.warning("A worker was lost. Any slides that it held will be tried again, one at a time.")
            cause = "the process that read it died three times. It is damaged, or needs more memory"
            yield from (Done(number, cause) for number in self.queue.lose(worker))
            return
        self.listening[worker.actor.events.remote()] = worker
        worker.heard = time.monotonic()
        for event in events:
            if isinstance(event, Exception):
                raise event
            if isinstance(event, logging.LogRecord):
                log.handle(event)
            elif isinstance(event, Wants):
                worker.started, worker.wants, self._false_starts = True, True, 0
            else:
                if isinstance(event, Done):
                    self.queue.finish(worker, event.number)
                yield event

    def _answer(self, worker: _Worker) -> None:
        number = self.queue.take(worker, idle=sum(not self.queue.holds(it) for it in self.listening.values()))
        # None makes an actor finish what it holds. One that holds nothing waits, in case another dies.
        if number is not None or self.queue.holds(worker):
            worker.actor.give.remote(None if number is None else self._tasks[number])
            worker.wants, worker.heard = False, time.monotonic()


def check_fp8_on_cluster(
    extractor: Extractor, weights: Any, jobs: Sequence[Job], resources: Resources
) -> tuple[float, float]:
    shape = shape_workers(resources, cpus_alone=CPU_ACTOR_THREADS)

    def check(arrays: Any) -> tuple[float, float] | SlidelakeError:
        from slidelake.encoders.inference.fp8_check import check_fp8

        settle(resources, [])
        device = enter_worker(shape)
        with ExitStack() as copies:
            local = [replace(job, uri=str(copies.enter_context(remote.local_copy(job.uri)))) for job in jobs]
            try:
                return check_fp8(extractor, arrays, local, device, shape.threads)
            except SlidelakeError as error:
                return error

    task = ray.remote(num_cpus=shape.cpus, num_gpus=shape.gpus, max_calls=1)(check)
    if isinstance(result := ray.get(task.remote(weights)) if resources.ray else check(weights), SlidelakeError):
        raise result
    return result
