"""One Ray Train job for all of a study's fits."""

import functools
import logging
import logging.handlers
import math
import os
import threading
import time
import traceback
import types
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import psutil
import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from torch.distributed import DistError

from slidelake._util.console import log, progress
from slidelake.data.store.store import Store
from slidelake.errors import SlidelakeError
from slidelake.runtime.connection import Resources, allowed_cpus
from slidelake.runtime.ray_internals import found_no_room, memory_limit
from slidelake.runtime.workers import WorkerShape, check_nodes, enter_worker, reshape, settle, vacant
from slidelake.training.loop import Peers
from slidelake.workflows.study.fit_groups import BagSource, Clustering, FitGroup
from slidelake.workflows.study.packing import bag_values, missing_clusterings, shape_for, stacks_of, unfinished
from slidelake.workflows.study.trainer import Node, Trainer
from slidelake.workflows.study.work_queue import WAIT, WorkItem, WorkQueue

Work = Clustering | FitGroup

_FRUITLESS_ATTEMPTS = 3


class _WorkerLostError(Exception):
    pass


def train_on_cluster(
    store: Store, sources: Sequence[BagSource], wanted: Sequence[FitGroup], resources: Resources, *, data_parallel: bool
) -> None:
    """Train the fits that the lake lacks. After a loss, the job starts again on whatever the cluster then has."""
    check_nodes([store["slides"].uri])
    shape, losses = None, []
    while missing := unfinished(store, wanted):
        shape = reshape(shape, functools.partial(shape_for, resources, missing, data_parallel))
        group = vacant(shape) if resources.ray and not resources.autoscale else shape
        work: list[Work] = [*missing_clusterings(store, sources, missing), *stacks_of(sources, missing, group)]
        try:
            _train(_Job(store, sources, work, group, resources, shared=data_parallel and group.count > 1))
        except _WorkerLostError as error:
            losses.append(left := sum(len(it.splits) for it in unfinished(store, wanted)))
            if losses.count(left) >= _FRUITLESS_ATTEMPTS:
                raise SlidelakeError(
                    f"Training keeps failing; workers may lack memory (see --memory). {error}"
                ) from None
            log.warning("A training worker was lost. The %d unfinished fits start again.", left)


def _train(job: "_Job") -> None:
    done, total = 0, sum(len(it.splits) * it.epochs for it in job.work if isinstance(it, FitGroup))
    with progress("Training", total) as show:

        def on_event(event: Any) -> None:
            nonlocal done
            if isinstance(event, Exception):
                raise event
            if isinstance(event, logging.LogRecord):
                log.handle(event)
            else:
                show(done := done + event, f"{done:,} of {total:,} epochs")

        if job.resources.ray:
            _train_on_workers(job, on_event)
        else:
            job.serve(functools.partial(WorkQueue(job.items()).take, 0), on_event, rank=0, neighbours=1)


@dataclass(frozen=True)
class _Job:
    store: Store
    sources: Sequence[BagSource]
    work: list[Work]
    shape: WorkerShape
    resources: Resources
    shared: bool
    """Whether the workers share each batch."""
    id: str = field(default_factory=lambda: uuid.uuid4().hex)

    def items(self) -> list[WorkItem]:
        """Data-parallel workers go through the fits together, so only clustering is shared out."""
        items = []
        for number, it in enumerate(self.work):
            if isinstance(it, Clustering):
                items.append(WorkItem(number, it.source, len(it.patients), first=True))
            elif not self.shared:
                source = self.sources[it.source]
                cost = 1 + len(it.splits) * it.epochs * len(source.bags) * bag_values(source, it)
                items.append(WorkItem(number, it.source, cost))
        return items

    def serve(self, take: Callable[[], int | None], post: Callable[[Any], None], *, rank: int, neighbours: int) -> None:
        settle(self.resources, [self.store["slides"].uri])
        device, budget = enter_worker(self.shape), self.resources.memory_gb
        node = Node(self.id, neighbours, budget * 1e9 if budget else available_memory() / 2)
        if self.shared:
            from slidelake.runtime.train_launch import join_process_group

            join_process_group("nccl" if device.type == "cuda" else "gloo")
        peers = Peers(rank, self.shape.count) if self.shared else Peers()
        trainer = Trainer(self.store, self.sources, device, node=node, peers=peers)
        while (number := take()) is not None:
            if number == WAIT:
                time.sleep(0.1)
            elif isinstance(work := self.work[number], Clustering):
                trainer.cluster(work)
            else:
                trainer.fit(work, post)
        for work in self.work if self.shared else ():
            if isinstance(work, FitGroup):
                trainer.fit(work, lambda fits: post(fits * (rank == 0)))


def available_memory() -> float:
    """Of this machine, this container and this Slurm job."""
    per_node, per_cpu = (float(os.environ.get(f"SLURM_MEM_PER_{it}", 0)) for it in ("NODE", "CPU"))
    slurm = 2**20 * (per_node or per_cpu * allowed_cpus()) or math.inf
    return min(psutil.virtual_memory().available, memory_limit(), slurm)


def _worker(job: _Job, queue: Any) -> None:
    context = ray.train.get_context()
    rank = context.get_world_rank()

    def post(event: Any) -> None:
        ray.get(queue.post.remote(event))  # raises once the driver has gone

    log.addHandler(logging.handlers.QueueHandler(types.SimpleNamespace(put_nowait=post)))
    log.setLevel(logging.INFO)
    post(ray.util.get_current_placement_group())
    try:
        job.serve(lambda: ray.get(queue.take.remote(rank)), post, rank=rank, neighbours=context.get_local_world_size())
    except (SlidelakeError, OSError) as error:  # trying again would not help
        post(error)
    except (ray.exceptions.RayError, DistError, MemoryError):  # a loss, after which the job starts again
        raise
    except Exception:
        post(RuntimeError(f"A training worker met a fault in the model or in slidelake:\n{traceback.format_exc()}"))


def _train_on_workers(job: _Job, on_event: Callable[[Any], None]) -> None:
    from ray.train import TrainingFailedError

    from slidelake.runtime.train_launch import launch

    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    queue = ray.remote(num_cpus=0, scheduling_strategy=here)(WorkQueue).remote(job.items())
    ended = threading.Event()
    # A thread that still waits on Ray when Ray shuts down aborts the process, so the longer wait is not left to one.
    with ThreadPoolExecutor(1, "listen") as thread:
        listening = thread.submit(_listen, queue, on_event, ended)
        try:
            try:
                # Given as Train's `config`, the job would make the controller import PyTorch too.
                launch(lambda: _worker(job, queue), job.shape)
            finally:
                ended.set()
                listening.result()  # a worker's own account of a failure is better than Train's
        except (TrainingFailedError, ray.exceptions.RayError) as error:
            if not found_no_room(error):
                raise _WorkerLostError(str(error).strip()) from None
            log.warning("No room for training workers yet. The cluster may be busy or still growing: see `ray status`.")


def _listen(queue: Any, on_event: Callable[[Any], None], ended: threading.Event) -> None:
    with ExitStack() as cleanup:
        cleanup.callback(ray.kill, queue)
        last = False
        while not last:
            last = ended.wait(0.5)
            for event in ray.get(queue.events.remote()):
                if isinstance(event, PlacementGroup):  # removing it ends the workers, however we leave
                    cleanup.callback(ray.util.remove_placement_group, event)
                else:
                    on_event(event)
