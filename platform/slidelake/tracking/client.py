"""Calls to MLflow, made safe for several processes that log one study at once."""

import fcntl
import logging
import tempfile
import uuid
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import mlflow
import sqlalchemy.exc
from mlflow.entities import ViewType
from mlflow.tracking._tracking_service.utils import _artifact_repos_cache

from slidelake._util.outputs import file_name
from slidelake.errors import SlidelakeError
from slidelake.tracking import database
from slidelake.tracking.server import Server


@contextmanager
def connected(server: Server, advice: str = "The lake has lost nothing; try again.") -> Iterator[mlflow.MlflowClient]:
    logging.getLogger("mlflow").setLevel(logging.ERROR)
    try:
        if server.file:
            database.create(server.file)
        if server.folder:
            database.follow_lake(server.folder)
            # MLflow remembers each run's folder by its id, and would write into the lake that this one is a copy of.
            _artifact_repos_cache.clear()
        yield mlflow.MlflowClient(server.uri)
    except (mlflow.MlflowException, sqlalchemy.exc.SQLAlchemyError) as error:
        cause = str(error).splitlines()[0].replace(server.uri, server.shown)[:300].rstrip(".")
        raise SlidelakeError(f"MLflow at {server.shown} failed: {cause}. {advice}") from None


@contextmanager
def unless_done_already(error_code: str) -> Iterator[None]:
    """Another run of the study may take the same step at the same moment."""
    try:
        with warnings.catch_warnings(action="ignore", category=sqlalchemy.exc.SAWarning):  # "0 rows were deleted"
            yield
    except mlflow.MlflowException as error:
        if error.error_code != error_code:
            raise


def set_tag(setter: Callable[[str, str, str], object], owner: str, key: str, value: str) -> None:
    """MLflow looks for a tag and then inserts it, which fails if another run did so in between."""
    try:
        setter(owner, key, value)
    except mlflow.MlflowException as error:
        if error.error_code != "BAD_REQUEST":
            raise
        setter(owner, key, value)


def open_experiment(client: mlflow.MlflowClient, server: Server, name: str) -> str:
    if client.get_experiment_by_name(name) is None:
        location = server.artifacts(name)
        with unless_done_already("RESOURCE_ALREADY_EXISTS"):
            client.create_experiment(name, location, {"mlflow.experimentKind": "custom_model_development"})
    experiment: Any = client.get_experiment_by_name(name)
    if experiment.lifecycle_stage != "active":
        client.restore_experiment(experiment.experiment_id)
    return str(experiment.experiment_id)


def runs_tagged(
    client: mlflow.MlflowClient, experiment: str, tag: str, kinds: int = ViewType.ACTIVE_ONLY
) -> Iterator[Any]:
    """Oldest first, so that new ones do not shift the pages."""
    token = None
    while True:
        page = client.search_runs([experiment], f"tags.`{tag}` != ''", kinds, order_by=["start_time"], page_token=token)
        yield from page
        if not (token := page.token):
            return


@contextmanager
def new_attempt() -> Iterator[str]:
    """Yield a name for an attempt at logging, by which `was_cut_short` can tell whether it is still going on.

    MLflow shows an abandoned run as running. So an attempt tags its runs with this name, and holds a lock on a file of
    that name, which the system lets go however the process ends. The file stays behind if the attempt fails.
    """
    name = uuid.uuid4().hex
    with _lock_file(name).open("x") as file:
        with suppress(OSError):  # where files cannot be locked, `was_cut_short` cannot lock it either
            fcntl.flock(file, fcntl.LOCK_EX)
        yield name
        _lock_file(name).unlink(missing_ok=True)


def was_cut_short(name: str) -> bool:
    """False also where there is no telling, as for an attempt on another machine."""
    try:
        with _lock_file(name).open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError:
        return False
    return True


def _lock_file(name: str) -> Path:
    return Path(tempfile.gettempdir(), f"slidelake-logging-{file_name(name)}.lock")
