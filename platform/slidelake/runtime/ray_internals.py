"""Every use of a name that is private to Ray, and every patch. tests/runtime/test_ray_internals.py guards each."""

import logging
import os
import secrets
import site
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest import mock

import psutil

_REAL_HOME = "SLIDELAKE_REAL_HOME"
# Each starts a process that we do not need. Together they add seconds to the start of every job.
_UNUSED_CALLBACKS = ("DatasetsCallback", "PlacementGroupCleanerCallback")


def daemon_environment(home: Path) -> dict[str, str]:
    """Prepare `home`, and return the variables that keep Ray's daemons from contacting any other machine."""
    # Without this file in its home, Ray asks the clouds' metadata addresses where it is. No option turns that off.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    return {
        "HOME": str(home),
        _REAL_HOME: str(Path.home()),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, this keeps Ray on loopback
        "RAY_USAGE_STATS_ENABLED": "0",
    }


def restore_home() -> None:
    """Give a worker of a private Ray the user's home again, with its credentials and caches."""
    if home := os.environ.pop(_REAL_HOME, None):
        os.environ["HOME"] = home


@contextmanager
def confine_to_loopback(home: Path) -> Iterator[dict[str, Any]]:
    """Yield the options with which `ray.init` starts a Ray that stays on this machine, with its files in `home`."""
    from ray._private.services import start_ray_process

    environment = daemon_environment(home)

    def start_daemon(*arguments: Any, env_updates: dict[str, str] | None = None, **options: Any) -> Any:
        return start_ray_process(*arguments, env_updates=(env_updates or {}) | environment, **options)

    with (
        # `ray.init` takes an environment for workers only. Daemons would inherit this process's.
        mock.patch("ray._private.services.start_ray_process", start_daemon),
        # Ray reads this switch once, as it is imported. While it is on, 127.0.0.1 means the machine's outer address.
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        # Other users of this machine can reach loopback too. Ray's only other source of a token is a file.
        mock.patch.dict(os.environ, RAY_AUTH_TOKEN=secrets.token_hex(32), RAY_USAGE_STATS_ENABLED="0"),
    ):
        yield {"include_dashboard": False, "_node_ip_address": "127.0.0.1", "_temp_dir": str(home)}


def worker_processes(home: Path) -> list[psutil.Process]:
    """Find the workers of the private Ray in `home`. Only the dashboard could list them, and it is off."""
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if child.name() == "raylet" and f"--temp_dir={home}" in child.cmdline():
                return list(child.children(recursive=True))
    return []


def silence_lost_workers() -> AbstractContextManager[object]:
    """Keep Ray's account of each lost worker off standard output. `log_to_driver=False` does not."""
    return mock.patch("ray._private.worker._worker_logs_enabled", False)


def forget_token() -> None:
    """Make Ray read its token again. It keeps the first even after `ray.shutdown`, and the next cluster's differs."""
    from ray._raylet import AuthenticationTokenLoader

    AuthenticationTokenLoader.instance().reset_cache()


def job_client(address: str) -> Any:
    """Connect to the Jobs API at `address`. The client would prefer RAY_ADDRESS, and has no option to be quiet."""
    from ray.job_submission import JobSubmissionClient

    forget_token()
    for name in ("dashboard.modules.dashboard_sdk", "dashboard.modules.job.sdk", "_private.runtime_env.packaging"):
        logging.getLogger(f"ray.{name}").setLevel(logging.WARNING)
    with mock.patch.dict(os.environ, RAY_API_SERVER_ADDRESS=address):
        return JobSubmissionClient(address)


def memory_limit() -> int:
    """Return the bytes that this container may use. psutil knows only the machine's, and Ray's resources a share."""
    from ray._common.utils import get_system_memory

    return int(get_system_memory())


def free_resources() -> list[dict[str, float]]:
    """Return what is free on each node. `ray.available_resources` gives only the sum, but a worker needs one node."""
    from ray._private.state import available_resources_per_node

    return list(available_resources_per_node().values())


def lean_trainer() -> type:
    """Return Train's trainer, without two slow helpers and its Ctrl-C handler. No option turns any of them off."""
    from ray.train.v2._internal.execution.callback import WorkerGroupCallback
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    class _NoDatasets(WorkerGroupCallback):
        def before_init_train_context(self, workers: list[Any]) -> dict[str, list[Any]]:
            return {"dataset_shard_provider": [None] * len(workers)}

    class _Trainer(DataParallelTrainer):
        def _create_default_callbacks(self) -> list[Any]:
            usual = super()._create_default_callbacks()
            return [_NoDatasets(), *(kept for kept in usual if type(kept).__name__ not in _UNUSED_CALLBACKS)]

        def _register_sigint_handler(self, controller: Any) -> None:
            """Leave Ctrl-C alone. Train's handler would end the program with status 0."""

    return _Trainer


def found_no_room(error: Exception) -> bool:
    """Tell whether Train gave up waiting for resources. Its public `ControllerError` covers real failures too."""
    from ray.train.v2._internal.exceptions import WorkerGroupStartupTimeoutError

    return isinstance(getattr(error, "controller_failure", None), WorkerGroupStartupTimeoutError)
