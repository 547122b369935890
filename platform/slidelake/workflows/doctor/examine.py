"""Examining one worker on each machine that a job would use."""

import socket
from collections.abc import Iterator

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from slidelake.encoders.record import Encoder
from slidelake.errors import InputError, SlidelakeError, counted
from slidelake.runtime.connection import Resources, connect
from slidelake.runtime.workers import WorkerShape, check_nodes, enter_worker, settle, shape_workers
from slidelake.workflows.embed.actor_pool import CPU_ACTOR_THREADS

Finding = tuple[str, str]
PROBLEM = "Problem"
_ANSWER_S = 180


def examine_machines(resources: Resources, encoder: Encoder | None) -> Iterator[Finding]:
    """What goes wrong on a machine is a finding under `PROBLEM`, so that the others are still examined."""
    if resources.autoscale:
        raise InputError("doctor examines the machines that are there now. Leave --autoscale out.")
    with connect(resources):
        shape = shape_workers(resources, cpus_alone=CPU_ACTOR_THREADS)
        if not resources.ray:
            yield from _examine(shape, resources, encoder)
            return
        check_nodes([])
        yield "Ray", f"{ray.__version__}; embedding would use {counted(shape.count, 'worker')}"
        task = ray.remote(num_cpus=shape.cpus, num_gpus=shape.gpus, max_calls=1, max_retries=0)(_examine_whole)
        answers = {
            task.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)).remote(
                shape, resources, encoder
            ): node["NodeManagerHostname"]
            for node in ray.nodes()
            if node["Alive"] and node["Resources"].get("GPU" if shape.gpus else "CPU", 0) >= 1
        }
        ray.wait(list(answers), num_returns=len(answers), timeout=_ANSWER_S)
        for answer, host in answers.items():
            try:
                yield from ray.get(answer, timeout=0)
            except ray.exceptions.GetTimeoutError:
                ray.cancel(answer, force=True)
                yield from [("Machine", host), (PROBLEM, f"It did not finish in {_ANSWER_S} s. It may be busy.")]
            except ray.exceptions.RayError as error:
                yield from [("Machine", host), (PROBLEM, f"Its worker failed: {str(error).strip().splitlines()[-1]}")]


def _examine(shape: WorkerShape, resources: Resources, encoder: Encoder | None) -> Iterator[Finding]:
    from slidelake.workflows.doctor.machine import examine

    yield "Machine", socket.gethostname()
    try:
        settle(resources, [])
        yield from examine(enter_worker(shape), shape.threads, encoder)
    except (SlidelakeError, OSError) as error:
        yield PROBLEM, str(error)


def _examine_whole(shape: WorkerShape, resources: Resources, encoder: Encoder | None) -> list[Finding]:
    return list(_examine(shape, resources, encoder))
