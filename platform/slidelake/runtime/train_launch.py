"""Running one function on a group of Ray Train workers. Train's controller imports this: keep PyTorch out."""

import os
import socket
import tempfile
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import ray
from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.collective import broadcast_from_rank_zero
from ray.train.v2._internal.exceptions import WorkerGroupStartupTimeoutError
from ray.train.v2._internal.execution.callback import WorkerGroupCallback
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from slidelake.runtime.workers import WorkerShape

_SWITCHES = {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.25",  # each of the controller's states lasts at least this long
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
}
# Each starts a process that we do not need, and the cleaner waits many seconds for a dashboard that may not exist.
_UNUSED_CALLBACKS = ("DatasetsCallback", "PlacementGroupCleanerCallback")


class _NoDatasets(WorkerGroupCallback):
    def before_init_train_context(self, workers: list[Any]) -> dict[str, list[Any]]:
        return {"dataset_shard_provider": [None] * len(workers)}


class _Trainer(DataParallelTrainer):
    def _create_default_callbacks(self) -> list[Any]:
        usual = super()._create_default_callbacks()
        return [_NoDatasets(), *(it for it in usual if type(it).__name__ not in _UNUSED_CALLBACKS)]

    def _register_sigint_handler(self, controller: Any) -> None:
        """Train's would end the program with status 0."""


def launch(function: Callable[[], None], shape: WorkerShape) -> None:
    """Run the workers, once. The caller removes their placement group if the controller dies."""
    for name, value in _SWITCHES.items():
        os.environ.setdefault(name, value)
    scaling = ScalingConfig(num_workers=shape.count, use_gpu=bool(shape.gpus), resources_per_worker={"CPU": shape.cpus})
    # Train would wait for ever for a group that a shrunken cluster cannot hold.
    once = FailureConfig(controller_failure_limit=0, max_preemption_failures=0)
    # No checkpoint goes through Train, so only its controller, which is on this node, uses the folder.
    with tempfile.TemporaryDirectory(prefix="slidelake-", ignore_cleanup_errors=True) as folder:
        _Trainer(function, scaling_config=scaling, run_config=RunConfig(storage_path=folder, failure_config=once)).fit()


def found_no_room(error: Exception) -> bool:
    return isinstance(getattr(error, "controller_failure", None), WorkerGroupStartupTimeoutError)


def join_process_group(backend: str) -> None:
    """In a worker. Train's own TorchConfig listens on every interface; this, only where Ray does."""
    import torch.distributed as distributed

    context, address = ray.train.get_context(), ray.util.get_node_ip_address()
    rank, count = context.get_world_rank(), context.get_world_size()
    for interface, addresses in psutil.net_if_addrs().items():
        if any(it.address == address for it in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
    store: distributed.Store
    if address.startswith(("127.", "::1")):  # a TCPStore would ask the network's DNS server about loopback
        store = distributed.FileStore(broadcast_from_rank_zero(str(Path.cwd() / uuid.uuid4().hex)), count)
    else:
        with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as meeting:
            meeting.bind((address, 0))
            host, port = broadcast_from_rank_zero(meeting.getsockname()[:2])
            listener = meeting.detach() if rank == 0 else None
        store = distributed.TCPStore(host, port, count, is_master=rank == 0, master_listen_fd=listener)
    distributed.init_process_group(backend, store=store, rank=rank, world_size=count)
