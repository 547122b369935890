"""Connecting to Ray: the user's cluster, or a private one that stays on this machine."""

import logging
import math
import os
import secrets
import signal
import site
import socket
import tempfile
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import psutil

from slidelake._util import remote
from slidelake.errors import InputError, SlidelakeError

_REAL_HOME = "SLIDELAKE_REAL_HOME"
_LONGEST_TEMP_PATH = 30  # Ray's sockets lie 70 bytes below it, and their paths end at 107
_DASHBOARD_PORT = "8265"
_PRIVATE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, what keeps Ray on loopback
    "RAY_USAGE_STATS_ENABLED": "0",
}


@dataclass(frozen=True)
class Resources:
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
    """A Ray that the caller has already started is used as it is, and left running."""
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
        with private_ray(**_allocation(resources)):
            yield


@contextmanager
def private_ray(**declared: Any) -> Iterator[None]:
    """A Ray on loopback, with the resources that `ray.init` is told."""
    with ExitStack() as cleanup:
        cleanup.callback(remote.sweep_copies)
        home = Path(cleanup.enter_context(_short_temp_folder()))
        workers: list[psutil.Process] = []
        cleanup.callback(_kill, workers)  # Ray's shutdown does not wait for them, and they would write in `home`
        # The driver reads this switch as Ray is imported, which the caller may have done already.
        cleanup.enter_context(mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False))
        # Other users of this machine can reach loopback too. The token is never written down.
        cleanup.enter_context(mock.patch.dict(os.environ, RAY_AUTH_TOKEN=secrets.token_hex(32)))
        with private_environment(home):
            options = {"include_dashboard": False, "_node_ip_address": "127.0.0.1", "_temp_dir": str(home)}
            _start(cleanup, "local", **options, **declared)
        try:
            yield
        finally:
            workers += _workers_of(home)


def _workers_of(home: Path) -> list[psutil.Process]:
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if child.name() == "raylet" and f"--temp_dir={home}" in child.cmdline():
                return list(child.children(recursive=True))
    return []


def _kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.kill()


def _start(cleanup: ExitStack, address: str, **options: Any) -> None:
    import ray

    # Ray would print its own account of each lost worker on standard output, among the results.
    cleanup.enter_context(mock.patch("ray._private.worker._worker_logs_enabled", False, create=True))
    cleanup.callback(ray.shutdown)
    on_sigterm = signal.getsignal(signal.SIGTERM)
    forget_token()
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)
    except ray.exceptions.AuthenticationError:
        raise InputError(f"Ray at {address} wants its token. Set RAY_AUTH_TOKEN_PATH to the cluster's.") from None
    except (ConnectionError, ray.exceptions.RayError, RuntimeError) as error:
        cause = " ".join(str(error).split())[:400]
        place = "on this machine" if address == "local" else f"at {address}"
        raise SlidelakeError(f"Ray {place} cannot be used: {cause}") from None
    if callable(on_sigterm) and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, on_sigterm)  # Ray has put its own in its place


@contextmanager
def private_environment(home: Path) -> Iterator[None]:
    """Ray's daemons ask cloud metadata addresses where they are, unless their home has this file."""
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    real = {_REAL_HOME: str(Path.home()), "PYTHONUSERBASE": site.getuserbase()}
    warnings.filterwarnings("ignore", "lance is not fork-safe")  # Ray forks only to start other programs
    with mock.patch.dict(os.environ, _PRIVATE | real | {"HOME": str(home)}):
        yield


def forget_token() -> None:
    """Ray caches its token for the life of the process, and the next cluster's may be another."""
    from ray._raylet import AuthenticationTokenLoader

    AuthenticationTokenLoader.instance().reset_cache()


def restore_home() -> None:
    """In a worker of a private Ray, find the user's credentials and compiler caches again."""
    if home := os.environ.pop(_REAL_HOME, None):
        os.environ["HOME"] = home


def use_scratch(folder: str | os.PathLike[str] | None) -> None:
    """For this process and those that it starts."""
    if folder:
        try:
            Path(folder).mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise InputError(
                f"--scratch {folder} cannot be written on {socket.gethostname()}: {error.strerror}. Give another."
            ) from None
        os.environ["TMPDIR"] = tempfile.tempdir = str(Path(folder).absolute())


def _allocation(resources: Resources) -> dict[str, Any]:
    _require_gpus(resources)
    return {"num_cpus": min(allowed_cpus(), resources.cpus or allowed_cpus()), "num_gpus": resources.gpus}


def _require_gpus(resources: Resources) -> None:
    """Of this machine. Work must not fall to the CPUs unasked."""
    from ray._private.accelerators import NvidiaGPUAcceleratorManager as Gpus

    from slidelake._util.devices import CPU, choose_device

    visible = Gpus.get_current_process_visible_accelerator_ids()
    gpus = min(Gpus.get_current_node_num_accelerators(), math.inf if visible is None else len(visible))
    if not gpus and resources.gpus != 0 and choose_device() != CPU:  # it raises if a broken driver hides a GPU
        gpus = int(not resources.ray)
    if (resources.gpus or 0) > gpus:
        raise InputError(f"--gpus {resources.gpus}: this machine offers {gpus}. Ask for fewer, or give --address.")


def allowed_cpus() -> int:
    """The cores of this process's allocation: its affinity, its container's quota and its Slurm job."""
    from ray._private.utils import get_num_cpus

    process = psutil.Process()
    affinity = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else math.inf
    slurm = int(os.environ.get("SLURM_CPUS_PER_TASK") or os.environ.get("SLURM_CPUS_ON_NODE") or 0) or math.inf
    return int(max(1, min(affinity, slurm, get_num_cpus(override_docker_cpu_warning=True))))


def _require_listener(address: str) -> None:
    """Ray would retry for minutes."""
    host, _, port = address.rpartition(":")
    if "://" in address or port == _DASHBOARD_PORT:
        raise InputError(f"--address takes the head's HOST:PORT, or auto. For {address}, use `slidelake submit`.")
    if port.isdigit():
        try:
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        except OSError as error:
            raise InputError(f"No Ray head answers at {address} ({error}). Check --address and RAY_ADDRESS.") from None


def _short_temp_folder() -> tempfile.TemporaryDirectory[str]:
    usual = tempfile.gettempdir()
    folder = usual if len(usual.encode()) + len("/ray-12345678") <= _LONGEST_TEMP_PATH else "/tmp"
    return tempfile.TemporaryDirectory(prefix="ray-", dir=folder, ignore_cleanup_errors=True)
