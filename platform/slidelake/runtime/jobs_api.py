"""Running a command on a cluster's head, through Ray's Jobs API."""

import asyncio
import shlex
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import aiohttp
from ray.exceptions import AuthenticationError
from ray.job_submission import JobStatus

from slidelake.errors import InputError, SlidelakeError
from slidelake.runtime.connection import WRONG_TOKEN
from slidelake.runtime.ray_internals import job_client

_LARGEST_SHIPMENT = 100e6
_SWITCHES = {"RAY_JOB_STOP_WAIT_TIME_S": "60"}  # between SIGTERM and SIGKILL: time for the last commit


class Jobs:
    """A client for the jobs of the cluster whose dashboard is at `address`."""

    def __init__(self, address: str | None) -> None:
        if not address or not address.startswith(("http://", "https://")):
            raise InputError("submit needs the cluster's dashboard: give --address http://HOST:8265 before `submit`.")
        self._address = address
        with self._explain_errors():
            self._client = job_client(address)

    def submit(self, arguments: Sequence[str], files: Mapping[Path, Path], environment: Mapping[str, str]) -> str:
        """Start `slidelake ARGUMENTS` in a folder that holds only `files`, each under its key. Returns the job's id."""
        if sum(file.stat().st_size for file in files.values()) > _LARGEST_SHIPMENT:
            largest = max(files.values(), key=lambda file: file.stat().st_size)
            raise InputError(f"{largest} is too large to ship. Put it on the cluster, and name it by its full path.")
        with tempfile.TemporaryDirectory() as folder, self._explain_errors():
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

        with self._explain_errors():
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
    def _explain_errors(self) -> Iterator[None]:
        try:
            yield
        except AuthenticationError:
            raise InputError(WRONG_TOKEN.format(self._address)) from None
        except (OSError, RuntimeError) as error:
            raise SlidelakeError(
                f"Ray's Jobs API at {self._address} failed: {str(error).splitlines()[0]} Check --address and your "
                "tunnel. A job that has started goes on."
            ) from None
