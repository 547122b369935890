"""Examining one worker on each machine that a job would use."""

import socket
from collections.abc import Iterator

import ray

from slidelake.encoders.record import Encoder
from slidelake.errors import InputError, SlidelakeError, counted
from slidelake.runtime import workers
from slidelake.runtime.connection import Resources, connect

Finding = tuple[str, str]
PROBLEM = "Problem"
_ANSWER_S = 180


def examine_machines(resources: Resources, encoder: Encoder | None) -> Iterator[Finding]:
    """Yield each machine's findings. A failure is a finding under `PROBLEM`, so that the others are still examined."""
    if resources.autoscale:
        raise InputError("doctor examines the machines that are there now. Leave --autoscale out.")
    with connect(resources):
        shape = workers.shape_workers(resources)
        if not resources.ray:
            yield from _examine(shape, resources, encoder)
            return
        workers.check_nodes([])
        yield "Ray", f"{ray.__version__}; embedding would use {counted(shape.count, 'worker')}"
        needed = "GPU" if shape.gpus else "CPU"
        nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get(needed, 0) >= 1]
        options = {"num_cpus": shape.cpus, "num_gpus": shape.gpus, "max_calls": 1}
        answers = workers.start_on_nodes(lambda: list(_examine(shape, resources, encoder)), nodes, **options)
        ray.wait(list(answers), num_returns=len(answers), timeout=_ANSWER_S)
        for answer, host in answers.items():
            try:
                yield from ray.get(answer, timeout=0)
            except ray.exceptions.GetTimeoutError:
                ray.cancel(answer, force=True)
                yield from [("Machine", host), (PROBLEM, f"It did not finish in {_ANSWER_S} s. It may be busy.")]
            except ray.exceptions.RayError as error:
                yield from [("Machine", host), (PROBLEM, f"Its worker failed: {str(error).strip().splitlines()[-1]}")]


def _examine(shape: workers.WorkerShape, resources: Resources, encoder: Encoder | None) -> Iterator[Finding]:
    from slidelake.workflows.doctor.machine import examine

    yield "Machine", socket.gethostname()
    try:
        workers.prepare_worker(resources)
        yield from examine(workers.prepare_torch(shape), shape.threads, encoder)
    except (SlidelakeError, OSError) as error:
        yield PROBLEM, str(error)
