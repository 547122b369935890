"""How many workers a cluster can hold, and whether they can do the job."""

import math
import os
import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module, metadata
from typing import TYPE_CHECKING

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

_MOST_CPUS_PER_GPU = 16
_ANSWER_S = 60
_RELEASE_S = 10
_WORKING = {"CPU", "GPU"}


@dataclass(frozen=True)
class WorkerShape:
    count: int
    cpus: int
    """0 where none can be reserved, as on nodes that have yet to come: the worker takes its share of its node's."""
    gpus: int

    @property
    def threads(self) -> int:
        if self.cpus:
            return self.cpus
        here = ray.get_runtime_context().get_node_id()
        return max(1, _cpus_per_gpu(next(node["Resources"] for node in ray.nodes() if node["NodeID"] == here)))


def _cpus_per_gpu(node: dict[str, float]) -> int:
    return min(_MOST_CPUS_PER_GPU, int(node.get("CPU", 0) // node.get("GPU", 1)))


def shape_workers(resources: Resources, *, cpus_alone: int) -> WorkerShape:
    """One worker per GPU with its share of the cores or, without GPUs, workers of up to `cpus_alone` cores."""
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
    """A job whose nodes have all been taken away waits for them: it neither fails, nor goes on without GPUs."""
    try:
        shape = measure()
    except InputError:
        if earlier is None:
            raise
        return earlier
    return earlier if earlier and earlier.gpus > shape.gpus else shape


def vacant(shape: WorkerShape) -> WorkerShape:
    """Fewer workers, if other jobs hold part of the cluster. Our own last ones take a moment to let go."""
    needs = {name: amount for name, amount in {"CPU": shape.cpus, "GPU": shape.gpus}.items() if amount}
    deadline = time.monotonic() + _RELEASE_S
    while True:
        room = int(sum(min(free.get(name, 0) // amount for name, amount in needs.items()) for free in free_resources()))
        if room >= shape.count or time.monotonic() > deadline:
            return replace(shape, count=min(shape.count, room or shape.count))
        time.sleep(0.1)


def settle(resources: Resources, uris: Sequence[str]) -> None:
    """What a worker does first. Its node may have joined after `check_nodes`, and must not start a lake of its own."""
    restore_home()
    use_scratch(resources.scratch)
    remote.sweep_copies()
    if problem := unseen(uris, patient=True):
        raise SlidelakeError(f"The node {socket.gethostname()} cannot work: {problem}.")


def unseen(uris: Sequence[str], *, patient: bool = False) -> str | None:
    for uri in uris:
        try:
            if not (remote.patiently(partial(remote.exists, uri), uri) if patient else remote.exists(uri)):
                return f"it does not see {uri}. Use a file system that every node mounts at that path, or s3://"
        except OSError as error:
            return f"it cannot reach {uri} ({error}). Give every node the same S3 settings"
    return None


def enter_worker(shape: WorkerShape) -> "torch.device":
    """Set PyTorch up for the resources that Ray gave this process."""
    restore_home()
    import torch

    from slidelake._util.devices import CPU, choose_device

    torch.set_num_threads(shape.threads)
    device = choose_device() if shape.gpus else CPU  # Ray shows each worker only its own GPU
    if shape.gpus and device == CPU and ray.is_initialized() and ray.get_gpu_ids():
        log.warning("%s declares a GPU to Ray, but has none, so its CPUs work.", socket.gethostname())
    return device


def check_nodes(uris: Sequence[str]) -> None:
    """Fail at once unless every node that can hold a worker has our versions and can see each of `uris`."""
    if not ray.is_initialized():
        return
    buckets = any(map(remote.is_remote, uris))
    versions, own_server = (__version__, metadata.version("pylance")), buckets and "AWS_ENDPOINT_URL" in os.environ

    def look() -> str | None:  # nested, so that it travels by value to a node that lacks slidelake
        try:
            found = import_module("slidelake").__version__, metadata.version("pylance")
            if found != versions:
                return "it has slidelake {} and pylance {}, not {} and {}. Install the same".format(*found, *versions)
            if own_server and "AWS_ENDPOINT_URL" not in os.environ:  # it would ask Amazon for our bucket
                return "it lacks AWS_ENDPOINT_URL. Give every node the same S3 settings, before Ray starts there"
            import_module("slidelake.runtime.ray_internals").restore_home()
            return import_module("slidelake.runtime.workers").unseen(uris)
        except ImportError as error:
            return f"slidelake is not installed there ({error}). Install it on every node"

    # This node's workers share our files, but not our S3 settings.
    skipped = None if buckets else ray.get_runtime_context().get_node_id()
    nodes = [it for it in ray.nodes() if it["Alive"] and it["NodeID"] != skipped and it["Resources"].keys() & _WORKING]
    task = ray.remote(num_cpus=0, max_retries=0)(look)
    places = (NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in nodes)
    for node, answer in zip(nodes, [task.options(scheduling_strategy=it).remote() for it in places], strict=True):
        try:
            problem = ray.get(answer, timeout=_ANSWER_S)
        except ray.exceptions.GetTimeoutError:
            problem = f"it did not answer within {_ANSWER_S} s. Check that it can reach the lake and the slides"
        except ray.exceptions.RayTaskError as error:
            problem = f"{error.cause!r}. Check its installation"
        except ray.exceptions.RayError:
            continue  # it has just left the cluster
        if problem:
            raise SlidelakeError(f"The node {node['NodeManagerHostname']} cannot work: {problem}.")
