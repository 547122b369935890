"""Calls to MLflow, made safe for several processes that log one study at once."""

import fcntl
import logging
import os
import shutil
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

from slidelake._util.outputs import file_name
from slidelake.errors import InputError, SlidelakeError
from slidelake.tracking import mlflow_internals
from slidelake.tracking.server import Server


@contextmanager
def connected(server: Server, advice: str = "The lake has lost nothing; try again.") -> Iterator[mlflow.MlflowClient]:
    """Yield a client for the store, and turn its failures into a message that ends with `advice`."""
    logging.getLogger("mlflow").setLevel(logging.ERROR)
    try:
        if server.file and not server.file.exists():
            _create_database(server.file)
        if server.folder:
            mlflow_internals.follow_lake(server)
            mlflow_internals.forget_artifact_folders()
        yield mlflow.MlflowClient(server.uri)
    except (mlflow.MlflowException, sqlalchemy.exc.SQLAlchemyError) as error:
        cause = str(error).splitlines()[0].replace(server.uri, server.shown)[:300].rstrip(".")
        raise SlidelakeError(f"MLflow at {server.shown} failed: {cause}. {advice}") from None


@contextmanager
def unless_done_already(error_code: str) -> Iterator[None]:
    """Ignore this error of MLflow's, as another run of the study may take the same step at the same moment."""
    try:
        with warnings.catch_warnings(action="ignore", category=sqlalchemy.exc.SAWarning):  # "0 rows were deleted"
            yield
    except mlflow.MlflowException as error:
        if error.error_code != error_code:
            raise


def set_tag(setter: Callable[[str, str, str], object], owner: str, key: str, value: str) -> None:
    """Set a tag, and try again if another run inserted it between MLflow's own look-up and insertion."""
    try:
        setter(owner, key, value)
    except mlflow.MlflowException as error:
        if error.error_code != "BAD_REQUEST":
            raise
        setter(owner, key, value)


def open_experiment(client: mlflow.MlflowClient, server: Server, name: str) -> str:
    """Return the id of the study's experiment, which is created or restored if necessary."""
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
    """Yield the runs that have the tag, oldest first so that new ones do not shift the pages."""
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
    """Tell whether an attempt ended unfinished. It is false where that is unknown, as on another machine."""
    try:
        with _lock_file(name).open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError:
        return False
    return True


def _lock_file(name: str) -> Path:
    return Path(tempfile.gettempdir(), f"slidelake-logging-{file_name(name)}.lock")


def _create_database(file: Path) -> None:
    """Create the file whole or not at all. MLflow takes seconds over it, and cannot use one that it left half made."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryDirectory(dir=file.parent, prefix=".") as beside:
        mlflow.MlflowClient(f"sqlite:///{scratch}/mlflow.db")
        draft = shutil.copy(Path(scratch, "mlflow.db"), beside)
        try:
            os.link(draft, file)  # unlike a rename, it spares the file of a study that got there first
        except OSError:
            if not file.exists():
                Path(draft).rename(file)


def download_model(server: Server, uri: str, folder: Path) -> Path:
    """Fetch a model's files into `folder`, and return where they are. None of the code that it may carry is run."""
    try:
        with connected(server, advice="Check the URI.") as client:
            source = mlflow_internals.registered_source(client, uri) if uri.startswith("models:/") else uri
            return Path(mlflow.artifacts.download_artifacts(source, dst_path=str(folder), tracking_uri=server.uri))
    except (SlidelakeError, OSError) as error:
        raise InputError(f"{uri} could not be fetched. {error}") from None
