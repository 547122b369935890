"""Connecting to Ray: the user's cluster, or a private one that stays on this machine."""

import logging
import os
import signal
import socket
import tempfile
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from slidelake._util import remote
from slidelake.errors import InputError, SlidelakeError
from slidelake.runtime import ray_internals

WRONG_TOKEN = "Ray at {} wants its token. Set RAY_AUTH_TOKEN_PATH to the file that holds the cluster's token."
_LONGEST_TEMP_PATH = 17  # Ray's sockets lie up to 90 bytes below it, and their paths end at 107
_DASHBOARD_PORT = "8265"


@dataclass(frozen=True)
class Resources:
    """Where a job runs, and how much it may use."""

    address: str | None = None
    cpus: int | None = None
    gpus: int | None = None
    """With `cpus`, the most to use; by default, all that this process or the cluster has."""
    autoscale: bool = False
    """Ask for `gpus` even if the cluster does not have them yet, and wait."""
    memory_gb: float | None = None
    """For bags, on each machine; by default half of what is free. Larger cohorts are read from scratch disk."""
    ray: bool = True
    """If not, work in this process: seconds sooner to start, but on one device, and a crash ends it all."""
    scratch: str | os.PathLike[str] | None = None
    """A folder on each machine's own disk, for copies of slides and for bags that exceed memory."""

    def __post_init__(self) -> None:
        if self.autoscale and not self.gpus:
            raise InputError("--autoscale waits for a number of GPUs. Give it with --gpus N.")


@contextmanager
def connect(resources: Resources) -> Iterator[None]:
    """Connect to Ray as `resources` ask. A Ray that the caller has already started is used, and left running."""
    import ray

    use_scratch(resources.scratch)
    if not resources.ray:
        _require_gpus(resources)
        yield
    elif ray.is_initialized():
        yield
    elif resources.address:
        _require_listener(resources.address)
        with ExitStack() as cleanup:
            _start(cleanup, resources.address)
            yield
    else:
        _require_gpus(resources)
        with private_ray(num_cpus=allowed_cpus(resources.cpus), num_gpus=resources.gpus):
            yield


@contextmanager
def private_ray(**declared: Any) -> Iterator[None]:
    """Run a Ray on loopback, with the resources that are `declared` as for `ray.init`."""
    warnings.filterwarnings("ignore", "lance is not fork-safe")  # Ray forks only to start other programs
    parent = tempfile.gettempdir() if len(tempfile.gettempdirb()) <= _LONGEST_TEMP_PATH else "/tmp"
    folder = tempfile.TemporaryDirectory(prefix="ray-", dir=parent, ignore_cleanup_errors=True)
    workers: list[psutil.Process] = []
    with ExitStack() as cleanup:
        cleanup.callback(remote.sweep_copies)
        home = Path(cleanup.enter_context(folder))
        cleanup.callback(_kill, workers)  # Ray's shutdown does not wait for them, and they would write in `home`
        options = cleanup.enter_context(ray_internals.confine_to_loopback(home))
        _start(cleanup, "local", **options, **declared)
        try:
            yield
        finally:
            workers += ray_internals.worker_processes(home)


def _kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.kill()


def _start(cleanup: ExitStack, address: str, **options: Any) -> None:
    import ray

    cleanup.enter_context(ray_internals.silence_lost_workers())
    cleanup.callback(ray.shutdown)
    on_sigterm = signal.getsignal(signal.SIGTERM)
    ray_internals.forget_token()
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)
    except ray.exceptions.AuthenticationError:
        raise InputError(WRONG_TOKEN.format(address)) from None
    except (ConnectionError, ray.exceptions.RayError, RuntimeError) as error:
        cause = " ".join(str(error).split())[:400]
        place = "on this machine" if address == "local" else f"at {address}"
        raise SlidelakeError(f"Ray {place} cannot be used: {cause}") from None
    if callable(on_sigterm) and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, on_sigterm)  # Ray has put its own in its place


def use_scratch(folder: str | os.PathLike[str] | None) -> None:
    """Make `folder` the place for temporary files, in this process and those that it starts."""
    if folder:
        try:
            Path(folder).mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise InputError(
                f"--scratch {folder} cannot be written on {socket.gethostname()}: {error.strerror}. Give another."
            ) from None
        os.environ["TMPDIR"] = tempfile.tempdir = str(Path(folder).absolute())


def _require_gpus(resources: Resources) -> None:
    """Refuse GPUs that this machine lacks, so that work never falls to the CPUs unasked."""
    import torch

    from slidelake._util.devices import choose_device

    with warnings.catch_warnings(action="ignore"):
        gpus = torch.cuda.device_count()
    if not gpus and resources.gpus != 0:
        choose_device()  # raises if a broken driver hides a GPU
    if (resources.gpus or 0) > gpus:
        raise InputError(f"--gpus {resources.gpus}: this machine offers {gpus}. Ask for fewer, or give --address.")


def allowed_cpus(limit: int | None = None) -> int:
    """Count the cores within this process's affinity, its container's quota, its Slurm job and `limit`."""
    import loky

    slurm = int(os.environ.get("SLURM_CPUS_PER_TASK") or os.environ.get("SLURM_CPUS_ON_NODE") or 0)
    return min(count for count in (loky.cpu_count(), slurm, limit) if count)


def _require_listener(address: str) -> None:
    """Fail at once if no head answers. Ray would retry for minutes."""
    host, _, port = address.rpartition(":")
    if "://" in address or port == _DASHBOARD_PORT:
        raise InputError(f"--address takes the head's HOST:PORT, or auto. For {address}, use `slidelake submit`.")
    if port.isdigit():
        try:
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        except OSError as error:
            raise InputError(f"No Ray head answers at {address} ({error}). Check --address and RAY_ADDRESS.") from None
