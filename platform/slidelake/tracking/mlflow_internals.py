"""Everything that relies on parts of MLflow which it does not document, and for which it has no public equivalent.

`tests/tracking/test_mlflow_internals.py` fails if MLflow changes one. MLflow takes seconds to import, so this module
imports it only where the caller has done so already.
"""

import json
import platform
import sqlite3
import time
from collections.abc import Sequence
from contextlib import closing
from typing import Any

import yaml

from slidelake.errors import SlidelakeError
from slidelake.tracking.server import Server, artifact_folder

CURRENT = "current"  # the tag on the parent runs of a study's latest results
BEST = "best_on_validation"  # the tag on the one among them that holds the model

_VIEW = "leaderboard"
_PATH_COLUMNS = {
    "experiments": ["artifact_location"],
    "runs": ["artifact_uri"],
    "model_versions": ["source", "storage_location"],
}


def follow_lake(server: Server) -> dict[str, str]:
    """Correct MLflow's absolute paths if the lake was moved or copied, and return each study's experiment."""
    if not (server.folder and server.file and server.file.exists()):
        return {}
    experiments = {}
    try:
        with closing(sqlite3.connect(server.file, timeout=60)) as database, database:
            rows = database.execute("SELECT experiment_id, name, artifact_location, lifecycle_stage FROM experiments")
            for number, study, old, stage in rows.fetchall():
                here = artifact_folder(server.folder, study)
                if not old.endswith(f"/artifacts/{here.name}"):  # the user's own experiment
                    continue
                if stage == "active":
                    experiments[study] = str(number)
                if old != here.as_uri():
                    _replace_paths(database, old, here.as_uri())
    except sqlite3.Error as error:
        raise SlidelakeError(
            f"{server.file} cannot be used: {error}. If it is damaged, delete {server.folder} and run each study again."
        ) from None
    return experiments


def _replace_paths(database: sqlite3.Connection, old: str, new: str) -> None:
    for table, columns in _PATH_COLUMNS.items():
        for column in columns:
            database.execute(f"UPDATE {table} SET {column} = replace({column}, ?, ?)", (old, new))


def forget_artifact_folders() -> None:
    """Make MLflow look up each run's folder again. Otherwise a copy of a lake would write into the original."""
    from mlflow.tracking._tracking_service.utils import _artifact_repos_cache

    _artifact_repos_cache.clear()


def registered_source(client: Any, uri: str) -> str:
    """Return where a `models:/` URI's files are. MLflow's own download would ask a new ./mlflow.db, not `client`."""
    from mlflow.store.artifact.utils.models import get_model_name_and_version

    *name, version = get_model_name_and_version(client, uri)
    if not name:
        raise SlidelakeError("Give models:/NAME/VERSION, or models:/NAME@ALIAS.")
    return str(client.get_model_version_download_uri(name[0], version))


def mlmodel_text() -> str:
    """Return an exported model's `MLmodel` file. MLflow drops the parameters that it does not declare."""
    defaults = [("patient_regex", "string", ""), ("weights", "string", ""), ("mpp", "double", 0.0)]
    signature = {
        "inputs": json.dumps([{"type": "string"}]),
        "params": json.dumps([{"name": name, "type": kind, "default": default} for name, kind, default in defaults]),
    }
    flavour = {"loader_module": "slidelake.tracking.flavour", "python_version": platform.python_version()}
    return yaml.safe_dump({"flavors": {"python_function": flavour}, "signature": signature})


def view_tag(metrics: Sequence[str], settings: Sequence[str]) -> tuple[str, str]:
    """Return the experiment's tag for a saved view of the UI, which ranks its runs by the first of `metrics`."""
    columns = [*(f"metrics.`{name}`" for name in metrics), *(f"params.`{name}`" for name in settings), f"tags.`{BEST}`"]
    state = {
        "searchFilter": f"tags.{CURRENT} = 'true'",
        "orderByKey": columns[0],
        "orderByAsc": False,
        "selectedColumns": columns,
    }
    view = {"name": _VIEW, "createdAt": int(1000 * time.time()), "state": json.dumps(state)}
    return f"mlflow.sharedViewState.{_VIEW}", json.dumps(view)


def view_link(experiment: str) -> str:
    """Return the part of the UI's address that opens an experiment in the saved view."""
    return f"#/experiments/{experiment}/runs?viewStateShareKey={_VIEW}&workflowType=machine_learning"
