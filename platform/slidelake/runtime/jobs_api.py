"""Running a command on a cluster's head, through Ray's Jobs API."""

import asyncio
import logging
import os
import shlex
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

import aiohttp
from ray.exceptions import AuthenticationError
from ray.job_submission import JobStatus, JobSubmissionClient

from slidelake.errors import InputError, SlidelakeError
from slidelake.runtime.connection import forget_token

_LARGEST_SHIPMENT = 100e6
_SWITCHES = {"RAY_JOB_STOP_WAIT_TIME_S": "60"}  # between SIGTERM and SIGKILL: time for the last commit


class Jobs:
    def __init__(self, address: str | None) -> None:
        if not address or not address.startswith(("http://", "https://")):
            raise InputError("submit needs the cluster's dashboard: give --address http://HOST:8265 before `submit`.")
        self._address = address
        forget_token()
        for name in ("dashboard.modules.dashboard_sdk", "dashboard.modules.job.sdk", "_private.runtime_env.packaging"):
            logging.getLogger(f"ray.{name}").setLevel(logging.WARNING)
        # Ray would prefer these variables to the address given.
        with self._explained(), mock.patch.dict(os.environ, RAY_API_SERVER_ADDRESS=address):
            self._client = JobSubmissionClient(address)

    def submit(self, arguments: Sequence[str], files: Mapping[Path, Path], environment: Mapping[str, str]) -> str:
        """Start `slidelake ARGUMENTS` in a folder that holds only `files`, each under its key. Returns the job's id."""
        if sum(file.stat().st_size for file in files.values()) > _LARGEST_SHIPMENT:
            largest = max(files.values(), key=lambda file: file.stat().st_size)
            raise InputError(f"{largest} is too large to ship. Put it on the cluster, and name it by its full path.")
        with tempfile.TemporaryDirectory() as folder, self._explained():
            for name, file in files.items():
                Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, Path(folder, name))
            runtime = {"env_vars": _SWITCHES | dict(environment)} | ({"working_dir": folder} if files else {})
            return str(self._client.submit_job(entrypoint=shlex.join(["slidelake", *arguments]), runtime_env=runtime))

    def follow(self, job: str, show: Callable[[str], object]) -> None:
        """Show the job's log until it ends, and fail as it did."""
        shown = 0

        async def tail() -> None:
            nonlocal shown
            async for text in self._client.tail_job_logs(job):
                shown += len(text)
                show(text)

        with self._explained():
            with suppress(aiohttp.ClientError, RuntimeError):  # some proxies drop web sockets; the rest comes below
                asyncio.run(tail())
            while not (info := self._client.get_job_info(job)).status.is_terminal():
                time.sleep(1)
            show(self._client.get_job_logs(job)[shown:])
        if info.driver_exit_code == 127:
            raise SlidelakeError("The cluster's head has no `slidelake` on its PATH. Install it on every node.")
        if info.status != JobStatus.SUCCEEDED:
            cause = (info.message or info.status.value).splitlines()[0].partition(", last available logs")[0]
            raise (InputError if info.driver_exit_code == 2 else SlidelakeError)(f"{job} did not finish: {cause}")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except AuthenticationError:
            raise InputError(
                f"Ray at {self._address} wants its token. Set RAY_AUTH_TOKEN_PATH to the cluster's."
            ) from None
        except (OSError, RuntimeError) as error:
            raise SlidelakeError(
                f"Ray's Jobs API at {self._address} failed: {str(error).splitlines()[0]} Check --address and your "
                "tunnel. A job that has started goes on."
            ) from None
