"""How many workers a cluster can hold, and whether they can do the job."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from slidelake.cluster.session import Resources, allowed_cpus, restore_home
from slidelake.errors import InputError, SlidelakeError
from slidelake.version import __version__

if TYPE_CHECKING:
    import torch

_MOST_CPUS_PER_GPU = 16
_ANSWER_S = 60


@dataclass(frozen=True)
class Shape:
    count: int
    cpus: int
    gpus: int

    @property
    def threads(self) -> int:
        return max(1, self.cpus)


def shape_workers(resources: Resources, *, cpus_alone: int) -> Shape:
    """One worker per GPU with its share of the cores or, without GPUs, workers of up to `cpus_alone` cores."""
    if not resources.ray:
        return Shape(1, min(allowed_cpus(), resources.cpus or allowed_cpus()), int(resources.gpus != 0))
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    with_gpus = [node for node in nodes if node.get("GPU", 0) >= 1] if resources.gpus != 0 else []
    wanted = resources.gpus or 0
    if with_gpus or (wanted and resources.autoscale):
        have = sum(int(node["GPU"]) for node in with_gpus)
        count = wanted if wanted and resources.autoscale else min(have, wanted or have)
        share = min((int(node.get("CPU", 0) // node["GPU"]) for node in with_gpus), default=1)
        return Shape(count, min(share, _MOST_CPUS_PER_GPU, max(1, (resources.cpus or 2**31) // count)), 1)
    if wanted:
        raise InputError(f"--gpus {wanted}: the cluster has no GPU. Leave it out, or add --autoscale to wait for some.")
    sizes = [int(node["CPU"]) for node in nodes if node.get("CPU", 0) >= 1]
    if not sizes:
        raise InputError("The cluster has no CPUs for workers. Add a worker node, or give --gpus N --autoscale.")
    cpus = min(cpus_alone, *sizes, resources.cpus or cpus_alone)
    return Shape(int(min(sum(size // cpus for size in sizes), (resources.cpus or math.inf) / cpus)), cpus, 0)


def enter_worker(shape: Shape) -> "torch.device":
    """Set this process up for the resources that Ray gave it."""
    restore_home()
    import torch

    torch.set_num_threads(shape.threads)
    if not shape.gpus or not torch.cuda.is_available():
        return torch.device("cpu")
    gpus = [str(gpu) for gpu in ray.get_gpu_ids()] if ray.is_initialized() else []
    # Ray Train shows each worker all of its node's GPUs.
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    device = torch.device("cuda", visible.index(gpus[0]) if gpus and gpus[0] in visible else 0)
    torch.cuda.set_device(device)
    return device


def check_nodes(uris: Sequence[str]) -> None:
    """Fail at once unless every node that can hold a worker has our version and can see each of `uris`."""

    def look(uris: Sequence[str], version: str) -> str | None:  # nested, so that it travels by value
        try:
            package = import_module("slidelake")
        except ImportError:
            return "slidelake is not installed there. Install it on every node"
        if package.__version__ != version:
            return f"it has slidelake {package.__version__}, not {version}. Install the same everywhere"
        for uri in uris:
            try:
                if not import_module("slidelake.remote").exists(uri):
                    return f"it does not see {uri}. Use a file system that every node mounts at that path, or s3://"
            except OSError as error:
                return f"it cannot reach {uri} ({error}). Give every node the same S3 settings"
        return None

    if not ray.is_initialized():
        return
    here, task = ray.get_runtime_context().get_node_id(), ray.remote(num_cpus=0, max_retries=0)(look)
    for node, answer in [
        (
            node,
            task.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)).remote(
                uris, __version__
            ),
        )
        for node in ray.nodes()
        if node["Alive"] and node["NodeID"] != here and node["Resources"].keys() & {"CPU", "GPU"}
    ]:
        try:
            problem = ray.get(answer, timeout=_ANSWER_S)
        except ray.exceptions.GetTimeoutError:
            problem = f"it did not answer within {_ANSWER_S} s. Check that it can reach the lake and the slides"
        except ray.exceptions.RayError:
            continue  # it has just left the cluster
        if problem:
            raise SlidelakeError(f"The node {node['NodeManagerHostname']} cannot work: {problem}.")
