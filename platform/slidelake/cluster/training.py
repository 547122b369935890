"""One Ray Train job for all of a study's fits."""

import logging
import logging.handlers
import math
import os
import tempfile
import time
import traceback
import types
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any
from unittest import mock

import psutil
import ray

from slidelake.cluster.board import WAIT, Board, Ticket
from slidelake.cluster.packing import bag_values, missing_clusterings, shape_for, stacks_of, unfinished
from slidelake.cluster.session import Resources
from slidelake.cluster.trainer import Clustering, Fits, Source, Trainer
from slidelake.cluster.workers import Shape, check_nodes, enter_worker
from slidelake.console import log, progress
from slidelake.errors import SlidelakeError
from slidelake.store.store import Store
from slidelake.training.loop import Peers

Work = Clustering | Fits

_FRUITLESS_ATTEMPTS = 3
_TRAIN_SWITCHES = {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.25",  # each of its states lasts at least this long
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
}


def train_on_cluster(
    store: Store, sources: Sequence[Source], wanted: Sequence[Fits], resources: Resources, *, data_parallel: bool
) -> None:
    """Train the fits that the lake lacks. After a loss, the job starts again on whatever the cluster then has."""
    check_nodes([store["slides"].uri])
    fruitless = 0
    while missing := unfinished(store, wanted):
        shape = shape_for(resources, missing, data_parallel)
        work = [*missing_clusterings(store, sources, missing), *stacks_of(sources, missing, shape)]
        total = sum(len(it.splits) * it.epochs for it in missing)
        with progress("Training", total) as show:
            done = 0

            def hear(news: Any, total: int = total) -> None:
                nonlocal done
                if isinstance(news, Exception):
                    raise news
                if isinstance(news, logging.LogRecord):
                    return log.handle(news)
                return show(done := done + news, f"{done:,} of {total:,} epochs")

            job = _Job(store, sources, work, shape, resources.memory_gb, data_parallel and resources.ray)
            loss = _launch(job, hear) if resources.ray else job.work_here(hear)
        if loss:
            left = sum(len(it.splits) for it in unfinished(store, wanted))
            fruitless = fruitless + 1 if left == sum(len(it.splits) for it in missing) else 1
            if left and fruitless >= _FRUITLESS_ATTEMPTS:
                raise SlidelakeError(f"Training keeps failing; workers may lack memory (see --memory). {loss}")
            log.warning("A training worker was lost. The %d unfinished fits start again.", left)


class _Job:
    def __init__(
        self,
        store: Store,
        sources: Sequence[Source],
        work: list[Work],
        shape: Shape,
        memory_gb: float | None,
        shared: bool,
    ) -> None:
        self.store, self.sources, self.work, self.shape = store, sources, work, shape
        self.memory_gb, self.shared = memory_gb, shared

    def tickets(self) -> list[Ticket]:
        """Data-parallel workers go through the fits together, so only clustering is shared out."""
        tickets = []
        for number, it in enumerate(self.work):
            if isinstance(it, Clustering):
                tickets.append(Ticket(number, it.source, len(it.patients), first=True))
            elif not self.shared:
                source = self.sources[it.source]
                cost = 1 + len(it.splits) * it.epochs * len(source.bags) * bag_values(source, it)
                tickets.append(Ticket(number, it.source, cost))
        return tickets

    def work_here(self, post: Callable[[Any], None]) -> None:
        board = Board(self.tickets())
        self.serve(lambda: board.take(0), post, rank=0, neighbours=1)

    def serve(self, take: Callable[[], int | None], post: Callable[[Any], None], *, rank: int, neighbours: int) -> None:
        memory = (self.memory_gb * 1e9 if self.memory_gb else available_memory() / 2) / neighbours
        peers = Peers(rank, self.shape.count) if self.shared else Peers()
        trainer = Trainer(self.store, self.sources, enter_worker(self.shape), memory=memory, peers=peers)
        while (number := take()) is not None:
            if number == WAIT:
                time.sleep(0.1)
            elif isinstance(work := self.work[number], Clustering):
                trainer.cluster(work)
            else:
                trainer.fit(work, post)
        for work in self.work if self.shared else ():
            if isinstance(work, Fits):
                trainer.fit(work, lambda fits: post(fits * (rank == 0)))


def available_memory() -> float:
    """Of this machine, this container and this Slurm job."""
    from ray._common.utils import get_system_memory

    slurm = float(os.environ.get("SLURM_MEM_PER_NODE", 0)) * 2**20 or math.inf
    return min(psutil.virtual_memory().available, get_system_memory(), slurm)


def _worker(config: dict[str, Any]) -> None:
    job, board, context = config["job"], config["board"], ray.train.get_context()
    rank = context.get_world_rank()

    def post(news: Any) -> None:
        ray.get(board.post.remote(news))  # raises once the driver has gone

    log.addHandler(logging.handlers.QueueHandler(types.SimpleNamespace(put_nowait=post)))
    log.setLevel(logging.INFO)
    try:
        job.serve(lambda: ray.get(board.take.remote(rank)), post, rank=rank, neighbours=context.get_local_world_size())
    except (SlidelakeError, OSError) as error:  # trying again would not help
        post(error)
    except (TypeError, ValueError, LookupError, AttributeError, AssertionError):
        post(RuntimeError(f"A training worker met a fault in slidelake:\n{traceback.format_exc()}"))


def _launch(job: _Job, hear: Callable[[Any], None]) -> str | None:
    """Returns the cause, if a worker was lost."""
    with mock.patch.dict(os.environ, _TRAIN_SWITCHES), tempfile.TemporaryDirectory(prefix="slidelake-") as storage:
        from ray.train import RunConfig, ScalingConfig, TrainingFailedError
        from ray.train.torch import TorchConfig
        from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

        here = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(
            ray.get_runtime_context().get_node_id(), False
        )
        board = ray.remote(num_cpus=0, scheduling_strategy=here)(Board).remote(job.tickets())
        shape = job.shape
        trainer = DataParallelTrainer(
            _worker,
            train_loop_config={"job": job, "board": board},
            # Independent fits need no process group, and so no port.
            backend_config=TorchConfig() if job.shared else None,
            scaling_config=ScalingConfig(
                num_workers=shape.count, use_gpu=bool(shape.gpus), resources_per_worker={"CPU": shape.cpus}
            ),
            run_config=RunConfig(storage_path=storage),
        )
        thread = ThreadPoolExecutor(1, "ray-train")  # on the main thread, Ray Train would take over Ctrl-C
        running = thread.submit(trainer.fit)
        try:
            while True:
                ended = not wait([running], timeout=0.5).not_done
                for news in ray.get(board.news.remote()):
                    hear(news)
                if ended:
                    running.result()
                    return None
        except (TrainingFailedError, ray.exceptions.RayError) as error:
            return str(error).strip()
        finally:
            ray.kill(board)
            thread.shutdown(wait=False)
