"""Calls to MLflow, made safe for several processes that log one study at once."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import mlflow
import sqlalchemy.exc
from mlflow.entities import ViewType
from mlflow.tracking._tracking_service.utils import _artifact_repos_cache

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
