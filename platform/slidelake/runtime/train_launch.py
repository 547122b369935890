"""Running one function on a group of Ray Train workers."""

import os
import socket
import tempfile
import uuid
from collections.abc import Callable
from pathlib import Path

import psutil
import ray
from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.collective import broadcast_from_rank_zero

from slidelake.runtime.ray_internals import lean_trainer
from slidelake.runtime.workers import WorkerShape

_SWITCHES = {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.25",  # each of the controller's states lasts at least this long
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
}


def launch(function: Callable[[], None], shape: WorkerShape) -> None:
    """Run `function` on each worker, once. The caller removes their placement group if the controller dies."""
    for name, value in _SWITCHES.items():
        os.environ.setdefault(name, value)
    scaling = ScalingConfig(num_workers=shape.count, use_gpu=bool(shape.gpus), resources_per_worker={"CPU": shape.cpus})
    # Train's retries would repeat the same work on as many workers, and wait for ever if the cluster has shrunk.
    once = FailureConfig(controller_failure_limit=0, max_preemption_failures=0)
    # No checkpoint goes through Train, so only its controller, which is on this node, uses the folder.
    with tempfile.TemporaryDirectory(prefix="slidelake-", ignore_cleanup_errors=True) as folder:
        run_config = RunConfig(storage_path=folder, failure_config=once)
        lean_trainer()(function, scaling_config=scaling, run_config=run_config).fit()


def join_process_group(backend: str) -> None:
    """Join the other workers, listening only where Ray does. Train's own TorchConfig listens on every interface."""
    import torch.distributed as distributed

    address = ray.util.get_node_ip_address()
    rank = ray.train.get_context().get_world_rank()
    count = ray.train.get_context().get_world_size()
    for interface, bindings in psutil.net_if_addrs().items():
        if any(binding.address == address for binding in bindings):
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
