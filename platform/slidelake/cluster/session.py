"""Connecting to Ray: the user's cluster, or a private one that stays on this machine."""

import logging
import math
import os
import secrets
import site
import socket
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import psutil

from slidelake.errors import InputError, SlidelakeError

_REAL_HOME = "SLIDELAKE_REAL_HOME"
_LONGEST_TEMP_PATH = 30  # Ray's sockets lie 70 bytes below it, and their paths end at 107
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


@contextmanager
def connect(resources: Resources) -> Iterator[None]:
    """A Ray that the caller has already started is used as it is, and left running."""
    import ray

    if not resources.ray or ray.is_initialized():
        yield
        return
    with ExitStack() as cleanup:
        options: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
        try:
            if resources.address:
                _require_listener(resources.address)
                _forget_token()
                ray.init(resources.address, **options)
            else:
                home = Path(cleanup.enter_context(_short_temp_folder()))
                # The driver reads this switch as Ray is imported, which the caller may have done already.
                cleanup.enter_context(mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False))
                # Other users of this machine can reach loopback too. The token is never written down.
                cleanup.enter_context(mock.patch.dict(os.environ, RAY_AUTH_TOKEN=secrets.token_hex(32)))
                _forget_token()
                with private_environment(home):
                    ray.init("local", **options, **_private_options(resources, home))
        except (ConnectionError, ray.exceptions.RayError, RuntimeError) as error:
            cause = str(error).strip().splitlines()[0]
            raise SlidelakeError(f"Ray at {resources.address or 'this machine'} cannot be used: {cause}") from None
        finally:
            cleanup.callback(ray.shutdown)
        yield


@contextmanager
def private_environment(home: Path) -> Iterator[None]:
    """Ray's daemons ask cloud metadata addresses where they are, unless their home has this file."""
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    real = {_REAL_HOME: str(Path.home()), "PYTHONUSERBASE": site.getuserbase()}
    warnings.filterwarnings("ignore", "lance is not fork-safe")  # Ray forks only to start other programs
    with mock.patch.dict(os.environ, _PRIVATE | real | {"HOME": str(home)}):
        yield


def _forget_token() -> None:
    """Ray caches its token for the life of the process, and the next cluster's may be another."""
    from ray._raylet import AuthenticationTokenLoader

    AuthenticationTokenLoader.instance().reset_cache()


def restore_home() -> None:
    """In a worker of a private Ray, find the user's credentials and compiler caches again."""
    if home := os.environ.pop(_REAL_HOME, None):
        os.environ["HOME"] = home


def _private_options(resources: Resources, home: Path) -> dict[str, Any]:
    from ray._private.accelerators import NvidiaGPUAcceleratorManager as Gpus

    visible = Gpus.get_current_process_visible_accelerator_ids()
    gpus = min(Gpus.get_current_node_num_accelerators(), math.inf if visible is None else len(visible))
    if (resources.gpus or 0) > gpus:
        raise InputError(f"--gpus {resources.gpus}: this machine offers {gpus}. Ask for fewer, or give --address.")
    return {
        "num_cpus": min(allowed_cpus(), resources.cpus or allowed_cpus()),
        "num_gpus": resources.gpus,
        "include_dashboard": False,
        "_node_ip_address": "127.0.0.1",
        "_temp_dir": str(home),
    }


def allowed_cpus() -> int:
    """The cores of this process's allocation: its affinity, its container's quota and its Slurm job."""
    from ray._private.utils import get_num_cpus

    process = psutil.Process()
    affinity = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else math.inf
    slurm = int(os.environ.get("SLURM_CPUS_ON_NODE", 0)) or math.inf
    return int(max(1, min(affinity, slurm, get_num_cpus(override_docker_cpu_warning=True))))


def _require_listener(address: str) -> None:
    """Ray would retry for minutes."""
    host, _, port = address.rpartition(":")
    if "://" in address:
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
