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
from slidelake.runtime import workers
from slidelake.runtime.connection import Resources, allowed_cpus
from slidelake.runtime.ray_internals import found_no_room, memory_limit
from slidelake.training.loop import Peers
from slidelake.workflows.study.fit_groups import Clustering, FitGroup
from slidelake.workflows.study.packing import bag_values, missing_clusterings, shape_for, stacks_of, unfinished
from slidelake.workflows.study.trainer import Node, Trainer
from slidelake.workflows.study.work_queue import WAIT, WorkItem, WorkQueue

_FRUITLESS_ATTEMPTS = 3


def train_on_cluster(store: Store, wanted: Sequence[FitGroup], resources: Resources, *, data_parallel: bool) -> None:
    """Train the fits that the lake lacks. After a loss, the job starts again on whatever the cluster then has."""
    workers.check_nodes([store["slides"].uri])
    planned = None
    losses = []  # how many fits were unfinished at each
    while missing := unfinished(store, wanted):
        shape = planned = workers.reshape(planned, functools.partial(shape_for, resources, missing, data_parallel))
        if resources.ray and not resources.autoscale:
            shape = workers.fit_to_free(planned)
        work: list[Clustering | FitGroup] = [*missing_clusterings(store, missing), *stacks_of(missing, shape)]
        if loss := _train(_Job(store, work, shape, resources, data_parallel and shape.count > 1)):
            left = sum(len(fits.splits) for fits in unfinished(store, wanted))
            losses.append(left)
            if losses.count(left) >= _FRUITLESS_ATTEMPTS:
                cause = str(loss).strip()
                raise SlidelakeError(f"Training keeps failing; workers may lack memory (see --memory). {cause}")
            log.warning("A training worker was lost. The %d unfinished fits start again.", left)


def _train(job: "_Job") -> Exception | None:
    """Run the job once. If a worker is lost, which ends the others too, return Ray's account of it."""
    done = 0
    total = sum(len(work.splits) * work.epochs for work in job.work if isinstance(work, FitGroup))
    with progress("Training", total) as show:

        def advance(epochs: int) -> None:
            nonlocal done
            done += epochs
            show(done, f"{done:,} of {total:,} epochs")

        if job.resources.ray:
            return _train_on_workers(job, advance)
        job.serve(functools.partial(WorkQueue(job.items()).take, 0), advance, rank=0, neighbours=1)
        return None


@dataclass(frozen=True)
class _Job:
    store: Store
    work: list[Clustering | FitGroup]
    shape: workers.WorkerShape
    resources: Resources
    data_parallel: bool
    id: str = field(default_factory=lambda: uuid.uuid4().hex)

    def items(self) -> list[WorkItem]:
        """List what the queue shares out. Data-parallel workers do the fits together, so they share only clustering."""
        items = []
        for number, work in enumerate(self.work):
            if isinstance(work, Clustering):
                items.append(WorkItem(number, work.source.digest, len(work.patients), first=True))
            elif not self.data_parallel:
                cost = 1 + len(work.splits) * work.epochs * len(work.source.bags) * bag_values(work)
                items.append(WorkItem(number, work.source.digest, cost))
        return items

    def serve(self, take: Callable[[], int | None], post: Callable[[Any], None], *, rank: int, neighbours: int) -> None:
        """Work as one worker: `take` items until there are none, and `post` how many fits finish each epoch."""
        workers.prepare_worker(self.resources, [self.store["slides"].uri])
        device = workers.prepare_torch(self.shape)
        budget = self.resources.memory_gb
        sources = len({work.source.digest for work in self.work})
        node = Node(self.id, neighbours, sources, budget * 1e9 if budget else _available_memory() / 2)
        if self.data_parallel:
            from slidelake.runtime.train_launch import join_process_group

            join_process_group("nccl" if device.type == "cuda" else "gloo")
        peers = Peers(rank, self.shape.count) if self.data_parallel else Peers()
        trainer = Trainer(self.store, device, node=node, peers=peers)
        while (number := take()) is not None:
            if number == WAIT:
                time.sleep(0.1)
            elif isinstance(work := self.work[number], Clustering):
                trainer.cluster(work)
            else:
                trainer.fit(work, post)
        for work in self.work if self.data_parallel else ():
            if isinstance(work, FitGroup):
                trainer.fit(work, lambda epochs: post(epochs if rank == 0 else 0))


def _available_memory() -> float:
    """Return the bytes that this machine, this container and this Slurm job all allow."""
    per_node, per_cpu = (float(os.environ.get(f"SLURM_MEM_PER_{unit}", 0)) for unit in ("NODE", "CPU"))
    slurm = 2**20 * (per_node or per_cpu * allowed_cpus()) or math.inf
    return min(psutil.virtual_memory().available, memory_limit(), slurm)


def _worker(job: _Job, queue: Any) -> None:
    context = ray.train.get_context()
    rank = context.get_world_rank()

    def post(event: Any) -> None:
        # `ray.train.report` waits for all workers, but ours finish their epochs at different times.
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


def _train_on_workers(job: _Job, advance: Callable[[int], None]) -> Exception | None:
    from ray.train import TrainingFailedError

    from slidelake.runtime.train_launch import launch

    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    queue = ray.remote(num_cpus=0, scheduling_strategy=here)(WorkQueue).remote(job.items())
    ended = threading.Event()
    # A thread that still waits on Ray when Ray shuts down aborts the process, so the longer wait is not left to one.
    with ThreadPoolExecutor(1, "listen") as thread:
        listening = thread.submit(_listen, queue, advance, ended)
        try:
            try:
                # Given as Train's `config`, the job would make the controller import PyTorch too.
                launch(lambda: _worker(job, queue), job.shape)
            finally:
                ended.set()
                listening.result()  # a worker's own account of a failure is better than Train's
        except (TrainingFailedError, ray.exceptions.RayError) as error:
            if not found_no_room(error):
                return error
            log.warning(workers.NO_ROOM)
    return None


def _listen(queue: Any, advance: Callable[[int], None], ended: threading.Event) -> None:
    with ExitStack() as cleanup:
        cleanup.callback(ray.kill, queue)
        last = False
        while not last:
            last = ended.wait(0.5)
            for event in workers.raise_or_log(ray.get(queue.events.remote())):
                if isinstance(event, PlacementGroup):  # removing it ends the workers, however we leave
                    cleanup.callback(ray.util.remove_placement_group, event)
                else:
                    advance(event)
