"""How many workers a cluster can hold, and whether they can do the job."""

import logging
import math
import os
import socket
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module, metadata
from typing import TYPE_CHECKING, Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from slidelake._util import remote
from slidelake._util.console import log
from slidelake._util.version import __version__
from slidelake.errors import InputError, SlidelakeError
from slidelake.runtime.connection import Resources, allowed_cpus, use_scratch
from slidelake.runtime.ray_internals import free_resources, restore_home

if TYPE_CHECKING:
    import torch

NO_ROOM = "No worker is running yet. The cluster may be busy or still growing: see `ray status`."
_MOST_CPUS_PER_GPU = 16
_ANSWER_S = 60
_RELEASE_S = 10


@dataclass(frozen=True)
class WorkerShape:
    """How many workers a job has, and the cores and GPUs of each."""

    count: int
    cpus: int
    """0 where none can be reserved, as on nodes that have yet to come: the worker takes its share of its node's."""
    gpus: int

    @property
    def threads(self) -> int:
        """The number of threads that the worker in this process should use."""
        if self.cpus:
            return self.cpus
        here = ray.get_runtime_context().get_node_id()
        return max(1, _cpus_per_gpu(next(node["Resources"] for node in ray.nodes() if node["NodeID"] == here)))


def _cpus_per_gpu(node: dict[str, float]) -> int:
    return min(_MOST_CPUS_PER_GPU, int(node.get("CPU", 0) // node.get("GPU", 1)))


def shape_workers(resources: Resources, *, cpus_alone: int = 4) -> WorkerShape:
    """Plan a worker for each GPU with its share of the cores or, without GPUs, workers of up to `cpus_alone` cores."""
    if not resources.ray:
        return WorkerShape(1, allowed_cpus(resources.cpus), int(resources.gpus != 0))
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    with_gpus = [node for node in nodes if node.get("GPU", 0) >= 1] if resources.gpus != 0 else []
    wanted = resources.gpus or 0
    if with_gpus or (wanted and resources.autoscale):
        have = sum(int(node["GPU"]) for node in with_gpus)
        count = wanted if wanted and resources.autoscale else min(have, wanted or have)
        limits = [max(1, resources.cpus // count)] if resources.cpus else []
        return WorkerShape(count, min([*map(_cpus_per_gpu, with_gpus), *limits], default=0), 1)
    if wanted:
        raise InputError(f"--gpus {wanted}: the cluster has no GPU. Leave it out, or add --autoscale to wait for some.")
    sizes = [int(node["CPU"]) for node in nodes if node.get("CPU", 0) >= 1]
    if not sizes:
        raise InputError("The cluster has no CPUs for workers. Add a worker node, or give --gpus N --autoscale.")
    least = min(*sizes, resources.cpus or sizes[0])
    cpus = least // math.ceil(least / cpus_alone)  # six cores make two workers of three, not one of four
    return WorkerShape(int(min(sum(size // cpus for size in sizes), (resources.cpus or math.inf) / cpus)), cpus, 0)


def reshape(earlier: WorkerShape | None, measure: Callable[[], WorkerShape]) -> WorkerShape:
    """Measure the cluster again. A job that has lost its nodes keeps its `earlier` shape, and so waits for them."""
    try:
        shape = measure()
    except InputError:
        if earlier is None:
            raise
        return earlier
    return earlier if earlier and earlier.gpus > shape.gpus else shape


def fit_to_free(shape: WorkerShape) -> WorkerShape:
    """Plan fewer workers if other jobs hold part of the cluster. Our own last ones get a moment to let go."""
    needs = {name: amount for name, amount in {"CPU": shape.cpus, "GPU": shape.gpus}.items() if amount}
    deadline = time.monotonic() + _RELEASE_S
    while True:
        room = int(sum(min(free.get(name, 0) // amount for name, amount in needs.items()) for free in free_resources()))
        if room >= shape.count or time.monotonic() > deadline:
            return replace(shape, count=min(shape.count, room or shape.count))
        time.sleep(0.1)


def prepare_worker(resources: Resources, uris: Sequence[str] = ()) -> None:
    """Set a worker's process up, and check that it sees `uris`: its node may have joined after `check_nodes`."""
    restore_home()
    use_scratch(resources.scratch)
    remote.sweep_copies()
    if problem := _access_problem(uris, patient=True):
        raise SlidelakeError(f"The node {socket.gethostname()} cannot work: {problem}.")


def _access_problem(uris: Sequence[str], *, patient: bool = False) -> str | None:
    for uri in uris:
        try:
            if not (remote.patiently(partial(remote.exists, uri), uri) if patient else remote.exists(uri)):
                return f"it does not see {uri}. Use a file system that every node mounts at that path, or s3://"
        except OSError as error:
            return f"it cannot reach {uri} ({error}). Give every node the same S3 settings"
    return None


def prepare_torch(shape: WorkerShape) -> "torch.device":
    """Set PyTorch up for the resources that Ray gave this worker, and return its device."""
    import torch

    from slidelake._util.devices import CPU, choose_device

    torch.set_num_threads(shape.threads)
    device = choose_device() if shape.gpus else CPU  # Ray shows each worker only its own GPU
    if shape.gpus and device == CPU and ray.is_initialized() and ray.get_gpu_ids():
        log.warning("%s declares a GPU to Ray, but has none, so its CPUs work.", socket.gethostname())
    return device


def raise_or_log(events: Iterable[Any]) -> Iterator[Any]:
    """Raise the errors and log the messages that workers have sent, and yield their other events."""
    for event in events:
        if isinstance(event, Exception):
            raise event
        if isinstance(event, logging.LogRecord):
            log.handle(event)
        else:
            yield event


def start_on_nodes(function: Callable[[], Any], nodes: Iterable[dict[str, Any]], **options: Any) -> dict[Any, str]:
    """Start `function` once on each node. Return each call's reference, with its node's host name."""
    task = ray.remote(max_retries=0, **options)(function)
    calls = {}
    for node in nodes:
        there = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        calls[task.options(scheduling_strategy=there).remote()] = node["NodeManagerHostname"]
    return calls


def check_nodes(uris: Sequence[str]) -> None:
    """Fail at once unless every node that can hold a worker has our versions and can see each of `uris`."""
    if not ray.is_initialized():
        return
    buckets = any(map(remote.is_remote, uris))
    versions = __version__, metadata.version("pylance")
    own_server = buckets and "AWS_ENDPOINT_URL" in os.environ

    def find_problem() -> str | None:  # nested, so that it travels by value to a node that lacks slidelake
        try:
            found = import_module("slidelake").__version__, metadata.version("pylance")
            if found != versions:
                return "it has slidelake {} and pylance {}, not {} and {}. Install the same".format(*found, *versions)
            if own_server and "AWS_ENDPOINT_URL" not in os.environ:  # it would ask Amazon for our bucket
                return "it lacks AWS_ENDPOINT_URL. Give every node the same S3 settings, before Ray starts there"
            import_module("slidelake.runtime.ray_internals").restore_home()
            return import_module("slidelake.runtime.workers")._access_problem(uris)
        except ImportError as error:
            return f"slidelake is not installed there ({error}). Install it on every node"

    # This node's workers share our files, but not our S3 settings.
    skipped = None if buckets else ray.get_runtime_context().get_node_id()
    working = [node for node in ray.nodes() if node["Alive"] and node["Resources"].keys() & {"CPU", "GPU"}]
    others = [node for node in working if node["NodeID"] != skipped]
    for answer, host in start_on_nodes(find_problem, others, num_cpus=0).items():
        try:
            problem = ray.get(answer, timeout=_ANSWER_S)
        except ray.exceptions.GetTimeoutError:
            problem = f"it did not answer within {_ANSWER_S} s. Check that it can reach the lake and the slides"
        except ray.exceptions.RayTaskError as error:
            problem = f"{error.cause!r}. Check its installation"
        except ray.exceptions.RayError:
            continue  # it has just left the cluster
        if problem:
            raise SlidelakeError(f"The node {host} cannot work: {problem}.")
